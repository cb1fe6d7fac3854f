//! The agent's side of `gate etcd` and `gate consul`.

use std::time::Duration;

use anyhow::Result;
use lameduck_core::drain::{Concern, MailboxTiming};
use lameduck_core::protocol::{Answer, lines};
use lameduck_remote::clients::store::group::{ANSWERS, Folder, Group, MACHINES, REQUEST};
use lameduck_remote::clients::store::{Change, Scope, Watch, is_refusal};
use lameduck_remote::random::random_id;
use lameduck_remote::retry::Backoff;

use super::store_sync::LONGEST_BACKOFF;
use crate::inbox::Inbox;
use crate::runner::AgentHandle;

const LONGEST_ANSWER: usize = 2000;

/// Takes the requests for `name`, and answers them.
///
/// The keys of the request and the answers share a folder, since in Consul a watch on a missing key wakes when its
/// nearest neighbour changes.
pub(super) async fn serve(group: &Group, name: &str, machine: &str, agent: &AgentHandle) -> Result<()> {
    let inbox = Inbox::open("fleet", agent, MailboxTiming::STORE).only_for(machine);
    let key = |leaf| group.key(Folder::Mail, &[name, leaf]);
    let machine_key = group.key(Folder::Mail, &[name, MACHINES, machine]);
    // Credentials that can answer a gate may still be refused what a wait for a slot needs.
    let try_store = async || {
        let fault = group.check_write_access().await.err().filter(is_refusal)?;
        Some(Concern::new(&format!("{fault:#}"), true))
    };
    let send = async |answers: &[Answer]| {
        let encoded: Vec<String> = answers.iter().map(|answer| answer.encode(LONGEST_ANSWER)).collect();
        let value = (encoded.join("\n") + &lines::encode_output(answers)).into_bytes();
        let put = Change::Put { key: &key(ANSWERS), value, lease: None };
        group.store.commit(&[], &[put, Change::put(&machine_key, &random_id())?]).await.map(drop)
    };
    let listen = async {
        let health = agent.health.part("fleet requests");
        let mut watch = Watch::new(Scope::Key(key(REQUEST)));
        let backoff = Backoff::new(Duration::from_millis(250), LONGEST_BACKOFF);
        loop {
            let read = async || watch.next(&group.store).await.inspect_err(|_| inbox.read_failed());
            let found = health.keep_trying(backoff.clone(), read).await;
            health.ok("watching for a gate's request");
            let text = found.first().map(|entry| String::from_utf8_lossy(&entry.value));
            inbox.take(text.as_deref(), try_store).await;
        }
    };
    tokio::select! {
        never = listen => never,
        never = inbox.publish("fleet answers", send) => never,
    }
}
