//! Parked runs. A run that waits for long leaves memory, and is read from the journal again when its wait is over.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicIsize, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::error;
use wvm_registry::Pin;
use wvm_store::{Changes, StoredCustody, Write};
use wvm_types::{Digest, limits};
use wvm_worklet::{
    Run, Watch,
    custody::{Custody, Wait},
    topics,
};

use super::{HeldRun, RunManager, active::RunHandle};
use crate::{Bug, PAUSE_AFTER_FAULT, WATCH_EVERY, retry_forever};

/// Parked runs wait on these topics, which nothing touches, so that their modules are known and stay pinned.
const MODULE: &str = "module/";
const WAKE_AT_ONCE: u32 = 64;
const WATCHES_AT_ONCE: usize = 64;
/// How long a run that is due waits for room. It was acknowledged, so after that it goes on without.
const ROOM_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ParkedRuns {
    count: AtomicIsize,
    pins: Mutex<HashMap<Digest, Pin>>,
    /// Notified when a parked run may be due sooner than the waking task believes.
    due_sooner: Notify,
    /// Notified when a run is parked on a condition, so that the polling task starts again.
    watch_added: Notify,
}

impl ParkedRuns {
    pub fn on_commit(&self, changes: &Changes) {
        self.count.fetch_add(changes.parked, Ordering::Relaxed);
        if changes.is_due_sooner {
            self.due_sooner.notify_one();
        }
    }

    pub fn count(&self) -> usize {
        self.count.load(Ordering::Relaxed).try_into().unwrap_or_default()
    }

    pub(super) fn is_full(&self) -> bool {
        self.count() >= limits::RUNS_PARKED
    }
}

impl HeldRun {
    /// `seen` is the position of the topic records from before the wait was decided on.
    pub(super) async fn park(self, wait: Wait, seen: i64) {
        let manager = &self.manager;
        let modules = self.run().charter.modules.values();
        let mut awaited = wait.topics;
        awaited.extend(wait.watches.iter().map(Watch::topic));
        awaited.extend(modules.clone().map(|digest| format!("{MODULE}{digest}")));
        let row = self.row();
        let until = if manager.env.has(Bug::NoAlarm) { self.keep_until() } else { wait.until };
        let writes = || {
            let mut writes = vec![Write::SaveCustody(row.clone())];
            writes.extend(row.run_update().cloned().map(Write::SaveUpdate));
            writes.push(Write::Park { custody: row.key.clone(), until, topics: awaited.clone(), seen });
            writes
        };
        self.retry_forever(|| manager.journal.commit_unhurried(writes())).await;
        manager.parked.pins.lock().extend(modules.map(|digest| (*digest, manager.modules.pin(*digest))));
        if !wait.watches.is_empty() {
            manager.parked.watch_added.notify_one();
        }
        // The clock was set while this was on its way, perhaps after every run that was parked by then had been woken.
        if self.manager.env.clock().read().steps != self.clock_steps {
            self.retry_forever(|| manager.journal.commit(vec![Write::Wake(topics::run(self.run().id))])).await;
        }
    }
}

impl RunManager {
    /// Resumes every run that was in a task's hands when the host stopped, and starts waking the parked ones.
    pub(crate) fn start(self: &Arc<Self>) -> Result<()> {
        self.parked.count.store(self.journal.read(|journal| journal.count_parked())? as isize, Ordering::Relaxed);
        self.pin_parked()?;
        for key in self.journal.read(|journal| journal.active_custodies())? {
            self.resume(key, None);
        }
        self.env.spawn_service("waking parked runs", self.clone().wake_parked_runs());
        self.env.spawn_service("the conditions of parked runs", self.clone().poll_watches());
        self.env.spawn_service("asking for the ends of worklets", self.clone().keep_awaiting_endings());
        Ok(())
    }

    /// Starts the task of a custody from its last commit. One that cannot be opened is set aside, and reported.
    fn resume(self: &Arc<Self>, key: String, handle: Option<RunHandle>) {
        match self.journal.read(|journal| journal.custody(&key)) {
            // It has failed its checksum, and the store sets it aside.
            Ok(None) => {}
            Ok(Some(stored)) => match stored.and_then(|stored| self.reopen(stored)) {
                Ok(held) => held.start(),
                Err(why) => self.set_aside(key, format!("{why:#}")),
            },
            Err(why) => {
                error!(custody = %key, "a run cannot be resumed yet: {why:#}");
                self.resume_later(key, handle);
            }
        }
    }

