//! A member's mailbox in the store, and which of the machines that have had its name is meant.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use lameduck_core::protocol::{Action, Answer, Note, Request, lines};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::clients::store::group::{ANSWERS, Folder, Group, MACHINES, REQUEST, SERVERS, check_name};
use crate::clients::store::{Change, Entry, Watch};
use crate::gate::{CallBudget, Mailbox, MailboxProperties, Options, Reading};
use crate::random::random_id;

/// How long machines that share a name get to answer a probe. A dead one delays only the first gate.
const DUPLICATE_WAIT: Duration = Duration::from_secs(5);

/// How long a read waits for a change before the gate gets to check its deadline.
const READ_WAIT: Duration = Duration::from_millis(500);

/// Until an agent has answered, the store is read this often. A watch is just as quiet when its connection has stalled.
const REREAD_AFTER: Duration = Duration::from_secs(1);

/// The same once it has, since it then writes every 10 s.
const LATER_REREAD_AFTER: Duration = Duration::from_secs(12);

/// A store has no regions, so the "place" that a gate remembers is this and the id of the machine that answered.
const SCOPE_PREFIX: &str = "machine ";

/// Which machine answered a server's probe.
#[derive(PartialEq, Serialize, Deserialize)]
struct Binding {
    machine: String,
    /// The `--gate-id` of that probe.
    gate: Option<String>,
}

pub struct StoreMailbox {
    group: Rc<Group>,
    name: String,
    /// The id of the machine that is meant: as the gate was told, or else as `server_key` has it.
    expected: Option<String>,
    /// Where a probe records which machine has answered for the `--server-id`.
    server_key: Option<String>,
    is_probe: bool,
    /// What `--skip` needs to let this machine go, and not its replacement's probe.
    skip_as: String,
    gate_id: Option<String>,
    /// Other ids that the operator vouches for.
    accepted: Vec<String>,
    /// A stream, so that the watch stays open from one read to the next.
    changes: LocalBoxStream<'static, Result<Vec<Entry>>>,
    budget: CallBudget,
    known: Option<Vec<Answer>>,
    read_at: Instant,
    /// The machines that have written nothing since the first read.
    silent: Option<Vec<Entry>>,
    /// The keys of those that have.
    alive: BTreeSet<String>,
    /// The id of the last probe that asked who is there.
    duplicate_probe: String,
    /// The request to post once the machine that is meant has answered that probe. An agent of 0.1.0 would take a request
    /// that is addressed to another.
    held_back: Option<Request>,
}

impl StoreMailbox {
    pub fn open(group: Rc<Group>, name: &str, options: &Options) -> Result<Self> {
        check_name("name", name)?;
        let watch = Watch::new(group.scope(Folder::Mail, &[name]));
        let changes = stream::unfold((group.clone(), watch), async |(group, mut watch)| {
            Some((watch.next(&group.store).await, (group, watch)))
        });
        let digest_of = |id: &String| hex::encode(&digest(&SHA256, id.as_bytes()).as_ref()[..8]);
        let server_key = options.server_id.as_ref().map(|id| group.key(Folder::Mail, &[name, SERVERS, &digest_of(id)]));
        Ok(Self {
            server_key,
            is_probe: options.probe,
            skip_as: options.skip_as(name).to_owned(),
            gate_id: options.gate_id.clone(),
            group,
            name: name.to_owned(),
            expected: options.seen_in.as_deref().and_then(|it| it.strip_prefix(SCOPE_PREFIX)).map(str::to_owned),
            accepted: options.same_machine.clone(),
            changes: changes.boxed_local(),
            budget: CallBudget::new(Duration::from_millis(100)),
            known: None,
            read_at: Instant::now(),
            silent: None,
            alive: BTreeSet::new(),
            duplicate_probe: String::new(),
            held_back: None,
        })
    }

    fn key(&self, leaf: &str) -> String {
        self.group.key(Folder::Mail, &[&self.name, leaf])
    }

    async fn put(&self, request: &Request) -> Result<()> {
        self.group.store.commit(&[], &[Change::put(&self.key(REQUEST), request)?]).await.map(drop)
    }

