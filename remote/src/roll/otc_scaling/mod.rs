//! Replaces a group's machines on an old configuration: reads the group, does what `plan` decides, and repeats.

mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lameduck_core::text;
use plan::{Action, State};
use tokio::time::Instant;

use crate::clients::otc_scaling::api::AutoScaling;
use crate::clients::otc_scaling::model::{Activity, Hook, Instance, Size};
use crate::retry;
use crate::retry::Backoff;

/// The group's tag that records its original size, so that a roll can resume from any machine.
const TAG: &str = "lameduck-roll";
/// What comes before the peak in that tag.
const PEAK: &str = "-to-";
/// The default of the agent's `hook`.
const USUAL_HOOK: &str = "lameduck";

#[derive(Debug, Clone)]
pub struct Options {
    pub surge: usize,
    /// How long new machines must stay healthy before old ones go.
    pub settle: Duration,
    /// The longest wait for one thing.
    pub timeout: Duration,
    pub interval: Duration,
    /// The name of the hook that the agents answer.
    pub hook: Option<String>,
    pub without_hook: bool,
}

/// Why a roll ended unfinished.
#[derive(Debug)]
pub enum Stop {
    Failed(anyhow::Error),
    TimedOut(anyhow::Error),
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Back,
}

pub struct Roll<'a> {
    api: &'a AutoScaling,
    group_id: String,
    options: Options,
    show: &'a dyn Fn(&str),
    /// Failures from before this run, which do not stop it.
    known_failures: BTreeSet<String>,
    /// The names of machines on their way out, by id. The list may be slow to show that.
    leaving: BTreeMap<String, String>,
    ready_since: Option<Instant>,
}

impl<'a> Roll<'a> {
    pub async fn prepare(
        api: &'a AutoScaling,
        group: &str,
        mut options: Options,
        show: &'a dyn Fn(&str),
    ) -> Result<Self> {
        let group = api.find_group(group).await?;
        ensure!(group.configuration.is_some(), "the group {} has no configuration to roll to", group.name);
        if !options.without_hook {
            options.hook = Some(find_hook(&group.name, api.hooks(&group.id).await?, options.hook.as_deref())?);
        }
        let failures = api.activities(&group.id).await?.into_iter().filter(Activity::has_failed);
        let known_failures = failures.map(|activity| activity.id).collect();
        Ok(Self { api, group_id: group.id, options, show, known_failures, leaving: BTreeMap::new(), ready_since: None })
    }

    /// Describes in one line what there is to replace. Fails if no machine shows which configuration it is on.
    pub async fn summary(&mut self) -> Result<String> {
        let state = self.read_state().await?;
        self.check_size(&state)?;
        let old: Vec<&str> = state.old().map(Instance::label).collect();
        let names = if old.is_empty() { String::new() } else { format!(": {}", old.join(", ")) };
        let resuming = if state.original.is_some() { "resuming; " } else { "" };
        let machines = text::count(state.instances.len(), "machine");
        let group = &state.group.name;
        let summary = format!("{resuming}{} of {machines} in {group} on an old configuration{names}", old.len());

        let other_hook = self.options.hook.as_ref().filter(|hook| *hook != USUAL_HOOK);
        let summary =
            summary + &other_hook.map(|hook| format!("; their agents must answer `{hook}`")).unwrap_or_default();

        let by_hand: Vec<&str> = state.added_by_hand().map(Instance::label).collect();
        if by_hand.is_empty() {
            return Ok(summary);
        }
        let (count, names) = (by_hand.len(), by_hand.join(", "));
        ensure!(
            count < state.instances.len(),
            "no machine in {group} has a configuration, so all {count} count as added by hand and none would be \
             replaced: {names}. If the group created them from a configuration that has since been deleted, add new \
             machines and remove these yourself"
        );
        Ok(format!("{summary}; {count} with no configuration, counted as added by hand and left in place: {names}"))
    }

