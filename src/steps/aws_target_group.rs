//! `aws_target_group`: leaves a load balancer's target group, and waits until its connections have drained.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context as _, Result, ensure};
use lameduck_remote::clients::aws::access::{Access, LOAD_BALANCING, check_region};
use lameduck_remote::clients::aws::api::{Api, Members, Refusal};
use lameduck_remote::clients::aws::imds::Imds;
use lameduck_remote::variables::Variables;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Context, StepKind};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AwsTargetGroup {
    /// The target group's ARN.
    arn: String,
    /// An instance id or IP address. Default: this instance, by its id or any of its addresses.
    target: Option<String>,
    /// Deregisters only this port. Default: every port that the target has.
    port: Option<u16>,
    /// A profile in the AWS config files. Default: the usual credential chain.
    profile: Option<String>,
    /// The instance metadata service.
    metadata_url: Option<Url>,
    /// The Elastic Load Balancing API. Default: AWS_ENDPOINT_URL, or that of the ARN's region.
    endpoint_url: Option<Url>,
}

/// A target that the step has deregistered. The undo record is a list of these.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Deregistered {
    /// The group's ARN, since a correction may change the step's. Release 0.1.0 recorded none.
    group: Option<String>,
    #[serde(flatten)]
    target: Target,
}

/// A target as the API names it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Target {
    id: String,
    port: Option<u16>,
    availability_zone: Option<String>,
    /// Kept because a QUIC target cannot be registered again without it.
    quic_server_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Registration {
    target: Target,
    target_health: TargetHealth,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TargetHealth {
    state: String,
    reason: Option<String>,
}

impl Registration {
    fn is_draining(&self) -> bool {
        self.target_health.state.ends_with("draining")
    }

    fn is_gone(&self) -> bool {
        self.target_health.reason.as_deref() == Some("Target.NotRegistered")
    }
}

impl Target {
    /// Whether the target has one of `ids`. Addresses are compared by value, since IPv6 has many spellings.
    fn is_among(&self, ids: &[String]) -> bool {
        let address = |id: &str| id.parse::<IpAddr>().ok();
        ids.iter().any(|id| *id == self.id || (address(id).is_some() && address(id) == address(&self.id)))
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.id)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl AwsTargetGroup {
    /// Returns the group's region and name.
    fn parse_arn(&self) -> Result<(&str, &str)> {
        let parsed = match self.arn.split(':').collect::<Vec<_>>()[..] {
            ["arn", _, "elasticloadbalancing", region, _, resource] => {
                resource.strip_prefix("targetgroup/").and_then(|rest| Some((region, rest.split_once('/')?.0)))
            }
            _ => None,
        };
        parsed.context("`arn` must look like arn:aws:elasticloadbalancing:REGION:ACCOUNT:targetgroup/NAME/ID")
    }

    fn name(&self) -> &str {
        self.parse_arn().map_or(&self.arn, |(_, name)| name)
    }

    fn access<'a>(&'a self, variables: &'a Variables) -> Access<'a> {
        let (endpoint_url, metadata_url) = (self.endpoint_url.as_ref(), self.metadata_url.as_ref());
        Access { endpoint_url, metadata_url, profile: self.profile.as_deref(), variables }
    }

    async fn api(&self, context: &Context) -> Result<Api> {
        Api::new(&LOAD_BALANCING, self.parse_arn()?.0, self.access(&context.step.environment.variables()?)).await
    }

    /// The ids that the group may know the machine by.
    async fn ids(&self, context: &Context) -> Result<Vec<String>> {
        if let Some(target) = &self.target {
            return Ok(vec![target.clone()]);
        }
        let variables = context.step.environment.variables()?;
        let ask = async {
            let imds = Imds::new(self.access(&variables))?;
            let identity = imds.identity().await?;
            let mut others = imds.addresses().await?;
            others.retain(|address| Some(address) != identity.private_ip.as_ref());
            anyhow::Ok([identity.instance_id].into_iter().chain(identity.private_ip).chain(others).collect())
        };
        ask.await.context("cannot tell which instance this is; outside EC2, set `target`")
    }

    async fn describe_health(&self, api: &Api, only: Option<&str>) -> Result<Vec<Registration>> {
        let mut parameters = vec![("TargetGroupArn", self.arn.as_str())];
        parameters.extend(only.map(|id| ("Targets.member.1.Id", id)));
        let found: Members<_> = api.read("DescribeTargetHealth", &parameters, "TargetHealthDescriptions").await?;
        Ok(found.member)
    }

    async fn registrations(&self, api: &Api, ids: &[String]) -> Result<Vec<Registration>> {
        Ok(self.own(self.describe_health(api, None).await?, ids))
    }

    /// Those of `all` that the step is about.
    fn own(&self, mut all: Vec<Registration>, ids: &[String]) -> Vec<Registration> {
        all.retain(|registration| {
            registration.target.is_among(ids)
                && self.port.is_none_or(|port| registration.target.port == Some(port))
                && !registration.is_gone()
        });
        all
    }

    async fn waiting_for(&self, api: &Api, ids: &[String]) -> Result<Option<String>> {
        let left = self.registrations(api, ids).await?;
        Ok(left.first().map(|registration| {
            format!("{} is {} in {}", registration.target, registration.target_health.state, self.name())
        }))
    }

    async fn change_targets(&self, api: &Api, action: &str, targets: &[Target]) -> Result<()> {
        let mut fields = vec![("TargetGroupArn".to_owned(), self.arn.clone())];
        for (target, number) in targets.iter().zip(1..) {
            let values = [
                ("Id", Some(target.id.clone())),
                ("Port", target.port.map(|port| port.to_string())),
                // AWS works out any other zone itself, and refuses one for an instance.
                ("AvailabilityZone", target.availability_zone.clone().filter(|zone| zone == "all")),
                ("QuicServerId", target.quic_server_id.clone()),
            ];
            fields.extend(
                values.into_iter().filter_map(|(key, value)| Some((format!("Targets.member.{number}.{key}"), value?))),
            );
        }
        let parameters: Vec<_> = fields.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
        api.perform(action, &parameters).await
    }

    /// The step's record, with the group of each target filled in.
    fn recall(&self, context: &Context) -> Result<Vec<Deregistered>> {
        let mut record: Vec<Deregistered> = context.recall()?.unwrap_or_default();
        for entry in &mut record {
            entry.group.get_or_insert_with(|| self.arn.clone());
        }
        Ok(record)
    }

    fn entry_for(&self, target: &Target) -> Deregistered {
        Deregistered { group: Some(self.arn.clone()), target: target.clone() }
    }

    /// Registers `targets` again. A group that has been deleted needs no undo.
    async fn register(&self, targets: &[Target], context: &Context) -> Result<()> {
        let api = self.api(context).await?;
        match context.retry(async || self.change_targets(&api, "RegisterTargets", targets).await).await {
            Err(error) if Refusal::of(&error).is_some_and(|refusal| refusal.code == "TargetGroupNotFound") => Ok(()),
            result => result,
        }
    }

    /// Looks for a wrong `port` or `target` when the machine is not registered. Its absence alone is normal after Auto
    /// Scaling or an earlier run. Returns the registrations that a second look shows after all.
    async fn look_again(&self, api: &Api, ids: &[String]) -> Result<Vec<Registration>> {
        let all = self.describe_health(api, None).await?;
        if let (Some(port), Some(other)) =
            (self.port, all.iter().find(|registration| registration.target.is_among(ids)))
        {
            ensure!(
                other.is_gone() || all.iter().any(|registration| registration.target.port == self.port),
                "no target of {} has port {port}, but {} is registered; correct `port`",
                self.name(),
                other.target
            );
        }
        if let Some(target) = &self.target {
            // AWS refuses to describe an instance that does not exist, or an address outside the group's networks.
            self.describe_health(api, Some(target)).await.with_context(|| format!("check `target` ({target})"))?;
        }
        Ok(self.own(all, ids))
    }
}

impl StepKind for AwsTargetGroup {
    fn describe(&self) -> String {
        format!(
            "deregister {} from the target group {}",
            self.target.as_deref().unwrap_or("this instance"),
            self.name()
        )
    }

    fn validate(&self) -> Result<()> {
        check_region(self.parse_arn()?.0)?;
        let valid = |target: &String| target.starts_with("i-") || target.parse::<IpAddr>().is_ok();
        ensure!(self.target.as_ref().is_none_or(valid), "`target` must be an instance id or an IP address");
        self.access(Variables::process()).validate()
    }

    fn undoes(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let api = self.api(context).await?;
        let ids = context.retry(async || self.ids(context).await).await?;
        let mut found = context.retry(async || self.registrations(&api, &ids).await).await?;
        let subject = format!("{} {:?} in {}", self.target.as_deref().unwrap_or_default(), self.port, self.arn);
        let mut deregistered = self.recall(context)?;
        let has_left = context.recall_about::<Vec<Deregistered>>(&subject)?.is_some()
            && deregistered.iter().any(|entry| entry.group.as_ref() == Some(&self.arn));
        if found.is_empty() && !has_left {
            found = context.retry(async || self.look_again(&api, &ids).await).await?;
            if found.is_empty() {
                context.detail(format!("{} was not registered with {}", ids.join(" or "), self.name()));
                return Ok(());
            }
        }
        // A target that is already draining is not recorded: whoever deregistered it decides whether to reverse that.
        let active: Vec<Target> = found
            .into_iter()
            .filter(|registration| !registration.is_draining())
            .map(|registration| registration.target)
            .collect();
        if !active.is_empty() {
            let entries: Vec<Deregistered> = active.iter().map(|target| self.entry_for(target)).collect();
            deregistered.retain(|entry| !entries.contains(entry));
            deregistered.extend(entries);
            context.remember_about(&subject, &deregistered).await?;
            if let Err(refusal) =
                context.retry(async || self.change_targets(&api, "DeregisterTargets", &active).await).await
            {
                // The undo must leave alone the targets that are still registered. A call whose reply was lost may have
                // removed some.
                let present = self.registrations(&api, &ids).await.unwrap_or_default();
                deregistered.retain(|entry| {
                    !present.iter().any(|it| self.entry_for(&it.target) == *entry && !it.is_draining())
                });
                context.remember_about(&subject, &deregistered).await?;
                return Err(refusal);
            }
        }
        context.wait_while(async || self.waiting_for(&api, &ids).await).await?;
        context.detail(format!("out of {}", self.name()));
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        self.waiting_for(&self.api(context).await?, &self.ids(context).await?).await
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let mut by_group = BTreeMap::<String, Vec<Target>>::new();
        for Deregistered { group, target } in self.recall(context)? {
            by_group.entry(group.unwrap_or_default()).or_default().push(target);
        }
        let mut outcome = Ok(());
        for (arn, targets) in by_group {
            outcome = outcome.and(Self { arn, ..self.clone() }.register(&targets, context).await);
        }
        outcome
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let ids = self.ids(context).await?;
        let found = self.registrations(&self.api(context).await?, &ids).await?;
        let registration = found.first().with_context(|| {
            format!("{} is not registered with {}; check `arn`, `target` and `port`", ids.join(" or "), self.name())
        })?;
        Ok(Some(format!("{} is {} in {}", registration.target, registration.target_health.state, self.name())))
    }
}
