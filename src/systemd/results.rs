//! Records how units ended, from PID 1's signals.
//!
//! A unit with `CollectMode=inactive-or-failed` is unloaded as it ends, and then reads as a success. `Ref` would keep
//! it, but only for a client with a name on the bus. Its last signal goes out on the private socket too.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use lameduck_remote::retry;
use nix::libc;
use zbus::{Message, Variant};

use super::unit_end::{KILLED, Successes, fatal_signal, has_run_out, is_kill};
use super::{Manager, Unit};

const SUCCESS: &str = "success";

type Changes<'a> = HashMap<&'a str, Variant<'a>>;

/// What is known of units, by their object paths.
#[derive(Default)]
pub struct UnitResults(RefCell<HashMap<String, Seen>>);

/// What the signals have shown of one unit.
#[derive(Default, Clone)]
struct Seen {
    /// The result that it ended with.
    result: Option<String>,
    /// Its `KillSignal` is SIGKILL, so that a kill is its ordinary stop.
    is_stopped_by_kill: bool,
    /// Set if it was running.
    successes: Option<Successes>,
    /// The id of its last job, and of the last that is known not to have stopped it.
    last_job: u32,
    harmless_job: u32,
    /// The code that its main process exited with, unless that was 0.
    exit_code: Option<i32>,
    /// When it left the active state, when its main process ended, and when it went down. 0 stands for never.
    began_to_stop_at: u64,
    main_ended_at: u64,
    went_down_at: u64,
    stop_timeout: Option<Duration>,
    /// The signal that its main process died of.
    fatal_signal: Option<i32>,
}

impl UnitResults {
    /// Runs `work`, and records results for as long as it takes.
    pub async fn during(manager: &Manager, work: impl AsyncFnOnce(&Self) -> Result<()>) -> Result<()> {
        let (results, mut changes) = (Self::default(), manager.changes("").await?);
        let listen = async {
            loop {
                results.record(&changes.next().await.map_err(retry::transient)?);
            }
        };
        tokio::select! {
            // Signals go first, so that `work` never acts on a reply before the signals ahead of it are recorded.
            biased;
            error = listen => error,
            done = work(&results) => done,
        }
    }

    /// Reads what it takes to judge the end of `unit`, before systemd unloads it.
    pub async fn expect(&self, unit: &Unit) -> Result<()> {
        let (is_stopped_by_kill, (job, is_stop)) = (unit.is_stopped_by_kill().await?, unit.job().await?);
        let is_running = unit.is_service() && unit.main_pid().await? != 0;
        let successes = if is_running { Some(unit.successes().await?) } else { None };
        let stop_timeout = unit.stop_timeout().await?;
        let mut all = self.0.borrow_mut();
        let seen = all.entry(unit.object.path.clone()).or_default();
        (seen.is_stopped_by_kill, seen.successes) = (is_stopped_by_kill, successes);
        (seen.stop_timeout, seen.last_job) = (stop_timeout, seen.last_job.max(job));
        seen.harmless_job = seen.harmless_job.max(if is_stop { 0 } else { job });
        Ok(())
    }

    fn seen(&self, unit: &Unit) -> Seen {
        self.0.borrow().get(&unit.object.path).cloned().unwrap_or_default()
    }

    /// The result of a unit that is down. Returns `None` if the unit shows no failure and no signal gave its result.
    pub async fn of(&self, unit: &Unit) -> Result<Option<String>> {
        let failure = unit.stop_result().await?.filter(|result| result != SUCCESS);
        let seen = self.seen(unit);
        // As in `Unit::stop_result`, a bad exit hides a later timeout.
        let hides_timeout = seen.result.as_deref().is_some_and(|result| ![SUCCESS, KILLED].contains(&result))
            && has_run_out(seen.began_to_stop_at, seen.went_down_at, seen.stop_timeout);
        Ok(failure.or(if hides_timeout { Some("timeout".to_owned()) } else { seen.result }))
    }

    /// The signal that a service's main process has died of. systemd counts some as a success.
    pub async fn fatal_signal(&self, unit: &Unit) -> Result<Option<i32>> {
        Ok(unit.fatal_signal().await?.or_else(|| self.seen(unit).fatal_signal))
    }

