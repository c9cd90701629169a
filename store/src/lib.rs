//! A host's journal: one SQLite file, or for a simulated host the same database in memory.
//!
//! A caller describes a commit as a [`Batch`], and [`Store::commit`] says what it changed. Reads are the methods of
//! [`Reader`]. No connection leaves this crate, and it reads no clock.

pub mod backup;

mod batch;
mod checksums;
mod file;
mod high_water;
mod memory;
mod opening;
mod reserve;
mod tables;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::{Arc, OnceLock, mpsc};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{Semaphore, oneshot};
use wvm_types::{Costs, limits};

use self::{
    checksums::Suspects,
    writer::{Job, Queued},
};

pub use self::{
    batch::{Batch, Changes, Condition, Conflict, Write},
    memory::{MemoryDisk, MemoryWriter},
    reserve::Room,
    tables::{
        audit::{AUDIT_TOPIC, AuditEntry, AuditNotes, AuditProgress},
        custody::{CustodyRow, CustodySummary, ResidentProfile, ResidentRow, ResidentSummary, StoredCustody},
        dead_letters::DeadLetterRow,
        events::event_identity,
        gauges::StateRow,
        incidents::{IncidentFilter, IncidentTally},
        journal::RESTORED_ROW,
        launches::RuleLaunch,
        leases::Lease,
        losses::Loss,
        members::MemberRow,
        outbox::{Movement, OutboxChange},
        runs::{Ended, RunFilter, RunSummary, RunUpdate, Unfinished},
        tuples::{DELETIONS_KEPT, MirrorProgress, TupleChange, TupleStore, TupleWrite},
    },
};

pub struct Store {
    queue: mpsc::Sender<Job>,
    /// One permit for each batch that may wait in the queue, which is what bounds it.
    queue_places: Arc<Semaphore>,
    medium: Medium,
    shared: Arc<Shared>,
}

enum Medium {
    File(Box<file::Readers>),
    Memory(memory::Handle),
}

type OnCommit = Box<dyn Fn(&Changes) + Send + Sync>;

/// Read access to the journal. Each table's file adds its queries. A row that fails its checksum is never returned.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    db: &'a Connection,
}

/// What the readers and the writer tell each other.
#[derive(Default)]
struct Shared {
    /// Why the latest commit failed, if it did.
    commit_error: Mutex<Option<String>>,
    /// Damage to the file's structure. Once there is any, nothing more is written.
    corruption: OnceLock<String>,
    suspects: Arc<Suspects>,
    reserve: reserve::Level,
    on_commit: OnceLock<OnCommit>,
}

impl Shared {
    fn note_error(&self, why: &anyhow::Error) {
        if opening::is_corruption(why) {
            self.corruption.get_or_init(|| format!("{}: {why:#}", opening::CORRUPT));
        }
    }
}

impl Store {
    /// Gives a store, and the other end of its queue for the writer.
    fn new(medium: Medium, shared: Arc<Shared>) -> (Self, mpsc::Receiver<Job>) {
        #[expect(
            clippy::disallowed_methods,
            reason = "`queue_places` bounds it, and lets a caller wait asynchronously"
        )]
        let (queue, jobs) = mpsc::channel();
        let queue_places = Arc::new(Semaphore::new(limits::JOURNAL_QUEUE));
        (Self { queue, queue_places, medium, shared }, jobs)
    }

    /// Has `listener` called with the changes of every batch, in the order of the commits and before the batch's caller
    /// is answered, even if that caller has gone. A store has one listener.
    pub fn on_commit(&self, listener: impl Fn(&Changes) + Send + Sync + 'static) -> Result<()> {
        self.shared.on_commit.set(Box::new(listener)).ok().context("the journal has a listener already")
    }

    /// If the writer has gone, the job is dropped with its reply, which tells its caller.
    fn enqueue(&self, job: Job) {
        let _ = self.queue.send(job);
        if let Medium::Memory(memory) = &self.medium {
            memory.wake_writer();
        }
    }

    /// Applies a batch whole or not at all, and returns once it is on disk. A conflict is an error.
    pub async fn commit(&self, batch: Batch) -> Result<Changes> {
        Ok(self.try_commit(batch).await??)
    }

    /// Commits a batch that may meet a conflict, in which case none of it is applied.
    pub async fn try_commit(&self, batch: Batch) -> Result<Result<Changes, Conflict>> {
        let place = self.queue_places.clone().acquire_owned().await?;
        let (reply, answer) = oneshot::channel();
        self.enqueue(Job::Commit(Queued { batch, reply, _place: place }));
        answer.await.context("the journal has stopped")?.context("cannot write to the journal")
    }

    /// A lookup by key, which is quick enough for any thread.
    pub fn read<T>(&self, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        self.note_read(match &self.medium {
            Medium::File(readers) => readers.look_up(read),
            Medium::Memory(memory) => memory.disk.read(read),
        })
    }

    /// A read that may take a while. All its queries see the journal as it was at one moment.
    pub async fn scan<T: Send + 'static>(
        &self,
        read: impl FnOnce(Reader<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.note_read(match &self.medium {
            Medium::File(readers) => readers.scan(read).await,
            Medium::Memory(memory) => memory.disk.read(read),
        })
    }

    fn note_read<T>(&self, result: Result<T>) -> Result<T> {
        Costs::note(|costs| costs.reads += 1);
        result.inspect_err(|why| self.shared.note_error(why)).context("cannot read the journal")
    }

    /// Why the journal cannot be written, if it cannot.
    pub fn fault(&self) -> Option<String> {
        self.shared.corruption.get().cloned().or_else(|| self.shared.commit_error.lock().clone())
    }

    pub fn room(&self) -> Room {
        match &self.medium {
            Medium::File(readers) => self.shared.reserve.room(&readers.path),
            Medium::Memory(_) => Room::Ample,
        }
    }

    /// Ends when a read has met a row that fails its checksum. The next commit sets such rows aside.
    pub async fn met_damage(&self) {
        self.shared.suspects.added().await;
    }

    /// Finishes the commits that are queued, and leaves the whole journal in its one file.
    pub async fn close(&self) -> Result<()> {
        if let Medium::File(readers) = &self.medium {
            readers.close().await?;
        }
        let (reply, answer) = oneshot::channel();
        self.enqueue(Job::Close(reply));
        answer.await.context(CLOSED)?
    }
}

const CLOSED: &str = "the journal is closed";
