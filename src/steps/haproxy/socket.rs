//! The client of HAProxy's runtime API, which takes one command for each connection.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::future::try_join_all;
use lameduck_core::text;
use lameduck_remote::{blocking, retry};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

const TIMEOUT: Duration = Duration::from_secs(5);
const REPLY_LIMIT: u64 = 16 << 20;
/// The bits of `srv_admin_state` that `set server … state` controls.
const FORCED_MAINT: u32 = 0x01;
const FORCED_DRAIN: u32 = 0x08;
/// The bit of `srv_agent_state` that `enable agent` sets.
const CHECK_ENABLED: u32 = 0x04;
const NEEDS_ADMIN: &str = "add `level admin` to its `stats socket` line";

/// A server's administrative state, in the order in which a drain passes through them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Ready,
    Drain,
    Maint,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct Server {
    #[serde(rename = "be_name")]
    backend: String,
    #[serde(rename = "be_id")]
    backend_id: u32,
    #[serde(rename = "srv_name")]
    pub name: String,
    #[serde(rename = "srv_admin_state")]
    flags: u32,
    #[serde(rename = "srv_agent_state", default)]
    agent_flags: u32,
}

impl Server {
    /// Whether an `agent-check` is on, whose `ready` would lift the server's `drain` or `maint`.
    pub fn has_agent_check(&self) -> bool {
        self.agent_flags & CHECK_ENABLED != 0
    }

    /// The server as commands name it: `BACKEND/SERVER`.
    pub fn path(&self) -> String {
        format!("{}/{}", self.backend, self.name)
    }

    /// The state that an operator set. The status in `show stat` hides that behind health checks and tracking.
    pub fn state(&self) -> State {
        match (self.flags & FORCED_MAINT, self.flags & FORCED_DRAIN) {
            (0, 0) => State::Ready,
            (0, _) => State::Drain,
            _ => State::Maint,
        }
    }
}

#[derive(Deserialize)]
pub struct Counters {
    pxname: String,
    svname: String,
    scur: usize,
    qcur: usize,
    /// The `BACKEND/SERVER` whose state this one follows, or nothing.
    pub tracked: String,
}

impl Counters {
    /// The number of sessions that are in progress or queued for the server.
    pub fn sessions(&self) -> usize {
        self.scur.saturating_add(self.qcur)
    }
}

/// One process of a balancer. With `nbproc`, which HAProxy had until 2.5, each has its own view of the servers.
pub struct Worker {
    pub node: String,
    pub pid: usize,
    pub number: usize,
    pub of: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Socket {
    Unix(PathBuf),
    Tcp(String),
}

impl Socket {
    /// Parses an address as haproxy.cfg writes it. A relative path starts at `folder`.
    pub fn parse(address: &str, folder: &Path) -> Result<Self> {
        let prefixes = ["unix@", "unix://", "ipv4@", "ipv6@", "tcp://"];
        let bare = prefixes.iter().find_map(|prefix| address.strip_prefix(prefix)).unwrap_or(address);
        match bare.rsplit_once(':') {
            Some((host, port)) if !bare.contains('/') && !host.is_empty() && port.parse::<u16>().is_ok() => {
                Ok(Self::Tcp(bare.to_owned()))
            }
            None if !bare.is_empty() => Ok(Self::Unix(folder.join(bare))),
            _ if bare.starts_with('/') => Ok(Self::Unix(bare.into())),
            _ => bail!("`socket` is the path or HOST:PORT of a `stats socket`, not a URL or a statistics page"),
        }
    }

    pub async fn servers(&self) -> Result<Vec<Server>> {
        let mut servers: Vec<Server> = self.table("show servers state", b' ').await?;
        // That list includes `disabled` backends, which have no counters and refuse every command.
        let backends: Vec<Counters> = self.table("show stat -1 2 -1", b',').await?;
        let enabled: BTreeSet<String> = backends.into_iter().map(|row| row.pxname).collect();
        servers.retain(|server| enabled.contains(&server.backend));
        Ok(servers)
    }

    pub async fn counters(&self, server: &Server) -> Result<Counters> {
        // The backend is selected by number, since its name could select a frontend that is called the same.
        let rows: Vec<Counters> = self.table(&format!("show stat {} 4 -1", server.backend_id), b',').await?;
        let row = rows.into_iter().find(|row| row.pxname == server.backend && row.svname == server.name);
        // A reload may have renumbered the backends.
        row.ok_or_else(|| retry::transient(anyhow!("{self} has no counters for {}", server.path())))
    }

    pub async fn set(&self, server: &Server, state: State) -> Result<()> {
        let state = match state {
            State::Ready => "ready",
            State::Drain => "drain",
            State::Maint => "maint",
        };
        self.execute(&format!("set server {} state {state}", server.path())).await
    }

    pub async fn set_agent_check(&self, server: &Server, is_on: bool) -> Result<()> {
        self.execute(&format!("{} agent {}", if is_on { "enable" } else { "disable" }, server.path())).await
    }

    pub async fn cut_sessions(&self, server: &Server) -> Result<()> {
        self.execute(&format!("shutdown sessions server {}", server.path())).await
    }

    pub async fn require_admin(&self) -> Result<()> {
        match message(&self.send("show cli level").await?) {
            "admin" => Ok(()),
            level @ ("operator" | "user") => bail!("HAProxy at {self} grants only level {level}; {NEEDS_ADMIN}"),
            // HAProxy 1.8 lacks that command. This one changes nothing, and its level is checked before its arguments.
            other if other.starts_with("Unknown command") => match message(&self.send("set server").await?) {
                "Permission denied" => bail!("HAProxy at {self} does not grant level admin; {NEEDS_ADMIN}"),
                _ => Ok(()),
            },
            other => Err(self.unexpected(other)),
        }
    }

