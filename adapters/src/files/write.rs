//! `files.write` and `files.append`. Both change a file's contents and nothing else about it.

use std::{
    collections::BTreeMap,
    fs::{File, Metadata},
    io::{self, ErrorKind, Write as _},
    os::unix::fs::{MetadataExt as _, fchown},
    path::{Path, PathBuf},
};

use cap_std::fs::{OpenOptions, OpenOptionsExt as _};
use rustix::{
    fs::{FallocateFlags, XattrFlags, fallocate, fgetxattr, flistxattr, fremovexattr, fsetxattr},
    io::Errno,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Fault, limits};

use super::root::{Root, on_path};
use crate::{operation::Call, scalar::Scalar, work::Work};

/// The kernel's limit on the names of a file's extended attributes, and on the value of each.
const ATTRIBUTE_BYTES: usize = 64 * limits::KIB;
/// The kernel keeps these in step with a file's contents.
const CONTENT_ATTRIBUTES: [&[u8]; 2] = [b"security.ima", b"security.evm"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Contents {
    text: Scalar,
}

impl Contents {
    pub fn dry_write(&self) -> Written {
        Written { bytes: self.text.0.len(), atomic: true }
    }

    pub fn dry_append(&self) -> Appended {
        Appended { bytes: self.text.0.len() }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Written {
    bytes: usize,
    /// False if the file was overwritten in place, so that a reader could have seen it half written.
    atomic: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Appended {
    bytes: usize,
}

pub fn append(call: &Call<'_>, Contents { text: Scalar(text) }: Contents) -> Result<Work<Appended>, Fault> {
    on_path(call, move |root, path| {
        let path = root.resolve(path)?;
        make_folder(root, &path)?;
        let mut file = root.open_file(&path, OpenOptions::new().append(true).create(true))?;
        file.write_all(text.as_bytes())?;
        file.sync_data()?;
        Ok(Appended { bytes: text.len() }.into())
    })
}

pub fn write(call: &Call<'_>, Contents { text: Scalar(text) }: Contents) -> Result<Work<Written>, Fault> {
    on_path(call, move |root, path| {
        let atomic = set_contents(root, &root.resolve(path)?, text.as_bytes())?;
        Ok(Written { bytes: text.len(), atomic }.into())
    })
}

/// Says whether the change was atomic. It is not where only the file itself can keep all that it has: its other names,
/// a mount on it, or an owner or attributes that this daemon cannot give to a new file.
fn set_contents(root: &Root, path: &Path, contents: &[u8]) -> io::Result<bool> {
    let old = root.regular_file(path)?;
    if old.as_ref().is_none_or(|old| old.nlink() == 1) {
        match replace(root, path, old.as_ref(), contents) {
            Err(error) if old.is_some() && rules_out_a_copy(&error) => {}
            replaced => return replaced.map(|()| true),
        }
    }
    overwrite(root, path, contents).map(|()| false)
}

fn rules_out_a_copy(error: &io::Error) -> bool {
    use ErrorKind::{CrossesDevices, InvalidInput, PermissionDenied, ReadOnlyFilesystem, ResourceBusy, Unsupported};
    // An owner that a user namespace does not map is invalid input.
    matches!(
        error.kind(),
        PermissionDenied | ResourceBusy | CrossesDevices | ReadOnlyFilesystem | Unsupported | InvalidInput
    )
}

/// Gives the folder of a resolved path, which it makes if that is missing.
fn make_folder(root: &Root, path: &Path) -> io::Result<PathBuf> {
    let folder = Path::new(".").join(path.parent().unwrap_or(path));
    if !root.dir.try_exists(&folder)? {
        root.dir.create_dir_all(&folder)?;
    }
    Ok(folder)
}

/// Writes beside the file, and renames.
fn replace(root: &Root, path: &Path, old: Option<&Metadata>, contents: &[u8]) -> io::Result<()> {
    let folder = make_folder(root, path)?;
    let draft_path = folder.join(format!(".wvm-{:016x}", rand::random::<u64>()));
    let mode = if old.is_some() { 0o600 } else { 0o666 };
    let mut draft =
        root.dir.open_with(&draft_path, OpenOptions::new().write(true).create_new(true).mode(mode))?.into_std();
    let mut publish = || {
        draft.write_all(contents)?;
        if let Some(old) = old {
            // In this order, since a new owner clears some attributes, and both can change the mode.
            fchown(&draft, Some(old.uid()), Some(old.gid()))?;
            copy_attributes(&root.open_to_read(path)?, &draft)?;
            draft.set_permissions(old.permissions())?;
        }
        draft.sync_all()?;
        root.dir.rename(&draft_path, &root.dir, path)
    };
    publish().inspect_err(|_| drop(root.dir.remove_file(&draft_path)))?;
    root.dir.open(folder)?.sync_all()
}

fn overwrite(root: &Root, path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = root.open_file(path, OpenOptions::new().write(true))?;
    // A full disk must be found before any of the old contents is gone. Not every file system can reserve room.
    if let Err(full @ (Errno::NOSPC | Errno::DQUOT)) =
        fallocate(&file, FallocateFlags::KEEP_SIZE, 0, contents.len() as u64)
    {
        return Err(full.into());
    }
    file.write_all(contents)?;
    file.set_len(contents.len() as u64)?;
    file.sync_all()
}

/// An access control list is an extended attribute too, and the draft may have inherited one from its folder.
fn copy_attributes(old: &File, draft: &File) -> io::Result<()> {
    let wanted = attributes(old)?;
    let present = attributes(draft)?;
    for name in present.keys().filter(|name| !wanted.contains_key(*name)) {
        fremovexattr(draft, &name[..])?;
    }
    for (name, value) in wanted.iter().filter(|(name, value)| present.get(*name) != Some(value)) {
        fsetxattr(draft, &name[..], value, XattrFlags::empty())?;
    }
    Ok(())
}

fn attributes(file: &File) -> io::Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let mut names = vec![0; ATTRIBUTE_BYTES];
    let length = match flistxattr(file, &mut names[..]) {
        Err(Errno::NOTSUP) => 0,
        length => length?,
    };
    let mut found = BTreeMap::new();
    let mut value = vec![0; ATTRIBUTE_BYTES];
    for name in names[..length].split(|byte| *byte == 0) {
        if !name.is_empty() && !CONTENT_ATTRIBUTES.contains(&name) {
            let length = fgetxattr(file, name, &mut value[..])?;
            found.insert(name.to_vec(), value[..length].to_vec());
        }
    }
    Ok(found)
}
