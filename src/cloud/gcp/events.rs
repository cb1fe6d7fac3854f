//! Turns the values of the metadata server's keys into events.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use lameduck_core::drain::{Cause, CloudEvent, Due, LAST_CHANCE, Moment, NoticeType, Urgency};
use lameduck_core::protocol::Kind;
use lameduck_core::text;
use lameduck_remote::files;
use lameduck_remote::net::http::Reply;
use lameduck_remote::values::Period;
use serde::Deserialize;

use crate::cloud::sources::before_boot;
use crate::host::{clock, disk};

/// The notice period that a machine with a GPU gets.
const USUAL_MAINTENANCE_NOTICE: Duration = Duration::from_secs(3600);

/// Reads the one-word value of a key that every machine has.
pub fn required_value(reply: Option<&Reply>) -> Result<String> {
    let reply = reply.context("the metadata server lacks a key that every Compute Engine machine has")?;
    let value = reply.text().trim().to_owned();
    let is_plain = !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    ensure!(is_plain, "{} sent an unexpected reply: {}", reply.origin, text::one_line(&value, 40));
    Ok(value)
}

pub fn preemption(reply: Option<&Reply>, notice: Duration) -> Result<Vec<CloudEvent>> {
    // The guest cannot see whether the machine will be stopped or deleted.
    let (id, due) = ("preempted".to_owned(), Due::Within(notice));
    let event = CloudEvent {
        id,
        about: NoticeType::Spot,
        cause: Cause::Removal,
        kind: Kind::Stop,
        due,
        urgency: Urgency::Certain,
    };
    Ok(Vec::from_iter((required_value(reply)? == "TRUE").then_some(event)))
}

/// Follows the `maintenance-event` key. It does not give the time of the stop, so that is counted from when the key
/// changed.
pub struct Maintenance {
    notice: Option<Period>,
    /// Keeps `changed` through a restart or a reload. It must not survive a reboot.
    file: PathBuf,
    /// When the key was seen to announce maintenance, if that is known.
    changed: Option<Moment>,
    /// Whether the last read found no notice.
    is_clear: bool,
    /// When the key was last read.
    read_at: Option<Moment>,
    /// A read has failed since, so a change may be as old as that read.
    has_failed: bool,
}

impl Maintenance {
    pub fn new(notice: Option<Period>, file: PathBuf) -> Self {
        let saved = files::read(&file, files::SMALL).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        // A notice that has run out was for an earlier event, and would leave this one's drain no time.
        let changed = saved.filter(|&changed| notice.is_some_and(|notice| clock::now().since(changed) < notice.0));
        Self { notice, file, changed, is_clear: false, read_at: None, has_failed: false }
    }

    pub fn read_failed(&mut self) {
        self.has_failed = true;
    }

    pub fn read(&mut self, reply: Option<&Reply>) -> Result<Vec<CloudEvent>> {
        Ok(Vec::from_iter(self.event(required_value(reply)? != "TERMINATE_ON_HOST_MAINTENANCE")))
    }

    fn event(&mut self, is_clear: bool) -> Option<CloudEvent> {
        let has_failed = std::mem::take(&mut self.has_failed);
        let blind_since = self.read_at.replace(clock::now()).filter(|_| has_failed);
        if self.is_clear != is_clear {
            self.is_clear = is_clear;
            let changed = blind_since.unwrap_or_else(clock::now);
            // After a long outage the time is unknown, and the earliest one would leave the drain none.
            let is_known = self.notice.is_some_and(|notice| clock::now().since(changed) < notice.0 / 2);
            self.changed = (!is_clear && is_known).then_some(changed);
            if let Err(error) = self.save() {
                tracing::warn!("gcp: a restart may start the drain for maintenance early: {error:#}");
            }
        }
        let (due, urgency) = match (self.notice, self.changed) {
            _ if is_clear => return None,
            (Some(notice), Some(changed)) => (Due::By(changed + notice.0), Urgency::Planned),
            (notice, _) => (Due::Within(notice.map_or(USUAL_MAINTENANCE_NOTICE, |notice| notice.0)), Urgency::Imminent),
        };
        Some(CloudEvent {
            id: "host".to_owned(),
            about: NoticeType::Maintenance,
            cause: Cause::Removal,
            kind: Kind::Stop,
            due,
            urgency,
        })
    }

