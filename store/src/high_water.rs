//! Notices a journal that has gone backwards, as when its log is lost or an old copy is put in its place.
//!
//! A small file beside the journal has the position of its latest commit. It is written after that commit's sync and is
//! not synced itself, so it may be behind the journal after a power cut, but is never ahead of a sound one.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt as _,
    path::{Path, PathBuf},
};

use tracing::debug;

/// Which journal it is, and how many commits it has had.
#[derive(Clone, Copy)]
pub struct Position {
    pub journal: i64,
    pub commits: i64,
}

pub struct HighWater {
    file: File,
    /// What the file said when it was opened.
    found: Option<Position>,
}

pub fn path(journal: &Path) -> PathBuf {
    journal.with_file_name("last-commit")
}

impl HighWater {
    pub fn open(journal: &Path) -> io::Result<Self> {
        let file = File::options().create(true).write(true).truncate(false).open(path(journal))?;
        let found = serde_json::from_slice(&fs::read(path(journal))?).ok();
        Ok(Self { file, found: found.map(|(journal, commits)| Position { journal, commits }) })
    }

    /// What has become of the journal, if it is not the one that was last written or has lost commits.
    pub fn check(&self, position: Position) -> Option<String> {
        let last = self.found?;
        if last.journal != position.journal {
            Some(format!("it was empty or another one at the start, after {} commits", last.commits))
        } else if last.commits > position.commits {
            Some(format!("it had gone back by {} commits at the start", last.commits - position.commits))
        } else {
            None
        }
    }

    /// The line is of one length, so it is written over in place and needs no room on a full disk.
    pub fn set(&self, Position { journal, commits }: Position) {
        if let Err(why) = self.file.write_all_at(format!("[{journal:20},{commits:20}]\n").as_bytes(), 0) {
            debug!("cannot note the journal's latest commit: {why}");
        }
    }
}