    /// Replaces the old machines. After a failure, it takes back the extra machines and restores the group's limits.
    pub async fn run(&mut self) -> Result<(), Stop> {
        let Err(stop) = self.drive(Direction::Forward).await else { return Ok(()) };
        let state = self.read_state().await;
        if let Ok(state) = &state {
            self.check_size(state).map_err(Stop::Failed)?;
        }
        // A group that stayed busy for a whole timeout is not waited for again.
        let can_go_back = state.is_ok_and(|state| !matches!(state.back(), Action::Wait(_)));
        let is_stuck = matches!(stop, Stop::TimedOut(_)) && !can_go_back;
        let (Stop::Failed(cause) | Stop::TimedOut(cause)) = &stop;
        (self.show)(&format!("stopping: {cause:#}"));
        let unfinished = format!("Run the roll again to finish it; the tag {TAG} holds the group's original size");
        let message = if is_stuck {
            anyhow!("{cause:#}. {unfinished}")
        } else {
            match self.drive(Direction::Back).await {
                Ok(()) => anyhow!("{cause:#}. The group has its original size and limits"),
                Err(Stop::Failed(error) | Stop::TimedOut(error)) => anyhow!("{cause:#}; then {error:#}. {unfinished}"),
            }
        };
        Err(if matches!(stop, Stop::Failed(_)) { Stop::Failed(message) } else { Stop::TimedOut(message) })
    }

    /// Repeats [`Self::advance`] until nothing is left to do in that direction.
    async fn drive(&mut self, direction: Direction) -> Result<(), Stop> {
        let mut last_change = Instant::now();
        let mut shown = String::new();
        // A stage that comes back before the next change gets no new time.
        let mut stages = BTreeSet::new();
        let mut backoff = Backoff::default();
        loop {
            let outcome = self.advance(direction).await;
            let status = match &outcome {
                Ok(Action::Done) => return Ok(()),
                Ok(Action::Wait(what)) => {
                    if stages.insert(what.clone()) {
                        last_change = Instant::now();
                    }
                    format!("waiting for {what}")
                }
                Ok(_) => {
                    stages.clear();
                    last_change = Instant::now();
                    String::new()
                }
                Err(error) if retry::is_transient(error) => format!("retrying: {error:#}"),
                Err(_) => return outcome.map(drop).map_err(Stop::Failed),
            };
            if last_change.elapsed() > self.options.timeout {
                return Err(Stop::TimedOut(anyhow!("after {}, still {status}", text::duration(self.options.timeout))));
            }
            if status != shown && !status.is_empty() {
                (self.show)(&status);
            }
            shown = status;
            match outcome {
                Ok(_) => backoff.reset(),
                Err(error) => backoff.pause_after(&error).await,
            }
            tokio::time::sleep(self.options.interval).await;
        }
    }

    /// Performs one action, and returns it.
    async fn advance(&mut self, direction: Direction) -> Result<Action> {
        let state = self.read_state().await?;
        self.check_size(&state)?;
        let next = if direction == Direction::Forward {
            self.check_for_failures().await?;
            self.once_settled(state.forward(self.options.surge))
        } else {
            state.back()
        };
        let (api, group) = (self.api, self.group_id.as_str());
        match &next {
            Action::Begin(size, peak) => {
                api.set_tag(group, TAG, &format!("{}{PEAK}{peak}", format_size(*size))).await?
            }
            Action::Resize(size @ Size { min, desired, max }) => {
                api.resize(&state.group, *size).await?;
                (self.show)(&format!("set the group to {} (limits {min} to {max})", text::count(*desired, "machine")));
            }
            Action::Remove(instances) => {
                if !self.options.without_hook {
                    find_hook(&state.group.name, api.hooks(group).await?, self.options.hook.as_deref())?;
                }
                let ids: Vec<&str> = instances.iter().filter_map(|instance| instance.id.as_deref()).collect();
                api.remove(group, &ids).await?;
                instances.iter().for_each(|instance| (self.show)(&format!("removing {}", instance.label())));
                self.note_leaving(instances);
            }
            Action::End => api.delete_tag(group, TAG).await?,
            Action::Fail(why) => bail!("{why}"),
            Action::Wait(_) | Action::Done => {}
        }
        Ok(next)
    }

    /// Fails if somebody else resized the group. Going on, or back, would undo that and could remove needed machines.
    fn check_size(&self, state: &State) -> Result<()> {
        ensure!(
            !state.was_resized(self.options.surge),
            "the group was resized during the roll, to {}, and is left as it is. To keep that size, delete its tag \
             {TAG} or write the size that you want there, and run the roll again{}",
            format_size(state.group.size),
            if state.peak.is_none() { ". If an earlier roll set it, pass that roll's --surge" } else { "" }
        );
        Ok(())
    }

