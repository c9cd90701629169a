//! Wakes the tasks that wait in memory for a record under a topic. Each commit says which topics it changed.

use std::{
    hash::{BuildHasher as _, BuildHasherDefault, DefaultHasher},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use futures_util::{StreamExt as _, stream::FuturesUnordered};
use tokio::sync::watch;
use wvm_store::Changes;
use wvm_worklet::custody::Wait;

use crate::Env;

/// How often a condition on the host's facts or the time is looked at.
pub const WATCH_EVERY: Duration = Duration::from_millis(500);
const STRIPES: usize = 256;

/// Topics share stripes, so a task may be woken for nothing, and never misses a change.
pub struct Notifier {
    /// It grows with each commit that wakes anything.
    generation: AtomicU64,
    /// Each stripe has the generation of the latest change to one of its topics.
    stripes: [watch::Sender<u64>; STRIPES],
}

impl Default for Notifier {
    fn default() -> Self {
        let stripes = std::array::from_fn(|_| Default::default());
        Self { generation: 0.into(), stripes }
    }
}

impl Notifier {
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
    }

    fn stripe(&self, topic: &str) -> &watch::Sender<u64> {
        &self.stripes[BuildHasherDefault::<DefaultHasher>::new().hash_one(topic) as usize % STRIPES]
    }

    /// Only the journal's one writer calls this. The generation grows last, so whoever reads it also sees its stripes.
    pub fn on_commit(&self, changes: &Changes) {
        if changes.topics.is_empty() && !changes.wakes_all {
            return;
        }
        let generation = self.generation() + 1;
        let all = self.stripes.iter().filter(|_| changes.wakes_all);
        for stripe in changes.topics.iter().map(|topic| self.stripe(topic)).chain(all) {
            stripe.send_replace(generation);
        }
        self.generation.store(generation, Ordering::SeqCst);
    }

    pub fn may_have_changed(&self, topic: &str, generation: u64) -> bool {
        *self.stripe(topic).borrow() > generation
    }

    pub async fn changed(&self, topic: &str, generation: u64) {
        let _ = self.stripe(topic).subscribe().wait_for(|latest| *latest > generation).await;
    }

    pub async fn wait(&self, env: &Env, wait: &Wait, generation: u64) {
        let mut changes: FuturesUnordered<_> =
            wait.topics.iter().map(|topic| self.changed(topic, generation)).collect();
        tokio::select! {
            biased;
            Some(()) = changes.next() => {}
            () = env.sleep_until(wait.until) => {}
            () = tokio::time::sleep(WATCH_EVERY), if !wait.watches.is_empty() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reader that has seen a generation relies on `may_have_changed` for every commit up to it.
    #[test]
    fn a_generation_is_never_seen_before_its_topics() {
        const COMMITS: u64 = 20_000;
        let notifier = Notifier::default();
        let changes = Changes { topics: vec!["topic".into()], ..Changes::default() };
        let first = notifier.generation();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (0..COMMITS).for_each(|_| notifier.on_commit(&changes)));
            while !writer.is_finished() {
                let generation = notifier.generation();
                assert!(generation == first || notifier.may_have_changed("topic", generation - 1));
            }
        });
        assert_eq!(notifier.generation(), first + COMMITS);
    }
}
