//! The workloads that show how cost grows: with the length of a route, and with the junctions that are parked.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use wvm::{
    author::{Own, Worklet},
    local::{Fleet, Host},
    operator::Operator,
};
use wvm_types::{Digest, Object};
use wvm_worklet::{Report, Status};

use crate::{CALLERS, QUIET, memory};

const PARKED: usize = 100_000;
const WATCHED: Duration = Duration::from_secs(20);

pub fn worklet(fleet: &Fleet, text: &str) -> Result<Worklet> {
    let file = fleet.dir.join("scale.toml");
    fs::write(&file, format!("name = \"scale\"\nexpires = \"1d\"\n{text}"))?;
    Worklet::load(&file, Own::Skip)
}

pub async fn launch(operator: &Operator, worklet: &Worklet, query: &str) -> Result<Report> {
    let id = Digest::of(&rand::random::<[u8; 16]>()).into();
    Ok(operator.launch(worklet, &Object::new(), (id, false), query).await?)
}

pub async fn long_route(fleet: &Fleet, operator: &Operator) -> Result<Value> {
    let per_hop = async |hops: usize, samples: usize| {
        let step =
            |index| format!("[[step]]\nid = \"s{index}\"\non = \"host-{}\"\nrun = \"std#echo\"\n", (index + 1) % 3 + 1);
        let (worklet, mut times) = (worklet(fleet, &(0..hops).map(step).collect::<String>())?, Vec::new());
        for _ in 0..samples {
            let start = Instant::now();
            let run = launch(operator, &worklet, "?wait=25s").await?;
            ensure!(run.status == Status::Succeeded && run.trail.len() == hops, "the route ended as {}", run.status);
            times.push(start.elapsed());
        }
        times.sort();
        Ok((times[samples / 2].as_secs_f64() * 1e5 / hops as f64).round() / 100.0)
    };
    Ok(json!({"ms_per_hop_of_10": per_hop(10, 101).await?, "ms_per_hop_of_1000": per_hop(1000, 5).await?}))
}

pub async fn parked(fleet: &Fleet, operator: &Operator) -> Result<Value> {
    let worklet =
        worklet(fleet, "[[step]]\nid = \"only\"\nrun = \"std#echo\"\njacket = { wake = { event = \"go\" } }\n")?;
    let caller = async |_| {
        for _ in 0..PARKED / CALLERS {
            ensure!(launch(operator, &worklet, "").await?.origin == fleet.hosts[0].name, "another host took a run");
        }
        Ok(())
    };
    try_join_all((0..CALLERS).map(caller)).await?;
    tokio::time::sleep(QUIET).await;
    let journal = rusqlite::Connection::open(fleet.dir.join("host-1/state/journal.db"))?;
    let (count, pid): (u32, _) =
        (journal.query_row("SELECT count(*) FROM parked", [], |row| row.get(0))?, fleet.hosts[0].pid);
    let before = cpu_time(pid)?;
    tokio::time::sleep(WATCHED).await;
    let share = (cpu_time(pid)? - before).as_secs_f64() / WATCHED.as_secs_f64();
    Ok(json!({"count": count, "memory": memory(pid)?, "cpu_pct_of_a_core": (share * 1e4).round() / 100.0}))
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
