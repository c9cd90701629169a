//! The files that have the followed names now, and the listings of their folders.

use std::{
    collections::{HashMap, hash_map::Entry},
    ffi::OsString,
    fs,
    io::{self, ErrorKind},
    os::unix::fs::DirEntryExt as _,
    path::{Path, PathBuf},
    rc::Rc,
};

use glob::MatchOptions;
use wvm_types::limits;

use super::{Request, cursor::Sighting, names};
use crate::{Skipped, files::root::Root};

/// A shell's pattern for each level beneath a folder.
pub struct FilePattern {
    pub source: String,
    levels: Vec<glob::Pattern>,
}

impl FilePattern {
    pub fn parse(source: &str) -> Result<Self, String> {
        limits::check_size("it", source.len(), limits::PATH_BYTES)?;
        let level = |level: &str| match level {
            "" | "." | ".." => Err("write it relative to the capability's folder, as in \"app-*.log\"".to_owned()),
            _ if level.contains("**") => Err("it has `**`: write one `*/` for each level".to_owned()),
            _ => glob::Pattern::new(level).map_err(|why| why.msg.to_owned()),
        };
        Ok(Self { source: source.into(), levels: source.split('/').map(level).collect::<Result<_, _>>()? })
    }
}

/// The name and the inode of each entry.
type Listing = Rc<[(OsString, u64)]>;

/// Lists each folder at most once in a call.
pub struct Folders<'a> {
    root: &'a Root,
    /// Each listing is kept with the time of its folder's last change before it.
    listed: HashMap<PathBuf, (Listing, i64)>,
    entries: usize,
}

impl<'a> Folders<'a> {
    pub fn new(root: &'a Root) -> Self {
        Self { root, listed: HashMap::new(), entries: 0 }
    }

    fn last_change(&self, folder: &Path) -> io::Result<i64> {
        Ok(Sighting::new(None, &fs::metadata(self.root.path.join(folder))?).changed)
    }

    fn list(&mut self, folder: &Path) -> io::Result<Listing> {
        if let Some((listing, _)) = self.listed.get(folder) {
            return Ok(listing.clone());
        }
        let changed = self.last_change(folder)?;
        let room = limits::SCANNED_ENTRIES - self.entries;
        let entries = fs::read_dir(self.root.path.join(folder))?.take(room + 1);
        let listing: Listing = entries.map(|it| it.map(|it| (it.file_name(), it.ino()))).collect::<io::Result<_>>()?;
        if listing.len() > room {
            return Err(io::Error::other(format!("its folders have over {} entries", limits::SCANNED_ENTRIES)));
        }
        self.entries += listing.len();
        self.listed.insert(folder.to_owned(), (listing.clone(), changed));
        Ok(listing)
    }

    pub fn has_any_changed(&self) -> bool {
        self.listed.iter().any(|(folder, (_, changed))| self.last_change(folder).ok() != Some(*changed))
    }

    /// The regular file at a resolved path, if there is one.
    pub fn sight(&self, path: &Path) -> io::Result<Option<Sighting>> {
        match fs::symlink_metadata(self.root.path.join(path)) {
            Ok(metadata) => Ok(metadata.is_file().then(|| Sighting::new(Some(path.to_owned()), &metadata))),
            Err(error) if is_absent(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The regular files in the folder of `path` that are wanted, by their name and their inode.
    pub fn siblings(&mut self, path: &Path, is_wanted: impl Fn(&Path, u64) -> bool) -> io::Result<Vec<Sighting>> {
        let folder = path.parent().unwrap_or(path);
        let listing = match self.list(folder) {
            Err(error) if is_absent(&error) => return Ok(Vec::new()),
            listing => listing?,
        };
        let wanted = listing.iter().filter(|(name, inode)| is_wanted(name.as_ref(), *inode));
        wanted.filter_map(|(name, _)| self.sight(&folder.join(name)).transpose()).collect()
    }
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// A file that has a followed name.
pub struct Live {
    /// Relative to the root. It may be a link, or lead through one.
    pub name: PathBuf,
    pub file: Sighting,
}

pub struct Selection {
    /// In the order of their names.
    pub live: Vec<Live>,
    pub skipped: Vec<Skipped>,
}

impl Selection {
    pub fn find(request: &Request<'_>, folders: &mut Folders<'_>) -> io::Result<Self> {
        let resolved = request.root.resolve(request.path)?;
        let mut selection = Self { live: Vec::new(), skipped: Vec::new() };
        let Some(pattern) = request.pattern else {
            if request.root.path.join(&resolved).is_dir() {
                return Err(io::Error::other("it is a folder: say which of its files to follow, with `pattern`"));
            }
            let metadata = request.root.regular_file(&resolved)?;
            let file = metadata.map(|metadata| Sighting::new(Some(resolved), &metadata));
            selection.live.extend(file.map(|file| Live { name: request.path.to_owned(), file }));
            return Ok(selection);
        };
        if request.root.path.join(&resolved).is_file() {
            return Err(io::Error::other("it is a file, and a `pattern` is for a folder"));
        }
        match selection.descend(request, folders, request.path, &resolved, &pattern.levels) {
            Err(error) if !is_absent(&error) => return Err(error),
            _ => {}
        }
        selection.live.sort_by(|a, b| a.name.cmp(&b.name));
        selection.drop_second_names();
        Ok(selection)
    }

    /// Adds what matches `levels` beneath the folder `name`, which leads to `resolved`.
    fn descend(
        &mut self,
        request: &Request<'_>,
        folders: &mut Folders<'_>,
        name: &Path,
        resolved: &Path,
        levels: &[glob::Pattern],
    ) -> io::Result<()> {
        let Some((level, deeper)) = levels.split_first() else { return Ok(()) };
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        for (entry, _) in folders.list(resolved)?.iter() {
            if !level.matches_with(&entry.to_string_lossy(), options) || names::is_compressed(entry.as_ref()) {
                continue;
            }
            let name = name.join(entry);
            let mut visit = || {
                let mut path = resolved.join(entry);
                let mut metadata = fs::symlink_metadata(request.root.path.join(&path))?;
                if metadata.is_symlink() {
                    path = request.root.resolve(&path)?;
                    metadata = fs::symlink_metadata(request.root.path.join(&path))?;
                }
                if metadata.is_dir() {
                    self.descend(request, folders, &name, &path, deeper)?;
                } else if metadata.is_file() && deeper.is_empty() {
                    self.live.push(Live { name: name.clone(), file: Sighting::new(Some(path), &metadata) });
                }
                io::Result::Ok(())
            };
            let visited = visit();
            if self.live.len() > limits::FOLLOWED_FILES {
                let why = format!("over {} files match: narrow the `pattern`", limits::FOLLOWED_FILES);
                return Err(io::Error::other(why));
            }
            match visited {
                Err(error) if !is_absent(&error) => self.skipped.push(request.skip(&name, &error)),
                _ => {}
            }
        }
        Ok(())
    }

    /// A file that a link leads to as well is followed once, by its own name.
    fn drop_second_names(&mut self) {
        let is_direct = |live: &Live| live.file.path.as_ref() == Some(&live.name);
        let mut places = HashMap::new();
        let mut kept: Vec<Live> = Vec::new();
        for live in self.live.drain(..) {
            match places.entry(live.file.id) {
                Entry::Vacant(place) => {
                    place.insert(kept.len());
                    kept.push(live);
                }
                Entry::Occupied(place) if is_direct(&live) && !is_direct(&kept[*place.get()]) => {
                    kept[*place.get()] = live;
                }
                Entry::Occupied(_) => {}
            }
        }
        self.live = kept;
    }
}
