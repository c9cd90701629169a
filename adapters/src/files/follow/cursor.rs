//! What `files.follow` remembers between calls. The caller holds it, as text.

use std::{
    fs::{File, Metadata},
    io,
    os::unix::fs::{FileExt as _, MetadataExt as _},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use serde::{Deserialize, Serialize};
use wvm_types::{Digest, is_default, to_json};

use super::{Request, names, selection::Folders};
use crate::{
    Loss,
    files::root::{escape, unescape},
};

/// How many bytes tell a file's contents from another's.
pub const MARK_BYTES: u64 = 256;
const VERSION: &str = "v2:";

/// A file, whatever it is called. Its time of birth tells it from a later file with the same inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId(pub u64, pub Option<i64>);

impl FileId {
    /// In nanoseconds since 1970, if the file system records it.
    pub fn born(self) -> Option<i64> {
        self.1
    }
}

/// A file as it was a moment ago. Times are in nanoseconds since 1970.
#[derive(Clone, Debug)]
pub struct Sighting {
    /// Resolved, and relative to the root. A file that is only held open has none.
    pub path: Option<PathBuf>,
    pub id: FileId,
    pub size: u64,
    pub modified: i64,
    /// When it was last written, renamed or deleted.
    pub changed: i64,
    pub is_deleted: bool,
}

impl Sighting {
    pub fn new(path: Option<PathBuf>, metadata: &Metadata) -> Self {
        let nanos = |seconds: i64, nanos: i64| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
        let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self {
            path,
            id: FileId(metadata.ino(), born.and_then(|since| since.as_nanos().try_into().ok())),
            size: metadata.len(),
            modified: nanos(metadata.mtime(), metadata.mtime_nsec()),
            changed: nanos(metadata.ctime(), metadata.ctime_nsec()),
            is_deleted: metadata.nlink() == 0,
        }
    }
}

/// How far one file has been read. The keys are short because a cursor is stored each time that it moves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The followed name that this file has, or had before it was rotated. It is escaped.
    #[serde(rename = "n")]
    name: String,
    /// Where the file was last seen, if that is not its name. It is escaped.
    #[serde(rename = "p", default, skip_serializing_if = "is_default")]
    path: Option<String>,
    #[serde(rename = "i")]
    pub id: FileId,
    #[serde(rename = "o")]
    pub offset: u64,
    /// The file's size and time of modification when it was last seen.
    #[serde(rename = "s")]
    pub size: u64,
    #[serde(rename = "t")]
    pub modified: i64,
    /// A digest of the bytes before [`Position::marked`]. There is none until the file has been opened.
    #[serde(rename = "m")]
    pub mark: Option<String>,
    /// Whether another file, or none, has its name now.
    #[serde(rename = "r", default, skip_serializing_if = "is_default")]
    pub is_rotated: bool,
    /// Whether it has left its folder, and can be read only while it is held open.
    #[serde(rename = "d", default, skip_serializing_if = "is_default")]
    pub is_detached: bool,
    /// Whether it has no name left anywhere.
    #[serde(rename = "x", default, skip_serializing_if = "is_default")]
    pub is_deleted: bool,
    /// Whether its writer seems to be done with it. It is then not held open, and its deletion is no loss.
    #[serde(rename = "q", default, skip_serializing_if = "is_default")]
    pub is_quiet: bool,
    /// Whether the offset is inside a line whose start has been given, cut.
    #[serde(rename = "k", default, skip_serializing_if = "is_default")]
    pub is_skipping: bool,
}

impl Position {
    /// The start of a file.
    pub fn new(name: &Path, file: &Sighting) -> Self {
        let mut position = Self {
            name: escape(name),
            path: None,
            id: file.id,
            offset: 0,
            size: file.size,
            modified: file.modified,
            mark: None,
            is_rotated: false,
            is_detached: false,
            is_deleted: false,
            is_quiet: false,
            is_skipping: false,
        };
        position.move_to(name, file);
        position
    }

    /// Notes which file it is in now, where that is, and the name that it is followed by.
    pub fn move_to(&mut self, name: &Path, file: &Sighting) {
        self.name = escape(name);
        self.id = file.id;
        self.is_detached = file.path.is_none();
        self.is_deleted = file.is_deleted;
        if let Some(path) = &file.path {
            self.path = (path != name).then(|| escape(path));
        }
    }

    pub fn name(&self) -> PathBuf {
        unescape(&self.name)
    }

    pub fn has_the_name_of(&self, other: &Self) -> bool {
        self.name == other.name
    }

    pub fn path(&self) -> PathBuf {
        unescape(self.path.as_ref().unwrap_or(&self.name))
    }

    pub fn unread_bytes(&self) -> u64 {
        self.size.saturating_sub(self.offset)
    }

    /// Whether nothing is lost when the file can no longer be read.
    pub fn is_finished(&self) -> bool {
        self.is_quiet || self.is_deleted && self.unread_bytes() == 0
    }

