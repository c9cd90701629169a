//! `files.list`: one page of a folder.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use cap_std::fs::DirEntry;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Fault, limits};

use super::root::{self, Root, on_path};
use crate::{operation::Call, work::Work};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Paging {
    /// The last name of the page before.
    after: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Listing {
    entries: Vec<Entry>,
    /// Whether more follow the last of these.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct Entry {
    name: String,
    /// Only a name that no capability can spell has this form of it, which `files.remove` takes.
    #[serde(skip_serializing_if = "Option::is_none")]
    escaped_name: Option<String>,
    /// `file`, `directory`, `link` or `other`.
    kind: &'static str,
    size: u64,
    age_seconds: u64,
}

pub fn list(call: &Call<'_>, Paging { after }: Paging) -> Result<Work<Listing>, Fault> {
    on_path(call, move |root, path| Ok(page(root, path, after.as_deref())?.into()))
}

fn page(root: &Root, path: &Path, after: Option<&str>) -> io::Result<Listing> {
    // Names that are not UTF-8 can read alike, and then stay together on one page.
    let mut by_name = BTreeMap::<String, Vec<DirEntry>>::new();
    let mut truncated = false;
    for entry in root.dir.read_dir(Path::new(".").join(root.resolve(path)?))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if after.is_none_or(|after| name.as_str() > after) {
            by_name.entry(name).or_default().push(entry);
        }
        if by_name.len() > limits::DIRECTORY_ENTRIES {
            by_name.pop_last();
            truncated = true;
        }
    }
    let mut entries = Vec::new();
    for entry in by_name.into_values().flatten() {
        match describe(&entry) {
            Ok(entry) => entries.push(entry),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Listing { entries, truncated })
}

fn describe(entry: &DirEntry) -> io::Result<Entry> {
    let name = PathBuf::from(entry.file_name());
    let metadata = entry.metadata()?;
    let kinds = [("file", metadata.is_file()), ("directory", metadata.is_dir()), ("link", metadata.is_symlink())];
    Ok(Entry {
        name: name.to_string_lossy().into_owned(),
        escaped_name: (!root::is_plain(&name)).then(|| root::escape(&name)),
        kind: kinds.iter().find(|(_, is)| *is).map_or("other", |(kind, _)| kind),
        size: metadata.len(),
        age_seconds: metadata.modified()?.into_std().elapsed().unwrap_or_default().as_secs(),
    })
}
