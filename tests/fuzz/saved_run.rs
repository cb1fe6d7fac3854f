//! Whatever opens as a saved run must be safe to run and to report. The state file's unit tests use this too.

use super::drain::{Action, Cause, Event, Moment, Notice};
use super::parse;
use super::protocol::Kind;

pub fn check(bytes: &[u8]) {
    let Ok((work, _)) = parse(bytes) else { return };
    let notice = Event::Notice(Notice::new("guard", Cause::StopPhase, Kind::Terminate));
    for since in [Event::Restarted, Event::Booted(jiff::Timestamp::MAX)] {
        let (mut run, mut now) = (work.run.clone(), Moment::default());
        let story = [since, Event::Tick, Event::Cancel { request: None }, Event::Tick, notice.clone(), Event::Tick];
        let mut events: Vec<Event> = story.into_iter().rev().collect();
        while let Some(event) = events.pop() {
            for action in run.handle(event, now).unwrap_or_default() {
                let Action::Start(start) = action else { continue };
                assert!(start.job.step < work.steps.len());
                // Every other job ends, and the rest run out of time.
                if start.job.number % 2 == 0 {
                    events.push(Event::Ended { job: start.job, succeeded: true, detail: String::new() });
                }
            }
            assert_eq!(run.report("", None, now).steps.len(), work.steps.len());
            now = run.next_wake().unwrap_or(now);
        }
    }
}
