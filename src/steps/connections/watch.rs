//! Counts the connections of a step's ports: those that are open, and those that have just closed.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::select_all;
use lameduck_core::text;
use tokio::time::{Instant, timeout_at};

use super::networks::{self, Network};
use super::{Connections, ports};
use crate::host::sockets::{CLOSE_WAIT, CLOSING, ESTABLISHED, FIN_WAIT1, FIN_WAIT2, LAST_ACK, LISTEN, Socket};

const STATES: [u8; 7] = [LISTEN, ESTABLISHED, CLOSE_WAIT, FIN_WAIT1, FIN_WAIT2, CLOSING, LAST_ACK];
/// The most closed connections that are remembered, beside `at_most`.
const CLOSED_LIMIT: usize = 10_000;

pub struct Watch<'a> {
    settings: &'a Connections,
    networks: Vec<Network>,
    /// The ports on which something has listened in a container at an earlier read, and those on which it still does.
    container_ports: (BTreeSet<u16>, BTreeSet<u16>),
    /// Since when no closed connection has been missed.
    since: Instant,
    /// The peer of each connection that has closed, and until when it counts.
    closed: VecDeque<(SocketAddr, Instant)>,
}

pub struct Usage<'a> {
    settings: &'a Connections,
    open: Vec<SocketAddr>,
    closed: Vec<SocketAddr>,
    /// The ports on which nothing listens.
    pub not_listening: Vec<u16>,
}

impl<'a> Watch<'a> {
    pub async fn start(settings: &'a Connections) -> Result<Self> {
        let networks = networks::of(&settings.port).await?;
        Ok(Self {
            settings,
            networks,
            container_ports: Default::default(),
            since: Instant::now(),
            closed: VecDeque::new(),
        })
    }

    /// How long it has seen all traffic for.
    pub fn age(&self) -> Duration {
        self.since.elapsed()
    }

    pub fn has_lost_a_container(&self) -> bool {
        let (earlier, now) = &self.container_ports;
        !earlier.is_subset(now)
    }

    /// Takes note of the connections that close in the next `span`.
    pub async fn follow_for(&mut self, span: Duration) -> Result<()> {
        let end = Instant::now() + span;
        let next = || select_all(self.networks.iter().map(|network| Box::pin(network.closings.next())));
        while let Ok((closed, index, _)) = timeout_at(end, next()).await {
            let Some(closed) = closed? else {
                self.since = Instant::now();
                continue;
            };
            // One without data is a check that the port is open.
            let counts =
                |socket: &&Socket| socket.has_carried_data && self.settings.watches(&self.networks[index], socket);
            for socket in closed.iter().filter(counts) {
                let until = Instant::now() + self.settings.quiet().saturating_sub(socket.silent_for());
                self.closed.push_front((socket.peer, until));
            }
            self.closed.truncate(self.settings.at_most.saturating_add(CLOSED_LIMIT));
        }
        Ok(())
    }

    pub async fn usage(&mut self) -> Result<Usage<'a>> {
        let usage = self.read().await?;
        // Read twice to be sure, since a read can skip a socket of a table that is changing.
        if usage.is_busy() { Ok(usage) } else { self.read().await }
    }

    async fn read(&mut self) -> Result<Usage<'a>> {
        let settings = self.settings;
        let (mut open, mut not_listening) = (Vec::new(), settings.port.to_vec());
        let (earlier, in_containers) = &mut self.container_ports;
        earlier.append(in_containers);
        for (index, network) in self.networks.iter().enumerate() {
            for socket in network.table.list(&STATES, |socket| settings.watches(network, socket)).await? {
                if let (LISTEN, Some(port)) = (socket.state, network.port_served_at(socket.local)) {
                    not_listening.retain(|other| *other != port);
                    in_containers.extend((index > 0).then_some(port));
                } else if is_in_use(&socket) && !settings.is_idle(&socket) {
                    open.push(socket.peer);
                }
            }
        }
        self.follow_for(Duration::ZERO).await?;
        self.closed.retain(|(_, until)| *until > Instant::now());
        Ok(Usage { settings, open, closed: self.closed.iter().map(|(peer, _)| *peer).collect(), not_listening })
    }
}

impl Connections {
    fn watches(&self, network: &Network, socket: &Socket) -> bool {
        let is_ignored = self.ignore.iter().any(|address| address.to_canonical() == socket.peer.ip());
        network.ports.contains_key(&socket.local.port()) && !is_ignored
    }

    /// Whether the connection is a keep-alive that waits for a request: the server spoke last, and long enough ago.
    fn is_idle(&self, socket: &Socket) -> bool {
        let spoke_last = socket.has_sent_data && socket.since_sent <= socket.since_received;
        let is_answered = spoke_last || !socket.has_carried_data;
        let has_nothing_queued = socket.unacknowledged == 0 && socket.unread <= u32::from(socket.state == CLOSE_WAIT);
        self.idle_after.is_some_and(|after| is_answered && has_nothing_queued && socket.silent_for() >= after.0)
    }
}

fn is_in_use(socket: &Socket) -> bool {
    match socket.state {
        ESTABLISHED => true,
        // A client may close its half once it has sent its request.
        CLOSE_WAIT => socket.has_carried_data,
        // So may the server, and go on reading. Once it has closed both, the socket has no inode.
        FIN_WAIT1 | FIN_WAIT2 if socket.inode != 0 => true,
        // The server has closed, but the kernel may still be sending what it wrote.
        FIN_WAIT1 | CLOSING | LAST_ACK => socket.unacknowledged > 1,
        _ => false,
    }
}

impl Usage<'_> {
    pub fn is_busy(&self) -> bool {
        self.open.len() + self.closed.len() > self.settings.at_most
    }
}

impl fmt::Display for Usage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", text::count(self.open.len(), "connection"), ports(&self.settings.port))?;
        if !self.closed.is_empty() {
            write!(f, ", and {} in the last {}", self.closed.len(), text::duration(self.settings.quiet()))?;
        }
        match self.open.iter().chain(&self.closed).collect::<Vec<_>>()[..] {
            [peer] => write!(f, ", from {peer}"),
            [peer, ..] => write!(f, ", one from {peer}"),
            [] if self.not_listening.is_empty() => Ok(()),
            [] => write!(f, "; nothing listens on {}", ports(&self.not_listening)),
        }
    }
}
