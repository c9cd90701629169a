//! The logs that are kept open between calls, so that one which is compressed, moved away or deleted can be finished.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, ErrorKind},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use wvm_types::limits;

use super::{
    cursor::{Cursor, FileId, Sighting},
    race,
};
use crate::files::root::Root;

/// How long a cursor's files stay open after its last use.
const ABANDONED: Duration = Duration::from_secs(600);

type Files = HashMap<FileId, Arc<File>>;

/// The open files of each follower.
#[derive(Default)]
pub struct OpenLogs(Mutex<HashMap<u64, Follower>>);

struct Follower {
    files: Files,
    used: Instant,
    /// Whether its first cursor was ever given back. A step that follows a log once never does that.
    has_returned: bool,
}

impl OpenLogs {
    /// Closes the files of followers that have stopped. An open file that is deleted keeps its room on the disk.
    pub fn close_abandoned(&self) {
        self.0.lock().retain(|_, follower| follower.used.elapsed() < ABANDONED);
    }
}

/// The files that one call has open.
pub struct Descriptors<'a> {
    root: &'a Root,
    all: &'a OpenLogs,
    follower: u64,
    files: Files,
    /// How many files this follower may have open.
    room: usize,
}

impl<'a> Descriptors<'a> {
    pub fn new(root: &'a Root, all: &'a OpenLogs, follower: u64) -> Self {
        // Most descriptors are left for connections and commands.
        let quarter = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |most| most as usize / 4);
        let limit = limits::OPEN_LOGS.min(quarter);
        let mut followers = all.0.lock();
        let held = |followers: &HashMap<u64, Follower>| -> usize {
            followers.iter().filter(|(id, _)| **id != follower).map(|(_, it)| it.files.len()).sum()
        };
        if held(&followers) > limit / 2 {
            followers.retain(|id, it| it.has_returned || *id == follower);
        }
        let files = followers.get(&follower).map(|it| it.files.clone()).unwrap_or_default();
        Self { root, all, follower, files, room: limit.saturating_sub(held(&followers)) }
    }

    pub fn held(&self, id: FileId) -> Option<&Arc<File>> {
        self.files.get(&id)
    }

    pub fn is_full(&self) -> bool {
        self.files.len() >= self.room
    }

    /// Opens the very file that was sighted.
    pub fn open(&mut self, sighting: &Sighting) -> io::Result<Arc<File>> {
        if let Some(file) = self.files.get(&sighting.id) {
            return Ok(file.clone());
        }
        let file = match self.root.open_to_read(sighting.path.as_ref().ok_or_else(race)?) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(race()),
            opened => Arc::new(opened?),
        };
        if Sighting::new(None, &file.metadata()?).id != sighting.id {
            return Err(race());
        }
        if !self.is_full() {
            self.files.insert(sighting.id, file.clone());
        }
        Ok(file)
    }

    /// Keeps the files of both cursors open, since the caller comes back with the earlier one if its commit fails.
    pub fn keep(mut self, before: &Cursor, after: &Cursor) {
        let positions = before.files.iter().chain(&after.files);
        let wanted: HashSet<FileId> = positions.filter(|it| !it.is_quiet).map(|it| it.id).collect();
        self.files.retain(|id, _| wanted.contains(id));
        let mut followers = self.all.0.lock();
        if self.files.is_empty() {
            followers.remove(&self.follower);
        } else {
            let has_returned = !before.selection.is_empty();
            followers.insert(self.follower, Follower { files: self.files, used: Instant::now(), has_returned });
        }
    }
}
