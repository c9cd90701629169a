//! Which processes a matcher means. Where that is in doubt, the answer is an error and never a guess.

use std::{
    io::Read as _,
    path::{Path, PathBuf},
};

use procfs::{
    ProcError, ProcResult,
    process::{Process, Stat},
};
use rustix::{
    io::Errno,
    process::{Pid, geteuid, test_kill_process},
};
use schemars::JsonSchema;
use serde::Deserialize;
use wvm_types::Pattern;

use super::pidfile::{Pidfile, Writer};

/// The kernel keeps this much of a program's name.
const NAME_BYTES: usize = 15;
const HIDDEN: &str = "other users' processes are hidden from the daemon, by `hidepid` or `ProtectProc`";

/// A process matches if it meets every key that is given.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Matcher {
    name: Option<String>,
    cmdline: Option<Pattern>,
    pidfile: Option<PathBuf>,
    uid: Option<u32>,
}

impl From<String> for Matcher {
    fn from(name: String) -> Self {
        Self { name: Some(name), ..Self::default() }
    }
}

pub struct Found {
    pub stat: Stat,
    pub uid: u32,
    /// The matcher's name if it has one, since the kernel's may be cut short.
    pub name: String,
}

enum Verdict {
    Match(Box<Found>),
    Other,
    /// The matcher's name is what the kernel keeps of this longer name.
    LongerName(String),
    /// The kernel's part of the name matches, and the rest cannot be seen.
    NameUnseen(i32),
}

impl Matcher {
    pub fn check(&mut self, base: &Path) -> Result<(), &'static str> {
        self.pidfile = self.pidfile.as_ref().map(|path| base.join(path));
        if self.name.is_none() && self.cmdline.is_none() && self.pidfile.is_none() {
            return Err("give a `name`, a `cmdline` or a `pidfile`");
        }
        Ok(())
    }

    pub fn find(&self) -> Result<Vec<Found>, String> {
        match &self.pidfile {
            Some(path) => self.find_by_pidfile(path).map(Vec::from_iter),
            None => self.search(),
        }
    }

    fn search(&self) -> Result<Vec<Found>, String> {
        let mut found = Vec::new();
        let mut longer_name = None;
        for process in procfs::process::all_processes().map_err(|why| why.to_string())? {
            match process.and_then(|process| self.judge(&process)) {
                Ok(Verdict::Match(process)) => found.push(*process),
                Ok(Verdict::LongerName(name)) => longer_name = Some(name),
                Ok(Verdict::NameUnseen(pid)) => {
                    return Err(format!(
                        "the name of process {pid} begins as the matcher's does, and the daemon cannot see the rest: \
                         give the matcher a `cmdline` or a `pidfile`"
                    ));
                }
                Ok(Verdict::Other) | Err(ProcError::PermissionDenied(_)) => {}
                Err(error) if has_exited(&error) => {}
                Err(error) => return Err(error.to_string()),
            }
        }
        if !found.is_empty() {
            return Ok(found);
        }
        if let Some(name) = longer_name {
            return Err(format!(
                "the matcher's name is only the first {NAME_BYTES} bytes of `{name}`: write the whole name if that is \
                 meant, and else add a `cmdline`"
            ));
        }
        let sees_all = Process::new(1).and_then(|init| init.stat()).is_ok();
        if !sees_all && self.uid != Some(geteuid().as_raw()) {
            return Err(format!("{HIDDEN}: if the process is the daemon's own, give the matcher its `uid`"));
        }
        Ok(found)
    }

    fn find_by_pidfile(&self, path: &Path) -> Result<Option<Found>, String> {
        let Some(pidfile) = Pidfile::read(path)? else { return Ok(None) };
        let judged = Process::new(pidfile.pid).and_then(|process| {
            // A thread has an id of the same kind, which may once have been the process's.
            if process.status()?.tgid == pidfile.pid { self.judge(&process) } else { Ok(Verdict::Other) }
        });
        let exists = || Pid::from_raw(pidfile.pid).is_some_and(|pid| test_kill_process(pid) == Err(Errno::PERM));
        let found = match judged {
            Ok(Verdict::Match(found)) => *found,
            Ok(_) => return Ok(None),
            Err(_) if exists() => return Err(format!("process {} exists, but {HIDDEN}", pidfile.pid)),
            Err(error) if has_exited(&error) => return Ok(None),
            Err(error) => return Err(error.to_string()),
        };
        let is_described = self.name.is_some() || self.cmdline.is_some();
        let stale = format!("process {} started after {} was written", pidfile.pid, path.display());
        match (pidfile.writer(&found.stat).map_err(|why| why.to_string())?, is_described) {
            (Writer::ThisProcess, _) | (Writer::Unclear, true) => Ok(Some(found)),
            (Writer::Unclear, false) => {
                Err(format!("{stale}, unless the clock was set forward in between: give the matcher a `name` as well"))
            }
            (Writer::AnEarlierProcess, true) => Err(format!(
                "{stale}, so it may be another instance of the same program: remove the file, or restart the service"
            )),
            (Writer::AnEarlierProcess, false) => Ok(None),
        }
    }

    fn judge(&self, process: &Process) -> ProcResult<Verdict> {
        let stat = process.stat()?;
        let uid = process.uid()?;
        // A process whose first thread has exited shows as a zombie while its other threads run.
        let has_ended = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
        let begins_alike = self.name.as_ref().is_none_or(|name| *name == stat.comm || kernel_name(name) == stat.comm);
        if has_ended || !begins_alike || self.uid.is_some_and(|wanted| wanted != uid) {
            return Ok(Verdict::Other);
        }
        if let Some(pattern) = &self.cmdline
            && !pattern.matches(&arguments(process)?.join(" "))
        {
            return Ok(Verdict::Other);
        }
        let is_pinned = self.cmdline.is_some() || self.pidfile.is_some();
        let name = self.name.clone().unwrap_or_else(|| stat.comm.clone());
        if self.name.is_some() && name.len() >= NAME_BYTES {
            let whole_names = whole_names(process, &stat.comm)?;
            let is_as_the_kernel_has_it = name == stat.comm;
            match whole_names.first() {
                _ if whole_names.contains(&name) => {}
                Some(_) if is_as_the_kernel_has_it && is_pinned => {}
                Some(longer) if is_as_the_kernel_has_it => return Ok(Verdict::LongerName(longer.clone())),
                Some(_) => return Ok(Verdict::Other),
                None if is_as_the_kernel_has_it || is_pinned => {}
                None if has_exited_since(process) => return Ok(Verdict::Other),
                None => return Ok(Verdict::NameUnseen(stat.pid)),
            }
        }
        Ok(Verdict::Match(Box::new(Found { stat, uid, name })))
    }
}

