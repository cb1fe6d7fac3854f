//! Runs Terraform or OpenTofu, and passes Ctrl-C on to it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::OptionFuture;
use tempfile::TempDir;
use tokio::process::Command;
use tokio::sync::mpsc::UnboundedReceiver;

use super::interrupt::{Interrupt, Lifeline, interrupt};
use super::{Arguments, PROGRESS_VARIABLE};
use crate::plan_check::{self, Changes, Plan};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// With `-detailed-exitcode`, a plan that has changes.
const HAS_CHANGES: i32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Shown,
    /// Errors are still shown.
    Hidden,
}

pub struct Terraform<'a> {
    program: PathBuf,
    folder: PathBuf,
    plan_flags: Vec<String>,
    apply_flags: Vec<String>,
    /// A private folder for the saved plan, which holds secrets, and for the provider's progress.
    scratch: TempDir,
    progress: BufReader<File>,
    /// What gates call their machines, and what to show instead.
    labels: Vec<(String, String)>,
    interrupts: UnboundedReceiver<Interrupt>,
    is_interrupted: bool,
    show: &'a dyn Fn(&str),
}

impl<'a> Terraform<'a> {
    pub fn new(
        program: Option<PathBuf>,
        arguments: &Arguments,
        interrupts: UnboundedReceiver<Interrupt>,
        show: &'a dyn Fn(&str),
    ) -> Result<Self> {
        let installed = || ["terraform", "tofu"].into_iter().find(|name| is_on_path(name)).map(PathBuf::from);
        let program =
            program.or_else(installed).context("neither terraform nor tofu is on the PATH; give --program")?;
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let scratch = builder.prefix("lameduck-roll-").tempdir().context("cannot create a temporary folder")?;
        let progress = File::options().read(true).append(true).create(true).open(scratch.path().join("progress"))?;
        Ok(Self {
            program,
            folder: arguments.folder.clone(),
            plan_flags: arguments.plan.clone(),
            apply_flags: arguments.apply.clone(),
            scratch,
            progress: BufReader::new(progress),
            labels: Vec::new(),
            interrupts,
            is_interrupted: false,
            show,
        })
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted
    }

    pub async fn until_interrupted(&mut self) {
        self.is_interrupted = self.is_interrupted || self.interrupts.recv().await.is_some();
    }

    pub fn name_machines(&mut self, labels: Vec<(String, String)>) {
        self.labels = labels;
    }

    /// Saves a plan for `apply`. Returns whether it changes anything, and what it holds.
    pub async fn plan(&mut self, flags: &[String], output: Output) -> Result<(bool, Plan)> {
        let (mut plan, file) = (self.command("plan"), self.scratch.path().join("plan"));
        plan.args(["-input=false", "-detailed-exitcode", "-compact-warnings", "-out"]).arg(&file);
        plan.args(&self.plan_flags).args(flags);
        if output == Output::Hidden {
            plan.stdout(Stdio::null());
        }
        let status = self.run(plan).await?;
        ensure!(status.success() || status.code() == Some(HAS_CHANGES), "{} could not plan", self.program.display());

        let plan = Plan::parse(&self.show(Some(&file)).await?).context("cannot read the plan")?;
        // The wrappers of CI set-ups turn that exit code into 0.
        Ok((!status.success() || !Changes::of(&plan).resources.is_empty(), plan))
    }

    /// The blocks that have an old object in the state beside its replacement.
    pub async fn half_replaced_blocks(&mut self) -> Result<BTreeSet<String>> {
        let state = self.plan_flags.iter().find_map(|flag| flag.strip_prefix("-state=")).map(PathBuf::from);
        let deposed =
            plan_check::deposed_in_state(&self.show(state.as_deref()).await?).context("cannot read the state")?;
        Ok(deposed.iter().map(|address| plan_check::split_keys(address).0).collect())
    }

    /// The JSON form of a saved plan or state, or else of the current state.
    async fn show(&mut self, file: Option<&Path>) -> Result<Vec<u8>> {
        let (mut show, json) = (self.command("show"), self.scratch.path().join("shown.json"));
        show.arg("-json").args(file).stdout(File::create(&json)?);
        let advice = "it gets no -var, so set any variable that it needs as TF_VAR_NAME";
        ensure!(self.run(show).await?.success(), "`{} show` failed; {advice}", self.program.display());
        Ok(std::fs::read(json)?)
    }

    /// Applies the last plan. Terraform prints by itself, so that it cannot lose its state to a closed pipe of ours.
    pub async fn apply(&mut self) -> Result<()> {
        let mut apply = self.command("apply");
        apply.args(["-input=false", "-compact-warnings"]).args(&self.apply_flags).arg(self.scratch.path().join("plan"));
        ensure!(self.run(apply).await?.success(), "the apply failed");
        Ok(())
    }

    fn command(&self, verb: &str) -> Command {
        let mut command = Command::new(&self.program);
        let mut chdir = std::ffi::OsString::from("-chdir=");
        chdir.push(&self.folder);
        command.arg(chdir).arg(verb).stdin(Stdio::null());
        command.env(PROGRESS_VARIABLE, self.scratch.path().join("progress")).env("TF_IN_AUTOMATION", "1");
        // Terraform quits without saving its state at a second interrupt, so it must get each one only once.
        #[cfg(unix)]
        command.process_group(0);
        command
    }

    async fn run(&mut self, mut command: Command) -> Result<ExitStatus> {
        // The runtime has to turn once before a signal that has arrived shows.
        tokio::task::yield_now().await;
        self.is_interrupted |= self.interrupts.try_recv().is_ok();
        ensure!(!self.is_interrupted, "interrupted");
        let mut child = command.spawn().with_context(|| format!("cannot start {}", self.program.display()))?;
        let mut lifeline = Lifeline::to(&child);
        let status = loop {
            tokio::select! {
                status = child.wait() => break status?,
                Some(kind) = self.interrupts.recv() => {
                    // Only a person may insist. A CI system follows its SIGINT with SIGTERM unasked.
                    if std::mem::replace(&mut self.is_interrupted, true) && kind != Interrupt::CtrlC {
                        continue;
                    }
                    let witness = lifeline.take().filter(|_| kind == Interrupt::Terminate);
                    if OptionFuture::from(witness.map(Lifeline::was_signalled)).await != Some(true) {
                        interrupt(&child);
                    }
                    (self.show)("Interrupted: nothing more is started. Waiting for Terraform to save its state.");
                }
                () = tokio::time::sleep(PROGRESS_INTERVAL) => self.show_progress()?,
            }
        };
        self.show_progress()?;
        if self.is_interrupted {
            bail!("interrupted");
        }
        Ok(status)
    }

    fn show_progress(&mut self) -> Result<()> {
        let mut line = String::new();
        while self.progress.read_line(&mut line)? > 0 {
            let Some(text) = line.strip_suffix('\n') else {
                return Ok(self.progress.seek_relative(-i64::try_from(line.len())?)?);
            };
            let text = text.strip_prefix("lameduck: ").unwrap_or(text);
            let relabel = |(name, label): &(String, String)| {
                Some(format!("{label}: {}", text.strip_prefix(name)?.strip_prefix(": ")?))
            };
            (self.show)(&format!("lameduck: {}", self.labels.iter().find_map(relabel).as_deref().unwrap_or(text)));
            line.clear();
        }
        Ok(())
    }
}

fn is_on_path(name: &str) -> bool {
    let file = format!("{name}{}", std::env::consts::EXE_SUFFIX);
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(&file).is_file())
}
