//! `host`: what the machine is, and how it is doing.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    os::unix::ffi::OsStringExt as _,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use procfs::{Current as _, CurrentSI as _, KernelStats, LoadAverage, Meminfo, ProcResult, Uptime};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};
use wvm_types::{Fault, Identity, Labels, Name};

use crate::{
    Adapter, Operation, Resource,
    cgroup::MemoryGroups,
    failed,
    operation::{Call, NoArguments},
    work::Work,
};

/// CPU use is measured since the last call if that is in this range, and else over its shortest stretch.
pub(crate) const CPU_WINDOW: std::ops::Range<Duration> = Duration::from_millis(200)..Duration::from_secs(300);

pub fn adapter() -> Adapter {
    Adapter::new("host", Resource::None, vec![Operation::read("facts", facts), Operation::read("metrics", metrics)])
}

fn facts(call: &Call<'_>, _: NoArguments) -> Result<Work<Facts>, Fault> {
    let host = call.adapters.host.clone();
    Ok(Work::blocking(move || host.facts().map_err(failed)))
}

fn metrics(call: &Call<'_>, _: NoArguments) -> Result<Work<Metrics>, Fault> {
    let host = call.adapters.host.clone();
    Ok(Work::blocking(move || host.metrics().map_err(failed)))
}

#[derive(Serialize, JsonSchema)]
struct Facts {
    name: Name,
    #[schemars(with = "BTreeMap<String, String>")]
    labels: Labels,
    hostname: String,
    os: String,
    kernel: String,
    arch: &'static str,
    cpus: usize,
    /// The machine's. In a container, `memory_limit_bytes` of the metrics may be less.
    memory_bytes: u64,
    uptime_seconds: u64,
    /// It is new each time that the machine starts.
    boot_id: Option<String>,
}

/// The metrics that take no time to read.
#[derive(Serialize, JsonSchema)]
struct QuickMetrics {
    load1: f64,
    load5: f64,
    load15: f64,
    memory_available_bytes: u64,
    memory_used_percent: f64,
    /// The limit of the daemon's control group, as in a container, or else the machine's memory.
    memory_limit_bytes: u64,
    memory_limit_used_percent: f64,
    /// The disk under each of the host's file roots.
    roots: BTreeMap<String, Disk>,
}

#[derive(Serialize, JsonSchema)]
struct Metrics {
    #[serde(flatten)]
    quick: QuickMetrics,
    cpu_percent: f64,
    /// The local disks, by mount point.
    disks: BTreeMap<String, Disk>,
}

#[derive(Serialize, JsonSchema)]
struct Disk {
    total_bytes: u64,
    free_bytes: u64,
    used_percent: f64,
    inodes_used_percent: f64,
}

/// `host` in conditions. What cannot be read is left out, so that a condition on it is an error.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Variable {
    #[serde(flatten)]
    facts: Option<Facts>,
    #[serde(flatten)]
    metrics: Option<QuickMetrics>,
}

#[derive(Clone)]
pub struct Host {
    me: Arc<Identity>,
    roots: BTreeMap<Name, PathBuf>,
    memory_groups: Arc<MemoryGroups>,
    last_cpu: Arc<Mutex<Option<Cpu>>>,
}

#[derive(Clone, Copy)]
struct Cpu {
    at: Instant,
    busy_ticks: u64,
    all_ticks: u64,
}

impl Cpu {
    fn now() -> ProcResult<Self> {
        let cpu = KernelStats::current()?.total;
        let busy_ticks =
            cpu.user + cpu.nice + cpu.system + [cpu.irq, cpu.softirq, cpu.steal].iter().flatten().sum::<u64>();
        Ok(Self { at: Instant::now(), busy_ticks, all_ticks: busy_ticks + cpu.idle + cpu.iowait.unwrap_or(0) })
    }
}

impl Host {
    pub fn new(me: Arc<Identity>, roots: BTreeMap<Name, PathBuf>) -> Self {
        Self { me, roots, memory_groups: MemoryGroups::of_this_process().into(), last_cpu: Arc::default() }
    }

    pub fn variable(&self) -> Value {
        json!(Variable { facts: self.facts().ok(), metrics: self.quick_metrics().ok() })
    }

