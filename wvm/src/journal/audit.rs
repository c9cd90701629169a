//! The changes that steps have made on this host. Each shares the commit of its mark, so none is made unrecorded.

use anyhow::Result;
use rusqlite::{Connection, params};
use wvm_types::{Outcome, Time};

use crate::protocol::Change;

/// What the next commit of a stay is to add.
#[derive(Clone, Default)]
pub struct Notes {
    pub begun: Vec<Change>,
    /// That of the attempt, if it has ended.
    pub outcome: Option<Outcome>,
}

pub fn save(db: &Connection, stay: &str, Notes { begun, outcome }: &Notes) -> Result<()> {
    for change in begun {
        let mut insert = db.prepare_cached("INSERT INTO audit (at, stay, json) VALUES (?, ?, ?)")?;
        insert.execute(params![change.at.as_millis(), stay, serde_json::to_string(change)?])?;
    }
    outcome.iter().try_for_each(|outcome| {
        let mut update = db.prepare_cached("UPDATE audit SET outcome = ? WHERE stay = ? AND outcome IS NULL")?;
        Ok(update.execute([&serde_json::to_string(outcome)?, stay]).map(drop)?)
    })
}

/// For the start of the daemon, when no attempt is under way.
pub fn interrupt(db: &Connection) -> Result<()> {
    Ok(db
        .execute("UPDATE audit SET outcome = ? WHERE outcome IS NULL", [serde_json::to_string(&Outcome::Interrupted)?])
        .map(drop)?)
}

/// The latest first, of those from before a time.
pub fn latest(db: &Connection, before: Option<Time>, count: usize) -> Result<Vec<Change>> {
    let mut select =
        db.prepare_cached("SELECT json, outcome FROM audit WHERE at < ? ORDER BY position DESC LIMIT ?")?;
    let rows = select.query_and_then(params![before.map_or(i64::MAX, Time::as_millis), count as i64], |row| {
        let outcome = row.get_ref(1)?.as_str_or_null()?.map(serde_json::from_str).transpose()?;
        Ok(Change { outcome, ..serde_json::from_str(row.get_ref(0)?.as_str()?)? })
    })?;
    rows.collect()
}

/// Forgets up to `count` from before a time, and says how many.
pub fn forget(db: &Connection, before: Time, count: u32) -> Result<usize> {
    let sql = "DELETE FROM audit WHERE at < ? AND position IN (SELECT position FROM audit ORDER BY position LIMIT ?)";
    Ok(db.execute(sql, params![before.as_millis(), count])?)
}
