//! A running step's interface to its run.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use jiff::Timestamp;
use lameduck_core::drain::{Moment, NoticeType};
use lameduck_core::protocol::{Kind, OUTPUT_LINES};
use lameduck_core::text;
use lameduck_remote::{files, retry};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::environment::Prepared;
use super::only_if::{Work, Wrapped};
use super::{Facts, Step};
use crate::host::clock;
use crate::host::identity::host_name;
use crate::host::process::{self, LINE_LIMIT, Line};
use crate::host::trust::Trust;

const DETAIL_LIMIT: usize = 300;
const OUTPUT_LINE_LIMIT: usize = 200;

/// A built-in step's record of what it changed. It is saved with the run, for later attempts and for the undo.
pub type Memo = serde_json::Value;

/// A record with the node, pool or the like that it is about, since a step may be corrected between attempts.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WithSubject {
    subject: String,
    record: Memo,
}

/// The facts of one attempt at a step or its undo.
pub struct Attempt {
    pub run: String,
    pub run_started: Timestamp,
    pub trigger: String,
    pub kind: Kind,
    /// What the step runs for. An undo has no notice.
    pub notice: Option<NoticeType>,
    pub facts: Facts,
    /// Which attempt this is, counted from 1.
    pub number: u32,
    pub deadline: Moment,
    /// If the machine goes regardless, by when the step has to end. It is shared, since such a notice can come at any time.
    pub removal_cutoff: Rc<Cell<Option<Moment>>>,
    /// Whether the whole cluster is going. It is shared, since a teardown can join a run at any time.
    pub teardown: Rc<Cell<bool>>,
    pub memo: Option<Memo>,
    /// With a memo: what an earlier attempt began before this is outdated.
    pub work_counts_from: Option<Moment>,
    /// Only a rehearsal asks, which must lose nothing.
    pub is_rehearsal: bool,
    /// An earlier attempt has begun, and has not been undone.
    pub began_before: bool,
    /// This is the `terminate` part of a step whose `only_if` held, so it does not ask again.
    pub main_step_has_worked: bool,
    pub trust: Trust,
}

/// The runner's end of a `Context`, from which it reads the step's details and memos.
pub struct Progress {
    pub detail: watch::Receiver<String>,
    /// Each memo to save, with a channel to signal once it is saved.
    pub memos: mpsc::UnboundedReceiver<(Memo, oneshot::Sender<()>)>,
}

/// What a step is given for one attempt: its definition, the facts of the run, and helpers to retry, wait and run
/// programs.
pub struct Context {
    pub step: Step,
    pub attempt: Attempt,
    /// Cancelled when the step must stop. That ends its running programs.
    pub stop: CancellationToken,
    detail: watch::Sender<String>,
    memos: mpsc::UnboundedSender<(Memo, oneshot::Sender<()>)>,
    memo: RefCell<Option<Memo>>,
    work: Cell<Option<Work>>,
    /// The last lines that its programs printed, masked.
    output: RefCell<VecDeque<String>>,
    /// Each running program holds a clone, so one whose future is dropped stops counting.
    running_programs: Rc<()>,
    is_checking: Cell<bool>,
}

impl Context {
    pub fn new(step: Step, mut attempt: Attempt) -> (Self, Progress) {
        let (detail, detail_reader) = watch::channel(String::new());
        let (memos, memo_reader) = mpsc::unbounded_channel();
        let (work, memo) = match attempt.memo.as_ref().map(Wrapped::deserialize) {
            Some(Ok(Wrapped { work, record })) => (Some(work), record),
            _ => (None, attempt.memo.take()),
        };
        let context = Self {
            step,
            attempt,
            stop: CancellationToken::new(),
            detail,
            memos,
            memo: RefCell::new(memo),
            work: Cell::new(work),
            output: RefCell::default(),
            running_programs: Rc::default(),
            is_checking: Cell::new(false),
        };
        (context, Progress { detail: detail_reader, memos: memo_reader })
    }

