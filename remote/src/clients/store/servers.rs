//! A store's servers: calls go to one until it fails, and then to the next.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::{Access, Backend};
use crate::net::api::Api;
use crate::net::http::TCP_KEEPALIVE;
use crate::retry;

/// How long to wait for one server before trying the next. A server that is electing or cut off does not reply.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// How often to go back to Consul's first address. That is usually the local agent, which takes load off the servers.
const FAILBACK_INTERVAL: Duration = Duration::from_secs(60);

/// One server's refusal, in the transient error of another that is down.
#[derive(Debug)]
pub struct RefusedElsewhere(String);

impl fmt::Display for RefusedElsewhere {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; and at another address", self.0)
    }
}

pub struct Servers {
    pub access: Access,
    clients: RefCell<Option<Rc<[Api]>>>,
    current: Cell<usize>,
    first_tried: Cell<Instant>,
    /// The last call found no server that works, and one that is down.
    is_down: Cell<bool>,
    /// The last call failed in any way. A proxy may answer 404 for a store that is down.
    has_failed: Cell<bool>,
    /// When the last outage was seen to end.
    returned_at: Cell<Option<Instant>>,
}

impl Servers {
    pub fn new(access: Access) -> Self {
        // Any etcd member is as good as another, so the load is spread.
        let first = if access.backend == Backend::Etcd { fastrand::u16(..).into() } else { 0 };
        Self {
            access,
            clients: RefCell::default(),
            current: Cell::new(first),
            first_tried: Cell::new(Instant::now()),
            is_down: Cell::default(),
            has_failed: Cell::default(),
            returned_at: Cell::default(),
        }
    }

    pub fn describe(&self) -> String {
        let clients = self.clients.borrow();
        match clients.as_ref().and_then(|clients| clients.get(self.current.get() % clients.len())) {
            Some(api) => format!("{} at {}", self.access.backend, api.address()),
            None => self.access.backend.to_string(),
        }
    }

    /// The time to notice that a connection is dead, and then to try every address.
    pub fn longest_reconnect(&self) -> Duration {
        let addresses = u32::try_from(self.access.addresses.len()).unwrap_or(u32::MAX);
        TCP_KEEPALIVE.saturating_add(CALL_TIMEOUT.saturating_mul(addresses))
    }

    /// What is left of that time since the end of the last outage that this client saw.
    pub fn reconnect_left(&self) -> Duration {
        self.returned_at.get().map_or(Duration::ZERO, |at| self.longest_reconnect().saturating_sub(at.elapsed()))
    }

    /// Makes a call that is safe to repeat.
    pub async fn call<T>(&self, call: impl AsyncFn(&Api) -> Result<T>) -> Result<T> {
        if self.access.backend == Backend::Consul && self.first_tried.get().elapsed() > FAILBACK_INTERVAL {
            self.first_tried.set(Instant::now());
            return self.call_from(0, call).await;
        }
        self.call_without_failback(call).await
    }

    /// Begins at the server that answered last. A call that waits long must not try one that may still be frozen.
    pub async fn call_without_failback<T>(&self, call: impl AsyncFn(&Api) -> Result<T>) -> Result<T> {
        self.call_from(self.current.get(), call).await
    }

    async fn call_from<T>(&self, start: usize, call: impl AsyncFn(&Api) -> Result<T>) -> Result<T> {
        // A token or certificate may have been replaced since it was read. A refusal can hide behind a server that is down.
        let cached = self.clients.borrow().clone();
        if let Some(clients) = cached.as_ref().filter(|_| !self.is_down.get()) {
            match self.try_each(clients, start, &call).await {
                Err(error) if !retry::is_transient(&error) => {}
                result => return result,
            }
        }
        let clients: Rc<[Api]> = match (self.access.open(), cached) {
            (Err(_), Some(cached)) if self.is_down.get() => cached,
            (opened, _) => opened?.into(),
        };
        self.clients.replace(Some(clients.clone()));
        self.try_each(&clients, start, &call).await.inspect_err(|_| self.has_failed.set(true))
    }

    /// Tries each server until one succeeds. An error is permanent only if it is so on every server.
    async fn try_each<T>(&self, clients: &[Api], start: usize, call: &impl AsyncFn(&Api) -> Result<T>) -> Result<T> {
        let (mut refusal, mut outage) = (None, None);
        let (start, last_good) = (start % clients.len(), self.current.get() % clients.len());
        for (number, api) in clients.iter().enumerate().cycle().skip(start).take(clients.len()) {
            match call(api).await {
                Ok(value) => {
                    // Another call may have moved on meanwhile.
                    if number != last_good {
                        self.current.set(number);
                    }
                    if self.is_down.take() | self.has_failed.take() {
                        self.returned_at.set(Some(Instant::now()));
                    }
                    return Ok(value);
                }
                // A store sends no `Retry-After`. That of a proxy's error page must not keep a slot from being written.
                Err(error) if retry::is_transient(&error) => outage = outage.or(Some(retry::without_pause(error))),
                Err(error) => refusal = Some(error),
            }
        }
        let Some(outage) = outage else { return Err(refusal.context("no address is given")?) };
        self.is_down.set(true);
        Err(match refusal {
            Some(refusal) => outage.context(RefusedElsewhere(format!("{refusal:#}"))),
            None => outage,
        })
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[tokio::test]
    async fn the_time_for_others_to_reconnect_begins_when_an_outage_ends() {
        let servers = Servers::new(Access {
            backend: Backend::Etcd,
            addresses: vec!["http://127.0.0.1:1".into()],
            tls: Default::default(),
            token_file: None,
            user: None,
            password_file: None,
            variables: Default::default(),
        });
        servers.call(async |_| Ok(())).await.unwrap();
        assert_eq!(servers.reconnect_left(), Duration::ZERO);

        for error in [|| retry::transient(anyhow!("down")), || anyhow!("404 Not Found")] {
            servers.call::<()>(async |_| Err(error())).await.unwrap_err();
            let still_down = Instant::now();
            servers.call(async |_| Ok(())).await.unwrap();
            assert!(servers.returned_at.get() >= Some(still_down) && servers.reconnect_left() > Duration::ZERO);
        }
    }
}
