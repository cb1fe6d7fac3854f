//! What a gate is asked to do, whatever its target.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::BoolishValueParser;
use lameduck_core::judge::{Goal, Settings, Waivers};
use lameduck_core::protocol::{Kind, LONGEST_STOP, Request};

use super::MailboxProperties;
use crate::values::Period;

/// The default of `--off-timeout`.
const OFF_TIMEOUT: Period = Period(LONGEST_STOP);
/// The default of `--ack-timeout` for a probe. A probe follows the machine's creation, so it has to outwait the
/// first boot.
const PROBE_ACK_TIMEOUT: Duration = Duration::from_secs(10 * 60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Then {
    /// Have the machine power itself off, and wait for that
    Poweroff,
    /// Leave it running
    Hold,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Policy {
    /// Exit 3
    Fail,
    /// Exit 0, with a warning
    Proceed,
}

#[derive(Debug, Clone, PartialEq, clap::Args)]
#[command(next_help_heading = "Gate options")]
pub struct Options {
    /// Drain nothing; show that the agent answers, with its version, config digest and worst-case time
    #[arg(long, global = true, env = "LAMEDUCK_PROBE", value_parser = BoolishValueParser::new())]
    pub probe: bool,
    /// Cancel or undo the drain, and wait until the machine is back in service
    #[arg(long, global = true, env = "LAMEDUCK_CANCEL", value_parser = BoolishValueParser::new())]
    pub cancel: bool,
    /// Ask nothing; show the machine's last report
    #[arg(long, global = true, env = "LAMEDUCK_STATUS", value_parser = BoolishValueParser::new())]
    pub status: bool,
    /// What is about to happen to the machine
    #[arg(long, global = true, env = "LAMEDUCK_KIND", value_enum, default_value_t = Kind::Terminate)]
    pub kind: Kind,
    /// The whole cluster is going: skip fleet slots and `skip_on_teardown` steps
    #[arg(long, global = true, env = "LAMEDUCK_TEARDOWN", value_parser = BoolishValueParser::new())]
    pub teardown: bool,
    /// What follows the drain. With etcd, Consul or bare metal the machine always stays on
    #[arg(long, global = true, env = "LAMEDUCK_THEN", value_enum, default_value_t = Then::Poweroff)]
    pub then: Then,
    /// If the machine is off without having drained
    #[arg(long, global = true, env = "LAMEDUCK_IF_OFF", value_name = "POLICY", value_enum, default_value_t = Policy::Fail)]
    pub if_off: Policy,
    /// If no agent ever answers
    #[arg(long, global = true, env = "LAMEDUCK_IF_SILENT", value_name = "POLICY", value_enum, default_value_t = Policy::Fail)]
    pub if_silent: Policy,
    /// How long to wait for the first answer [default: 2m on most targets; 10m with --probe]
    #[arg(long, global = true, env = "LAMEDUCK_ACK_TIMEOUT", value_name = "DURATION")]
    pub ack_timeout: Option<Period>,
    /// How long a drained machine may take to power off
    #[arg(long, global = true, env = "LAMEDUCK_OFF_TIMEOUT", value_name = "DURATION", default_value_t = OFF_TIMEOUT)]
    pub off_timeout: Period,
    /// A limit for everything [default: none but the deadline that the agent reports]
    #[arg(long, global = true, env = "LAMEDUCK_TIMEOUT", value_name = "DURATION")]
    pub timeout: Option<Period>,
    /// Machines to let through without a drain
    #[arg(long, global = true, env = "LAMEDUCK_SKIP", value_name = "ID,…", value_delimiter = ',')]
    pub skip: Vec<String>,
    /// Drain without this one step. The machine's report records that it was let go
    #[arg(long, global = true, env = "LAMEDUCK_SKIP_STEP", value_name = "NAME", value_parser = step_name)]
    pub skip_step: Option<String>,
    /// The machines that --skip-step applies to [default: all]
    #[arg(long, global = true, env = "LAMEDUCK_SKIP_STEP_ON", value_name = "ID,…", value_delimiter = ',')]
    pub skip_step_on: Vec<String>,
    /// The id of a machine that is found by name, for --skip. On gcp and azure, no machine with another id is asked; on etcd and consul, none but the one that answered its probe
    #[arg(long, global = true, env = "LAMEDUCK_SERVER_ID", value_name = "ID")]
    pub server_id: Option<String>,
    /// Tells this gate from earlier ones of the same --server-id. On etcd and consul, a second probe then accepts only the machine that answered the first
    #[arg(long, global = true, env = "LAMEDUCK_GATE_ID", value_name = "ID")]
    pub gate_id: Option<String>,
    /// Where the machine was last seen, as --save-place wrote it. "Not found" then passes only if the gate asked there. On etcd and consul, only that machine is asked
    #[arg(long, global = true, env = "LAMEDUCK_SEEN_IN", value_name = "PLACE")]
    pub seen_in: Option<String>,
    /// On etcd and consul: the new ids of servers that have been rebuilt since their probe
    #[arg(long, global = true, env = "LAMEDUCK_SAME_MACHINE", value_name = "ID,…", value_delimiter = ',')]
    pub same_machine: Vec<String>,
    /// With --status or --probe: write where the machine is to this file. --status then reads nothing else
    #[arg(long, global = true, env = "LAMEDUCK_SAVE_PLACE", value_name = "FILE")]
    pub save_place: Option<PathBuf>,
    /// With `cancel`: leave a machine that somebody may be removing, as `fleet cancel` does.
    #[arg(skip)]
    pub only_unfinished: bool,
}

fn step_name(name: &str) -> Result<String> {
    let length: usize =
        name.encode_utf16().map(|unit| if unit < 127 && ![34, 92].contains(&unit) { 1 } else { 6 }).sum();
    let limit = Request::LONGEST_SKIP_STEP;
    ensure!(!name.contains(char::is_control), "a step's name is printable text");
    ensure!((1..=limit).contains(&length), "a request has room for a name of 1 to {limit} plain characters");
    Ok(name.to_owned())
}

impl Default for Options {
    fn default() -> Self {
        Self {
            probe: false,
            cancel: false,
            status: false,
            kind: Kind::Terminate,
            teardown: false,
            then: Then::Poweroff,
            if_off: Policy::Fail,
            if_silent: Policy::Fail,
            ack_timeout: None,
            off_timeout: OFF_TIMEOUT,
            timeout: None,
            skip: Vec::new(),
            skip_step: None,
            skip_step_on: Vec::new(),
            server_id: None,
            gate_id: None,
            seen_in: None,
            same_machine: Vec::new(),
            save_place: None,
            only_unfinished: false,
        }
    }
}

impl Options {
    /// The one variable that counts when it is empty. It then names no machine, and unset would mean all.
    pub const COUNTS_WHEN_EMPTY: &str = "LAMEDUCK_SKIP_STEP_ON";

    /// What to give `--skip` for the machine `name`. A replacement may have the same name, and would skip its probe.
    pub(crate) fn skip_as<'a>(&'a self, name: &'a str) -> &'a str {
        self.server_id.as_deref().unwrap_or(name)
    }

    /// The goal that the flags choose. Conflicts are checked here, since clap would count `LAMEDUCK_PROBE=false` as a
    /// use of `--probe`.
    pub fn goal(&self) -> Result<Goal> {
        Ok(match (self.probe, self.cancel, self.status) {
            (false, false, false) => Goal::Drain,
            (true, false, false) => Goal::Probe,
            (false, true, false) => Goal::Cancel,
            (false, false, true) if self.save_place.is_some() => Goal::Locate,
            (false, false, true) => Goal::Status,
            _ => bail!("give only one of --probe, --cancel and --status, as a flag or as its variable"),
        })
    }

    /// The judge's settings for a mailbox with these `properties`.
    pub(super) fn settings(&self, name: &str, goal: Goal, properties: MailboxProperties, pace: Duration) -> Settings {
        let usual_ack = if goal == Goal::Probe { PROBE_ACK_TIMEOUT } else { properties.ack_timeout };
        Settings {
            goal,
            kind: self.kind,
            teardown: self.teardown,
            skip_step: self.step_to_skip(name).map(str::to_owned),
            only_unfinished: self.only_unfinished,
            sees_power: properties.sees_power,
            console_shows_power: properties.console_shows_power,
            loses_writes: properties.loses_writes,
            pace,
            round_trip: properties.round_trip,
            ack_timeout: self.ack_timeout.map_or(usual_ack, |period| period.0),
            powers_off: self.then == Then::Poweroff,
            off_timeout: self.off_timeout.0,
        }
    }

    pub(super) fn waivers(&self) -> Waivers {
        Waivers { off: self.if_off == Policy::Proceed, silent: self.if_silent == Policy::Proceed }
    }

    pub fn skips(&self, name: &str) -> bool {
        self.is_listed(name, &self.skip)
    }

    pub(super) fn step_to_skip(&self, name: &str) -> Option<&str> {
        self.skip_step.as_deref().filter(|_| self.skip_step_on.is_empty() || self.is_listed(name, &self.skip_step_on))
    }

    /// Whether `list` has the machine, by `name` or by its id.
    fn is_listed(&self, name: &str, list: &[String]) -> bool {
        let mut names = self.server_id.as_deref().into_iter().chain([name]).filter(|name| !name.is_empty());
        names.any(|name| list.iter().any(|listed| listed.trim().eq_ignore_ascii_case(name)))
    }
}
