//! Polls for a pending action of the lifecycle hook on this machine, which means that its group is removing it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use anyhow::{Result, anyhow};
use lameduck_core::drain::{Cause, CloudEvent, Due, NoticeType, Urgency};
use lameduck_remote::clients::otc_scaling::model::PendingHook;
use lameduck_remote::retry;
use tokio::time::Instant;

use super::membership::Membership;
use super::{Machine, OtcScaling, TRIGGER};
use crate::cloud::REJOIN_AFTER;
use crate::cloud::sources::Sources;
use crate::runner::AgentHandle;

pub const SOURCE: &str = "hook";
/// How many intervals pass before a search that found the group is repeated. A search takes a call for each group.
const INTERVALS_IF_FOUND: u32 = 600;
const INTERVALS_IF_NOT_FOUND: u32 = 15;

pub struct Watcher {
    pub settings: OtcScaling,
    pub sources: Sources,
    /// The pending action that the last poll saw.
    pub pending: RefCell<Option<(Rc<Membership>, PendingHook)>>,
    /// The last extension was refused, so the hook's end is a deadline.
    pub cannot_extend: Cell<bool>,
    machine: RefCell<Option<Rc<Machine>>>,
}

/// The result of the last search for the machine's group.
#[derive(Default)]
pub struct GroupSearch {
    membership: Option<Rc<Membership>>,
    problem: Option<String>,
    repeat_at: Option<Instant>,
    /// The group that has begun to remove the machine, for as long as it lists it. It may join another next.
    leaving: Option<String>,
}

impl Watcher {
    pub fn new(settings: OtcScaling, agent: AgentHandle) -> Self {
        let sources = Sources::new(TRIGGER, agent, settings.on_failure, REJOIN_AFTER.0);
        Self {
            settings,
            sources,
            pending: RefCell::default(),
            cannot_extend: Cell::new(false),
            machine: RefCell::default(),
        }
    }

    pub(super) async fn machine(&self) -> Result<Rc<Machine>> {
        if let Some(machine) = self.machine.borrow().clone() {
            return Ok(machine);
        }
        let machine = Rc::new(self.settings.connect().await?);
        self.sources.agent.runner.set_instance(&machine.id).await?;
        self.machine.replace(Some(machine.clone()));
        Ok(machine)
    }

    pub async fn poll(&self, search: &mut GroupSearch) -> Result<Vec<CloudEvent>> {
        let result = self.read_events(&*self.machine().await?, search).await;
        if result.as_ref().is_err_and(|error| !retry::is_transient(error)) {
            // Connect anew at the next poll, since the key in the file may have been replaced.
            self.machine.take();
        }
        result
    }

    async fn read_events(&self, machine: &Machine, search: &mut GroupSearch) -> Result<Vec<CloudEvent>> {
        if search.repeat_at.is_none_or(|time| time <= Instant::now()) && self.pending.borrow().is_none() {
            self.search(machine, search).await?;
        }
        let Some(mut membership) = search.membership.clone() else {
            return match search.problem.clone() {
                Some(problem) => Err(anyhow!(problem)),
                None => Ok(Vec::new()),
            };
        };
        let listed = machine.api.holds(&membership.group_id, Some(&machine.id)).await?;
        let is_ours = |pending: &PendingHook| {
            pending.is_hanging() && pending.instance == machine.id && pending.hook == membership.hook.name
        };
        let pending = listed.into_iter().find(is_ours);
        // The machine may have left the group and been added by hand since the search, which changes the kind.
        if pending.is_some()
            && self.pending.borrow().is_none()
            && let Ok(Some(fresh)) = self.settings.find_membership(machine).await
        {
            membership = search.membership.insert(Rc::new(fresh)).clone();
        }
        if pending.is_some() {
            (search.leaving, search.repeat_at) = (Some(membership.group_id.clone()), None);
        }
        let event = pending.as_ref().map(|pending| CloudEvent {
            about: NoticeType::ScaleIn,
            id: pending.key.clone().unwrap_or_else(|| "scale-in".to_owned()),
            cause: Cause::Held,
            kind: membership.kind,
            due: match pending.end() {
                Some(end) if self.cannot_extend.get() => Due::At(end),
                _ => Due::Never,
            },
            urgency: Urgency::Certain,
        });
        self.pending.replace(pending.map(|pending| (membership, pending)));
        Ok(event.into_iter().collect())
    }

    async fn search(&self, machine: &Machine, search: &mut GroupSearch) -> Result<()> {
        // A machine that its group has removed is no longer listed. That must not be an error, which would keep it
        // drained for ever.
        let was_removed = !self.sources.in_run(SOURCE).is_empty();
        let found = if was_removed {
            self.settings.find_membership(machine).await
        } else {
            self.settings.check_membership(machine).await
        };
        let intervals = match found {
            Ok(membership) => {
                search.membership = membership.map(Rc::new);
                search.problem = None;
                search.leaving.take_if(|group| search.membership.as_ref().is_none_or(|it| it.group_id != *group));
                if search.membership.is_some() && search.leaving.is_none() {
                    INTERVALS_IF_FOUND
                } else {
                    INTERVALS_IF_NOT_FOUND
                }
            }
            // An outage must not stop the polls of a hook that is known.
            Err(error) if retry::is_transient(&error) && search.membership.is_some() => INTERVALS_IF_NOT_FOUND,
            Err(error) if retry::is_transient(&error) => return Err(error),
            Err(error) => {
                search.membership = None;
                search.problem = Some(format!("{error:#}"));
                INTERVALS_IF_NOT_FOUND
            }
        };
        search.repeat_at = Some(Instant::now() + self.settings.interval.0.saturating_mul(intervals));
        Ok(())
    }
}
