//! `files.follow`: each whole line of a log once, across rotation by renaming or by copying and cutting.

use std::{
    fmt,
    fs::File,
    io::{self, ErrorKind},
    os::unix::fs::{FileExt as _, MetadataExt as _},
    path::Path,
    str::FromStr,
};

use cap_std::fs::Dir;
use serde_json::{Value, json};
use wvm_types::{Digest, limits, to_json};

use crate::{
    files::open_to_read,
    lines::{last_stretch, read_from, text},
};

/// How many bytes before the offset tell a file from another.
const MARK_BYTES: u64 = 256;

#[derive(Default)]
struct Cursor {
    inode: u64,
    offset: u64,
    mark: String,
}

impl Cursor {
    fn at(file: &File, offset: u64) -> io::Result<Self> {
        let mut before = vec![0; offset.min(MARK_BYTES) as usize];
        file.read_exact_at(&mut before, offset.saturating_sub(MARK_BYTES))?;
        Ok(Self { inode: file.metadata()?.ino(), offset, mark: Digest::of(&before).short() })
    }

    /// Whether this is the file that it was in, or a copy of that.
    fn fits(&self, file: &File) -> bool {
        Self::at(file, self.offset).is_ok_and(|it| it.mark == self.mark && (it.inode == self.inode || self.offset > 0))
    }
}

impl FromStr for Cursor {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let mut parts = text.splitn(3, ':');
        let mut read = || {
            Some(Self {
                inode: parts.next()?.parse().ok()?,
                offset: parts.next()?.parse().ok()?,
                mark: parts.next()?.into(),
            })
        };
        read().ok_or_else(|| io::Error::other("the cursor is not one that `files.follow` gave"))
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.inode, self.offset, self.mark)
    }
}

/// Those beside `path` that are called as it is but for a number or a date, the oldest first.
fn rotated(dir: &Dir, path: &Path) -> io::Result<Vec<File>> {
    let (folder, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default().to_string_lossy());
    let is_a_stamp = |rest: &str| {
        rest.len() > 1
            && rest.starts_with(['.', '-', '_'])
            && rest.chars().all(|c| c.is_ascii_digit() || ".-_T".contains(c))
    };
    let mut found = Vec::new();
    for entry in dir.read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().strip_prefix(&*name).is_some_and(is_a_stamp) {
            found.extend(
                entry.metadata().and_then(|it| it.modified()).map(|time| (time, folder.join(entry.file_name()))),
            );
        }
    }
    // Of two that were written in the same tick, `.2` is older than `.1`.
    found.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
    let latest = &found[found.len().saturating_sub(limits::ROTATED_FILES)..];
    Ok(latest.iter().filter_map(|(_, path)| open_to_read(dir, path).ok()).collect())
}

pub fn follow(dir: &Dir, path: &Path, cursor: Option<&str>) -> io::Result<Value> {
    let answer = |lines: Vec<String>, cursor: Cursor| json!({"lines": lines, "cursor": cursor.to_string()});
    let (mut live, cursor) = match (open_to_read(dir, path), cursor.map(Cursor::from_str).transpose()?) {
        (Err(error), None) if error.kind() == ErrorKind::NotFound => return Ok(answer(Vec::new(), Cursor::default())),
        (live, cursor) => (live?, cursor),
    };
    let Some(cursor) = cursor else {
        let (start, bytes) = last_stretch(&mut live)?;
        let end = start + bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end as u64 + 1);
        return Ok(answer(Vec::new(), Cursor::at(&live, end)?));
    };
    let is_live = live.metadata()?.ino() == cursor.inode && cursor.fits(&live);
    let mut files = if is_live { Vec::new() } else { rotated(dir, path)? };
    files.push(live);
    let is_same = |file: &File| cursor.fits(file) && file.metadata().is_ok_and(|it| it.ino() == cursor.inode);
    let known = files.iter().position(is_same).or_else(|| files.iter().rposition(|file| cursor.fits(file)));
    let (mut index, mut offset) = known.map_or((files.len() - 1, 0), |index| (index, cursor.offset));
    loop {
        let (bytes, mut lines, mut size) = (read_from(&mut files[index], offset)?, Vec::new(), 0);
        let is_whole = |line: &&[u8]| line.ends_with(b"\n") || line.len() == limits::FILE_READ_BYTES;
        for line in bytes.split_inclusive(|byte| *byte == b'\n').take_while(is_whole).take(limits::LINES) {
            // As JSON, bytes that are not text take up to six times the room.
            let shown = text(line);
            size += to_json(&shown).len();
            if size > limits::FILE_READ_BYTES {
                break;
            }
            offset += line.len() as u64;
            lines.push(shown);
        }
        // A program goes on writing to a renamed file until it opens the new one.
        let is_left = files[index + 1..].iter().any(|later| later.metadata().is_ok_and(|it| it.len() > 0));
        if !lines.is_empty() || !is_left {
            return Ok(answer(lines, Cursor::at(&files[index], offset)?));
        }
        if files[index].metadata()?.len() <= offset + bytes.len() as u64 || bytes.len() == limits::FILE_READ_BYTES {
            (index, offset) = (index + 1, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write as _};

    use super::*;

    #[test]
    fn each_whole_line_comes_once_however_the_log_is_rotated() {
        let folder = tempfile::tempdir().unwrap();
        let (dir, at) = (Dir::open_ambient_dir(&folder, cap_std::ambient_authority()).unwrap(), |name: &str| {
            folder.path().join(name)
        });
        let write = |name: &str, text: &str| {
            File::options().create(true).append(true).open(at(name)).unwrap().write_all(text.as_bytes()).unwrap()
        };
        let mut cursor = None::<String>;
        let mut next = || {
            let mut lines = Vec::new();
            loop {
                let answer = follow(&dir, Path::new("./log"), cursor.as_deref()).unwrap();
                cursor = answer["cursor"].as_str().map(str::to_owned);
                match &answer["lines"].as_array().unwrap()[..] {
                    [] => return lines.join(" "),
                    more => lines.extend(more.iter().map(|line| line.as_str().unwrap().to_owned())),
                }
            }
        };
        write("log", "old\nha");
        assert_eq!(next(), "");
        write("log", "lf\r\nnext\npart");
        assert_eq!(next(), "half next");

        fs::rename(at("log"), at("log.1")).unwrap();
        write("log", "");
        assert_eq!(next(), "");
        write("log.1", "ly\n");
        write("log", "new\n");
        write("log.secret", "never\n");
        assert_eq!(next(), "partly new");

        write("log", "copied\n");
        fs::copy(at("log"), at("log-20300101")).unwrap();
        fs::write(at("log"), "cut, and longer than before\n").unwrap();
        assert_eq!(next(), "copied cut, and longer than before");

        ["log.1", "log-20300101"].iter().for_each(|name| fs::remove_file(at(name)).unwrap());
        for (name, text) in [("log.2", "two\n"), ("log.1", "one\n")] {
            write("log", text);
            fs::rename(at("log"), at(name)).unwrap();
        }
        write("log", "live\n");
        assert_eq!(next(), "two one live");

        write("log", &format!("{}\n", "\u{1}".repeat(500)).repeat(1000));
        assert!(to_json(&follow(&dir, Path::new("./log"), cursor.as_deref()).unwrap()).len() < limits::OUTPUT_BYTES);
    }
}
