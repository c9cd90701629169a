//! `files`: regular files beneath named roots. The kernel keeps every path, links included, inside its root.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, ErrorKind, Read as _, Write as _},
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, MetadataExt as _, OpenOptions, OpenOptionsExt as _};
use rustix::fs::OFlags;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_types::{Capability, Digest, Effect, Fault, Name, Time, limits};

use crate::{
    Adapter, NoArguments, Prepared, arguments, certificate, failed, follow::follow, lines, resource, scalar::Scalar,
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub roots: BTreeMap<Name, PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    after: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tail {
    lines: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Follow {
    cursor: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Text {
    text: Scalar,
}

impl Files {
    pub fn check(&mut self, base: &Path) {
        self.roots.values_mut().for_each(|root| *root = base.join(&*root));
    }
}

type Work = Box<dyn FnOnce(&Dir, &Path) -> io::Result<Value> + Send>;

impl Adapter for Files {
    fn prepare(&self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let root = resource(&self.roots, call, "files.roots")?.clone();
        let (rehearsal, work): (Option<Value>, Work) = match call.operation() {
            "read" => arguments(call, args).map(|NoArguments {}| (None, Box::new(read) as Work))?,
            "stat" => arguments(call, args).map(|NoArguments {}| (None, Box::new(stat) as Work))?,
            "certificate" => arguments(call, args).map(|NoArguments {}| (None, Box::new(certificate) as Work))?,
            "list" => {
                let List { after } = arguments(call, args)?;
                (None, Box::new(move |dir, path| list(dir, path, after.as_deref())))
            }
            "tail" => match arguments::<Tail>(call, args)?.lines.unwrap_or(10) {
                count @ ..=limits::LINES => {
                    (None, Box::new(move |dir, path| lines::tail(open_to_read(dir, path)?, count)))
                }
                _ => return Err(failed(format!("`{call}` gives at most {} lines", limits::LINES))),
            },
            "follow" => {
                let Follow { cursor } = arguments(call, args)?;
                (None, Box::new(move |dir, path| follow(dir, path, cursor.as_deref())))
            }
            "remove" => arguments(call, args)
                .map(|NoArguments {}| (Some(json!({"removed": true})), Box::new(remove) as Work))?,
            operation => {
                let Text { text: Scalar(text) } = arguments(call, args)?;
                let (answer, put) = (json!({"bytes": text.len()}), if operation == "write" { replace } else { append });
                (Some(answer.clone()), Box::new(move |dir, path| put(dir, path, &text).map(|()| answer)))
            }
        };
        let effect = if rehearsal.is_some() { Effect::Change } else { Effect::Read };
        let path: PathBuf = std::iter::once(".").chain(call.resource().1.iter().map(String::as_str)).collect();
        let call = call.clone();
        Ok(Prepared::blocking(effect, rehearsal.unwrap_or_default(), move || {
            let dir = Dir::open_ambient_dir(&root, cap_std::ambient_authority())
                .map_err(|error| failed(format!("`{call}`: cannot open the root {}: {error}", root.display())))?;
            work(&dir, &path).map_err(|error| match (error.kind(), error.raw_os_error()) {
                (ErrorKind::PermissionDenied, None) => {
                    Fault::Denied(format!("`{call}` leads out of its root by a link"))
                }
                _ => failed(format!("`{call}`: {error}")),
            })
        }))
    }

    fn resources(&self) -> Vec<&Name> {
        self.roots.keys().collect()
    }
}

/// What is at `path` if that is a regular file. Merely opening a device or a FIFO can act, or block.
fn regular(dir: &Dir, path: &Path) -> io::Result<Option<cap_std::fs::Metadata>> {
    match dir.metadata(path) {
        Ok(metadata) if metadata.is_file() => Ok(Some(metadata)),
        Ok(_) => Err(io::Error::other("it is not a regular file")),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

fn open(dir: &Dir, path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    regular(dir, path)?;
    let file = dir.open_with(path, options.custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32))?.into_std();
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
}

pub(crate) fn open_to_read(dir: &Dir, path: &Path) -> io::Result<File> {
    open(dir, path, OpenOptions::new().read(true))
}

fn read(dir: &Dir, path: &Path) -> io::Result<Value> {
    let mut bytes = Vec::new();
    open_to_read(dir, path)?.take(limits::FILE_READ_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limits::FILE_READ_BYTES {
        let limit = limits::size(limits::FILE_READ_BYTES);
        return Err(io::Error::other(format!("it is over the limit of {limit}: use `files.tail` or `files.follow`")));
    }
    // Text that is read is often written back, so nothing in it may be replaced silently.
    let text = String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))?;
    Ok(json!({"text": text}))
}

fn stat(dir: &Dir, path: &Path) -> io::Result<Value> {
    let Some(it) = regular(dir, path)? else { return Ok(json!({"exists": false})) };
    let mut bytes = Vec::new();
    let is_hashed = it.len() <= limits::HASHED_BYTES as u64;
    let read = is_hashed.then(|| open_to_read(dir, path)?.take(limits::HASHED_BYTES as u64).read_to_end(&mut bytes));
    Ok(json!({
        "exists": true, "size": it.len(), "modified": Time::from_millis(it.mtime() * 1000 + it.mtime_nsec() / 1_000_000),
        "mode": format!("{:04o}", it.mode() & 0o7777), "uid": it.uid(), "gid": it.gid(),
        "sha256": read.transpose()?.map(|_| Digest::of(&bytes)),
    }))
}

fn certificate(dir: &Dir, path: &Path) -> io::Result<Value> {
    certificate::of_pem(&lines::read_from(&mut open_to_read(dir, path)?, 0)?)
}

fn list(dir: &Dir, path: &Path, after: Option<&str>) -> io::Result<Value> {
    let (mut page, mut truncated) = (BTreeMap::new(), false);
    for entry in dir.read_dir(path)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if after.is_none_or(|after| name.as_str() > after) {
            page.insert(name, entry);
        }
        truncated |= page.len() > limits::DIRECTORY_ENTRIES && page.pop_last().is_some();
    }
    let describe = |(name, entry): (String, cap_std::fs::DirEntry)| {
        let metadata = entry.metadata().ok()?;
        let kinds = [("file", metadata.is_file()), ("directory", metadata.is_dir()), ("link", metadata.is_symlink())];
        let kind = kinds.iter().find(|(_, is)| *is).map_or("other", |(kind, _)| kind);
        let age = metadata.modified().ok()?.into_std().elapsed().unwrap_or_default();
        Some(json!({"name": name, "kind": kind, "size": metadata.len(), "age_seconds": age.as_secs()}))
    };
    Ok(json!({"entries": page.into_iter().filter_map(describe).collect::<Vec<_>>(), "truncated": truncated}))
}

fn parent<'a>(dir: &Dir, path: &'a Path) -> io::Result<&'a Path> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if !dir.try_exists(parent)? {
        dir.create_dir_all(parent)?;
    }
    Ok(parent)
}

