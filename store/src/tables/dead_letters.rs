//! The events that no schema took. Past the limits, the oldest go.

use anyhow::Result;
use rusqlite::params;
use serde::{Deserialize, Serialize};
use wvm_schemas::Rejection;
use wvm_types::{Event, Name, Time, limits};

use super::from_json;
use crate::{Reader, batch::Transaction, event_identity};

#[derive(Clone, Serialize, Deserialize)]
pub struct DeadLetterRow {
    /// The event as it was sent.
    pub event: Event,
    #[serde(flatten)]
    pub rejection: Rejection,
    /// When it was last tried.
    pub at: Time,
    /// The gauge and the probe that gave it.
    pub probe: Option<(Name, Name)>,
}

impl Reader<'_> {
    /// The positions of all dead letters, or of those of one type, the oldest first.
    pub fn dead_letter_positions(self, kind: Option<&str>) -> Result<Vec<i64>> {
        let sql = "SELECT position FROM dead_letters WHERE ?1 IS NULL OR type = ?1 ORDER BY position";
        Ok(self.db.prepare_cached(sql)?.query_map([kind], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    pub fn dead_letters(self, positions: &[i64]) -> Result<Vec<DeadLetterRow>> {
        let mut select = self.db.prepare_cached(
            "SELECT json FROM intact_dead_letters WHERE position IN (SELECT value FROM json_each(?)) ORDER BY position",
        )?;
        select.query_and_then([serde_json::to_string(positions)?], |row| from_json(row, 0))?.collect()
    }
}

impl Transaction<'_> {
    /// A dead letter that is there already keeps its position.
    pub fn save_dead_letters(&self, letters: &[DeadLetterRow]) -> Result<()> {
        if letters.is_empty() {
            return Ok(());
        }
        for letter in letters {
            self.execute(
                "INSERT INTO dead_letters (identity, type, total, json, checksum)
                 VALUES (?1, ?2, octet_length(?3) + (SELECT coalesce(max(total), 0) FROM dead_letters), ?3, checksum(?1, ?3))
                 ON CONFLICT (identity) DO UPDATE SET json = ?3, checksum = excluded.checksum",
                params![event_identity(&letter.event), letter.event.kind, serde_json::to_string(letter)?],
            )?;
        }
        for (column, most) in [("position", limits::DEAD_LETTERS), ("total", limits::DEAD_LETTER_BYTES)] {
            let sql =
                format!("DELETE FROM dead_letters WHERE {column} <= (SELECT max({column}) FROM dead_letters) - ?");
            self.execute(&sql, [most as i64])?;
        }
        Ok(())
    }

    pub fn remove_dead_letters(&self, identities: &[String]) -> Result<()> {
        for identity in identities {
            self.execute("DELETE FROM dead_letters WHERE identity = ?", [identity])?;
        }
        Ok(())
    }
}
