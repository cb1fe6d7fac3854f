//! The agent's side of `gate aws`: requests from an instance tag, answers on the console or in a tag.

use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use lameduck_core::drain::MailboxTiming;
use lameduck_core::protocol::{Answer, Request, written};
use lameduck_remote::clients::aws::access::EC2;
use lameduck_remote::clients::aws::api::Api;

use super::{TRIGGER, Watcher};
use crate::inbox::Inbox;
use crate::report::console::Console;

/// EC2 has this serial port on arm64 too, where other clouds have `ttyAMA0`.
const DEFAULT_CONSOLE: &str = "/dev/ttyS0";

pub async fn serve(watcher: &Watcher) {
    let Watcher { settings, agent, imds, .. } = watcher;
    let inbox = Inbox::open(TRIGGER, agent, MailboxTiming::METADATA);
    if settings.gate {
        wait_for_tags(watcher).await;
    } else {
        // A machine that has met a gate goes on reporting, or its last line would stand.
        inbox.until_asked().await;
    }
    let path = format!("tags/instance/{}", Request::KEY);
    let fetch = async || Ok(imds.get(&path).await?.map(|reply| reply.text().into_owned()));
    let device = settings.console.as_deref().unwrap_or(Path::new(DEFAULT_CONSOLE));
    let publish = async {
        if settings.report_tag {
            let mut writer = TagWriter { watcher, api: None };
            inbox.publish("aws report tag", async |answers| writer.write(answers).await).await
        } else {
            let mut console = Console::new(device);
            inbox.publish("aws console", async |answers| console.write(answers).await).await
        }
    };
    tokio::select! {
        () = inbox.poll("aws requests", settings.interval.0 * 2, fetch), if settings.gate => {}
        () = publish => {}
    }
}

/// Waits until the metadata shows the instance's tags. Most instances hide them; no gate can reach those, so their
/// console is left alone.
async fn wait_for_tags(watcher: &Watcher) {
    let health = watcher.agent.health.part("aws requests");
    // The other polls show any trouble with the service.
    while !matches!(watcher.imds.get("tags/instance").await, Ok(Some(_))) {
        health.ok("off until the instance's tags are allowed in its metadata");
        tokio::time::sleep(watcher.settings.interval.0 * 10).await;
    }
}

/// Writes answers to an instance tag.
struct TagWriter<'a> {
    watcher: &'a Watcher,
    api: Option<Api>,
}

impl TagWriter<'_> {
    async fn write(&mut self, answers: &[Answer]) -> Result<()> {
        let identity = self.watcher.identity().await?;
        let api = match &mut self.api {
            Some(api) => api,
            none => none.insert(Api::new(&EC2, &identity.region, self.watcher.settings.access()).await?),
        };
        let answer = answers.last().map(|answer| answer.encode(Answer::SHORT)).unwrap_or_default();
        let parameters = [
            ("ResourceId.1", identity.instance_id.as_str()),
            ("Tag.1.Key", Answer::KEY),
            ("Tag.1.Value", &answer),
            ("Tag.2.Key", written::KEY),
            ("Tag.2.Value", &written::encode(Timestamp::now())),
        ];
        api.perform("CreateTags", &parameters).await
    }
}
