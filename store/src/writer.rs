//! The one thread that writes. It commits all the batches that are queued with one sync.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tracing::warn;
use wvm_types::Time;

use crate::{Batch, Changes, Conflict, Shared, batch::Transaction, checksums, high_water::HighWater, opening, reserve};

/// How long an unhurried batch may wait to share another's sync.
const UNHURRIED_WAIT: Duration = Duration::from_millis(25);

type Outcome = Result<Result<Changes, Conflict>>;

pub(crate) enum Job {
    Commit(Queued),
    Close(oneshot::Sender<Result<()>>),
}

pub(crate) struct Queued {
    pub batch: Batch,
    pub reply: oneshot::Sender<Outcome>,
    pub _place: OwnedSemaphorePermit,
}

pub(crate) struct Writer {
    db: Connection,
    path: PathBuf,
    shared: Arc<Shared>,
    high_water: HighWater,
    on_commit: Box<dyn Fn(&Changes) + Send>,
}

impl Writer {
    /// Opens the file, and records whatever it has lost since it was last open.
    pub fn open(path: &Path, now: Time, shared: Arc<Shared>, on_commit: Box<dyn Fn(&Changes) + Send>) -> Result<Self> {
        reserve::restore_log(path)?;
        let mut db = opening::writer(path, shared.suspects.clone())?;
        let high_water = HighWater::open(path)?;

        let sql_transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut transaction = Transaction::new(&sql_transaction, now);
        transaction.interrupt_audit()?;
        if let Some(reason) = high_water.check(transaction.reader().position()?) {
            transaction.note_rollback(&reason)?;
        }
        for table in checksums::TABLES.iter().filter(|_| opening::is_quick_to_check(path)) {
            transaction.set_aside_damaged(table)?;
        }
        let position = transaction.advance_position()?;
        sql_transaction.commit()?;

        high_water.set(position);
        shared.reserve.replenish(&db, path, true)?;
        Ok(Self { db, path: path.to_owned(), shared, high_water, on_commit })
    }

    pub fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        while let Ok(first) = jobs.recv() {
            let mut queued = Vec::new();
            let mut close = None;
            for job in gather(first, jobs) {
                match job {
                    Job::Commit(one) => queued.push(one),
                    Job::Close(reply) => close = Some(reply),
                }
            }
            self.commit_and_reply(queued);
            if let Some(reply) = close {
                let _ = reply.send(self.close());
                return;
            }
        }
    }

    fn commit_and_reply(&mut self, queued: Vec<Queued>) {
        let (batches, replies): (Vec<_>, Vec<_>) = queued.into_iter().map(|one| (one.batch, one.reply)).unzip();
        let committed = match self.shared.corruption.get() {
            Some(corruption) => Err(anyhow!("{corruption}")),
            None => self.commit(batches),
        };
        *self.shared.commit_error.lock() = committed.as_ref().err().map(ToString::to_string);
        match committed {
            Ok(outcomes) => {
                for (outcome, reply) in outcomes.into_iter().zip(replies) {
                    if let Ok(Ok(changes)) = &outcome {
                        (self.on_commit)(changes);
                    }
                    let _ = reply.send(outcome);
                }
            }
            Err(why) => {
                self.shared.note_error(&why);
                for reply in replies {
                    let _ = reply.send(Err(anyhow!("{why}")));
                }
            }
        }
        if self.shared.corruption.get().is_none()
            && let Err(why) = self.shared.reserve.replenish(&self.db, &self.path, false)
        {
            self.shared.note_error(&why);
        }
    }

    /// A batch that fails is rolled back alone, unless SQLite has given up the whole transaction.
    fn commit(&mut self, batches: Vec<Batch>) -> Result<Vec<Outcome>> {
        let Some(now) = batches.last().map(|batch| batch.now) else { return Ok(Vec::new()) };
        let db = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let rows_changed_before = db.total_changes();
        let mut upkeep = Transaction::new(&db, now);
        let suspects = self.shared.suspects.list();
        for table in suspects.iter().filter_map(|place| checksums::TABLES.get(*place)) {
            upkeep.set_aside_damaged(table)?;
        }
        let mut outcomes = Vec::new();
        for batch in batches {
            let outcome = apply(&db, &self.path, batch).inspect_err(|why| self.shared.note_error(why));
            match outcome {
                Err(why) if db.is_autocommit() => return Err(why),
                outcome => outcomes.push(outcome),
            }
        }
        // A commit that changes nothing needs no sync, unless it is to show that the disk works again.
        let must_write = db.total_changes() > rows_changed_before || self.shared.commit_error.lock().is_some();
        let position = must_write.then(|| upkeep.advance_position()).transpose()?;
        let upkeep_changes = upkeep.changes;
        db.commit()?;
        self.shared.suspects.clear(&suspects);
        if let Some(position) = position {
            self.high_water.set(position);
        }
        (self.on_commit)(&upkeep_changes);
        Ok(outcomes)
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

fn apply(db: &Connection, path: &Path, batch: Batch) -> Outcome {
    let free_before = batch.spares_reserve.then(|| reserve::free_bytes(db)).transpose()?;
    let mut transaction = Transaction { clock_steps: Some(batch.clock_steps), ..Transaction::new(db, batch.now) };
    let applied = transaction.atomically(|transaction| {
        transaction.apply_all(batch.writes)?;
        free_before.map_or(Ok(()), |before| reserve::check_spared(db, path, before))
    })?;
    Ok(applied.map(|()| transaction.changes))
}
