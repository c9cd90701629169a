//! What waits to be recorded. It is in the journal, so that it shares the commit of its cause and outlasts a crash.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::error;
use wvm_incidents::{IncidentId, Note};
use wvm_store::Write;
use wvm_types::{Event, Span, to_json};
use wvm_worklet::topics::{RecordChange, TopicRecord};

use crate::{Env, Journal};

const TOPIC: &str = "incident-inbox";
const KEPT: Span = Span::days(30);
/// A host's record of an incident has this key, with the incident's id after it.
pub const RECORD_PREFIX: &str = "incident/";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Item {
    Note(Box<Note>),
    /// Another host's part. It may be from a later release, and so is read only when it is recorded.
    Part {
        incident: IncidentId,
        author: String,
        part: Box<RawValue>,
    },
    /// The lifecycle event of a run that has ended.
    Ending(Box<Event>),
}

impl From<Note> for Item {
    fn from(note: Note) -> Self {
        Self::Note(note.into())
    }
}

#[derive(Clone)]
pub struct Inbox {
    env: Arc<Env>,
    journal: Arc<Journal>,
}

impl Inbox {
    pub fn new(env: Arc<Env>, journal: Arc<Journal>) -> Self {
        Self { env, journal }
    }

    fn topic_record(&self, items: &[Item]) -> TopicRecord {
        let keep_until = self.env.now() + KEPT;
        TopicRecord { topic: TOPIC.into(), key: self.env.new_id(), body: to_json(items), keep_until }
    }

    /// The change that adds these items, if there are any.
    pub fn record(&self, items: &[Item]) -> Option<RecordChange> {
        (!items.is_empty()).then(|| RecordChange::Put(self.topic_record(items)))
    }

    /// The same as a write.
    pub fn write(&self, items: impl IntoIterator<Item: Into<Item>>) -> Option<Write> {
        self.record(&Vec::from_iter(items.into_iter().map(Into::into))).map(Write::ChangeRecords)
    }

    /// Adds notes in a commit of their own, and returns once they have been recorded.
    pub async fn deliver(&self, notes: Vec<Note>) -> Result<()> {
        if notes.is_empty() {
            return Ok(());
        }
        let record = self.topic_record(&Vec::from_iter(notes.into_iter().map(Item::from)));
        let key = record.key.clone();
        self.journal.commit_sparing_reserve(vec![Write::ChangeRecords(RecordChange::Put(record))]).await?;
        loop {
            let generation = self.journal.generation();
            if self.journal.read(|journal| journal.first_record(TOPIC, &key))?.is_none() {
                return Ok(());
            }
            self.changed(generation).await;
        }
    }

    pub(super) async fn changed(&self, generation: u64) {
        self.journal.changed(TOPIC, generation).await;
    }

    /// The items of the oldest `count` commits, and the writes that take those out.
    pub(super) fn oldest(&self, count: usize) -> Result<(Vec<Item>, Vec<Write>)> {
        let mut items = Vec::new();
        let mut removals = Vec::new();
        for (key, json) in self.journal.read(|journal| journal.oldest_records(TOPIC, count))? {
            match serde_json::from_slice::<Vec<Item>>(&json) {
                Ok(some) => items.extend(some),
                Err(why) => error!("notes of incidents cannot be read, and are dropped: {why}"),
            }
            removals.push(Write::ChangeRecords(RecordChange::Remove(TOPIC.into(), key)));
        }
        Ok((items, removals))
    }
}
