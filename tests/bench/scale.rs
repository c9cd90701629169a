//! How cost grows: with the hosts that a step visits, the runs that have ended, and those that are parked.

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use rusqlite::Connection;
use serde_json::{Value, json};
use wvm::{local::Fleet, operator::Operator};
use wvm_types::Span;
use wvm_worklet::Status;

use crate::{
    rig::{CALLERS, QUIET, WVM, at_rest, launch, memory, restart, sample, worklet},
    runs::tours,
};

const PARKED: usize = 100_000;
const FINISHED: u32 = 1_000_000;

pub async fn fan(fleet: &Fleet) -> Result<Value> {
    let operator = Operator::open(&fleet.home())?;
    // Each host compiles `std` at its first use, which all at once would starve the rest.
    for host in &fleet.hosts {
        let step = format!("[[step]]\nid = \"warm\"\non = \"{}\"\nrun = \"std#echo\"\n", host.name);
        launch(&operator, &worklet(fleet, &step)?, Some(Span::seconds(25))).await?;
    }
    let worklet = worklet(fleet, "[[step]]\nid = \"all\"\non = \"*\"\nvisit = \"all\"\nrun = \"std#echo\"\n")?;
    let once = async || {
        let (start, run) = (Instant::now(), launch(&operator, &worklet, Some(Span::seconds(25))).await?);
        ensure!(run.status == Status::Succeeded && run.trail.len() == fleet.hosts.len(), "it ended as {}", run.status);
        Ok(start.elapsed())
    };
    let times = sample(50, once).await?;
    let call = async || {
        let mut command = tokio::process::Command::new(WVM);
        command.args(["call", "host.facts", "--on", "*"]).env("WVM_HOME", fleet.home());
        let (start, output) = (Instant::now(), command.output().await?);
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(start.elapsed())
    };
    let calls = sample(20, call).await?;
    // Until gossip has finished spreading who has joined.
    tokio::time::sleep(Duration::from_secs(30)).await;
    Ok(json!({"visit_all": times, "call": calls, "idle": at_rest(&fleet.hosts).await?}))
}

/// Copies the rows that the last tour left on a host, under new ids.
pub fn lengthen(host: &Path, count: u32) -> Result<()> {
    Ok(Connection::open(host.join("state/journal.db"))?.execute_batch(&format!(
        "PRAGMA cache_size = -1000000; PRAGMA journal_mode = OFF; BEGIN;
         CREATE TEMP TABLE last AS SELECT * FROM runs JOIN news ON id = run ORDER BY launched DESC LIMIT 1;
         CREATE TEMP TABLE keys AS SELECT * FROM once ORDER BY keep_until DESC
             LIMIT (SELECT count(*) FROM once) / (SELECT count(*) FROM runs);
         CREATE TEMP TABLE ids AS WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < {count})
             SELECT n, lower(hex(randomblob(10))) AS new FROM up;
         INSERT INTO runs SELECT new, name, launched - {count} + n, rank, over, unended_origin, status, hosts FROM last, ids;
         INSERT INTO news SELECT new, situation, envelope, NULL FROM last, ids;
         CREATE TEMP TABLE its_pages AS SELECT head, page FROM pages WHERE run = (SELECT id FROM last);
         INSERT INTO pages SELECT new, head, page, NULL FROM ids, its_pages;
         INSERT INTO once SELECT iif(key LIKE 'delivery/%', substr(key, 1, length(key) - 20) || new, replace(key, id, new)),
             answer, keep_until FROM last, keys, ids WHERE true ON CONFLICT DO NOTHING;
         COMMIT"
    ))?)
}

/// The tour before and after each journal is given a million finished runs, and the start with those.
pub async fn history(fleet: &mut Fleet) -> Result<Value> {
    let empty = tours(fleet).await?;
    restart(fleet, |host| lengthen(host, FINISHED).map(|()| Command::new(WVM))).await?;
    tokio::time::sleep(QUIET).await;
    let (full, mut start) = (tours(fleet).await?, None);
    restart(fleet, |_| Ok((Command::new(WVM), start.get_or_insert_with(Instant::now)).0)).await?;
    let bytes = std::fs::metadata(fleet.dir.join("host-1/state/journal.db"))?.len();
    Ok(
        json!({"empty": empty, "full": full, "start_ms": start.map(|it| it.elapsed().as_millis()), "journal_mib": bytes >> 20}),
    )
}

pub async fn parked(fleet: &Fleet) -> Result<Value> {
    let operator = Operator::open(&fleet.home())?;
    let worklet =
        worklet(fleet, "[[step]]\nid = \"only\"\nrun = \"std#echo\"\njacket = { wake = { event = \"go\" } }\n")?;
    let caller = async |_| {
        for _ in 0..PARKED / CALLERS {
            // They are parked only after a while, so a quick machine may fill the host.
            while let Err(why) = launch(&operator, &worklet, None).await {
                ensure!(why.to_string().contains("limit"), why);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
        Ok(())
    };
    try_join_all((0..CALLERS).map(caller)).await?;
    tokio::time::sleep(QUIET).await;
    let journal = Connection::open(fleet.dir.join("host-1/state/journal.db"))?;
    let count: u32 = journal.query_row("SELECT count(*) FROM parked", [], |row| row.get(0))?;
    Ok(json!({"count": count, "idle": at_rest(&fleet.hosts).await?, "memory": memory(fleet.hosts[0].pid)?}))
}