    /// Where the marked bytes end. That is the offset, unless too little has been read to know the file by.
    pub fn marked(&self) -> u64 {
        self.offset.max(self.size.min(MARK_BYTES))
    }

    /// Where the marked bytes begin.
    pub fn mark_start(&self) -> u64 {
        self.offset.saturating_sub(MARK_BYTES)
    }

    /// The mark of a file whose bytes from `start` on are `bytes`. There is none if they end too soon.
    pub fn mark_of(&self, bytes: &[u8], start: u64) -> Option<String> {
        let marked = bytes.get((self.mark_start() - start) as usize..(self.marked() - start) as usize)?;
        Some(Digest::of(marked).short())
    }

    /// Whether a file with these bytes from [`Position::mark_start`] on is the one that was being read, or a copy.
    pub fn fits_bytes(&self, bytes: &[u8]) -> bool {
        self.mark.is_none() || self.mark_of(bytes, self.mark_start()) == self.mark
    }

    pub fn fits(&self, file: &File) -> io::Result<bool> {
        Ok(self.fits_bytes(&read_at(file, self.mark_start(), MARK_BYTES)?))
    }
}

/// Up to `length` bytes from `offset` on.
pub fn read_at(file: &File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    let mut filled = 0;
    while filled < bytes.len() {
        match file.read_at(&mut bytes[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// It is drawn for a first cursor and kept by those that follow, and names the files held open for them.
    pub follower: u64,
    /// The fingerprint of the request. A first cursor has none.
    pub selection: String,
    /// The files of each name are in the order in which they were written.
    pub files: Vec<Position>,
}

pub enum Given {
    Current(Cursor),
    Released(ReleasedCursor),
    /// It was not sealed with this host's key.
    Foreign,
}

impl Cursor {
    pub fn new() -> Self {
        Self { follower: rand::random(), selection: String::new(), files: Vec::new() }
    }

    /// A cursor can lead to any file in a folder, so a junction must not be able to make one up.
    pub fn seal(&self, key: Digest) -> String {
        let json = String::from_utf8_lossy(&to_json(self)).into_owned();
        format!("{VERSION}{}:{json}", seal_of(&json, key))
    }

    pub fn open(text: &str, key: Digest) -> io::Result<Given> {
        let given = match text.strip_prefix(VERSION).and_then(|rest| rest.split_once(':')) {
            Some((seal, json)) if Digest::of(seal.as_bytes()) != Digest::of(seal_of(json, key).as_bytes()) => {
                Some(Given::Foreign)
            }
            Some((_, json)) => serde_json::from_str(json).ok().map(Given::Current),
            None => ReleasedCursor::parse(text).map(Given::Released),
        };
        given.ok_or_else(|| io::Error::other("the cursor is not one that `files.follow` gave"))
    }
}

fn seal_of(json: &str, key: Digest) -> String {
    Digest::of_parts(&[key.as_bytes(), json.as_bytes()]).to_string()
}

/// A cursor of release 0.1, `INODE:OFFSET:MARK`. It has no seal, so it leads only to the log and to files that have
/// the log's name with a number or a date after it.
pub struct ReleasedCursor {
    inode: u64,
    offset: u64,
    mark: String,
}

impl ReleasedCursor {
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(3, ':');
        Some(Self {
            inode: parts.next()?.parse().ok()?,
            offset: parts.next()?.parse().ok()?,
            mark: parts.next()?.into(),
        })
    }

    pub fn upgrade(
        &self,
        request: &Request<'_>,
        folders: &mut Folders<'_>,
        lost: &mut Vec<Loss>,
    ) -> io::Result<Cursor> {
        let mut cursor = Cursor::new();
        if request.pattern.is_some() {
            return Ok(cursor);
        }
        cursor.selection = request.fingerprint();
        // The log did not exist yet.
        if self.inode == 0 {
            return Ok(cursor);
        }
        let log = request.root.resolve(request.path)?;
        let mut candidates = folders.siblings(&log, |name, _| names::has_a_stamp_after(name, &log)).unwrap_or_default();
        candidates.extend(folders.sight(&log)?);
        candidates.retain(|file| self.offset <= file.size && (self.offset > 0 || file.id.0 == self.inode));
        candidates.sort_by_key(|file| (file.id.0 == self.inode, file.modified));
        for file in candidates.iter().rev() {
            let position = Position {
                offset: self.offset,
                size: self.offset,
                modified: file.modified - 1,
                mark: Some(self.mark.clone()),
                ..Position::new(request.path, file)
            };
            if position.fits(&request.root.open_to_read(&position.path())?)? {
                cursor.files.push(position);
                return Ok(cursor);
            }
        }
        lost.push(request.loss(request.path, "the file that was being read is gone", 0));
        Ok(cursor)
    }
}
