//! `etcd`: lets a member go only if the others keep a quorum, hands over the lead, and on `terminate` removes it.

mod client;
mod cluster;

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use client::{Client, Member};
use cluster::{Cluster, Peer};
use jiff::{SignedDuration, Timestamp};
use lameduck_remote::net::address::Address;
use lameduck_remote::net::http::Tls;
use lameduck_remote::values::ConfigPath;
use lameduck_remote::{files, retry};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Context, Environment, StepKind};
use crate::host::placeholders::Place;
use crate::host::trust::Trust;

const DEFAULT_ADDRESS: &str = "127.0.0.1:2379";
/// How long a drained member, which is still healthy, counts as gone for the others.
const MARK_LIFETIME: Duration = Duration::from_secs(3600);
/// An older mark is renewed for a new request, so that it outlasts the longest shutdown.
const MARK_RENEWAL: SignedDuration = SignedDuration::from_mins(20);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Etcd {
    /// The member's own client URL. Default: port 2379 of this machine.
    address: Option<String>,
    /// On `terminate`, removes the member from the cluster.
    #[serde(default = "yes")]
    leave: bool,
    /// A user with the role root, if etcd has authentication on.
    user: Option<String>,
    /// That user's password.
    password_file: Option<ConfigPath>,
    /// The files for TLS: `ca_file`, `cert_file` and `key_file`.
    #[serde(default)]
    tls: Tls,
}

fn yes() -> bool {
    true
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    id: String,
    name: String,
    /// A member that joins again keeps these, and gets a new ID.
    #[serde(default)]
    peer_urls: Vec<String>,
    /// The client URLs of the other members. This one stops once it has been removed.
    others: Vec<String>,
    marked_at: Timestamp,
    /// The removal has been asked for.
    is_removing: bool,
    /// The step has passed, so the member may stop at any moment, and only the undo removes its mark.
    #[serde(default)]
    was_let_go: bool,
}

impl Etcd {
    fn address(&self) -> Result<Address> {
        Address::parse(self.address.as_deref().unwrap_or(DEFAULT_ADDRESS), self.tls != Tls::default())
    }

    /// Connects to the first of `urls` whose cluster has a quorum.
    async fn connect_to_any(&self, urls: &[String]) -> Result<Client> {
        let mut error = anyhow!("there is no other member");
        for url in urls {
            let connect = async {
                let client = Client::connect(self, Address::parse(url, false)?).await?;
                client.leaving().await.map(|_| client)
            };
            match connect.await {
                Ok(client) => return Ok(client),
                Err(cause) => error = cause,
            }
        }
        // Marked anew, so that a check does not take another member's closed port for this one's.
        Err(retry::transient(anyhow!("no other member answers: {error:#}")))
    }

    /// Whether the member in `record` is out of the cluster, and this machine has not joined it again.
    async fn has_left(&self, record: &Record) -> Result<bool> {
        let is_it = |it: &Member| it.id == record.id || it.peer_urls.iter().any(|url| record.peer_urls.contains(url));
        let is_listed = self.connect_to_any(&record.others).await?.members().await?.iter().any(is_it);
        Ok(!is_listed && !Cluster::read(self).await.is_ok_and(|cluster| cluster.own.id != record.id))
    }

    /// Takes the member as far towards leaving as it can go now. Returns what there is to wait for.
    async fn advance(&self, context: &Context) -> Result<Option<String>> {
        if let Some(record) = context.recall::<Record>()?.filter(|record| record.is_removing)
            && self.has_left(&record).await?
        {
            context.detail(format!("{} has left the cluster", record.name));
            return Ok(None);
        }
        let cluster = Cluster::read(self).await?;
        let Cluster { client, own, .. } = &cluster;
        ensure!(!cluster.others.is_empty(), "{} is the only member, so there is none to hand over to", own.name);
        if let Some(shortfall) = cluster.shortfall(&[], self.leave).filter(|_| !context.goes_regardless()) {
            return Ok(Some(shortfall));
        }

        // The mark comes before the look at the others' marks, so that of two members only the first goes on.
        let others = cluster.others.iter().flat_map(|member| member.client_urls.clone()).collect();
        let record = Record {
            id: own.id.clone(),
            name: own.name.clone(),
            peer_urls: own.peer_urls.clone(),
            others,
            marked_at: Timestamp::now(),
            is_removing: false,
            was_let_go: context.recall::<Record>()?.is_some_and(|earlier| earlier.was_let_go && earlier.id == own.id),
        };
        context.remember(&record).await?;
        // Those who marked themselves after an earlier mark of this member may have been let go since.
        let marked = client.leaving().await?;
        let was_marked = marked.contains(&own.id);
        // A mark that has no chance would only hold up the members that are ahead.
        if let Some(shortfall) = cluster.shortfall(&marked, self.leave)
            && !(was_marked || context.goes_regardless())
        {
            return Ok(Some(shortfall));
        }
        client.mark_leaving(&own.id, MARK_LIFETIME).await?;
        let leaving = client.leaving().await?.into_iter().take_while(|id| was_marked || *id != own.id);
        let ahead: Vec<String> = leaving.filter(|id| *id != own.id).collect();
        // Look again, since one that was ahead may have left, and taken its mark along.
        let cluster = Cluster::read(self).await?;
        if let Some(shortfall) = cluster.shortfall(&ahead, self.leave) {
            let is_promised = record.was_let_go || (self.leave && was_marked);
            // A machine that goes regardless keeps its mark, and spares the rest an election, even if it leaves too few.
            if context.goes_regardless() {
                hand_over_lead(&cluster, &ahead).await?;
            } else if !is_promised {
                client.unmark(&own.id).await?;
            }
            return Ok(Some(shortfall));
        }
        let successor = hand_over_lead(&cluster, &ahead).await?;
        if self.leave {
            context.remember(&Record { is_removing: true, ..record.clone() }).await?;
            self.connect_to_any(&record.others).await?.remove(&own.id).await?;
            return self.confirm_removal(&record, context).await;
        }
        context.remember(&Record { was_let_go: true, ..record }).await?;
        let lead = successor.map(|name| format!("; {name} has the lead")).unwrap_or_default();
        context.detail(format!("{} may stop{lead}", own.name));
        Ok(None)
    }

