//! What creating, changing and deleting a gate do.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use lameduck_remote::gate::{Answer, Conclusion, Grade, Options, Session, Target, Then, Verdict};
use lameduck_remote::text;
use lameduck_remote::values::Period;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::gate::Gate;
use crate::groups::{Groups, Member};
use crate::plugin::messages::Diagnostic;
use crate::settings::{RELEASE_VARIABLE, Settings};
use crate::{flags, progress, readiness};

const READY_TIMEOUT: Period = Period::seconds(10 * 60);
const STATUS_TIMEOUT: Period = Period::seconds(20);
/// How long a request and its first report may be on their way.
const LONGEST_LAG: Duration = Duration::from_secs(180);

/// A warning, if any, or the error that stops the change.
pub type Outcome = Result<Option<Diagnostic>, Diagnostic>;

/// What a gate remembers from one apply to the next, in Terraform's private state.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// A delete has asked the machine to drain, and did not finish.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub begun: bool,
    /// When such a delete last ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asked_at: Option<SystemTime>,
    /// The last report that it read.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_read: Option<Answer>,
    /// Another server's gate has been created under this one's name, so a request could reach that server.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    name_taken: bool,
    /// Another gate has been created for this one's `server_id`, so its server may be staying.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub id_taken: bool,
    /// Where the last probe found the machine. It is kept as the attribute `place`, which 0.1.0 did not have.
    #[serde(skip)]
    pub seen_in: Option<String>,
}

impl Memory {
    pub fn decode(private: &[u8]) -> Self {
        serde_json::from_slice(private).unwrap_or_default()
    }

    /// Whether `report` shows the machine in service. One from before the request clears `begun` only once a newer one is
    /// overdue.
    fn shows_service(&self, report: &Answer) -> bool {
        let is_news = self.last_read.as_ref().is_none_or(|known| report.is_later_than(known));
        let is_overdue = self.asked_at.is_none_or(|at| at.elapsed().is_ok_and(|since| since > LONGEST_LAG));
        (!self.begun || is_news || is_overdue) && !report.is_out()
    }
}

/// The gates that this apply has created.
pub type Created = RefCell<Vec<Gate>>;

pub struct Lifecycle<'a> {
    pub gate: &'a Gate,
    pub settings: &'a Settings,
    pub groups: &'a Groups,
    pub created: &'a Created,
    pub stop: &'a CancellationToken,
}

