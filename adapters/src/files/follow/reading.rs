//! Reads the new lines or records of the tracked files, as many as one answer may have.

use std::{fs::File, io};

use rustix::fs::{SeekFrom, seek};
use wvm_types::{Span, Time, limits};

use super::{
    Lines, Request,
    cursor::{Position, Sighting, read_at},
    is_race,
    open_logs::Descriptors,
    tracking::Tracked,
};

const CHUNK_BYTES: u64 = 2 * limits::EVENT_BYTES as u64;
/// How much one call reads at most, of which all but the answer is holes and the ends of overlong lines.
const SCANNED_BYTES: u64 = 32 * limits::MIB as u64;
/// A record is taken to be whole once its file has not been written for this long.
const RECORD_PAUSE: Span = Span::seconds(1);
/// A writer is taken to be done with a rotated file once it has not been written for this long.
const ROTATED_QUIET: Span = Span::seconds(30);
/// The same for a file that still matches a pattern, such as yesterday's.
const MATCHING_QUIET: Span = Span::days(1);

pub struct Reader<'a, 'r> {
    request: &'a Request<'r>,
    descriptors: &'a mut Descriptors<'r>,
    answer: Lines,
    answer_bytes: usize,
    scanned_bytes: u64,
}

/// What may be made of the bytes at the end of a file, which nothing follows yet.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// More may come at any moment.
    Open,
    /// A record has all its lines.
    Paused,
    /// Even a line without its newline is whole.
    Closed,
}

impl<'a, 'r> Reader<'a, 'r> {
    pub fn new(request: &'a Request<'r>, descriptors: &'a mut Descriptors<'r>, answer: Lines) -> Self {
        Self { request, descriptors, answer, answer_bytes: 0, scanned_bytes: 0 }
    }

    pub fn finish(self) -> Lines {
        self.answer
    }

    /// Gives the positions for the next call.
    pub fn read_all(&mut self, files: Vec<Tracked>) -> Vec<Position> {
        let mut positions = Vec::new();
        let mut busiest = None;
        for Tracked { mut position, file } in files {
            if let Some(file) = file {
                let was_full = self.is_full();
                if let Err(error) = self.read_file(&mut position, &file)
                    && !is_race(&error)
                {
                    self.answer.skipped.push(self.request.skip(&position.name(), &error));
                }
                if self.is_full() {
                    self.answer.lag_bytes += position.unread_bytes();
                }
                if self.is_full() && !was_full {
                    busiest = Some(position.clone());
                }
                position.is_quiet |= position.unread_bytes() == 0 && self.is_abandoned(&position, &file);
            }
            if !(position.is_quiet && position.is_detached) {
                positions.push(position);
            }
        }
        // The log that filled this answer comes last in the next, so that it cannot starve the others.
        positions.sort_by_key(|position| busiest.as_ref().is_some_and(|busiest| position.has_the_name_of(busiest)));
        positions
    }

    fn is_full(&self) -> bool {
        self.answer.lines.len() >= self.request.most_lines
            || self.answer_bytes + limits::LINE_BYTES > limits::FILE_READ_BYTES
            || self.scanned_bytes >= SCANNED_BYTES
    }

    /// A file server's clock may be ahead of this host's, so a time in the future counts as long ago.
    fn is_long_ago(&self, nanos: i64, span: Span) -> bool {
        let (then, now) = (Time::from_millis(nanos / 1_000_000), self.request.now);
        now.since(then).max(then.since(now)) >= span
    }

    fn is_abandoned(&self, position: &Position, file: &Sighting) -> bool {
        if position.is_rotated {
            return self.is_long_ago(file.changed, ROTATED_QUIET);
        }
        self.request.pattern.is_some() && self.is_long_ago(file.modified, MATCHING_QUIET)
    }