    fn facts(&self) -> ProcResult<Facts> {
        let uname = rustix::system::uname();
        let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
        let os = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux");
        Ok(Facts {
            name: self.me.name.clone(),
            labels: self.me.labels.clone(),
            hostname: uname.nodename().to_string_lossy().into_owned(),
            os: os.trim_matches('"').into(),
            kernel: uname.release().to_string_lossy().into_owned(),
            arch: std::env::consts::ARCH,
            cpus: std::thread::available_parallelism()?.get(),
            memory_bytes: Meminfo::current()?.mem_total,
            uptime_seconds: Uptime::current()?.uptime as u64,
            boot_id: procfs::sys::kernel::random::boot_id().ok(),
        })
    }

    fn quick_metrics(&self) -> ProcResult<QuickMetrics> {
        let load = LoadAverage::current()?;
        let memory = Meminfo::current()?;
        let available = memory.mem_available.unwrap_or(memory.mem_free);
        let used = memory.mem_total.saturating_sub(available);
        let group = self.memory_groups.tightest(memory.mem_total)?;
        let (limit, used_of_limit) = group.map_or((memory.mem_total, used), |it| (it.limit_bytes, it.used_bytes));
        let rounded = |load: f32| (f64::from(load) * 100.0).round() / 100.0;
        Ok(QuickMetrics {
            load1: rounded(load.one),
            load5: rounded(load.five),
            load15: rounded(load.fifteen),
            memory_available_bytes: available,
            memory_used_percent: percent(used, memory.mem_total),
            memory_limit_bytes: limit,
            memory_limit_used_percent: percent(used_of_limit, limit),
            roots: self.roots.iter().filter_map(|(name, path)| Some((name.to_string(), disk(path)?))).collect(),
        })
    }

    fn metrics(&self) -> ProcResult<Metrics> {
        let recent = self.last_cpu.lock().filter(|cpu| CPU_WINDOW.contains(&cpu.at.elapsed()));
        let before = recent.map_or_else(Cpu::now, Ok)?;
        std::thread::sleep(CPU_WINDOW.start.saturating_sub(before.at.elapsed()));
        let after = *self.last_cpu.lock().insert(Cpu::now()?);
        let busy = after.busy_ticks.saturating_sub(before.busy_ticks);
        // Local disks only: asking a network file system can hang.
        let local = mounts()?.into_iter().filter(|mount| {
            let is_disk = mount.source.starts_with("/dev") || mount.point == Path::new("/") || mount.kind == "zfs";
            is_disk && mount.kind != "squashfs"
        });
        let disks = local.filter_map(|mount| Some((mount.point.to_string_lossy().into_owned(), disk(&mount.point)?)));
        Ok(Metrics {
            quick: self.quick_metrics()?,
            cpu_percent: percent(busy, after.all_ticks.saturating_sub(before.all_ticks)),
            disks: disks.collect(),
        })
    }
}

/// A line of `/proc/self/mountinfo`.
pub(crate) struct Mount {
    /// The folder of the file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub source: PathBuf,
    pub options: String,
}

/// The procfs crate leaves a space in a path escaped, and fails altogether on a path that is not UTF-8.
pub(crate) fn mounts() -> std::io::Result<Vec<Mount>> {
    let mount = |line: &[u8]| {
        let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
        let separator = fields.iter().position(|field| *field == b"-")?;
        let text = |index: usize| Some(String::from_utf8_lossy(fields.get(index)?).into_owned());
        Some(Mount {
            root: unescape_octal(fields.get(3)?),
            point: unescape_octal(fields.get(4)?),
            kind: text(separator + 1)?,
            source: unescape_octal(fields.get(separator + 2)?),
            options: text(separator + 3)?,
        })
    };
    Ok(std::fs::read("/proc/self/mountinfo")?.split(|byte| *byte == b'\n').filter_map(mount).collect())
}

fn unescape_octal(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|byte| *byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        path.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// As `df` counts: the blocks reserved for root are neither used nor free.
fn disk(path: &Path) -> Option<Disk> {
    let stat = rustix::fs::statvfs(path).ok()?;
    let used = stat.f_blocks.saturating_sub(stat.f_bfree);
    Some(Disk {
        total_bytes: stat.f_blocks * stat.f_frsize,
        free_bytes: stat.f_bavail * stat.f_frsize,
        used_percent: percent(used, used + stat.f_bavail),
        inodes_used_percent: percent(stat.f_files.saturating_sub(stat.f_ffree), stat.f_files),
    })
}

fn percent(part: u64, whole: u64) -> f64 {
    (part as f64 * 1000.0 / whole.max(1) as f64).round() / 10.0
}
