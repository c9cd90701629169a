//! The workloads of gauges: the graph alone on one thread, and a whole daemon that follows a log.

use std::{
    fs,
    path::Path,
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Error, Result, ensure};
use serde_json::{Value, json};
use wvm::{local::Fleet, operator::Operator};
use wvm_author::{GaugeFiles, Own};
use wvm_fleet::{Authority, Enrolment, clock, new_key};
use wvm_gauges::{Audience, Crossing, Gauge, Graph, Host, Launch, Placed, RunState, Signal};
use wvm_protocol::{ByHost, Gauges, HostGraph, routes};
use wvm_types::{Digest, Event, Identity, Name, Problems, RunId, Span, Time};
use wvm_worklet::Cause;

use crate::rig::{QUIET, WVM, bytes_written, cpu_time, memory};

const EVENTS: usize = 2_000_000;
const LINES: u64 = 1_000_000;
const KEYS: usize = 1000;
/// The events of one commit, after which the clock moves on by 5ms.
const BATCH: usize = 1000;
const WINDOW: &str = r#"
[[stream]]
id = "latency"
from = "events"
when = "event.data.status < 500"
key = "event.data.path"
window = "10s"
every = "1s"
aggregate = { n = "count()", mean = "mean(event.data.ms)" }

[[rule]]
id = "slow"
from = "latency"
when = "event.data.n > 0.0 && event.data.mean > 90.0"
emit = "slow"
"#;

/// A host on which nothing takes time.
struct Bare {
    now: Time,
    fired: usize,
}

impl Host for Bare {
    fn now(&self) -> Time {
        self.now
    }

    fn recall(&self, _: &Name, _: &str) -> Vec<(String, Vec<u8>)> {
        Vec::new()
    }

    fn run_state(&self, _: RunId) -> RunState {
        RunState::Ended
    }

    fn is_silenced(&self, _: &Name, _: &Name, _: &str) -> bool {
        false
    }

    fn may_read(&self, _: &Identity, _: &str) -> Result<(), String> {
        Ok(())
    }

    fn launch(&mut self, _: &Name, _: &Launch, cause: Cause) -> Result<RunId, String> {
        Ok(Digest::of(cause.key.as_bytes()).into())
    }

    fn raise(&mut self, _: &Name, _: Event) -> Result<(), String> {
        self.fired += 1;
        Ok(())
    }

    fn send(&mut self, _: &Name, _: Crossing) {}

    fn show(&mut self, _: &str, _: &Value) {}
}

/// Makes each event, takes it through the graph, and serialises the changed state after each batch. Gives events a second.
fn flow(
    parts: &str,
    (count, kinds, keys): (usize, usize, usize),
    at_the_end: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    let (me, mut problems) = ("host-1".parse::<Name>().map_err(Error::msg)?, Problems::default());
    let gauge = Gauge::compile(&toml::from_str(&format!("name = \"g\"\non = \"*\"\n{parts}"))?, &mut problems);
    let gauge = problems.finish(Arc::new(gauge)).map_err(Error::msg)?;
    let enrolled = Authority::new(clock::now())?.enrol(
        &Enrolment::host(me.clone(), Default::default()),
        new_key(),
        clock::now(),
    )?;
    let (mut graph, mut host) = (Graph::new(me.clone()), Bare { now: clock::now(), fired: 0 });
    let placed = Placed {
        gauge,
        signer: enrolled.signer.identity,
        issued: host.now,
        runs_here: true,
        hub: None,
        hosts: Vec::new(),
    };
    graph.rebuild(&[placed], &[], &mut host);
    let start = Instant::now();
    for n in 0..count {
        let data = json!({"path": format!("/item/{}", n % keys), "status": if n % 97 == 0 { 500 } else { 200 }, "ms": n % 100});
        let event =
            Event::new(&format!("type{}", n % kinds), "/bench".into(), n.to_string(), host.now, me.clone(), data);
        graph.take(Signal::arisen(event), Audience::AllBut(&[]), &mut host);
        if n % BATCH == 0 {
            host.now = host.now + Span::millis(5);
            graph.wake(&mut host);
            std::hint::black_box(graph.changes());
        }
    }
    let rate = (count as f64 / start.elapsed().as_secs_f64()).round();
    let nodes = graph.status(host.now);
    ensure!(nodes.iter().all(|node| node.set_aside + node.dropped == 0), "events were lost");
    ensure!(count < EVENTS || host.fired > 0, "no rule fired");
    at_the_end().map(|()| rate)
}

