//! Reads lines from a file without reading all of it.

use std::{
    fs::File,
    io::{self, Read as _, Seek as _, SeekFrom},
};

use serde_json::{Value, json};
use wvm_types::{limits, text::clip};

pub fn read_from(file: &mut File, offset: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(offset))?;
    file.take(limits::FILE_READ_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn text(line: &[u8]) -> String {
    clip(String::from_utf8_lossy(line).trim_end_matches(['\r', '\n']), limits::LINE_BYTES)
}

pub fn last_stretch(file: &mut File) -> io::Result<(u64, Vec<u8>)> {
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

#[cfg(test)]
mod tests {
    use std::io::Write as _;

    use super::*;

    #[test]
    fn the_tail_of_a_large_file_is_whole_lines() {
        let mut log = tempfile::NamedTempFile::new().unwrap();
        log.write_all((0..200_000).map(|n| format!("{n}\n")).collect::<String>().as_bytes()).unwrap();
        assert_eq!(tail(log.reopen().unwrap(), 2).unwrap(), json!({"lines": ["199998", "199999"]}));
    }
}