fn append(dir: &Dir, path: &Path, text: &str) -> io::Result<()> {
    parent(dir, path)?;
    let mut file = open(dir, path, OpenOptions::new().append(true).create(true))?;
    file.write_all(text.as_bytes())?;
    file.sync_data()
}

/// Writes beside the file and renames, keeping its owner and mode. A link stays a link to it.
fn replace(dir: &Dir, path: &Path, text: &str) -> io::Result<()> {
    let old = regular(dir, path)?;
    let path = &if old.is_some() { dir.canonicalize(path)? } else { path.to_owned() };
    let parent = parent(dir, path)?;
    let draft = parent.join(format!(".wvm-{:016x}", rand::random::<u64>()));
    let mode = old.as_ref().map_or(0o666, |_| 0o600);
    let mut file = dir.open_with(&draft, OpenOptions::new().write(true).create_new(true).mode(mode))?;
    let mut write = || {
        file.write_all(text.as_bytes())?;
        if let Some(old) = &old {
            std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()))
                .map_err(|error| io::Error::other(format!("its owner and group cannot be kept: {error}")))?;
            file.set_permissions(old.permissions())?;
        }
        file.sync_all()?;
        dir.rename(&draft, dir, path)
    };
    write().inspect_err(|_| drop(dir.remove_file(&draft)))?;
    dir.open(parent)?.sync_all()
}

fn remove(dir: &Dir, path: &Path) -> io::Result<Value> {
    let removal = dir
        .symlink_metadata(path)
        .and_then(|it| if it.is_dir() { dir.remove_dir(path) } else { dir.remove_file(path) });
    match removal {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(json!({"removed": false})),
        removal => removal.map(|()| json!({"removed": true})),
    }
}
