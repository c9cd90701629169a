//! Takes a message for a resident of this host. Offering it again is harmless, and is how its reply is asked for.

use std::sync::Arc;

use anyhow::Result;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_fleet::clock;
use wvm_gauges::Signal;
use wvm_jacket::MESSAGE;
use wvm_types::{Attributes, Capability, Event, Identity, Path, RunId, Span, limits, to_json};
use wvm_worklet::{
    custody::{Reply, Wait, receipt},
    topics::{self, TopicRecord},
};

use crate::{
    daemon::{Node, names},
    journal::{self, custody},
};

pub const MESSAGES_PATH: &str = "/peer/v1/messages";
pub const LONGEST_HOLD: Span = Span::seconds(10);

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Offer {
    pub resident: RunId,
    /// Its export, or its name under /residents.
    pub name: Path,
    pub id: String,
    pub source: String,
    pub data: Value,
    pub chain: u64,
    /// How long to hold the answer back for a reply.
    pub hold: Span,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Taken {
    Replied(Reply),
    Queued,
    Absent,
    /// For now.
    Busy(String),
    Refused(String),
}

/// How a message that has been taken stands.
fn standing(db: &Connection, resident: RunId, receipt: &str) -> Result<Option<Taken>> {
    let read = |key: &str| journal::topics::first(db, &topics::resident(resident), key);
    Ok(match read(receipt)? {
        Some((_, reply)) if !reply.is_empty() => Some(Taken::Replied(serde_json::from_slice(&reply)?)),
        _ if read(topics::END)?.is_some() => Some(Taken::Absent),
        receipt => receipt.map(|_| Taken::Queued),
    })
}

/// Gives the name and the attributes that observers are to see, if the message is new.
fn queue(
    db: &Connection,
    (id, name): (RunId, &Path),
    (receipt, event): (&str, &Event),
) -> Result<Result<(Path, Attributes), Taken>> {
    let topic = topics::resident(id);
    let (profile, keep_until) = match (standing(db, id, receipt)?, custody::resident(db, id)?) {
        (Some(taken), _) => return Ok(Err(taken)),
        (None, None) => return Ok(Err(Taken::Absent)),
        (None, Some((_, profile, last_moment))) => (profile, last_moment),
    };
    let (export, body) = (profile.export.map(|(name, attributes, _)| (name, attributes)), to_json(event));
    let (count, bytes, last) = journal::topics::measure(db, &topic, topics::MESSAGES)?;
    Ok(Err(match export {
        _ if name.to_string() != format!("/residents/{id}") && export.as_ref().is_none_or(|(its, _)| its != name) => {
            Taken::Refused(format!("it is not {name}"))
        }
        _ if !profile.takes_messages => {
            Taken::Refused("it takes no messages: give its jacket `wake = { message = true }`".into())
        }
        _ if journal::topics::first(db, &topic, topics::LEAVING)?.is_some() => Taken::Busy("it is moving".into()),
        _ if count >= limits::MAILBOX || bytes + body.len() > limits::MAILBOX_BYTES => Taken::Busy(format!(
            "it has its limit of {} messages or {} waiting",
            limits::MAILBOX,
            limits::size(limits::MAILBOX_BYTES)
        )),
        export => {
            let number = last
                .and_then(|key| key.split('/').nth(1)?.parse::<u64>().ok())
                .map_or(0, |last| last.saturating_add(1));
            for (key, body) in
                [(format!("{}{number:020}/{receipt}", topics::MESSAGES), body), (receipt.to_owned(), Vec::new())]
            {
                journal::topics::replace(db, &TopicRecord { topic: topic.clone(), key, body, keep_until })?;
            }
            return Ok(Ok(export.unwrap_or((name.clone(), Attributes::new()))));
        }
    }))
}

impl Node {
    pub async fn take_message(self: Arc<Self>, sender: Arc<Identity>, offer: Offer) -> Result<Taken> {
        let Offer { resident, name, id, source, data, chain, hold } = offer;
        let (receipt, topic) = (receipt(&sender.name, &id), topics::resident(resident));
        let mut event = Event::new(MESSAGE, source, id, clock::now(), self.name.clone(), data).in_chain(chain);
        event.attributes.extend([
            ("to".into(), json!(name)),
            ("sender".into(), json!(sender.name)),
            ("resident".into(), json!(resident)),
        ]);
        let allowed = self.settings().adapters.permits(&sender, &Capability::on_name(("messages", "send"), &name));
        if let Err(why) = allowed.map_err(|why| why.to_string()).and_then(|()| event.check()) {
            return Ok(Taken::Refused(why));
        }
        let (key, seen) = (receipt.clone(), event.clone());
        match self.journal.write(move |db| queue(db, (resident, &name), (&key, &event))).await? {
            Ok((name, attributes)) => {
                self.ring(&topic);
                let mut event = Event { kind: format!("{MESSAGE}{name}"), ..seen };
                let attributes = names::attributes(&self.settings().credentials.signer.identity, &attributes);
                event.attributes.insert("attributes".into(), json!(attributes));
                self.gauges.observe(Signal::arisen(event)).await?;
            }
            Err(Taken::Queued) => {}
            Err(other) => return Ok(other),
        }
        let wait = Wait { until: clock::now() + hold.min(LONGEST_HOLD), topics: vec![topic], watches: Vec::new() };
        loop {
            let generation = self.notifier.generation();
            match self.journal.look(|db| standing(db, resident, &receipt))? {
                Some(Taken::Queued) if clock::now() < wait.until => self.listen(&wait, generation).await,
                // Without a receipt it has moved on, with the message.
                taken => return Ok(taken.unwrap_or(Taken::Queued)),
            }
        }
    }
}
