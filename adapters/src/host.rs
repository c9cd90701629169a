//! `host`: what the machine is, and how it is doing.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use procfs::{Current as _, CurrentSI as _, KernelStats, LoadAverage, Meminfo, ProcResult, Uptime};
use serde_json::{Value, json};
use wvm_types::{Capability, Effect, Fault, Identity, Name, Object};

use crate::{Adapter, NoArguments, Prepared, arguments, failed};

/// CPU use is measured since the last call if that is in this range, and else over its shortest stretch.
const CPU_WINDOW: std::ops::Range<Duration> = Duration::from_millis(200)..Duration::from_secs(300);

#[derive(Clone)]
pub struct Host {
    me: Arc<Identity>,
    roots: BTreeMap<Name, PathBuf>,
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
        Self { me, roots, last_cpu: Arc::default() }
    }

    /// The facts and the quick metrics. What cannot be read is left out, so that a condition on it is an error.
    pub fn variable(&self) -> Value {
        let parts = [self.facts(), self.quick_metrics()].into_iter().flatten();
        parts.filter_map(|part| serde_json::from_value::<Object>(part).ok()).flatten().collect()
    }

    fn facts(&self) -> ProcResult<Value> {
        let uname = rustix::system::uname();
        let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
        let os =
            release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux").trim_matches('"');
        Ok(json!({
            "name": self.me.name, "labels": self.me.labels, "hostname": uname.nodename().to_string_lossy(), "os": os,
            "kernel": uname.release().to_string_lossy(), "arch": std::env::consts::ARCH,
            "cpus": std::thread::available_parallelism()?, "memory_bytes": Meminfo::current()?.mem_total,
            "uptime_seconds": Uptime::current()?.uptime as u64,
        }))
    }

    fn quick_metrics(&self) -> ProcResult<Value> {
        let (load, memory) = (LoadAverage::current()?, Meminfo::current()?);
        let available = memory.mem_available.unwrap_or(memory.mem_free);
        let load = [load.one, load.five, load.fifteen].map(|load| (f64::from(load) * 100.0).round() / 100.0);
        let roots: Object =
            self.roots.iter().filter_map(|(name, path)| Some((name.to_string(), disk(path)?))).collect();
        Ok(json!({
            "load1": load[0], "load5": load[1], "load15": load[2], "memory_available_bytes": available,
            "memory_used_percent": percent(memory.mem_total.saturating_sub(available), memory.mem_total), "roots": roots,
        }))
    }

    fn metrics(&self) -> ProcResult<Value> {
        let recent = self.last_cpu.lock().filter(|cpu| CPU_WINDOW.contains(&cpu.at.elapsed()));
        let before = recent.map_or_else(Cpu::now, Ok)?;
        std::thread::sleep(CPU_WINDOW.start.saturating_sub(before.at.elapsed()));
        let after = *self.last_cpu.lock().insert(Cpu::now()?);
        let mut metrics = self.quick_metrics()?;
        let busy = after.busy_ticks.saturating_sub(before.busy_ticks);
        metrics["cpu_percent"] = percent(busy, after.all_ticks.saturating_sub(before.all_ticks)).into();
        // Local disks only: asking a network file system can hang.
        let local = procfs::mounts()?.into_iter().filter(|mount| {
            let is_disk = mount.fs_spec.starts_with("/dev/") || mount.fs_file == "/" || mount.fs_vfstype == "zfs";
            is_disk && mount.fs_vfstype != "squashfs"
        });
        metrics["disks"] =
            local.filter_map(|mount| Some((mount.fs_file.clone(), disk(mount.fs_file.as_ref())?))).collect();
        Ok(metrics)
    }
}

/// As `df` counts: the blocks reserved for root are neither used nor free.
fn disk(path: &Path) -> Option<Value> {
    let stat = rustix::fs::statvfs(path).ok()?;
    let used = stat.f_blocks.saturating_sub(stat.f_bfree);
    Some(json!({
        "total_bytes": stat.f_blocks * stat.f_frsize, "free_bytes": stat.f_bavail * stat.f_frsize,
        "used_percent": percent(used, used + stat.f_bavail),
        "inodes_used_percent": percent(stat.f_files.saturating_sub(stat.f_ffree), stat.f_files),
    }))
}

fn percent(part: u64, whole: u64) -> f64 {
    (part as f64 * 1000.0 / whole.max(1) as f64).round() / 10.0
}

impl Adapter for Host {
    fn prepare(&self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let NoArguments {} = arguments(call, args)?;
        let (host, read) = (self.clone(), if call.operation() == "facts" { Self::facts } else { Self::metrics });
        Ok(Prepared::blocking(Effect::Read, Value::Null, move || read(&host).map_err(failed)))
    }

    fn resources(&self) -> Vec<&Name> {
        Vec::new()
    }
}
