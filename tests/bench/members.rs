//! What a table of 10,000 members costs the two hosts among them that are real.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, ensure};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm::{local::Fleet, operator::Operator};
use wvm_fleet::{Enrolment, clock, new_key};
use wvm_protocol::routes;
use wvm_types::{Document, Kind, Labels};

use crate::rig::{QUIET, WVM, at_rest, memory, restart};

const MEMBERS: usize = 10_000;

#[derive(Serialize, Deserialize)]
struct MemberRecord {
    address: String,
    generation: i64,
}

impl Document for MemberRecord {
    const PURPOSE: &str = "member's card";
    const SIGNED_BY: Kind = Kind::Host;
}

/// Has the first host, which is not running, remember as many absent members as make the fleet this large.
pub fn add_absent(fleet: &Fleet, size: usize) -> Result<()> {
    let (authority, mut journal) = (fleet.authority()?, Connection::open(fleet.dir.join("host-1/state/journal.db"))?);
    let (record, rows) =
        (MemberRecord { address: fleet.hosts[0].address.clone(), generation: 1 }, journal.transaction()?);
    for name in (fleet.hosts.len()..size).map(|number| format!("absent-{number}")) {
        let host = Enrolment::host(name.parse().map_err(Error::msg)?, Labels::new());
        let signed = authority.enrol(&host, new_key(), clock::now())?.signer.sign(&record);
        rows.execute("INSERT INTO members VALUES (?, ?, 1, NULL)", [name, serde_json::to_string(&signed)?])?;
    }
    Ok(rows.commit()?)
}

/// The first host remembers them all, and the second has to learn of them. None answers, so they go down one by one.
pub async fn measure(fleet: &mut Fleet) -> Result<Value> {
    fleet.stop().await?;
    add_absent(fleet, MEMBERS)?;
    let (start, operator) = (Instant::now(), Operator::open(&fleet.home())?);
    restart(fleet, |_| Ok(Command::new(WVM))).await?;
    operator.only_via(&fleet.hosts[1].address).await?;
    while operator.call(routes::HOSTS).await?.hosts.len() < MEMBERS {
        ensure!(start.elapsed() < Duration::from_secs(120), "the second host never learnt of them");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let learnt = start.elapsed().as_millis();
    tokio::time::sleep(4 * QUIET).await;
    Ok(
        json!({"started_and_learnt_ms": learnt, "idle": at_rest(&fleet.hosts).await?, "memory": memory(fleet.hosts[1].pid)?}),
    )
}
