//! Thirty minutes of steady work, in which libfaketime makes a day of every ten seconds so that retention comes round.

use std::{
    fs,
    os::unix::process::CommandExt as _,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};
use wvm::{local::Fleet, operator::Operator};
use wvm_author::{GaugeFiles, Own};
use wvm_protocol::routes;
use wvm_types::Span;
use wvm_worklet::Status;

use crate::rig::{held, launch, memory, worklet};

pub const SETTINGS: &str = "[adapters.exec.commands.true]\nargv = [\"true\"]\n[limits]\naudit = \"30d\"\n";
const CLOCK: &str = "FAKETIME_TIMESTAMP_FILE";
const DAY: Duration = Duration::from_secs(10);
const DAYS: usize = 180;
/// By then every kind of record has been kept for its time, and the events have reached their count.
const SETTLED: usize = DAYS / 3;
const ROUNDS_A_DAY: u32 = 40;
const EVENTS_A_ROUND: u32 = 50;
/// How far the highest figure of the last third may be above that of the middle third.
const SLACK: f64 = 1.1;

/// Starts this program again under libfaketime, unless it is. The daemons inherit that.
pub fn take_the_clock() -> Result<()> {
    if std::env::var_os(CLOCK).is_some() {
        return Ok(());
    }
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("soak-clock");
    fs::write(&file, "+0")?;
    let mut again = Command::new("faketime");
    again.args(["-m", "--exclude-monotonic", "-f", "+0", "env", "-u", "FAKETIME"]).args(std::env::args_os());
    Err(again.env(CLOCK, file).env("FAKETIME_NO_CACHE", "1").exec()).context("the soak needs `faketime`")
}

/// The most that any host has of resident MiB, of descriptors, and of MiB in its journal.
fn usage(fleet: &Fleet) -> Result<[f64; 3]> {
    fleet.hosts.iter().try_fold([0.0_f64; 3], |most, host| {
        let size =
            |end| fs::metadata(fleet.dir.join(format!("{}/state/journal.db{end}", host.name))).map(|it| it.len());
        let its = [
            memory(host.pid)?["rss_mib"].as_f64().unwrap_or_default(),
            fs::read_dir(format!("/proc/{}/fd", host.pid))?.count() as f64,
            ((size("")? + size("-wal")?) >> 20) as f64,
        ];
        Ok(std::array::from_fn(|index| most[index].max(its[index])))
    })
}

pub async fn measure(fleet: &Fleet) -> Result<Value> {
    let (operator, clock) = (Operator::open(&fleet.home())?, std::env::var(CLOCK)?);
    let gauge = GaugeFiles::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/bench/soak.toml"), Own::Skip)?;
    operator.call_with(routes::APPLY.json(&gauge.sign(operator.signer())?), &gauge.uploads).await?;
    let run = worklet(
        fleet,
        "lock = { name = \"l\", keeper = \"host-2\" }\n\
         [[step]]\nid = \"all\"\non = \"*\"\nvisit = \"all\"\ncall = \"exec.run:true\"\nundo.call = \"exec.run:true\"\n\
         [[step]]\nid = \"fail\"\non = \"host-3\"\nrun = \"std#fail\"\nwith.message = \"no\"\n",
    )?;
    let (client, host) = (reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?, &fleet.hosts[0]);
    let post = async |path: &str, body: Value| {
        let request = client.post(format!("{}/v1/{path}", host.ingest)).bearer_auth(&host.ingest_token);
        request.header("connection", "close").body(body.to_string()).send().await?.error_for_status().map(drop)
    };
    let (mut days, start) = (Vec::new(), Instant::now());
    for day in 1..=DAYS {
        let operator = Operator::open(&fleet.home())?;
        for round in 0..ROUNDS_A_DAY {
            let event = |it| json!({"specversion": "1.0", "id": format!("{day}/{round}/{it}"), "source": "s", "type": "t", "data": it});
            post("events", (0..EVENTS_A_ROUND).map(event).collect()).await?;
            post("alerts", json!({"alerts": [{"status": "firing", "labels": {"line": (day * 1000 + round as usize).to_string()}}]})).await?;
            let ended = launch(&operator, &run, Some(Span::seconds(20))).await?;
            ensure!(ended.status == Status::RolledBack, "a run ended as {}: {:?}", ended.status, ended.error);
            tokio::time::sleep_until((start + DAY * (day as u32 - 1) + DAY * round / (ROUNDS_A_DAY + 4)).into()).await;
        }
        tokio::time::sleep_until((start + DAY * day as u32).into()).await;
        let evening = Instant::now();
        while held(fleet)? > 0 {
            ensure!(evening.elapsed() < 2 * DAY, "runs are left over on day {day}");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        days.push(usage(fleet)?);
        eprintln!("day {day}: {:?}", days[day - 1]);
        fs::write(format!("{clock}.new"), format!("+{day}d"))
            .and_then(|()| fs::rename(format!("{clock}.new"), &clock))?;
    }
    let repairs = fs::read_to_string(fleet.dir.join("host-2/data/lines"))?.lines().count();
    ensure!(repairs == DAYS * ROUNDS_A_DAY as usize, "the alerts led to {repairs} runs");
    let mut figures = json!({"minutes": start.elapsed().as_secs() / 60, "runs": 2 * repairs});
    for (index, what) in ["rss_mib", "descriptors", "journal_mib"].into_iter().enumerate() {
        let thirds =
            Vec::from_iter(days.chunks(SETTLED).map(|days| days.iter().map(|day| day[index]).fold(0.0, f64::max)));
        ensure!(thirds[2] <= SLACK * thirds[1], "{what} grew: {thirds:?}");
        figures[what] = thirds.into();
    }
    Ok(figures)
}
