//! What witnesses cost, and how soon they go on with a run whose host is killed.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use wvm::{local::Fleet, operator::Operator};
use wvm_types::Span;
use wvm_worklet::Status;

use crate::{
    rig::{WVM, launch, lifeline, round, summary, worklet},
    runs::append,
};

const SAMPLES: usize = 200;
const KILLS: usize = 5;
const WITNESSES: &str = "witnesses = 3\ntakeover_after = '3s'\n";

pub async fn measure(fleet: &mut Fleet) -> Result<Value> {
    let mut figures = repairs(fleet).await?;
    let mut times = Vec::new();
    for _ in 0..KILLS {
        times.push(takeover(fleet).await?);
    }
    figures["kill_to_next_step"] = summary(times);
    Ok(figures)
}

/// A tour whose three steps each change a file, without witnesses and with them, by turns.
async fn repairs(fleet: &Fleet) -> Result<Value> {
    let operator = Operator::open(&fleet.home())?;
    let steps = String::from_iter((1..=3).map(append));
    let worklets = [worklet(fleet, &steps)?, worklet(fleet, &format!("{WITNESSES}{steps}"))?];
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..SAMPLES + SAMPLES / 10 {
        for (worklet, times) in worklets.iter().zip(&mut times) {
            let start = Instant::now();
            let run = launch(&operator, worklet, Some(Span::seconds(20))).await?;
            ensure!(run.status == Status::Succeeded, "the repair ended as {}: {:?}", run.status, run.error);
            times.push(start.elapsed());
        }
    }
    let [alone, witnessed] = times.map(|mut times| summary(times.split_off(SAMPLES / 10)));
    let median = |figures: &Value| figures["p50_ms"].as_f64().unwrap_or(f64::NAN);
    let ratio = round(median(&witnessed) / median(&alone));
    Ok(json!({"repair": alone, "repair_with_witnesses": witnessed, "times_as_long": ratio}))
}

/// From killing host-3, where a run waits, until the run's next step has changed a file on host-2.
async fn takeover(fleet: &mut Fleet) -> Result<Duration> {
    let operator = Operator::open(&fleet.home())?;
    operator.only_via("host-1").await?;
    let waits = append(3) + "jacket.wake = 'never'\non_failure = { lost = 'continue' }\n";
    let id = launch(&operator, &worklet(fleet, &[WITNESSES, &waits, &append(2)].concat())?, None).await?.id;
    while operator.report(id).await?.status != Status::Waiting {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let lines = fleet.dir.join("host-2/data/lines");
    let before = fs::metadata(&lines)?.len();

    let start = Instant::now();
    kill_process(Pid::from_raw(fleet.hosts[2].pid.try_into()?).expect("a daemon has an id"), Signal::KILL)?;
    while fs::metadata(&lines)?.len() == before {
        ensure!(start.elapsed() < Duration::from_secs(60), "the run was not taken over");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let elapsed = start.elapsed();
    fleet.start(WVM.as_ref(), Some(&lifeline(fleet))).await?;
    Ok(elapsed)
}