    fn save(&self) -> Result<()> {
        disk::write_atomically(&self.file, &serde_json::to_vec(&self.changed)?, 0o600)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ShutdownDetails {
    stop_state: String,
    target_state: String,
    request_timestamp: String,
    max_duration: serde_json::Value,
}

pub fn graceful_shutdown(reply: Option<&Reply>) -> Result<Vec<CloudEvent>> {
    Ok(Vec::from_iter(reply.map(Reply::json).transpose()?.and_then(shutdown_event)))
}

fn shutdown_event(details: ShutdownDetails) -> Option<CloudEvent> {
    let requested = details.request_timestamp.parse::<Timestamp>().ok();
    let kind = if details.target_state == "DELETED" { Kind::Terminate } else { Kind::Stop };
    // A boot shows that a stop is over. A machine that still runs has yet to be deleted.
    if kind == Kind::Stop && requested.is_some_and(before_boot) {
        return None;
    }
    let (cause, due) = match details.stop_state.as_str() {
        "PENDING_STOP" => {
            let period = Period::deserialize(details.max_duration.get("seconds").unwrap_or(&details.max_duration)).ok();
            let end = match (requested, period) {
                (Some(start), Some(period)) => start.checked_add(period.0).ok(),
                _ => None,
            };
            (Cause::Held, end.map_or(Due::Unknown, Due::At))
        }
        // A Spot machine has only this long, and a standard one needs the rest of its 120 s to stop its services.
        "STOPPING" => (Cause::Removal, Due::Within(LAST_CHANCE)),
        _ => return None,
    };
    Some(CloudEvent {
        id: "graceful".to_owned(),
        about: NoticeType::Shutdown,
        cause,
        kind,
        due,
        urgency: Urgency::Certain,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn event(details: serde_json::Value) -> Option<CloudEvent> {
        shutdown_event(serde_json::from_value(details).unwrap())
    }

    #[test]
    fn maintenance_is_counted_from_the_change_until_it_ends_or_runs_out() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("changed");
        let start = |seconds| Maintenance::new(Some(Period::seconds(seconds)), file.clone());
        let (mut first, years) = (start(60), 1 << 30);
        assert_eq!(first.event(true), None);
        let planned = first.event(false);
        assert_eq!(start(60).event(false), planned);

        std::fs::write(&file, "0").unwrap();
        let old = start(years).event(false).unwrap();
        assert_eq!((old.due, old.urgency), (Due::By(Moment::default() + Period::seconds(years).0), Urgency::Planned));
        assert_eq!(start(1).event(false).unwrap().urgency, Urgency::Imminent);

        assert_eq!(start(years).event(true), None);
        assert_eq!(start(years).event(false).unwrap().urgency, Urgency::Imminent);
    }

    #[test]
    fn maintenance_that_an_outage_has_hidden_is_counted_from_the_last_read_before_that() {
        let folder = tempfile::tempdir().unwrap();
        let after_outage = |notice| {
            let mut host = Maintenance::new(Some(notice), folder.path().join("changed"));
            host.event(true);
            host.read_at = Some(Moment::default());
            host.read_failed();
            host.event(false).unwrap().due
        };
        let (years, second) = (Period::seconds(1 << 30), Period::seconds(1));
        assert_eq!(after_outage(years), Due::By(Moment::default() + years.0));
        assert_eq!(after_outage(second), Due::Within(second.0));
    }

    #[test]
    fn the_period_may_be_text_or_a_number() {
        for period in [json!("600"), json!(600), json!("600s"), json!({"seconds": "600"})] {
            let details = json!({"stopState": "PENDING_STOP", "requestTimestamp": "2119-01-01T00:00:00-08:00",
                "maxDuration": period});
            assert_eq!(event(details).unwrap().due, Due::At("2119-01-01T08:10:00Z".parse().unwrap()));
        }
    }

    #[test]
    fn neither_an_idle_machine_nor_one_that_has_started_since_is_stopping() {
        assert_eq!(event(json!({"stopState": "UNSPECIFIED"})), None);
        assert_eq!(event(json!({"stopState": "PENDING_STOP", "requestTimestamp": "2019-01-01T00:00:00Z"})), None);
    }

    #[test]
    fn a_deletion_outlasts_a_boot() {
        let details =
            json!({"stopState": "PENDING_STOP", "targetState": "DELETED", "requestTimestamp": "2019-01-01T00:00:00Z"});
        assert_eq!(event(details).map(|event| event.kind), Some(Kind::Terminate));
    }
}
