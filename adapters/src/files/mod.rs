//! `files`: regular files beneath named roots.

mod follow;
mod listing;
mod root;
mod tail;
mod write;

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind, Read as _},
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Digest, Fault, Name, Time, limits};

use self::root::{Root, on_path};
use crate::{
    Adapter, Operation, Resource, Sampling,
    certificate::{self, Certificate},
    operation::{Call, NoArguments},
    work::Work,
};

pub use follow::OpenLogs;

pub fn adapter() -> Adapter {
    let operations = vec![
        Operation::read("read", read),
        Operation::read("list", listing::list).included_in("read"),
        Operation::read("tail", tail::tail).included_in("read"),
        Operation::read("follow", follow::follow).included_in("read").sampled_as(Sampling::Lines),
        Operation::read("stat", stat).included_in("read"),
        Operation::read("certificate", certificate).included_in("read"),
        Operation::change("write", write::write, write::Contents::dry_write),
        Operation::change("append", write::append, write::Contents::dry_append),
        Operation::change("remove", remove, |_| Removed { removed: true }),
    ];
    Adapter::new("files", Resource::Path, operations)
        .configured_in("files.roots", |spec| spec.files.roots.keys().collect())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub roots: BTreeMap<Name, PathBuf>,
}

impl Files {
    pub fn check(&mut self, base: &Path) {
        for root in self.roots.values_mut() {
            *root = base.join(&*root);
        }
    }
}

/// The first bytes of a file, up to `most`.
fn read_start(root: &Root, path: &Path, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    root.open_to_read(&root.resolve(path)?)?.take(most as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[derive(Serialize, JsonSchema)]
struct Text {
    text: String,
}

fn read(call: &Call<'_>, _: NoArguments) -> Result<Work<Text>, Fault> {
    on_path(call, |root, path| {
        let bytes = read_start(root, path, limits::FILE_READ_BYTES + 1)?;
        if bytes.len() > limits::FILE_READ_BYTES {
            let limit = limits::size(limits::FILE_READ_BYTES);
            let why = format!("it is over the limit of {limit}: use `files.tail` or `files.follow`");
            return Err(io::Error::other(why));
        }
        // Text that is read is often written back, so nothing in it may be replaced silently.
        let text = String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))?;
        Ok(Text { text }.into())
    })
}

#[derive(Serialize, JsonSchema)]
struct Stat {
    exists: bool,
    #[serde(flatten)]
    details: Option<Details>,
}

#[derive(Serialize, JsonSchema)]
struct Details {
    size: u64,
    modified: Time,
    /// The permissions, as four octal digits.
    mode: String,
    uid: u32,
    gid: u32,
    /// It is null for a file that is too large to hash.
    sha256: Option<Digest>,
}

fn stat(call: &Call<'_>, _: NoArguments) -> Result<Work<Stat>, Fault> {
    on_path(call, |root, path| {
        let Some(metadata) = root.regular_file(&root.resolve(path)?)? else {
            return Ok(Stat { exists: false, details: None }.into());
        };
        let is_hashed = metadata.len() <= limits::HASHED_BYTES as u64;
        let contents = is_hashed.then(|| read_start(root, path, limits::HASHED_BYTES)).transpose()?;
        let details = Details {
            size: metadata.len(),
            modified: Time::from_millis(metadata.mtime() * 1000 + metadata.mtime_nsec() / 1_000_000),
            mode: format!("{:04o}", metadata.mode() & 0o7777),
            uid: metadata.uid(),
            gid: metadata.gid(),
            sha256: contents.map(|bytes| Digest::of(&bytes)),
        };
        Ok(Stat { exists: true, details: Some(details) }.into())
    })
}

fn certificate(call: &Call<'_>, _: NoArguments) -> Result<Work<Certificate>, Fault> {
    on_path(call, |root, path| Ok(certificate::of_pem(&read_start(root, path, limits::FILE_READ_BYTES)?)?.into()))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Removal {
    /// The `escaped_name` that `files.list` gave for an entry. The capability then names the entry's folder.
    escaped_name: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Removed {
    /// False if there was nothing to remove.
    removed: bool,
}

fn remove(call: &Call<'_>, Removal { escaped_name }: Removal) -> Result<Work<Removed>, Fault> {
    let entry = escaped_name.map(|name| root::unescape(&name));
    if entry.as_ref().is_some_and(|entry| entry.file_name() != Some(entry.as_os_str())) {
        return Err(Fault::Denied(format!("`{}`: `escaped_name` is one name in the folder", call.capability)));
    }
    on_path(call, |root, path| {
        let path = entry.map_or(path.to_owned(), |entry| path.join(entry));
        let Some((folder, name)) = path.parent().zip(path.file_name()) else {
            return Err(io::Error::other("a root cannot be removed"));
        };
        // A link is removed, and not what it leads to.
        let path = root.resolve(folder)?.join(name);
        let removal = match root.dir.symlink_metadata(&path) {
            Ok(metadata) if metadata.is_dir() => root.dir.remove_dir(&path),
            Ok(_) => root.dir.remove_file(&path),
            Err(error) => Err(error),
        };
        match removal {
            Ok(()) => Ok(Removed { removed: true }.into()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Removed { removed: false }.into()),
            Err(error) => Err(error),
        }
    })
}