impl Lifecycle<'_> {
    pub async fn create(&self, memory: &mut Memory) -> Outcome {
        // In a replacement, Terraform passes on the old gate's private state.
        *memory = Memory::default();
        self.created.borrow_mut().push(self.gate.clone());
        if !self.gate.is_enabled() {
            return Ok(None);
        }
        let member = self.member(false);
        member.iter().for_each(Member::join);
        let limit = self.gate.ready_timeout.unwrap_or(READY_TIMEOUT);
        let deadline = Instant::now() + limit.0;
        let warning = self.probe(memory, None).await?;
        let ready =
            self.stop.run_until_cancelled(readiness::wait(self.gate, &self.settings.variables(), deadline)).await;
        ready.ok_or_else(|| self.error("is not ready", "Interrupted."))?.map_err(|error| {
            self.error("is not ready", format!("The `ready_timeout` of {limit} ran out: {error:#}"))
        })?;
        member.into_iter().for_each(Member::succeed);
        Ok(warning)
    }

    /// Probes again if the last probe no longer proves that the delete will work.
    pub async fn update(&self, before: &Gate, memory: &mut Memory) -> Outcome {
        if before.probes() && before.address == self.gate.address {
            return Ok(None);
        }
        // A store's place is the machine itself. Only a new name says that another one is meant.
        let is_same_member =
            before.address.is_store() && self.gate.address.is_store() && before.name() == self.gate.name();
        let expected = memory.seen_in.clone().filter(|_| is_same_member);
        self.probe(memory, expected).await
    }

    pub async fn delete(&self, memory: &mut Memory) -> Outcome {
        if !self.gate.is_enabled() {
            return Ok(None);
        }
        let (target, mut options) = self.prepare("was not drained")?;
        options.seen_in = options.seen_in.or_else(|| memory.seen_in.clone());
        if !options.skips(target.name()) {
            self.refuse_if_ambiguous(memory)?;
        }
        let kept = self.gate.keep && !self.settings.releases([&self.gate.server_id, target.name()]);
        if kept {
            options.then = Then::Hold;
        }
        // A teardown does not queue: like fleet slots, `max_concurrent` protects a cluster that is meant to live on.
        let member = if options.teardown { None } else { self.member(memory.begun) };
        if let Some(member) = &member {
            let place =
                if memory.begun { "at the head of the queue, since its drain has begun" } else { "for its turn" };
            progress::show(self.gate.name(), &format!("waiting {place}"));
            self.wait_until_admitted(member).await?;
        }
        let conclusion = self.run(&target, &options, "was not drained").await?;
        let is_in_service = matches!(&conclusion.verdict, Verdict::Failed(it) if !it.is_out());
        memory.begun = !is_in_service && (memory.begun || conclusion.may_have_asked);
        memory.asked_at = conclusion.may_have_asked.then(SystemTime::now).or(memory.asked_at);
        conclusion.last_read.iter().for_each(|report| report.keep_as_latest(&mut memory.last_read));
        let conclusion = self.require_pass(conclusion, &target, &options, "was not drained")?;
        if kept && conclusion.verdict != Verdict::Gone {
            let advice = format!(
                "The gate has `keep = true`. To let the delete go ahead, run again with {RELEASE_VARIABLE}={}, or add that \
                 to the provider's `release`. To put the machine back in service, use `lameduck gate --cancel`.",
                self.gate.server_id
            );
            return Err(self.error("is kept", format!("{}.\n\n{advice}", conclusion.message)));
        }
        member.into_iter().for_each(Member::succeed);
        Ok(self.warning(conclusion))
    }

    /// Fails if a new gate leaves it unclear whether this one should drain, or which machine it would reach.
    fn refuse_if_ambiguous(&self, memory: &mut Memory) -> Result<(), Diagnostic> {
        memory.id_taken |= self.created.borrow().iter().any(|new| new.takes_id_of(self.gate));
        memory.name_taken |= self.created.borrow().iter().any(|new| new.takes_name_of(self.gate));
        let skip = format!("run again with LAMEDUCK_SKIP={}", self.gate.server_id);
        let advice = if memory.id_taken {
            format!(
                "A new gate has the same `server_id`. If the server stays, {skip}. If it is being replaced, drain the \
                 old one first, and set `server_id` to the server's `id`."
            )
        } else if memory.name_taken {
            format!(
                "Its replacement has the same name, and could take the request. Once the old machine is drained or gone, \
                 {skip}. Give each machine a fleet `name` of its own, or do without `create_before_destroy`."
            )
        } else {
            return Ok(());
        };
        Err(self.error("was not asked to drain", advice))
    }

    /// Where the machine is, if the gate has probed and yet does not know. A failure leaves that to the next refresh.
    pub async fn locate(&self) -> Option<String> {
        if self.gate.place.is_some() || !self.gate.probes() || self.gate.address.is_store() {
            return None;
        }
        self.status().await?.seen_in
    }

    /// Brings `begun` up to date after a failed delete, whose drain may have been called off or may have begun late.
    pub async fn follow_drain(&self, memory: &mut Memory) {
        if let Some(last) = self.status().await.as_ref().and_then(|status| status.verdict.answer()) {
            memory.begun = !memory.shows_service(last);
        }
    }

    async fn status(&self) -> Option<Conclusion> {
        let (target, options) = self.prepare("").ok()?;
        let options = &Options { status: true, timeout: Some(STATUS_TIMEOUT), ..options };
        let variables = &self.settings.variables();
        let session = Session { options, variables, timeout_name: "", progress: &|_| {}, stop: self.stop.clone() };
        target.run(&session).await.ok()
    }

    async fn wait_until_admitted(&self, member: &Member) -> Result<(), Diagnostic> {
        let reason = match self.stop.run_until_cancelled(member.wait_until_admitted()).await {
            Some(Ok(())) => return Ok(()),
            Some(Err(failed)) => format!("Its group has stopped at {failed}."),
            None => "Interrupted while waiting for its turn.".to_owned(),
        };
        Err(self.error("was not asked to drain", reason))
    }

    async fn probe(&self, memory: &mut Memory, seen_in: Option<String>) -> Outcome {
        if !self.gate.probes() {
            return Ok(None);
        }
        let (target, options) = self.prepare("failed its probe")?;
        // `ack_timeout` and `timeout` are meant for a drain, and a probe has to outwait the first boot.
        let limit = Some(self.gate.ready_timeout.unwrap_or(READY_TIMEOUT));
        let options = Options { probe: true, ack_timeout: limit, timeout: limit, seen_in, ..options };
        let conclusion = self.run(&target, &options, "failed its probe").await?;
        let conclusion = self.require_pass(conclusion, &target, &options, "failed its probe")?;
        if conclusion.seen_in.is_some() {
            memory.seen_in.clone_from(&conclusion.seen_in);
        }
        Ok(self.warning(conclusion))
    }

    fn prepare(&self, failure: &str) -> Result<(Target, Options), Diagnostic> {
        let options = || flags::options(self.gate, &self.settings.variables());
        let prepared = self.settings.target(self.gate).and_then(|target| Ok((target, options()?)));
        prepared.map_err(|error| self.error(failure, format!("{}: {error:#}", self.gate.address.mailbox)))
    }

    async fn run(&self, target: &Target, options: &Options, failure: &str) -> Result<Conclusion, Diagnostic> {
        if self.stop.is_cancelled() {
            return Err(self.error(failure, "Interrupted before it was asked."));
        }
        let progress = |line: &str| progress::show(self.gate.name(), line);
        let timeout_name = if options.probe { "`ready_timeout`" } else { "`timeout`" };
        let variables = &self.settings.variables();
        let session = Session { options, variables, timeout_name, progress: &progress, stop: self.stop.clone() };
        let conclusion = target.run(&session).await.map_err(|error| self.error(failure, format!("{error:#}")))?;
        progress(&conclusion.message);
        Ok(conclusion)
    }

    fn require_pass(
        &self,
        conclusion: Conclusion,
        target: &Target,
        options: &Options,
        failure: &str,
    ) -> Result<Conclusion, Diagnostic> {
        if conclusion.grade.passes() {
            return Ok(conclusion);
        }
        let next_steps = if options.probe { String::new() } else { conclusion.next_steps(target) };
        // Terraform tells a provider no addresses, and adds none to the error of a delete.
        let find =
            format!("To find its resource:\n  terraform state list -id={}", text::shell_word(&self.gate.server_id));
        let parts = [conclusion.warning.clone().unwrap_or_default(), conclusion.output_block(), next_steps + &find];
        let parts = std::iter::once(&conclusion.message).chain(&parts).map(|part| part.trim_end());
        let detail = parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n");
        Err(Diagnostic::error(format!("Machine {} {failure}", conclusion.label(self.gate.name())), detail))
    }

    fn member(&self, resumed: bool) -> Option<Member> {
        let group = self.gate.address.group.as_deref().unwrap_or_default();
        Some(self.groups.member(group, self.gate.name(), self.gate.max_concurrent?, resumed))
    }

    fn error(&self, what: &str, detail: impl Into<String>) -> Diagnostic {
        Diagnostic::error(format!("Machine {} {what}", self.gate.name()), detail)
    }

    /// The warning for a pass that had no drain. "Gone" gets one too: the machine went undrained.
    fn warning(&self, conclusion: Conclusion) -> Option<Diagnostic> {
        if let Some(warning) = conclusion.warning {
            return Some(Diagnostic::warning(format!("Machine {} needs attention", self.gate.name()), warning));
        }
        let unproven = conclusion.grade == Grade::Waived || conclusion.verdict == Verdict::Gone;
        unproven
            .then(|| Diagnostic::warning(format!("Machine {} was let through", self.gate.name()), conclusion.message))
    }
}

#[cfg(test)]
mod tests {
    use lameduck_remote::gate::AnswerState;

    use super::*;

    #[test]
    fn an_idle_agent_that_has_said_nothing_new_is_in_service_once_the_lag_has_passed() {
        let idle = Answer::new(AnswerState::Idle);
        let after = |wait| Memory {
            begun: true,
            asked_at: Some(SystemTime::now() - wait),
            last_read: Some(idle.clone()),
            ..Memory::default()
        };
        assert!(!after(Duration::ZERO).shows_service(&idle));
        assert!(after(Duration::ZERO).shows_service(&Answer { seq: 1, ..idle.clone() }));
        assert!(after(2 * LONGEST_LAG).shows_service(&idle));
        assert!(!after(2 * LONGEST_LAG).shows_service(&Answer::new(AnswerState::Failed)));
    }
}
