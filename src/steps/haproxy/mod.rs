//! `haproxy`: drains a server, waits for its sessions to end, and puts it in maintenance, on all balancers at once.

mod socket;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use futures_util::future::{join_all, try_join_all};
use lameduck_core::text;
use lameduck_remote::retry;
use lameduck_remote::values::{OneOrMore, Period};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use socket::{Server, Socket, State, Worker};
use tokio::time::{Instant, timeout};

use super::{Context, StepKind, service};
use crate::host::identity::host_name;
use crate::host::placeholders::Place;

/// With `cut_after`, the sessions of a machine that goes regardless are cut when this little time is left, beside an
/// `interval`.
const LAST_CUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Haproxy {
    /// The `stats socket` of each balancer, with `level admin`: a path or HOST:PORT.
    socket: OneOrMore<String>,
    /// `BACKEND/SERVER`, or `SERVER` for that name in every backend; or several. Default: this machine's host name.
    server: Option<OneOrMore<String>>,
    /// Closes the sessions that remain after this long, or sooner if the machine goes regardless. Default: never.
    cut_after: Option<Period>,
}

/// A change that the step made to one server. The undo record is a list of these.
#[derive(Debug, Serialize, Deserialize)]
struct StateChange {
    socket: String,
    server: String,
    from: State,
    to: State,
    /// The step has turned its `agent-check` off.
    #[serde(default)]
    had_agent_check: bool,
}

impl Haproxy {
    fn sockets(&self, context: &Context) -> Result<Vec<Socket>> {
        self.socket.iter().map(|address| Socket::parse(address, &context.step.environment.dir)).collect()
    }

    /// Finds the step's servers on one balancer. Commands use only the names that HAProxy itself returned.
    async fn find(&self, socket: &Socket) -> Result<Vec<Server>> {
        let mut servers = socket.servers().await?;
        let host = host_name();
        let wanted = self.server.as_deref().unwrap_or(std::slice::from_ref(&host));
        let is_named = |server: &Server, name: &str| match self.server {
            Some(_) => server.name == name || server.path() == name,
            None => server.name == name || name.split('.').next() == Some(&server.name),
        };
        if let Some(name) = wanted.iter().find(|name| !servers.iter().any(|server| is_named(server, name))) {
            let known: Vec<String> = servers.iter().take(8).map(Server::path).collect();
            let more = if servers.len() > known.len() { ", …" } else { "" };
            bail!("HAProxy at {socket} has no server {name:?}; set `server` to one of: {}{more}", known.join(", "));
        }
        servers.retain(|server| wanted.iter().any(|name| is_named(server, name)));
        Ok(servers)
    }

    /// Moves the servers of one balancer as far towards maintenance as they can go now, and returns what remains.
    /// States are read each time, since a reload of HAProxy resets them.
    async fn advance(&self, context: &Context, socket: &Socket, cut: bool) -> Result<Vec<String>> {
        let servers = self.find(socket).await?;
        for server in servers.iter().filter(|server| server.has_agent_check()) {
            record_change(context, socket, server, server.state()).await?;
            socket.set_agent_check(server, false).await?;
        }
        // Only ready servers are drained, since `drain` would lift an operator's `maint`.
        for server in servers.iter().filter(|server| server.state() == State::Ready) {
            set_state(context, socket, server, State::Drain).await?;
        }
        let busy = busy_servers(socket, &servers).await?;
        for server in &servers {
            if server.state() != State::Maint && (cut || !busy.contains(&server.path())) {
                set_state(context, socket, server, State::Maint).await?;
            }
            if cut {
                socket.cut_sessions(server).await?;
            }
        }
        // Read afresh: a sticky client may have come in just before `maint`.
        self.remaining(socket).await
    }

