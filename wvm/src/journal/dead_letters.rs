//! The events that no schema took. Past the limits, the oldest go.

use anyhow::Result;
use rusqlite::{Connection, params};
use wvm_types::limits;

use super::events::identity;
use crate::protocol::DeadLetter;

/// One that is there already keeps its place.
pub fn save(db: &Connection, letters: &[DeadLetter]) -> Result<()> {
    let mut put = db.prepare_cached(
        "INSERT INTO dead_letters (identity, type, total, json)
         VALUES (?1, ?2, octet_length(?3) + (SELECT coalesce(max(total), 0) FROM dead_letters), ?3)
         ON CONFLICT (identity) DO UPDATE SET json = ?3",
    )?;
    for letter in letters {
        put.execute(params![identity(&letter.event), letter.event.kind, serde_json::to_string(letter)?])?;
    }
    if !letters.is_empty() {
        for (column, most) in [("position", limits::DEAD_LETTERS), ("total", limits::DEAD_LETTER_BYTES)] {
            let sql =
                format!("DELETE FROM dead_letters WHERE {column} <= (SELECT max({column}) FROM dead_letters) - ?");
            db.prepare_cached(&sql)?.execute([most as i64])?;
        }
    }
    Ok(())
}

pub fn remove(db: &Connection, identities: &[String]) -> Result<()> {
    let mut remove = db.prepare_cached("DELETE FROM dead_letters WHERE identity = ?")?;
    identities.iter().try_for_each(|identity| Ok(remove.execute([identity]).map(drop)?))
}

/// The places of all, or of those of a type, the oldest first.
pub fn positions(db: &Connection, kind: Option<&str>) -> Result<Vec<i64>> {
    let mut select =
        db.prepare_cached("SELECT position FROM dead_letters WHERE ?1 IS NULL OR type = ?1 ORDER BY position")?;
    Ok(select.query_map([kind], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

pub fn load(db: &Connection, positions: &[i64]) -> Result<Vec<DeadLetter>> {
    let mut select = db.prepare_cached(
        "SELECT json FROM dead_letters WHERE position IN (SELECT value FROM json_each(?)) ORDER BY position",
    )?;
    select
        .query_and_then([serde_json::to_string(positions)?], |row| {
            Ok(serde_json::from_str(row.get_ref(0)?.as_str()?)?)
        })?
        .collect()
}
