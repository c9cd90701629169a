//! What the journal has lost: rows that were damaged and are set aside, and commits that have gone.

use anyhow::Result;
use rusqlite::params;
use tracing::error;
use wvm_types::{RunId, Span, Time};

use crate::{
    Reader,
    batch::Transaction,
    checksums::{CUSTODY, Table},
};

const KEPT: Span = Span::days(90);

pub struct Loss {
    /// When it was noticed.
    pub at: Time,
    pub run: Option<RunId>,
    pub reason: String,
}

impl Reader<'_> {
    /// Up to `count` of the losses that were noticed since a time, the latest first.
    pub fn losses(self, since: Time, count: usize) -> Result<Vec<Loss>> {
        let sql = "SELECT at, run, reason FROM losses WHERE at >= ? ORDER BY position DESC LIMIT ?";
        let mut select = self.db.prepare_cached(sql)?;
        let rows = select.query_and_then(params![since.as_millis(), count as i64], |row| {
            // The id may be the very part of the row that was damaged.
            let run = super::parse(row, 1).ok();
            Ok(Loss { at: Time::from_millis(row.get(0)?), run, reason: row.get(2)? })
        })?;
        rows.collect()
    }

    pub fn count_losses(self, since: Time) -> Result<u32> {
        let mut select = self.db.prepare_cached("SELECT count(*) FROM losses WHERE at >= ?")?;
        Ok(select.query_row([since.as_millis()], |row| row.get(0))?)
    }

    /// Whether a topic record has been set aside since a time.
    pub fn has_lost_records(self, since: Time) -> Result<bool> {
        let mut select = self.db.prepare_cached("SELECT 1 FROM losses WHERE source = 'mail' AND at >= ?")?;
        Ok(select.exists([since.as_millis()])?)
    }

    /// Whether this host's custody of a run was set aside, and it has not had the run since.
    pub fn has_lost_custody(self, run: RunId) -> Result<bool> {
        let mut select = self.db.prepare_cached(
            "SELECT 1 FROM losses WHERE run = ?1 AND source = 'custody' AND NOT EXISTS
                 (SELECT 1 FROM custody WHERE stay > ?1 AND stay < ?1 || '0' AND branch IS NULL AND resident IS NULL)",
        )?;
        Ok(select.exists([run.to_string()])?)
    }
}

impl Transaction<'_> {
    /// Records that the journal has gone backwards. What it has in custody may have gone on, as after a restore.
    /// Gives how many runs that puts in doubt.
    pub fn note_rollback(&self, reason: &str) -> Result<usize> {
        let in_doubt = self.reincarnate(None)?;
        let reason = format!(
            "{reason}. Whole runs and entries of the audit log may be gone. Runs now in doubt here: {in_doubt}"
        );
        let sql = "INSERT INTO losses (at, source, reason) VALUES (?, 'journal', ?)";
        self.execute(sql, params![self.now.as_millis(), reason]).map(|_| in_doubt)
    }

    pub fn set_aside_damaged(&mut self, table: &Table) -> Result<()> {
        let is_damaged = format!("checksum != checksum({})", table.columns);
        if table.name == "outbox" {
            self.count_as_dropped(&is_damaged)?;
        }
        self.set_aside(table, &is_damaged, &format!("{} failed its checksum, and was set aside", table.what))
    }

    pub fn set_aside_custody(&mut self, key: &str, reason: &str) -> Result<()> {
        let key: String = self.db.query_row("SELECT quote(?)", [key], |row| row.get(0))?;
        let reason = format!("{} was set aside, since it cannot be opened: {reason}", CUSTODY.what);
        self.set_aside(&CUSTODY, &format!("stay = {key}"), &reason)
    }

    /// Moves the rows that meet an SQL condition to the table of losses.
    fn set_aside(&mut self, Table { name, columns, run, .. }: &Table, condition: &str, reason: &str) -> Result<()> {
        let content = columns.split(", ").map(|column| format!("hex({column})")).collect::<Vec<_>>().join(", ");
        let count = self.db.execute(
            &format!(
                "INSERT INTO losses (at, source, run, reason, content)
                 SELECT ?, '{name}', {run}, ?, concat_ws(',', {content}) FROM {name} WHERE {condition}"
            ),
            params![self.now.as_millis(), reason],
        )?;
        if count == 0 {
            return Ok(());
        }
        error!(count, "the journal has lost data: {reason}");
        self.db.execute(&format!("DELETE FROM {name} WHERE {condition}"), [])?;
        self.mend_references()
    }

    /// Removes what pointed at the rows that have gone. A parked run is woken, and so writes its update again.
    fn mend_references(&mut self) -> Result<()> {
        let unparked = self.db.execute("DELETE FROM parked WHERE stay NOT IN (SELECT stay FROM custody)", [])?;
        self.changes.parked -= unparked as isize;
        // A trail with a page missing is of no use, and a run that is in memory writes its pages again if it finds none.
        for table in ["news", "pages"] {
            let sql =
                format!("DELETE FROM {table} WHERE run IN (SELECT run FROM losses WHERE source = 'pages' AND at = ?)");
            self.db.execute(&sql, [self.now.as_millis()])?;
        }
        self.db.execute_batch(
            "DELETE FROM waits WHERE stay NOT IN (SELECT stay FROM custody);
             DELETE FROM runs WHERE id NOT IN (SELECT run FROM news) AND id NOT IN (SELECT run FROM custody);
             UPDATE parked SET wake = 0
                 WHERE stay IN (SELECT stay FROM custody WHERE run IN (SELECT run FROM losses WHERE run IS NOT NULL))",
        )?;
        self.changes.is_due_sooner = true;
        Ok(())
    }

    pub fn forget_losses(&self) -> Result<usize> {
        self.execute("DELETE FROM losses WHERE at < ?", [(self.now - KEPT).as_millis()])
    }
}
