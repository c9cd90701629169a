//! A host's journal: one SQLite file.
//!
//! A caller describes a commit as a [`Batch`], and [`Store::commit`] says what it changed. Reads are the methods of
//! [`Reader`]. No connection leaves this crate, and it reads no clock.

pub mod backup;

mod batch;
mod checksums;
mod high_water;
mod opening;
mod reserve;
mod tables;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, mpsc},
};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{Semaphore, oneshot};
use wvm_types::{Time, limits};

use self::{
    checksums::Suspects,
    writer::{Job, Queued, Writer},
};

pub use self::{
    batch::{Batch, Changes, Condition, Conflict, Write},
    reserve::Room,
    tables::{
        audit::{AuditEntry, AuditNotes},
        custody::{CustodyRow, ResidentProfile, ResidentRow, ResidentSummary, StoredCustody},
        dead_letters::DeadLetterRow,
        events::event_identity,
        gauges::StateRow,
        launches::RuleLaunch,
        leases::Lease,
        losses::Loss,
        members::MemberRow,
        outbox::{Movement, OutboxChange},
        runs::{RunSummary, RunUpdate},
        tuples::{DELETIONS_KEPT, MirrorProgress, TupleChange, TupleStore, TupleWrite},
    },
};

pub struct Store {
    path: PathBuf,
    queue: mpsc::SyncSender<Job>,
    /// One permit for each batch that may wait in the queue, so that sending one never blocks.
    queue_places: Arc<Semaphore>,
    /// The two reading connections. Both are `None` once the store is closed.
    lookups: Mutex<Option<Connection>>,
    scans: Arc<Mutex<Option<Connection>>>,
    shared: Arc<Shared>,
}

/// Read access to the journal. Each table's file adds its queries. A row that fails its checksum is never returned.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    db: &'a Connection,
}

/// What the readers and the writer's thread tell each other.
#[derive(Default)]
struct Shared {
    /// Why the latest commit failed, if it did.
    commit_error: Mutex<Option<String>>,
    /// Damage to the file's structure. Once there is any, nothing more is written.
    corruption: OnceLock<String>,
    suspects: Arc<Suspects>,
    reserve: reserve::Level,
}

impl Shared {
    fn note_error(&self, why: &anyhow::Error) {
        if opening::is_corruption(why) {
            self.corruption.get_or_init(|| format!("{}: {why:#}", opening::CORRUPT));
        }
    }
}

impl Store {
    /// Opens or creates a journal. `on_commit` is called with the changes of every batch, in the order of the commits
    /// and before the batch's caller is answered, even if that caller has gone.
    pub fn open(path: &Path, now: Time, on_commit: impl Fn(&Changes) + Send + 'static) -> Result<Self> {
        let open = || {
            let shared = Arc::<Shared>::default();
            let writer = Writer::open(path, now, shared.clone(), Box::new(on_commit))?;
            let lookups = opening::reader(path, shared.suspects.clone())?;
            let scans = opening::reader(path, shared.suspects.clone())?;
            // Past the batches, there is room for the request to close.
            let (queue, jobs) = mpsc::sync_channel(limits::JOURNAL_QUEUE + 1);
            let watched = shared.clone();
            std::thread::Builder::new().name("journal".into()).spawn(move || {
                if catch_unwind(AssertUnwindSafe(|| writer.run(&jobs))).is_err() {
                    *watched.commit_error.lock() = Some("its writer has died: restart the daemon".into());
                }
            })?;
            anyhow::Ok(Self {
                path: path.to_owned(),
                queue,
                queue_places: Arc::new(Semaphore::new(limits::JOURNAL_QUEUE)),
                lookups: Mutex::new(Some(lookups)),
                scans: Arc::new(Mutex::new(Some(scans))),
                shared,
            })
        };
        open().with_context(|| format!("cannot open the journal {}", path.display()))
    }

    /// Applies a batch whole or not at all, and returns once it is on disk. A conflict is an error.
    pub async fn commit(&self, batch: Batch) -> Result<Changes> {
        Ok(self.try_commit(batch).await??)
    }

    /// Commits a batch that may meet a conflict, in which case none of it is applied.
    pub async fn try_commit(&self, batch: Batch) -> Result<Result<Changes, Conflict>> {
        let place = self.queue_places.clone().acquire_owned().await?;
        let (reply, answer) = oneshot::channel();
        // If the writer has gone, the job is dropped with its `reply`, which the next line reports.
        let _ = self.queue.send(Job::Commit(Queued { batch, reply, _place: place }));
        answer.await.context("the journal has stopped")?.context("cannot write to the journal")
    }

    /// A lookup by key, which is quick enough for any thread.
    pub fn read<T>(&self, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        let connection = self.lookups.lock();
        self.note_read(connection.as_ref().context(CLOSED).and_then(|db| read(Reader { db })))
    }

    /// A read that may take a while. All its queries see the journal as it was at one moment.
    pub async fn scan<T: Send + 'static>(
        &self,
        read: impl FnOnce(Reader<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = self.scans.clone();
        let scan = move || {
            let connection = connection.lock();
            let snapshot = connection.as_ref().context(CLOSED)?.unchecked_transaction()?;
            read(Reader { db: &snapshot })
        };
        self.note_read(tokio::task::spawn_blocking(scan).await?)
    }

    fn note_read<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|why| self.shared.note_error(why)).context("cannot read the journal")
    }

    /// Why the journal cannot be written, if it cannot.
    pub fn fault(&self) -> Option<String> {
        self.shared.corruption.get().cloned().or_else(|| self.shared.commit_error.lock().clone())
    }

    pub fn room(&self) -> Room {
        self.shared.reserve.room(&self.path)
    }

    /// Ends when a read has met a row that fails its checksum. The next commit sets such rows aside.
    pub async fn met_damage(&self) {
        self.shared.suspects.added().await;
    }

    /// Finishes the commits that are queued, and leaves the whole journal in its one file.
    pub async fn close(&self) -> Result<()> {
        self.lookups.lock().take();
        let scans = self.scans.clone();
        tokio::task::spawn_blocking(move || drop(scans.lock().take())).await?;
        let (reply, answer) = oneshot::channel();
        let _ = self.queue.send(Job::Close(reply));
        answer.await.context(CLOSED)?
    }
}

const CLOSED: &str = "the journal is closed";
