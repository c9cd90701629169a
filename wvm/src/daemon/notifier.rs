//! Topic records for runs, and the bell that tells a task in memory that one has come.

use std::{
    hash::{BuildHasher as _, RandomState},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use anyhow::Result;
use futures_util::{StreamExt as _, stream::FuturesUnordered};
use tokio::sync::watch;
use wvm_fleet::clock;
use wvm_worklet::{custody::Wait, topics::TopicRecord};

use super::Node;
use crate::journal::topics;

/// How often a condition on the host's facts or the time is looked at.
pub const WATCH_EVERY: Duration = Duration::from_millis(500);
const STRIPES: usize = 256;

/// Topics share stripes, so a task may be woken for nothing, and never misses a ring.
pub struct Notifier {
    generation: AtomicU64,
    /// Each has the number of its latest ring.
    stripes: [watch::Sender<u64>; STRIPES],
    hasher: RandomState,
}

impl Default for Notifier {
    fn default() -> Self {
        Self { generation: 0.into(), stripes: std::array::from_fn(|_| Default::default()), hasher: RandomState::new() }
    }
}

impl Notifier {
    /// To be read before the topic records are.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    fn stripe(&self, topic: &str) -> &watch::Sender<u64> {
        &self.stripes[self.hasher.hash_one(topic) as usize % STRIPES]
    }

    async fn notified(&self, topic: &str, generation: u64) {
        let _ = self.stripe(topic).subscribe().wait_for(|latest| *latest > generation).await;
    }
}

impl Node {
    /// Wakes whoever waits on a topic, once its topic record is committed.
    pub fn ring(&self, topic: &str) {
        let ring = self.notifier.generation.fetch_add(1, Ordering::SeqCst) + 1;
        self.notifier.stripe(topic).send_modify(|latest| *latest = ring.max(*latest));
        self.parked.nudge();
    }

    pub fn ring_all(&self) {
        let ring = self.notifier.generation.fetch_add(1, Ordering::SeqCst) + 1;
        self.notifier.stripes.iter().for_each(|stripe| stripe.send_modify(|latest| *latest = ring.max(*latest)));
        self.parked.nudge();
    }

    /// Commits a topic record. If there is one of that topic and key already, that stands and its body is returned.
    pub async fn post(&self, topic_record: TopicRecord) -> Result<Option<Vec<u8>>> {
        let topic = topic_record.topic.clone();
        let earlier = self.journal.write(move |db| topics::post(db, &topic_record)).await?;
        self.ring(&topic);
        Ok(earlier)
    }

    pub async fn touch(&self, topic: &'static str) -> Result<()> {
        self.journal.write(move |db| topics::touch(db, topic, clock::now())).await?;
        self.ring(topic);
        Ok(())
    }

    pub async fn notified(&self, topic: &str, generation: u64) {
        self.notifier.notified(topic, generation).await;
    }

    /// Ends when the wait may be over. `generation` is [`Notifier::generation`] from before it was decided on.
    pub async fn listen(&self, wait: &Wait, generation: u64) {
        let mut notified: FuturesUnordered<_> =
            wait.topics.iter().map(|topic| self.notifier.notified(topic, generation)).collect();
        tokio::select! {
            Some(()) = notified.next() => {}
            () = clock::sleep_until(wait.until) => {}
            () = tokio::time::sleep(WATCH_EVERY), if !wait.watches.is_empty() => {}
        }
    }
}
