//! The loop around the judge: makes the calls that it asks for, at a polite pace, and reports progress.

use std::cell::RefCell;
use std::mem::discriminant;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use lameduck_core::judge::{Closing, Goal, Judge, Next, Verdict};
use lameduck_core::text;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::conclusion::Details;
use super::{Conclusion, Mailbox, Options, Reading};
use crate::random::random_id;
use crate::retry;
use crate::retry::Backoff;
use crate::variables::Variables;

/// How long the gate stays quiet before it repeats its progress. The manual promises a line every 30 s.
const REMINDER: Duration = Duration::from_secs(25);
/// After this long without a post, polls are slow.
const LONG_WAIT: Duration = Duration::from_secs(30);
const CALL_TIMEOUT: Duration = Duration::from_secs(90);
const WITHDRAW_TIMEOUT: Duration = Duration::from_secs(15);
/// What the removal of the request gets after an interrupt, and the most of `--timeout` that is set aside for it.
const HURRIED_WITHDRAW: Duration = Duration::from_secs(3);
/// How long a post that was cut short may take to land.
const LATE_POST: Duration = Duration::from_secs(2);

/// One use of a gate. Dropping its future stops it at once, and leaves its request in the mailbox.
pub struct Session<'a> {
    pub options: &'a Options,
    /// Where the target looks for credentials.
    pub variables: &'a Variables,
    /// What the user calls `options.timeout`, for messages.
    pub timeout_name: &'a str,
    /// Gets one printable line at each change, and at least every 30 s.
    pub progress: &'a dyn Fn(&str),
    /// Cancelling this stops the gate and removes its request. The drain goes on.
    pub stop: CancellationToken,
}

/// The state that the loop of calls and the progress reminders share.
struct State {
    judge: Judge,
    started: Instant,
    /// The last reading by both clocks, since the first stands still while the computer sleeps.
    read_at: (Instant, SystemTime),
    /// Whether any read of the answers has worked.
    has_read_answers: bool,
    /// The same for the record.
    has_read_record: bool,
    /// Whether a post is under way.
    is_posting: bool,
    /// A post has failed without a refusal, so it may have arrived.
    has_lost_post: bool,
    /// The last call's error, if it failed.
    error: String,
    /// When the last progress line was printed, and that line.
    last_line: (Instant, String),
}

