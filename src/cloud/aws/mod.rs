//! `[aws]`: Auto Scaling's scale-ins, Spot interruptions and scheduled maintenance.

mod events;
mod hook;
mod requests;
mod warm_pool;

use std::cell::Cell;

use anyhow::{Result, ensure};
use futures_util::future::OptionFuture;
use hook::HookDeadline;
use lameduck_core::drain::{CloudEvent, OnFailure};
use lameduck_core::protocol::Kind;
use lameduck_core::text;
use lameduck_remote::clients::aws::access::Access;
use lameduck_remote::clients::aws::auto_scaling::{AutoScaling, Hook};
use lameduck_remote::clients::aws::imds::{Identity, Imds};
use lameduck_remote::values::{ConfigPath, Period, check_interval};
use lameduck_remote::variables::Variables;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use url::Url;
use warm_pool::WarmPool;

use super::sources::Sources;
use super::{Cloud, HookLimit, Limits, REJOIN_AFTER};
use crate::host::poll;
use crate::runner::AgentHandle;

const TRIGGER: &str = "aws";
const MAINTENANCE: &str = "maintenance";
const LIFECYCLE: &str = "auto scaling";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Aws {
    /// The termination lifecycle hook to hold and complete. No other is touched.
    hook: String,
    /// Whether a failed drain completes the hook, with ABANDON, or leaves it to time out.
    on_failure: OnFailure,
    /// Drain before scheduled maintenance.
    maintenance: bool,
    /// Drain when EC2 advises that a Spot instance is at risk.
    rebalance: bool,
    /// Take a gate's requests from the instance's tags, if its metadata shows them.
    gate: bool,
    /// The serial console that answers to a gate are written to. Default: the first serial port.
    console: Option<ConfigPath>,
    /// Answer a gate in an instance tag instead of on the console. Needs ec2:CreateTags.
    report_tag: bool,
    /// How often to look for a notice.
    interval: Period,
    /// How long a machine stays drained if its event has passed and it is still running.
    rejoin_after: Period,
    /// The instance metadata service. Default: AWS_EC2_METADATA_SERVICE_ENDPOINT, or the usual address.
    metadata_url: Option<Url>,
    /// The Auto Scaling and EC2 APIs. Default: AWS_ENDPOINT_URL, or that of the instance's region.
    endpoint_url: Option<Url>,
}

impl Default for Aws {
    fn default() -> Self {
        Self {
            hook: "lameduck".to_owned(),
            on_failure: OnFailure::default(),
            maintenance: true,
            rebalance: false,
            gate: true,
            console: None,
            report_tag: false,
            interval: poll::INTERVAL,
            rejoin_after: REJOIN_AFTER,
            metadata_url: None,
            endpoint_url: None,
        }
    }
}

impl Aws {
    /// Finds the instance's group and its hook. Returns `None` outside a group.
    async fn find_hook(&self, imds: &Imds, identity: &Identity) -> Result<Option<(String, Hook)>> {
        // An instance outside a group needs no credentials.
        if events::target_state(imds).await?.is_none() {
            return Ok(None);
        }
        let client = AutoScaling::new(identity, self.access()).await?;
        let Some(member) = client.membership().await? else { return Ok(None) };
        let hook = client.hook(&member.group, &self.hook).await??;
        Ok(Some((member.group, hook)))
    }

    fn access(&self) -> Access<'_> {
        Access {
            endpoint_url: self.endpoint_url.as_ref(),
            metadata_url: self.metadata_url.as_ref(),
            profile: None,
            variables: Variables::process(),
        }
    }
}

/// The state that the polls, the hook and the mailbox share.
struct Watcher {
    settings: Aws,
    agent: AgentHandle,
    imds: Imds,
    identity: OnceCell<Identity>,
    sources: Sources,
    hook_deadline: Cell<HookDeadline>,
}

