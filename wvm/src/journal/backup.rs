//! Copies of a journal.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use rusqlite::{Connection, config::DbConfig};

use super::opening;

/// Writes the journal as it is at one moment, while the daemon goes on.
pub fn copy(journal: &Path, to: &Path) -> Result<()> {
    let db = opening::reader(journal)?;
    let verdict: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "it is damaged: {verdict}");
    db.execute("VACUUM INTO ?", [to.to_str().context("the path is not UTF-8")?])?;
    Ok(std::fs::File::open(to)?.sync_all()?)
}

/// Puts all that a copy has in custody in doubt, and says how much that is.
pub fn doubt(copy: &Path) -> Result<usize> {
    let db = opening::writer(copy)?;
    // The file is moved afterwards, without its log.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    db.execute_batch("DELETE FROM parked; DELETE FROM waits; DELETE FROM restored")?;
    Ok(db.execute("INSERT INTO restored SELECT stay FROM custody", [])?)
}

pub fn is_restored(db: &Connection, stay: &str) -> Result<bool> {
    Ok(db.prepare_cached("SELECT 1 FROM restored WHERE stay = ?")?.exists([stay])?)
}

pub fn clear(db: &Connection, stay: &str) -> Result<()> {
    Ok(db.execute("DELETE FROM restored WHERE stay = ?", [stay]).map(drop)?)
}