    /// Describes each server of one balancer that is not yet idle and in maintenance.
    async fn remaining(&self, socket: &Socket) -> Result<Vec<String>> {
        let mut left = Vec::new();
        for server in self.find(socket).await? {
            let sessions = socket.counters(&server).await?.sessions();
            if sessions > 0 {
                left.push(format!("{} left on {} at {socket}", text::count(sessions, "session"), server.path()));
            } else if server.state() != State::Maint {
                left.push(format!("{} is not in maintenance at {socket}", server.path()));
            } else if server.has_agent_check() {
                left.push(format!("{} has its agent check on at {socket}", server.path()));
            }
        }
        Ok(left)
    }
}

/// The servers that have sessions, and those that they `track`: `maint` passes on to a tracking server, where
/// `on-marked-down shutdown-sessions` would cut them.
async fn busy_servers(socket: &Socket, servers: &[Server]) -> Result<BTreeSet<String>> {
    let mut counters = BTreeMap::new();
    for server in servers {
        counters.insert(server.path(), socket.counters(server).await?);
    }
    let mut busy = BTreeSet::new();
    for (mut path, _) in counters.iter().filter(|(_, row)| row.sessions() > 0) {
        while let Some(row) = counters.get(path)
            && busy.insert(path.clone())
        {
            path = &row.tracked;
        }
    }
    Ok(busy)
}

/// Fails unless the sockets reach every process of each balancer.
async fn require_every_process(sockets: &[Socket]) -> Result<()> {
    try_join_all(sockets.iter().map(Socket::require_one_balancer)).await?;
    let workers = try_join_all(sockets.iter().map(Socket::process)).await?;
    for Worker { node, of, .. } in &workers {
        let reached: BTreeSet<usize> = workers.iter().filter(|it| it.node == *node).map(|it| it.number).collect();
        ensure!(
            reached.len() >= *of,
            "HAProxy on {node} has {of} processes, and `socket` reaches {}; give each process a `stats socket`, and list them all",
            reached.len()
        );
    }
    Ok(())
}

/// Records a change of state for the undo, and then makes it.
async fn set_state(context: &Context, socket: &Socket, server: &Server, to: State) -> Result<()> {
    record_change(context, socket, server, to).await?;
    socket.set(server, to).await
}

async fn record_change(context: &Context, socket: &Socket, server: &Server, to: State) -> Result<()> {
    let had_agent_check = server.has_agent_check();
    let mut changes: Vec<StateChange> = context.recall()?.unwrap_or_default();
    let (address, path) = (socket.to_string(), server.path());
    match changes.iter_mut().find(|change| change.socket == address && change.server == path) {
        // Somebody may have put the server back since, and undo must not take it out again.
        Some(change) => {
            change.from = change.from.min(server.state());
            change.to = change.to.max(to);
            change.had_agent_check |= had_agent_check;
        }
        None => changes.push(StateChange { socket: address, server: path, from: server.state(), to, had_agent_check }),
    }
    context.remember(&changes).await
}

async fn restore(socket: &Socket, changes: &[StateChange]) -> Result<()> {
    let address = socket.to_string();
    let changes: Vec<&StateChange> = changes.iter().filter(|change| change.socket == address).collect();
    if changes.is_empty() {
        return Ok(());
    }
    for server in socket.servers().await? {
        let change = changes.iter().find(|change| change.server == server.path());
        // A state that the step did not pass through was set by someone else, and stays.
        if let Some(change) = change.filter(|change| change.from < server.state() && server.state() <= change.to) {
            socket.set(&server, change.from).await?;
        }
        if change.is_some_and(|change| change.had_agent_check) {
            socket.set_agent_check(&server, true).await?;
        }
    }
    Ok(())
}

impl StepKind for Haproxy {
    fn describe(&self) -> String {
        let servers = self.server.as_ref().map_or_else(|| "this machine".to_owned(), |names| names.join(", "));
        format!("drain {servers} at {}", self.socket.join(", "))
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(self.server.iter_mut().flat_map(|names| names.iter_mut()))
    }

    fn waits(&self) -> Vec<(&'static str, Option<Period>)> {
        vec![("cut_after", self.cut_after)]
    }

