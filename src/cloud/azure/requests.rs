//! The agent's side of `gate azure`: requests from the instance metadata, answers on the serial console.

use std::path::Path;

use lameduck_core::drain::MailboxTiming;
use lameduck_core::protocol::Request;
use lameduck_remote::clients::azure::imds::Imds;

use super::{Azure, TRIGGER};
use crate::inbox::Inbox;
use crate::report::console::{Console, DEFAULT_DEVICE};
use crate::runner::AgentHandle;

pub async fn serve(settings: &Azure, imds: &Imds, agent: &AgentHandle) {
    let inbox = Inbox::open(TRIGGER, agent, MailboxTiming::SLOW_METADATA);
    let fetch = async || Ok(imds.machine().await?.gate_value(Request::KEY));
    let publish = async {
        // Most machines never meet a gate, and their console is left alone. One that has goes on reporting, even with
        // `gate = false`, or its last line would stand.
        inbox.until_asked().await;
        let mut console = Console::new(settings.console.as_deref().unwrap_or(Path::new(DEFAULT_DEVICE)));
        inbox.publish("azure console", async |answers| console.write(answers).await).await
    };
    let poll = async {
        // The first polls for events go first: together they could pass the service's limit of five calls a second.
        tokio::time::sleep(settings.interval.0 * 2).await;
        inbox.poll("azure requests", settings.interval.0 * 3, fetch).await
    };
    tokio::select! {
        () = poll, if settings.gate => {}
        () = publish => {}
    }
}
