//! The agent's end of the control socket.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use lameduck_core::drain::{Notice, Snapshot};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use super::control::{Connection, ControlRequest, KEEPALIVE, Refused, Status, Update, is_out_of_service};
use crate::config::Config;
use crate::host::{clock, paths};
use crate::runner::{AgentHandle, Origin};
use crate::shutdown::Protection;

/// How long a request waits for a reload that is under way. The wait is limited, since a mount that hangs must not stop
/// a drain.
const RELOAD_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Server {
    pub agent: AgentHandle,
    pub config: watch::Receiver<Arc<Config>>,
    pub protection: watch::Receiver<Protection>,
    pub reloading: watch::Receiver<bool>,
}

impl Server {
    /// Binds the socket now, and returns the task that serves it.
    pub fn listen(self) -> Result<impl Future<Output = ()>> {
        let path = paths::control_socket();
        let bind = || {
            // This process has the instance lock, so an existing socket is a dead agent's.
            let _ = std::fs::remove_file(&path);
            let listener = UnixListener::bind(&path)?;
            std::fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener)
        };
        let listener = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) if is_trusted(&stream) => {
                        tokio::task::spawn_local(serve_client(Connection::new(stream), self.clone()));
                    }
                    Ok(_) => {}
                    // The process is most likely out of file descriptors, so pause before trying again.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        })
    }
}

fn is_trusted(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == 0 || peer.uid() == nix::unistd::geteuid().as_raw())
}

/// Serves one request. An error means that the client has gone, which does not affect the run.
async fn serve_client(
    mut client: Connection,
    Server { agent, config, protection, mut reloading }: Server,
) -> Result<()> {
    let request = client.read().await?;
    if !matches!(&request, ControlRequest::Notice(notice) if notice.cause.is_shutdown()) {
        let _ = tokio::time::timeout(RELOAD_WAIT, reloading.wait_for(|reloading| !reloading)).await;
    }
    let own_notice = match &request {
        ControlRequest::Notice(notice) | ControlRequest::FollowOwn(notice) => Some(notice.clone()),
        ControlRequest::Status | ControlRequest::Cancel | ControlRequest::Follow | ControlRequest::Rehearse(_) => None,
    };
    let first = match request {
        ControlRequest::Status => {
            let status = status(&agent, &config.borrow(), protection.borrow().clone());
            return client.write(&Ok::<_, Refused>(status)).await;
        }
        ControlRequest::Notice(notice) => agent.runner.notice(notice).await,
        ControlRequest::Rehearse(notice) => return rehearse(client, &agent, notice).await,
        ControlRequest::Cancel => agent.runner.cancel(None).await,
        ControlRequest::Follow | ControlRequest::FollowOwn(_) => Ok(agent.runner.snapshot()),
    };
    match first {
        Ok(snapshot) => follow(client, &agent, own_notice, snapshot).await,
        Err(error) if error.is::<lameduck_core::drain::Refusal>() => {
            client.write(&Err::<(), _>(Refused(error.to_string()))).await
        }
        Err(error) => Err(error),
    }
}

/// Drains for as long as the client is there.
async fn rehearse(mut client: Connection, agent: &AgentHandle, notice: Notice) -> Result<()> {
    if agent.runner.snapshot().report.as_deref().is_some_and(is_out_of_service) {
        return client.write(&Err::<(), _>(Refused("the machine is drained or draining already".to_owned()))).await;
    }
    let update = |snapshot: Result<Snapshot>| match snapshot {
        Ok(snapshot) => Ok(Update { report: snapshot.report, settled: snapshot.settled }),
        Err(error) => Err(Refused(error.to_string())),
    };
    if client.write(&update(agent.runner.notice(notice.clone()).await)).await.is_ok() {
        client.closed().await;
    }
    client.write(&update(agent.runner.withdraw(&notice.trigger, &notice.event).await)).await
}

/// Sends updates until the run has settled. With `own_notice`, the client gets the verdict on that notice, which need
/// not be the whole run's.
async fn follow(
    mut client: Connection,
    agent: &AgentHandle,
    own_notice: Option<Notice>,
    mut snapshot: Snapshot,
) -> Result<()> {
    let mut snapshots = agent.runner.watch();
    let own_notice = own_notice.map(|notice| snapshot.as_admitted(notice));
    loop {
        let (report, settled) = match &own_notice {
            Some(notice) => snapshot.report_for(notice, clock::now()),
            None => (snapshot.report_at(clock::now()), snapshot.settled),
        };
        let settled = settled || report.is_none();
        client.write(&Ok::<_, Refused>(Update { report, settled })).await?;
        if settled {
            return Ok(());
        }
        if let Ok(changed) = tokio::time::timeout(KEEPALIVE, snapshots.changed()).await {
            changed?;
        }
        snapshot = snapshots.borrow_and_update().clone();
    }
}

fn status(agent: &AgentHandle, config: &Config, protection: Protection) -> Status {
    Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        protected: protection.is_protected() && config.origin != Origin::Missing,
        protection,
        config_file: config.path.display().to_string(),
        config_digest: config.digest(),
        config_origin: config.origin,
        instance: agent.runner.instance(),
        health: agent.health.conditions(),
        run: agent.runner.snapshot().report_at(clock::now()),
    }
}
