//! The benchmark: release daemons with their defaults, so mutual TLS, signatures and syncs are all on.
//!
//! `cargo bench --bench workloads [PART...]` prints one JSON object. `docs/performance.md` describes each workload, and
//! `docs/reliability.md` the trials.

mod events;
mod overload;
mod residents;
mod scale;
mod schemas;
mod soak;

use std::{
    fs::{self, File},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use wvm::{
    author::{GaugeFiles, Own, Worklet},
    local::Fleet,
    operator::Operator,
    protocol::Applied,
};
use wvm_fleet::Enrolment;
use wvm_types::{Digest, Labels, Object};
use wvm_worklet::Status;

const PARTS: [&str; 4] = ["runs", "gauges", "residents", "schemas"];
/// These take long, and run only when they are named.
const TRIALS: [&str; 2] = ["overload", "soak"];
const SAMPLES: usize = 200;
const WARM_UP: usize = SAMPLES / 10;
const REACT_GAP: Duration = Duration::from_millis(100);
const QUIET: Duration = Duration::from_secs(5);
const CALLERS: usize = 32;
const LOAD: Duration = Duration::from_secs(10);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let _ = std::sync::Arc::unwrap_or_clone(wvm_fleet::tls::provider()).install_default();
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if let [part, count] = &args[..]
        && part == "keys"
    {
        return events::keys(count.parse()?);
    }
    let known = || PARTS.into_iter().chain(TRIALS);
    ensure!(args.iter().all(|arg| known().any(|it| it == arg)), "name some of {PARTS:?} or {TRIALS:?}");
    if args.iter().any(|arg| arg == "soak") {
        ensure!(args.len() == 1, "run `soak` alone: it changes the clock");
        soak::take_the_clock()?;
    }
    let (before, mut results) = (cpu_ticks()?, Object::new());
    for part in known().filter(|part| args.is_empty() && PARTS.contains(part) || args.iter().any(|arg| arg == part)) {
        results.extend(match part {
            "runs" => on_a_fleet(3, "", measure).await?.as_object().cloned().unwrap_or_default(),
            "gauges" => Object::from_iter([(part.into(), on_a_fleet(3, "", gauges).await?)]),
            "overload" => {
                Object::from_iter([(part.into(), on_a_fleet(1, overload::ADAPTERS, overload::measure).await?)])
            }
            "soak" => Object::from_iter([(part.into(), on_a_fleet(3, soak::SETTINGS, soak::measure).await?)]),
            "schemas" => Object::from_iter([(part.into(), Box::pin(schemas::measure()).await?)]),
            _ => Object::from_iter([
                ("moving".into(), on_a_fleet(2, "", residents::moving).await?),
                ("names".into(), on_a_fleet(10, "", residents::names).await?),
            ]),
        });
    }
    let after = cpu_ticks()?;
    let steal = (100.0 * (after.0 - before.0) / (after.1 - before.1)).round();
    println!(
        "{:#}",
        json!({"peer": "wvm", "version": env!("CARGO_PKG_VERSION"), "cpu_steal_pct": steal, "results": results})
    );
    Ok(())
}

async fn on_a_fleet(hosts: usize, file: &str, measure: impl AsyncFnOnce(&Fleet) -> Result<Value>) -> Result<Value> {
    // Not the system's temporary folder, which may be in memory, where a sync costs nothing.
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let (mut fleet, lifeline) = (Fleet::open(dir.path())?, dir.path().join("lifeline"));
    let held = File::create(&lifeline)?;
    held.lock()?;
    for name in (1..=hosts).map(|number| format!("host-{number}")) {
        fleet.add(&Enrolment::host(name.parse().map_err(anyhow::Error::msg)?, Labels::new()), file)?;
    }
    fleet.start(env!("CARGO_BIN_EXE_wvm").as_ref(), Some(&lifeline)).await?;
    let results = Box::pin(measure(&fleet)).await;
    fleet.stop().await?;
    results
}

async fn gauges(fleet: &Fleet) -> Result<Value> {
    Ok(json!({"graph": events::graph()?, "log": events::log(fleet, &Operator::open(&fleet.home())?).await?}))
}

