//! A gate's way to a member through the store, and the member's side of it.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use futures_util::stream::{self, LocalBoxStream, StreamExt};
use tokio::time::timeout;

use super::group::{Folder, Group, check_name};
use super::keeper::LONGEST_BACKOFF;
use super::store::{Access, Backend, Change, Credentials, Entry, Scope, Watch};
use crate::gate::{Mailbox, Traits};
use crate::protocol::{Answer, Request};
use crate::report::desk::Desk;
use crate::retry::Backoff;
use crate::runner::Link;

const REQUEST: &str = "request";
const ANSWERS: &str = "answers";
const LONGEST_ANSWER: usize = 2000;
/// How long a read waits for news before the gate gets to look at its clock.
const GLANCE: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[group(id = "member")]
pub struct Target {
    /// The `group` of the machine's [fleet] table
    #[arg(long, env = "LAMEDUCK_GROUP")]
    pub group: String,
    /// The machine's name in it: its host name, unless the table gives one
    #[arg(long, env = "LAMEDUCK_NAME")]
    pub name: String,
    /// The store's addresses [default: ETCDCTL_ENDPOINTS or CONSUL_HTTP_ADDR, or else the usual port of this host]
    #[arg(long, env = "LAMEDUCK_ADDRESS", value_name = "URL,…", value_delimiter = ',')]
    pub address: Vec<String>,
    #[command(flatten)]
    pub credentials: Credentials,
}

impl Target {
    /// Reads the credentials, and contacts nothing.
    pub fn open(&self, backend: Backend) -> Result<impl Mailbox + use<>> {
        check_name("name", &self.name)?;
        let addresses = self.address.iter().filter(|address| !address.is_empty()).cloned().collect();
        let access = self.credentials.apply(Access::new(backend, addresses));
        access.verify()?;
        let group = Rc::new(Group::new(access, &self.group)?);
        let key = |letter| group.key(Folder::Mail, &[&self.name, letter]);
        let (request_key, watch) = (key(REQUEST), Watch::new(Scope::Key(key(ANSWERS))));
        let changes = stream::unfold((group.clone(), watch), async |(group, mut watch)| {
            Some((watch.next(&group.store).await, (group, watch)))
        });
        Ok(StoreMailbox { group, request_key, changes: changes.boxed_local(), known: None })
    }
}

struct StoreMailbox {
    group: Rc<Group>,
    request_key: String,
    /// A stream, so that the watch stays open from one read to the next.
    changes: LocalBoxStream<'static, Result<Vec<Entry>>>,
    known: Option<Vec<Answer>>,
}

impl Mailbox for StoreMailbox {
    fn traits(&self) -> Traits {
        Traits {
            sees_power: false,
            pace: Duration::from_millis(100),
            ack_timeout: Duration::from_secs(60),
            causes_of_silence: "the machine is off, or lameduck is not running on it; its [fleet] table has another \
                store, group or name (see `lameduck fleet status`), or `requests = false`; it cannot reach the store",
            ..Traits::default()
        }
    }

    fn place(&self) -> String {
        format!("group {} on {}", self.group.name, self.group.store.describe())
    }

    async fn post(&mut self, request: &Request) -> Result<()> {
        self.group.store.commit(&[], &[Change::put(&self.request_key, request)?]).await.map(drop)
    }

    async fn answers(&mut self) -> Result<Vec<Answer>> {
        let news = match &self.known {
            None => self.changes.next().await,
            Some(known) => match timeout(GLANCE, self.changes.next()).await {
                Ok(news) => news,
                Err(_) => return Ok(known.clone()),
            },
        };
        self.known = None;
        let answers = news.transpose()?.into_iter().flatten().flat_map(|entry| {
            String::from_utf8_lossy(&entry.value).lines().filter_map(Answer::decode).collect::<Vec<_>>()
        });
        Ok(self.known.insert(answers.collect()).clone())
    }

    async fn withdraw(&mut self, ids: &[String]) -> Result<()> {
        let is_ours = |entry: &Entry| entry.json::<Request>().is_ok_and(|request| ids.contains(&request.id));
        if let Some(entry) = self.group.store.get(&self.request_key).await?.filter(is_ours) {
            self.group.store.remove(&entry).await?;
        }
        Ok(())
    }
}

/// Takes the requests for `name`, and answers them.
///
/// The two keys share a folder for Consul's sake: a watch on a missing key wakes when its nearest neighbour changes.
pub(super) async fn attend(group: &Group, name: &str, link: &Link) -> Result<()> {
    let desk = Desk::open("fleet", link);
    let key = |letter| group.key(Folder::Mail, &[name, letter]);
    let send = async |answers: &[Answer]| {
        let lines: Vec<String> = answers.iter().map(|answer| answer.encode(LONGEST_ANSWER)).collect();
        let put = Change::Put { key: &key(ANSWERS), value: lines.join("\n").into_bytes(), lease: None };
        group.store.commit(&[], &[put]).await.map(drop)
    };
    let listen = async {
        let health = link.health.part("fleet requests");
        let mut watch = Watch::new(Scope::Key(key(REQUEST)));
        let mut backoff = Backoff::new(Duration::from_millis(250), LONGEST_BACKOFF);
        loop {
            match watch.next(&group.store).await {
                Ok(found) => {
                    health.ok("watching for a gate's request");
                    backoff.reset();
                    desk.take(found.first().map(|entry| String::from_utf8_lossy(&entry.value)).as_deref()).await;
                }
                Err(error) => {
                    health.failing(&error);
                    backoff.pause_after(&error).await;
                }
            }
        }
    };
    tokio::select! {
        never = listen => never,
        never = desk.publish("fleet answers", send) => never,
    }
}
