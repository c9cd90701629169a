//! How quickly a run starts, hops and comes back.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use wvm::{local::Fleet, operator::Operator};
use wvm_author::{GaugeFiles, Own, Worklet};
use wvm_node::builtin::STD;
use wvm_protocol::routes;
use wvm_types::Span;
use wvm_types::{Digest, Object};
use wvm_worklet::Status;

use crate::{
    floor,
    rig::{
        CALLERS, QUIET, WVM, at_rest, bytes_written, in_repository, launch, memory, restart, round, sample, worklet,
    },
};

const SAMPLES: usize = 200;
const REACT_GAP: Duration = Duration::from_millis(100);
const LOAD: Duration = Duration::from_secs(10);

pub async fn measure(fleet: &Fleet) -> Result<Value> {
    let operator = Operator::open(&fleet.home())?;
    let react = react(fleet, &operator, &in_repository("tests/bench/react.toml")).await?;
    tokio::time::sleep(QUIET).await;
    let mut memories = fleet.hosts.iter().map(|host| memory(host.pid)).collect::<Result<Vec<_>>>()?;
    memories.sort_by_key(|it| it["pss_mib"].as_f64().map(f64::to_bits));
    let idle = json!({"memory": memories.pop(), "use": at_rest(&fleet.hosts).await?});

    let before = bytes_written(&fleet.hosts)?;
    let alone = tours(fleet).await?;
    let kb_per_host = (bytes_written(&fleet.hosts)? - before) / (SAMPLES + SAMPLES / 10) as u64 / 3 / 1000;
    let repair = repairs(fleet, &operator).await?;

    let (worklet, start) = (tour_worklet()?, Instant::now());
    let caller = async |_| {
        let mut jobs = 0_u32;
        while start.elapsed() < LOAD {
            tour(&operator, &worklet).await?;
            jobs += 1;
        }
        anyhow::Ok(jobs)
    };
    let jobs: u32 = try_join_all((0..CALLERS).map(caller)).await?.iter().sum();
    let rate = (f64::from(jobs) / start.elapsed().as_secs_f64()).round();
    let hop =
        json!({"of_10_ms": hop(fleet, &operator, 10, 101).await?, "of_1000_ms": hop(fleet, &operator, 1000, 5).await?});
    Ok(json!({
        "react": react, "idle": idle, "tour": alone, "tour_kb_written_per_host": kb_per_host, "repair": repair,
        "tour_c32": {"per_s": rate}, "hop": hop, "floor": floor::hop(fleet).await?,
    }))
}

/// A step that adds to a file on a host.
pub fn append(host: usize) -> String {
    format!("[[step]]\nid = 's{host}'\non = 'host-{host}'\ncall = 'files.append:data/lines'\nwith.text = 'x'\n")
}

/// A tour whose three steps each change a file.
async fn repairs(fleet: &Fleet, operator: &Operator) -> Result<Value> {
    let worklet = worklet(fleet, &String::from_iter((1..=3).map(append)))?;
    let once = async || {
        let (start, run) = (Instant::now(), launch(operator, &worklet, Some(Span::seconds(20))).await?);
        ensure!(run.status == Status::Succeeded, "the repair ended as {}: {:?}", run.status, run.error);
        Ok(start.elapsed())
    };
    sample(SAMPLES, once).await
}

fn tour_worklet() -> Result<Worklet> {
    Worklet::load(&in_repository("tests/bench/tour.toml"), Own::Skip)
}

pub async fn tours(fleet: &Fleet) -> Result<Value> {
    let (operator, worklet) = (Operator::open(&fleet.home())?, tour_worklet()?);
    sample(SAMPLES, async || tour(&operator, &worklet).await).await
}

/// From posting an alert to host-1 until its line can be seen on host-2.
async fn react(fleet: &Fleet, operator: &Operator, gauge: &Path) -> Result<Value> {
    let gauge = GaugeFiles::load(gauge, Own::Skip)?;
    operator.call_with(routes::APPLY.json(&gauge.sign(operator.signer())?), &gauge.uploads).await?;
    let (client, host) = (reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?, &fleet.hosts[0]);
    let mut number = 0;
    let once = async || {
        number += 1;
        tokio::time::sleep(REACT_GAP).await;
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
        seen.await?
    };
    sample(SAMPLES, once).await
}

