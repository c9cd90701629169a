//! Works out what has become of each file in a cursor, which files are new, and what can no longer be read.
//!
//! Rotation deletes the oldest file first. So while the file that was being read is still there, under any name or
//! as a copy, every later file is there too. Once it is gone, later ones may have come and gone unseen, and that is
//! reported as a loss unless the times of the files rule it out.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs, io,
    os::fd::AsRawFd as _,
    path::{Path, PathBuf},
};

use wvm_types::limits;

use super::{
    Request,
    cursor::{Cursor, FileId, MARK_BYTES, Position, Sighting, read_at},
    is_race, names,
    open_logs::Descriptors,
    race,
    selection::{Folders, Live, Selection},
};
use crate::{Loss, Skipped};

/// Two files that begin with this many bytes in common are taken for a file and its copy, whatever they are called.
const TELLING_BYTES: u64 = 64;
/// A compressed file with anything in it is larger than this.
const EMPTY_ARCHIVE_BYTES: u64 = 40;

pub struct Tracked {
    pub position: Position,
    /// There is none if the file cannot be read for now.
    pub file: Option<Sighting>,
}

#[derive(Default)]
pub struct Tracking {
    pub files: Vec<Tracked>,
    pub lost: Vec<Loss>,
    pub skipped: Vec<Skipped>,
    /// Whether a file was not where it had been, so that the result rests on the listing of a folder.
    pub has_searched: bool,
}

/// What has become of a file since the last call.
enum Fate {
    /// It has a followed name, or cannot be looked at for now.
    Live,
    /// It was renamed or copied within its folder.
    Rotated,
    /// It has left its folder, and is held open.
    Detached(Sighting),
    /// The text says how.
    Gone(&'static str),
}

pub struct Tracker<'a, 'r> {
    request: &'a Request<'r>,
    selection: &'a Selection,
    folders: &'a mut Folders<'r>,
    descriptors: &'a mut Descriptors<'r>,
    live: HashMap<FileId, &'a Live>,
    /// The files that have a position already.
    claimed: HashSet<FileId>,
    tracking: Tracking,
}

impl<'a, 'r> Tracker<'a, 'r> {
    pub fn new(
        request: &'a Request<'r>,
        selection: &'a Selection,
        folders: &'a mut Folders<'r>,
        descriptors: &'a mut Descriptors<'r>,
    ) -> Self {
        let (live, claimed, tracking) = Default::default();
        Self { request, selection, folders, descriptors, live, claimed, tracking }
    }

    pub fn track(mut self, before: &Cursor) -> io::Result<Tracking> {
        self.live = live_files(self.selection, before);
        let is_new_selection = before.selection != self.request.fingerprint();
        let is_selected = |position: &&Position| self.live.contains_key(&position.id);
        let positions: Vec<&Position> = before.files.iter().filter(|it| !is_new_selection || is_selected(it)).collect();
        self.claimed = positions.iter().map(|position| position.id).collect();
        let mut newest = BTreeMap::new();
        for position in positions {
            newest.insert(position.name(), (position, self.locate(position)?));
        }
        for (name, (position, fate)) in newest {
            self.find_later_files(&name, position, &fate)?;
        }
        for Live { name, file } in &self.selection.live {
            if self.live.contains_key(&file.id) && self.claimed.insert(file.id) {
                self.add(name, file, is_new_selection)?;
            }
        }
        self.forget_the_oldest();
        Ok(self.tracking)
    }

    /// Carries a position over to wherever its contents are now. A file that cannot be looked at keeps its position.
    fn locate(&mut self, position: &Position) -> io::Result<Fate> {
        match self.try_to_locate(position) {
            Err(error) if !is_race(&error) => {
                self.claimed.insert(position.id);
                self.tracking.skipped.push(self.request.skip(&position.name(), &error));
                self.tracking.files.push(Tracked { position: position.clone(), file: None });
                Ok(Fate::Live)
            }
            fate => fate,
        }
    }

