//! A command and all that it starts, found by its process group and by a mark in its environment.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    io,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::{Child, Command};

/// Set to a value of its own for each call. It finds the children that have left the process group.
const MARK: &str = "WVM_CALL";
const LEFTOVER_PATIENCE: Duration = Duration::from_secs(5);

/// Dropping it before the command has exited kills them all.
pub struct Family {
    child: Option<Child>,
    mark: OsString,
    /// An empty file named after the mark, which outlasts a daemon that is killed.
    note: PathBuf,
}

impl Family {
    pub fn spawn(command: &mut Command, notes: &Path) -> io::Result<Self> {
        let mark = OsString::from(format!("{:032x}", rand::random::<u128>()));
        let mut family = Self { child: None, note: notes.join(&mark), mark };
        // A full disk must not stop the command that would free it.
        let _ = std::fs::File::create(&family.note);
        family.child = Some(spawn_unprotected(command.env(MARK, &family.mark).process_group(0))?);
        Ok(family)
    }

    pub fn child(&mut self) -> io::Result<&mut Child> {
        self.child.as_mut().ok_or(io::ErrorKind::NotFound.into())
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let status = self.child()?.wait().await;
        self.child = None;
        status
    }

    pub fn signal(&self, signal: Signal) {
        // The leader has not been reaped, so its id cannot have gone to another process.
        if let Some(group) = self.child.as_ref().and_then(|child| Pid::from_raw(child.id()?.try_into().ok()?)) {
            let _ = kill_process_group(group, signal);
            signal_marked(&HashSet::from([self.mark.clone()]), signal);
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = std::fs::remove_file(&self.note);
        if let (Some(mut child), Ok(runtime)) = (self.child.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { child.wait().await });
        }
    }
}

/// Starts a process without the daemon's protection from the kernel's out-of-memory killer.
///
/// A child copies its parent's score as it is made, so the daemon gives its own up for that moment. The kernel lets any
/// process go back down to the score that it was started with.
pub fn spawn_unprotected(command: &mut Command) -> io::Result<Child> {
    const SCORE: &str = "/proc/self/oom_score_adj";
    static SPAWNING: Mutex<()> = Mutex::new(());
    let spawning = SPAWNING.lock();
    let Some(own) = std::fs::read_to_string(SCORE).ok().filter(|score| score.starts_with('-')) else {
        drop(spawning);
        return command.spawn();
    };
    // Where the score cannot be changed, running the command still matters more.
    let _ = std::fs::write(SCORE, "0");
    let child = command.spawn();
    let _ = std::fs::write(SCORE, own);
    child
}

/// Signals each process that has one of these marks, and the group that it leads. Says how many there were.
fn signal_marked(marks: &HashSet<OsString>, signal: Signal) -> usize {
    let is_marked = |process: &procfs::process::Process| {
        process.environ().is_ok_and(|env| env.get(OsStr::new(MARK)).is_some_and(|mark| marks.contains(mark)))
    };
    let marked = procfs::process::all_processes().into_iter().flatten().flatten().filter(is_marked);
    let send = |pid: &Pid| kill_process_group(*pid, signal).or_else(|_| kill_process(*pid, signal)).is_ok();
    marked.filter_map(|process| Pid::from_raw(process.pid)).filter(send).count()
}

/// Kills the commands that were running when the daemon died, or they could go on to overtake their own undo.
/// Says whether there were any.
pub fn end_leftovers(notes: &Path) -> io::Result<bool> {
    std::fs::create_dir_all(notes)?;
    let marks = std::fs::read_dir(notes)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<HashSet<_>>>()?;
    let (start, mut found) = (Instant::now(), false);
    while !marks.is_empty() && signal_marked(&marks, Signal::KILL) > 0 && start.elapsed() < LEFTOVER_PATIENCE {
        found = true;
        std::thread::sleep(Duration::from_millis(10));
    }
    marks.iter().try_for_each(|mark| std::fs::remove_file(notes.join(mark))).map(|()| found)
}
