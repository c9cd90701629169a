//! Room for when the disk is full. It is kept inside the journal, as free pages and as the length of the write-ahead
//! log, so that whatever is filling the disk cannot take it.

use std::{fs, path::Path};

use anyhow::Result;
use rusqlite::Connection;
use wvm_types::limits::RESERVE_BYTES;

use super::events;

/// With less than this free, the disk might fill while the reserve is being written.
const ELBOW_ROOM: u64 = 3 * RESERVE_BYTES as u64;

pub fn log_bytes(journal: &Path) -> u64 {
    fs::metadata(format!("{}-wal", journal.display())).map_or(0, |it| it.len())
}

fn is_low(db: &Connection) -> Result<bool> {
    let number = |pragma| db.prepare_cached(pragma)?.query_row([], |row| row.get::<_, u32>(0));
    Ok(number("PRAGMA freelist_count")? as usize * (number("PRAGMA page_size")? as usize) < RESERVE_BYTES / 2)
}

/// Makes the reserve whole once half of it has been used. If the disk has no room, the oldest events make some.
pub fn replenish(db: &Connection, journal: &Path, is_starting: bool) -> Result<()> {
    if !(is_low(db)? || is_starting && log_bytes(journal) < RESERVE_BYTES as u64) {
        return Ok(());
    }
    let disk = rustix::fs::statvfs(journal)?;
    if disk.f_bavail * disk.f_frsize < ELBOW_ROOM {
        while is_low(db)? && events::forget_oldest(db)? > 0 {}
        return Ok(());
    }
    // Each statement is a commit of its own, so the pages are really written before they are freed.
    Ok(db.execute_batch(&format!(
        "DROP TABLE IF EXISTS reserve; CREATE TABLE reserve (room);
         INSERT INTO reserve VALUES (zeroblob({RESERVE_BYTES})); DROP TABLE reserve"
    ))?)
}
