//! The waves of a roll, and whether a plan does no more than its wave.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, bail, ensure};
use lameduck_core::text;

use crate::plan_check::{self, Changes, Finding, Machine, Plan, Resource, Severity, Work};

/// What the user approves.
pub struct Order {
    pub(super) waves: Vec<Wave>,
    pub(super) changes: Changes,
    pub(super) surge: usize,
    allow: Vec<String>,
    /// What may be taken down by the apply that adds a gate.
    needs_no_gate: Vec<String>,
    warnings: Vec<Finding>,
}

/// The machines of one apply. The last apply has none.
#[derive(Default)]
pub(super) struct Wave(Vec<Machine>);

/// When a machine goes. One that is out of service already goes before any other that drains.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Added,
    OutOfService,
    /// The last roll stopped at it, perhaps while it waited for the slot of one that is out of service.
    Resumed,
    InService,
}

impl Turn {
    fn of(machine: &Machine, begun: &[String]) -> Self {
        match machine.work {
            Work::Add => Self::Added,
            _ if machine.is_out => Self::OutOfService,
            work if work == Work::Finish || begun.contains(&machine.address) => Self::Resumed,
            _ => Self::InService,
        }
    }
}

impl Order {
    /// `begun` has the machines that an earlier roll stopped at, which have drained or have never been ready.
    pub(super) fn of(plan: &Plan, surge: usize, allow: &[String], begun: &[String]) -> Result<Self> {
        let changes = Changes::of(plan);
        if let Some((suspect, gate)) = changes.suspects.iter().find(|(it, _)| !plan_check::is_within(it, allow)) {
            bail!(
                "{gate} names no server of this state, so {suspect} could be one and go undrained; give the gate its \
                 server's `id`, or use --allow for what may go without a drain"
            );
        }
        let warnings = review(plan, allow)?;
        let needs_no_gate = [allow, begun].concat();
        if let Some(address) = changes.moved.first() {
            bail!(
                "a `moved` block renames {address}, which Terraform cannot apply in parts; apply that by itself first"
            );
        }
        ensure_none_is_restarted(&changes, allow)?;
        if let Some(address) = changes.doubled.iter().find(|address| !plan_check::is_within(address, allow)) {
            bail!(
                "{0} is half replaced, and Terraform would drain the old machine and its replacement together; finish \
                 the roll that stopped first, or give --allow {0}",
                text::shell_word(address)
            );
        }
        let lacks_surge = |machine: &&Machine| machine.work == Work::Replace && machine.has_module_gate && surge > 0;
        if let Some(machine) = changes.machines.iter().find(lacks_surge) {
            bail!(
                "{} has the module's gate, which drains before a replacement exists; roll with --surge 0, or use the \
                 provider's `lameduck_gate`",
                machine.address
            );
        }
        // A new gate brings its server into the first wave, with all the others of its block.
        let is_ungated = |it: &&Finding| it.rule == "no_gate" && !plan_check::is_within(&it.address, &needs_no_gate);
        if let Some(ungated) = warnings.iter().find(is_ungated)
            && changes.machines.iter().any(|machine| machine.work == Work::Add)
        {
            bail!(
                "the plan adds gates, and destroys {0} with none; apply the gates by themselves first, or give --allow {0}",
                text::shell_word(&ungated.address)
            );
        }
        ensure_module_instances_are_separable(&changes)?;
        ensure_none_is_stranded(&changes, allow)?;
        let mut waves = Vec::new();
        for machines in changes.machines.chunk_by(|a, b| a.work == b.work) {
            let size = match machines[0].work {
                Work::Replace | Work::Finish => surge.max(1),
                // A new machine's server may not be known, and then its gate brings in all the others.
                Work::Add => machines.len(),
                Work::Remove => 1,
            };
            let mut machines = machines.to_vec();
            machines.sort_by_key(|machine| Turn::of(machine, begun));
            let turns = machines.chunk_by(|a, b| Turn::of(a, begun) == Turn::of(b, begun));
            waves.extend(turns.flat_map(|machines| machines.chunks(size)).map(|wave| Wave(wave.to_vec())));
        }
        waves.sort_by_key(|wave: &Wave| wave.0.first().map(|machine| Turn::of(machine, begun)));
        Ok(Self { waves, changes, surge, allow: allow.to_vec(), needs_no_gate, warnings })
    }