    fn read_file(&mut self, position: &mut Position, sighting: &Sighting) -> io::Result<()> {
        if position.unread_bytes() == 0 || self.is_full() {
            return Ok(());
        }
        let file = self.descriptors.open(sighting)?;
        let ending = if self.is_abandoned(position, sighting) {
            Ending::Closed
        } else if self.is_long_ago(sighting.modified, RECORD_PAUSE) {
            Ending::Paused
        } else {
            Ending::Open
        };
        let label = self.request.pattern.map(|_| self.request.show(&position.name()));
        while position.unread_bytes() > 0 && !self.is_full() {
            // The mark is read together with the lines, in case the file has just been truncated and written again.
            let start = position.mark_start();
            let end = position.size.min(position.offset + CHUNK_BYTES);
            let bytes = read_at(&file, start, end - start)?;
            if (bytes.len() as u64) < end - start || !position.fits_bytes(&bytes) {
                break;
            }
            let unread = &bytes[(position.offset - start) as usize..];
            self.scanned_bytes += unread.len() as u64;
            if unread[0] == 0 && skip_hole(position, &file)? {
                continue;
            }
            let taken = self.take_records(position, unread, (end == position.size).then_some(ending), label.as_deref());
            if taken == 0 {
                break;
            }
            position.offset += taken as u64;
            position.mark = position.mark_of(&bytes, start);
        }
        Ok(())
    }

    /// Adds the whole records in `bytes` to the answer, and says how many bytes they took. There is no `ending` if the
    /// file goes on after `bytes`.
    fn take_records(
        &mut self,
        position: &mut Position,
        bytes: &[u8],
        ending: Option<Ending>,
        label: Option<&str>,
    ) -> usize {
        let mut taken = 0;
        while taken < bytes.len() && !self.is_full() {
            let rest = &bytes[taken..];
            // A writer that does not append leaves zeros in the place of what was truncated.
            if let zeros @ 1.. = rest.iter().take_while(|byte| **byte == 0).count() {
                taken += zeros;
                continue;
            }
            let last_newline = || rest.iter().rposition(|byte| *byte == b'\n');
            let (length, is_whole) = match (self.record_length(rest), ending) {
                (Some(length), _) => (length, true),
                (None, Some(Ending::Closed)) => (rest.len(), true),
                (None, Some(Ending::Paused)) if let Some(end) = last_newline() => (end + 1, true),
                // It fills a whole chunk. The last newline is left, so that the line after it can start a record.
                (None, None) if taken == 0 => (last_newline().filter(|end| *end > 0).unwrap_or(rest.len()), false),
                (None, _) => break,
            };
            if !position.is_skipping {
                self.push(position, &rest[..length], is_whole, label);
            }
            position.is_skipping = !is_whole;
            taken += length;
        }
        taken
    }

    /// The length of the first record in `bytes`, if its end is in sight.
    fn record_length(&self, bytes: &[u8]) -> Option<usize> {
        let mut lines = bytes.split_inclusive(|byte| *byte == b'\n').take_while(|line| line.ends_with(b"\n"));
        let mut length = lines.next()?.len();
        let Some(record_start) = self.request.record_start else { return Some(length) };
        for line in lines {
            if record_start.is_match(line.trim_ascii_end()) {
                return Some(length);
            }
            length += line.len();
        }
        None
    }

    fn push(&mut self, position: &Position, record: &[u8], is_whole: bool, label: Option<&str>) {
        let whole = String::from_utf8_lossy(record);
        let whole = whole.trim_end_matches(['\r', '\n']);
        let (kept, json_bytes) = fitting_start(whole);
        let mut line = kept.to_owned();
        if kept.len() < whole.len() || !is_whole {
            let reason = format!("a line was over the limit of {}, and was cut", limits::size(limits::LINE_BYTES));
            self.answer.lost.push(self.request.loss(&position.name(), reason, (whole.len() - kept.len()) as u64));
            line.push('…');
        }
        self.answer_bytes += json_bytes + label.map_or(0, str::len);
        self.answer.lines.push(line);
        self.answer.files.extend(label.map(str::to_owned));
    }
}

/// As much of `text` as is within the limit of a line when it is written as JSON, and its size then.
fn fitting_start(text: &str) -> (&str, usize) {
    let mut json_bytes = 0;
    for (index, byte) in text.bytes().enumerate() {
        let size = match byte {
            b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 2,
            ..b' ' => 6,
            _ => 1,
        };
        if json_bytes + size > limits::LINE_BYTES {
            return (&text[..text.floor_char_boundary(index)], json_bytes);
        }
        json_bytes += size;
    }
    (text, json_bytes)
}

/// Moves past a hole in a sparse file, which may be gigabytes long. Says whether there was one.
fn skip_hole(position: &mut Position, file: &File) -> io::Result<bool> {
    let data = seek(file, SeekFrom::Data(position.offset)).unwrap_or(position.offset).min(position.size);
    if data == position.offset {
        return Ok(false);
    }
    position.offset = data;
    let start = position.mark_start();
    position.mark = position.mark_of(&read_at(file, start, position.marked() - start)?, start);
    Ok(true)
}
