//! The changes that steps have made on this host. Each shares the commit of its mark, so none is made unrecorded.

use anyhow::Result;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Capability, Digest, Name, Outcome, RunId, Time, to_json};

use super::from_json;
use crate::{Reader, batch::Transaction};

/// The topic that a commit reports as changed when it has added to this host's own log.
pub const AUDIT_TOPIC: &str = "audit";

/// One adapter call that may have altered this host.
#[derive(Clone, Serialize, Deserialize)]
pub struct AuditEntry {
    /// It is the same in every copy of the entry. It is filled in when the entry is read.
    #[serde(skip)]
    pub id: String,
    pub at: Time,
    pub host: Name,
    pub capability: Capability,
    /// An entry of release 0.1 has none.
    #[serde(default)]
    pub args: Value,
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

/// How much of one incarnation's audit log another host has.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AuditProgress {
    /// The last position that it has, and those of the entries whose outcomes it lacks.
    pub last: i64,
    pub unended: Vec<i64>,
}

impl Reader<'_> {
    /// The entries from before a time, of this host and of those whose logs it copies, the latest first.
    pub fn audit(self, host: Option<&Name>, before: Option<Time>, count: usize) -> Result<Vec<AuditEntry>> {
        let parameters = params![before.map_or(i64::MAX, Time::as_millis), host.map(Name::as_str), count as i64];
        let mut entries = Vec::new();
        for (table, order) in [("intact_audit", "position"), ("intact_audit_copies", "at")] {
            let mut select = self.db.prepare_cached(&format!(
                "SELECT json, outcome, position FROM {table} WHERE at < ?1 AND (?2 IS NULL OR json ->> 'host' = ?2)
                 ORDER BY {order} DESC LIMIT ?3"
            ))?;
            for entry in select.query_and_then(parameters, read_entry)? {
                entries.push(entry?.1);
            }
        }
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.at));
        entries.truncate(count);
        Ok(entries)
    }

    /// Up to `count` of this host's own entries that another host lacks, or lacks the outcome of.
    pub fn audit_beyond(self, progress: &AuditProgress, count: usize) -> Result<Vec<(i64, AuditEntry)>> {
        let mut select = self.db.prepare_cached(
            "SELECT json, outcome, position FROM intact_audit
             WHERE position IN (SELECT value FROM json_each(?2)) AND outcome IS NOT NULL
             UNION ALL
             SELECT * FROM (SELECT json, outcome, position FROM intact_audit WHERE position > ?1 ORDER BY position LIMIT ?3)",
        )?;
        let parameters = params![progress.last, serde_json::to_string(&progress.unended)?, count as i64];
        select.query_and_then(parameters, read_entry)?.collect()
    }

    pub fn audit_progress(self, author: &str) -> Result<AuditProgress> {
        let mut last =
            self.db.prepare_cached("SELECT coalesce(max(position), 0) FROM audit_copies WHERE author = ?")?;
        let mut unended = self.db.prepare_cached(
            "SELECT position FROM audit_copies INDEXED BY audit_copies_unended WHERE author = ? AND outcome IS NULL",
        )?;
        Ok(AuditProgress {
            last: last.query_row([author], |row| row.get(0))?,
            unended: unended.query_map([author], |row| row.get(0))?.collect::<Result<_, _>>()?,
        })
    }
}

/// Reads the columns `json`, `outcome` and `position`.
fn read_entry(row: &Row<'_>) -> Result<(i64, AuditEntry)> {
    let position = row.get(2)?;
    let mut entry = AuditEntry { outcome: from_json(row, 1)?, ..from_json(row, 0)? };
    // The ids of one host's entries sort as the entries do, even within a millisecond.
    entry.id = format!("{position:010}-{}", Digest::of(&to_json(&(&entry.host, entry.at, entry.run))).short());
    Ok((position, entry))
}

impl Transaction<'_> {
    pub fn save_audit(&mut self, custody: &str, notes: &AuditNotes) -> Result<()> {
        if !notes.begun.is_empty() || notes.outcome.is_some() {
            self.note_topic(AUDIT_TOPIC);
        }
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

    /// An entry that is here already can only gain its outcome, so a host cannot rewrite what it has said.
    pub fn copy_audit(&self, author: &str, entries: &[(i64, AuditEntry)]) -> Result<()> {
        for (position, entry) in entries {
            let outcome = entry.outcome.map(|outcome| serde_json::to_string(&outcome)).transpose()?;
            self.execute(
                "INSERT INTO audit_copies VALUES (?1, ?2, ?3, ?4, ?5, checksum(?3, ?5))
                 ON CONFLICT DO UPDATE SET outcome = coalesce(outcome, ?4)",
                params![author, position, entry.at.as_millis(), outcome, serde_json::to_string(entry)?],
            )?;
        }
        Ok(())
    }

    /// Ends every open entry. This is for the start of the daemon, when no attempt is under way.
    pub fn interrupt_audit(&self) -> Result<()> {
        let interrupted = serde_json::to_string(&Outcome::Interrupted)?;
        self.execute("UPDATE audit SET outcome = ? WHERE outcome IS NULL", [interrupted]).map(drop)
    }

    pub fn forget_audit(&self, before: Time, count: u32) -> Result<usize> {
        let own =
            "DELETE FROM audit WHERE at < ? AND position IN (SELECT position FROM audit ORDER BY position LIMIT ?)";
        let copies = "DELETE FROM audit_copies WHERE rowid IN (SELECT rowid FROM audit_copies WHERE at < ? LIMIT ?)";
        [own, copies].iter().map(|sql| self.execute(sql, params![before.as_millis(), count])).sum()
    }
}