/// From signing a charter until its report is back, with 1 KiB carried over three hosts.
async fn tour(operator: &Operator, worklet: &Worklet) -> Result<Duration> {
    let (start, load) = (Instant::now(), hex_kibibyte());
    let (params, id) = (Object::from_iter([("load".into(), load.as_str().into())]), Digest::of(load.as_bytes()).into());
    let run = operator.launch(worklet, &params, (id, false), Some(Span::seconds(20))).await?;
    ensure!(
        run.status == Status::Succeeded && run.trail.len() == 3 && run.state["load"] == load,
        "the tour went wrong: {run:?}"
    );
    Ok(start.elapsed())
}

fn hex_kibibyte() -> String {
    (0..32).map(|_| format!("{:032x}", rand::random::<u128>())).collect()
}

/// A route that goes round the hosts.
pub fn round_trip(fleet: &Fleet, hops: usize) -> Result<Worklet> {
    let step =
        |index| format!("[[step]]\nid = \"s{index}\"\non = \"host-{}\"\nrun = \"std#echo\"\n", (index + 1) % 3 + 1);
    worklet(fleet, &(0..hops).map(step).collect::<String>())
}

/// For each step of such a route.
async fn hop(fleet: &Fleet, operator: &Operator, hops: usize, samples: usize) -> Result<f64> {
    let worklet = round_trip(fleet, hops)?;
    let once = async || {
        let (start, run) = (Instant::now(), launch(operator, &worklet, Some(Span::seconds(25))).await?);
        ensure!(run.status == Status::Succeeded && run.trail.len() == hops, "the route ended as {}", run.status);
        Ok(start.elapsed() / hops as u32)
    };
    Ok(sample(samples, once).await?["p50_ms"].as_f64().unwrap_or_default())
}

/// The tour with 5ms added to each sync, and how many syncs it takes.
pub async fn slow_syncs(fleet: &mut Fleet) -> Result<Value> {
    let under_strace = |host: &Path| {
        let mut strace = Command::new("strace");
        strace.args([
            "-f",
            "--seccomp-bpf",
            "--trace=fsync,fdatasync",
            "--inject=fsync,fdatasync:delay_exit=5ms",
            "-o",
        ]);
        strace.arg(host.join("syncs")).arg(WVM);
        Ok(strace)
    };
    restart(fleet, under_strace).await?;
    let count = |fleet: &Fleet| {
        let of = |name| Ok(fs::read_to_string(fleet.dir.join(format!("{name}/syncs")))?.matches("sync(").count());
        fleet.hosts.iter().map(|host| of(&host.name)).sum::<Result<usize>>()
    };
    let (before, tour) = (count(fleet)?, tours(fleet).await?);
    Ok(
        json!({"tour": tour, "syncs_per_tour": round((count(fleet)? - before) as f64 / (SAMPLES + SAMPLES / 10) as f64)}),
    )
}

/// How long each of five hosts waits for a module that none has had, when a step lasts 500ms.
pub async fn cold(fleet: &Fleet) -> Result<Value> {
    // The `std` junctions, with an empty section that gives them another digest.
    fs::write(fleet.dir.join("junctions.wasm"), [&STD[..], b"\x00\x02\x01x"].concat())?;
    let step =
        |host| format!("[[step]]\nid = \"s{host}\"\non = \"host-{host}\"\nrun = \"#sleep\"\nwith.seconds = 0.5\n");
    fs::write(fleet.dir.join("worklet.toml"), format!("name = \"cold\"\n{}", String::from_iter((1..=5).map(step))))?;
    let run = launch(&Operator::open(&fleet.home())?, &Worklet::load(&fleet.dir, Own::Build)?, Some(Span::seconds(25)))
        .await?;
    ensure!(run.status == Status::Succeeded, "the route ended as {}: {:?}", run.status, run.error);
    let ends = Vec::from_iter([run.launched].into_iter().chain(run.trail.iter().map(|it| it.ended)));
    Ok(json!({"ms_beyond_500": Value::from_iter(ends.windows(2).map(|pair| pair[1].since(pair[0]).as_millis() - 500))}))
}
