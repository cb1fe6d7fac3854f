//! Each member's record of itself in the store, and the sweep that removes the records of machines that are gone.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use lameduck_core::protocol::{Kind, Report, RunState};
use lameduck_core::text;
use lameduck_remote::clients::store::group::{Folder, Group, member_of};
use lameduck_remote::clients::store::{Change, Check, Entry};
use serde::{Deserialize, Serialize};

use super::{Settings, history};

/// A terminated machine is listed for this long, and a group is swept this often, unless `forget_after` is less.
const TERMINATED_TTL: Duration = Duration::from_secs(3600);
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(60);
/// The heartbeat of 0.1.0, whose records do not give theirs.
const FIRST_RELEASE_HEARTBEAT: Duration = Duration::from_secs(600);
/// A member that has been silent for this many heartbeats counts as dead. Each is up to a quarter late.
const MISSED_HEARTBEATS: u32 = 3;
const LONGEST_COMPARISON_PERIOD: Duration = Duration::from_secs(600);
/// Consul takes 64 operations in one transaction.
const MOST_DELETIONS: usize = 50;

/// A member's record. It is small, so that a whole group can be listed at once. States are text, since a later release
/// may add some.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub name: String,
    pub version: String,
    pub slots: u32,
    /// Whether a shutdown would wait for its drain. Unknown for 0.1.0 and for `lameduck run`.
    pub protected: Option<bool>,
    /// The digest of its config.
    pub config: Option<String>,
    /// The state of its current or last run, if it has had one.
    pub state: Option<String>,
    pub kind: Option<String>,
    pub step: Option<String>,
    pub detail: String,
    pub last_result: Option<LastResult>,
    pub seen: Timestamp,
    /// When it counts as dead, unless it has written again.
    pub dead_after: Option<Timestamp>,
    pub expires: Timestamp,
}

/// How a member's last drain ended. An undo leaves it as it is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastResult {
    pub state: String,
    pub ended: Timestamp,
}

/// What a member's record says of its agent.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct AgentFacts {
    pub protected: Option<bool>,
    pub config: String,
}

impl LastResult {
    /// The verdict in `report`, if it has one.
    pub(super) fn of(report: &Report) -> Option<Self> {
        let is_verdict = matches!(report.state, RunState::Drained | RunState::Failed | RunState::TimedOut);
        Some(Self { state: report.state.to_string(), ended: report.ended.filter(|_| is_verdict)? })
    }
}

impl Member {
    pub(super) fn new(settings: &Settings, name: &str, agent: AgentFacts, report: Option<&Report>) -> Self {
        let step = report.and_then(Report::current_step);
        let details = [report.map(|report| &report.detail), step.map(|step| &step.detail)];
        let detail = match report {
            Some(report) if report.earlier_boot && report.state == RunState::Drained => "started again since",
            _ => details.into_iter().flatten().find(|detail| !detail.is_empty()).map_or("", String::as_str),
        };
        let now = Timestamp::now();
        let mut member = Self {
            name: name.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            slots: settings.slots,
            protected: agent.protected,
            config: Some(agent.config),
            state: report.map(|report| report.state.to_string()),
            kind: report.map(|report| report.kind.to_string()),
            step: step.map(|step| step.name.clone()),
            detail: text::one_line(detail, 200),
            last_result: report.and_then(LastResult::of),
            seen: now,
            dead_after: now.checked_add(heartbeat(settings) * MISSED_HEARTBEATS).ok(),
            expires: now,
        };
        let lifetime = if member.is_gone() { sweep_period(settings) } else { settings.forget_after.0 };
        member.expires = now.checked_add(lifetime).unwrap_or(now);
        member
    }

    pub fn is_in(&self, state: RunState) -> bool {
        self.state == Some(state.to_string())
    }

    pub fn is_gone(&self) -> bool {
        self.is_in(RunState::Drained) && self.kind == Some(Kind::Terminate.to_string())
    }

    pub fn is_alive(&self, now: Timestamp) -> bool {
        let dead_after = self.dead_after.or(self.seen.checked_add(FIRST_RELEASE_HEARTBEAT * MISSED_HEARTBEATS).ok());
        Some(now) <= dead_after
    }
}

/// How often a member writes its record although nothing has changed.
pub(super) fn heartbeat(settings: &Settings) -> Duration {
    (settings.forget_after.0 / 4).min(LONGEST_HEARTBEAT)
}

/// How often a member compares its slot with the store although nothing has changed.
pub(super) fn comparison_period(settings: &Settings) -> Duration {
    (settings.forget_after.0 / 4).min(LONGEST_COMPARISON_PERIOD)
}

pub(super) fn sweep_period(settings: &Settings) -> Duration {
    settings.forget_after.0.min(TERMINATED_TTL)
}

/// Removes expired records, unless another member has done so within `period`.
///
/// A lease would not do: Consul ends a node's sessions when it leaves, which is before its last report.
pub(super) async fn sweep(group: &Group, period: Duration) -> Result<()> {
    let (key, now) = (group.swept_key(), Timestamp::now());
    let last = group.store.get(&key).await?;
    let swept_at = last.as_ref().and_then(|last| last.json::<Timestamp>().ok());
    if swept_at.is_some_and(|time| now.duration_since(time).unsigned_abs() < period) {
        return Ok(());
    }
    let first_to_try = Check::as_read(&key, &last);
    if !group.store.commit(&[first_to_try], &[Change::put(&key, &now)?]).await? {
        return Ok(());
    }
    for entry in group.store.read(&group.scope(Folder::Members, &[])).await? {
        if entry.json::<Member>().is_ok_and(|member| member.expires <= now)
            && let Err(error) = forget(group, &entry).await
        {
            tracing::warn!("cannot remove {}: {error:#}", entry.key);
        }
    }
    history::prune(group).await
}

/// Deletes a member's mailbox and then its record, unless it has written that since.
async fn forget(group: &Group, record: &Entry) -> Result<()> {
    let mail = group.store.read(&group.scope(Folder::Mail, &[&member_of(record)])).await?;
    let deletions: Vec<_> = mail.iter().chain([record]).map(|entry| Change::Delete(&entry.key)).collect();
    for part in deletions.chunks(MOST_DELETIONS) {
        group.store.commit(&[Check::Unchanged(record)], part).await?;
    }
    Ok(())
}
