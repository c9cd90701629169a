//! Commits all the batches that are queued in one transaction, and so with one sync.

use std::path::Path;

use anyhow::{Result, anyhow};
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use wvm_types::Costs;

use crate::{
    Batch, Changes, Conflict, Shared,
    batch::Transaction,
    checksums,
    high_water::{HighWater, Position},
    reserve,
};

type Outcome = Result<Result<Changes, Conflict>>;

pub(crate) enum Job {
    Commit(Queued),
    Close(CloseReply),
}

pub(crate) type CloseReply = oneshot::Sender<Result<()>>;

pub(crate) struct Queued {
    pub batch: Batch,
    pub reply: oneshot::Sender<Outcome>,
    pub _place: OwnedSemaphorePermit,
}

/// Parts the batches among some jobs from a request to close.
pub(crate) fn split(jobs: impl IntoIterator<Item = Job>) -> (Vec<Queued>, Option<CloseReply>) {
    let mut queued = Vec::new();
    let mut close = None;
    for job in jobs {
        match job {
            Job::Commit(one) => queued.push(one),
            Job::Close(reply) => close = Some(reply),
        }
    }
    (queued, close)
}

pub(crate) struct Writer<'a> {
    pub db: &'a mut Connection,
    pub shared: &'a Shared,
    /// The journal's path and the note of its latest commit, unless it is in memory.
    pub file: Option<(&'a Path, &'a HighWater)>,
}

impl Writer<'_> {
    pub fn commit_and_reply(&mut self, queued: Vec<Queued>) {
        let (batches, replies): (Vec<_>, Vec<_>) = queued.into_iter().map(|one| (one.batch, one.reply)).unzip();
        let committed = match self.shared.corruption.get() {
            Some(corruption) => Err(anyhow!("{corruption}")),
            None => self.commit(batches),
        };
        let (outcomes, position) = match committed {
            Ok(committed) => committed,
            Err(why) => return self.fail(&why, replies),
        };
        *self.shared.commit_error.lock() = None;
        for (outcome, reply) in outcomes.into_iter().zip(replies) {
            if let Ok(Ok(changes)) = &outcome {
                self.announce(changes);
            }
            let _ = reply.send(outcome);
        }
        if let Some(((_, high_water), position)) = self.file.zip(position) {
            high_water.set(position);
        }
    }

    /// Tells the callers of some batches that their transaction has failed.
    pub fn fail(&self, why: &anyhow::Error, replies: Vec<oneshot::Sender<Outcome>>) {
        *self.shared.commit_error.lock() = Some(why.to_string());
        self.shared.note_error(why);
        for reply in replies {
            let _ = reply.send(Err(anyhow!("{why}")));
        }
    }

    fn announce(&self, changes: &Changes) {
        if let Some(listener) = self.shared.on_commit.get() {
            listener(changes);
        }
    }

    /// A batch that fails is rolled back alone, unless SQLite has given up the whole transaction. The position is the
    /// journal's new one, if anything was written.
    fn commit(&mut self, batches: Vec<Batch>) -> Result<(Vec<Outcome>, Option<Position>)> {
        let Some(now) = batches.last().map(|batch| batch.now) else { return Ok((Vec::new(), None)) };
        let db = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let rows_changed_before = db.total_changes();
        let mut upkeep = Transaction::new(&db, now);
        let suspects = self.shared.suspects.list();
        for table in suspects.iter().filter_map(|place| checksums::TABLES.get(*place)) {
            upkeep.set_aside_damaged(table)?;
        }
        let path = self.file.map(|(path, _)| path);
        let mut outcomes = Vec::new();
        for batch in batches {
            match apply(&db, path, batch).inspect_err(|why| self.shared.note_error(why)) {
                Err(why) if db.is_autocommit() => return Err(why),
                outcome => outcomes.push(outcome),
            }
        }
        // A commit that changes nothing needs no sync, unless it is to show that the disk works again.
        let must_write = db.total_changes() > rows_changed_before || self.shared.commit_error.lock().is_some();
        let position = must_write.then(|| upkeep.advance_position()).transpose()?;
        let upkeep_changes = upkeep.changes;
        db.commit()?;
        Costs::note(|costs| costs.commits += usize::from(must_write));
        if !suspects.is_empty() {
            self.shared.suspects.clear(&suspects);
            self.announce(&upkeep_changes);
        }
        Ok((outcomes, position))
    }
}

fn apply(db: &Connection, path: Option<&Path>, batch: Batch) -> Outcome {
    let spared = path.filter(|_| batch.spares_reserve);
    let free_before = spared.map(|_| reserve::free_bytes(db)).transpose()?;
    let mut transaction = Transaction { clock_steps: Some(batch.clock_steps), ..Transaction::new(db, batch.now) };
    let applied = transaction.atomically(|transaction| {
        transaction.apply_all(batch.writes)?;
        spared.zip(free_before).map_or(Ok(()), |(path, before)| reserve::check_spared(db, path, before))
    })?;
    Ok(applied.map(|()| transaction.changes))
}
