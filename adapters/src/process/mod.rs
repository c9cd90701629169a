//! `process`: lists and signals the processes that a named matcher picks.

mod matcher;
mod pidfile;

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;
use procfs::{Current as _, Uptime, process::Process};
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{
    Fault, Name, Problems, Short, limits,
    text::{hint, join},
};

use self::matcher::{Found, Matcher};
use crate::{
    Adapter, Operation, Resource, failed,
    host::CPU_WINDOW,
    operation::{Call, NoArguments},
    work::Work,
};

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

pub fn adapter() -> Adapter {
    let dry_run = |_: &Order| Signalled { ok: true, pids: Vec::new(), error: None };
    Adapter::new(
        "process",
        Resource::Name,
        vec![Operation::read("list", list), Operation::change("signal", signal, dry_run)],
    )
    .configured_in("process.matchers", |spec| spec.process.matchers.keys().collect())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Processes {
    matchers: BTreeMap<Name, Short<Matcher>>,
    /// That of each matcher's last listing.
    #[serde(skip)]
    last_cpu: Arc<Mutex<HashMap<Name, CpuSample>>>,
}

impl Processes {
    pub fn check(&mut self, base: &Path, problems: &mut Problems) {
        for (name, Short(matcher)) in &mut self.matchers {
            problems.take(format!("adapters/process/matchers/{name}"), matcher.check(base));
        }
    }
}

#[derive(Serialize, JsonSchema)]
struct Listing {
    count: usize,
    /// By process id. There may be fewer than `count`.
    processes: Vec<Details>,
}

#[derive(Serialize, JsonSchema)]
struct Details {
    pid: i32,
    name: String,
    uid: u32,
    rss_bytes: u64,
    /// Of one core, since the last listing.
    cpu_percent: f64,
    /// `running`, `sleeping`, `blocked`, `stopped` or `idle`.
    state: &'static str,
    age_seconds: u64,
    threads: i64,
    /// It is left out if the daemon may not see the process's descriptors.
    #[serde(skip_serializing_if = "Option::is_none")]
    open_files: Option<usize>,
}

/// The ticks of processor time that processes had used, by their id and their time of start.
struct CpuSample {
    at: Instant,
    ticks: HashMap<(i32, u64), u64>,
}

impl CpuSample {
    fn of(found: &[Found]) -> Self {
        let ticks = found.iter().map(|Found { stat, .. }| ((stat.pid, stat.starttime), stat.utime + stat.stime));
        Self { at: Instant::now(), ticks: ticks.collect() }
    }
}

fn list(call: &Call<'_>, _: NoArguments) -> Result<Work<Listing>, Fault> {
    let matcher = call.resource(&call.spec().process.matchers)?.0.clone();
    let name = call.resource_name()?;
    let last_cpu = call.spec().process.last_cpu.clone();
    Ok(Work::blocking(move || {
        let mut found = matcher.find().map_err(failed)?;
        let recent = last_cpu.lock().remove(&name).filter(|sample| sample.at.elapsed() < CPU_WINDOW.end);
        let is_known =
            |sample: &CpuSample| found.iter().all(|it| sample.ticks.contains_key(&(it.stat.pid, it.stat.starttime)));
        let before = recent.filter(is_known).unwrap_or_else(|| CpuSample::of(&found));
        if !found.is_empty() && before.at.elapsed() < CPU_WINDOW.start {
            std::thread::sleep(CPU_WINDOW.start.saturating_sub(before.at.elapsed()));
            found = matcher.find().map_err(failed)?;
        }
        last_cpu.lock().insert(name, CpuSample::of(&found));
        let uptime = Uptime::current().map_err(failed)?.uptime;
        let processes = found.iter().take(limits::PROCESSES).map(|it| describe(it, &before, uptime)).collect();
        Ok(Listing { count: found.len(), processes })
    }))
}

fn describe(Found { stat, uid, name }: &Found, before: &CpuSample, uptime: f64) -> Details {
    let seconds = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64;
    // A process that the sample lacks has started since.
    let earlier = before.ticks.get(&(stat.pid, stat.starttime)).copied().unwrap_or(0);
    let busy = seconds((stat.utime + stat.stime).saturating_sub(earlier)) / before.at.elapsed().as_secs_f64();
    Details {
        pid: stat.pid,
        name: name.clone(),
        uid: *uid,
        rss_bytes: stat.rss * procfs::page_size(),
        cpu_percent: (busy * 1000.0).round() / 10.0,
        state: match stat.state {
            'R' => "running",
            'D' => "blocked",
            'T' | 't' => "stopped",
            'I' => "idle",
            _ => "sleeping",
        },
        age_seconds: (uptime - seconds(stat.starttime)) as u64,
        threads: stat.num_threads,
        open_files: Process::new(stat.pid).and_then(|process| process.fd_count()).ok(),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Order {
    /// `HUP`, `INT`, `QUIT`, `KILL`, `USR1`, `USR2`, `TERM`, `CONT` or `STOP`.
    signal: String,
}

#[derive(Serialize, JsonSchema)]
struct Signalled {
    /// Whether any process was signalled.
    ok: bool,
    pids: Vec<i32>,
    error: Option<&'static str>,
}

fn signal(call: &Call<'_>, order: Order) -> Result<Work<Signalled>, Fault> {
    let matcher = call.resource(&call.spec().process.matchers)?.0.clone();
    let wanted = order.signal.to_uppercase();
    let wanted = wanted.strip_prefix("SIG").unwrap_or(&wanted);
    let (_, signal) = SIGNALS.into_iter().find(|(name, _)| *name == wanted).ok_or_else(|| {
        let known = SIGNALS.map(|(name, _)| name);
        failed(format!("`{}` cannot send that signal: {}", call.capability, hint(wanted, known)))
    })?;
    Ok(Work::blocking(move || {
        let mut found = matcher.find().map_err(|why| failed(format!("no process was signalled: {why}")))?;
        found.retain(|it| it.stat.pid != 1 && it.stat.pid.unsigned_abs() != std::process::id());
        if found.len() > limits::PROCESSES {
            let why = format!("{} processes match, over the limit of {}", found.len(), limits::PROCESSES);
            return Err(Fault::Denied(why));
        }
        let mut pids = Vec::new();
        for process in &found {
            match send(process, signal) {
                Ok(()) => pids.push(process.stat.pid),
                Err(Errno::SRCH) => {}
                Err(error) => {
                    let earlier = if pids.is_empty() { "no process".into() } else { join(&pids, ", ") };
                    let pid = process.stat.pid;
                    return Err(failed(format!("cannot signal process {pid}: {error}. It had signalled {earlier}")));
                }
            }
        }
        Ok(Signalled { ok: !pids.is_empty(), error: pids.is_empty().then_some("no process matches"), pids })
    }))
}

/// Signals the very process that was found, and never a later one that has been given its id.
fn send(found: &Found, signal: Signal) -> Result<(), Errno> {
    let pid = Pid::from_raw(found.stat.pid).ok_or(Errno::SRCH)?;
    let descriptor = pidfd_open(pid, PidfdFlags::empty());
    let now = Process::new(found.stat.pid).and_then(|process| process.stat());
    if !now.is_ok_and(|now| now.starttime == found.stat.starttime) {
        return Err(Errno::SRCH);
    }
    match descriptor {
        Ok(descriptor) => pidfd_send_signal(descriptor, signal),
        // Linux has no such descriptors before 5.3, and some containers forbid them.
        Err(Errno::NOSYS | Errno::PERM) => kill_process(pid, signal),
        Err(error) => Err(error),
    }
}
