//! Reads the files that people write.

use std::{fs::File, io::Read as _, path::Path};

use anyhow::{Context as _, Result, ensure};
use wvm_types::{Source, limits};

/// The bytes of a file, if it has no more than `limit`.
pub fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= limit, "{} is over the limit of {}", path.display(), limits::size(limit));
    Ok(bytes)
}

pub fn text(path: &Path, limit: usize) -> Result<String> {
    let text = String::from_utf8(read(path, limit)?).ok().filter(|text| !text.contains('\0'));
    let mut text = text.with_context(|| format!("{} is not UTF-8 text: save it as UTF-8", path.display()))?;
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

pub fn source(path: &Path) -> Result<Source> {
    Ok(Source { name: path.display().to_string(), text: text(path, limits::FILE_BYTES)? })
}

/// The folder that a file's relative paths start from.
pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
