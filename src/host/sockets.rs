//! Lists TCP sockets through the kernel's `sock_diag` interface, as `ss` does. Unlike /proc/net/tcp, it also tells of
//! connections as they close, and of when each last carried data.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc::{AF_INET, AF_INET6, IPPROTO_TCP, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR};
use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::async_fd;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The attribute that holds a `struct tcp_info`.
const INET_DIAG_INFO: u16 = 2;
/// The multicast groups for TCP sockets that are destroyed, of IPv4 and of IPv6.
const CLOSED_GROUPS: u32 = 0b101;
const HEADER_SIZE: usize = 16;
const REQUEST_SIZE: usize = 72;
/// The size of a `struct inet_diag_msg`, which its attributes follow.
const MESSAGE_SIZE: usize = 72;
/// The most that the kernel sends at once.
const BUFFER_SIZE: usize = 32 << 10;

/// The states of TCP, with the kernel's numbers.
pub const ESTABLISHED: u8 = 1;
pub const FIN_WAIT1: u8 = 4;
pub const FIN_WAIT2: u8 = 5;
pub const CLOSE_WAIT: u8 = 8;
pub const LAST_ACK: u8 = 9;
pub const LISTEN: u8 = 10;
pub const CLOSING: u8 = 11;

#[derive(Debug, Clone)]
pub struct Socket {
    pub state: u8,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// Bytes that the program has not read. The peer's FIN counts as one.
    pub unread: u32,
    /// Bytes that the peer has not acknowledged. A FIN counts as one.
    pub unacknowledged: u32,
    pub inode: u32,
    pub has_carried_data: bool,
    pub has_sent_data: bool,
    /// The time since data last went each way, or since the connection began.
    pub since_sent: Duration,
    pub since_received: Duration,
}

impl Socket {
    pub fn silent_for(&self) -> Duration {
        self.since_sent.min(self.since_received)
    }
}

/// The TCP sockets of the network namespace in which it was opened.
pub struct Table(AsyncFd<OwnedFd>);

/// The TCP connections of that namespace, each as it closes.
pub struct Closings(AsyncFd<OwnedFd>);

/// The kernel's sockets for a `Table` and its `Closings`. They can be made on any thread, in any network namespace.
pub struct Descriptors(OwnedFd, OwnedFd);

impl Descriptors {
    pub fn open() -> Result<Self> {
        let open = |groups| {
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            let netlink = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkSockDiag)?;
            socket::bind(netlink.as_raw_fd(), &NetlinkAddr::new(0, groups)).map(|()| netlink)
        };
        open(0).and_then(|table| Ok(Self(table, open(CLOSED_GROUPS)?))).context("cannot ask the kernel for its sockets")
    }

    pub fn register(self) -> Result<(Table, Closings)> {
        Ok((Table(async_fd::register(self.0)?), Closings(async_fd::register(self.1)?)))
    }
}

impl Table {
    /// Lists the sockets that are in one of `states` and that `keep` accepts.
    pub async fn list(&self, states: &[u8], keep: impl Fn(&Socket) -> bool) -> Result<Vec<Socket>> {
        let mut sockets = Vec::new();
        for family in [AF_INET, AF_INET6] {
            socket::send(self.0.as_raw_fd(), &request(family as u8, states), MsgFlags::empty())?;
            let mut is_done = false;
            while !is_done {
                let read = receive(&self.0).await.and_then(|bytes| parse(&bytes));
                let (batch, is_last) = read.context("cannot list TCP sockets; the kernel needs its module tcp_diag")?;
                sockets.extend(batch.into_iter().filter(&keep));
                is_done = is_last;
            }
        }
        Ok(sockets)
    }
}

impl Closings {
    /// Waits for connections that have closed. Returns `None` if so many did that the kernel dropped some. Safe to cancel.
    pub async fn next(&self) -> Result<Option<Vec<Socket>>> {
        match receive(&self.0).await {
            Err(error) if error.raw_os_error() == Some(Errno::ENOBUFS as i32) => Ok(None),
            bytes => Ok(Some(parse(&bytes?)?.0)),
        }
    }
}

