//! Whether the ephemeral disk of an allocation that has ended is still to be copied from its client.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::Value;

use super::client::{Allocation, Client};

pub struct Disk<'a> {
    pub client: &'a Client,
    pub ended: &'a Allocation,
}

impl Disk<'_> {
    /// Whether a replacement has yet to fetch it, which only begins at the end. Fails if none ever will.
    pub async fn is_needed(&self, run_started: Timestamp) -> Result<bool> {
        let (ended, mut next) = (self.ended, self.ended.next_allocation.clone());
        if next.is_empty() && ended.migrates_disk() != Some(false) {
            let has_failed = ended.client_status == "failed" && ended.desired_status == "run";
            if !has_failed && !ended.is_moving() {
                return Ok(false);
            }
            let is_due = has_failed && self.may_reschedule().await?;
            let is_stranded = !has_failed && self.is_stranded(run_started).await?;
            let Some(now) = self.allocation(&ended.id).await? else { return Ok(false) };
            if now.next_allocation.is_empty() && now.migrates_disk() == Some(true) {
                let Allocation { id, name, namespace, .. } = ended;
                ensure!(
                    !is_stranded,
                    "Nomad had no place for {namespace}/{name}, so its disk is not copied. Save it from `alloc/{id}` in \
                     the client's data folder; then stop the job, or make room and run `lameduck undrain`"
                );
                return Ok(is_due);
            }
            next = now.next_allocation;
        }
        // A replacement that a deploy has stopped before it began still passes the disk on.
        while !next.is_empty() {
            let replacement = self.allocation(&next).await?;
            let Some(replacement) = replacement.filter(|it| it.client_status == "pending") else { break };
            if replacement.desired_status == "run" {
                return Ok(replacement.migrates_disk() == Some(true));
            }
            next = replacement.next_allocation;
        }
        Ok(false)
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
        Ok(of_job.as_array().into_iter().flatten().any(takes_over))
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
