//! The calls of Auto Scaling's v1 API.

use anyhow::{Context, Result, anyhow, bail};
use lameduck_core::text;
use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::access::Access;
use super::model::{Activity, Group, Hook, Instance, PendingHook, Size, Tag};
use crate::net::http::Reply;
use crate::retry;

const PAGE_SIZE: usize = 100;
const MAX_PAGES: usize = 100;
/// The error codes for a group in the middle of a scaling action or a cooldown.
const BUSY: [&str; 4] = ["AS.0026", "AS.2033", "AS.2047", "AS.2054"];
const NO_PENDING_HOOK: &str = "AS.7042";
/// The error code for a policy that lacks an action. It comes with status 400.
const NOT_ALLOWED: &str = "AS.0031";

pub struct AutoScaling(pub Access);

impl AutoScaling {
    pub async fn groups(&self) -> Result<Vec<Group>> {
        self.pages("as:groups:list", &["scaling_group"], "scaling_groups").await
    }

    /// Finds the one group with this exact name or id. The service's own search is fuzzy, and names may repeat.
    pub async fn find_group(&self, name_or_id: &str) -> Result<Group> {
        let groups = self.groups().await?;
        match groups.iter().filter(|group| group.name == name_or_id || group.id == name_or_id).collect::<Vec<_>>()[..] {
            [group] => Ok(group.clone()),
            [] => {
                let nearest = text::nearest(name_or_id, groups.iter().map(|group| group.name.as_str()));
                let fix = nearest.map_or("check the region and project".into(), |name| format!("did you mean {name}?"));
                bail!("there is no scaling group {name_or_id:?} in {}; {fix}", self.0.place())
            }
            ref several => {
                let ids: Vec<&str> = several.iter().map(|group| group.id.as_str()).collect();
                bail!("several groups are named {name_or_id:?}; give one's id: {}", ids.join(", "))
            }
        }
    }

    pub async fn group(&self, id: &str) -> Result<Group> {
        field(&self.get("as:groups:get", &["scaling_group", id], &[]).await?, "scaling_group")
    }

    pub async fn instances(&self, group: &str) -> Result<Vec<Instance>> {
        self.pages("as:instances:list", &["scaling_group_instance", group, "list"], "scaling_group_instances").await
    }

    pub async fn hooks(&self, group: &str) -> Result<Vec<Hook>> {
        let path = ["scaling_lifecycle_hook", group, "list"];
        list(&self.get("as:lifecycleHooks:list", &path, &[]).await?, "lifecycle_hooks")
    }

    /// The lifecycle hooks that machines of the group, or one of them, have entered.
    pub async fn holds(&self, group: &str, instance: Option<&str>) -> Result<Vec<PendingHook>> {
        let (path, query) = (["scaling_instance_hook", group, "list"], instance.map(|id| ("instance_id", id)));
        list(&self.get("as:instanceHooks:list", &path, query.as_slice()).await?, "instance_hanging_info")
    }

    /// The group's most recent scaling activities.
    pub async fn activities(&self, group: &str) -> Result<Vec<Activity>> {
        list(&self.get("as:acivityLogs:list", &["scaling_activity_log", group], &[]).await?, "scaling_activity_log")
    }

    pub async fn tags(&self, group: &str) -> Result<Vec<Tag>> {
        list(&self.get("as:tags:get", &["scaling_group_tag", group, "tags"], &[]).await?, "tags")
    }

    /// Answers a lifecycle hook with `result`. Returns whether the hook was still pending.
    pub async fn call_back(&self, group: &str, pending: &PendingHook, result: &str) -> Result<bool> {
        let mut body = json!({
            "instance_id": pending.instance, "lifecycle_hook_name": pending.hook, "lifecycle_action_result": result
        });
        // The key takes priority, and keeps the answer from a later wait of the same machine.
        if let Some(key) = &pending.key {
            body["lifecycle_action_key"] = key.as_str().into();
        }
        let reply = self.0.send(Method::PUT, &["scaling_instance_hook", group, "callback"], &[], Some(&body)).await?;
        if error_code(&reply).as_deref() == Some(NO_PENDING_HOOK) {
            return Ok(false);
        }
        let reply = accepted("as:instanceHooks:action", reply)?;
        // A proxy's own page may have status 200. It must not count as success, or an extension would not be repeated.
        if !reply.body.is_empty() {
            reply.json::<Value>().map_err(retry::transient)?;
        }
        Ok(true)
    }

