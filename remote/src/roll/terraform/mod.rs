//! Drives Terraform or OpenTofu through a plan that replaces gated servers, a few at a time.
//!
//! Each *wave* is one plan and apply, with `-target` for its machines. `order` decides the waves and checks their plans,
//! and `program` runs Terraform.

mod arguments;
mod interrupt;
mod journal;
mod lifecycle;
mod order;
mod program;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use arguments::Arguments;
pub use interrupt::Interrupt;
use journal::Journal;
use lameduck_core::text;
use lifecycle::Overrides;
pub use order::Order;
use order::Wave;
use program::{Output, Terraform};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::plan_check::{Changes, Plan};
use crate::values::Period;
use crate::variables::Variables;

/// Names a file to which the provider adds its progress, in place of the terminal.
pub const PROGRESS_VARIABLE: &str = "LAMEDUCK_PROGRESS_FILE";
const READY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, clap::Args)]
pub struct Options {
    /// How many new machines to create before as many old ones go. With 0, each goes before its replacement is created
    #[arg(long, env = "LAMEDUCK_SURGE", value_name = "N", default_value = "1")]
    surge: u16,
    /// The program to run [default: terraform, or tofu if that alone is installed]
    #[arg(long, env = "LAMEDUCK_TERRAFORM", value_name = "PROGRAM")]
    program: Option<PathBuf>,
    /// A shell command that must exit 0 before each machine is touched, and after the last
    #[arg(long, value_name = "COMMAND")]
    ready_command: Option<String>,
    /// How long to repeat that command
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    ready_timeout: Period,
    /// Finish the machines that a roll stopped at without that command, which their drain may keep from passing
    #[arg(long)]
    finish_unready: bool,
    /// A server, gate or module whose findings are only warnings, as for plan-check
    #[arg(long, value_name = "ADDRESS")]
    allow: Vec<String>,
    /// For `terraform plan`, such as -var-file=FILE, -replace=ADDRESS or -chdir=DIR
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
}

pub struct Roll<'a> {
    options: Options,
    arguments: Arguments,
    terraform: Terraform<'a>,
    journal: Journal,
    /// The blocks that had to be given `create_before_destroy` for the first plan.
    half_replaced: BTreeSet<String>,
    show: &'a dyn Fn(&str),
}

impl<'a> Roll<'a> {
    pub fn new(options: Options, interrupts: UnboundedReceiver<Interrupt>, show: &'a dyn Fn(&str)) -> Result<Self> {
        let arguments = Arguments::parse(&options.arguments, Variables::process())?;
        let terraform = Terraform::new(options.program.clone(), &arguments, interrupts, show)?;
        let journal = Journal::load(&arguments.data_folder())?;
        Ok(Self { options, arguments, terraform, journal, half_replaced: BTreeSet::new(), show })
    }

    pub fn is_interrupted(&self) -> bool {
        self.terraform.is_interrupted()
    }

    pub async fn until_interrupted(&mut self) {
        self.terraform.until_interrupted().await;
    }

    /// Plans the whole change, shows and checks that plan, and puts its machines in order. `None` if it is empty.
    pub async fn prepare(&mut self) -> Result<Option<Order>> {
        Overrides::remove_leftovers(&self.arguments);
        let (has_changes, plan) = match self.plan_the_whole().await {
            Err(error) if !self.is_interrupted() => {
                // A roll that stopped leaves objects with which Terraform finds a cycle, unless it creates first again.
                self.half_replaced = self.terraform.half_replaced_blocks().await.unwrap_or_default();
                if self.half_replaced.is_empty() {
                    return Err(error);
                }
                (self.show)("Some machines are half replaced. Planning again with `create_before_destroy` for them.");
                let _overrides = Overrides::write(&self.arguments, &self.half_replaced, true)?;
                self.plan_the_whole().await?
            }
            planned => planned?,
        };
        let Options { surge, allow, .. } = &self.options;
        let order = has_changes.then(|| Order::of(&plan, (*surge).into(), allow, self.journal.begun())).transpose()?;
        let is_resumed = |address: &String| order.iter().flat_map(|it| &it.waves).any(|wave| wave.has(address));
        for address in self.journal.begun().iter().filter(|address| !is_resumed(address)) {
            let advice = "`lameduck gate --cancel` puts it back";
            (self.show)(&format!("WARNING: the last roll stopped at {address}, which may still be drained; {advice}"));
        }
        Ok(order)
    }

    /// Ends a roll whose plan is empty. An earlier one may have failed at its last check of readiness.
    pub async fn finish(&mut self) -> Result<()> {
        self.wait_until_ready().await?;
        self.journal.remove()
    }

    async fn plan_the_whole(&mut self) -> Result<(bool, Plan)> {
        let mut replace = self.arguments.replace.clone();
        if self.journal.has_entries() {
            let path = self.journal.path().display();
            (self.show)(&format!("Going on with a roll that did not finish. To forget that, delete {path}"));
            let current = self.terraform.plan(&[], Output::Hidden).await?.1;
            replace = self.journal.still_to_replace(&replace, &current);
        }
        self.terraform.plan(&flags("-replace", &replace), Output::Shown).await
    }

