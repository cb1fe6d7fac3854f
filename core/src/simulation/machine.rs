//! One machine: its power, its disk, its mailbox, its cloud, and the agent that runs on it.

use std::time::Duration;

use super::agent::{Agent, Host, config};
use super::evidence::{Evidence, Step, TIMEOUT};
use super::store::Store;
use super::world::{Shared, seconds};
use crate::drain::{
    Cause, CloudEvent, Controller, Event, HookAction, InboxAction, InboxState, Input, Ledger, MailboxTiming, Moment,
    Notice, Now, OnFailure, Poll, Refusal, Run, RunWithSteps, Slot, WatchPolicy,
};
use crate::judge::PowerState;
use crate::protocol::{Answer, AnswerState, Kind, Note, Request, RunState};

pub const REJOIN_AFTER: Duration = Duration::from_secs(30);
const HEARTBEAT: Duration = Duration::from_secs(10);

pub struct Machine {
    pub index: usize,
    pub power: PowerState,
    pub evidence: Evidence,
    pub agent: Option<Agent>,
    /// When a dead agent is started again.
    pub restarts_at: Duration,
    pub booted_at: Duration,
    pub dropped_step: Option<Step>,
    pub disk: Disk,
    pub mailbox: Mailbox,
    pub cloud: Vec<Listed>,
    /// The kind of the shutdown that is being held, and when it has to be let go.
    pub shutdown: Option<(Kind, Duration)>,
    /// The last `lameduck drain` had `--then poweroff`.
    pub person_wants_off: bool,
    /// A gate has asked for a power-off in this boot.
    pub gate_wants_off: bool,
    /// The slot generation that last got a `Pending` update.
    pub pending_generation: Option<u64>,
}

/// What an agent leaves for its successor.
#[derive(Default)]
pub struct Disk {
    run: Option<RunWithSteps<Step>>,
    is_from_this_boot: bool,
    ledger: Ledger,
}

pub struct Mailbox {
    /// A cloud's metadata, which a cache delays, rather than a key in the store.
    pub is_metadata: bool,
    pub request: Option<Request>,
    pub note: Option<Note>,
    /// What the cache serves.
    cached: Option<Request>,
    cached_until: Duration,
    pub answers: Vec<Answer>,
    published_at: Duration,
    /// The machine reaches neither its mailbox nor the store until then.
    pub cut_off_until: Duration,
    pub outages: u32,
}

/// An event that the cloud lists.
pub struct Listed {
    pub event: CloudEvent,
    pub asker: usize,
    pub due: Duration,
    /// If not, its time passes with the machine up.
    pub happens: bool,
    /// Nothing has kept the agent from serving it.
    pub undisturbed: bool,
}

impl Mailbox {
    /// The longest that a request takes to reach an agent that is watching.
    pub fn lag(&self) -> Duration {
        seconds(if self.is_metadata { 16 } else { 1 })
    }
}

impl Machine {
    pub fn new(index: usize, shared: &mut Shared) -> Self {
        let never = Duration::ZERO;
        let mailbox = Mailbox {
            is_metadata: shared.store.limit.is_none() || shared.one_in(3),
            request: None,
            note: None,
            cached: None,
            cached_until: never,
            answers: Vec::new(),
            published_at: never,
            cut_off_until: never,
            outages: 0,
        };
        shared.note(index, format_args!("metadata: {}, slots: {:?}", mailbox.is_metadata, shared.store.limit));
        Self {
            index,
            power: PowerState::On,
            evidence: Evidence::default(),
            agent: None,
            restarts_at: never,
            booted_at: never,
            dropped_step: None,
            disk: Disk::default(),
            mailbox,
            cloud: Vec::new(),
            shutdown: None,
            person_wants_off: false,
            gate_wants_off: false,
            pending_generation: None,
        }
    }

    fn clocks(&self, shared: &Shared) -> Now {
        Now { moment: Moment::after_boot(shared.now - self.booted_at + seconds(10)), wall: shared.wall_clock() }
    }

