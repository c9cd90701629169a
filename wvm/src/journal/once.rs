//! Things that may happen only once, each with the answer that it got.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension as _, params};
use wvm_types::Time;

pub fn answer(db: &Connection, key: &str) -> Result<Option<Vec<u8>>> {
    Ok(db.prepare_cached("SELECT answer FROM once WHERE key = ?")?.query_row([key], |row| row.get(0)).optional()?)
}

/// Records the answer for `key`. If it has one already, that stands and is returned.
pub fn settle(db: &Connection, key: &str, new: &[u8], keep_until: Time) -> Result<Option<Vec<u8>>> {
    let mut insert = db.prepare_cached("INSERT OR IGNORE INTO once VALUES (?, ?, ?)")?;
    if insert.execute(params![key, new, keep_until.as_millis()])? == 1 { Ok(None) } else { answer(db, key) }
}

pub fn remove(db: &Connection, key: &str) -> Result<()> {
    Ok(db.prepare_cached("DELETE FROM once WHERE key = ?")?.execute([key]).map(drop)?)
}

/// Forgets up to `count` whose time has passed, and says how many.
pub fn forget(db: &Connection, now: Time, count: u32) -> Result<usize> {
    let sql = "DELETE FROM once WHERE key IN (SELECT key FROM once WHERE keep_until < ? LIMIT ?)";
    Ok(db.execute(sql, params![now.as_millis(), count])?)
}
