//! Paths beneath a root. Links are resolved here, and the kernel then keeps whatever is opened inside the root, even if
//! a link has changed meanwhile.

use std::{
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::ffi::OsStringExt as _,
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt as _};
use percent_encoding::{percent_decode_str, percent_encode_byte};
use rustix::fs::OFlags;
use wvm_types::Fault;

use crate::{
    failed,
    operation::Call,
    work::{Answer, Work},
};

pub struct Root {
    pub dir: Dir,
    /// It has no links.
    pub path: PathBuf,
}

/// Does blocking work on the path that a call names, which is relative to its root.
pub fn on_path<T: Send + 'static>(
    call: &Call<'_>,
    work: impl FnOnce(&Root, &Path) -> io::Result<Answer<T>> + Send + 'static,
) -> Result<Work<T>, Fault> {
    let root = call.resource(&call.spec().files.roots)?.clone();
    let path: PathBuf = call.capability.resource().1.iter().collect();
    let capability = call.capability.clone();
    Ok(Work::blocking_detailed(move || {
        let root = Root::open(&root)
            .map_err(|error| failed(format!("`{capability}`: cannot open the root {}: {error}", root.display())))?;
        work(&root, &path).map_err(|error| match (error.kind(), error.raw_os_error()) {
            (ErrorKind::PermissionDenied, None) => {
                Fault::Denied(format!("`{capability}` leads out of its root by a link"))
            }
            _ => failed(format!("`{capability}`: {error}")),
        })
    }))
}

impl Root {
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = fs::canonicalize(path)?;
        Ok(Self { dir: Dir::open_ambient_dir(&path, cap_std::ambient_authority())?, path })
    }

    /// Where `path` leads, relative to the root and without links. Its end need not exist.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        match resolve_links(&self.path.join(path))?.strip_prefix(&self.path) {
            Ok(inside) => Ok(inside.to_owned()),
            Err(_) => Err(io::Error::new(ErrorKind::PermissionDenied, "it leads out of its root by a link")),
        }
    }

    /// What is at a resolved path, if anything. Merely opening a device or a FIFO can act or block, so all but regular
    /// files are refused.
    pub fn regular_file(&self, resolved: &Path) -> io::Result<Option<Metadata>> {
        match fs::symlink_metadata(self.path.join(resolved)) {
            Ok(metadata) if metadata.is_file() => Ok(Some(metadata)),
            Ok(_) => Err(not_regular()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn open_file(&self, resolved: &Path, options: &mut OpenOptions) -> io::Result<File> {
        self.regular_file(resolved)?;
        let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32;
        let file = self.dir.open_with(resolved, options.custom_flags(flags))?.into_std();
        if file.metadata()?.is_file() { Ok(file) } else { Err(not_regular()) }
    }

    pub fn open_to_read(&self, resolved: &Path) -> io::Result<File> {
        self.open_file(resolved, OpenOptions::new().read(true))
    }
}

fn not_regular() -> io::Error {
    io::Error::other("it is not a regular file")
}

/// As `canonicalize`, for a path or a link whose end may not exist. That reports a loop of links, so this ends.
fn resolve_links(path: &Path) -> io::Result<PathBuf> {
    let missing = match fs::canonicalize(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => error,
        resolved => return resolved,
    };
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(missing)?;
    let folder = resolve_links(folder)?;
    match fs::read_link(folder.join(name)) {
        Ok(target) => resolve_links(&folder.join(target)),
        Err(_) => Ok(folder.join(name)),
    }
}

/// Whether a capability can spell this name.
pub fn is_plain(name: &Path) -> bool {
    name.to_str().is_some_and(|name| !name.contains(needs_escape))
}

fn needs_escape(c: char) -> bool {
    c == '*' || c.is_control()
}

/// Any path as text, with percent-encoding for what is not UTF-8 or cannot stand in a capability.
pub fn escape(path: &Path) -> String {
    let encode = |bytes: &[u8]| bytes.iter().copied().map(percent_encode_byte).collect::<String>();
    let mut text = String::new();
    for chunk in path.as_os_str().as_encoded_bytes().utf8_chunks() {
        for c in chunk.valid().chars() {
            if c == '%' || needs_escape(c) {
                text += &encode(c.to_string().as_bytes());
            } else {
                text.push(c);
            }
        }
        text += &encode(chunk.invalid());
    }
    text
}

pub fn unescape(text: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(text).collect()).into()
}