    /// Which of its balancer's processes answers here.
    pub async fn process(&self) -> Result<Worker> {
        let info = self.send("show info").await?;
        let field = |name: &str| info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        let number = |name| field(name).and_then(|value| value.trim().parse().ok()).unwrap_or(1);
        Ok(Worker {
            node: field("node").unwrap_or_default().to_owned(),
            pid: number("Pid"),
            number: number("Process_num"),
            of: number("Nbproc"),
        })
    }

    /// Fails if the host name leads to several balancers, since a command reaches only the first.
    pub async fn require_one_balancer(&self) -> Result<()> {
        let Self::Tcp(name) = self else { return Ok(()) };
        let addresses = blocking::look_up(name).await.map_err(retry::transient)?;
        if addresses.len() < 2 {
            return Ok(());
        }
        // A name often has an address that nothing can be reached at, such as its IPv6 one.
        let ask = async |address: &SocketAddr| match Self::Tcp(address.to_string()).process().await {
            Err(_) if !matches!(tokio::time::timeout(TIMEOUT, TcpStream::connect(address)).await, Ok(Ok(_))) => {
                Ok(None)
            }
            worker => worker.map(Some),
        };
        let workers = try_join_all(addresses.iter().map(ask)).await?.into_iter().flatten();
        let count = workers.map(|worker| (worker.node, worker.pid)).collect::<BTreeSet<_>>().len();
        ensure!(count < 2, "{self} leads to {count} balancers; list each in `socket`, by a name or address of its own");
        Ok(())
    }

    /// Sends a command that is answered with an empty line if it succeeds.
    async fn execute(&self, command: &str) -> Result<()> {
        match message(&self.send(command).await?) {
            "" => Ok(()),
            "Permission denied" => bail!("HAProxy at {self} refused `{command}`; {NEEDS_ADMIN}"),
            reply => bail!("HAProxy at {self} refused `{command}`: {}", text::one_line(reply, 100)),
        }
    }

    async fn table<Row: DeserializeOwned>(&self, command: &str, delimiter: u8) -> Result<Vec<Row>> {
        let reply = self.send(command).await?;
        let (_, table) = reply.split_once("# ").ok_or_else(|| self.unexpected(&reply))?;
        if !table.ends_with("\n\n") {
            // A table that was cut short may lack one of the step's servers.
            return Err(retry::transient(anyhow!("HAProxy at {self} hung up in the middle of an answer")));
        }
        let mut reader = csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).from_reader(table.as_bytes());
        reader.deserialize().collect::<Result<_, _>>().map_err(|_| self.unexpected(&reply))
    }

    fn unexpected(&self, reply: &str) -> anyhow::Error {
        anyhow!("{self} answered {:?}; set `socket` to a `stats socket` of HAProxy", text::one_line(reply, 60))
    }

    async fn send(&self, command: &str) -> Result<String> {
        let connect_and_send = async {
            match self {
                #[cfg(unix)]
                Self::Unix(path) => exchange(tokio::net::UnixStream::connect(path).await?, command).await,
                #[cfg(not(unix))]
                Self::Unix(_) => Err(std::io::Error::from(std::io::ErrorKind::Unsupported).into()),
                Self::Tcp(address) => {
                    exchange(TcpStream::connect(&*blocking::look_up(address).await?).await?, command).await
                }
            }
        };
        let reply =
            match tokio::time::timeout(TIMEOUT, connect_and_send).await.unwrap_or(Err(ErrorKind::TimedOut.into())) {
                Ok(reply) => reply,
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    bail!("cannot open {self}: {error}; run as a user that the `stats socket` line admits")
                }
                Err(error) => {
                    let fix = "check that it runs and that `socket` matches its `stats socket` line";
                    return Err(retry::failed_connection(
                        anyhow!("cannot reach HAProxy at {self}: {error}; {fix}"),
                        Some(&error),
                    ));
                }
            };
        ensure!(reply.len() as u64 <= REPLY_LIMIT, "{self} sent more than the limit of {} MiB", REPLY_LIMIT >> 20);
        Ok(String::from_utf8_lossy(&reply).into_owned())
    }
}

/// A reply's text, without the `[info]: ` or `[6]: ` that `severity-output` puts in front.
fn message(reply: &str) -> &str {
    reply.strip_prefix('[').and_then(|rest| rest.split_once("]: ")).map_or(reply, |(_, text)| text).trim()
}

async fn exchange(mut stream: impl AsyncRead + AsyncWrite + Unpin, command: &str) -> std::io::Result<Vec<u8>> {
    stream.write_all(format!("{command}\n").as_bytes()).await?;
    let mut reply = Vec::new();
    // Even a success is answered with a line, so no reply at all means that the connection was cut.
    match stream.take(REPLY_LIMIT + 1).read_to_end(&mut reply).await? {
        0 => Err(std::io::Error::other("it hung up without an answer")),
        _ => Ok(reply),
    }
}

impl std::fmt::Display for Socket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Tcp(address) => f.write_str(address),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_as_people_write_them() {
        let parse = |address| Socket::parse(address, Path::new("/etc"));
        assert_eq!(parse("unix@/run/a:1").unwrap(), Socket::Unix("/run/a:1".into()));
        assert_eq!(parse("admin.sock").unwrap(), Socket::Unix("/etc/admin.sock".into()));
        assert_eq!(parse("ipv4@10.0.0.1:9999").unwrap(), Socket::Tcp("10.0.0.1:9999".into()));
        assert_eq!(parse("[::1]:9999").unwrap(), Socket::Tcp("[::1]:9999".into()));
        for address in ["", ":9999", "lb:99999", "http://lb:8404", "http://lb:8404/stats"] {
            assert!(parse(address).is_err(), "{address}");
        }
    }
}
