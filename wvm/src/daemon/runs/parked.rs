//! Parked runs. One that waits for long leaves memory, and is read from the journal again when its wait is over.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::error;
use wvm_fleet::clock;
use wvm_registry::Pin;
use wvm_types::{Digest, limits};
use wvm_worklet::{
    Run, Watch,
    custody::{Custody, Wait},
};

use super::HeldRun;
use crate::{
    daemon::{Node, notifier::WATCH_EVERY},
    journal::{
        backup,
        custody::{self, Stored},
        parked, runs,
    },
};

/// Parked runs wait on these topics, which nothing touches, so that their modules are known.
const MODULE: &str = "module/";
const WAKE_AT_ONCE: u32 = 64;
const WATCHES_AT_ONCE: usize = 64;
/// How long a run that is due waits for room. It was acknowledged, so after that it goes on without.
const ROOM_WAIT: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ParkedRuns {
    count: AtomicUsize,
    pins: Mutex<HashMap<Digest, Pin>>,
    changed: Notify,
    watched: Notify,
}

impl ParkedRuns {
    pub fn nudge(&self) {
        self.changed.notify_one();
    }

    pub fn count(&self) -> usize {
        self.count.load(Ordering::Relaxed)
    }

    pub(super) fn is_full(&self) -> bool {
        self.count() >= limits::RUNS_PARKED
    }
}

impl HeldRun {
    /// `seen` is the position of the topic records from before the wait was decided on.
    pub(super) async fn park(self, wait: Wait, seen: i64) {
        let (node, modules) = (&self.node, self.run().charter.modules.values());
        let topics = wait.topics.iter().cloned().chain(wait.watches.iter().map(Watch::topic));
        let topics: Vec<String> = topics.chain(modules.clone().map(|digest| format!("{MODULE}{digest}"))).collect();
        let parking = Arc::new((self.stay(), topics));
        node.parked.count.fetch_add(1, Ordering::Relaxed);
        self.retry_forever(|| {
            let parking = parking.clone();
            node.journal.write_unhurried(move |db| {
                let (stay, topics) = &*parking;
                custody::hold(db, stay)?;
                stay.whole().into_iter().try_for_each(|update| runs::record(db, update).map(drop))?;
                parked::park(db, &stay.key, (wait.until, topics), seen)
            })
        })
        .await;
        node.parked.pins.lock().extend(modules.map(|digest| (*digest, node.registry.pin(*digest))));
        node.parked.nudge();
        if !wait.watches.is_empty() {
            node.parked.watched.notify_one();
        }
    }
}

impl Node {
    /// Resumes every run that was in a task's hands when the daemon stopped.
    pub fn recover(self: &Arc<Self>) -> Result<()> {
        self.restore_leases()?;
        self.parked.count.store(self.journal.look(parked::count)?, Ordering::Relaxed);
        self.pin_parked()?;
        for held in self.journal.look(custody::active)?.iter().filter_map(|stay| self.reopen(stay)) {
            held.start();
        }
        Ok(())
    }

    fn reopen(self: &Arc<Self>, stay: &str) -> Option<HeldRun> {
        let open = || {
            let Stored { leg, branch, resident, waiting_for, phase, envelope } =
                self.journal.look(|db| custody::load(db, stay))?;
            let run = branch.into_iter().fold(self.verifier.open_envelope(envelope)?, Run::into_clone);
            let run = resident.into_iter().fold(run, Run::into_resident);
            let mut held = HeldRun::new(self, Custody::recover(run, phase, waiting_for, &self.world()), leg);
            held.is_restored = self.journal.look(|db| backup::is_restored(db, stay))?;
            anyhow::Ok(held)
        };
        open()
            .inspect_err(|why| error!(%stay, "a run in the journal cannot be resumed, and is left there: {why:#}"))
            .ok()
    }

    fn pin_parked(&self) -> Result<()> {
        let mut pins = self.parked.pins.lock();
        let topics = self.journal.look(|db| parked::topics(db, MODULE, "", usize::MAX))?;
        let digests = topics.iter().filter_map(|topic| topic[MODULE.len()..].parse().ok());
        *pins = digests.map(|digest| (digest, self.registry.pin(digest))).collect();
        Ok(())
    }

    /// Wakes parked runs as they fall due.
    pub async fn wake_parked_runs(self: Arc<Self>) {
        loop {
            if let Err(why) = self.wake_some().await {
                error!("{why:#}");
                tokio::time::sleep(PAUSE_AFTER_FAULT).await;
            }
        }
    }

    async fn wake_some(self: &Arc<Self>) -> Result<()> {
        let (next, now) = (self.journal.look(parked::next_wake)?, clock::now());
        if next.is_none_or(|next| next > now) {
            tokio::select! {
                () = self.parked.changed.notified() => {}
                () = clock::sleep_until(next.unwrap_or_default()), if next.is_some() => {}
            }
            return Ok(());
        }
        let _ = tokio::time::timeout(ROOM_WAIT, self.active.has_room_for(WAKE_AT_ONCE)).await;
        for stay in self.journal.write(move |db| parked::take_due(db, now, WAKE_AT_ONCE)).await? {
            self.parked.count.fetch_sub(1, Ordering::Relaxed);
            self.reopen(&stay).into_iter().for_each(HeldRun::start);
            tokio::task::yield_now().await;
        }
        self.pin_parked()
    }

    /// Looks at the conditions that parked runs wait on, a few at a time, and each once however many share it.
    pub async fn poll_watches(self: Arc<Self>) {
        let mut after = String::new();
        loop {
            match self.look_at_watches(&after).await {
                Ok(topics) if topics.is_empty() && after.is_empty() => self.parked.watched.notified().await,
                Ok(topics) => after = topics.into_iter().nth(WATCHES_AT_ONCE - 1).unwrap_or_default(),
                Err(why) => error!("{why:#}"),
            }
            tokio::time::sleep(WATCH_EVERY).await;
        }
    }

    async fn look_at_watches(&self, after: &str) -> Result<Vec<String>> {
        let topics = self.journal.look(|db| parked::topics(db, Watch::TOPIC, after, WATCHES_AT_ONCE))?;
        let site = self.world();
        let is_over = |topic: &&String| Watch::of_topic(topic).is_none_or(|watch| watch.holds(&site) != Ok(false));
        let over: Vec<String> = topics.iter().filter(is_over).cloned().collect();
        if !over.is_empty() {
            self.journal.write(move |db| over.iter().try_for_each(|topic| parked::wake(db, topic))).await?;
            self.parked.nudge();
        }
        Ok(topics)
    }
}