    /// The code that a service's main process has exited with, unless that is 0 or `SuccessExitStatus=` names it.
    pub async fn bad_exit_code(&self, unit: &Unit) -> Result<Option<i32>> {
        let ((code, status), named) = (unit.main_exit().await?, self.successes(unit).await?.codes);
        Ok(exit_code(code, status).or(self.seen(unit).exit_code).filter(|code| !named.contains(code)))
    }

    /// Whether `ExecStart=-` makes a success of such a code.
    pub async fn hides_failures(&self, unit: &Unit) -> Result<bool> {
        Ok(self.successes(unit).await?.hides_failures)
    }

    async fn successes(&self, unit: &Unit) -> Result<Successes> {
        match self.seen(unit).successes {
            Some(successes) => Ok(successes),
            None => unit.successes().await,
        }
    }

    /// Whether the service left the active state before its main process ended, as it does when it is stopped.
    pub async fn began_to_stop_first(&self, unit: &Unit) -> Result<bool> {
        let (shown, since) =
            ((unit.began_to_stop_at().await?, unit.main_ended_at().await?), unit.active_since().await?);
        let seen = self.seen(unit);
        let is_first = |(began, ended): &(u64, u64)| (since + 1..*ended).contains(began);
        Ok([shown, (seen.began_to_stop_at, seen.main_ended_at)].iter().any(is_first))
    }

    pub fn has_had_stop_job(&self, unit: &Unit) -> bool {
        let seen = self.seen(unit);
        seen.last_job != seen.harmless_job
    }

    fn record(&self, signal: &Message) {
        let (header, body) = (signal.header(), signal.body());
        if let (Some(path), Ok((_, changed, _))) = (header.path(), body.deserialize::<(&str, Changes<'_>, Vec<&str>)>())
        {
            self.0.borrow_mut().entry(path.to_string()).or_default().take_in(&changed);
        }
    }
}

fn exit_code(code: i32, status: i32) -> Option<i32> {
    (code == libc::CLD_EXITED && status != 0).then_some(status)
}

impl Seen {
    /// A query about an unloaded unit loads a blank one, whose values must not replace what was seen.
    fn take_in(&mut self, changed: &Changes<'_>) {
        for (time, name) in [
            (&mut self.began_to_stop_at, "ActiveExitTimestampMonotonic"),
            (&mut self.main_ended_at, "ExecMainExitTimestampMonotonic"),
            (&mut self.went_down_at, "InactiveEnterTimestampMonotonic"),
        ] {
            if let Some(Variant::U64(new @ 1..)) = changed.get(name) {
                *time = *new;
            }
        }
        if let Some(Variant::Structure(job)) = changed.get("Job")
            && let Some(Variant::U32(id)) = job.fields().first()
        {
            self.last_job = self.last_job.max(*id);
            // A job that has ended and left the unit active was no stop.
            if *id == 0 && matches!(changed.get("ActiveState"), Some(Variant::Str(state)) if *state == "active") {
                self.harmless_job = self.last_job;
            }
        }
        let (code, status) = match (changed.get("ExecMainCode"), changed.get("ExecMainStatus")) {
            (Some(Variant::I32(code)), Some(Variant::I32(status))) => (*code, *status),
            _ => (0, 0),
        };
        self.fatal_signal = self.fatal_signal.or(fatal_signal(code, status));
        self.exit_code = self.exit_code.or(exit_code(code, status));
        let Some(Variant::Str(result)) = changed.get("Result") else { return };
        let hides_kills = self.successes.as_ref().is_some_and(Successes::hides_kills);
        let may_be_kill = matches!(result.as_str(), "exit-code" | "signal") || (hides_kills && *result == SUCCESS);
        if may_be_kill && is_kill(code, status) && !self.is_stopped_by_kill {
            self.result = Some(KILLED.to_owned());
        } else if self.result.as_ref().is_none_or(|known| known == SUCCESS) {
            self.result = Some(result.to_string());
        }
    }
}