impl Session<'_> {
    /// `name` is the machine as `--skip` would name it, and `open` makes its mailbox. An error means that the options
    /// cannot work.
    pub(super) async fn run<M: Mailbox>(
        &self,
        name: &str,
        open: impl Future<Output = Result<M>>,
    ) -> Result<Conclusion> {
        let (goal, started) = (self.options.goal()?, Instant::now());
        let limit = self.options.timeout.map_or(Duration::MAX, |period| period.0);
        let left = || limit.saturating_sub(started.elapsed());
        let details = Details { name, timeout_name: self.timeout_name, ..Details::default() };
        let mut mailbox = match self.within(limit, open).await {
            Ok(opened) => opened?,
            Err(verdict) => {
                let details = Details { waiting_for: "finding credentials", elapsed: started.elapsed(), ..details };
                return Ok(Conclusion::of(verdict, goal, self.options, &details));
            }
        };

        let properties = mailbox.properties();
        let judge = Judge::new(self.options.settings(name, goal, properties, mailbox.budget().pace()));
        let last_line = (started, String::new());
        let state = RefCell::new(State {
            judge,
            started: Instant::now(),
            read_at: (Instant::now(), SystemTime::now()),
            has_read_answers: false,
            has_read_record: false,
            is_posting: false,
            has_lost_post: false,
            error: String::new(),
            last_line,
        });
        let work = async {
            tokio::select! {
                ending = self.decide(&mut mailbox, &state) => ending,
                never = self.remind(&state) => never,
            }
        };
        let only_reads = matches!(goal, Goal::Status | Goal::Locate);
        let reserve = if only_reads { Duration::ZERO } else { HURRIED_WITHDRAW.min(limit / 4) };
        let ending = self.within(left().saturating_sub(reserve), work).await;
        let (verdict, seen_in) = ending.unwrap_or_else(|verdict| (verdict, None));

        let State { judge, error, is_posting, has_lost_post, .. } = state.into_inner();
        if !matches!(verdict, Verdict::Gone | Verdict::Elsewhere(_)) {
            self.tidy_up(&mut mailbox, &judge, &verdict, left().min(WITHDRAW_TIMEOUT)).await;
            if is_posting && left() > LATE_POST {
                sleep(LATE_POST).await;
                self.tidy_up(&mut mailbox, &judge, &verdict, left().min(WITHDRAW_TIMEOUT)).await;
            }
        }
        let may_have_asked = judge.has_asked() || is_posting || has_lost_post;
        let details = Details {
            place: mailbox.place(),
            causes_of_silence: properties.causes_of_silence,
            obstacle: mailbox.obstacle(),
            waiting_for: judge.waiting_for(),
            unanswered: judge.is_unanswered(),
            may_yet_arrive: may_have_asked && !judge.has_asked(),
            is_stopping: judge.is_stopping(),
            doubts_pass: judge.doubts_pass(),
            was_draining: !judge.ids().is_empty() && judge.report().is_none_or(|report| report.left.is_some()),
            is_bare_metal: judge.is_bare_metal(),
            error,
            elapsed: started.elapsed(),
            ..details
        };
        Ok(Conclusion {
            seen_in,
            cloud_name: mailbox.cloud_name(),
            may_have_asked,
            last_read: judge.last_read().cloned(),
            ..Conclusion::of(verdict, goal, self.options, &details)
        })
    }

    /// The result of `work`, or the verdict that cut it short.
    async fn within<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Result<T, Verdict> {
        tokio::select! {
            biased;
            () = self.stop.cancelled() => Err(Verdict::Interrupted),
            result = work => Ok(result),
            () = sleep(limit) => Err(Verdict::TimedOut),
        }
    }

    /// The conclusion for a machine that `--skip` names. It needs no credentials.
    pub(super) fn skipped(&self, name: &str) -> Result<Option<Conclusion>> {
        let goal = self.options.goal()?;
        let skips = matches!(goal, Goal::Drain | Goal::Probe) && self.options.skips(name);
        Ok(skips.then(|| Conclusion::of(Verdict::Skipped, goal, self.options, &Details::default())))
    }

    /// The verdict, and where the machine is if a probe or a status has found it.
    async fn decide(&self, mailbox: &mut impl Mailbox, state: &RefCell<State>) -> (Verdict, Option<String>) {
        let verdict = match self.call_until_verdict(mailbox, state).await {
            // `--if-silent` is for a machine with no agent.
            Verdict::Silent => match bounded(mailbox.has_seen_agent()).await {
                Ok(true) => Verdict::Late(None),
                Ok(false) => Verdict::Silent,
                Err(error) => {
                    state.borrow_mut().error = text::one_line(&format!("{error:#}"), 500);
                    Verdict::Unreachable
                }
            },
            verdict => verdict,
        };
        let (Verdict::Gone, Some(seen_in)) = (&verdict, &self.options.seen_in) else {
            let was_found = matches!(verdict, Verdict::Ready(_) | Verdict::Status(..));
            return (verdict, if was_found { mailbox.scope().await.ok().flatten() } else { None });
        };
        match bounded(retry::while_transient(async || mailbox.scope().await, |_| {})).await {
            Ok(asked_in) => (Verdict::of_missing(seen_in, asked_in.unwrap_or_default()), None),
            Err(error) => {
                let message = format!("the machine was not found, and where the gate asked is not known: {error:#}");
                state.borrow_mut().error = text::one_line(&message, 500);
                (Verdict::Unreachable, None)
            }
        }
    }

    async fn call_until_verdict(&self, mailbox: &mut impl Mailbox, state: &RefCell<State>) -> Verdict {
        let pace = mailbox.budget().pace();
        let mut backoff = Backoff::new(pace, pace * 8);
        let started = state.borrow().started;
        let mut last_post = started;
        let mut last_call = None;
        // Why the request cannot be posted, which does not matter if the machine is off or gone.
        let mut refusal = None;
        loop {
            let next = state.borrow_mut().judge.next(started.elapsed());
            if let Next::Done(verdict) = next {
                return verdict;
            }
            if refusal.is_some() && state.borrow().judge.seems_on() {
                state.borrow_mut().error = refusal.unwrap_or_default();
                return Verdict::Unreachable;
            }
            let is_repeat = last_call.replace(discriminant(&next)) == Some(discriminant(&next));
            let is_urgent = state.borrow().judge.is_urgent();
            if is_repeat || !is_urgent {
                mailbox.budget().pause(last_post.elapsed() > LONG_WAIT).await;
            }
            let result = self.call(&next, mailbox, state).await;
            let posting = matches!(next, Next::Post(_));
            if posting {
                last_post = Instant::now();
            }
            let Err(error) = result else {
                // A read of the power between two failed posts does not mean that all is well.
                if next != Next::ReadPower {
                    backoff.reset();
                }
                self.report_change(&mut state.borrow_mut());
                continue;
            };
            let message = text::one_line(&format!("{error:#}"), 500);
            let is_new = std::mem::replace(&mut state.borrow_mut().error, message.clone()) != message;
            if retry::is_transient(&error) {
                if is_new {
                    (self.progress)(&format!("will try again: {}", mailbox.obstacle().unwrap_or(message)));
                }
                backoff.pause_after(&error).await;
            } else if posting {
                refusal = Some(message);
            } else if !matches!(next, Next::ReadRecord | Next::Erase) {
                return Verdict::Unreachable;
            }
        }
    }

    async fn call(&self, next: &Next, mailbox: &mut impl Mailbox, state: &RefCell<State>) -> Result<()> {
        let started = state.borrow().started;
        match next {
            Next::Post(action) => {
                let request = state.borrow_mut().judge.request(*action, random_id(), Timestamp::now());
                let note = state.borrow().judge.note().cloned();
                state.borrow_mut().is_posting = true;
                let result = bounded(mailbox.post(&request, note.as_ref())).await;
                state.borrow_mut().is_posting = false;
                state.borrow_mut().has_lost_post |= result.as_ref().is_err_and(retry::is_transient);
                state.borrow_mut().judge.posted(result.is_ok(), started.elapsed());
                result?;
                state.borrow_mut().error.clear();
            }
            Next::ReadPower => {
                let observation = bounded(mailbox.observe()).await?;
                state.borrow_mut().judge.observe(observation, started.elapsed());
            }
            Next::ReadRecord => {
                let result = bounded(mailbox.record()).await;
                // The record may refute the `drained` of a machine that is going off, so an outage is waited out.
                let mut state = state.borrow_mut();
                state.has_read_record |= result.is_ok();
                if !(result.as_ref().is_err_and(retry::is_transient)
                    && state.has_read_record
                    && state.judge.is_stopping())
                {
                    state.judge.read_record(result.as_ref().ok().cloned(), started.elapsed());
                }
                result?;
            }
            Next::Erase => {
                let result = bounded(mailbox.erase()).await;
                state.borrow_mut().judge.erased(result.is_ok());
                result?;
            }
            Next::ReadAnswers => {
                let reading = bounded(mailbox.answers()).await?;
                self.take_reading(reading, &mut state.borrow_mut());
            }
            Next::Done(_) => {}
        }
        Ok(())
    }

    fn take_reading(&self, reading: Reading, state: &mut State) {
        let now = state.started.elapsed();
        let (awake, wall) = std::mem::replace(&mut state.read_at, (Instant::now(), SystemTime::now()));
        state.judge.note_sleep(wall.elapsed().unwrap_or_default().saturating_sub(awake.elapsed()));
        match reading {
            Reading::Answers(answers) => {
                state.judge.read(&answers, now);
                state.has_read_answers = true;
                state.error.clear();
            }
            Reading::Sifted { current, all } => {
                let last = all.iter().rfind(|answer| !answer.state.is_reply()).or(all.last());
                if last.is_some_and(|last| !current.contains(last)) {
                    state.judge.read_doubtful(&all, now);
                }
                self.take_reading(Reading::Answers(current), state);
            }
            Reading::NewBoot => state.judge.found_new_boot(now),
            Reading::NoConsole(report) => {
                state.judge.read_doubtful(report.map(|it| *it).as_slice(), now);
                state.judge.found_no_console(now);
                "the console has gone, though the cloud says that the machine is on".clone_into(&mut state.error);
            }
            Reading::Unavailable(reason) => {
                // Clouds stop showing the answers as a machine goes off, which is no cause for a warning.
                let is_expected = state.has_read_answers || state.judge.is_stopping();
                if !is_expected && state.error != reason {
                    (self.progress)(&format!("will try again: {reason}"));
                }
                reason.clone_into(&mut state.error);
            }
        }
    }

    fn report_change(&self, state: &mut State) {
        let line = state.progress_line();
        if line != state.last_line.1 && state.judge.is_under_way() {
            (self.progress)(&line);
            state.last_line = (Instant::now(), line);
        }
    }

    async fn remind<T>(&self, state: &RefCell<State>) -> T {
        loop {
            let due = state.borrow().last_line.0 + REMINDER;
            sleep_until(due).await;
            let mut state = state.borrow_mut();
            if state.last_line.0.elapsed() >= REMINDER {
                let elapsed = state.started.elapsed();
                let (so_far, left) = (text::duration(elapsed), text::duration(state.judge.time_left(elapsed)));
                (self.progress)(&format!("{} ({so_far} so far, at most {left} more)", state.progress_line()));
                state.last_line.0 = Instant::now();
            }
        }
    }

    /// Brings the note up to date, and removes this gate's request.
    async fn tidy_up(&self, mailbox: &mut impl Mailbox, judge: &Judge, verdict: &Verdict, limit: Duration) {
        // A mailbox that has just failed for good gets one quiet try.
        let persist = *verdict != Verdict::Unreachable;
        let pace = mailbox.budget().pace();
        let mut backoff = Backoff::new(pace, pace * 4);
        let closing = judge.closing(verdict, Timestamp::now());
        let mut attempt = async || {
            let noted = match &closing {
                Closing::Leave => Ok(()),
                Closing::Write(note) => mailbox.write_note(note).await,
                Closing::Erase => mailbox.erase().await,
            };
            if !judge.ids().is_empty() {
                mailbox.withdraw(judge.ids()).await?;
            }
            noted
        };
        let attempts = async {
            loop {
                match attempt().await {
                    Err(error) if persist && retry::is_transient(&error) => backoff.pause_after(&error).await,
                    result => return result,
                }
            }
        };
        let interrupted = async {
            self.stop.cancelled().await;
            sleep(HURRIED_WITHDRAW).await;
        };
        let result = tokio::select! {
            result = attempts => result,
            _ = timeout(limit, interrupted) => Err(anyhow!("no answer in time")),
        };
        if persist && let Err(error) = result {
            (self.progress)(&text::one_line(
                &format!("could not remove the request or update the note: {error:#}"),
                500,
            ));
        }
    }
}

impl State {
    fn progress_line(&self) -> String {
        match self.judge.report() {
            Some(report) if report.left.is_some() => report.summary(),
            Some(report) => format!("{}; {}", report.summary(), self.judge.waiting_for()),
            None => self.judge.waiting_for().to_owned(),
        }
    }
}

async fn bounded<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|_| Err(retry::transient(anyhow!("no answer in time"))))
}