    fn try_to_locate(&mut self, position: &Position) -> io::Result<Fate> {
        let named = self.find_by_identity(position)?;
        if let Some(file) = &named
            && self.carry_over(position, file)?
        {
            return Ok(if self.live.contains_key(&file.id) { Fate::Live } else { Fate::Rotated });
        }
        self.tracking.has_searched = true;
        if named.is_some() {
            // It was truncated, so whatever it has now is new.
            self.claimed.remove(&position.id);
        } else if self.is_rewritten(position)? {
            return Ok(Fate::Live);
        } else if let Some(held) = self.descriptors.held(position.id) {
            let file = Sighting::new(None, &held.metadata()?);
            if self.carry_over(position, &file)? {
                return Ok(Fate::Detached(file));
            }
        }
        if !position.is_finished() && self.find_copy(position)? {
            return Ok(Fate::Rotated);
        }
        let how = match named {
            Some(_) => "it was truncated, and no copy of it is beside it",
            None => "it was deleted, compressed or moved away while it was not held open",
        };
        if !position.is_finished() {
            self.lose(position, format!("{how}, so its last lines may not have been read"), position.unread_bytes());
        }
        Ok(Fate::Gone(how))
    }

    fn find_by_identity(&mut self, position: &Position) -> io::Result<Option<Sighting>> {
        if let Some(live) = self.live.get(&position.id) {
            return Ok(Some(live.file.clone()));
        }
        if position.is_detached {
            return Ok(None);
        }
        let path = position.path();
        let is_it = |file: &Sighting| file.id == position.id;
        if let Some(file) = self.folders.sight(&path)?.filter(is_it) {
            return Ok(Some(file));
        }
        self.tracking.has_searched = true;
        if let Some(file) = self.siblings(&path, |_, inode| inode == position.id.0)?.into_iter().find(is_it) {
            return Ok(Some(file));
        }
        // Some file systems list other inodes than their files have.
        Ok(self.siblings(&path, |_, _| true)?.into_iter().find(is_it))
    }

    /// A daemon may be allowed to read a log and not to list its folder.
    fn siblings(&mut self, path: &Path, is_wanted: impl Fn(&Path, u64) -> bool) -> io::Result<Vec<Sighting>> {
        match self.folders.siblings(path, is_wanted) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(Vec::new()),
            found => found,
        }
    }

    /// Goes on in `file`, if it still has what was being read. Says whether it has.
    fn carry_over(&mut self, before: &Position, file: &Sighting) -> io::Result<bool> {
        let mut position = before.clone();
        let has_changed = (file.id, file.size, file.modified) != (before.id, before.size, before.modified);
        if has_changed || before.mark.is_none() {
            let bytes = read_at(&*self.descriptors.open(file)?, before.mark_start(), MARK_BYTES)?;
            if file.size < before.size || !before.fits_bytes(&bytes) {
                return Ok(false);
            }
            position.size = file.size;
            position.modified = file.modified;
            position.mark = Some(position.mark_of(&bytes, before.mark_start()).ok_or_else(race)?);
            position.is_quiet = false;
        } else if !before.is_quiet && !self.descriptors.is_full() {
            self.descriptors.open(file)?;
        }
        let live = self.live.get(&file.id);
        position.is_rotated = live.is_none();
        position.move_to(&live.map_or_else(|| before.name(), |live| live.name.clone()), file);
        self.claimed.insert(file.id);
        self.tracking.files.push(Tracked { position, file: Some(file.clone()) });
        Ok(true)
    }