    /// `handle` keeps the run's latest update on show meanwhile.
    pub(super) fn resume_later(self: &Arc<Self>, key: String, handle: Option<RunHandle>) {
        let manager = self.clone();
        self.env.spawn("resuming a run", async move {
            tokio::time::sleep(PAUSE_AFTER_FAULT).await;
            manager.resume(key, handle);
        });
    }

    fn set_aside(self: &Arc<Self>, key: String, reason: String) {
        let manager = self.clone();
        self.env.spawn("setting a run aside", async move {
            let write = || Write::SetAsideCustody { key: key.clone(), reason: reason.clone() };
            retry_forever(|| manager.journal.commit(vec![write()])).await;
        });
    }

    fn reopen(self: &Arc<Self>, stored: StoredCustody) -> Result<HeldRun> {
        let StoredCustody { leg, branch, resident, waiting_for, phase, clock_steps, set_back, envelope, is_restored } =
            stored;
        let run = self.verifier.open_envelope(envelope)?;
        let run = branch.into_iter().fold(run, Run::into_clone);
        let run = resident.into_iter().fold(run, Run::into_resident);
        let custody = Custody::recover(run, phase, waiting_for, &self.world()).with_set_back(set_back);
        let mut held = HeldRun::new(self, custody, leg, clock_steps);
        held.is_restored = is_restored;
        Ok(held)
    }

    fn pin_parked(&self) -> Result<()> {
        let mut pins = self.parked.pins.lock();
        let topics = self.journal.read(|journal| journal.awaited_topics(MODULE, "", usize::MAX))?;
        let digests = topics.iter().filter_map(|topic| topic[MODULE.len()..].parse().ok());
        *pins = digests.map(|digest| (digest, self.modules.pin(digest))).collect();
        Ok(())
    }

    /// Wakes parked runs as they fall due.
    async fn wake_parked_runs(self: Arc<Self>) {
        loop {
            retry_forever(|| self.wake_some()).await;
        }
    }

    async fn wake_some(self: &Arc<Self>) -> Result<()> {
        let next = self.journal.read(|journal| journal.next_wake())?;
        if next.is_none_or(|next| next > self.env.now()) {
            tokio::select! {
                biased;
                () = self.parked.due_sooner.notified() => {}
                () = self.env.sleep_until(next.unwrap_or_default()), if next.is_some() => {}
            }
            return Ok(());
        }
        let _ = tokio::time::timeout(ROOM_WAIT, self.active.has_room_for(WAKE_AT_ONCE)).await;
        for key in self.journal.commit(vec![Write::Unpark(WAKE_AT_ONCE)]).await?.unparked {
            self.resume(key, None);
            tokio::task::yield_now().await;
        }
        self.pin_parked()
    }

    /// Looks at the conditions that parked runs wait on, a few at a time, and at each once however many runs share it.
    async fn poll_watches(self: Arc<Self>) {
        let mut after = String::new();
        loop {
            match self.look_at_watches(&after).await {
                Ok(topics) if topics.is_empty() && after.is_empty() => self.parked.watch_added.notified().await,
                Ok(topics) => after = topics.into_iter().nth(WATCHES_AT_ONCE - 1).unwrap_or_default(),
                Err(why) => error!("{why:#}"),
            }
            tokio::time::sleep(WATCH_EVERY).await;
        }
    }

    async fn look_at_watches(&self, after: &str) -> Result<Vec<String>> {
        let topics = self.journal.read(|journal| journal.awaited_topics(Watch::TOPIC, after, WATCHES_AT_ONCE))?;
        let world = self.world();
        let is_over = |topic: &&String| Watch::of_topic(topic).is_none_or(|watch| watch.holds(&world) != Ok(false));
        let wakes: Vec<Write> = topics.iter().filter(is_over).cloned().map(Write::Wake).collect();
        world.check_reads()?;
        if !wakes.is_empty() {
            self.journal.commit(wakes).await?;
        }
        Ok(topics)
    }
}
