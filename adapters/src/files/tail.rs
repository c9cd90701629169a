//! `files.tail`: the last lines of a file, without reading all of it.

use std::{
    fs::File,
    io::{self, Read as _, Seek as _, SeekFrom},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Fault, limits, text::clip};

use super::root::on_path;
use crate::{failed, operation::Call, work::Work};

const DEFAULT_LINES: usize = 10;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Count {
    lines: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct Tail {
    lines: Vec<String>,
}

pub fn tail(call: &Call<'_>, Count { lines }: Count) -> Result<Work<Tail>, Fault> {
    let count = lines.unwrap_or(DEFAULT_LINES);
    if count > limits::LINES {
        return Err(failed(format!("`{}` gives at most {} lines", call.capability, limits::LINES)));
    }
    on_path(call, move |root, path| {
        let lines = last_lines(root.open_to_read(&root.resolve(path)?)?, count)?;
        Ok(Tail { lines }.into())
    })
}

fn last_lines(mut file: File, count: usize) -> io::Result<Vec<String>> {
    let start = file.metadata()?.len().saturating_sub(limits::FILE_READ_BYTES as u64);
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(start))?;
    file.take(limits::FILE_READ_BYTES as u64).read_to_end(&mut bytes)?;
    let lines: Vec<&[u8]> = bytes.split_inclusive(|byte| *byte == b'\n').collect();
    // A stretch from the middle of a file begins with part of a line.
    let first = lines.len().saturating_sub(count).max(usize::from(start > 0 && lines.len() > 1));
    let text = |line: &&[u8]| clip(String::from_utf8_lossy(line).trim_end_matches(['\r', '\n']), limits::LINE_BYTES);
    Ok(lines[first..].iter().map(text).collect())
}

#[cfg(test)]
mod tests {
    use std::io::Write as _;

    use super::*;

    #[test]
    fn the_tail_of_a_large_file_is_whole_lines() {
        let mut log = tempfile::NamedTempFile::new().unwrap();
        log.write_all((0..200_000).map(|n| format!("{n}\n")).collect::<String>().as_bytes()).unwrap();
        assert_eq!(last_lines(log.reopen().unwrap(), 2).unwrap(), ["199998", "199999"]);
    }
}
