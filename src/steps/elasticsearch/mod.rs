//! `elasticsearch`: excludes an Elasticsearch or OpenSearch node from allocation, and waits until it has no shard.

mod exclusion;
mod node;

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use exclusion::Exclusions;
use lameduck_core::text;
use lameduck_remote::net::address::Address;
use lameduck_remote::net::api::{Api, Endpoint, Product};
use lameduck_remote::net::http::Tls;
use lameduck_remote::retry;
use lameduck_remote::values::ConfigPath;
use lameduck_remote::variables::Variables;
use node::Node;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::service::require_filled;
use super::{Context, Environment, StepKind, service};
use crate::host::placeholders::Place;
use crate::host::trust::Trust;

const DEFAULT_ADDRESS: &str = "127.0.0.1:9200";
/// How often the cluster is asked why shards stay. That is costly, since it weighs every node.
const INTERVALS_PER_EXPLANATION: u32 = 5;

const ELASTICSEARCH: Product = Product {
    name: "the cluster",
    if_unreachable: "start the node, or set `address` (with https:// if it uses TLS)",
    if_refused: "set `user` and `password_file`, or `api_key_file`, with `manage` on the cluster and `monitor` on every index",
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Elasticsearch {
    /// A node's name or ID, needed if `address` is a balancer's. Default: the node at `address`.
    node: Option<String>,
    /// The HTTP API. Default: ELASTICSEARCH_URL, OPENSEARCH_URL, or port 9200 of this machine.
    address: Option<String>,
    /// Who logs in. Default: ELASTICSEARCH_USERNAME or OPENSEARCH_USERNAME.
    user: Option<String>,
    /// That user's password. Default: ELASTICSEARCH_PASSWORD or OPENSEARCH_PASSWORD.
    password_file: Option<ConfigPath>,
    /// An encoded API key, instead of a user. Default: ELASTICSEARCH_API_KEY.
    api_key_file: Option<ConfigPath>,
    /// The files for TLS: `ca_file`, `cert_file` and `key_file`.
    #[serde(default)]
    tls: Tls,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    /// The ID that this step put on the list, if any.
    excluded: String,
    /// Somebody else had the ID on the persistent list, which a transient one hid.
    was_persistent: bool,
    /// The run and the node's ID. It is set from when the step succeeds until it begins again.
    emptied: Option<(String, String)>,
}

impl Record {
    /// The update that takes back this step's exclusion, if that is still there.
    fn undo_update(&self, exclusions: &Exclusions) -> Option<Value> {
        exclusions.change(&self.excluded, self.was_persistent && exclusions.is_persistent(&self.excluded), false)
    }
}

impl Elasticsearch {
    fn endpoint(&self, environment: &Environment) -> Result<Endpoint> {
        let variables = &environment.variables()?;
        let address = self.address.clone().or(variables.first(&["ELASTICSEARCH_URL", "OPENSEARCH_URL"]));
        let address = Address::parse(address.as_deref().unwrap_or(DEFAULT_ADDRESS), self.tls != Tls::default())?;
        let credential = self.credential(variables)?;
        Ok(Endpoint { product: ELASTICSEARCH, address, tls: self.tls.clone(), header: "Authorization", credential })
    }

    fn credential(&self, variables: &Variables) -> Result<Option<String>> {
        if self.user.is_none()
            && self.password_file.is_none()
            && let Some(key) = variables.secret(self.api_key_file.as_ref(), &["ELASTICSEARCH_API_KEY"])?
        {
            return Ok(Some(format!("ApiKey {key}")));
        }
        let user = self.user.clone().or(variables.first(&["ELASTICSEARCH_USERNAME", "OPENSEARCH_USERNAME"]));
        let names = ["ELASTICSEARCH_PASSWORD", "OPENSEARCH_PASSWORD"];
        match (user, variables.secret(self.password_file.as_ref(), &names)?) {
            (None, None) => Ok(None),
            (Some(user), Some(password)) => {
                Ok(Some(format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))))
            }
            (Some(_), None) => bail!("the user needs a password; set `password_file`"),
            (None, Some(_)) => bail!("the password needs a user; set `user`"),
        }
    }

    fn open(&self, context: &Context) -> Result<Api> {
        service::open(self.endpoint(&context.step.environment)?, context)
    }

    /// Finds the node. Returns `None` if this run emptied it, and it has left the cluster while still excluded.
    async fn find(&self, api: &Api, context: &Context) -> Result<Option<Node>> {
        let error = match Node::find(api, self.node.as_deref()).await {
            Err(error) if !retry::is_transient(&error) => error,
            found => return found.map(Some),
        };
        let record: Record = context.recall()?.unwrap_or_default();
        if let Some((_, id)) = record.emptied.filter(|(run, _)| *run == context.attempt.run)
            && !Node::is_listed(api, &id).await?
            && Exclusions::read(api).await?.is_excluded(&id)
        {
            return Ok(None);
        }
        Err(error)
    }
}

async fn record_emptied(context: &Context, node: Option<&Node>) -> Result<()> {
    let emptied = node.map(|node| (context.attempt.run.clone(), node.id.clone()));
    let record: Record = context.recall()?.unwrap_or_default();
    if record.emptied == emptied { Ok(()) } else { context.remember(&Record { emptied, ..record }).await }
}