    /// Creates a context outside any run, for `Step::probe`.
    pub fn for_probe(step: Step, instance: Option<String>, time: Duration) -> Self {
        let attempt = Attempt {
            run: String::new(),
            run_started: Timestamp::now(),
            trigger: "probe".to_owned(),
            kind: Kind::Unknown,
            notice: None,
            facts: Facts::outside_a_run(instance),
            removal_cutoff: Rc::default(),
            number: 1,
            deadline: clock::now() + time,
            teardown: Rc::default(),
            memo: None,
            work_counts_from: None,
            is_rehearsal: false,
            began_before: false,
            main_step_has_worked: false,
            trust: Trust::Person,
        };
        Self::new(step, attempt).0
    }

    /// Marks the attempt as a check. From then on `retry` tries only once, and `remember` is refused.
    pub(super) fn begin_check(&self) {
        self.is_checking.set(true);
    }

    pub fn time_left(&self) -> Duration {
        let Attempt { deadline, removal_cutoff, .. } = &self.attempt;
        removal_cutoff.get().map_or(*deadline, |cutoff| cutoff.min(*deadline)).since(clock::now())
    }

    /// Whether the machine goes even if the step fails. A step then does what it can in the time left, and does not
    /// stop at the first refusal.
    pub fn goes_regardless(&self) -> bool {
        self.attempt.removal_cutoff.get().is_some()
    }

    pub fn teardown(&self) -> bool {
        self.attempt.teardown.get()
    }

    /// Sets the step's detail: what it is waiting for, or what it did. That remains as the reason if time runs out.
    pub fn detail(&self, detail: impl AsRef<str>) {
        let detail = text::one_line(detail.as_ref(), DETAIL_LIMIT);
        self.detail.send_if_modified(|current| std::mem::replace(current, detail) != *current);
    }

    /// Saves a record for `undo`. Call it before the change, so that a crash cannot hide the change.
    pub async fn remember(&self, record: &impl Serialize) -> Result<()> {
        ensure!(!self.is_checking.get(), "a check changes nothing");
        self.memo.replace(Some(serde_json::to_value(record)?));
        self.save().await
    }

    /// Like `remember`, for a record that proves something about `subject`.
    pub async fn remember_about(&self, subject: &str, record: &impl Serialize) -> Result<()> {
        self.remember(&WithSubject { subject: subject.to_owned(), record: serde_json::to_value(record)? }).await
    }

    pub(super) fn work(&self) -> Option<Work> {
        self.work.get()
    }

    pub(super) async fn set_work(&self, work: Work) -> Result<()> {
        self.work.set(Some(work));
        self.save().await
    }

    async fn save(&self) -> Result<()> {
        let record = self.memo.borrow().clone();
        let memo = match self.work.get() {
            Some(work) => serde_json::to_value(Wrapped { work, record })?,
            None => record.unwrap_or_default(),
        };
        let (saved, wait) = oneshot::channel();
        self.memos.send((memo, saved)).ok().context("the run has ended")?;
        wait.await.context("the run has ended")
    }

