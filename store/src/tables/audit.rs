//! The changes that steps have made on this host. Each shares the commit of its mark, so none is made unrecorded.

use anyhow::Result;
use rusqlite::params;
use serde::{Deserialize, Serialize};
use wvm_types::{Capability, Name, Outcome, RunId, Time};

use super::from_json;
use crate::{Reader, batch::Transaction};

/// One adapter call that may have altered this host.
#[derive(Clone, Serialize, Deserialize)]
pub struct AuditEntry {
    pub at: Time,
    pub host: Name,
    pub capability: Capability,
    pub run: RunId,
    pub worklet: Name,
    pub step: String,
    pub undo: bool,
    pub signer: Name,
    /// The gauge and the rule that launched the run.
    pub rule: Option<String>,
    /// The outcome of the attempt, once that has ended.
    pub outcome: Option<Outcome>,
}

/// What the next commit of a custody is to add to the audit log.
#[derive(Clone, Default)]
pub struct AuditNotes {
    pub begun: Vec<AuditEntry>,
    /// The outcome of the attempt, if that has ended.
    pub outcome: Option<Outcome>,
}

impl Reader<'_> {
    /// The entries from before a time, the latest first.
    pub fn audit(self, before: Option<Time>, count: usize) -> Result<Vec<AuditEntry>> {
        let sql = "SELECT json, outcome FROM intact_audit WHERE at < ? ORDER BY position DESC LIMIT ?";
        let mut select = self.db.prepare_cached(sql)?;
        let rows = select.query_and_then(params![before.map_or(i64::MAX, Time::as_millis), count as i64], |row| {
            Ok(AuditEntry { outcome: from_json(row, 1)?, ..from_json(row, 0)? })
        })?;
        rows.collect()
    }
}

impl Transaction<'_> {
    pub fn save_audit(&self, custody: &str, notes: &AuditNotes) -> Result<()> {
        for entry in &notes.begun {
            self.execute(
                "INSERT INTO audit (at, stay, json, checksum) VALUES (?1, ?2, ?3, checksum(?1, ?3))",
                params![entry.at.as_millis(), custody, serde_json::to_string(entry)?],
            )?;
        }
        if let Some(outcome) = notes.outcome {
            let sql = "UPDATE audit SET outcome = ? WHERE stay = ? AND outcome IS NULL";
            self.execute(sql, [&serde_json::to_string(&outcome)?, custody])?;
        }
        Ok(())
    }

    /// Ends every open entry. This is for the start of the daemon, when no attempt is under way.
    pub fn interrupt_audit(&self) -> Result<()> {
        let interrupted = serde_json::to_string(&Outcome::Interrupted)?;
        self.execute("UPDATE audit SET outcome = ? WHERE outcome IS NULL", [interrupted]).map(drop)
    }

    pub fn forget_audit(&self, before: Time, count: u32) -> Result<usize> {
        self.execute(
            "DELETE FROM audit WHERE at < ? AND position IN (SELECT position FROM audit ORDER BY position LIMIT ?)",
            params![before.as_millis(), count],
        )
    }
}