async fn measure(fleet: &Fleet) -> Result<Value> {
    let (files, operator) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/bench"), Operator::open(&fleet.home())?);
    let react = react(fleet, &operator, &files.join("react.toml")).await?;
    tokio::time::sleep(QUIET).await;
    let idle =
        fleet.hosts.iter().map(|host| Ok((host.name.to_string(), memory(host.pid)?))).collect::<Result<Object>>()?;

    let worklet = Worklet::load(&files.join("tour.toml"), Own::Skip)?;
    let mut times = Vec::new();
    for _ in 0..WARM_UP + SAMPLES {
        times.push(tour(&operator, &worklet).await?);
    }
    let start = Instant::now();
    let caller = async |_| {
        let mut jobs = 0_u32;
        while start.elapsed() < LOAD {
            tour(&operator, &worklet).await?;
            jobs += 1;
        }
        anyhow::Ok(jobs)
    };
    let jobs: u32 = try_join_all((0..CALLERS).map(caller)).await?.iter().sum();
    let rate = f64::from(jobs) / start.elapsed().as_secs_f64();
    let mut results =
        json!({"react": react, "tour": summary(times), "tour_c32": {"jobs_per_s": rate.round()}, "idle": idle});
    results["long_route"] = scale::long_route(fleet, &operator).await?;
    results["parked"] = scale::parked(fleet, &operator).await?;
    Ok(results)
}

/// From posting an alert to host-1 until its line can be seen on host-2.
async fn react(fleet: &Fleet, operator: &Operator, gauge: &Path) -> Result<Value> {
    let gauge = GaugeFiles::load(gauge, Own::Skip)?;
    operator.post::<Applied>("/v1/gauges", &gauge.sign(operator.signer())?, &gauge.uploads).await?;
    let (client, host) = (reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?, &fleet.hosts[0]);
    let mut times = Vec::new();
    for number in 1..=WARM_UP + SAMPLES {
        let alert = json!({"alerts": [{"status": "firing", "labels": {"line": number.to_string()}}]});
        let request =
            client.post(format!("{}/v1/alerts", host.ingest)).bearer_auth(&host.ingest_token).body(alert.to_string());
        let (file, line, start) = (fleet.dir.join("host-2/data/lines"), format!("{number}\n"), Instant::now());
        let seen = tokio::task::spawn_blocking(move || {
            while !fs::read_to_string(&file).is_ok_and(|text| text.ends_with(&line)) {
                ensure!(start.elapsed() < Duration::from_secs(30), "the line never came");
                std::thread::sleep(Duration::from_micros(200));
            }
            Ok(start.elapsed())
        });
        request.send().await?.error_for_status()?;
        times.push(seen.await??);
        tokio::time::sleep(REACT_GAP).await;
    }
    Ok(summary(times))
}

/// From signing a charter until its report is back, with 1 KiB carried over three hosts.
async fn tour(operator: &Operator, worklet: &Worklet) -> Result<Duration> {
    let (start, load) = (Instant::now(), hex_kibibyte());
    let (params, id) = (Object::from_iter([("load".into(), load.as_str().into())]), Digest::of(load.as_bytes()).into());
    let run = operator.launch(worklet, &params, (id, false), "?wait=20s").await?;
    ensure!(
        run.status == Status::Succeeded && run.trail.len() == 3 && run.state["load"] == load,
        "the tour went wrong: {run:?}"
    );
    Ok(start.elapsed())
}

fn hex_kibibyte() -> String {
    (0..32).map(|_| format!("{:032x}", rand::random::<u128>())).collect()
}

fn summary(mut times: Vec<Duration>) -> Value {
    let mut times = times.split_off(WARM_UP);
    times.sort();
    let at = |percent: usize| (times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e5).round() / 100.0;
    json!({"n": times.len(), "p50_ms": at(50), "p99_ms": at(99)})
}

fn memory(pid: u32) -> Result<Value> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let mib = |field: &str| {
        let kib =
            rollup.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
        kib.map(|kib| (kib / 102.4).round() / 10.0).context("the kernel did not say")
    };
    Ok(json!({"rss_mib": mib("Rss:")?, "pss_mib": mib("Pss:")?}))
}

/// The ticks stolen by the hypervisor, and all ticks.
fn cpu_ticks() -> Result<(f64, f64)> {
    let ticks: Vec<f64> = fs::read_to_string("/proc/stat")?
        .split_whitespace()
        .skip(1)
        .take(8)
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    Ok((ticks[7], ticks.iter().sum()))
}
