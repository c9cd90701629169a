//! What a hop costs, in counts that do not vary with the machine. `docs/performance.md` has them too.

use std::time::Duration;

use serde_json::{Value, json};
use wvm_types::Costs;
use wvm_worklet::Status;

use crate::{
    handover::{custodies, launch_steps, status},
    rig::{Rig, with_fleet},
};

const HOSTS: [&str; 3] = ["a", "b", "c"];
const HOPS: usize = 30;
/// A page of SQLite, with its header in the write-ahead log.
const FRAME_BYTES: u64 = 4096 + 24;

/// The costs of a run round the hosts on all of them together, and the pages that it adds to their logs.
async fn measure(rig: &Rig, seed: &str, hops: usize, with: &Value) -> (Costs, usize) {
    let log_bytes = |host: &str| rig.dir.path().join(format!("{host}-wal")).metadata().unwrap().len();
    let pages = || (HOSTS.map(log_bytes).iter().sum::<u64>() / FRAME_BYTES) as usize;
    let step = |index: usize| {
        let (id, host) = (format!("s{index}"), HOSTS[(index + 1) % 3]);
        json!({"id": id, "on": host, "run": "std#echo", "needs": ["store.write:own"], "with": with})
    };
    let pages_before = pages();
    Costs::take();
    let id = launch_steps(rig, seed, (0..hops).map(step).collect()).await;
    tokio::time::sleep(Duration::from_millis(190)).await;
    let costs = Costs::take();
    assert_eq!((status(rig, "a", id), HOSTS.map(|host| custodies(rig, host))), (Status::Succeeded, [0; 3]));
    (costs, pages() - pages_before)
}

/// What one more hop adds to a run, rounded, on average. A hop that a host has seen the earlier trail of is as warm as they get.
fn per_hop(with: &Value) -> Value {
    let mut figures = Value::Null;
    with_fleet(&HOSTS, async |rig| {
        measure(rig, "warming up", 3, with).await;
        tokio::time::sleep(Duration::from_secs(30)).await;
        let (short, few) = measure(rig, "short", HOPS, with).await;
        let (long, many) = measure(rig, "long", 2 * HOPS, with).await;
        let each = |long: usize, short: usize| (long - short + HOPS / 2) / HOPS;
        figures = json!({
            "commits": each(long.commits, short.commits),
            "pages": each(many, few),
            "reads": each(long.reads, short.reads),
            "signatures": each(long.signatures, short.signatures),
            "verifications": each(long.verifications, short.verifications),
            "hashed_kib": each(long.hashed_bytes, short.hashed_bytes).div_ceil(1024),
        });
    });
    figures
}

/// One commit has the arrival with the departure, and one the release. A daemon lets that second one share another's sync. The two
/// verifications are of the entries that the other hosts have made since this one last had the run.
#[test]
fn a_hop_that_calls_nothing_commits_its_arrival_with_its_departure() {
    let expected =
        json!({"commits": 2, "pages": 16, "reads": 1, "signatures": 1, "verifications": 2, "hashed_kib": 11});
    assert_eq!(per_hop(&json!({})), expected);
}

/// The commits are of the arrival with the mark, of the change to the store itself, of the departure and of the release.
#[test]
fn a_hop_that_changes_something_commits_its_arrival_with_its_mark() {
    let figures = per_hop(&json!({"call": "store.put:own", "args": {"key": "k", "value": 1}}));
    assert_eq!(figures["commits"], 4, "{figures}");
}
