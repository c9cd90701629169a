//! Modules by SHA-256: a disk cache with a byte budget, which fetches what it lacks and mends what is damaged.

pub mod oci;

mod index;
mod login;
mod medium;

use std::{collections::HashMap, io, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tracing::warn;
use wvm_types::{Digest, limits};

use crate::index::Index;
pub use crate::{
    index::{Pin, Stocked},
    medium::Medium,
};

const UNSAVED_BYTES: usize = limits::MODULE_BYTES;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Asking again will not help: the bytes are wrong, or every source says that it lacks them.
    #[error("{0}")]
    Final(String),
    /// A source could not be reached, or the disk refused.
    #[error("{0}")]
    Passing(String),
}

type Fetch = Arc<OnceCell<Result<Bytes, Error>>>;

pub struct Registry {
    medium: Medium,
    index: Arc<Mutex<Index>>,
    fetches: Mutex<HashMap<Digest, Fetch>>,
    /// Those that the disk had no room for, the latest last. The worklet that frees it may need one.
    unsaved: Mutex<Vec<(Digest, Bytes)>>,
}

impl Registry {
    /// Takes stock. Nothing is dropped until [`Registry::set_budget`], so that pins can be put back first.
    pub fn open(medium: Medium) -> io::Result<Self> {
        let contents = medium.list()?;
        let mut index = Index::new(medium.clone());
        index.kept.extend(contents.kept);
        for (digest, bytes) in contents.sizes {
            index.add(digest, bytes);
        }
        Ok(Self { medium, index: Arc::new(Mutex::new(index)), fetches: Mutex::default(), unsaved: Mutex::default() })
    }

    pub fn set_budget(&self, bytes: u64) {
        self.index.lock().set_budget(bytes);
    }

    /// Keeps a module on disk, whatever the budget, until the pin is dropped.
    pub fn pin(&self, digest: Digest) -> Pin {
        Pin::new(self.index.clone(), digest)
    }

    pub fn stock(&self) -> Vec<Stocked> {
        self.index.lock().stock()
    }

    /// Keeps a module across restarts and whatever the budget, or stops that. Gives its size, if that changed anything.
    pub fn keep(&self, digest: Digest, is_kept: bool) -> Result<Option<u64>, Error> {
        let Some(it) = self.stock().into_iter().find(|it| it.digest == digest && it.is_kept != is_kept) else {
            return Ok(None);
        };
        self.medium.mark(digest, is_kept).map_err(|why| Error::Passing(why.to_string()))?;
        let kept = &mut self.index.lock().kept;
        _ = if is_kept { kept.insert(digest) } else { kept.remove(&digest) };
        Ok(Some(it.bytes))
    }

    /// Removes all that is neither used nor kept, and gives their sizes.
    pub fn prune(&self) -> Vec<u64> {
        let mut index = self.index.lock();
        let idle = index.stock().into_iter().filter(|it| !it.is_used && !it.is_kept);
        idle.map(|it| (index.remove(&it.digest), it.bytes).1).collect()
    }

    /// A module's file, unchecked. This does not count as a use.
    pub async fn peek(&self, digest: Digest) -> Option<Bytes> {
        self.medium.read(digest, |_, _| true).await
    }

    /// Whether it is believed to be on disk. Only reading it finds damage.
    pub fn has(&self, digest: &Digest) -> bool {
        self.index.lock().touch(digest)
    }

    /// The module, if it is here and whole. A damaged copy is removed.
    pub async fn read(&self, digest: Digest) -> Option<Bytes> {
        if !self.has(&digest) {
            let (_, bytes) = self.unsaved.lock().iter().find(|(its, _)| *its == digest)?.clone();
            return self.write(digest, bytes.clone()).await.ok().map(|()| bytes);
        }
        let bytes = self.medium.read(digest, |digest, bytes| Digest::of(bytes) == digest).await;
        if bytes.is_none() {
            warn!(module = %digest.short(), "the cached module is missing or damaged, and will be fetched again");
            self.index.lock().remove(&digest);
        }
        bytes
    }

