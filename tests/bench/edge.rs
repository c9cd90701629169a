//! What an idle host that dials out sends and receives.

use std::{process::Command, time::Duration};

use anyhow::{Context as _, Result};
use serde_json::{Value, json};
use wvm::local::Fleet;

use crate::rig::{WVM, lifeline, round};

/// By then the links that it used for joining have been closed.
const SETTLED: Duration = Duration::from_secs(100);
const WATCHED: Duration = Duration::from_secs(240);
/// Of Ethernet, IPv4, and TCP with timestamps.
const HEADERS: u64 = 66;

/// The bytes that have crossed a process's open connections, both ways and with their headers.
fn traffic(pid: u32) -> Result<u64> {
    let sockets = String::from_utf8(Command::new("ss").arg("-HOtinp").output().context("this needs ss")?.stdout)?;
    let own = sockets.lines().filter(|line| line.contains(&format!("pid={pid},")));
    let bytes = |field: &str| match field.split_once(':')? {
        ("bytes_sent" | "bytes_received", count) => count.parse().ok(),
        ("segs_out" | "segs_in", count) => count.parse().ok().map(|count: u64| count * HEADERS),
        _ => None,
    };
    Ok(own.flat_map(str::split_whitespace).filter_map(bytes).sum())
}

/// How many connections this machine has opened. [`traffic`] misses any that has been closed again.
fn connections() -> Result<u64> {
    let table = std::fs::read_to_string("/proc/net/snmp")?;
    let mut rows = table.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let (names, values) = rows.next().zip(rows.next()).context("the kernel did not say")?;
    Ok(names.zip(values).find(|(name, _)| *name == "ActiveOpens").context("the kernel did not say")?.1.parse()?)
}

pub async fn measure(fleet: &mut Fleet) -> Result<Value> {
    let last = fleet.hosts.len() - 1;
    fleet.stop().await?;
    fleet.make_dial_out(last)?;
    for index in 0..=last {
        fleet.spawn(index, Command::new(WVM), Some(&lifeline(fleet)))?;
    }
    tokio::time::sleep(SETTLED).await;
    let pid = fleet.hosts[last].pid;
    let (bytes, opened) = (traffic(pid)?, connections()?);
    tokio::time::sleep(WATCHED).await;
    let bytes =
        traffic(pid)?.checked_sub(bytes).filter(|bytes| *bytes > 0).context("the host was not linked and idle")?;
    let megabytes = bytes as f64 / 1e6 * 86_400.0 / WATCHED.as_secs_f64();
    Ok(json!({"mb_a_day": round(megabytes), "connections_opened": connections()? - opened}))
}