    fn live_file(&self, name: &Path) -> Option<&'a Sighting> {
        self.live.values().find(|live| live.name == name).map(|live| &live.file)
    }

    /// Whether the log was replaced by a copy of itself, as an editor or rsync replaces it.
    fn is_rewritten(&mut self, position: &Position) -> io::Result<bool> {
        let successor = self.live_file(&position.name()).filter(|file| !self.claimed.contains(&file.id));
        match successor {
            Some(file) if !position.is_rotated && is_telling(position) => self.carry_over(position, file),
            _ => Ok(false),
        }
    }

    /// Goes on in a copy that was made since the file was last seen. Says whether there is one.
    fn find_copy(&mut self, position: &Position) -> io::Result<bool> {
        if position.mark.is_none() || position.size == 0 {
            return Ok(false);
        }
        let path = position.path();
        let mut copies = self.siblings(&path, |name, _| {
            !names::is_compressed(name) && (is_telling(position) || names::may_be_a_rotation_of(name, &path))
        })?;
        copies.retain(|file| {
            let is_fresh = file.size >= position.size && file.modified >= position.modified;
            is_fresh && file.id != position.id && !self.claimed.contains(&file.id)
        });
        copies.sort_by_key(|file| file.modified);
        for copy in &copies {
            match self.carry_over(position, copy) {
                Ok(true) => return Ok(true),
                Err(error) if is_race(&error) => return Err(error),
                // A neighbour that cannot be opened is of no use, whatever it is.
                Ok(false) | Err(_) => {}
            }
        }
        Ok(false)
    }

    /// Adds the files that had a name and were rotated between two calls. `last` is the newest that was known.
    fn find_later_files(&mut self, name: &Path, last: &Position, fate: &Fate) -> io::Result<()> {
        let now_at = self.tracking.files.iter().rfind(|it| it.position.has_the_name_of(last));
        let now_at = now_at.and_then(|it| it.file.clone());
        // An empty file has no contents that could show that it was truncated.
        let may_be_truncated = last.size == 0 && now_at.as_ref().is_some_and(|file| file.modified != last.modified);
        let is_live = matches!(fate, Fate::Live);
        if is_live && !may_be_truncated {
            return Ok(());
        }
        let live = self.live_file(name);
        let log = live.and_then(|file| file.path.clone()).unwrap_or_else(|| name.to_owned());
        let path = last.path();
        // What the last file is called, now that it is not the live one, shows how this log names its old files.
        let renamed = now_at.as_ref().and_then(|file| file.path.clone()).or(Some(path.clone())).filter(|it| *it != log);
        let mut relatives = self.siblings(&path, |other, _| {
            let plain = if names::is_compressed(other) { other.with_extension("") } else { other.to_owned() };
            [&log, &path].iter().any(|log| names::is_a_rotation_of(&plain, log))
                || renamed.as_ref().is_some_and(|renamed| names::differ_only_in_numbers(&plain, renamed))
        })?;
        let has_older = relatives.iter().any(|file| file.modified <= last.modified || self.claimed.contains(&file.id));
        relatives.retain(|file| {
            let is_later = file.modified > last.modified && file.id.born() >= last.id.born();
            is_later && !self.claimed.contains(&file.id) && !self.live.contains_key(&file.id)
        });
        relatives.sort_by_key(|file| file.modified);
        let (archives, later): (Vec<_>, Vec<_>) =
            relatives.into_iter().partition(|file| file.path.as_deref().is_some_and(names::is_compressed));
        let mut added = 0;
        for file in &later {
            self.tracking.has_searched = true;
            if !self.is_a_copy(file, live.filter(|live| live.id == last.id || last.is_rotated), now_at.as_ref())? {
                self.claimed.insert(file.id);
                self.add(name, file, false)?;
                added += 1;
            }
        }
        if is_live {
            // The copies have what was written before all that the live file has now.
            self.tracking.files.sort_by_key(|it| it.position.id == last.id);
        }
        let successor = live.filter(|file| !self.claimed.contains(&file.id));
        let is_gap = match fate {
            Fate::Live => added > 0 && !has_older || archives.iter().any(|it| it.size > EMPTY_ARCHIVE_BYTES),
            Fate::Rotated => false,
            Fate::Detached(_) | Fate::Gone(_) if added > 0 => true,
            Fate::Detached(_) if last.is_detached => false,
            Fate::Detached(file) if file.is_deleted => {
                successor.is_some_and(|next| next.id.born().is_none_or(|born| born >= file.changed))
            }
            Fate::Detached(_) => self.has_later_files_elsewhere(last),
            Fate::Gone(_) => false,
        };
        let is_reported = matches!(fate, Fate::Gone(_)) && !last.is_finished();
        if is_gap && !is_reported {
            let how = if let Fate::Gone(how) = fate { how } else { "it was rotated or replaced between two samples" };
            self.lose(last, format!("{how}, and a whole file may have come and gone unread"), 0);
        }
        Ok(())
    }

    /// Whether `file` is a copy of the live file, which is yet to be truncated, or a backup of the `earlier` one.
    fn is_a_copy(&mut self, file: &Sighting, live: Option<&Sighting>, earlier: Option<&Sighting>) -> io::Result<bool> {
        let earlier = earlier.filter(|_| file.size >= TELLING_BYTES);
        for original in live.into_iter().chain(earlier).filter(|original| (1..=original.size).contains(&file.size)) {
            let mut start = |it: &Sighting| read_at(&*self.descriptors.open(it)?, 0, file.size.min(MARK_BYTES));
            match (start(file), start(original)) {
                (Ok(copy), Ok(original)) if copy == original => return Ok(true),
                (Err(error), _) | (_, Err(error)) if is_race(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(false)
    }

    /// Whether the folder that a file was moved to has a later file of the same log, or cannot be listed.
    fn has_later_files_elsewhere(&self, last: &Position) -> bool {
        let search = || {
            let moved = fs::read_link(format!("/proc/self/fd/{}", self.descriptors.held(last.id)?.as_raw_fd())).ok()?;
            let is_later = |entry: fs::DirEntry| {
                let file = Sighting::new(None, &entry.metadata().ok()?);
                let is_relative = names::differ_only_in_numbers(&entry.path(), &moved);
                Some(
                    is_relative
                        && file.id != last.id
                        && file.modified > last.modified
                        && file.id.born() >= last.id.born(),
                )
            };
            let entries = fs::read_dir(moved.parent()?).ok()?.take(limits::SCANNED_ENTRIES).flatten();
            Some(entries.filter_map(is_later).any(|is_later| is_later))
        };
        search().unwrap_or(true)
    }

    /// Starts on a file, at its start or else after its last whole line.
    fn add(&mut self, name: &Path, file: &Sighting, at_the_end: bool) -> io::Result<()> {
        let mut position = Position::new(name, file);
        position.is_rotated = !self.live.contains_key(&file.id);
        if at_the_end {
            position.offset = file.size;
        }
        let mut begin = || {
            if at_the_end {
                let start = file.size.saturating_sub(limits::LINE_BYTES as u64);
                let tail = read_at(&*self.descriptors.open(file)?, start, file.size - start)?;
                match tail.iter().rposition(|byte| *byte == b'\n') {
                    Some(end) => position.offset = start + end as u64 + 1,
                    None if start == 0 => position.offset = 0,
                    None => position.is_skipping = true,
                }
            }
            self.carry_over(&position, file)
        };
        match begin() {
            Ok(_) => Ok(()),
            Err(error) if is_race(&error) => Err(error),
            Err(error) => {
                self.tracking.skipped.push(self.request.skip(name, &error));
                self.tracking.files.push(Tracked { position, file: None });
                Ok(())
            }
        }
    }

    fn forget_the_oldest(&mut self) {
        let rotated = self.tracking.files.iter().map(|it| &it.position).filter(|it| it.is_rotated);
        let mut rotated: Vec<&Position> = rotated.collect();
        let excess = rotated.len().saturating_sub(limits::ROTATED_FILES);
        rotated.sort_by_key(|position| (!position.is_quiet, position.modified));
        let oldest: HashSet<FileId> = rotated[..excess].iter().map(|position| position.id).collect();
        let forgotten: Vec<Tracked> =
            self.tracking.files.extract_if(.., |it| oldest.contains(&it.position.id)).collect();
        for Tracked { position, .. } in forgotten.iter().filter(|it| it.position.unread_bytes() > 0) {
            let reason = format!("over {} rotated files were waiting to be read", limits::ROTATED_FILES);
            self.lose(position, reason, position.unread_bytes());
        }
    }

    fn lose(&mut self, position: &Position, reason: String, bytes: u64) {
        self.tracking.lost.push(self.request.loss(&position.name(), reason, bytes));
    }
}

fn is_telling(position: &Position) -> bool {
    position.mark.is_some() && position.marked() >= TELLING_BYTES
}

/// The selected files, less those that a wide pattern matches only because they are rotations of others.
fn live_files<'a>(selection: &'a Selection, before: &Cursor) -> HashMap<FileId, &'a Live> {
    let known: Vec<PathBuf> = before.files.iter().map(Position::name).collect();
    let logs = selection.live.iter().map(|live| &live.name).chain(&known);
    let logs: HashSet<&[u8]> = logs.map(|name| name.as_os_str().as_encoded_bytes()).collect();
    let is_a_log = |live: &&Live| !names::possible_logs(&live.name).any(|log| logs.contains(log));
    selection.live.iter().filter(is_a_log).map(|live| (live.file.id, live)).collect()
}