pub fn graph() -> Result<Value> {
    let median = |parts: &str, kinds: usize| {
        let mut rates = (0..3).map(|_| flow(parts, (EVENTS, kinds, KEYS), || Ok(()))).collect::<Result<Vec<_>>>()?;
        rates.sort_by(f64::total_cmp);
        anyhow::Ok(rates[1])
    };
    let rule = |n| {
        format!(
            "[[rule]]\nid = \"r{n}\"\nfrom = \"events\"\nwhen = \"event.type == 'type{n}' && event.data.status >= 500\"\nemit = \"bad\"\n"
        )
    };
    let [one, thousand] = [1, 1000].map(|count| median(&(0..count).map(rule).collect::<String>(), count));
    // Each in a process of its own, since freed memory is not handed back.
    let [few, many] = [10_000, 100_000].map(|keys: usize| {
        let output = Command::new(std::env::current_exe()?).args(["--keys", &keys.to_string()]).output()?;
        serde_json::from_slice::<Value>(&output.stdout).context("the keys were not measured")
    });
    Ok(json!({
        "filter_window_rule_per_s": median(WINDOW, 1)?, "one_rule_per_s": one?, "thousand_rules_per_s": thousand?,
        "mib_for_10k_keys": few?, "mib_for_100k_keys": many?,
    }))
}

/// Prints what this many keys add to the resident memory of this process.
pub fn keys(keys: usize) -> Result<()> {
    let (mut sizes, parts) = (Vec::new(), WINDOW.replace("\"10s\"", "\"1d\"").replace("\"1s\"", "\"1d\""));
    for keys in [1, keys] {
        flow(&parts, (2 * keys, 1, keys), || {
            memory(std::process::id()).map(|it| sizes.extend(it["rss_mib"].as_f64()))
        })?;
    }
    println!("{:.1}", sizes[1] - sizes[0]);
    Ok(())
}

