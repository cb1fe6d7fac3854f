//! The watchers and reporters that the config asks for, each kept running as a task.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use serde::Serialize;
use tokio::task::{JoinHandle, spawn_local};

use crate::cloud::{aws, azure, gcp, openstack, otc_scaling};
use crate::fleet;
use crate::report::{callback, metrics};
use crate::retry::Backoff;
use crate::runner::Link;

pub struct Parts {
    link: Link,
    /// By name and settings, so that a reload disturbs only what it changes.
    tasks: BTreeMap<String, JoinHandle<()>>,
}

/// A part's task, not yet started.
type Starter = Box<dyn FnOnce() -> JoinHandle<()>>;

impl Parts {
    pub fn new(link: Link) -> Self {
        Self { link, tasks: BTreeMap::new() }
    }

    /// Starts and stops tasks to match the config. Only the machine's own agent speaks for it to a cloud.
    pub async fn follow_config(&mut self, is_agent: bool) {
        let config = self.link.config.borrow().clone();
        let settings = &config.settings;
        let mut wanted = vec![self.table("fleet", &Some(()), |(), link| fleet::serve(link))];
        if is_agent {
            wanted.extend([
                self.table("openstack", &settings.openstack, openstack::serve),
                self.table("aws", &settings.aws, aws::serve),
                self.table("azure", &settings.azure, azure::serve),
                self.table("gcp", &settings.gcp, gcp::serve),
                self.table("otc_scaling", &settings.otc_scaling, otc_scaling::serve),
                self.table("metrics", &settings.metrics, metrics::serve),
            ]);
        }
        wanted.extend((1..).zip(&config.callbacks).map(|(number, settings)| Some(self.callback(number, settings))));
        let wanted: BTreeMap<String, Starter> = wanted.into_iter().flatten().collect();

        for (_, task) in self.tasks.extract_if(.., |key, _| !wanted.contains_key(key)).collect::<Vec<_>>() {
            task.abort();
            let _ = task.await;
        }
        for (key, start) in wanted {
            self.tasks.entry(key).or_insert_with(start);
        }
        // Each subscribes before any run can end without it.
        tokio::task::yield_now().await;
    }

    fn callback(&self, number: usize, settings: &callback::Callback) -> (String, Starter) {
        let name = format!("callback {number}");
        let (link, settings) = (self.link.clone(), settings.clone());
        (
            key(&name, &settings),
            Box::new(move || spawn_local(callback::serve(settings, link.runner.subscribe(), link.health.part(name)))),
        )
    }

    fn table<S, F>(
        &self,
        name: &'static str,
        settings: &Option<S>,
        serve: fn(S, Link) -> F,
    ) -> Option<(String, Starter)>
    where
        S: Clone + Serialize + 'static,
        F: Future<Output = Result<()>> + 'static,
    {
        let (link, settings) = (self.link.clone(), settings.clone()?);
        let key = key(name, &settings);
        let health = link.health.clone();
        let attempt = move || serve(settings.clone(), link.clone()).boxed_local();
        Some((key, Box::new(move || spawn_local(keep_running(name, health, Box::new(attempt))))))
    }
}

fn key(name: &str, settings: &impl Serialize) -> String {
    format!("{name} {}", serde_json::to_string(settings).unwrap_or_default())
}

type Attempt = Box<dyn Fn() -> futures_util::future::LocalBoxFuture<'static, Result<()>>>;

/// A part never gives up, and never takes the agent down.
async fn keep_running(name: &'static str, board: crate::health::Board, attempt: Attempt) {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
    let health = board.part(name);
    loop {
        let ended = AssertUnwindSafe(attempt()).catch_unwind().await;
        match ended.unwrap_or_else(|_| Err(anyhow!("lameduck met a bug, and starts this part again"))) {
            Ok(()) => return,
            Err(error) => {
                health.failing(&error);
                backoff.pause_after(&error).await;
            }
        }
    }
}