    /// Whether a machine's key is that of another than the one that is meant.
    fn is_stranger(&self, key: &str) -> bool {
        let id = machine_id(key);
        self.expected.as_ref().is_some_and(|expected| id != expected) && !self.accepted.iter().any(|it| it == id)
    }

    /// The id of the machine that is meant, if that is known. Any other refuses the request.
    fn addressee(&self) -> Option<&str> {
        let silent = self.silent.iter().flatten().map(|entry| machine_id(&entry.key));
        let mut vouched_for = silent.filter(|id| self.accepted.iter().any(|it| it == id));
        self.alive.first().map(|key| machine_id(key)).or_else(|| vouched_for.next()).or(self.expected.as_deref())
    }

    /// Ties the server to its machine: a probe records the one that answers, and any other gate expects that one.
    async fn match_server(&mut self, entries: &[Entry]) -> Result<()> {
        let entry = entries.iter().find(|entry| Some(&entry.key) == self.server_key.as_ref());
        let stored: Option<Binding> = entry.and_then(|entry| entry.json().ok());
        // A server's id may be used again, by a new gate or by whoever probes with no gate id.
        let is_current = |binding: &&Binding| match (&binding.gate, &self.gate_id) {
            (Some(recorded), own) => own.as_ref().is_none_or(|own| own == recorded),
            (None, _) => !self.is_probe,
        };
        let recorded = stored.as_ref().filter(is_current);
        if self.expected.is_none() {
            self.expected = recorded.map(|binding| binding.machine.clone());
        }
        self.count_machines(entries)?;
        if let (true, Some(key), Some(machine)) = (self.is_probe, &self.server_key, self.alive.first()) {
            let gate = self.gate_id.clone().or_else(|| recorded?.gate.clone());
            let binding = Binding { machine: machine_id(machine).to_owned(), gate };
            if stored.as_ref() != Some(&binding) {
                self.group.store.commit(&[], &[Change::put(key, &binding)?]).await?;
            }
        }
        Ok(())
    }

    /// Fails once two machines or a stranger have answered, since an answer could then be the wrong one's.
    fn count_machines(&mut self, entries: &[Entry]) -> Result<()> {
        let folder = self.key(MACHINES) + "/";
        let machines = entries.iter().filter(|entry| entry.key.starts_with(&folder));
        let silent = self.silent.get_or_insert_with(|| machines.clone().cloned().collect());
        self.alive.extend(machines.filter(|entry| !silent.contains(entry)).map(|entry| entry.key.clone()));
        silent.retain(|entry| !self.alive.contains(&entry.key));
        ensure!(
            self.alive.len() < 2,
            "two running machines are named {} in group {}; give each a `name` of its own in [fleet], or stop the \
             agent on the one that is not meant",
            self.name,
            self.group.name
        );
        if let Some(id) = self.alive.first().filter(|key| self.is_stranger(key)).map(|key| machine_id(key)) {
            let Self { name, skip_as, .. } = self;
            bail!(
                "another machine has the name {name} than when the gate was created. If the old one is gone, run again \
                 with LAMEDUCK_SKIP={skip_as}; if it is the same server, rebuilt, with LAMEDUCK_SAME_MACHINE={id}"
            );
        }
        Ok(())
    }

    /// Puts a probe in the place of `request`, which every machine of the name answers.
    async fn ask_who_is_there(&mut self, request: &Request) -> Result<()> {
        self.duplicate_probe = random_id();
        self.put(&Request { id: self.duplicate_probe.clone(), action: Action::Probe, ..request.clone() }).await
    }

    async fn put_addressed(&self, request: &Request) -> Result<()> {
        self.put(&Request { machine: self.addressee().map(str::to_owned), ..request.clone() }).await
    }