/// From moving a log into place until its every line has been read, parsed, filtered, counted and committed.
pub async fn log(fleet: &Fleet, operator: &Operator) -> Result<Value> {
    let probe = r#"probe = [{ id = "log", call = "files.follow:data/access.log", every = "50ms", parse = "json" }]"#;
    let (file, log, pid) = (fleet.dir.join("log.toml"), fleet.dir.join("host-3/data/access.log"), fleet.hosts[2].pid);
    fs::write(&log, "")?;
    fs::write(&file, format!("name = \"log\"\non = \"host-3\"\n{probe}{}", WINDOW.replace("\"events\"", "\"log\"")))?;
    apply_and_await_a_sample(&file, operator).await?;
    let line =
        |n: u64| format!("{}\n", json!({"path": format!("/item/{}", n % KEYS as u64), "status": 200, "ms": n % 50}));
    fs::write(&file, (0..LINES).map(line).collect::<String>())?;
    let (start, before) = (Instant::now(), cpu_time(pid)?);
    fs::rename(&file, &log)?;
    let is_done = |graphs: ByHost<HostGraph>| {
        graphs.hosts[2].nodes.iter().any(|it| it.operator.starts_with("window") && it.taken == LINES)
    };
    while !is_done(operator.call(routes::GRAPH).await?) {
        ensure!(start.elapsed() < Duration::from_secs(300), "the lines were not all counted");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let per = |time: Duration| (LINES as f64 / time.as_secs_f64()).round();
    Ok(
        json!({"lines_per_s": per(start.elapsed()), "lines_per_cpu_s": per(cpu_time(pid)? - before), "memory": memory(pid)?}),
    )
}

/// A daemon's memory with 100,000 keys in a window that a rule reads, and after the gauge has been removed.
pub async fn many_keys(fleet: &Fleet, operator: &Operator) -> Result<Value> {
    let probe = r#"probe = [{ id = "log", call = "files.follow:data/access.log", every = "50ms", parse = "json" }]"#;
    let (file, log, pid) = (fleet.dir.join("log.toml"), fleet.dir.join("host-1/data/access.log"), fleet.hosts[0].pid);
    let parts = WINDOW.replace("\"events\"", "\"log\"").replace("\"10s\"", "\"5m\"").replace("\"1s\"", "\"10s\"");
    fs::write(&log, "")?;
    fs::write(&file, format!("name = \"log\"\non = \"host-1\"\n{probe}{parts}"))?;
    apply_and_await_a_sample(&file, operator).await?;
    let line = |n: u32| format!("{}\n", json!({"path": format!("/item/{n}"), "status": 200, "ms": n % 50}));
    fs::write(&file, (0..100_000).map(line).collect::<String>())?;
    fs::rename(&file, &log)?;
    // Each key is reported at least twice.
    tokio::time::sleep(Duration::from_secs(30)).await;
    let with_keys = memory(pid)?;
    let removed = Command::new(WVM).args(["gauges", "remove", "log"]).env("WVM_HOME", fleet.home()).output()?;
    ensure!(removed.status.success(), "{}", String::from_utf8_lossy(&removed.stderr));
    tokio::time::sleep(Duration::from_secs(20)).await;
    Ok(json!({"with_keys": with_keys, "removed": memory(pid)?}))
}

/// What is written for each sample of ten probes that sample every 10s into windows, over two commits of those.
pub async fn bytes_per_sample(fleet: &Fleet, operator: &Operator) -> Result<u64> {
    const PROBES: u64 = 10;
    const WATCHED_SECONDS: u64 = 250;
    let part = |n| {
        format!(
            "[[probe]]\nid = 'p{n}'\ncall = 'host.metrics'\nevery = '10s'\n\
             [[stream]]\nid = 's{n}'\nfrom = 'p{n}'\nwindow = '5m'\nevery = '30s'\naggregate.load = 'mean(event.data.load1)'\n\
             [[rule]]\nid = 'r{n}'\nfrom = 's{n}'\nwhen = 'event.data.load > 1000.0'\nemit = 'busy'\n"
        )
    };
    let file = fleet.dir.join("windows.toml");
    fs::write(&file, format!("name = 'windows'\non = '*'\n{}", String::from_iter((0..PROBES).map(part))))?;
    apply_and_await_a_sample(&file, operator).await?;
    // The host writes the code that it has compiled for the gauge once, which is no cost of a sample.
    tokio::time::sleep(QUIET).await;
    let before = bytes_written(&fleet.hosts)?;
    tokio::time::sleep(Duration::from_secs(WATCHED_SECONDS)).await;
    Ok((bytes_written(&fleet.hosts)? - before) / (PROBES * WATCHED_SECONDS / 10))
}

/// The share of a core that a daemon takes without a gauge, and with a probe that follows idle files once a second.
pub async fn idle_logs(fleet: &Fleet, operator: &Operator) -> Result<Value> {
    const FILES: usize = 200;
    const WATCHED: Duration = Duration::from_secs(30);
    let pid = fleet.hosts[0].pid;
    let percent = async || {
        let before = cpu_time(pid)?;
        tokio::time::sleep(WATCHED).await;
        anyhow::Ok(((cpu_time(pid)? - before).as_secs_f64() / WATCHED.as_secs_f64() * 10_000.0).round() / 100.0)
    };
    let without = percent().await?;
    for n in 0..FILES {
        fs::write(fleet.dir.join(format!("host-1/data/service-{n}.log")), "started\n".repeat(100))?;
    }
    let file = fleet.dir.join("idle.toml");
    let probe = r#"{ id = "logs", call = "files.follow:data", with = { pattern = "*.log" }, every = "1s" }"#;
    fs::write(&file, format!("name = \"idle\"\non = \"host-1\"\nprobe = [{probe}]"))?;
    apply_and_await_a_sample(&file, operator).await?;
    Ok(json!({"files": FILES, "cpu_pct_without": without, "cpu_pct_with": percent().await?}))
}

async fn apply_and_await_a_sample(file: &Path, operator: &Operator) -> Result<()> {
    let gauge = GaugeFiles::load(file, Own::Skip)?;
    operator.call_with(routes::APPLY.json(&gauge.sign(operator.signer())?), &gauge.uploads).await?;
    let has_begun = |listed: Gauges| {
        listed.gauges.iter().flat_map(|it| &it.hosts).flat_map(|it| it.probes.values()).any(|it| it.sampled.is_some())
    };
    while !has_begun(operator.call(routes::GAUGES).await?) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