    fn with_agent<T>(&mut self, shared: &mut Shared, act: impl FnOnce(&mut Agent, &mut Host<'_>) -> T) -> Option<T> {
        let now = self.clocks(shared);
        Some(act(self.agent.as_mut()?, &mut Host { index: self.index, now, evidence: &mut self.evidence, shared }))
    }

    /// Sends an event to the agent. `None` if it is not running.
    pub fn try_send(&mut self, event: Event, shared: &mut Shared) -> Option<Result<(), Refusal>> {
        self.with_agent(shared, |agent, host| agent.handle(Input::Event(event), host))
    }

    pub fn send(&mut self, event: Event, shared: &mut Shared) {
        self.try_send(event, shared);
    }

    /// The agent's desired slot, if it is running and can reach the store.
    pub fn slot(&self, now: Duration) -> Option<Slot> {
        self.agent.as_ref().filter(|_| now >= self.mailbox.cut_off_until).map(|agent| agent.snapshot.slot)
    }

    /// Marks the listed events as ones that the agent may be unable to serve.
    pub fn disturb(&mut self) {
        self.cloud.iter_mut().for_each(|listed| listed.undisturbed = false);
    }

    pub fn kill_agent(&mut self, restarts_at: Duration) {
        if let Some(agent) = self.agent.take() {
            let (run, ledger) = (agent.controller.current().cloned(), agent.inbox.ledger().clone());
            self.disk = Disk { run, is_from_this_boot: true, ledger };
        }
        self.restarts_at = restarts_at;
        self.disturb();
    }

    fn start_agent(&mut self, shared: &mut Shared) {
        let (plan, steps) = config(self.dropped_step, shared.store.limit.is_some());
        let timing = if self.mailbox.is_metadata { MailboxTiming::METADATA } else { MailboxTiming::STORE };
        let Disk { run, is_from_this_boot, ledger } = std::mem::take(&mut self.disk);
        self.agent = Some(Agent::new(Controller::new(plan, steps, String::new), InboxState::new(timing, ledger)));
        self.pending_generation = None;
        self.with_agent(shared, |agent, host| {
            let since = if is_from_this_boot { Event::Restarted } else { Event::Booted(host.now.wall) };
            let actions = run.map(|run| agent.controller.resume(run, since, host.now));
            agent.perform(actions.unwrap_or_default(), host);
        });
    }

    pub fn switch_off(&mut self, power: PowerState, shared: &mut Shared) {
        shared.note(self.index, format_args!("goes {power:?}"));
        self.kill_agent(Duration::MAX);
        self.power = power;
        self.shutdown = None;
        self.cloud.clear();
    }

    pub fn boot(&mut self, shared: &mut Shared) {
        self.switch_off(PowerState::On, shared);
        self.booted_at = shared.now;
        self.restarts_at = shared.now + seconds(2);
        self.disk.is_from_this_boot = false;
        self.person_wants_off = false;
        // A request that the cache has yet to serve arrives in this boot.
        self.gate_wants_off &= self.mailbox.is_metadata && self.mailbox.cached != self.mailbox.request;
        self.evidence.come_back(Step::Stop, shared.now);
        if self.mailbox.is_metadata {
            // A gate drops what the console showed before a boot.
            self.mailbox.answers.clear();
        }
    }

    pub fn begin_shutdown(&mut self, kind: Kind, shared: &mut Shared) {
        if self.power != PowerState::On || self.shutdown.is_some() {
            return;
        }
        shared.note(self.index, format_args!("shuts down for {kind}"));
        if self.agent.is_none() {
            // The guard drains in its place.
            self.start_agent(shared);
        }
        let limit = seconds(shared.rng.u64(5..60));
        self.evidence.ask(kind, false, true, shared.now, shared.now + limit);
        self.shutdown = Some((kind, shared.now + limit.min(TIMEOUT)));
        self.disturb();
        let limit = Some(self.clocks(shared).moment + limit);
        self.send(Event::Notice(Notice { limit, ..Notice::new("logind", Cause::ShutdownDelay, kind) }), shared);
    }

    /// Plays what happens inside the machine, each thing at its own instant.
    pub fn run_until(&mut self, end: Duration, shared: &mut Shared) {
        while let Some(agent) = &self.agent {
            let start = Moment::after_boot(seconds(10));
            let timer = agent.controller.next_wake().map(|moment| self.booted_at + moment.since(start));
            let next = timer.into_iter().chain(agent.next_task_end()).min().filter(|next| *next <= end);
            if let Some((kind, limit)) = self.shutdown {
                if agent.snapshot.has_settled_for("logind") {
                    return if kind == Kind::Reboot {
                        self.boot(shared)
                    } else {
                        self.switch_off(PowerState::Off, shared)
                    };
                }
                assert!(next.unwrap_or(end) <= limit, "a shutdown was held past its deadline");
            }
            let Some(next) = next else { return };
            shared.now = next.max(shared.now);
            self.with_agent(shared, Agent::wake);
        }
    }

    /// What the agent and its cloud do once a second.
    pub fn poll(&mut self, shared: &mut Shared) {
        if self.agent.is_none() && shared.now >= self.restarts_at {
            self.start_agent(shared);
        }
        self.read_mailbox(shared);
        self.watch_cloud(shared);
        self.evidence.note_terminate(self.shutdown.is_some());
        let clocks = self.clocks(shared);
        let Some(agent) = &mut self.agent else { return };
        if agent.is_working() {
            self.evidence.note_work(shared.now);
        }
        let reaches_store = shared.now >= self.mailbox.cut_off_until.max(shared.store.down_until);
        let is_due = agent.has_unpublished_answers
            || (!agent.snapshot.settled && shared.now >= self.mailbox.published_at + HEARTBEAT);
        if is_due && (self.mailbox.is_metadata || reaches_store) {
            self.mailbox.answers = agent.inbox.answers(&agent.snapshot, true, clocks);
            self.mailbox.published_at = shared.now;
            agent.has_unpublished_answers = false;
        }
        if agent.snapshot.power.is_some() {
            assert!(self.person_wants_off || self.gate_wants_off, "it powered off, and nobody wants that");
            self.begin_shutdown(Kind::Stop, shared);
        }
    }

    fn read_mailbox(&mut self, shared: &mut Shared) {
        let now = self.clocks(shared);
        let (Some(agent), mailbox) = (&mut self.agent, &mut self.mailbox) else { return };
        if shared.now < mailbox.cut_off_until || (!mailbox.is_metadata && shared.now < shared.store.down_until) {
            return agent.inbox.read_failed();
        }
        if shared.now >= mailbox.cached_until {
            let kept_for = if mailbox.is_metadata { shared.rng.u64(..16) } else { 0 };
            mailbox.cached.clone_from(&mailbox.request);
            mailbox.cached_until = shared.now + seconds(kept_for);
        }
        let Some(action) = agent.inbox.read(mailbox.cached.as_ref(), &agent.snapshot, now) else { return };
        agent.has_unpublished_answers = true;
        let id = mailbox.cached.as_ref().map(|request| request.id.clone()).unwrap_or_default();
        let event = match action {
            InboxAction::Send(event) => event,
            InboxAction::Probe | InboxAction::Ignore(_) => {
                return shared.note(self.index, format_args!("request {id}: {action:?}"));
            }
        };
        shared.note(self.index, format_args!("takes request {id}"));
        let is_cancel = matches!(event, Event::Cancel { .. });
        let refused = matches!(self.try_send(event, shared), Some(Err(_)));
        if is_cancel {
            self.disturb();
        }
        let Some(agent) = &mut self.agent else { return };
        if refused || (is_cancel && agent.snapshot.current_report().is_none()) {
            let state = if refused { AnswerState::Refused } else { AnswerState::Ready };
            agent.inbox.reply(&id, Answer::new(state), now.moment);
        }
    }

    fn watch_cloud(&mut self, shared: &mut Shared) {
        let Some(snapshot) = self.agent.as_ref().map(|agent| &agent.snapshot) else { return };
        if self.cloud.is_empty() && snapshot.events_of("cloud", "events").next().is_none() {
            return;
        }
        let poll = Poll {
            trigger: "cloud".to_owned(),
            source: "events".to_owned(),
            events: self.cloud.iter().map(|listed| listed.event.clone()).collect(),
            unreadable: Vec::new(),
            policy: WatchPolicy { on_failure: OnFailure::Release, rejoin_after: REJOIN_AFTER },
        };
        self.with_agent(shared, |agent, host| agent.handle(Input::Poll(poll), host).unwrap());
        let Some(snapshot) = self.agent.as_ref().map(|agent| &agent.snapshot) else { return };
        let is_released = |it: &Listed| {
            it.event.cause == Cause::Held
                && snapshot.released_events("cloud", "events", OnFailure::Release).any(|(id, _)| id == it.event.id)
        };
        let Some(index) = self.cloud.iter().position(|it| is_released(it) || shared.now >= it.due) else { return };
        let is_only_one = snapshot.events_of("cloud", "events").eq([&*self.cloud[index].event.id]);
        let hook = snapshot.hook_action("cloud", "events", OnFailure::Release).filter(|_| is_only_one);
        let was_released = is_released(&self.cloud[index]);
        let listed = self.cloud.remove(index);
        shared.note(self.index, format_args!("event {} is due, with {hook:?}", listed.event.id));
        if was_released && hook == Some(HookAction::Complete("CONTINUE")) {
            self.evidence.expect_pass_is_true(listed.asker, self.evidence.askers[listed.asker].came);
        }
        if listed.undisturbed {
            self.evidence.expect_essential_step(listed.asker);
        }
        match listed.event.kind {
            _ if !listed.happens => {}
            Kind::Terminate => self.switch_off(PowerState::Gone, shared),
            kind => self.begin_shutdown(kind, shared),
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.agent.as_ref().and_then(|agent| agent.controller.run()).is_some_and(|run| run.state() == RunState::Waiting)
    }

    pub fn is_at_rest(&self) -> bool {
        let is_quiet = |Agent { controller, .. }: &Agent| {
            controller.next_wake().is_none() && controller.run().is_none_or(Run::is_settled)
        };
        self.power != PowerState::On
            || (self.shutdown.is_none() && self.cloud.is_empty() && self.agent.as_ref().is_some_and(is_quiet))
    }

    /// What an operator does after a bad day: starts the machine if it is off, and undrains it.
    pub fn put_back_in_service(&mut self, shared: &mut Shared) {
        if self.power == PowerState::Gone {
            shared.store.slots.records[self.index].holder = None;
            return;
        }
        if self.power == PowerState::Off {
            self.boot(shared);
            self.start_agent(shared);
        }
        self.send(Event::Cancel { request: None }, shared);
    }

    pub fn expect_in_service(&self, store: &Store) {
        assert!(
            self.power != PowerState::On || !self.evidence.is_out_of_service(),
            "m{} has a step that was never undone",
            self.index
        );
        assert!(store.slots.records[self.index].holder.is_none(), "m{} is in service and holds a slot", self.index);
    }
}
