//! `kubernetes_delete`: deletes objects in order, each until it is gone.

mod discovery;
mod object;

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use lameduck_core::text;
use lameduck_remote::values::ConfigPath;
use object::Object;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::kubernetes::access::Access;
use super::kubernetes::cluster::Cluster;
use super::service::{self, require_filled};
use super::{Context, Environment, StepKind};
use crate::host::placeholders::Place;
use crate::host::trust::Trust;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KubernetesDelete {
    /// Each is `TYPE/NAME` or `TYPE/NAMESPACE/NAME`, with a type such as `pvc` or `deployments.apps`.
    objects: Vec<String>,
    /// For objects that name none. Default: that of the kubeconfig's context.
    namespace: Option<String>,
    /// The credentials. Default: as for `kubernetes`.
    kubeconfig: Option<ConfigPath>,
    /// The context in that file. Default: the current one.
    context: Option<String>,
}

/// The full name of each entry's type, which cannot be looked up once its definition is deleted.
type Record = BTreeMap<String, String>;

/// Splits an entry of `objects` into its type, namespace and name.
fn parse(written: &str) -> Result<(&str, Option<&str>, &str)> {
    let parts: Vec<&str> = written.split('/').collect();
    let plain = |part: &&str| !matches!(*part, "" | "." | "..") && !part.contains([' ', '*']);
    match parts[..] {
        [kind, name] if parts.iter().all(plain) => Ok((kind, None, name)),
        [kind, namespace, name] if parts.iter().all(plain) => Ok((kind, Some(namespace), name)),
        _ => bail!("{written:?} does not name one object; write TYPE/NAME or TYPE/NAMESPACE/NAME"),
    }
}

impl KubernetesDelete {
    fn access(&self) -> Access<'_> {
        Access { kubeconfig: self.kubeconfig.as_ref(), context: self.context.as_deref() }
    }

    /// The full names of the types whose definitions are in `objects`.
    fn definitions(&self) -> impl Iterator<Item = &str> {
        let is_definition = |kind: &str| {
            let name = kind.split('.').next().unwrap_or_default().to_lowercase();
            ["crd", "customresourcedefinition"].contains(&name.trim_end_matches('s'))
        };
        let entries = self.objects.iter().filter_map(|written| parse(written).ok());
        entries.filter(move |(kind, ..)| is_definition(kind)).map(|(.., name)| name)
    }

    /// Refuses an object whose type has no group, if that may have meant a definition in `objects` which is gone by now.
    async fn refuse_namesake(&self, cluster: &Cluster<'_>, kind: &str, object: &Object<'_>) -> Result<()> {
        let found = object.resource.full_name();
        if object.resource.is_built_in() || self.definitions().any(|it| it == found) {
            return Ok(());
        }
        for other in self.definitions() {
            let is_clear = discovery::find(cluster, other).await?.is_some() || object.read(cluster).await?.is_none();
            ensure!(is_clear, "`{kind}` could be {found} or {other}; write one of those");
        }
        Ok(())
    }

    /// Looks up every type before anything is deleted, so that a typo loses nothing.
    async fn resolve<'a>(&'a self, cluster: &'a Cluster<'_>) -> Result<Vec<Object<'a>>> {
        let (mut objects, record) = (Vec::new(), cluster.context.recall::<Record>()?.unwrap_or_default());
        for written in &self.objects {
            let (kind, namespace, name) = parse(written)?;
            let type_name = record.get(written).map_or(kind, String::as_str);
            let Some(resource) = discovery::find(cluster, type_name).await? else {
                // The type may be gone because an earlier run deleted its definition, which is in `objects` too.
                ensure!(
                    self.definitions().any(|defined| defined == type_name),
                    "{} has no type `{kind}`; take one from `kubectl api-resources`, or its definition's name if that is \
                     deleted too",
                    cluster.address
                );
                continue;
            };
            ensure!(resource.namespaced || namespace.is_none(), "a {kind} has no namespace; write {kind}/{name}");
            let namespace = namespace.or(self.namespace.as_deref()).unwrap_or(&cluster.namespace);
            let object = Object { written, resource, namespace, name };
            if !type_name.contains('.') {
                self.refuse_namesake(cluster, kind, &object).await?;
            }
            objects.push(object);
        }
        Ok(objects)
    }
}

fn with_list(summary: String, label: &str, names: &[impl std::borrow::Borrow<str>]) -> String {
    if names.is_empty() { summary } else { format!("{summary}; {label}: {}", names.join(", ")) }
}

impl StepKind for KubernetesDelete {
    fn describe(&self) -> String {
        text::one_line(&format!("delete {}", self.objects.join(", ")), 100)
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(self.objects.iter_mut().chain(&mut self.namespace))
    }

    fn validate(&self) -> Result<()> {
        ensure!(!self.objects.is_empty(), "`objects` is empty; name at least one, as TYPE/NAME");
        require_filled("namespace", self.namespace.as_deref())?;
        self.objects.iter().try_for_each(|written| parse(written).map(drop))
    }

    fn verify(&self, _: &Environment, _: Trust) -> Result<()> {
        self.access().verify()
    }

    fn irreversible(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let cluster = Cluster::connect(self.access(), context).await?;
        let objects = context.retry(async || self.resolve(&cluster).await).await?;
        let mut record: Record = context.recall()?.unwrap_or_default();
        record.extend(objects.iter().map(|object| (object.written.to_owned(), object.resource.full_name())));
        context.remember(&record).await?;
        let (mut absent, mut retained) = (Vec::new(), Vec::new());
        for object in &objects {
            if !object.delete(&cluster).await? {
                absent.push(object.written);
            }
            retained.extend(object.wait_for_volumes(&cluster).await?);
        }
        // One may have come back while the step waited for a later one.
        for object in &objects {
            if let Some(remains) = context.retry(async || object.remains_unless_type_is_gone(&cluster).await).await? {
                bail!("{remains}; list what manages it first");
            }
        }
        let summary = format!("{} deleted", text::count(objects.len() - absent.len(), "object"));
        context.detail(with_list(with_list(summary, "volumes retained", &retained), "not found", &absent));
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let cluster = Cluster::connect(self.access(), context).await?;
        for object in self.resolve(&cluster).await? {
            if let Some(remains) = object.remains(&cluster).await? {
                return Ok(Some(remains));
            }
        }
        Ok(None)
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let cluster = Cluster::connect(self.access(), context).await?;
        let objects = self.resolve(&cluster).await?;
        let mut absent = Vec::new();
        for object in &objects {
            let namespace = if object.resource.namespaced { object.namespace } else { "" };
            cluster.require("delete", &object.resource.full_name(), namespace, object.name).await?;
            if object.has_volumes() {
                cluster.require("list", "persistentvolumes", "", "").await?;
            }
            if object.read(&cluster).await?.is_none() {
                absent.push(object.written);
            }
        }
        let summary =
            format!("{} to delete at {}", text::count(objects.len() - absent.len(), "object"), cluster.address);
        Ok(Some(with_list(summary, "not found", &absent)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_names_exactly_one_object() {
        assert_eq!(parse("pvc/data").unwrap(), ("pvc", None, "data"));
        assert_eq!(parse("deployments.apps/shop/web").unwrap(), ("deployments.apps", Some("shop"), "web"));
        for written in ["", "pods", "pods/", "pods//web", "pods/*", "pods/..", "pod/web -n shop", "a/b/c/d"] {
            assert!(parse(written).is_err(), "{written}");
        }
    }
}
