//! The Consul actions that cannot be undone: deregistering a service, and leaving the cluster.

use anyhow::{Result, anyhow, ensure};
use lameduck_remote::net::api::Api;
use lameduck_remote::retry::{nothing_listens, transient};
use reqwest::Method;
use serde::{Deserialize, Serialize};

use super::agent::{Agent, Found};
use crate::steps::Context;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    /// The run whose request to leave may have reached the agent. Without such a request, an agent that is gone has
    /// died, not left.
    asked_by: Option<String>,
    /// The run whose last attempt has left a doubt about a proxy, which only the service itself could settle.
    #[serde(skip_serializing_if = "Option::is_none")]
    doubted_in: Option<String>,
}

/// Deregisters what has been `found` of `service`. If there is a doubt, it does so only for a machine that goes regardless.
pub async fn deregister(agent: &Agent<'_>, service: &str, found: &Found, context: &Context) -> Result<()> {
    let (this_run, earlier) = (Some(context.attempt.run.clone()), context.recall::<Record>()?.unwrap_or_default());
    ensure!(
        !found.ids.is_empty() || earlier.doubted_in != this_run,
        "`{service}` has gone, and may have left a proxy in the mesh; `lameduck undrain` clears this"
    );
    let doubted_in = this_run.filter(|_| found.doubt.is_some());
    if doubted_in != earlier.doubted_in {
        context.remember(&Record { doubted_in, ..earlier }).await?;
    }
    if found.doubt.is_some() && !context.goes_regardless() {
        return Ok(());
    }
    let mut removed = Vec::new();
    let check = async || {
        let ids = agent.find(service).await?.ids;
        for id in ids {
            agent.put(&["service", "deregister", &id], &[]).await?;
            removed.push(id);
        }
        still_in_catalog(agent, service).await
    };
    context.wait_while(check).await?;
    context.detail(match removed.is_empty() {
        true => format!("{agent} has no service `{service}`"),
        false => format!("deregistered {} from {}", removed.join(", "), agent.node),
    });
    Ok(())
}

pub async fn still_in_catalog(agent: &Agent<'_>, service: &str) -> Result<Option<String>> {
    let listed = agent.in_catalog(service).await?;
    Ok(listed.then(|| format!("the catalog still has {service}; check the agent's own token and its servers")))
}

/// Reports an agent that answers. One that has left has exited, so it must have been started again.
pub async fn running_again(api: &Api, node: Option<&str>) -> Result<Option<String>> {
    match Agent::identify(api, node, true).await {
        Err(error) if nothing_listens(&error) => Ok(None),
        agent => Ok(Some(format!("the agent of {} is running again", agent?))),
    }
}

pub async fn leave(api: &Api, node: Option<&str>, context: &Context) -> Result<()> {
    let this_run = Some(context.attempt.run.clone());
    let attempt = async || {
        let earlier: Record = context.recall()?.unwrap_or_default();
        let agent = match Agent::identify(api, node, true).await {
            Err(error) if nothing_listens(&error) && earlier.asked_by == this_run => return Ok(()),
            agent => agent?,
        };
        // The agent says that it has left even if it has told nobody, and then it cannot be asked again.
        if !context.goes_regardless() && !context.teardown() {
            let leader: String = api.get(&["v1", "status", "leader"]).await?;
            ensure!(!leader.is_empty(), transient(anyhow!("{} knows no leader that would hear it leave", agent.node)));
        }
        context.remember(&Record { asked_by: this_run.clone(), ..Record::default() }).await?;
        context.detail(format!("waiting for {} to leave", agent.node));
        let failure = match api.send_unchecked(api.request(Method::PUT, &["v1", "agent", "leave"])?).await {
            Ok(reply) if reply.status.is_success() && reply.text().trim().is_empty() => return Ok(()),
            Ok(reply) if reply.status.is_success() => transient(anyhow!("{} did not answer as Consul", api.address())),
            Ok(reply) => api.unless_refused(reply).map_or_else(|refusal| refusal, |reply| reply.error()),
            Err(error) if nothing_listens(&error) => error,
            // It may have left, and exited before it could answer.
            Err(error) => return Err(error),
        };
        context.remember(&earlier).await?;
        Err(failure)
    };
    context.retry(attempt).await?;
    context.detail(format!("the agent at {} has left", api.address()));
    Ok(())
}
