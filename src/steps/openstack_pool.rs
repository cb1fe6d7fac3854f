//! `openstack_pool`: sets this machine's weight in a load balancer's pool to 0, so that it gets no new connections.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use lameduck_remote::clients::openstack::Profile;
use lameduck_remote::clients::openstack::pool::{Member, Pool};
use lameduck_remote::values::ConfigPath;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::service::require_filled;
use super::{Context, Environment, StepKind};
use crate::host::identity::own_addresses;
use crate::host::trust::Trust;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OpenstackPool {
    /// The pool's id.
    pool: String,
    /// The member's IP address. Default: any of this machine's.
    address: Option<IpAddr>,
    /// The member's port. Default: every port that the address has.
    port: Option<u16>,
    /// A clouds.yaml with the credentials. Default: the OS_* variables, and the usual clouds.yaml.
    clouds_file: Option<ConfigPath>,
    /// The entry in clouds.yaml. Default: OS_CLOUD, or the only one.
    cloud: Option<String>,
    /// Succeeds if the machine is no member, as after Terraform has removed that.
    #[serde(default)]
    missing_ok: bool,
    /// Succeeds for a pool with session persistence, whose clients can still come back.
    #[serde(default)]
    sticky_ok: bool,
}

/// The weight that each member had, by its id.
type Weights = BTreeMap<String, u32>;
/// The weights in each pool, since a correction may change the step's.
type Record = BTreeMap<String, Weights>;

impl OpenstackPool {
    fn open(&self, environment: &Environment) -> Result<Pool> {
        let (variables, cloud) = (environment.variables()?, self.cloud.as_deref());
        let profile = match &self.clouds_file {
            Some(file) => Profile::from_file(file, cloud)?,
            None => Profile::of_operator(cloud, None, &variables)?,
        };
        Pool::new(&self.pool, profile, &variables)
    }

    async fn members(&self, pool: &Pool) -> Result<Vec<Member>> {
        let (addresses, mut members) = (self.address.map_or_else(own_addresses, |address| vec![address]), Vec::new());
        ensure!(!addresses.is_empty(), "this machine has no address to look for; set `address`");
        for address in addresses {
            members.extend(pool.members(Some(address)).await?);
        }
        members.retain(|member| self.port.is_none_or(|port| member.protocol_port == port));
        Ok(members)
    }

    /// The machine's members. Fails if it has any that a weight of 0 would not take out of service.
    async fn members_that_obey_weights(&self, pool: &Pool) -> Result<Vec<Member>> {
        let members = self.members(pool).await?;
        if !members.is_empty() {
            pool.require_weights(self.sticky_ok).await?;
        }
        Ok(members)
    }

    fn missing(&self) -> anyhow::Error {
        let who = self.address.map_or("this machine".to_owned(), |address| address.to_string());
        anyhow::anyhow!(
            "{who} is no member of pool {}; check `pool`, `address` and `port`, or set `missing_ok`",
            self.pool
        )
    }
}

fn name(member: &Member) -> String {
    std::net::SocketAddr::new(member.address, member.protocol_port).to_string()
}

/// Describes a change to `member` that the balancer has not taken yet, if there is one.
fn pending(member: &Member) -> Result<Option<String>> {
    match member.provisioning_status.as_deref() {
        None | Some("ACTIVE") => Ok(None),
        Some("ERROR") => bail!("the balancer could not change {}, which is in ERROR", name(member)),
        Some(status) => Ok(Some(format!("{} is {status}", name(member)))),
    }
}

/// Describes the first of `members` that may still get new connections.
fn still_serving(members: &[Member]) -> Result<Option<String>> {
    let weighted =
        |member: &Member| (member.weight > 0).then(|| format!("{} has weight {}", name(member), member.weight));
    members.iter().map(|member| Ok(pending(member)?.or(weighted(member)))).find_map(Result::transpose).transpose()
}