    pub async fn resize(&self, group: &Group, size: Size) -> Result<()> {
        let mut body = json!({ "min_instance_number": size.min, "max_instance_number": size.max });
        // The service has an error for a number that is "the same as the original".
        if size.desired != group.size.desired {
            body["desire_instance_number"] = size.desired.into();
        }
        self.change("as:groups:update", Method::PUT, &["scaling_group", &group.id], body).await
    }

    pub async fn remove(&self, group: &str, instances: &[&str]) -> Result<()> {
        let body = json!({ "action": "REMOVE", "instances_id": instances, "instance_delete": "yes" });
        self.change("as:instances:batchAction", Method::POST, &["scaling_group_instance", group, "action"], body).await
    }

    pub async fn set_tag(&self, group: &str, key: &str, value: &str) -> Result<()> {
        self.change_tag(group, "create", json!({ "key": key, "value": value })).await
    }

    pub async fn delete_tag(&self, group: &str, key: &str) -> Result<()> {
        self.change_tag(group, "delete", json!({ "key": key })).await
    }

    async fn change_tag(&self, group: &str, action: &str, tag: Value) -> Result<()> {
        let path = ["scaling_group_tag", group, "tags", "action"];
        self.change("as:tags:set", Method::POST, &path, json!({ "action": action, "tags": [tag] })).await
    }

    async fn change(&self, permission: &str, method: Method, path: &[&str], body: Value) -> Result<()> {
        accepted(permission, self.0.send(method, path, &[], Some(&body)).await?).map(drop)
    }

    async fn get(&self, permission: &str, path: &[&str], query: &[(&str, &str)]) -> Result<Reply> {
        accepted(permission, self.0.send(Method::GET, path, query, None).await?)
    }

    async fn pages<T: DeserializeOwned>(&self, permission: &str, path: &[&str], key: &str) -> Result<Vec<T>> {
        let mut items = Vec::new();
        for _ in 0..MAX_PAGES {
            let (start, limit) = (items.len().to_string(), PAGE_SIZE.to_string());
            let reply = self.get(permission, path, &[("limit", &limit), ("start_number", &start)]).await?;
            items.extend(list(&reply, key)?);
            if items.len() >= field(&reply, "total_number")? {
                return Ok(items);
            }
        }
        bail!("the list of {key} in {} does not end", self.0.place())
    }
}

/// Returns a successful reply, and explains any other. `permission` is the IAM action that the call needs.
fn accepted(permission: &str, reply: Reply) -> Result<Reply> {
    let origin = &reply.origin;
    let excerpt = || text::one_line(&reply.text(), 150);
    let code = if reply.status.is_success() { String::new() } else { error_code(&reply).unwrap_or_default() };
    match reply.status {
        StatusCode::UNAUTHORIZED => {
            bail!("{origin} refused the credentials; check the keys, the project and the clock ({})", excerpt())
        }
        status if status == StatusCode::FORBIDDEN || code == NOT_ALLOWED => {
            bail!("{origin} refused; grant the permission {permission} ({})", excerpt())
        }
        StatusCode::BAD_REQUEST if BUSY.contains(&code.as_str()) => {
            Err(retry::transient(anyhow!("the group is busy: {}", excerpt())))
        }
        _ => reply.success(),
    }
}

fn error_code(reply: &Reply) -> Option<String> {
    Some(reply.json::<Value>().ok()?.pointer("/error/code")?.as_str()?.to_owned())
}

/// Reads the list under `key`. An empty one may come as `null`; a missing one is an error, since another server replied.
fn list<T: DeserializeOwned>(reply: &Reply, key: &str) -> Result<Vec<T>> {
    field::<Option<_>>(reply, key).map(Option::unwrap_or_default)
}

fn field<T: DeserializeOwned>(reply: &Reply, key: &str) -> Result<T> {
    let body: Value = reply.json()?;
    let value = body.get(key).with_context(|| format!("no `{key}`")).and_then(|value| Ok(T::deserialize(value)?));
    value.with_context(|| format!("{} sent an unexpected reply", reply.origin))
}