impl Watcher {
    /// Reads the instance's identity once, and passes its id to the runner.
    async fn identity(&self) -> Result<&Identity> {
        let read = async || {
            let identity = self.imds.identity().await?;
            self.agent.runner.set_instance(&identity.instance_id).await?;
            Ok(identity)
        };
        self.identity.get_or_try_init(read).await
    }

    /// Lists the scale-in under way, if there is one. `last` is the id of the one that the poll before listed.
    async fn scale_in(&self, pool: &mut WarmPool, last: &mut Option<String>) -> Result<Vec<CloudEvent>> {
        let identified = self.identity().await;
        let state = events::target_state(&self.imds).await?.unwrap_or_default();
        let listed = match pool.follow(&state, &self.agent.runner).await? {
            Some(id) => Some((id, Kind::Stop)),
            None => events::is_termination(&state).then(|| ("scale-in".to_owned(), Kind::Terminate)),
        };
        let id = listed.as_ref().map(|(id, _)| id.clone());
        if std::mem::replace(last, id) != *last {
            // Each scale-in has a hook of its own.
            self.hook_deadline.take();
        }
        match listed {
            Some((id, kind)) => Ok(vec![self.hook_deadline.get().scale_in(id, kind)]),
            None => identified.map(|_| Vec::new()),
        }
    }
}

impl Cloud for Aws {
    const DMI_NAMES: &[&str] = &["Amazon EC2"];
    const LIMITS: Limits = Limits { user_data: &[(16 << 10, "AWS")], stop: None };

    fn validate(&self) -> Result<()> {
        ensure!(!self.hook.is_empty(), "`hook` must name a lifecycle hook");
        ensure!(self.gate || !self.report_tag, "`report_tag` answers a gate, so it needs `gate = true`");
        check_interval(self.interval)?;
        self.access().validate()
    }

    async fn probe(&self) -> Result<String> {
        let imds = Imds::new(self.access())?;
        let identity = imds.identity().await?;
        let hook_summary = match self.find_hook(&imds, &identity).await? {
            Some((group, hook)) => {
                format!("the hook `{}` of {group} holds it for up to {}", self.hook, text::duration(hook.limit()))
            }
            None => "it is in no Auto Scaling group".to_owned(),
        };
        Ok(format!("{} in {}; {hook_summary}", identity.instance_id, identity.region))
    }

    async fn hook_limit(&self) -> Result<Option<HookLimit>> {
        let imds = Imds::new(self.access())?;
        let found = self.find_hook(&imds, &imds.identity().await?).await?;
        Ok(found.map(|(_, hook)| HookLimit { span: hook.limit(), source: "the Auto Scaling group" }))
    }

    async fn serve(self, agent: AgentHandle) -> Result<()> {
        let settings = self;
        let watcher = &Watcher {
            imds: Imds::new(settings.access())?,
            sources: Sources::new(TRIGGER, agent.clone(), settings.on_failure, settings.rejoin_after.0),
            identity: OnceCell::new(),
            hook_deadline: Cell::default(),
            settings,
            agent,
        };
        let Watcher { settings, sources, imds, .. } = watcher;
        let interval = settings.interval.0;
        let (mut pool, mut last) = (WarmPool::load(), None);
        let scale_ins = sources.watch(LIFECYCLE, interval, async || watcher.scale_in(&mut pool, &mut last).await);
        let spot = sources.watch("spot", interval, async || events::spot(imds).await);
        // These two notices come well ahead of time, so they are polled less often.
        let rebalance = settings
            .rebalance
            .then(|| sources.watch("rebalance", interval * 2, async || events::rebalance(imds).await));
        let scheduled = async || events::maintenance(imds).await;
        let maintenance = settings.maintenance.then(|| sources.watch_list(MAINTENANCE, interval * 10, scheduled));
        let requests = requests::serve(watcher);
        let polls = async {
            tokio::join!(scale_ins, spot, OptionFuture::from(rebalance), OptionFuture::from(maintenance), requests);
            Ok(())
        };
        tokio::try_join!(polls, hook::serve(watcher)).map(drop)
    }
}