/// Puts the node on the list unless it is there. It is called at every poll, since another node's write may have
/// dropped the entry.
async fn keep_excluded(api: &Api, node: &Node, context: &Context) -> Result<()> {
    let mut exclusions = Exclusions::read(api).await?;
    if exclusions.is_excluded(&node.id) {
        return Ok(());
    }
    let earlier: Record = context.recall()?.unwrap_or_default();
    if earlier.excluded != node.id {
        // The step has been corrected to another node, and its record has room for one.
        if let Some(update) = earlier.undo_update(&exclusions) {
            exclusion::write(api, &update).await?;
        }
        let was_persistent = exclusions.is_persistent(&node.id);
        context.remember(&Record { excluded: node.id.clone(), was_persistent, emptied: None }).await?;
        // Read again, since saving takes time, and the write must follow its read closely.
        exclusions = Exclusions::read(api).await?;
    }
    match exclusions.change(&node.id, true, true) {
        Some(update) => exclusion::write(api, &update).await,
        None => Ok(()),
    }
}

/// Checks a node whose count of shards is zero. Returns why it may not go yet, if there is a reason.
async fn confirm_empty(api: &Api, node: &Node) -> Result<Option<String>> {
    if !Exclusions::read_settled(api).await?.is_excluded(&node.id) {
        return Ok(Some("another writer dropped the exclusion; adding it again".to_owned()));
    }
    if let Some(problem) = node.stranded_shard(api).await? {
        return Ok(Some(problem));
    }
    // Count again at the end, to catch a shard that was assigned meanwhile.
    let is_empty = node.shards(api).await?.is_some_and(|shards| shards.is_empty());
    Ok((!is_empty).then(|| format!("counting the shards of {} again", node.name)))
}

async fn move_shards_off(api: &Api, node: &Node, context: &Context) -> Result<()> {
    let mut explained: Option<(Instant, String)> = None;
    let check = async || {
        keep_excluded(api, node, context).await?;
        let shards = match node.shards(api).await? {
            None => return Ok(Some(format!("{} left the cluster before it was empty; start it again", node.name))),
            Some(shards) if shards.is_empty() => return confirm_empty(api, node).await,
            Some(shards) => shards,
        };
        explained.take_if(|(at, _)| at.elapsed() >= context.step.interval.0 * INTERVALS_PER_EXPLANATION);
        let (_, progress) = match &explained {
            Some(explanation) => explanation,
            None => {
                let progress =
                    node.progress(api, &shards).await.unwrap_or_else(|error| format!("no explanation: {error:#}"));
                explained.insert((Instant::now(), progress))
            }
        };
        Ok(Some(format!("{} left; {progress}", text::count(shards.len(), "shard"))))
    };
    context.wait_while(check).await
}

impl StepKind for Elasticsearch {
    fn describe(&self) -> String {
        format!("move the shards off {}", self.node.as_deref().unwrap_or("this node"))
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(&mut self.node)
    }

    fn validate(&self) -> Result<()> {
        require_filled("node", self.node.as_deref())?;
        ensure!(
            self.api_key_file.is_none() || (self.user.is_none() && self.password_file.is_none()),
            "give `api_key_file` or `user` with `password_file`, not both"
        );
        self.address.iter().try_for_each(|address| Address::parse(address, false).map(drop))
    }

    fn verify(&self, environment: &Environment, _: Trust) -> Result<()> {
        self.endpoint(environment)?.verify()
    }

    fn undoes(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let api = self.open(context)?;
        let Some(node) = context.retry(async || self.find(&api, context).await).await? else {
            context.detail("the node was emptied, and has left the cluster");
            return Ok(());
        };
        if !node.is_data_node() {
            context.detail(format!("{} is not a data node", node.name));
            return Ok(());
        }
        record_emptied(context, None).await?;
        move_shards_off(&api, &node, context).await?;
        record_emptied(context, Some(&node)).await?;
        context.detail(format!("{} is excluded and holds no shard", node.name));
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let api = self.open(context)?;
        let Some(node) = self.find(&api, context).await?.filter(Node::is_data_node) else { return Ok(None) };
        if !Exclusions::read(&api).await?.is_excluded(&node.id) {
            return Ok(Some(format!("{} is not excluded", node.name)));
        }
        match node.shards(&api).await?.map(|shards| shards.len()) {
            None => Ok(Some(format!("the cluster does not list the shards of {}", node.name))),
            Some(0) => node.stranded_shard(&api).await,
            Some(count) => Ok(Some(format!("{} holds {}", node.name, text::count(count, "shard")))),
        }
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let record = context.recall::<Record>()?;
        let Some(record) = record.filter(|record| !record.excluded.is_empty()) else { return Ok(()) };
        let api = self.open(context)?;
        let check = async || {
            if let Some(update) = record.undo_update(&Exclusions::read(&api).await?) {
                exclusion::write(&api, &update).await?;
            }
            let is_back = record.undo_update(&Exclusions::read_settled(&api).await?).is_some();
            Ok(is_back.then(|| "another writer brought the exclusion back; removing it again".to_owned()))
        };
        context.wait_while(check).await?;
        context.detail("the exclusion is lifted");
        Ok(())
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let api = self.open(context)?;
        let node = Node::find(&api, self.node.as_deref()).await?;
        Exclusions::read(&api).await?;
        let shards = text::count(node.shards(&api).await?.unwrap_or_default().len(), "shard");
        Ok(Some(format!("{} at {}: {shards} to move", node.name, api.address())))
    }
}
