//! What incidents cost: nothing while all is well, a quick list among many, and a prompt notice.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use axum::{Router, routing::post};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::mpsc};
use wvm::{local::Fleet, operator::Operator};
use wvm_author::{GaugeFiles, Own};
use wvm_protocol::{Acknowledgement, IncidentQuery, routes};

use crate::rig::{QUIET, bytes_written, launch, on_a_fleet, sample, worklet};

const INCIDENTS: u32 = 100_000;
const ONE_IN_SO_MANY_IS_OPEN: u32 = 1000;
const HEALTHY_FOR: Duration = Duration::from_secs(10);

pub async fn measure() -> Result<Value> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let endpoint = format!("[adapters.http.endpoints]\nteam = 'http://{}/'", listener.local_addr()?);
    let (sender, mut arrivals) = mpsc::channel(16);
    let take = async move || sender.try_send(Instant::now()).map_err(|_| "the benchmark is behind");
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(take))).into_future());
    on_a_fleet(3, &endpoint, async |fleet| {
        let operator = Operator::open(&fleet.home())?;
        Ok(json!({
            "bytes_written_while_healthy": healthy(fleet, &operator).await?,
            "notice": notices(fleet, &operator, &mut arrivals).await?,
            "list_open_among_100000": list(fleet, &operator).await?,
        }))
    })
    .await
}

async fn apply(fleet: &Fleet, operator: &Operator, gauge: &str) -> Result<()> {
    let path = fleet.dir.join("gauge.toml");
    fs::write(&path, gauge)?;
    let gauge = GaugeFiles::load(&path, Own::Skip)?;
    operator.call_with(routes::APPLY.json(&gauge.sign(operator.signer())?), &gauge.uploads).await?;
    Ok(())
}

/// What three hosts write to disk while a probe on each samples ten times a second.
async fn healthy(fleet: &Fleet, operator: &Operator) -> Result<u64> {
    let probe = "probe = [{ id = 'p', call = 'files.stat:data/broken', every = '100ms' }]";
    let rule = "rule = [{ id = 'r', from = 'p', when = 'event.data.exists', cooldown = '1m', notify = 'team' }]";
    apply(fleet, operator, &format!("name = 'healthy'\non = '*'\n{probe}\n{rule}")).await?;
    tokio::time::sleep(QUIET).await;
    let before = bytes_written(&fleet.hosts)?;
    tokio::time::sleep(HEALTHY_FOR).await;
    Ok(bytes_written(&fleet.hosts)? - before)
}

/// From launching a run that asks for approval on host-3 until its notice has come from the hub, host-1.
async fn notices(fleet: &Fleet, operator: &Operator, arrivals: &mut mpsc::Receiver<Instant>) -> Result<Value> {
    let rule =
        "[[rule]]\nid = 'r'\nfrom = 'lifecycle'\nwhen = \"event.type == 'wvm.approval.wanted'\"\nnotify = 'team'";
    apply(fleet, operator, &format!("name = 'notices'\non = 'host-1'\n{rule}")).await?;
    operator.only_via("host-3").await?;
    let asks = worklet(fleet, "[[step]]\nid = 's'\nrun = 'std#echo'\napproval = { role = 'dev' }")?;
    let figures = sample(50, async || {
        let start = Instant::now();
        launch(operator, &asks, None).await?;
        let arrived = tokio::time::timeout(Duration::from_secs(30), arrivals.recv()).await?;
        Ok(arrived.context("the receiver has stopped")? - start)
    });
    figures.await
}

/// Copies one incident's row until a journal has 100,000. Rows without a checksum are taken as they are.
fn multiply(journal: &Path) -> Result<()> {
    let journal = rusqlite::Connection::open(journal)?;
    journal.busy_timeout(Duration::from_secs(30))?;
    journal.execute(
        "WITH RECURSIVE numbers (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM numbers WHERE n < ?1)
         INSERT INTO incidents
         SELECT printf('%012x', n), n, opened - n, iif(n % ?2, opened, NULL), false, n, NULL, hosts, NULL,
                json_set(json, '$.id', printf('%012x', n))
         FROM numbers, (SELECT * FROM incidents LIMIT 1)",
        [INCIDENTS, ONE_IN_SO_MANY_IS_OPEN],
    )?;
    Ok(())
}

async fn list(fleet: &Fleet, operator: &Operator) -> Result<Value> {
    let open = IncidentQuery { open: true, ..IncidentQuery::default() };
    for incident in operator.call(routes::INCIDENTS.query(&open)).await?.incidents {
        operator.call(routes::ACKNOWLEDGE.at(incident.id).json(&Acknowledgement { note: None })).await?;
    }
    multiply(&fleet.dir.join("host-3/state/journal.db"))?;
    let figures = sample(50, async || {
        let start = Instant::now();
        let page = operator.call(routes::INCIDENTS.query(&open)).await?;
        ensure!(page.incidents.len() == 100, "{} incidents are open", page.incidents.len());
        Ok(start.elapsed())
    });
    figures.await
}