    /// If the name has had several machines, finds out with a probe which of them would take `request`.
    async fn detect_duplicates(&mut self, request: &Request) -> Result<()> {
        if self.silent.is_none() {
            self.answers().await?;
        }
        let has_stranger = self.silent.iter().flatten().any(|entry| self.is_stranger(&entry.key));
        if self.silent.iter().flatten().count() + self.alive.len() < 2 && !has_stranger {
            return Ok(());
        }
        self.ask_who_is_there(request).await?;
        let end = Instant::now() + DUPLICATE_WAIT;
        while Instant::now() < end {
            self.answers().await?;
        }
        // If none has answered, the store may be what is slow.
        if !self.alive.is_empty() {
            for dead in self.silent.iter().flatten() {
                self.group.store.remove(dead).await?;
            }
            self.silent = Some(Vec::new());
        }
        Ok(())
    }
}

fn machine_id(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}

impl Mailbox for StoreMailbox {
    fn properties(&self) -> MailboxProperties {
        MailboxProperties {
            sees_power: false,
            ack_timeout: Duration::from_secs(60),
            causes_of_silence: "the machine is off, or lameduck is not running on it; its [fleet] table has another \
                store, group or name (see `lameduck fleet status`), or `requests = false`; it cannot reach the store",
            ..MailboxProperties::default()
        }
    }

    fn budget(&self) -> &CallBudget {
        &self.budget
    }

    fn place(&self) -> String {
        format!("group {} on {}", self.group.name, self.group.store.describe())
    }

    async fn has_seen_agent(&self) -> Result<bool> {
        // The token may have lost its right to read since the first look.
        self.group.store.get(&self.key(ANSWERS)).await.map(|_| !self.alive.is_empty())
    }

    async fn scope(&mut self) -> Result<Option<String>> {
        Ok(self.alive.first().map(|key| format!("{SCOPE_PREFIX}{}", machine_id(key))))
    }

    async fn post(&mut self, request: &Request, _: Option<&Note>) -> Result<()> {
        self.budget.spend().await;
        self.held_back = None;
        self.detect_duplicates(request).await?;
        if self.expected.is_none() || !self.alive.is_empty() || request.action == Action::Probe {
            return self.put_addressed(request).await;
        }
        self.held_back = Some(request.clone());
        self.ask_who_is_there(request).await
    }

    async fn answers(&mut self) -> Result<Reading> {
        self.budget.spend().await;
        if self.silent.is_none() {
            // Consul shows a folder as empty to a token that may not read it.
            self.group.store.get(&self.key(ANSWERS)).await?;
        }
        let reread_after = if self.alive.is_empty() { REREAD_AFTER } else { LATER_REREAD_AFTER };
        let update = match &self.known {
            None => self.changes.next().await,
            Some(known) => match timeout(READ_WAIT, self.changes.next()).await {
                Ok(update) => update,
                Err(_) if self.read_at.elapsed() < reread_after => {
                    return Ok(Reading::Answers(known.clone()));
                }
                Err(_) => Some(Ok(self.group.store.read(&self.group.scope(Folder::Mail, &[&self.name])).await?)),
            },
        };
        self.known = None;
        let (entries, key) = (update.transpose()?.unwrap_or_default(), self.key(ANSWERS));
        self.read_at = Instant::now();
        self.match_server(&entries).await?;
        if let Some(request) = self.held_back.as_ref().filter(|_| !self.alive.is_empty()) {
            self.put_addressed(request).await?;
            self.held_back = None;
        }
        let entry = entries.iter().find(|entry| entry.key == key);
        let text = entry.map(|entry| String::from_utf8_lossy(&entry.value)).unwrap_or_default();
        let mut answers: Vec<Answer> = text.lines().filter_map(Answer::decode).collect();
        lines::attach_output(&mut answers, &text);
        Ok(Reading::Answers(self.known.insert(answers).clone()))
    }

    async fn withdraw(&mut self, ids: &[String]) -> Result<()> {
        let is_ours = |entry: &Entry| {
            entry.json::<Request>().is_ok_and(|it| ids.contains(&it.id) || it.id == self.duplicate_probe)
        };
        if let Some(entry) = self.group.store.get(&self.key(REQUEST)).await?.filter(is_ours) {
            self.group.store.remove(&entry).await?;
        }
        Ok(())
    }
}