    async fn confirm_removal(&self, record: &Record, context: &Context) -> Result<Option<String>> {
        if !self.has_left(record).await? {
            return Ok(Some(format!("{} is still listed", record.name)));
        }
        context.detail(format!("{} has left the cluster", record.name));
        Ok(None)
    }
}

/// If the member leads, hands the lead to the one with the most complete log, and returns that one's name.
///
/// It prefers a member with no mark, and never picks one that is `ahead`. A member that marks itself meanwhile may not
/// notice that it has the lead, so the lead is passed on from there.
async fn hand_over_lead(cluster: &Cluster, ahead: &[String]) -> Result<Option<String>> {
    if !cluster.status.leads() {
        return Ok(None);
    }
    let mut holder: Option<&Peer> = None;
    for _ in 0..=cluster.healthy.len() {
        let marked = cluster.client.leaving().await?;
        let next = match holder {
            None => cluster.staying(&marked).chain(cluster.staying(ahead)).next(),
            Some(holder) => {
                cluster.staying(&marked).next().filter(|_| marked.iter().any(|id| id == holder.status.id()))
            }
        };
        let Some(next) = next else { break };
        holder.map_or(&cluster.client, |holder| &holder.client).hand_lead_to(next.status.id()).await?;
        let has_lead = next.client.status().await?.leads();
        ensure!(has_lead, retry::transient(anyhow!("{} has not taken the lead", next.name)));
        holder = Some(next);
    }
    Ok(holder.map(|holder| holder.name.clone()))
}

impl StepKind for Etcd {
    fn describe(&self) -> String {
        format!("hand over, if the rest keep a quorum{}", if self.leave { ", and leave the cluster" } else { "" })
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        self.address.iter_mut().map(|address| (address, Place::Url)).collect()
    }

    fn validate(&self) -> Result<()> {
        ensure!(self.user.is_some() == self.password_file.is_some(), "`user` and `password_file` go together");
        self.address().map(drop)
    }

    fn verify(&self, _: &Environment, _: Trust) -> Result<()> {
        self.password_file.iter().try_for_each(|file| files::read_secret(file).map(drop))?;
        self.tls.load().map(drop)
    }

    fn without_terminate_work(&self) -> Option<Box<Self>> {
        self.leave.then(|| Self { leave: false, ..self.clone() }.into())
    }

    fn undoes(&self) -> bool {
        !self.leave
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        context.detail(format!("waiting for {} to answer", self.address()?));
        let advance = async || {
            if context.teardown() {
                context.detail("the whole cluster is going");
                return Ok(None);
            }
            // After the removal, the part before it may run again, and finds its member gone.
            if let Some(record) = context.recall::<Record>()?.filter(|_| !self.leave)
                && self.has_left(&record).await.unwrap_or(false)
            {
                context.detail(format!("{} has left the cluster", record.name));
                return Ok(None);
            }
            self.advance(context).await
        };
        context.wait_while(advance).await
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let Some(record) = context.recall::<Record>()? else {
            return Ok((!context.teardown()).then(|| "it was done only for a teardown".to_owned()));
        };
        if self.leave {
            return Ok((!self.has_left(&record).await?).then(|| format!("{} is still a member", record.name)));
        }
        let cluster = Cluster::read(self).await?;
        let leaving = cluster.client.leaving().await?;
        Ok(if cluster.status.leads() {
            Some(format!("{} has the lead again", record.name))
        } else if !leaving.contains(&cluster.own.id) || Timestamp::now().duration_since(record.marked_at) > MARK_RENEWAL
        {
            Some(format!("the mark that {} is leaving is old or gone", record.name))
        } else {
            cluster.shortfall(&leaving, false)
        })
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let Some(mut record) = context.recall::<Record>()? else { return Ok(()) };
        record.others.push(self.address()?.to_string());
        context.retry(async || self.connect_to_any(&record.others).await?.unmark(&record.id).await).await
    }

    async fn probe(&self, _: &Context) -> Result<Option<String>> {
        let cluster = Cluster::read(self).await?;
        if let Some(shortfall) = cluster.shortfall(&cluster.client.leaving().await?, self.leave) {
            return Err(anyhow!(shortfall));
        }
        Ok(Some(format!("{} may go: {} of the others are healthy", cluster.own.name, cluster.healthy.len())))
    }
}
