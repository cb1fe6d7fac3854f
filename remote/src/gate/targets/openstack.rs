//! `gate openstack`: requests go into the server's metadata, and answers come from its console.
//!
//! The receipt is in the field that Nova keeps for a guest's password, the one place that a guest can write without
//! credentials and that outlasts its power-off.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use lameduck_core::judge::{Observation, PowerState, Receipt, Record};
use lameduck_core::protocol::{Answer, AnswerState, Note, Request, lines, written};
use serde_json::json;

use super::GateTarget;
use crate::clients::openstack::compute::{Compute, Console, Server};
use crate::clients::openstack::{Client, Profile};
use crate::gate::{CallBudget, Mailbox, MailboxProperties, Options, Reading};
use crate::net::http;
use crate::variables::Variables;

/// Enough to hold an answer, which is repeated, among the lines of a shutdown.
const RECENT_LINES: u32 = 400;
/// More than the 100 KiB that Nova keeps.
const ALL_LINES: u32 = 10_000;
/// What was read of the metadata this recently is not read again before the request is removed.
const FRESH: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Default, clap::Args)]
#[group(id = "openstack")]
pub struct Openstack {
    /// The server's id
    #[arg(long, env = "LAMEDUCK_SERVER", value_name = "ID")]
    pub server: String,
    /// The entry of clouds.yaml to use [default: OS_CLOUD, or else the OS_* variables alone]
    #[arg(long, env = "LAMEDUCK_CLOUD", value_name = "NAME")]
    pub cloud: Option<String>,
    /// The server's region [default: OS_REGION_NAME, or that of the entry]
    #[arg(long, env = "LAMEDUCK_REGION", value_name = "NAME")]
    pub region: Option<String>,
}

impl GateTarget for Openstack {
    fn name(&self) -> &str {
        &self.server
    }