/// A netlink header and a `struct inet_diag_req_v2`, which asks for every socket with its `tcp_info`.
fn request(family: u8, states: &[u8]) -> Vec<u8> {
    let states = states.iter().fold(0_u32, |mask, state| mask | 1 << state);
    let mut request = [
        &(REQUEST_SIZE as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &((NLM_F_REQUEST | NLM_F_DUMP) as u16).to_ne_bytes(),
        &[0; 8],
        &[family, IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0],
        &states.to_ne_bytes(),
    ]
    .concat();
    request.resize(REQUEST_SIZE, 0);
    request
}

async fn receive(netlink: &AsyncFd<OwnedFd>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; BUFFER_SIZE];
    let read = |fd: &OwnedFd| Ok(socket::recv(fd.as_raw_fd(), &mut buffer, MsgFlags::empty())?);
    let length = netlink.async_io(Interest::READABLE, read).await?;
    buffer.truncate(length);
    Ok(buffer)
}

/// Returns the sockets in a datagram, and whether it ends a list.
fn parse(mut bytes: &[u8]) -> io::Result<(Vec<Socket>, bool)> {
    let mut sockets = Vec::new();
    while !bytes.is_empty() {
        let length = word(bytes, 0).unwrap_or_default() as usize;
        let body = bytes.get(HEADER_SIZE..length).ok_or(io::ErrorKind::InvalidData)?;
        if let Some(NLMSG_DONE | NLMSG_ERROR) = field(bytes, 4).map(|kind| u16::from_ne_bytes(kind).into()) {
            return match field(body, 0).map_or(0, i32::from_ne_bytes) {
                0 => Ok((sockets, true)),
                code => Err(io::Error::from_raw_os_error(-code)),
            };
        }
        sockets.push(parse_socket(body).ok_or(io::ErrorKind::InvalidData)?);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok((sockets, false))
}

/// Reads a `struct inet_diag_msg`. The offsets are those of linux/inet_diag.h and linux/tcp.h.
fn parse_socket(message: &[u8]) -> Option<Socket> {
    let [family, state] = field(message, 0)?;
    let address = |port_at, address_at| {
        let address: IpAddr = match i32::from(family) {
            AF_INET => Ipv4Addr::from(field::<4>(message, address_at)?).into(),
            _ => Ipv6Addr::from(field::<16>(message, address_at)?).to_canonical(),
        };
        Some(SocketAddr::new(address, u16::from_be_bytes(field(message, port_at)?)))
    };
    let info = attribute(message.get(MESSAGE_SIZE..)?, INET_DIAG_INFO).unwrap_or_default();
    let milliseconds = |at| Duration::from_millis(word(info, at).unwrap_or_default().into());
    let (segments_in, segments_out) = (word(info, 152), word(info, 156));
    Some(Socket {
        state,
        local: address(4, 8)?,
        peer: address(6, 24)?,
        unread: word(message, 56)?,
        unacknowledged: word(message, 60)?,
        inode: word(message, 68)?,
        has_carried_data: (segments_in, segments_out) != (Some(0), Some(0)),
        has_sent_data: segments_out != Some(0),
        since_sent: milliseconds(44),
        since_received: milliseconds(52),
    })
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16::from_ne_bytes(field(attributes, 0)?));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes(field(attributes, 2)?) == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    field(bytes, at).map(u32::from_ne_bytes)
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_that_cannot_be_read_is_not_an_empty_list() {
        assert!(parse(&[0; 20]).is_err());
        let mut refusal = [&20_u32.to_ne_bytes()[..], &(NLMSG_ERROR as u16).to_ne_bytes(), &[0; 10]].concat();
        refusal.extend((-2_i32).to_ne_bytes());
        assert_eq!(parse(&refusal).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
