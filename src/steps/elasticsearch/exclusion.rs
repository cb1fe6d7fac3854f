//! The cluster's list of excluded nodes: one shared setting, with no compare-and-swap.

use std::time::Duration;

use anyhow::Result;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::steps::api::Api;

/// By ID, since an entry that outlives its machine would keep a successor of the same name or address empty.
const KEY: &str = "cluster.routing.allocation.exclude._id";
/// Far longer than another node takes from reading the list to sending its own version.
const SETTLE: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
pub struct Exclusions {
    persistent: Map<String, Value>,
    /// Hides the persistent list for as long as it is set.
    #[serde(default)]
    transient: Map<String, Value>,
}

fn entries(settings: &Map<String, Value>) -> Option<Vec<&str>> {
    let parts: Vec<&str> = match settings.get(KEY)? {
        Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
        value => value.as_str()?.split(',').collect(),
    };
    Some(parts.into_iter().map(str::trim).filter(|entry| !entry.is_empty()).collect())
}

impl Exclusions {
    pub async fn read(api: &Api) -> Result<Self> {
        api.query(&["_cluster", "settings"], &[("flat_settings", "true")]).await
    }

    /// Reads once every write that could have been based on an older list has been applied.
    pub async fn read_settled(api: &Api) -> Result<Self> {
        tokio::time::sleep(SETTLE).await;
        let behind_the_queue = [("wait_for_events", "languid"), ("timeout", "20s")];
        api.query::<Value>(&["_cluster", "health"], &behind_the_queue).await?;
        Self::read(api).await
    }

    pub fn in_force(&self, id: &str) -> bool {
        entries(&self.transient).or_else(|| entries(&self.persistent)).is_some_and(|list| list.contains(&id))
    }

    /// The update that puts `id` on the lists or takes it off them, unless they are so already.
    pub fn change(&self, id: &str, excluded: bool) -> Option<Value> {
        let persistent = ("persistent", Some(entries(&self.persistent).unwrap_or_default()));
        let mut update = Map::new();
        for (layer, list) in [persistent, ("transient", entries(&self.transient))] {
            let Some(mut list) = list.filter(|list| list.contains(&id) != excluded) else { continue };
            list.retain(|entry| *entry != id);
            list.extend(excluded.then_some(id));
            update.insert(layer.to_owned(), json!({ KEY: (!list.is_empty()).then(|| list.join(",")) }));
        }
        (!update.is_empty()).then_some(Value::Object(update))
    }
}

pub async fn write(api: &Api, update: &Value) -> Result<()> {
    api.send(api.request(Method::PUT, &["_cluster", "settings"])?.json(update)).await?.success().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lists(value: Value) -> Exclusions {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn other_entries_stay() {
        let both = lists(json!({ "persistent": { KEY: "a, me" } }));
        assert_eq!(both.change("me", true), None);
        assert_eq!(both.change("me", false), Some(json!({ "persistent": { KEY: "a" } })));
        assert_eq!(both.change("m", true), Some(json!({ "persistent": { KEY: "a,me,m" } })));
    }

    #[test]
    fn the_last_entry_takes_the_setting_with_it() {
        let alone = lists(json!({ "persistent": { KEY: ["me"] }, "transient": {} }));
        assert_eq!(alone.change("me", false), Some(json!({ "persistent": { KEY: null } })));
    }

    #[test]
    fn a_transient_list_hides_the_persistent_one() {
        let hidden = lists(json!({ "persistent": { KEY: "me" }, "transient": { KEY: "a" } }));
        assert!(!hidden.in_force("me"));
        assert_eq!(hidden.change("me", true), Some(json!({ "transient": { KEY: "a,me" } })));
    }
}
