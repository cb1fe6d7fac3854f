//! What becomes of the ephemeral disk of an allocation that has ended, which a replacement may copy from its client.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::Value;

use super::client::{Allocation, Client};

pub enum Fate {
    /// Nothing more will be copied, or should be.
    Settled,
    /// A replacement has yet to fetch it, which only begins at the end.
    Awaited,
    /// It should have been copied, and never will be.
    Stranded,
}

impl Fate {
    fn awaited_if(is_awaited: bool) -> Self {
        if is_awaited { Self::Awaited } else { Self::Settled }
    }
}

/// Fails unless `stranded` is empty, and says how to save those disks.
pub fn require_none(stranded: &[Allocation]) -> Result<()> {
    let named = |Allocation { id, name, namespace, .. }: &Allocation| format!("{namespace}/{name} (alloc/{id})");
    ensure!(
        stranded.is_empty(),
        "Nomad had no place for {}, so no replacement gets that disk. Save it from the client's data folder before Nomad \
         collects it; then stop the job, or make room and run `lameduck undrain`",
        Vec::from_iter(stranded.iter().map(named)).join(", ")
    );
    Ok(())
}

pub struct Disk<'a> {
    pub client: &'a Client,
    pub ended: &'a Allocation,
}

impl Disk<'_> {
    pub async fn fate(&self, run_started: Timestamp) -> Result<Fate> {
        let (ended, mut next) = (self.ended, self.ended.next_allocation.clone());
        if next.is_empty() && ended.migrates_disk() != Some(false) {
            let has_failed = ended.client_status == "failed" && ended.desired_status == "run";
            if !has_failed && !ended.is_moving() {
                return Ok(Fate::Settled);
            }
            let is_due = has_failed && self.may_reschedule().await?;
            let is_stranded = !has_failed && self.is_stranded(run_started).await?;
            let Some(now) = self.allocation(&ended.id).await? else { return Ok(Fate::Settled) };
            if now.next_allocation.is_empty() && now.migrates_disk() == Some(true) {
                return Ok(if is_stranded { Fate::Stranded } else { Fate::awaited_if(is_due) });
            }
            next = now.next_allocation;
        }
        // A replacement that a deploy has stopped before it began still passes the disk on.
        while !next.is_empty() {
            let replacement = self.allocation(&next).await?;
            let Some(replacement) = replacement.filter(|it| it.client_status == "pending") else { break };
            if replacement.desired_status == "run" {
                return Ok(Fate::awaited_if(replacement.migrates_disk() == Some(true)));
            }
            next = replacement.next_allocation;
        }
        Ok(Fate::Settled)
    }

    /// Whether a drain stopped the allocation with no place for its replacement. One that is placed later starts empty.
    async fn is_stranded(&self, run_started: Timestamp) -> Result<bool> {
        if self.is_queued().await? {
            return Ok(true);
        }
        if self.ended.ended_at() < Some(run_started) {
            return Ok(false);
        }
        let of_job = self.of_job("allocations").await?;
        let takes_over = |it: &Value| {
            it["Name"] == self.ended.name.as_str() && it["DesiredStatus"] == "run" && it["ClientStatus"] != "complete"
        };
        Ok(of_job.as_array().into_iter().flatten().any(takes_over) || self.is_still_wanted().await?)
    }

    /// Whether its service should have such an allocation. After a deployment has failed or paused, Nomad queues none.
    async fn is_still_wanted(&self) -> Result<bool> {
        let Allocation { name, namespace, job_id, task_group, .. } = self.ended;
        let job: Value = self.client.read(namespace, &["job", job_id]).await?.unwrap_or_default();
        let index = name.strip_suffix(']').and_then(|name| name.rsplit_once('[')?.1.parse::<u64>().ok());
        let has_it = |group: &Value| group["Name"] == task_group.as_str() && group["Count"].as_u64() > index;
        let is_live_service = job["Type"] == "service" && job["Stop"] == false;
        Ok(is_live_service && job["TaskGroups"].as_array().into_iter().flatten().any(has_it))
    }

    /// Whether the job of a failed allocation has work ahead. Each sign leads to the next, so they are read in that order.
    async fn may_reschedule(&self) -> Result<bool> {
        let is_deploying = self.of_job("deployment").await?["Status"] == "running";
        let evaluations = self.of_job("evaluations").await?;
        let has = |status: &str| evaluations.as_array().into_iter().flatten().any(|it| it["Status"] == status);
        Ok(is_deploying || has("pending") || (has("blocked") && self.is_queued().await?))
    }

    /// Whether an allocation of its group waits for a place.
    async fn is_queued(&self) -> Result<bool> {
        Ok(self.of_job("summary").await?["Summary"][&self.ended.task_group]["Queued"].as_u64() > Some(0))
    }

    async fn of_job(&self, part: &str) -> Result<Value> {
        Ok(self.client.read(&self.ended.namespace, &["job", &self.ended.job_id, part]).await?.unwrap_or_default())
    }

    async fn allocation(&self, id: &str) -> Result<Option<Allocation>> {
        self.client.read(&self.ended.namespace, &["allocation", id]).await
    }
}