    fn validate(&self) -> Result<()> {
        ensure!(!self.socket.is_empty(), "`socket` names no balancer");
        self.socket.iter().try_for_each(|address| Socket::parse(address, "/".as_ref()).map(drop))?;
        let Some(names) = &self.server else { return Ok(()) };
        ensure!(!names.is_empty(), "`server` names no server; remove it to use this machine's host name");
        let is_name = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "-_.:".contains(c));
        match names.iter().find(|name| !name.splitn(2, '/').all(is_name)) {
            Some(name) => bail!("{name:?} is not a server's name; write BACKEND/SERVER or SERVER"),
            None => Ok(()),
        }
    }

    fn undoes(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let (sockets, started) = (self.sockets(context)?, Instant::now());
        context.detail(format!("asking HAProxy at {}", self.socket.join(", ")));
        let check = async || {
            let until_last_chance = match context.goes_regardless() && self.cut_after.is_some() {
                true => context.time_left().saturating_sub(LAST_CUT + context.step.interval.0),
                false => Duration::MAX,
            };
            let cut = until_last_chance.is_zero() || self.cut_after.is_some_and(|limit| started.elapsed() >= limit.0);
            // A silent balancer must not cost the others their cut.
            let round = join_all(sockets.iter().map(|socket| self.advance(context, socket, cut)));
            let Ok(results) = timeout(if cut { Duration::MAX } else { until_last_chance }, round).await else {
                return Ok(Some("about to cut the sessions".to_owned()));
            };
            let (mut waiting, mut refusal) = (Vec::new(), None);
            for result in results {
                match result {
                    Ok(left) => waiting.extend(left),
                    Err(error) if retry::is_transient(&error) => waiting.insert(0, format!("{error:#}")),
                    Err(error) => refusal = refusal.or(Some(error)),
                }
            }
            match refusal {
                Some(error) if waiting.is_empty() || !context.goes_regardless() => return Err(error),
                refusal => waiting.extend(refusal.map(|error| format!("{error:#}"))),
            }
            Ok((!waiting.is_empty()).then(|| waiting.join("; ")))
        };
        context.wait_while(check).await?;
        context.retry(async || require_every_process(&sockets).await).await?;
        context.detail(format!("in maintenance on {}", text::count(sockets.len(), "balancer")));
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let sockets = self.sockets(context)?;
        let mut unreachable = None;
        for result in join_all(sockets.iter().map(|socket| self.remaining(socket))).await {
            match result {
                Ok(left) if left.is_empty() => {}
                Ok(left) => return Ok(Some(left.join("; "))),
                // A stopped balancer must not hide what another one reports.
                Err(error) if retry::nothing_listens(&error) => unreachable = Some(error),
                Err(error) => return Err(error),
            }
        }
        unreachable.map_or(Ok(None), Err)
    }

    async fn undo(&self, context: &Context) -> Result<()> {
        let changes: Vec<StateChange> = context.recall()?.unwrap_or_default();
        let sockets = self.sockets(context)?;
        // The step may have been corrected since. A socket that it has dropped gets one try, as it may be gone for good.
        let listed: Vec<String> = sockets.iter().map(Socket::to_string).collect();
        let dropped = changes.iter().map(|change| &change.socket).filter(|address| !listed.contains(address));
        for address in BTreeSet::from_iter(dropped) {
            if let Err(error) = restore(&Socket::parse(address, &context.step.environment.dir)?, &changes).await {
                context.detail(format!("not put back at {address}, which the step no longer names: {error:#}"));
            }
        }
        let restores = sockets.iter().map(|socket| context.retry(async || restore(socket, &changes).await));
        join_all(restores).await.into_iter().collect::<Result<()>>().context("cannot put the server back")
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let (sockets, mut found) = (self.sockets(context)?, Vec::new());
        require_every_process(&sockets).await?;
        for socket in sockets {
            socket.require_admin().await?;
            found.extend(self.find(&socket).await?.iter().map(|server| format!("{} at {socket}", server.path())));
        }
        Ok(Some(found.join(", ")))
    }
}