fn has_exited(error: &ProcError) -> bool {
    match error {
        ProcError::NotFound(_) | ProcError::Incomplete(_) => true,
        ProcError::Io(error, _) => error.raw_os_error() == Some(Errno::SRCH.raw_os_error()),
        _ => false,
    }
}

/// A process that is exiting has given up its memory, and with it its arguments.
fn has_exited_since(process: &Process) -> bool {
    !process.stat().is_ok_and(|stat| stat.vsize > 0)
}

fn kernel_name(name: &str) -> String {
    String::from_utf8_lossy(&name.as_bytes()[..name.len().min(NAME_BYTES)]).into_owned()
}

fn arguments(process: &Process) -> ProcResult<Vec<String>> {
    let mut bytes = Vec::new();
    process.open_relative("cmdline")?.read_to_end(&mut bytes)?;
    let arguments = bytes.split(|byte| *byte == 0).filter(|argument| !argument.is_empty());
    Ok(arguments.map(|argument| String::from_utf8_lossy(argument).into_owned()).collect())
}

/// The names that the kernel may have cut `comm` from: those of the program, or else that of its script.
fn whole_names(process: &Process, comm: &str) -> ProcResult<Vec<String>> {
    let whole_name = |path: &str| {
        let name = path.rsplit('/').next().unwrap_or(path);
        (kernel_name(name) == comm).then(|| name.to_owned())
    };
    let arguments = arguments(process)?;
    let program = process.exe().unwrap_or_default();
    let program = program.to_string_lossy();
    let called = arguments.first().map_or("", String::as_str);
    // A server may have replaced its arguments by a title, as in `name: worker process`.
    let title = called.split([' ', ':']).next().unwrap_or_default();
    let own: Vec<String> =
        [program.trim_end_matches(" (deleted)"), title, called].into_iter().filter_map(whole_name).collect();
    if !own.is_empty() {
        return Ok(own);
    }
    Ok(Vec::from_iter(arguments.iter().skip(1).find_map(|argument| whole_name(argument))))
}