    fn address(&self) -> (&'static str, Vec<(&'static str, Option<String>)>) {
        let Self { server, cloud, region } = self.clone();
        ("openstack", vec![("server", Some(server)), ("cloud", cloud), ("region", region)])
    }

    async fn open(&self, options: &Options, variables: &Variables) -> Result<impl Mailbox> {
        // Nova answers 404 to a name, which would read as "already gone".
        let groups = self.server.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        let digits = self.server.chars().all(|digit| digit.is_ascii_hexdigit() || digit == '-');
        ensure!(groups && digits, "{:?} is not a server id; `openstack server show NAME` gives it", self.server);
        let profile = Profile::of_operator(self.cloud.as_deref(), self.region.as_deref(), variables)?;
        let compute = Compute { client: Client::new(profile, variables)?, server: self.server.to_lowercase() };
        Ok(ServerMailbox::new(compute, options.status))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ConsoleAccess {
    Unproven,
    Works,
    Denied,
}

struct ServerMailbox {
    compute: Compute,
    budget: CallBudget,
    /// The server as last read, and when.
    seen: Option<(Server, Instant)>,
    /// The server's last start, as of the last record.
    started: Option<Timestamp>,
    /// `--status` passes nothing, and does not look up the start of a server that is on.
    is_status: bool,
    is_bare_metal: Option<bool>,
    posted: Vec<String>,
    last_post: Option<Instant>,
    console: ConsoleAccess,
    /// At the last read, other output filled all of `RECENT_LINES`.
    is_console_noisy: bool,
    boots: lines::BootWatch,
    /// The latest report for all askers that the console or the receipt has shown.
    last_report: Option<Answer>,
}

impl ServerMailbox {
    fn new(compute: Compute, is_status: bool) -> Self {
        Self {
            compute,
            budget: CallBudget::new(Duration::from_secs(1)),
            seen: None,
            started: None,
            is_status,
            is_bare_metal: None,
            posted: Vec::new(),
            last_post: None,
            console: ConsoleAccess::Unproven,
            is_console_noisy: false,
            boots: lines::BootWatch::default(),
            last_report: None,
        }
    }

    /// The API, once the budget allows one more call.
    async fn api(&self) -> &Compute {
        self.budget.spend().await;
        &self.compute
    }

    fn server(&self) -> Option<&Server> {
        self.seen.as_ref().map(|(server, _)| server)
    }

    async fn read_server(&mut self) -> Result<()> {
        self.seen = self.api().await.show().await?.map(|server| (server, Instant::now()));
        Ok(())
    }

    fn meta(&self, key: &str) -> Option<&str> {
        self.server()?.meta(key)
    }

    fn request(&self) -> Option<Request> {
        Request::decode(self.meta(Request::KEY)?).ok()
    }

    /// An agent with credentials also answers in the metadata.
    fn short_answer(&self) -> Option<Answer> {
        let answer = Answer::decode(self.meta(Answer::KEY)?)?;
        Some(written::without_old_shutdown(answer, self.meta(written::KEY), Timestamp::now()))
    }

    fn is_off(&self) -> bool {
        self.server().is_some_and(|server| server.power() != PowerState::On)
    }

    fn is_ours(&self, answer: &Answer) -> bool {
        answer.to.iter().any(|id| self.posted.contains(id))
    }

    /// Reads the console's recent lines, or all of it if they have no answer: the start of a boot may be among the rest.
    async fn read_console(&mut self) -> Result<Console> {
        let is_noisy = |console: &Console| matches!(console, Console::Text(text) if lines::has_none_in_last(RECENT_LINES as usize, text));
        if !self.is_off() && !self.is_console_noisy {
            let recent = self.api().await.console(RECENT_LINES).await?;
            if !is_noisy(&recent) {
                return Ok(recent);
            }
        }
        let all = self.api().await.console(ALL_LINES).await?;
        self.is_console_noisy = is_noisy(&all);
        Ok(all)
    }

    fn answers_on(&self, this_boot: &str) -> Vec<Answer> {
        let mut answers = lines::decode_boot(this_boot, |answer| !self.is_off() && self.is_ours(answer));
        // The console may show a later boot, so beside it the metadata counts only if it answers this very gate.
        if !answers.iter().any(|answer| self.is_ours(answer)) {
            answers.extend(self.short_answer().filter(|answer| self.is_ours(answer)));
        }
        answers
    }

    fn answers_without_console(&self) -> Reading {
        let answer = self.short_answer();
        if self.is_off() {
            // This one alone would let the server go, so it must describe the last boot.
            let is_current = written::is_since(self.meta(written::KEY), self.started);
            return match answer {
                Some(answer) if is_current || self.is_ours(&answer) => Reading::Answers(vec![answer]),
                answer => Reading::doubtful(answer),
            };
        }
        let may_mislead =
            |it: &Answer| !self.is_status && written::may_be_old_pass(it, self.meta(written::KEY), self.started);
        match answer {
            Some(answer) if may_mislead(&answer) && !self.is_ours(&answer) => Reading::Answers(Vec::new()),
            Some(answer) => Reading::Answers(vec![answer]),
            None => Reading::Unavailable(
                "the console cannot be read; allow it, or set `report = [\"metadata\"]` in the guest",
            ),
        }
    }

    fn note_report(&mut self, report: Option<&Answer>) {
        if let Some(report) = report.filter(|it| it.of.is_none()) {
            report.keep_as_latest(&mut self.last_report);
        }
    }

    /// Removes a `drained` that the agent has failed to replace in the metadata, where a later gate would believe it.
    async fn drop_stale_pass(&self) -> Result<()> {
        let Some(last) = &self.last_report else { return Ok(()) };
        let is_stale = |it: Answer| {
            let is_upheld = it.kind.is_some_and(|kind| last.covers(kind, it.teardown, it.skipped.as_deref()));
            it.state == AnswerState::Drained && last.is_later_than(&it) && !is_upheld
        };
        if self.short_answer().is_some_and(is_stale) { self.api().await.unset(Answer::KEY).await } else { Ok(()) }
    }

    async fn receipt(&self) -> Result<Receipt> {
        Ok(match self.api().await.stored_password().await? {
            None => Receipt::Unavailable,
            Some(text) if text.is_empty() => Receipt::Empty,
            Some(text) => lines::decode(&text).pop().map_or(Receipt::Unavailable, Receipt::Written),
        })
    }
}

impl Mailbox for ServerMailbox {
    fn properties(&self) -> MailboxProperties {
        let causes_of_silence = "lameduck is not installed or not running; its config has no [openstack] table; the \
            guest cannot reach the metadata service; its first serial port is not the logged console";
        // Nova changes one key by reading all of them and writing all of them back.
        MailboxProperties { causes_of_silence, console_shows_power: true, loses_writes: true, ..Default::default() }
    }

    fn budget(&self) -> &CallBudget {
        &self.budget
    }

    fn place(&self) -> String {
        self.compute.client.place()
    }

    async fn post(&mut self, request: &Request, note: Option<&Note>) -> Result<()> {
        self.posted.push(request.id.clone());
        let mut items = json!({ Request::KEY: request.encode() });
        if let Some(note) = note {
            items[Note::KEY] = note.encode().into();
        }
        self.last_post = Some(Instant::now());
        self.api().await.set(items).await
    }

    async fn answers(&mut self) -> Result<Reading> {
        if self.console == ConsoleAccess::Denied {
            self.read_server().await?;
            return Ok(self.answers_without_console());
        }
        Ok(match self.read_console().await? {
            Console::Text(text) => {
                self.console = ConsoleAccess::Works;
                match self.boots.this_boot(&text, self.short_answer().is_none()) {
                    Some(text) => {
                        let all = lines::decode(text);
                        self.note_report(all.iter().rfind(|answer| !answer.state.is_reply()));
                        Reading::Sifted { current: self.answers_on(text), all }
                    }
                    None => Reading::NewBoot,
                }
            }
            Console::NotFound if self.console == ConsoleAccess::Works && !self.is_off() => {
                Reading::NoConsole(self.short_answer().map(Box::new))
            }
            Console::NotFound | Console::NotReady => self.answers_without_console(),
            Console::Denied => {
                self.console = ConsoleAccess::Denied;
                self.answers_without_console()
            }
        })
    }

    async fn withdraw(&mut self, ids: &[String]) -> Result<()> {
        let is_fresh = self.seen.as_ref().is_some_and(|(_, at)| at.elapsed() < FRESH && Some(*at) > self.last_post);
        if !is_fresh {
            self.read_server().await?;
        }
        // A second withdrawal reads again.
        self.last_post = Some(Instant::now());
        if self.request().is_some_and(|request| ids.contains(&request.id)) {
            self.api().await.unset(Request::KEY).await?;
        }
        self.drop_stale_pass().await
    }

    async fn observe(&mut self) -> Result<Observation> {
        self.read_server().await?;
        let Some(server) = self.server() else { return Ok(Observation::new(PowerState::Gone, Timestamp::now())) };
        Ok(Observation {
            power: server.power(),
            activity: server.activity(),
            request: self.request(),
            note: self.meta(Note::KEY).and_then(Note::decode),
            started: None,
            at: Timestamp::now(),
        })
    }

    async fn record(&mut self) -> Result<Record> {
        if self.is_bare_metal.is_none()
            && let Some(flavor) = self.server().and_then(Server::flavor)
        {
            let is_bare_metal = self.api().await.is_bare_metal(flavor).await?;
            self.is_bare_metal = Some(is_bare_metal);
        }
        // The receipt is read first, so that any start after it was written shows in the actions.
        let receipt = self.receipt().await?;
        let uptime = self.api().await.uptime().await?;
        self.started = uptime.started;
        let is_bare_metal = self.is_bare_metal == Some(true);
        Ok(Record { started: uptime.started, stopped: uptime.stopped, receipt, is_bare_metal })
    }

    async fn write_note(&mut self, note: &Note) -> Result<()> {
        self.api().await.set(json!({ Note::KEY: note.encode() })).await
    }

    async fn erase(&mut self) -> Result<()> {
        self.api().await.unset(Note::KEY).await?;
        // A real password is never cleared.
        if let Receipt::Written(receipt) = self.receipt().await? {
            self.note_report(Some(&receipt));
            self.drop_stale_pass().await?;
            self.api().await.clear_stored_password().await?;
        }
        Ok(())
    }

    async fn scope(&mut self) -> Result<Option<String>> {
        let client = &self.compute.client;
        let (endpoint, project) = (client.endpoint("compute").await?, client.project_id().await?);
        Ok(Some(match client.region() {
            Some(region) => format!("region {region}, project {project}"),
            None => format!("{}, project {project}", http::origin(&endpoint)),
        }))
    }

    fn cloud_name(&self) -> Option<String> {
        self.server()?.name.clone()
    }

    fn obstacle(&self) -> Option<String> {
        self.server()?.obstacle()
    }
}
