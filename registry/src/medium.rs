//! Where the bytes of modules are kept: in a folder, or for a simulated host in memory.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write as _},
    path::PathBuf,
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::Mutex;
use wvm_types::Digest;

/// Ends the name of an empty file, which says that the module of that digest is to stay.
const KEPT: &str = ".pinned";

#[derive(Clone)]
pub enum Medium {
    Folder(PathBuf),
    /// Each module, with whether it is to stay. A clone has the same modules, so they outlast a simulated crash.
    Memory(Arc<Mutex<BTreeMap<Digest, (Bytes, bool)>>>),
}

/// What a medium holds at the start.
#[derive(Default)]
pub(crate) struct Contents {
    /// The size of each module, the oldest first.
    pub sizes: Vec<(Digest, u64)>,
    pub kept: Vec<Digest>,
}

impl Medium {
    pub(crate) fn list(&self) -> io::Result<Contents> {
        let mut contents = Contents::default();
        let dir = match self {
            Self::Folder(dir) => dir,
            Self::Memory(modules) => {
                for (digest, (bytes, is_kept)) in modules.lock().iter() {
                    contents.sizes.push((*digest, bytes.len() as u64));
                    contents.kept.extend(is_kept.then_some(digest));
                }
                return Ok(contents);
            }
        };
        fs::create_dir_all(dir)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let metadata = entry.metadata()?;
            match name.parse::<Digest>() {
                Ok(digest) => found.push((metadata.modified()?, digest, metadata.len())),
                Err(_) if name.starts_with(".tmp") => fs::remove_file(entry.path())?,
                Err(_) => contents.kept.extend(name.strip_suffix(KEPT).and_then(|it| it.parse::<Digest>().ok())),
            }
        }
        found.sort();
        contents.sizes = found.into_iter().map(|(_, digest, bytes)| (digest, bytes)).collect();
        Ok(contents)
    }

    /// The bytes that are stored under a digest, if `is_sound` accepts them.
    pub(crate) async fn read(&self, digest: Digest, is_sound: fn(Digest, &[u8]) -> bool) -> Option<Bytes> {
        match self {
            Self::Folder(dir) => {
                let path = dir.join(digest.to_string());
                let read = move || fs::read(path).ok().filter(|bytes| is_sound(digest, bytes));
                tokio::task::spawn_blocking(read).await.ok()?.map(Bytes::from)
            }
            Self::Memory(modules) => modules.lock().get(&digest).map(|(bytes, _)| bytes.clone()),
        }
    }

    /// Returns once the module would outlast a crash.
    pub(crate) async fn write(&self, digest: Digest, bytes: Bytes) -> io::Result<()> {
        let dir = match self {
            Self::Folder(dir) => dir.clone(),
            Self::Memory(modules) => {
                modules.lock().entry(digest).or_insert((bytes, false));
                return Ok(());
            }
        };
        let write = move || {
            fs::create_dir_all(&dir)?;
            let mut file = tempfile::NamedTempFile::new_in(&dir)?;
            file.write_all(&bytes)?;
            file.as_file().sync_all()?;
            file.persist(dir.join(digest.to_string()))?;
            fs::File::open(dir)?.sync_all()
        };
        tokio::task::spawn_blocking(write).await?
    }

    /// Notes whether a module is to stay.
    pub(crate) fn mark(&self, digest: Digest, is_kept: bool) -> io::Result<()> {
        match self {
            Self::Folder(dir) => {
                let mark = dir.join(format!("{digest}{KEPT}"));
                if is_kept { fs::write(mark, []) } else { fs::remove_file(mark) }?;
                fs::File::open(dir)?.sync_all()
            }
            Self::Memory(modules) => {
                modules.lock().entry(digest).and_modify(|(_, kept)| *kept = is_kept);
                Ok(())
            }
        }
    }

    /// A file that cannot be removed is counted again at the next start.
    pub(crate) fn remove(&self, digest: &Digest) {
        match self {
            Self::Folder(dir) => drop(fs::remove_file(dir.join(digest.to_string()))),
            Self::Memory(modules) => drop(modules.lock().remove(digest)),
        }
    }
}
