//! What the workloads share: fleets, launches, and ways to measure.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context as _, Result};
use serde_json::{Value, json};
use wvm::{
    local::{Fleet, Host},
    operator::Operator,
};
use wvm_author::{Own, Worklet};
use wvm_fleet::Enrolment;
use wvm_protocol::new_run_id;
use wvm_types::Span;
use wvm_types::{Labels, Object};
use wvm_worklet::Report;

pub const WVM: &str = env!("CARGO_BIN_EXE_wvm");
pub const QUIET: Duration = Duration::from_secs(5);
pub const CALLERS: usize = 32;

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Not in the system's temporary folder, which may be in memory, where a sync costs nothing.
pub fn scratch() -> Result<tempfile::TempDir> {
    Ok(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?)
}

pub fn lifeline(fleet: &Fleet) -> PathBuf {
    fleet.dir.join("lifeline")
}

/// `file` is more of each host's file.
pub async fn on_a_fleet(
    hosts: usize,
    file: &str,
    measure: impl AsyncFnOnce(&mut Fleet) -> Result<Value>,
) -> Result<Value> {
    let dir = scratch()?;
    let mut fleet = Fleet::open(dir.path())?;
    let held = File::create(lifeline(&fleet))?;
    held.lock()?;
    for number in 1..=hosts {
        let name = format!("host-{number}").parse().map_err(anyhow::Error::msg)?;
        fleet.add(&Enrolment::host(name, Labels::new()), file)?;
        // The handshakes of a hundred that join at once starve one another on a small machine.
        if number % 10 == 0 || number == hosts {
            fleet.start(WVM.as_ref(), Some(&lifeline(&fleet))).await?;
        }
    }
    let results = Box::pin(measure(&mut fleet)).await;
    fleet.stop().await?;
    results
}

/// Stops the daemons, and starts each with the command that is given for it.
pub async fn restart(fleet: &mut Fleet, mut command: impl FnMut(&Path) -> Result<Command>) -> Result<()> {
    fleet.stop().await?;
    for index in 0..fleet.hosts.len() {
        let command = command(&fleet.dir.join(fleet.hosts[index].name.as_str()))?;
        fleet.spawn(index, command, Some(&lifeline(fleet)))?;
    }
    fleet.await_all().await
}

pub fn worklet(fleet: &Fleet, text: &str) -> Result<Worklet> {
    let file = fleet.dir.join("scale.toml");
    fs::write(&file, format!("name = \"scale\"\nexpires = \"1d\"\n{text}"))?;
    Worklet::load(&file, Own::Skip)
}

pub async fn launch(operator: &Operator, worklet: &Worklet, wait: Option<Span>) -> Result<Report> {
    Ok(operator.launch(worklet, &Object::new(), (new_run_id(), false), wait).await?)
}

/// To two places.
pub fn round(number: f64) -> f64 {
    (number * 100.0).round() / 100.0
}

/// Percentiles by the nearest rank, so below 100 samples `p99_ms` is the slowest.
pub fn summary(mut times: Vec<Duration>) -> Value {
    times.sort();
    let at = |percent: usize| round(times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3);
    json!({"n": times.len(), "p50_ms": at(50), "p99_ms": at(99)})
}

/// So many samples, after a tenth as many to warm up.
pub async fn sample(count: usize, mut once: impl AsyncFnMut() -> Result<Duration>) -> Result<Value> {
    let mut times = Vec::new();
    for _ in 0..count + count / 10 {
        times.push(once().await?);
    }
    Ok(summary(times.split_off(count / 10)))
}

pub fn memory(pid: u32) -> Result<Value> {
    let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}"));
    let rollup = read("smaps_rollup")? + &read("status")?;
    let mib = |field: &str| {
        let kib =
            rollup.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
        kib.map(|kib| (kib / 102.4).round() / 10.0).context("the kernel did not say")
    };
    Ok(
        json!({"rss_mib": mib("Rss:")?, "pss_mib": mib("Pss:")?, "anon_mib": mib("RssAnon:")?, "peak_mib": mib("VmHWM:")?}),
    )
}

/// What these hosts have written to disk, together.
pub fn bytes_written(hosts: &[Host]) -> Result<u64> {
    let of_host = |host: &Host| {
        let io = fs::read_to_string(format!("/proc/{}/io", host.pid))?;
        let bytes = io.lines().find_map(|line| line.strip_prefix("write_bytes: ")?.parse::<u64>().ok());
        bytes.context("the kernel did not say")
    };
    hosts.iter().map(of_host).sum()
}

pub fn cpu_time(pid: u32) -> Result<Duration> {
    const TICK: Duration = Duration::from_millis(10);
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let user_and_system = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2);
    Ok(TICK * user_and_system.map(str::parse::<u32>).sum::<Result<u32, _>>()?)
}

/// How many runs the hosts have in custody.
pub fn held(fleet: &Fleet) -> Result<u32> {
    let count = |host: &Host| {
        let journal = rusqlite::Connection::open(fleet.dir.join(format!("{}/state/journal.db", host.name)))?;
        Ok(journal.query_row("SELECT count(*) FROM custody", [], |row| row.get::<_, u32>(0))?)
    };
    fleet.hosts.iter().map(count).sum()
}

/// What a host uses on average while nothing is asked of it. The traffic is all that crosses loopback.
pub async fn at_rest(hosts: &[Host]) -> Result<Value> {
    const WATCHED: Duration = Duration::from_secs(20);
    let read = || {
        let bytes: f64 = fs::read_to_string("/sys/class/net/lo/statistics/tx_bytes")?.trim().parse()?;
        anyhow::Ok((hosts.iter().map(|host| cpu_time(host.pid)).sum::<Result<Duration>>()?.as_secs_f64(), bytes))
    };
    let (before, _, after) = (read()?, tokio::time::sleep(WATCHED).await, read()?);
    let share = 1.0 / WATCHED.as_secs_f64() / hosts.len() as f64;
    Ok(
        json!({"cpu_pct_of_a_core": round(100.0 * (after.0 - before.0) * share), "bytes_per_s": ((after.1 - before.1) * share).round()}),
    )
}
