//! A rebuilt keeper must learn which run holds its lock before it grants the lock again.

use std::{sync::atomic::Ordering, time::Duration};

use serde_json::{Value, json};
use wvm_types::{Incarnation, RunId};
use wvm_worklet::Status;

use crate::{
    handover::{launch_manifest, status},
    rig::{Rig, name, until, with_fleet},
};

/// The other hosts join through the first host, which has no seeds of its own.
const HOSTS: [&str; 4] = ["seed", "b", "c", "d"];

/// Launches a run that takes the lock and then waits on its origin for `delay`.
async fn launch(rig: &Rig, id_seed: &str, origin: &str, keepers: &Value, delay: &str) -> RunId {
    let step = json!({"id": "s", "on": origin, "run": "std#echo", "jacket": {"delay": delay}});
    let manifest = json!({"name": "w", "expires": "1d", "lock": {"name": "one", "keeper": keepers}, "step": [step]});
    launch_manifest(rig, id_seed, origin, manifest).await
}

fn has_lock(rig: &Rig, host: &str, id: RunId) -> bool {
    rig.node(host).runs().known(id).unwrap().unwrap().report(false).step.as_deref() == Some("s")
}

/// Leaves the lock with a run on `c` for five minutes. The host `d` is down during the grant, and so knows nothing of that run.
async fn hold_the_lock(rig: &Rig, keepers: &Value) -> RunId {
    // A keeper asks the fleet for the holders only before its first grant, so this run uses that question up.
    let first = launch(rig, "first", "c", keepers, "1s").await;
    until(|| status(rig, "c", first) == Status::Succeeded).await;
    tokio::time::sleep(Duration::from_secs(5)).await;

    rig.crash("d");
    let holding = launch(rig, "holding", "c", keepers, "5m").await;
    until(|| has_lock(rig, "c", holding)).await;
    rig.start("d").await;
    tokio::time::sleep(Duration::from_secs(10)).await;
    holding
}

async fn rebuild(rig: &Rig, host: &str) {
    rig.crash(host);
    let disk = rig.fleet.disk(&name(host)).unwrap();
    disk.erase().unwrap();
    disk.reincarnate(Incarnation(2)).unwrap();
    rig.start(host).await;
}

/// The run on `d` must wait for the whole time that the run on `c` has the lock, and must then get it.
async fn assert_waits_its_turn(rig: &Rig, holding: RunId, waiting: RunId) {
    until(|| status(rig, "d", waiting) == Status::Succeeded).await;
    assert_eq!(status(rig, "c", holding), Status::Succeeded, "two runs had the lock at once");
}

fn ask_before_it_has_met_the_fleet(rebuilt: &str, keepers: &Value) {
    with_fleet(&HOSTS, async |rig| {
        let holding = hold_the_lock(rig, keepers).await;
        rig.refuses_gossip.store(true, Ordering::Relaxed);
        rebuild(rig, rebuilt).await;
        let waiting = launch(rig, "waiting", "d", keepers, "1s").await;
        tokio::time::sleep(Duration::from_secs(3)).await;
        rig.refuses_gossip.store(false, Ordering::Relaxed);
        assert_waits_its_turn(rig, holding, waiting).await;
    });
}

#[test]
fn a_rebuilt_keeper_meets_the_fleet_before_it_grants() {
    ask_before_it_has_met_the_fleet("b", &json!(["b", "c", "d"]));
}

#[test]
fn a_rebuilt_keeper_without_seeds_waits_to_be_found() {
    ask_before_it_has_met_the_fleet("seed", &json!(["seed", "c", "d"]));
}

/// The run is sent to the keeper's old incarnation, and so is refused until gossip has brought the new one.
#[test]
fn a_rebuilt_sole_keeper_without_seeds_waits_to_be_found() {
    ask_before_it_has_met_the_fleet("seed", &json!("seed"));
}

#[test]
fn a_rebuilt_keeper_waits_for_another_keeper_that_is_restarting() {
    with_fleet(&HOSTS, async |rig| {
        let keepers = json!(["b", "c", "d"]);
        let holding = hold_the_lock(rig, &keepers).await;
        rebuild(rig, "b").await;
        until(|| rig.node("b").peers().live_others().len() == 3).await;
        rig.crash("c");
        let waiting = launch(rig, "waiting", "d", &keepers, "1s").await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        rig.start("c").await;
        assert_waits_its_turn(rig, holding, waiting).await;
    });
}

#[test]
fn a_keeper_that_never_joined_holds_up_only_the_first_grant() {
    with_fleet(&HOSTS, async |rig| {
        let keepers = json!(["b", "c", "missing"]);
        let first = launch(rig, "first", "d", &keepers, "1s").await;
        until(|| status(rig, "d", first) == Status::Succeeded).await;

        rig.crash("b");
        rig.start("b").await;
        let second = launch(rig, "second", "d", &keepers, "1s").await;
        tokio::time::sleep(Duration::from_secs(10)).await;
        assert_eq!(status(rig, "d", second), Status::Succeeded);
    });
}