    /// Stores a module, if it is the one that `digest` names: durably, or in memory for as long as the disk is full.
    pub async fn write(&self, digest: Digest, bytes: Bytes) -> Result<(), Error> {
        check(digest, &bytes)?;
        let written = self.medium.write(digest, bytes.clone()).await;
        let mut unsaved = self.unsaved.lock();
        unsaved.retain(|(its, _)| *its != digest);
        match written {
            Ok(()) => self.index.lock().add(digest, bytes.len() as u64),
            Err(why) if matches!(why.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
                unsaved.push((digest, bytes));
                while unsaved.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() > UNSAVED_BYTES {
                    unsaved.remove(0);
                }
            }
            Err(why) => return Err(Error::Passing(format!("cannot store module {}: {why}", digest.short()))),
        }
        Ok(())
    }

    /// The module, from disk or else from `fetch`. All who ask meanwhile share one fetch and its result.
    pub async fn get(&self, digest: Digest, fetch: impl Future<Output = Result<Bytes, Error>>) -> Result<Bytes, Error> {
        let shared = self.fetches.lock().entry(digest).or_default().clone();
        let obtain = async || {
            let result = match self.read(digest).await {
                Some(bytes) => Ok(bytes),
                None => match fetch.await {
                    Ok(bytes) => self.write(digest, bytes.clone()).await.map(|()| bytes),
                    Err(error) => Err(error),
                },
            };
            self.fetches.lock().remove(&digest);
            result
        };
        shared.get_or_init(obtain).await.clone()
    }
}

/// Refuses bytes that are not the module that `digest` names.
pub fn check(digest: Digest, bytes: &[u8]) -> Result<(), Error> {
    limits::check_size("the module", bytes.len(), limits::MODULE_BYTES).map_err(Error::Final)?;
    match Digest::of(bytes) {
        found if found == digest => Ok(()),
        found => Err(Error::Final(format!(
            "these are not the bytes of module {}: their digest is {}",
            digest.short(),
            found.short()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use super::*;

    fn module(byte: u8) -> (Digest, Bytes) {
        (Digest::of(&[byte; 100]), vec![byte; 100].into())
    }

    #[tokio::test]
    async fn many_who_wait_share_one_fetch_and_damage_is_mended() {
        let dir = tempfile::tempdir().unwrap();
        let (registry, fetched, (digest, bytes)) =
            (Registry::open(Medium::Folder(dir.path().into())).unwrap(), AtomicUsize::new(0), module(1));
        let get = || {
            registry.get(digest, async {
                fetched.fetch_add(1, Relaxed);
                Ok(bytes.clone())
            })
        };
        let all = futures_util::future::join_all((0..50).map(|_| get())).await;
        assert!(all.iter().all(|got| got.as_ref() == Ok(&bytes)));
        assert_eq!(fetched.load(Relaxed), 1);

        fs::write(dir.path().join(digest.to_string()), "rot").unwrap();
        assert_eq!(get().await, Ok(bytes.clone()));
        assert_eq!(fetched.load(Relaxed), 2);
        assert_eq!(fs::read(dir.path().join(digest.to_string())).unwrap(), bytes);
    }

    #[tokio::test]
    async fn wrong_bytes_are_never_stored() {
        let dir = tempfile::tempdir().unwrap();
        let registry = Registry::open(Medium::Folder(dir.path().into())).unwrap();
        let got = registry.get(module(1).0, async { Ok(module(2).1) }).await;
        assert!(matches!(got, Err(Error::Final(why)) if why.contains("not the bytes")));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }

    #[tokio::test]
    async fn the_budget_drops_the_least_used_and_never_what_is_pinned() {
        let dir = tempfile::tempdir().unwrap();
        let registry = Registry::open(Medium::Folder(dir.path().into())).unwrap();
        registry.set_budget(250);
        let pins = [1, 2].map(|byte| registry.pin(module(byte).0));
        for (digest, bytes) in (1..=4).map(module) {
            registry.write(digest, bytes).await.unwrap();
        }
        let on_disk = || [1, 2, 3, 4].map(|byte| dir.path().join(module(byte).0.to_string()).exists());
        assert_eq!(on_disk(), [true, true, false, true]);
        drop(pins);
        assert_eq!(on_disk(), [false, true, false, true]);
    }
}
