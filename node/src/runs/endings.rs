//! `wake = { worklet }`: a host asks every other to tell it when a run of that worklet ends there.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::json;
use tracing::error;
use wvm_jacket::ENDED;
use wvm_store::Write;
use wvm_types::{Event, Name, Span, Time};
use wvm_worklet::{
    Run, Situation,
    topics::{self, RecordChange, TopicRecord},
};

use super::{Broadcast, RunManager};

const ASK_AGAIN: Span = Span::minutes(5);

/// When the fleet was last asked about each worklet.
#[derive(Default)]
pub struct Asked(Mutex<HashMap<Name, Time>>);

/// The key of a host's asking as a broadcast, and the write that keeps the asking until then.
pub(super) fn admit_asking(worklet: &Name, by: &Name, keep_until: Time) -> (String, Vec<Write>) {
    let record = TopicRecord { topic: topics::awaited(worklet), key: by.to_string(), body: Vec::new(), keep_until };
    (format!("awaited/{worklet}/{by}"), vec![Write::ChangeRecords(RecordChange::Put(record))])
}

impl RunManager {
    /// Asks about each worklet whose end one of these topics waits for.
    pub(super) async fn await_endings(self: &Arc<Self>, topics: &[String]) -> Result<()> {
        let names = topics.iter().filter_map(|it| it.strip_prefix(topics::EVENT)?.strip_prefix(ENDED)?.parse().ok());
        for worklet in names.collect::<Vec<Name>>() {
            let now = self.env.steady();
            self.asked.0.lock().retain(|_, asked| now < *asked + ASK_AGAIN);
            if !self.asked.0.lock().contains_key(&worklet) {
                let broadcast = Broadcast::Awaited { worklet: worklet.clone(), by: self.name.clone() };
                self.take_broadcast(&broadcast).await?;
                self.push(&broadcast).await;
                self.asked.0.lock().insert(worklet, now);
            }
        }
        Ok(())
    }

    /// Other hosts remember the asking only for a while, so it is renewed for as long as a parked run waits.
    pub(super) async fn keep_awaiting_endings(self: Arc<Self>) {
        loop {
            self.await_endings_again().await.unwrap_or_else(|why| error!("{why:#}"));
            tokio::time::sleep(ASK_AGAIN.duration()).await;
        }
    }

    async fn await_endings_again(self: &Arc<Self>) -> Result<()> {
        let awaited = self.journal.read(|journal| journal.awaited_topics(&topics::event(ENDED), "", usize::MAX))?;
        self.await_endings(&awaited).await
    }

    /// Raises the event of a run's end if this host has asked for that, and says whether it did.
    pub(super) async fn announce_ending(&self, run: &Run, situation: &Situation) -> Result<bool> {
        if run.verdict().is_none() || run.is_dry() {
            return Ok(false);
        }
        let topic = topics::awaited(&run.plan.name);
        let asking = self.journal.read_topic(&topic, |journal| journal.records(&topic, self.name.as_str()))?;
        if asking.iter().all(|(host, _)| host != self.name.as_str()) {
            return Ok(false);
        }
        let report = run.report(situation);
        let data = json!({"run": run.id, "status": report.status, "error": report.error});
        let (kind, source) = (format!("{ENDED}{}", run.plan.name), format!("/runs/{}", run.id));
        let event = Event::new(&kind, source, run.epoch().to_string(), self.env.now(), self.name.clone(), data);
        self.events.ingest(vec![event.in_chain(run.chain_length())]).await.map(|()| true)
    }
}