    pub(super) fn removes_machines(&self) -> bool {
        self.changes.machines.iter().any(|machine| machine.work == Work::Remove)
    }

    /// Fails unless `plan` passes `plan-check`, drains only the machines of `wave`, and destroys only what was approved.
    pub(super) fn check(&self, wave: &Wave, plan: &Plan) -> Result<()> {
        let now = Changes::of(plan);
        if !wave.0.is_empty() && now.machines.iter().any(|it| it.work == Work::Finish && !wave.has(&it.address)) {
            let count = self.changes.machines.iter().filter(|machine| machine.work == Work::Finish).count();
            bail!(
                "Terraform can finish the {count} half-replaced machines only together; roll with --surge {count}, and \
                 let `max_concurrent` or the fleet's slots limit how many drain at once"
            );
        }
        review(plan, &self.allow)?;
        let advice = "each machine needs resources of its own, under the same `count` or `for_each` key";
        if let Some(other) = now.machines.iter().find(|it| it.work != Work::Add && !wave.has(&it.address)) {
            ensure!(
                !wave.0.is_empty(),
                "{} is to be drained again, so its configuration changes with every plan",
                other.address
            );
            bail!("Terraform would drain {} with it; {advice}", other.address);
        }
        // A server that is pulled in as a dependency lacks its `-replace`, and its trigger may have fired already.
        ensure_none_is_restarted(&now, &self.allow)?;
        self.check_new_gates(wave, &now)?;
        let targets = wave.targets();
        for resource in now.resources.iter().filter(|it| it.is_destroyed) {
            let (address, is_own) = (&resource.address, targets.contains(&resource.address));
            let has = |resources: &[Resource]| resources.iter().any(|it| it.address == *address && it.is_destroyed);
            ensure!(
                is_own || has(&self.changes.resources),
                "Terraform now wants to destroy {address}, which was not in the plan"
            );
            let owner = self.changes.machines.iter().find(|machine| has(&machine.own));
            if let Some(owner) = owner.filter(|_| !is_own && !wave.0.is_empty()) {
                bail!("Terraform would destroy {address} of {} with it; {advice}", owner.address);
            }
            let needs_it = |it: &&Machine| {
                let blocks = if is_own { &it.in_common } else { &it.needed_to_drain };
                it.work != Work::Add && blocks.contains(&resource.block)
            };
            let mut later = self.waves.iter().skip_while(|it| !std::ptr::eq(*it, wave)).skip(1).flat_map(|it| &it.0);
            // A server that this wave replaces is ready again before the next.
            let is_renewed = wave.0.iter().any(|it| it.work != Work::Remove && it.anchors.contains(address));
            if let Some(needy) = later.find(needs_it)
                && !(is_renewed || self.changes.is_leftover(resource) || plan_check::is_within(address, &self.allow))
            {
                bail!(
                    "Terraform would destroy {address} before {} has drained; {advice}. If no drain needs it, give --allow {}",
                    needy.address,
                    text::shell_word(&resource.block)
                );
            }
        }
        for machine in now.machines.iter().filter(|machine| machine.work == Work::Replace) {
            let mut anchors = machine.own.iter().filter(|it| machine.anchors.contains(&it.address));
            if let Some(wrong) = anchors.find(|it| it.creates_first.is_some_and(|first| first != (self.surge > 0))) {
                bail!(
                    "Terraform would replace {} in the other order than --surge {} asks for; something that depends on \
                     it has `create_before_destroy`",
                    wrong.address,
                    self.surge
                );
            }
        }
        Ok(())
    }

