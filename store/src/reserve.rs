//! Room for when the disk is full. It is kept inside the journal, as free pages and as the length of the write-ahead
//! log, so that whatever is filling the disk cannot take it.
//!
//! On a full disk the oldest events are forgotten to keep half of the free pages. The last quarter is kept for cleaning.

use std::{
    fs, io,
    os::unix::fs::FileExt as _,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use anyhow::{Result, ensure};
use rusqlite::Connection;
use wvm_types::limits;

use crate::{opening::file_bytes, tables::events};

const RESERVE_BYTES: u64 = limits::RESERVE_BYTES as u64;
/// SQLite's default, which every journal's file has.
const PAGE_BYTES: u64 = 4096;
const REPLENISHED_BELOW: u64 = RESERVE_BYTES / 2;
const KEPT_FOR_CLEANING: u64 = RESERVE_BYTES / 4;
/// With less than this free a disk counts as full, since it might fill while the reserve is being written.
const FULL_BELOW: u64 = 3 * RESERVE_BYTES;
/// The file that has the log's room while the daemon is stopped. It holds no data.
const ROOM_FILE: &str = "reserve";
/// SQLite takes a log whose header is zeros for an empty one, and writes over it in place.
const LOG_HEADER_BYTES: usize = 32;
/// More than SQLite needs for the index that it makes beside the log.
const INDEX_BYTES: u64 = 128 * limits::KIB as u64;

/// How much the journal can still take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Ample,
    /// The disk is full, and the journal is living on its reserve.
    Reserve,
    /// Only the part of the reserve that is kept for cleaning is left.
    CleaningOnly,
}

/// The bytes of the journal's free pages after its latest commit.
#[derive(Default)]
pub struct Level(AtomicU64);

impl Level {
    pub fn room(&self, journal: &Path) -> Room {
        match self.0.load(Ordering::Relaxed) {
            _ if !is_disk_full(journal) => Room::Ample,
            // A launch is turned away a little before its commit would be, which would take other work with it.
            free if free < KEPT_FOR_CLEANING * 3 / 2 => Room::CleaningOnly,
            _ => Room::Reserve,
        }
    }

    /// Makes the reserve whole once half of it has been used. If the disk has no room, the oldest events make some.
    pub fn replenish(&self, db: &Connection, journal: &Path, is_starting: bool) -> Result<()> {
        let mut free = free_bytes(db)?;
        if free < REPLENISHED_BELOW || is_starting && file_bytes(&log_path(journal)) < RESERVE_BYTES {
            if is_disk_full(journal) {
                while free_bytes(db)? < REPLENISHED_BELOW && events::forget_oldest(db)? > 0 {}
            } else {
                // Each statement is a commit of its own, so the pages are really written before they are freed.
                db.execute_batch(&format!(
                    "DROP TABLE IF EXISTS reserve; CREATE TABLE reserve (room);
                     INSERT INTO reserve VALUES (zeroblob({RESERVE_BYTES})); DROP TABLE reserve"
                ))?;
            }
            free = free_bytes(db)?;
        }
        self.0.store(free, Ordering::Relaxed);
        Ok(())
    }
}

pub fn free_bytes(db: &Connection) -> Result<u64> {
    let pages: u32 = db.prepare_cached("PRAGMA freelist_count")?.query_row([], |row| row.get(0))?;
    Ok(u64::from(pages) * PAGE_BYTES)
}

/// A disk that cannot be asked does not count as full. Its writes fail by themselves.
fn is_disk_full(journal: &Path) -> bool {
    rustix::fs::statvfs(journal).is_ok_and(|disk| disk.f_bavail * disk.f_frsize < FULL_BELOW)
}

/// Fails if a batch that began with `free_before` has taken room that is kept for cleaning.
pub fn check_spared(db: &Connection, journal: &Path, free_before: u64) -> Result<()> {
    let free = free_bytes(db)?;
    ensure!(
        free >= free_before.min(KEPT_FOR_CLEANING) && free > 0 || !is_disk_full(journal),
        "the disk is full, and the journal keeps the last of its reserve for a worklet that cleans it"
    );
    Ok(())
}

pub fn log_path(journal: &Path) -> PathBuf {
    let mut path = journal.as_os_str().to_owned();
    path.push("-wal");
    path.into()
}

/// Gives the log a second name, so that its blocks stay this host's when SQLite deletes it.
pub fn keep_log_room(journal: &Path) -> io::Result<()> {
    fs::hard_link(log_path(journal), journal.with_file_name(ROOM_FILE))
}

/// Removes that second name if the log is still there, in which case it may hold commits.
pub fn release_link_to_live_log(journal: &Path) -> io::Result<()> {
    let room = journal.with_file_name(ROOM_FILE);
    if log_path(journal).exists() && room.exists() { fs::remove_file(room) } else { Ok(()) }
}

/// Turns the room that was kept at the last stop into an empty log again.
pub fn restore_log(journal: &Path) -> io::Result<()> {
    let room = journal.with_file_name(ROOM_FILE);
    if !room.exists() {
        return Ok(());
    }
    if log_path(journal).exists() || file_bytes(journal) == 0 {
        return fs::remove_file(room);
    }
    let file = fs::File::options().write(true).open(&room)?;
    if is_disk_full(journal) {
        file.set_len(file_bytes(&room).saturating_sub(INDEX_BYTES))?;
    }
    file.write_all_at(&[0; LOG_HEADER_BYTES], 0)?;
    file.sync_all()?;
    fs::rename(room, log_path(journal))
}
