//! Reads the last lines of a file, or those after a cursor, without reading all of it.

use std::{
    fs::File,
    io::{self, Read as _, Seek as _, SeekFrom},
    os::unix::fs::MetadataExt as _,
};

use serde_json::{Value, json};
use wvm_types::{limits, text::clip};

/// A cursor before the start of whatever file turns up.
pub const START: &str = "0:0";

fn read_from(file: &mut File, offset: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(offset))?;
    file.take(limits::FILE_READ_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn text(line: &[u8]) -> String {
    clip(String::from_utf8_lossy(line).trim_end_matches(['\r', '\n']), limits::LINE_BYTES)
}

fn last_stretch(file: &mut File) -> io::Result<(u64, Vec<u8>)> {
    let start = file.metadata()?.len().saturating_sub(limits::FILE_READ_BYTES as u64);
    Ok((start, read_from(file, start)?))
}

pub fn tail(mut file: File, count: usize) -> io::Result<Value> {
    let (start, bytes) = last_stretch(&mut file)?;
    let lines: Vec<&[u8]> = bytes.split_inclusive(|byte| *byte == b'\n').collect();
    // A stretch from the middle of a file begins with part of a line.
    let first = lines.len().saturating_sub(count).max(usize::from(start > 0 && lines.len() > 1));
    Ok(json!({"lines": lines[first..].iter().map(|line| text(line)).collect::<Vec<_>>()}))
}

/// A cursor is an inode and an offset. A file that was replaced or cut is read from its start.
pub fn follow(mut file: File, cursor: Option<&str>) -> io::Result<Value> {
    let metadata = file.metadata()?;
    let (mut lines, inode) = (Vec::new(), metadata.ino());
    let mut offset;
    if let Some(cursor) = cursor {
        let (known, at) = (cursor.split_once(':'))
            .and_then(|(inode, offset)| Some((inode.parse::<u64>().ok()?, offset.parse::<u64>().ok()?)))
            .ok_or_else(|| io::Error::other("the cursor is not one that `files.follow` gave"))?;
        offset = if known == inode && at <= metadata.len() { at } else { 0 };
        let bytes = read_from(&mut file, offset)?;
        let is_whole = |line: &&[u8]| line.ends_with(b"\n") || line.len() == limits::FILE_READ_BYTES;
        for line in bytes.split_inclusive(|byte| *byte == b'\n').take_while(is_whole).take(limits::LINES) {
            offset += line.len() as u64;
            lines.push(text(line));
        }
    } else {
        let (start, bytes) = last_stretch(&mut file)?;
        offset = start + bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end as u64 + 1);
    }
    Ok(json!({"lines": lines, "cursor": format!("{inode}:{offset}")}))
}

#[cfg(test)]
mod tests {
    use std::io::Write as _;

    use super::*;

    #[test]
    fn each_whole_line_is_followed_once_and_a_new_file_from_its_start() {
        let mut log = tempfile::NamedTempFile::new().unwrap();
        let mut cursor = None::<String>;
        let mut next = |log: &mut tempfile::NamedTempFile, more: &str| {
            log.write_all(more.as_bytes()).unwrap();
            let answer = follow(log.reopen().unwrap(), cursor.as_deref()).unwrap();
            cursor = answer["cursor"].as_str().map(str::to_owned);
            answer["lines"].clone()
        };
        assert_eq!(next(&mut log, "old\nha"), json!([]));
        assert_eq!(next(&mut log, "lf\r\nnext\npart"), json!(["half", "next"]));
        assert_eq!(next(&mut log, ""), json!([]));
        assert_eq!(
            next(&mut tempfile::NamedTempFile::new().unwrap(), "a much longer first line\n"),
            json!(["a much longer first line"])
        );
    }

    #[test]
    fn the_tail_of_a_large_file_is_whole_lines() {
        let mut log = tempfile::NamedTempFile::new().unwrap();
        log.write_all((0..200_000).map(|n| format!("{n}\n")).collect::<String>().as_bytes()).unwrap();
        assert_eq!(tail(log.reopen().unwrap(), 2).unwrap(), json!({"lines": ["199998", "199999"]}));
    }
}
