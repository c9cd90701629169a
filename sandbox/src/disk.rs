//! Compiled code on disk, so that a restart does not mean compiling again.
//!
//! Each file is named after its module. It has the code, and then a MAC over the module's digest and that code. The file is
//! read into memory before the MAC is checked, so what is loaded is what was checked.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Read as _, Write as _},
    os::unix::fs::DirBuilderExt as _,
    path::PathBuf,
};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, futimens, statvfs};
use tracing::warn;
use wvm_types::{Digest, limits};

use crate::compiler::NativeCode;

/// A cache must never be what fills a disk, so nothing is written that would leave less than this.
const LEAVE_FREE: u64 = 64 * limits::MIB as u64;

pub struct DiskCache {
    dir: PathBuf,
    key: [u8; blake3::KEY_LEN],
    budget_bytes: u64,
}

impl DiskCache {
    /// Only code that was written with the same `secret` is ever loaded. The least recently used goes past the budget.
    pub fn new(dir: PathBuf, secret: &[u8], budget_bytes: u64) -> Self {
        let cache = Self { dir, key: blake3::derive_key("wvm compiled code 1", secret), budget_bytes };
        if let Err(why) = cache.make_room(0)
            && why.kind() != io::ErrorKind::NotFound
        {
            warn!("cannot tidy {}: {why}", cache.dir.display());
        }
        cache
    }

    pub fn has(&self, digest: Digest) -> bool {
        self.path(digest).exists()
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.dir.join(digest.to_string().trim_start_matches("sha256:"))
    }

    fn mac(&self, digest: Digest, code: &[u8]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.key).update(digest.as_bytes()).update(code).finalize()
    }

    /// Nothing if the code is not there, or is not what was written. It is then compiled again.
    pub(crate) fn read(&self, digest: Digest) -> Option<NativeCode> {
        let file = File::open(self.path(digest)).ok()?;
        let length = file.metadata().ok()?.len().min(self.budget_bytes);
        let mut code = Vec::with_capacity(length.try_into().ok()?);
        (&file).take(length).read_to_end(&mut code).ok()?;
        let mac = code.split_off(code.len().saturating_sub(blake3::OUT_LEN));
        // The comparison takes a constant time.
        if self.mac(digest, &code) != mac[..] {
            warn!(module = %digest.short(), "the compiled code on disk is not what this host wrote, so it is not used");
            return None;
        }
        // The date only orders the files for eviction.
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let _ = futimens(&file, &Timestamps { last_access: now, last_modification: now });
        Some(NativeCode(code))
    }

    /// A failure only means compiling again after a restart.
    pub(crate) fn write(&self, digest: Digest, NativeCode(code): &NativeCode) {
        let length = (code.len() + blake3::OUT_LEN) as u64;
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
            self.make_room(length)?;
            let disk = statvfs(&self.dir)?;
            if disk.f_bavail.saturating_mul(disk.f_frsize) < length + LEAVE_FREE {
                return Err(io::Error::other("the disk is nearly full"));
            }
            // It is not synced, since the MAC shows a file that a crash has torn.
            let mut draft = tempfile::NamedTempFile::new_in(&self.dir)?;
            draft.write_all(code)?;
            draft.write_all(self.mac(digest, code).as_bytes())?;
            Ok(draft.persist(self.path(digest)).map(drop)?)
        };
        if length <= self.budget_bytes
            && let Err(why) = write()
        {
            warn!(module = %digest.short(), "its compiled code is not kept in {}: {why}", self.dir.display());
        }
    }

    fn make_room(&self, wanted: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            // Another compiler's draft may have been renamed meanwhile.
            if let Ok(metadata) = entry.metadata() {
                files.push((metadata.modified()?, metadata.len(), entry.path()));
            }
        }
        files.sort();
        let mut total = wanted + files.iter().map(|(_, length, _)| length).sum::<u64>();
        for (_, length, path) in files {
            if total <= self.budget_bytes {
                break;
            }
            fs::remove_file(path)?;
            total -= length;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_written_for_this_module_with_this_secret_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let open = |secret: &[u8]| DiskCache::new(dir.path().into(), secret, 1000);
        let (cache, one, other) = (open(b"secret"), Digest::of(b"one"), Digest::of(b"other"));
        cache.write(one, &NativeCode(b"code".into()));
        assert_eq!(open(b"secret").read(one).unwrap().0, b"code");
        assert!(open(b"another host's").read(one).is_none());

        fs::copy(cache.path(one), cache.path(other)).unwrap();
        assert!(cache.read(other).is_none());
        let whole = fs::read(cache.path(one)).unwrap();
        for damaged in [&[b"k", &whole[1..]].concat(), &whole[..whole.len() - 1], &whole[..3], &[]] {
            fs::write(cache.path(one), damaged).unwrap();
            assert!(cache.read(one).is_none());
        }
    }

    #[test]
    fn the_least_recently_used_code_makes_room() {
        let dir = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(dir.path().into(), b"secret", 300);
        let [used, idle, new, huge] = [0, 1, 2, 3].map(|byte| Digest::of(&[byte]));
        for digest in [used, idle] {
            cache.write(digest, &NativeCode(vec![0; 100]));
            File::open(cache.path(digest)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        cache.read(used).unwrap();
        cache.write(new, &NativeCode(vec![0; 100]));
        cache.write(huge, &NativeCode(vec![0; 300]));
        assert_eq!([used, idle, new, huge].map(|digest| cache.has(digest)), [true, false, true, false]);
    }
}