    /// Fails if the apply that adds a gate would take that gate's server down, with nothing there yet to drain it.
    fn check_new_gates(&self, wave: &Wave, now: &Changes) -> Result<()> {
        let added = || wave.0.iter().filter(|machine| machine.work == Work::Add);
        let is_at_risk = |it: &&Resource| {
            (it.is_destroyed || it.is_restarted)
                && added().any(|machine| machine.may_have_server(it))
                && !plan_check::is_within(&it.address, &self.needs_no_gate)
        };
        let Some(resource) = now.resources.iter().find(is_at_risk) else { return Ok(()) };
        bail!(
            "a new gate depends on {0}, which Terraform would {1} undrained; apply the gates by themselves first, or \
             give --allow {0}",
            text::shell_word(&resource.address),
            if resource.is_destroyed { "destroy" } else { "restart" }
        )
    }
}

/// Fails if a gated server is stopped or rebuilt in place, since no gate runs for that.
fn ensure_none_is_restarted(changes: &Changes, allow: &[String]) -> Result<()> {
    let Some(server) = changes.restarted.iter().find(|server| !plan_check::is_within(server, allow)) else {
        return Ok(());
    };
    bail!(
        "Terraform would stop or rebuild {0} in place, undrained; have it replaced with -replace={0}, before any server \
         that depends on it, or give --allow {0}",
        text::shell_word(server)
    )
}

/// Fails if something such as a pool member would wait for the last apply, while one server after another is replaced.
fn ensure_none_is_stranded(changes: &Changes, allow: &[String]) -> Result<()> {
    let later = changes.machines.iter().skip(1).filter(|it| it.work != Work::Add);
    let Some(address) = later.flat_map(|it| &it.stranded).find(|it| !plan_check::is_within(it, allow)) else {
        return Ok(());
    };
    bail!(
        "{address} depends on the servers and has no key of theirs, so it would be created only after all the old ones have gone; \
         give its block the servers' `count` or `for_each`, or give --allow {} if it can wait",
        text::shell_word(&plan_check::split_keys(address).0)
    )
}

/// Fails if an instance of a module goes while another changes. `-target` for the one brings in the other's removal.
fn ensure_module_instances_are_separable(changes: &Changes) -> Result<()> {
    for machine in &changes.machines {
        let Some(going) = machine.own.iter().find(|it| it.goes_with_module) else { continue };
        let is_sibling = |it: &Resource| it.block == going.block && it.address != going.address;
        if let Some(other) = changes.machines.iter().find(|other| other.own.iter().any(is_sibling)) {
            bail!(
                "Terraform cannot remove the module instance of {} apart from the change to {}; remove one machine at a \
                 time, each in a roll of its own",
                machine.address,
                other.address
            );
        }
    }
    Ok(())
}

/// Returns the warnings of `plan-check`, and fails with its errors.
fn review(plan: &Plan, allow: &[String]) -> Result<Vec<Finding>> {
    let options = plan_check::Options { allow: allow.to_vec(), ..plan_check::Options::default() };
    let findings = plan_check::review(plan, &options).findings;
    let errors: String =
        findings.iter().filter(|it| it.severity == Severity::Error).map(|it| format!("\n{it}")).collect();
    ensure!(errors.is_empty(), "the plan does not pass plan-check:{errors}");
    // The roll sets the order itself.
    Ok(findings.into_iter().filter(|finding| finding.rule != "drained_first").collect())
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.warnings.iter().try_for_each(|warning| writeln!(f, "{warning}"))?;
        for server in &self.changes.past_their_gate {
            let advice = "if it has been put back in service since, drain it with `lameduck gate` first";
            writeln!(f, "WARNING: {server} has passed its gate, and will be deleted with no further drain; {advice}")?;
        }
        for machine in &self.changes.left_draining {
            let advice = "`lameduck gate --cancel` puts it back";
            writeln!(f, "WARNING: an apply has begun to drain {machine}, which this roll leaves as it is; {advice}")?;
        }
        writeln!(f, "\nThe roll goes in this order:")?;
        for (number, wave) in (1..).zip(&self.waves) {
            let how = match wave.0.first().map(|machine| machine.work) {
                Some(Work::Replace) if self.surge > 0 => {
                    "create the new, wait until it is ready, drain the old, delete it"
                }
                Some(Work::Replace) => "drain the old, delete it, create the new, wait until it is ready",
                Some(Work::Finish) => "its replacement exists: drain the old, delete it",
                Some(Work::Remove) => "drain, delete",
                Some(Work::Add) | None => "create, wait until it is ready",
            };
            writeln!(f, "{number:>4}. {wave}: {how}")?;
        }
        let in_waves: BTreeSet<String> = self.waves.iter().flat_map(Wave::targets).collect();
        let others = self.changes.resources.iter().filter(|it| !in_waves.contains(&it.address)).count();
        writeln!(
            f,
            "The plan has {}. What a machine needs goes with it, and the rest last.",
            text::count(others, "other change")
        )
    }
}