    /// Turns a removal into a wait until the new machines have been healthy for `settle`.
    fn once_settled(&mut self, next: Action) -> Action {
        let since = self.ready_since.take().unwrap_or_else(Instant::now);
        if !matches!(next, Action::Remove(_)) || since.elapsed() >= self.options.settle {
            return next;
        }
        self.ready_since = Some(since);
        Action::Wait(format!("the new machines to stay healthy for {}", text::duration(self.options.settle)))
    }

    async fn read_state(&mut self) -> Result<State> {
        let tag = self.api.tags(&self.group_id).await?.into_iter().find(|tag| tag.key == TAG);
        let peak =
            tag.as_ref().and_then(|tag| tag.value.as_ref()?.split_once(PEAK)?.1.parse::<u16>().ok().map(usize::from));
        let original = tag.map(|tag| {
            let size = tag.value.as_deref().and_then(parse_size);
            size.with_context(|| format!("the group's tag {TAG} is not min-N-desired-N-max-N; correct or delete it"))
        });
        let mut state = State {
            original: original.transpose()?,
            peak,
            group: self.api.group(&self.group_id).await?,
            instances: self.api.instances(&self.group_id).await?,
        };
        self.note_leaving(state.instances.iter().filter(|it| it.is_leaving() && !it.was_added_by_hand()));
        for instance in &mut state.instances {
            if instance.id.as_ref().is_some_and(|id| self.leaving.contains_key(id)) {
                "REMOVING".clone_into(&mut instance.state);
            }
        }
        Ok(state)
    }

    fn note_leaving<'i>(&mut self, instances: impl IntoIterator<Item = &'i Instance>) {
        self.leaving.extend(instances.into_iter().filter_map(|it| Some((it.id.clone()?, it.label().to_owned()))));
    }

    async fn check_for_failures(&mut self) -> Result<()> {
        for pending in self.api.holds(&self.group_id, None).await?.iter().filter(|pending| pending.is_abandoned()) {
            if let Some(name) = self.leaving.get(&pending.instance) {
                bail!("{name} did not drain: its hook `{}` ended with ABANDON", pending.hook);
            }
        }
        let activities = self.api.activities(&self.group_id).await?;
        let Some(failed) = activities.iter().find(|it| it.has_failed() && !self.known_failures.contains(&it.id)) else {
            return Ok(());
        };
        // A removal that failed leaves its machine in service.
        self.leaving.clear();
        let description = text::one_line(failed.description.as_deref().unwrap_or_default(), 300);
        bail!("the group's scaling action {} failed: {description}", failed.id)
    }
}

/// The name of the removal hook that the agents answer. Fails unless there is one, and it would show a failed drain.
fn find_hook(group: &str, mut hooks: Vec<Hook>, name: Option<&str>) -> Result<String> {
    hooks.retain(Hook::is_for_removal);
    let name = name.or((hooks.len() > 1).then_some(USUAL_HOOK));
    let Some(hook) = hooks.into_iter().find(|hook| name.is_none_or(|name| hook.name == name)) else {
        let named = name.map(|name| format!(" `{name}`")).unwrap_or_default();
        bail!(
            "the group {group} has no INSTANCE_TERMINATING hook{named}, so its machines would go undrained; \
             add one, name the right one with --hook, or pass --without-hook"
        );
    };
    ensure!(
        !hook.continues_by_default(),
        "the removal hook of {group} ends with CONTINUE when it times out, so a machine that never drained would pass \
         for one that did; set its default result to ABANDON, or pass --without-hook"
    );
    Ok(hook.name)
}

fn format_size(Size { min, desired, max }: Size) -> String {
    format!("min-{min}-desired-{desired}-max-{max}")
}

fn parse_size(text: &str) -> Option<Size> {
    let words: Vec<&str> = text.split('-').collect();
    let ["min", min, "desired", desired, "max", max, ..] = words[..] else { return None };
    let number = |word: &str| word.parse::<u16>().ok().map(usize::from);
    Some(Size { min: number(min)?, desired: number(desired)?, max: number(max)? })
}
