//! Letters for runs, and the bell that tells a task in memory that one has come.

use std::{
    hash::{BuildHasher as _, RandomState},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use anyhow::Result;
use futures_util::{StreamExt as _, stream::FuturesUnordered};
use tokio::sync::watch;
use wvm_fleet::clock;
use wvm_worklet::{custody::Wait, mail::Letter};

use super::Node;
use crate::journal::mail;

/// How often a condition on the host's facts or the time is looked at.
pub const WATCH_EVERY: Duration = Duration::from_millis(500);
const STRIPES: usize = 256;

/// Topics share stripes, so a task may be woken for nothing, and never misses a ring.
pub struct Bell {
    rings: AtomicU64,
    /// Each has the number of its latest ring.
    stripes: [watch::Sender<u64>; STRIPES],
    hasher: RandomState,
}

impl Default for Bell {
    fn default() -> Self {
        Self { rings: 0.into(), stripes: std::array::from_fn(|_| Default::default()), hasher: RandomState::new() }
    }
}

impl Bell {
    /// To be read before the letters are.
    pub fn rings(&self) -> u64 {
        self.rings.load(Ordering::SeqCst)
    }

    fn stripe(&self, topic: &str) -> &watch::Sender<u64> {
        &self.stripes[self.hasher.hash_one(topic) as usize % STRIPES]
    }

    async fn rung(&self, topic: &str, heard: u64) {
        let _ = self.stripe(topic).subscribe().wait_for(|latest| *latest > heard).await;
    }
}

impl Node {
    /// Wakes whoever waits on a topic, once its letter is committed.
    pub fn ring(&self, topic: &str) {
        let ring = self.bell.rings.fetch_add(1, Ordering::SeqCst) + 1;
        self.bell.stripe(topic).send_modify(|latest| *latest = ring.max(*latest));
        self.lot.nudge();
    }

    pub fn ring_all(&self) {
        let ring = self.bell.rings.fetch_add(1, Ordering::SeqCst) + 1;
        self.bell.stripes.iter().for_each(|stripe| stripe.send_modify(|latest| *latest = ring.max(*latest)));
        self.lot.nudge();
    }

    /// Commits a letter. If there is one of that topic and key already, that stands and its body is returned.
    pub async fn post(&self, letter: Letter) -> Result<Option<Vec<u8>>> {
        let topic = letter.topic.clone();
        let earlier = self.journal.write(move |db| mail::post(db, &letter)).await?;
        self.ring(&topic);
        Ok(earlier)
    }

    pub async fn stir(&self, topic: &'static str) -> Result<()> {
        self.journal.write(move |db| mail::stir(db, topic, clock::now())).await?;
        self.ring(topic);
        Ok(())
    }

    pub async fn rung(&self, topic: &str, heard: u64) {
        self.bell.rung(topic, heard).await;
    }

    /// Ends when the wait may be over. `heard` is [`Bell::rings`] from before it was decided on.
    pub async fn listen(&self, wait: &Wait, heard: u64) {
        let mut rung: FuturesUnordered<_> = wait.topics.iter().map(|topic| self.bell.rung(topic, heard)).collect();
        tokio::select! {
            Some(()) = rung.next() => {}
            () = clock::sleep_until(wait.until) => {}
            () = tokio::time::sleep(WATCH_EVERY), if !wait.watches.is_empty() => {}
        }
    }
}
