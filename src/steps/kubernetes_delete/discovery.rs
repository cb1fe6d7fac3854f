//! Finds the API path of a type that is written as for kubectl: `pvc`, `Deployment` or `nodepools.karpenter.sh`.

use anyhow::Result;
use lameduck_remote::retry;
use reqwest::StatusCode;
use serde::Deserialize;

use crate::steps::kubernetes::cluster::Cluster;

/// Kubernetes' own groups under `.k8s.io`. Definitions use that suffix too, as the Gateway API's do.
const OWN_GROUPS: [&str; 14] = [
    "admissionregistration",
    "apiextensions",
    "apiregistration",
    "certificates",
    "coordination",
    "discovery",
    "events",
    "flowcontrol.apiserver",
    "networking",
    "node",
    "rbac.authorization",
    "resource",
    "scheduling",
    "storage",
];

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Resource {
    #[serde(rename = "name")]
    pub plural: String,
    pub namespaced: bool,
    kind: String,
    #[serde(default)]
    short_names: Vec<String>,
    #[serde(skip)]
    group: String,
    #[serde(skip)]
    version: String,
}

impl Resource {
    pub fn path<'a>(&'a self, namespace: &'a str, name: &'a str) -> Vec<&'a str> {
        let mut path = root(&self.group, &self.version);
        if self.namespaced {
            path.extend(["namespaces", namespace]);
        }
        path.extend([&self.plural, name]);
        path
    }

    /// The plural with its group, as in `pods` or `deployments.apps`.
    pub fn full_name(&self) -> String {
        if self.group.is_empty() { self.plural.clone() } else { format!("{}.{}", self.plural, self.group) }
    }

    /// Whether it is one of Kubernetes' own, which are searched before any that a definition makes.
    pub fn is_built_in(&self) -> bool {
        !self.group.contains('.') || self.group.strip_suffix(".k8s.io").is_some_and(|name| OWN_GROUPS.contains(&name))
    }

    fn is_called(&self, name: &str) -> bool {
        let mut names = [&self.plural, &self.kind].into_iter().chain(&self.short_names);
        // Subresources are left out: `pods/eviction` has the kind of what it takes, not of what it belongs to.
        !self.plural.contains('/') && names.any(|known| known.eq_ignore_ascii_case(name))
    }
}

#[derive(Deserialize)]
struct Resources {
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Groups {
    groups: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    name: String,
    /// The group's versions, the preferred one first. A type may exist only in a later one.
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Version {
    version: String,
}

fn root<'a>(group: &'a str, version: &'a str) -> Vec<&'a str> {
    if group.is_empty() { vec!["api", version] } else { vec!["apis", group, version] }
}

/// Finds the first matching type in the server's own order of groups, as kubectl does.
pub async fn find(cluster: &Cluster<'_>, type_name: &str) -> Result<Option<Resource>> {
    let (name, wanted_group) = type_name.split_once('.').map_or((type_name, None), |(name, group)| (name, Some(group)));
    let core = Group { name: String::new(), versions: vec![Version { version: "v1".to_owned() }] };
    let named: Groups = cluster.success(cluster.read(&["apis"]).await?)?.json()?;
    let groups = [core].into_iter().chain(named.groups);
    let mut failure = None;
    for group in groups.filter(|group| wanted_group.is_none_or(|wanted| wanted == group.name)) {
        for Version { version } in group.versions {
            let reply = cluster.read(&root(&group.name, &version)).await?;
            // An extension's server may be down, or just removed. That matters only if a later group has the type.
            if !group.name.is_empty() && matches!(reply.status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::NOT_FOUND)
            {
                failure = Some(retry::transient(cluster.error(&reply)));
                continue;
            }
            let mut resources = cluster.success(reply)?.json::<Resources>()?.resources.into_iter();
            if let Some(resource) = resources.find(|resource| resource.is_called(name)) {
                if let Some(failure) = failure.filter(|_| wanted_group.is_none()) {
                    let advice = format!("an earlier group may have that type too; write {name}.{}", group.name);
                    return Err(failure.context(advice));
                }
                return Ok(Some(Resource { group: group.name, version, ..resource }));
            }
        }
    }
    failure.map_or(Ok(None), Err)
}
