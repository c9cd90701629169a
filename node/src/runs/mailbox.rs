//! Takes a message for a resident of this host. Offering it again is harmless, and is how its reply is asked for.

use std::sync::Arc;

use anyhow::Result;
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use wvm_gauges::Signal;
use wvm_jacket::MESSAGE;
use wvm_protocol::peer::{Offer, Taken};
use wvm_store::{Condition, Conflict, Reader, ResidentSummary, Write};
use wvm_types::{Attributes, Capability, Event, Identity, Path, RunId, Span, limits, to_json};
use wvm_worklet::{custody::receipt, topics};

use super::RunManager;
use crate::names;

pub const LONGEST_HOLD: Span = Span::seconds(10);

/// What has become of a message, if it has been taken or its resident has ended.
fn progress(journal: Reader<'_>, resident: RunId, receipt: &str) -> Result<Option<Taken>> {
    let read = |key: &str| journal.first_record(&topics::resident(resident), key);
    Ok(match read(receipt)? {
        Some((_, reply)) if !reply.is_empty() => Some(Taken::Replied(serde_json::from_slice(&reply)?)),
        _ if read(topics::END)?.is_some() => Some(Taken::Absent),
        receipt => receipt.map(|_| Taken::Queued),
    })
}

enum Queued {
    /// The message is new. These are the resident's name and attributes, as observers of the message see them.
    Now(Path, Attributes),
    Not(Taken),
}

impl RunManager {
    async fn queue_message(&self, id: RunId, name: Path, receipt: &str, event: &Event) -> Result<Queued> {
        let progress = || self.journal.read(|journal| progress(journal, id, receipt));
        if let Some(taken) = progress()? {
            return Ok(Queued::Not(taken));
        }
        let Some(ResidentSummary { profile, last_moment, .. }) = self.journal.read(|journal| journal.resident(id))?
        else {
            return Ok(Queued::Not(Taken::Absent));
        };
        let export = profile.export.map(|(name, attributes, _)| (name, attributes));
        if name.to_string() != format!("/residents/{id}") && export.as_ref().is_none_or(|(its, _)| *its != name) {
            return Ok(Queued::Not(Taken::Refused(format!("it is not {name}"))));
        }
        if !profile.takes_messages {
            let why = "it takes no messages: give its jacket `wake = { message = true }`";
            return Ok(Queued::Not(Taken::Refused(why.into())));
        }
        let absent =
            |key: &str| Write::Require(Condition::NoRecord { topic: topics::resident(id), prefix: key.into() });
        let writes = vec![
            absent(receipt),
            absent(topics::END),
            Write::Require(Condition::ResidentIsHere(id)),
            absent(topics::LEAVING),
            Write::QueueMessage {
                resident: id,
                receipt: receipt.into(),
                body: to_json(event),
                keep_until: last_moment,
            },
        ];
        Ok(Queued::Not(match self.journal.try_commit(writes).await? {
            Ok(_) => {
                let (name, attributes) = export.unwrap_or((name, Attributes::new()));
                return Ok(Queued::Now(name, attributes));
            }
            Err(Conflict::Record { key, .. }) if key == topics::LEAVING => Taken::Busy("it is moving".into()),
            Err(Conflict::MailboxFull) => Taken::Busy(format!(
                "it has its limit of {} messages or {} waiting",
                limits::MAILBOX,
                limits::size(limits::MAILBOX_BYTES)
            )),
            // Another copy of the message came first, or the resident has gone meanwhile.
            Err(_) => progress()?.unwrap_or(Taken::Absent),
        }))
    }

    pub async fn take_message(self: Arc<Self>, sender: Arc<Identity>, offer: Offer) -> Result<Taken> {
        let Offer { resident, name, id, source, data, chain, hold } = offer;
        let (receipt, topic) = (receipt(&sender.name, &id), topics::resident(resident));
        let mut event = Event::new(MESSAGE, source, id, self.env.now(), self.name.clone(), data).in_chain(chain);
        event.attributes.extend([
            ("to".into(), json!(name)),
            ("sender".into(), json!(sender.name)),
            ("resident".into(), json!(resident)),
        ]);
        let allowed = self.settings.get().machine.permits(&sender, &Capability::on_name(("messages", "send"), &name));
        if let Err(why) = allowed.map_err(|why| why.to_string()).and_then(|()| event.check()) {
            return Ok(Taken::Refused(why));
        }
        match self.queue_message(resident, name, &receipt, &event).await? {
            Queued::Now(name, attributes) => {
                let mut event = Event { kind: format!("{MESSAGE}{name}"), ..event };
                let attributes = names::attributes(&self.settings.get().signer.identity, &attributes);
                event.attributes.insert("attributes".into(), json!(attributes));
                self.graph.observe(Signal::arisen(event)).await?;
            }
            Queued::Not(Taken::Queued) => {}
            Queued::Not(other) => return Ok(other),
        }
        let until = Instant::now() + hold.min(LONGEST_HOLD).duration();
        loop {
            let generation = self.journal.generation();
            match self.journal.read(|journal| progress(journal, resident, &receipt))? {
                Some(Taken::Queued) if Instant::now() < until => {
                    let _ = timeout_at(until, self.journal.changed(&topic, generation)).await;
                }
                // Without a receipt the resident has moved on, with the message.
                taken => return Ok(taken.unwrap_or(Taken::Queued)),
            }
        }
    }
}
