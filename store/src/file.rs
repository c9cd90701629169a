//! A journal in a file: the one thread that writes it, and its two reading connections.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use rusqlite::{Connection, TransactionBehavior};
use tracing::{error, warn};
use wvm_types::Time;

use crate::{
    CLOSED, Medium, Reader, Shared, Store,
    batch::Transaction,
    checksums,
    high_water::HighWater,
    opening, reserve,
    writer::{Job, Writer, split},
};

/// How long an unhurried batch may wait to share another's sync.
const UNHURRIED_WAIT: Duration = Duration::from_millis(25);

impl Store {
    /// Opens or creates a journal's file.
    pub fn open(path: &Path, now: Time) -> Result<Self> {
        let open = || {
            let shared = Arc::<Shared>::default();
            let thread = WritingThread::open(path, now, shared.clone())?;
            let readers = Readers {
                path: path.to_owned(),
                lookups: Mutex::new(Some(opening::reader(path, shared.suspects.clone())?)),
                scans: Arc::new(Mutex::new(Some(opening::reader(path, shared.suspects.clone())?))),
            };
            let (store, jobs) = Self::new(Medium::File(Box::new(readers)), shared.clone());
            std::thread::Builder::new().name("journal".into()).spawn(move || {
                if catch_unwind(AssertUnwindSafe(|| thread.run(&jobs))).is_err() {
                    *shared.commit_error.lock() = Some("its writer has died: restart the daemon".into());
                }
            })?;
            anyhow::Ok(store)
        };
        open().with_context(|| format!("cannot open the journal {}", path.display()))
    }
}

/// Both connections are `None` once the store is closed.
pub(crate) struct Readers {
    pub path: PathBuf,
    lookups: Mutex<Option<Connection>>,
    scans: Arc<Mutex<Option<Connection>>>,
}

impl Readers {
    pub fn look_up<T>(&self, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        read(Reader { db: self.lookups.lock().as_ref().context(CLOSED)? })
    }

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
        tokio::task::spawn_blocking(scan).await?
    }

    pub async fn close(&self) -> Result<()> {
        self.lookups.lock().take();
        let scans = self.scans.clone();
        Ok(tokio::task::spawn_blocking(move || drop(scans.lock().take())).await?)
    }
}

struct WritingThread {
    db: Connection,
    path: PathBuf,
    shared: Arc<Shared>,
    high_water: HighWater,
}

impl WritingThread {
    /// Opens the file, and records whatever it has lost since it was last open.
    fn open(path: &Path, now: Time, shared: Arc<Shared>) -> Result<Self> {
        reserve::restore_log(path)?;
        let mut db = opening::writer(path, shared.suspects.clone())?;
        let high_water = HighWater::open(path)?;

        let sql_transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut transaction = Transaction::new(&sql_transaction, now);
        transaction.interrupt_audit()?;
        if let Some(reason) = high_water.check(transaction.reader().position()?) {
            let in_doubt = transaction.note_rollback(&reason)?;
            error!(in_doubt, "the journal has lost data: {reason}");
        }
        for table in checksums::TABLES.iter().filter(|_| opening::is_quick_to_check(path)) {
            transaction.set_aside_damaged(table)?;
        }
        let position = transaction.advance_position()?;
        sql_transaction.commit()?;

        high_water.set(position);
        shared.reserve.replenish(&db, path, true)?;
        Ok(Self { db, path: path.to_owned(), shared, high_water })
    }

    fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        while let Ok(first) = jobs.recv() {
            let (queued, close) = split(gather(first, jobs));
            let file = Some((self.path.as_path(), &self.high_water));
            Writer { db: &mut self.db, shared: &self.shared, file }.commit_and_reply(queued);
            if self.shared.corruption.get().is_none()
                && let Err(why) = self.shared.reserve.replenish(&self.db, &self.path, false)
            {
                self.shared.note_error(&why);
            }
            if let Some(reply) = close {
                let _ = reply.send(self.close());
                return;
            }
        }
    }

    fn close(self) -> Result<()> {
        if self.shared.corruption.get().is_some() {
            return Ok(());
        }
        if let Err(why) = reserve::keep_log_room(&self.path) {
            warn!("the room of the journal's log is not kept until the next start: {why}");
        }
        let closed = opening::close(self.db);
        reserve::release_link_to_live_log(&self.path)?;
        closed
    }
}

/// The first job and all that are queued behind it. Unhurried batches wait a moment for company.
fn gather(first: Job, jobs: &mpsc::Receiver<Job>) -> Vec<Job> {
    let until = Instant::now() + UNHURRIED_WAIT;
    let mut gathered = vec![first];
    while matches!(gathered.last(), Some(Job::Commit(one)) if one.batch.is_unhurried)
        && let Ok(next) = jobs.recv_timeout(until.saturating_duration_since(Instant::now()))
    {
        gathered.push(next);
    }
    gathered.extend(jobs.try_iter());
    gathered
}
