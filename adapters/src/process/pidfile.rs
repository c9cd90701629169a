//! Reads a pidfile, and tells the process that wrote it from a later one that was given the same id.

use std::{
    fs::{self, Metadata},
    io::{self, ErrorKind, Read as _},
    os::unix::fs::{MetadataExt as _, OpenOptionsExt as _},
    path::Path,
};

use procfs::{
    Current as _, ProcResult, Uptime,
    process::{Process, Stat},
};
use rustix::fs::OFlags;
use wvm_types::{limits, text::clip};

/// The kernel gives the start of a process, and the time of a file, to about this many seconds.
const PRECISION: f64 = 0.1;
/// The same on a file system that keeps whole seconds, or only even ones.
const COARSE_PRECISION: f64 = 2.0;
/// A smaller step of the clock cannot be told from the time that the machine took to mount `/proc`.
const UNSEEN_STEP: f64 = 3.0;
/// A daemon writes its pidfile within this many seconds of its start.
const SLOWEST_START: f64 = 600.0;

pub struct Pidfile {
    pub pid: i32,
    metadata: Metadata,
}

#[derive(Debug, PartialEq)]
pub enum Writer {
    ThisProcess,
    AnEarlierProcess,
    /// The file looks older than the process, by about as much as the clock may have been set forward.
    Unclear,
}

impl Pidfile {
    /// There is none if the file does not exist. The id is on the first line, and PostgreSQL has more after it.
    pub fn read(path: &Path) -> Result<Option<Self>, String> {
        let read = || {
            let file = fs::File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
            let mut bytes = Vec::new();
            (&file).take(limits::KIB as u64).read_to_end(&mut bytes)?;
            io::Result::Ok((bytes, file.metadata()?))
        };
        let (bytes, metadata) = match read() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|error| format!("cannot read {}: {error}", path.display()))?,
        };
        let text = String::from_utf8_lossy(&bytes);
        let line = text.trim_start_matches('\u{feff}').trim_start().lines().next().unwrap_or_default();
        match line.trim_end_matches('\0').trim().parse() {
            Ok(pid @ 1..) => Ok(Some(Self { pid, metadata })),
            _ => Err(format!("{} starts with {:?}, which is no process id", path.display(), clip(line, 40))),
        }
    }

    /// A process cannot have written a file before it started.
    pub fn writer(&self, process: &Stat) -> ProcResult<Writer> {
        let uptime = Uptime::current()?.uptime;
        let age_of = |stat: &Stat| uptime - stat.starttime as f64 / procfs::ticks_per_second() as f64;
        let age_of_file = |metadata: &Metadata| -> io::Result<f64> {
            Ok(metadata.modified()?.elapsed().unwrap_or_default().as_secs_f64())
        };
        let older_by = age_of_file(&self.metadata)? - age_of(process);
        let precision = if self.metadata.mtime_nsec() == 0 { COARSE_PRECISION } else { PRECISION };
        // `/proc` is mounted as process 1 starts, and keeps the time that the clock showed then.
        let init = Process::new(1).and_then(|init| init.stat()).map_or(uptime, |init| age_of(&init));
        let clock_step = age_of_file(&fs::metadata("/proc")?)? - init;
        Ok(judge(older_by, precision, clock_step))
    }
}

/// The file looks `older_by` seconds older than the process. The clock has been set forward by `clock_step` since the
/// machine started, which makes all that was written before then look that much older.
fn judge(older_by: f64, precision: f64, clock_step: f64) -> Writer {
    if older_by <= precision {
        Writer::ThisProcess
    } else if older_by <= UNSEEN_STEP || (clock_step - SLOWEST_START..=clock_step + UNSEEN_STEP).contains(&older_by) {
        Writer::Unclear
    } else {
        Writer::AnEarlierProcess
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_older_than_its_process_is_stale_unless_a_step_of_the_clock_explains_that() {
        let years = 1e9;
        assert_eq!(judge(-5.0, PRECISION, 0.0), Writer::ThisProcess);
        assert_eq!(judge(3600.0, PRECISION, 0.0), Writer::AnEarlierProcess);
        assert_eq!(judge(1.0, PRECISION, 0.0), Writer::Unclear);
        assert_eq!(judge(years - 2.0, PRECISION, years), Writer::Unclear);
        assert_eq!(judge(3600.0, PRECISION, years), Writer::AnEarlierProcess);
    }
}
