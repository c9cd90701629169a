//! `files.follow`: each line of a log once, however the log is rotated, or else a report of what was lost.
//!
//! The cursor has a position for each file, which it knows by inode and contents and not by name. One call finds the
//! files that the capability and its pattern select (`selection`), works out what has become of those in the cursor
//! (`tracking`), and reads what is new (`reading`).

mod cursor;
mod names;
mod open_logs;
mod reading;
mod selection;
#[cfg(test)]
mod tests;
mod tracking;

use std::{io, path::Path};

use regex::bytes::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Digest, Fault, Time, limits};

use self::{
    cursor::{Cursor, Given},
    open_logs::Descriptors,
    reading::Reader,
    selection::{FilePattern, Folders, Selection},
    tracking::Tracker,
};
use super::root::{Root, on_path};
use crate::{
    Coverage, Loss, Skipped, failed,
    operation::Call,
    work::{Answer, Work},
};

pub use open_logs::OpenLogs;

/// How often one call starts again because a log was rotated while it looked.
const TRIES: usize = 4;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Follow {
    /// That of the call before. Without one, the call finds the end of each file.
    cursor: Option<String>,
    /// The files to follow in the capability's folder, such as `app-*.log` or `*/current`.
    pattern: Option<String>,
    /// A regular expression for the first line of a record. Other lines are joined to the record before them.
    record_start: Option<String>,
}

#[derive(Default, Serialize, JsonSchema)]
pub struct Lines {
    lines: Vec<String>,
    /// With a `pattern`, the file of each line, relative to the capability's folder.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    files: Vec<String>,
    cursor: String,
    /// What is left for the next call.
    lag_bytes: u64,
    lost: Vec<Loss>,
    skipped: Vec<Skipped>,
}

/// What one call is asked for.
struct Request<'a> {
    root: &'a Root,
    /// The file, or the folder of the pattern.
    path: &'a Path,
    pattern: Option<&'a FilePattern>,
    record_start: Option<&'a Regex>,
    most_lines: usize,
    now: Time,
    cursor_key: Digest,
    open_logs: &'a OpenLogs,
}

pub fn follow(call: &Call<'_>, follow: Follow) -> Result<Work<Lines>, Fault> {
    let wrong = |key: &str, why: String| failed(format!("the `{key}` of `{}` is wrong: {why}", call.capability));
    let pattern = follow.pattern.as_deref().map(FilePattern::parse).transpose().map_err(|why| wrong("pattern", why))?;
    let record_start = follow.record_start.map(|source| RegexBuilder::new(&source).size_limit(limits::MIB).build());
    let record_start = record_start.transpose().map_err(|why| wrong("record_start", why.to_string()))?;
    let most_lines = if call.caller.is_a_probe() { limits::PROBE_LINES } else { limits::LINES };
    let now = call.caller.daemon.now();
    let cursor_key = call.adapters.state.cursor_key;
    let open_logs = call.adapters.state.open_logs.clone();
    on_path(call, move |root, path| {
        let request = Request {
            root,
            path,
            pattern: pattern.as_ref(),
            record_start: record_start.as_ref(),
            most_lines,
            now,
            cursor_key,
            open_logs: &open_logs,
        };
        let lines = request.answer(follow.cursor.as_deref())?;
        let coverage = Coverage {
            lag_bytes: lines.lag_bytes,
            lost: lines.lost.clone(),
            skipped: lines.skipped.clone(),
            unknown_values: 0,
        };
        Ok(Answer { coverage, ..lines.into() })
    })
}

impl Request<'_> {
    fn answer(&self, cursor: Option<&str>) -> io::Result<Lines> {
        for tries in 1..=TRIES {
            match self.look(cursor, tries == TRIES) {
                Err(error) if is_race(&error) => {}
                answer => return answer,
            }
        }
        match cursor {
            Some(cursor) => Ok(Lines { cursor: cursor.into(), ..Lines::default() }),
            None => Err(race()),
        }
    }

    fn look(&self, given: Option<&str>, is_last_try: bool) -> io::Result<Lines> {
        let mut folders = Folders::new(self.root);
        let selection = Selection::find(self, &mut folders)?;
        let mut lost = Vec::new();
        let before = match given.map(|text| Cursor::open(text, self.cursor_key)).transpose()? {
            Some(Given::Current(cursor)) => cursor,
            Some(Given::Released(old)) => old.upgrade(self, &mut folders, &mut lost)?,
            Some(Given::Foreign) => {
                let reason = "its cursor is from another host, or from before this host was enrolled again";
                lost.push(self.loss(self.path, reason, 0));
                Cursor::new()
            }
            None => Cursor::new(),
        };
        let mut descriptors = Descriptors::new(self.root, self.open_logs, before.follower);
        let mut tracked = Tracker::new(self, &selection, &mut folders, &mut descriptors).track(&before)?;
        // A file that is renamed while its folder is being listed may be missed, and would be taken for deleted.
        if tracked.has_searched && !is_last_try && folders.has_any_changed() {
            return Err(race());
        }
        lost.append(&mut tracked.lost);
        let skipped = selection.skipped.iter().cloned().chain(tracked.skipped).collect();
        let mut reader = Reader::new(self, &mut descriptors, Lines { lost, skipped, ..Lines::default() });
        let files = reader.read_all(tracked.files);
        let mut lines = reader.finish();
        let after = Cursor { follower: before.follower, selection: self.fingerprint(), files };
        let is_unchanged = given.is_some() && after == before && lines.lost.is_empty();
        descriptors.keep(&before, &after);
        if is_unchanged && after.files.iter().all(|file| file.is_rotated && file.is_quiet) {
            return Err(self.nothing_to_follow(&lines.skipped));
        }
        let is_blind = after.files.iter().all(|file| lines.skipped.iter().any(|it| it.file == self.show(&file.name())));
        if is_unchanged && is_blind {
            return Err(self.nothing_to_follow(&lines.skipped));
        }
        lines.cursor = after.seal(self.cursor_key);
        Ok(lines)
    }

    fn nothing_to_follow(&self, skipped: &[Skipped]) -> io::Error {
        match (skipped.first(), self.pattern) {
            (Some(Skipped { file, error }), _) => io::Error::other(format!("{file} cannot be read: {error}")),
            (None, Some(pattern)) => io::Error::other(format!("no file matches `{}`", pattern.source)),
            (None, None) => rustix::io::Errno::NOENT.into(),
        }
    }

    /// It changes when other files are asked for.
    fn fingerprint(&self) -> String {
        let pattern = self.pattern.map_or("", |pattern| &pattern.source);
        let bytes = |path: &Path| path.as_os_str().as_encoded_bytes().to_vec();
        Digest::of_parts(&[&bytes(&self.root.path), &bytes(self.path), pattern.as_bytes()]).short()
    }

    /// A followed name as people know it: relative to the pattern's folder, or else to the root.
    fn show(&self, name: &Path) -> String {
        let relative = name.strip_prefix(self.path).ok().filter(|it| !it.as_os_str().is_empty());
        relative.unwrap_or(name).to_string_lossy().into_owned()
    }

    fn loss(&self, name: &Path, reason: impl ToString, bytes: u64) -> Loss {
        Loss { file: self.show(name), reason: reason.to_string(), bytes }
    }

    fn skip(&self, name: &Path, error: &io::Error) -> Skipped {
        Skipped { file: self.show(name), error: error.to_string() }
    }
}

/// The error for a file that is not what it was a moment ago.
fn race() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, "it is rotated too quickly to be read")
}

fn is_race(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::Interrupted
}