    pub async fn run(&mut self, order: Order) -> Result<()> {
        self.journal.add(&order.changes.resources)?;
        let count = order.waves.len();
        for (number, wave) in (1..).zip(&order.waves) {
            let done = format!("stopped at {wave}, after {} of {count} waves", number - 1);
            let resume = || format!("{done}; run the same command again to go on");
            let is_resumed = wave.is_resumed(self.journal.begun());
            // A machine that is added may be what the cluster needs to become ready.
            if wave.drains() && !(is_resumed && self.options.finish_unready) {
                let advice = || match is_resumed {
                    true => format!("{done}; if its unfinished drain is why, run again with --finish-unready"),
                    false => resume(),
                };
                self.wait_until_ready().await.with_context(advice)?;
            }
            (self.show)(&format!("\n[{number}/{count}] {wave}"));
            self.terraform.name_machines(wave.labels());
            self.plan_wave(wave, &order).await.with_context(resume)?;
            self.journal.begin(wave.left_open_by_a_stop(order.surge))?;
            self.terraform.apply().await.with_context(resume)?;
            self.journal.finish(|address| wave.has(address))?;
        }
        self.wait_until_ready().await?;
        self.apply_the_rest(&order).await?;
        self.journal.remove()
    }

    /// Leaves a checked plan for `wave` to be applied.
    async fn plan_wave(&mut self, wave: &Wave, order: &Order) -> Result<()> {
        let mut blocks = wave.blocks_to_turn(order.surge);
        blocks.extend(self.half_replaced.iter().filter(|_| order.surge > 0).cloned());
        let _overrides = Overrides::write(&self.arguments, &blocks, order.surge > 0)?;
        let (targets, shared) = (wave.targets(), wave.shared_targets());
        let own = [flags("-target", &targets), flags("-replace", &wave.forced())].concat();
        let unkeyed: Vec<String> = shared.iter().filter(|address| !address.contains('[')).cloned().collect();
        // What the machines share may depend on other machines too, and then waits for the end.
        let mut tries = vec![&shared, &unkeyed];
        tries.dedup();
        // Terraform cannot evaluate a list of all the servers while only some that are to go are in the plan.
        for tried in tries.into_iter().filter(|tried| !tried.is_empty() && !order.removes_machines()) {
            let planned = self.terraform.plan(&[own.clone(), flags("-target", tried)].concat(), Output::Hidden).await;
            match planned.and_then(|(_, plan)| order.check(wave, &plan)) {
                Ok(()) => {
                    self.warn_of_stale(wave, &shared, tried);
                    return Ok(());
                }
                Err(error) if self.is_interrupted() => return Err(error),
                Err(_) => {}
            }
        }
        self.warn_of_stale(wave, &shared, &[]);
        order.check(wave, &self.terraform.plan(&own, Output::Hidden).await?.1)
    }

    fn warn_of_stale(&self, wave: &Wave, shared: &[String], updated: &[String]) {
        let stale: Vec<&str> = shared.iter().filter(|it| !updated.contains(it)).map(String::as_str).collect();
        if wave.drains() && !stale.is_empty() {
            let stale = text::one_line(&stale.join(", "), 500);
            (self.show)(&format!("WARNING: these cannot be updated with this wave, and may name old servers: {stale}"));
        }
    }

    /// Applies what belongs to no machine, and makes sure that nothing is left.
    async fn apply_the_rest(&mut self, order: &Order) -> Result<()> {
        let (mut has_changes, mut plan) = self.terraform.plan(&[], Output::Hidden).await?;
        let replace = self.journal.still_to_replace(&[], &plan);
        if !replace.is_empty() {
            (has_changes, plan) = self.terraform.plan(&flags("-replace", &replace), Output::Hidden).await?;
        }
        if has_changes {
            order.check(&Wave::default(), &plan)?;
            (self.show)("\nApplying the rest of the plan");
            self.terraform.apply().await?;
            (has_changes, plan) = self.terraform.plan(&[], Output::Hidden).await?;
        }
        ensure!(!has_changes, "every machine is rolled, but the plan is still not empty: {}", changed_in(&plan));
        Ok(())
    }

    async fn wait_until_ready(&mut self) -> Result<()> {
        let Some(command) = self.options.ready_command.clone() else { return Ok(()) };
        let (shell, flag) = if cfg!(windows) { ("powershell", "-Command") } else { ("sh", "-c") };
        let (arguments, limit, show) = ([flag.to_owned(), command], self.options.ready_timeout, self.show);
        let mut last_error = "it did not finish".to_owned();
        let attempts = async {
            while let Err(error) = crate::program::succeed(shell, &arguments, Variables::process()).await {
                if std::mem::replace(&mut last_error, format!("{error:#}")) != last_error {
                    show(&format!("not ready: {last_error}"));
                }
                tokio::time::sleep(READY_INTERVAL).await;
            }
        };
        let finished = tokio::select! {
            finished = tokio::time::timeout(limit.0, attempts) => finished,
            () = self.terraform.until_interrupted() => bail!("interrupted"),
        };
        finished.map_err(|_| anyhow!("--ready-command did not succeed in {limit}: {last_error}"))
    }
}

fn flags(flag: &str, addresses: &[String]) -> Vec<String> {
    addresses.iter().map(|address| format!("{flag}={address}")).collect()
}

fn changed_in(plan: &Plan) -> String {
    let addresses: Vec<String> = Changes::of(plan).resources.into_iter().map(|resource| resource.address).collect();
    if addresses.is_empty() { "an output changes".to_owned() } else { text::one_line(&addresses.join(", "), 500) }
}