    /// Returns the step's last record, from any attempt since the step was last undone.
    pub fn recall<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let record = |memo: Memo| WithSubject::deserialize(&memo).map_or(memo, |named| named.record);
        let memo = self.memo.borrow().clone().map(record);
        memo.map(serde_json::from_value).transpose().context("cannot read the step's undo record")
    }

    /// What the last record is about, if it names that.
    fn subject(&self) -> Option<String> {
        Some(WithSubject::deserialize(self.memo.borrow().as_ref()?).ok()?.subject)
    }

    /// Like `recall`, but without a record that is about another subject. One from 0.1.0 names none, and counts.
    pub fn recall_about<T: DeserializeOwned>(&self, subject: &str) -> Result<Option<T>> {
        if self.subject().is_some_and(|named| named != subject) { Ok(None) } else { self.recall() }
    }

    /// Repeats `call` while its errors are transient, showing each as the detail.
    pub async fn retry<T>(&self, mut call: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        if self.is_checking.get() {
            return call().await;
        }
        retry::while_transient(call, |error| self.detail(format!("{error:#}"))).await
    }

    /// Repeats `check` every `interval` for as long as it returns something to wait for.
    pub async fn wait_while(&self, mut check: impl AsyncFnMut() -> Result<Option<String>>) -> Result<()> {
        while let Some(waiting_for) = self.retry(async || check().await).await? {
            self.detail(waiting_for);
            self.pause().await;
        }
        Ok(())
    }

    /// Sleeps for the step's `interval`.
    pub async fn pause(&self) {
        tokio::time::sleep(self.step.interval.0).await;
    }

    /// Runs a program with the facts of this attempt, and logs its output. Returns its status and last line.
    pub async fn execute(&self, Prepared { mut process, secrets }: Prepared) -> Result<(ExitStatus, String)> {
        process.command.envs([
            ("LAMEDUCK_RUN", self.attempt.run.clone()),
            ("LAMEDUCK_KIND", self.attempt.kind.to_string()),
            ("LAMEDUCK_TRIGGER", self.attempt.trigger.clone()),
            ("LAMEDUCK_STEP", self.step.name.clone()),
            ("LAMEDUCK_ATTEMPT", self.attempt.number.to_string()),
            ("LAMEDUCK_SECONDS_LEFT", self.time_left().as_secs().to_string()),
            ("LAMEDUCK_TEARDOWN", u8::from(self.teardown()).to_string()),
            ("LAMEDUCK_REGARDLESS", u8::from(self.goes_regardless()).to_string()),
            ("LAMEDUCK_NOTICE", self.attempt.notice.map(|notice| notice.to_string()).unwrap_or_default()),
            ("LAMEDUCK_HOST", host_name()),
            // LAMEDUCK_INSTANCE is a gate's, and names the machine to drain.
            ("LAMEDUCK_INSTANCE_ID", self.attempt.facts.instance().unwrap_or_default()),
        ]);
        let (mut last_line, mut is_sampling) = (String::new(), false);
        let on_line = |line: Line<'_>| {
            if self.step.private {
                return;
            }
            last_line = text::one_line(&secrets.mask(line.text), LINE_LIMIT);
            self.detail(&last_line);
            self.keep_output(&last_line);
            if !line.sampled {
                self.log_output(&last_line);
            } else if !is_sampling {
                is_sampling = true;
                self.log_output("(further output is not logged)");
            }
        };
        let _running = self.running_programs.clone();
        let status = process.run(&self.stop, on_line).await;
        if self.stop.is_cancelled() {
            bail!("stopped");
        }
        Ok((status?, last_line))
    }

    /// Like `execute`, and also returns the program's standard output, which is not logged.
    pub async fn capture(&self, mut program: Prepared) -> Result<(ExitStatus, String, Vec<u8>)> {
        let (reader, writer) = std::io::pipe()?;
        program.process.stdout = Some(writer);
        let read = process::read_all(reader, files::SMALL);
        let (ended, output) = tokio::join!(self.execute(program), read);
        let (status, last_line) = ended?;
        Ok((status, last_line, output?))
    }

    fn keep_output(&self, line: &str) {
        let mut output = self.output.borrow_mut();
        if output.len() == OUTPUT_LINES {
            output.pop_front();
        }
        output.push_back(text::one_line(line, OUTPUT_LINE_LIMIT));
    }

    /// The last lines that the attempt's programs have printed. A `private` step has none.
    pub fn output(&self) -> Vec<String> {
        self.output.borrow().iter().cloned().collect()
    }

    pub(super) fn log_output(&self, line: &str) {
        let (run, step) = (self.attempt.run.as_str(), self.step.name.as_str());
        tracing::info!(target: crate::host::logging::STEP_OUTPUT, run, step, "{step}: {line}");
    }

    /// Whether a program is running. If so, a stopped step gets time to end it; any other step is dropped at once.
    pub fn runs_a_program(&self) -> bool {
        Rc::strong_count(&self.running_programs) > 1
    }
}
