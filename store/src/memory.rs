//! A journal in memory, for simulated hosts. The tables and the writes are the same as in a file.
//!
//! It has no thread. Whoever opens it decides when the queued batches are committed, or that they fail.

use std::{
    path::Path,
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::Result;
use parking_lot::Mutex;
use rusqlite::{Connection, backup::Backup};
use tokio::sync::Notify;
use wvm_types::{Incarnation, Time};

use crate::{
    Medium, Reader, Shared, Store, Write,
    batch::Transaction,
    checksums::Suspects,
    opening, reserve,
    writer::{Job, Writer, split},
};

/// What a file would hold. It outlasts the stores that are opened on it, and so a simulated crash.
#[derive(Clone)]
pub struct MemoryDisk {
    db: Arc<Mutex<Connection>>,
    suspects: Arc<Suspects>,
}

impl MemoryDisk {
    pub fn new() -> Result<Self> {
        let suspects = Arc::<Suspects>::default();
        Ok(Self { db: Arc::new(Mutex::new(opening::in_memory(suspects.clone())?)), suspects })
    }

    /// One that is in a file after all, whose write-ahead log is never folded in. A test can count the pages that are written.
    pub fn with_log(path: &Path) -> Result<Self> {
        let suspects = Arc::<Suspects>::default();
        let db = opening::writer(path, suspects.clone())?;
        db.execute_batch("PRAGMA wal_autocheckpoint = 0; PRAGMA synchronous = OFF")?;
        reserve::Level::default().replenish(&db, path, true)?;
        Ok(Self { db: Arc::new(Mutex::new(db)), suspects })
    }

    /// Empties it for another test, which is quicker than making a new one.
    pub fn erase(&self) -> Result<()> {
        opening::erase(&self.db.lock())
    }

    /// Makes it a copy of another, as a backup or its restoring does. No store may be open on it.
    pub fn copy_from(&self, other: &Self) -> Result<()> {
        Ok(Backup::new(&other.db.lock(), &mut self.db.lock())?.run_to_completion(i32::MAX, Duration::ZERO, None)?)
    }

    /// Makes it a new incarnation, with all that it has in custody in doubt. No store may be open on it.
    pub fn reincarnate(&self, incarnation: Incarnation) -> Result<()> {
        Transaction::new(&self.db.lock(), Time::default()).reincarnate(Some(incarnation)).map(drop)
    }

    /// Reads what has been committed, whether a store is open or not.
    pub fn read<T>(&self, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        read(Reader { db: &self.db.lock() })
    }

    /// Opens the journal, as a host does when it starts.
    pub fn open(&self, now: Time) -> Result<(Store, MemoryWriter)> {
        Transaction::new(&self.db.lock(), now).interrupt_audit()?;
        let handle = Handle { disk: self.clone(), queued: Arc::default() };
        let shared = Arc::new(Shared { suspects: self.suspects.clone(), ..Shared::default() });
        let (store, jobs) = Store::new(Medium::Memory(handle.clone()), shared.clone());
        Ok((store, MemoryWriter { handle, shared, jobs, taken: Vec::new() }))
    }
}

#[derive(Clone)]
pub(crate) struct Handle {
    pub disk: MemoryDisk,
    queued: Arc<Notify>,
}

impl Handle {
    pub fn wake_writer(&self) {
        self.queued.notify_one();
    }
}

/// The writer of a journal in memory. If it is dropped, what is queued is lost, as in a crash.
pub struct MemoryWriter {
    handle: Handle,
    shared: Arc<Shared>,
    jobs: mpsc::Receiver<Job>,
    /// The jobs of the next transaction.
    taken: Vec<Job>,
}

impl MemoryWriter {
    /// Waits until something is queued, and takes all that is for the next transaction.
    pub async fn take_queued(&mut self) {
        self.taken.extend(self.jobs.try_iter());
        while self.taken.is_empty() {
            self.handle.queued.notified().await;
            self.taken.extend(self.jobs.try_iter());
        }
    }

    /// The writes of the next transaction.
    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        self.taken.iter().flat_map(|job| match job {
            Job::Commit(queued) => queued.batch.writes.as_slice(),
            Job::Close(_) => &[],
        })
    }

    /// Commits what was taken, or if the disk has a `fault` fails it.
    pub fn finish(&mut self, fault: Option<anyhow::Error>) {
        let (queued, close) = split(self.taken.drain(..));
        let mut writer = Writer { db: &mut self.handle.disk.db.lock(), shared: &self.shared, file: None };
        match fault {
            Some(why) => writer.fail(&why, queued.into_iter().map(|one| one.reply).collect()),
            None => writer.commit_and_reply(queued),
        }
        if let Some(reply) = close {
            let _ = reply.send(Ok(()));
        }
    }
}
