//! A resident's messages. One leaves the mailbox in the commit that has its round's state and tuples, so it counts once.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Digest, Name, Outcome, limits, to_json};

use super::{Custody, Ending, Work};
use crate::{
    Site,
    topics::{self, RecordChange, TopicRecord},
};

/// The body of a receipt, which is empty while its message waits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    pub outcome: Outcome,
    pub output: Value,
    pub error: Option<String>,
}

/// The key of a message's receipt. An operator's ids are their own.
pub fn receipt(operator: &Name, id: &str) -> String {
    format!("{}{:.32}", topics::RECEIPTS, Digest::of_parts(&[operator.as_str().as_bytes(), id.as_bytes()]).to_string())
}

/// That key is the end of the message's own.
pub(super) fn receipt_of(message: &str) -> &str {
    message.find(topics::RECEIPTS).map_or(message, |start| &message[start..])
}

impl Custody {
    /// Makes the first message that waits the event of this round, if there is one.
    pub(super) fn take_message(&self, work: &mut Work, site: &dyn Site) -> bool {
        let first = self.run.resident().and_then(|id| site.first_topic_record(&topics::resident(id), topics::MESSAGES));
        let Some((key, json)) = first else { return false };
        (work.round.message, work.round.event) = (Some(key), Some(serde_json::from_slice(&json).unwrap_or_default()));
        true
    }

    pub(super) fn reply(&mut self, work: &mut Work, ending: &Ending, site: &dyn Site) {
        let Some((id, key)) = self.run.resident().zip(work.round.message.take()) else { return };
        self.discard(id, &key);
        let (outcome, output, error) = (ending.outcome, ending.output.clone(), ending.error.clone());
        let reply = match limits::check_json("the reply", &output, limits::EVENT_BYTES) {
            Ok(()) => Reply { outcome, output, error },
            Err(why) => Reply { outcome, output: Value::Null, error: error.or(Some(why)) },
        };
        let key = receipt_of(&key).to_owned();
        let keep_until = site.now() + limits::RECEIPT_KEPT;
        self.record_changes.push(RecordChange::Put(TopicRecord {
            topic: topics::resident(id),
            key,
            body: to_json(&reply),
            keep_until,
        }));
    }
}
