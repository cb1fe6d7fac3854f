//! Finds the group that this machine is in, and its hook.

use anyhow::{Context, Result, ensure};

use super::api::AutoScaling;
use super::model::Hook;
use crate::protocol::Kind;

#[derive(Debug, Clone)]
pub struct Place {
    pub group_id: String,
    pub group_name: String,
    pub hook: Hook,
    /// What leaving the group means for the machine.
    pub kind: Kind,
}

impl Place {
    /// Searches every group, unless `group` names one.
    pub async fn find(api: &AutoScaling, instance: &str, group: Option<&str>, hook: &str) -> Result<Option<Self>> {
        let candidates = match group {
            Some(name) => vec![api.find_group(name).await?],
            None => api.groups().await?,
        };
        for candidate in candidates {
            let members = api.instances(&candidate.id).await?;
            let Some(member) = members.iter().find(|member| member.id.as_deref() == Some(instance)) else { continue };
            let (name, hooks) = (candidate.name, api.hooks(&candidate.id).await?);
            // A hold does not say its hook's type, so a launch hook would otherwise pass for a removal.
            let hook =
                hooks.into_iter().find(|found| found.name == hook && found.is_for_removal()).with_context(|| {
                    format!("the group {name} has no INSTANCE_TERMINATING hook `{hook}`; add one or correct `hook`")
                })?;
            let kind = if member.was_added_by_hand() { Kind::Stop } else { Kind::Terminate };
            return Ok(Some(Self { group_id: candidate.id, group_name: name, hook, kind }));
        }
        ensure!(group.is_none(), "{instance} is not in the group {}; correct `group`", group.unwrap_or_default());
        Ok(None)
    }
}