impl Wave {
    fn resources(&self) -> impl Iterator<Item = &Resource> {
        self.0.iter().flat_map(|machine| &machine.own)
    }

    /// Each server is named even if it does not change. Its gate alone would bring in every server of the block.
    pub fn targets(&self) -> Vec<String> {
        let anchors = self.0.iter().flat_map(|machine| &machine.anchors);
        BTreeSet::from_iter(anchors.chain(self.resources().map(|it| &it.address))).into_iter().cloned().collect()
    }

    pub fn shared_targets(&self) -> Vec<String> {
        BTreeSet::from_iter(self.0.iter().flat_map(|machine| &machine.shared)).into_iter().cloned().collect()
    }

    pub fn forced(&self) -> Vec<String> {
        self.resources().filter(|it| it.forced.is_some()).map(|it| it.address.clone()).collect()
    }

    /// The blocks whose `create_before_destroy` is the opposite of what `surge` needs.
    pub fn blocks_to_turn(&self, surge: usize) -> BTreeSet<String> {
        let mut blocks = BTreeSet::new();
        for machine in &self.0 {
            let turns = |it: &&Resource| match (it.creates_first, machine.work) {
                (Some(false), Work::Replace | Work::Finish) => {
                    surge > 0 && !machine.has_module_gate && machine.anchors.contains(&it.address)
                }
                // A server inherits it from whatever depends on it.
                (Some(true), Work::Replace) => surge == 0,
                _ => false,
            };
            blocks.extend(machine.own.iter().filter(turns).map(|it| it.block.clone()));
        }
        blocks
    }

    pub fn drains(&self) -> bool {
        self.0.iter().any(|machine| machine.work != Work::Add)
    }

    /// Whether it has a machine that is out of service. `begun` has those that the last roll had begun to drain.
    pub fn is_resumed(&self, begun: &[String]) -> bool {
        self.0.iter().any(|machine| matches!(Turn::of(machine, begun), Turn::OutOfService | Turn::Resumed))
    }

    pub fn has(&self, address: &str) -> bool {
        self.0.iter().any(|machine| machine.address == address)
    }

    /// The machines that a stop in this wave can leave with a server and no gate: drained, or not yet ready.
    pub fn left_open_by_a_stop(&self, surge: usize) -> Vec<String> {
        let is_open = |machine: &&Machine| match machine.work {
            Work::Add => machine.own.iter().any(|it| it.address == machine.address && it.is_created),
            Work::Replace => surge == 0,
            Work::Remove => true,
            Work::Finish => false,
        };
        self.0.iter().filter(is_open).map(|machine| machine.address.clone()).collect()
    }

    /// For each machine, what its gate calls it and what a person does.
    pub fn labels(&self) -> Vec<(String, String)> {
        self.0.iter().filter_map(|machine| Some((machine.gate_name.clone()?, label(machine)))).collect()
    }
}

fn label(machine: &Machine) -> String {
    let name = machine.name.as_ref().or(machine.gate_name.as_ref());
    text::one_line(&name.map_or_else(|| machine.address.clone(), |name| format!("{} ({name})", machine.address)), 400)
}

impl fmt::Display for Wave {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(label).collect::<Vec<_>>().join(", "))
    }
}
