//! `process`: lists and signals the processes that a named matcher picks.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_types::{Capability, Effect, Fault, Name, Pattern, Problems, Short, limits, text::hint};

use crate::{Adapter, NoArguments, Prepared, arguments, failed, resource};

const SIGNALS: [(&str, Signal); 9] = [
    ("HUP", Signal::HUP),
    ("INT", Signal::INT),
    ("QUIT", Signal::QUIT),
    ("KILL", Signal::KILL),
    ("USR1", Signal::USR1),
    ("USR2", Signal::USR2),
    ("TERM", Signal::TERM),
    ("CONT", Signal::CONT),
    ("STOP", Signal::STOP),
];
/// The kernel keeps this much of a program's name.
const NAME_BYTES: usize = 15;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Processes {
    matchers: BTreeMap<Name, Short<Matcher>>,
}

/// A process matches if it meets every key that is given.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Matcher {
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Send {
    signal: String,
}

impl Processes {
    pub fn check(&mut self, base: &Path, problems: &mut Problems) {
        for (name, Short(matcher)) in &mut self.matchers {
            matcher.pidfile = matcher.pidfile.as_ref().map(|path| base.join(path));
            if matcher.name.is_none() && matcher.cmdline.is_none() && matcher.pidfile.is_none() {
                problems.add(format!("adapters/process/matchers/{name}"), "give a `name`, a `cmdline` or a `pidfile`");
            }
        }
    }
}

impl Matcher {
    fn find(&self) -> Result<Vec<(i32, Value)>, Fault> {
        if let Some(path) = &self.pidfile {
            let text = match std::fs::read_to_string(path) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
                read => read.map_err(|error| failed(format!("cannot read {}: {error}", path.display())))?,
            };
            return Ok(text
                .trim()
                .parse()
                .ok()
                .and_then(|pid| self.describe(&Process::new(pid).ok()?))
                .into_iter()
                .collect());
        }
        Ok(procfs::process::all_processes()
            .map_err(failed)?
            .filter_map(|process| self.describe(&process.ok()?))
            .collect())
    }

    fn describe(&self, process: &Process) -> Option<(i32, Value)> {
        let (stat, uid) = (process.stat().ok()?, process.uid().ok()?);
        let matches = stat.state != 'Z'
            && self.uid.is_none_or(|wanted| wanted == uid)
            && self.name.as_ref().is_none_or(|name| name[..name.floor_char_boundary(NAME_BYTES)] == stat.comm)
            && (self.cmdline.as_ref())
                .is_none_or(|line| process.cmdline().is_ok_and(|argv| line.matches(&argv.join(" "))));
        let rss_bytes = stat.rss * procfs::page_size();
        matches.then(|| (stat.pid, json!({"pid": stat.pid, "name": stat.comm, "uid": uid, "rss_bytes": rss_bytes})))
    }

    fn signal(&self, signal: Signal) -> Result<Value, Fault> {
        let mut pids: Vec<i32> = self.find()?.into_iter().map(|(pid, _)| pid).collect();
        pids.retain(|pid| *pid != 1 && pid.unsigned_abs() != std::process::id());
        if pids.len() > limits::PROCESSES {
            return Err(Fault::Denied(format!(
                "{} processes match, over the limit of {}",
                pids.len(),
                limits::PROCESSES
            )));
        }
        for pid in pids.iter().copied().filter_map(Pid::from_raw) {
            match kill_process(pid, signal) {
                Ok(()) | Err(rustix::io::Errno::SRCH) => {}
                Err(error) => return Err(failed(format!("cannot signal process {}: {error}", pid.as_raw_pid()))),
            }
        }
        Ok(json!({"ok": !pids.is_empty(), "pids": pids, "error": pids.is_empty().then_some("no process matches")}))
    }
}

impl Adapter for Processes {
    fn prepare(&self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let matcher = resource(&self.matchers, call, "process.matchers")?.0.clone();
        if call.operation() == "list" {
            let NoArguments {} = arguments(call, args)?;
            return Ok(Prepared::blocking(Effect::Read, Value::Null, move || {
                let found = matcher.find()?;
                let shown: Vec<&Value> = found.iter().take(limits::PROCESSES).map(|(_, process)| process).collect();
                Ok(json!({"count": found.len(), "processes": shown}))
            }));
        }
        let wanted = arguments::<Send>(call, args)?.signal.to_uppercase();
        let wanted = wanted.strip_prefix("SIG").unwrap_or(&wanted);
        let (_, signal) = SIGNALS.into_iter().find(|(name, _)| *name == wanted).ok_or_else(|| {
            failed(format!("`{call}` cannot send that signal: {}", hint(wanted, SIGNALS.map(|(name, _)| name))))
        })?;
        Ok(Prepared::blocking(Effect::Change, json!({"ok": true, "pids": [], "error": null}), move || {
            matcher.signal(signal)
        }))
    }

    fn resources(&self) -> Vec<&Name> {
        self.matchers.keys().collect()
    }
}
