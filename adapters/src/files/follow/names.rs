//! The names that rotation gives to old logs. A name alone never makes a file a log: it only says where to look.

use std::path::Path;

const COMPRESSED: [&str; 8] = ["gz", "xz", "zst", "bz2", "zip", "lz4", "lzo", "Z"];
/// A stamp with this many digits is a date. A shorter one may be the number of another program's log.
const DATE_DIGITS: usize = 6;

fn file_name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_encoded_bytes()
}

/// `.1`, `-20300131` or `_2030-01-31T08-00-00.000`.
fn is_stamp(text: &[u8]) -> bool {
    let is_allowed = |byte: &u8| byte.is_ascii_digit() || b".-_:TZ".contains(byte);
    text.first().is_some_and(|first| b".-_".contains(first)) && digits(text) > 0 && text.iter().all(is_allowed)
}

fn digits(text: &[u8]) -> usize {
    text.iter().filter(|byte| byte.is_ascii_digit()).count()
}

pub fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| COMPRESSED.iter().any(|known| extension == *known))
}

/// `app.log.1` for `app.log`.
pub fn has_a_stamp_after(old: &Path, log: &Path) -> bool {
    file_name(old).strip_prefix(file_name(log)).is_some_and(is_stamp)
}

/// The `-1` of `app-1.log`, for `app.log`.
fn stamp_inside<'a>(old: &'a Path, log: &Path) -> Option<&'a [u8]> {
    let stem = old.file_stem().filter(|_| old.extension() == log.extension())?;
    stem.as_encoded_bytes().strip_prefix(log.file_stem()?.as_encoded_bytes()).filter(|stamp| is_stamp(stamp))
}

/// Whether `old` has a name that only a rotation of `log` would be given.
pub fn is_a_rotation_of(old: &Path, log: &Path) -> bool {
    has_a_stamp_after(old, log) || stamp_inside(old, log).is_some_and(|stamp| digits(stamp) >= DATE_DIGITS)
}

/// Whether `old` has a name that a rotation of `log` might be given.
pub fn may_be_a_rotation_of(old: &Path, log: &Path) -> bool {
    has_a_stamp_after(old, log) || stamp_inside(old, log).is_some()
}

/// The logs that `old` would be a rotation of, if they were beside it. `worker-1` is not taken for one of `worker`.
pub fn possible_logs(old: &Path) -> impl Iterator<Item = &[u8]> {
    let name = old.as_os_str().as_encoded_bytes();
    let start = name.len() - file_name(old).len();
    (start + 1..name.len()).filter_map(move |end| {
        let (log, stamp) = name.split_at(end);
        let is_clear = log[start..].contains(&b'.') || stamp[0] == b'.' || digits(stamp) >= DATE_DIGITS;
        (is_stamp(stamp) && is_clear).then_some(log)
    })
}

/// Whether two names differ only in their numbers, as those of two old files of one log do.
pub fn differ_only_in_numbers(one: &Path, other: &Path) -> bool {
    let shape = |path| {
        let mut shape: Vec<u8> = file_name(path).iter().map(|c| if c.is_ascii_digit() { b'0' } else { *c }).collect();
        shape.dedup_by(|a, b| *a == b'0' && *b == b'0');
        shape
    };
    shape(one) == shape(other)
}