/// Gives the next member its weight back. Returns what to wait for, until all have theirs.
async fn restore_next(pool: &Pool, weights: &Weights) -> Result<Option<String>> {
    // After a boot, the machine may not have its address yet.
    for member in pool.members(None).await? {
        let Some(weight) = weights.get(&member.id) else { continue };
        if let Ok(Some(pending)) = pending(&member) {
            return Ok(Some(pending));
        }
        // A weight that somebody has set since stays.
        if member.weight == 0 {
            pool.set_weight(&member.id, *weight).await?;
            return Ok(Some(format!("setting the weight of {} to {weight}", name(&member))));
        }
    }
    Ok(None)
}

impl StepKind for OpenstackPool {
    fn describe(&self) -> String {
        format!("set the weight in pool {} to 0", self.pool)
    }

    fn validate(&self) -> Result<()> {
        require_filled("pool", Some(&self.pool))?;
        require_filled("cloud", self.cloud.as_deref())
    }

    /// Checks only a `clouds_file`, since whoever runs `check` has other variables than the agent.
    fn verify(&self, environment: &Environment, _: Trust) -> Result<()> {
        self.clouds_file.as_ref().map_or(Ok(()), |_| self.open(environment).map(drop))
    }

    fn undoes(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let pool = self.open(&context.step.environment)?;
        context.detail(format!("asking for pool {}", self.pool));
        let subject = format!("{:?} {:?} in {}", self.address, self.port, self.pool);
        let advance = async || {
            let (members, mut record) = (self.members(&pool).await?, context.recall::<Record>()?.unwrap_or_default());
            let was_member = context.recall_about::<Record>(&subject)?.is_some();
            ensure!(!members.is_empty() || was_member || self.missing_ok, self.missing());
            // The balancer takes one change at a time.
            let is_settled = |member: &&Member| !matches!(pending(member), Ok(Some(_)));
            if let Some(member) = members.iter().filter(is_settled).find(|member| member.weight > 0) {
                record.entry(self.pool.clone()).or_default().insert(member.id.clone(), member.weight);
                context.remember_about(&subject, &record).await?;
                pool.set_weight(&member.id, 0).await?;
                return Ok(Some(format!("setting the weight of {} to 0", name(member))));
            }
            let names: Vec<String> = members.iter().map(name).collect();
            let left = still_serving(&members)?;
            if left.is_none() {
                context.detail(if names.is_empty() {
                    "no member".into()
                } else {
                    format!("weight 0 for {}", names.join(", "))
                });
            }
            Ok(left)
        };
        context.wait_while(advance).await?;
        context.retry(async || self.members_that_obey_weights(&pool).await).await.map(drop)
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        still_serving(&self.members_that_obey_weights(&self.open(&context.step.environment)?).await?)
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let Some(mut record) = context.recall::<Record>()? else { return Ok(()) };
        let (pool, weights) = (self.open(&context.step.environment)?, record.remove(&self.pool).unwrap_or_default());
        context.wait_while(async || restore_next(&pool, &weights).await).await?;
        let mut outcome = "the weight is back".to_owned();
        // A pool that the step no longer names may be gone for good, so an error there fails nothing.
        for (id, weights) in record {
            let former = Self { pool: id.clone(), ..self.clone() }.open(&context.step.environment)?;
            let mut next = restore_next(&former, &weights).await;
            while let Ok(Some(_)) = next {
                context.pause().await;
                next = restore_next(&former, &weights).await;
            }
            if let Err(error) = next {
                outcome = format!("not put back in pool {id}, which the step no longer names: {error:#}");
            }
        }
        context.detail(outcome);
        Ok(())
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let pool = self.open(&context.step.environment)?;
        let members = self.members_that_obey_weights(&pool).await?;
        ensure!(!members.is_empty() || self.missing_ok, self.missing());
        let weights: Vec<String> = members.iter().map(|it| format!("{} has weight {}", name(it), it.weight)).collect();
        Ok(Some(if weights.is_empty() { "no member".to_owned() } else { weights.join(", ") }))
    }
}
