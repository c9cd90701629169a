//! Writing keys and certificates.

use std::{fs::DirBuilder, io::Write as _, os::unix::fs::DirBuilderExt as _, path::Path};

use anyhow::{Context as _, Result};

/// Makes a folder, and any missing above it, for their owner alone.
pub fn private_dir(dir: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).with_context(|| format!("cannot make {}", dir.display()))
}

/// Replaces a file in one step, durably. Only its owner can read it.
pub fn write_private(path: &Path, contents: &(impl AsRef<[u8]> + ?Sized)) -> Result<()> {
    let write = || -> Result<()> {
        let path = std::path::absolute(path)?;
        let dir = path.parent().context("it has no folder")?;
        private_dir(dir)?;
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(contents.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(std::fs::File::open(dir)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
