//! The runs that are in custody here or being watched, with the latest update of each.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use wvm_store::RunUpdate;
use wvm_types::{Name, RunId, limits};

const SHARE: usize = limits::BYTES_HELD / limits::RUNS_HELD;

pub struct ActiveRuns {
    entries: Mutex<HashMap<RunId, Arc<Entry>>>,
    room: Arc<Semaphore>,
    /// Each run in memory has a clone of it.
    tally: Arc<()>,
}

/// A run's share of the host's memory.
pub struct Room {
    _bytes: OwnedSemaphorePermit,
    _tally: Arc<()>,
}

#[derive(Default)]
pub struct Entry {
    pub update: watch::Sender<Option<Arc<RunUpdate>>>,

    epoch: watch::Sender<i64>,
    /// The epoch of each attempt of a witnessed run that has begun a change here, until its end is committed.
    changing: watch::Sender<Vec<i64>>,
    /// Each delivery of the run that is being admitted has a clone of it.
    arrivals: Arc<()>,
    /// One more than the length of the trail that this host last offered to the run's witnesses.
    offered: AtomicUsize,
}

/// Says that an attempt of one epoch is changing this host, until it is dropped.
pub struct ChangeUnderWay {
    changing: watch::Sender<Vec<i64>>,
    epoch: i64,
}

impl Drop for ChangeUnderWay {
    fn drop(&mut self) {
        self.changing.send_modify(|epochs| {
            if let Some(place) = epochs.iter().position(|epoch| *epoch == self.epoch) {
                epochs.swap_remove(place);
            }
        });
    }
}

/// Keeps a run among the active ones.
pub struct RunHandle {
    active: Arc<ActiveRuns>,
    id: RunId,
    entry: Arc<Entry>,
}

impl Default for ActiveRuns {
    fn default() -> Self {
        Self { entries: Mutex::default(), room: Arc::new(Semaphore::new(limits::BYTES_HELD)), tally: Arc::default() }
    }
}

impl ActiveRuns {
    pub fn handle(self: &Arc<Self>, id: RunId) -> RunHandle {
        RunHandle { active: self.clone(), id, entry: self.entries.lock().entry(id).or_default().clone() }
    }

    /// Room for one more run in custody. Each counts as at least its share, which bounds their number too.
    pub fn room(&self, bytes: usize) -> Option<Room> {
        let bytes = self.room.clone().try_acquire_many_owned(bytes.max(SHARE).try_into().ok()?).ok()?;
        Some(Room { _bytes: bytes, _tally: self.tally.clone() })
    }

    /// Whether more than this percentage of the memory, or of so many runs, is taken.
    pub fn is_past(&self, percent: usize, runs: usize) -> bool {
        let bytes = limits::BYTES_HELD - self.room.available_permits();
        Arc::strong_count(&self.tally) - 1 > runs * percent / 100 || bytes > limits::BYTES_HELD / 100 * percent
    }

    /// Of the runs in this host's hands, how many are not in doubt, and which are.
    pub fn census(&self, me: &Name) -> (usize, Vec<RunId>) {
        let all: Vec<_> = self.entries.lock().values().filter_map(|entry| entry.latest()).collect();
        let held = all.iter().filter(|it| !it.summary.is_final() && it.situation.custodian == *me);
        let (in_doubt, others): (Vec<_>, Vec<_>) = held.partition(|it| it.situation.in_doubt);
        (others.len(), in_doubt.iter().map(|it| it.summary.id).collect())
    }

    pub async fn has_room_for(&self, runs: u32) {
        drop(self.room.acquire_many(runs * SHARE as u32).await);
    }
}

impl Entry {
    pub fn latest(&self) -> Option<Arc<RunUpdate>> {
        self.update.borrow().clone()
    }

    pub fn reach(&self, epoch: i64) {
        self.epoch.send_modify(|known| *known = epoch.max(*known));
    }

    /// Ends when the run is known to be in a later epoch than this.
    pub async fn outgrown(&self, epoch: i64) {
        let _ = self.epoch.subscribe().wait_for(|known| *known > epoch).await;
    }

    pub fn is_past(&self, epoch: i64) -> bool {
        *self.epoch.borrow() > epoch
    }

    pub fn begin_change(&self, epoch: i64) -> ChangeUnderWay {
        self.changing.send_modify(|epochs| epochs.push(epoch));
        ChangeUnderWay { changing: self.changing.clone(), epoch }
    }

    /// Ends when no attempt of an epoch before this one is changing the host.
    pub async fn changes_ended_before(&self, epoch: i64) {
        let _ = self.changing.subscribe().wait_for(|epochs| epochs.iter().all(|other| *other >= epoch)).await;
    }

    /// Says that the run is arriving, until the result is dropped.
    pub fn begin_arrival(&self) -> Arc<()> {
        self.arrivals.clone()
    }

    pub fn is_arriving(&self) -> bool {
        Arc::strong_count(&self.arrivals) > 1
    }

    /// Notes that the witnesses are offered a trail of this length, and says whether they have had no such offer.
    pub fn note_offered(&self, length: usize) -> bool {
        self.offered.swap(length + 1, Ordering::Relaxed) != length + 1
    }

    /// Shows an update to whoever watches the run, unless a later one is shown.
    pub fn show(&self, update: RunUpdate) {
        self.update.send_if_modified(|shown| {
            let is_news = shown.as_ref().is_none_or(|shown| {
                update.summary.rank > shown.summary.rank
                    || update.summary.rank == shown.summary.rank
                        && !shown.summary.is_final()
                        && update.situation != shown.situation
            });
            if is_news {
                *shown = Some(Arc::new(update));
            }
            is_news
        });
    }
}

impl std::ops::Deref for RunHandle {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

impl Drop for RunHandle {
    fn drop(&mut self) {
        let mut entries = self.active.entries.lock();
        // Let go under the lock, so that of two handles dropped together one sees that it is the last.
        drop(std::mem::take(&mut self.entry));
        if entries.get(&self.id).is_some_and(|entry| Arc::strong_count(entry) == 1) {
            entries.remove(&self.id);
        }
    }
}
