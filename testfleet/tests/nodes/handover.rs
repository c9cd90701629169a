//! A run goes from `a` to `b` through the real tasks and the real journals (promises 1 and 3).

use serde_json::{Value, json};
use wvm_node::builtin::STD_DIGEST;
use wvm_protocol::{RunQuery, routes};
use wvm_types::{Digest, RunId};
use wvm_worklet::{Charter, Mandate, Plan, Status};

use crate::rig::{GUESTS, Rig, name, until, with_fleet};

/// Launches on `a` a run that waits on `b` for an hour before its junction.
pub async fn launch(rig: &Rig) -> RunId {
    let step = json!({"id": "s", "on": "b", "run": "std#echo", "reach": "1m", "jacket": {"delay": "1h"}});
    launch_steps(rig, "run", vec![step]).await
}

/// Launches these steps on `a`. The run's id follows from `seed`.
pub async fn launch_steps(rig: &Rig, seed: &str, steps: Vec<Value>) -> RunId {
    launch_manifest(rig, seed, "a", json!({"name": "w", "expires": "1d", "step": steps})).await
}

pub async fn launch_manifest(rig: &Rig, seed: &str, origin: &str, manifest: Value) -> RunId {
    let plan = Plan::new(serde_json::from_value(manifest).unwrap()).unwrap();
    let id = Digest::of(seed.as_bytes()).into();
    let charter = Charter {
        modules: plan.modules().into_iter().map(|key| (key, *STD_DIGEST)).collect(),
        manifest: plan.manifest,
        params: Default::default(),
        issued: rig.fleet.now(),
        mandate: Mandate::Once { id, origin: name(origin), dry_run: false },
        rerun: None,
    };
    rig.call(origin, routes::LAUNCH.query(&RunQuery::default()).json(&rig.operator.sign(&charter))).await;
    id
}

pub fn status(rig: &Rig, host: &str, id: RunId) -> Status {
    rig.node(host).runs().known(id).unwrap().unwrap().report(false).status
}

/// The custodies that a host has on its disk.
pub fn custodies(rig: &Rig, host: &str) -> usize {
    let count = |journal: wvm_store::Reader<'_>| Ok(journal.active_custodies()?.len() + journal.count_parked()?);
    rig.fleet.disk(&name(host)).unwrap().read(count).unwrap()
}

#[test]
fn a_delivery_whose_answer_is_lost_is_in_doubt_and_is_taken_once() {
    with_fleet(&["a", "b"], async |rig| {
        rig.node("a").peers().ask(&name("b"), routes::PING, wvm_node::QUESTION).await.unwrap();
        rig.cut("b", "a");
        let id = launch(rig).await;
        until(|| status(rig, "a", id) == Status::InDoubt).await;
        assert_eq!((custodies(rig, "a"), custodies(rig, "b")), (1, 1));

        rig.mend();
        until(|| custodies(rig, "a") == 0).await;
        assert_eq!(custodies(rig, "b"), 1);
    });
}

#[test]
fn a_run_that_was_never_sent_fails_at_its_sender_and_is_nowhere_else() {
    with_fleet(&["a", "b"], async |rig| {
        rig.crash("b");
        until(|| rig.node("a").peers().live_others().is_empty()).await;
        let id = launch(rig).await;
        until(|| status(rig, "a", id) == Status::Failed).await;
        assert_eq!((custodies(rig, "a"), custodies(rig, "b")), (0, 0));
    });
}

#[test]
fn a_guest_may_start_before_its_arrival_is_committed_and_has_no_effect_if_that_fails() {
    let read = json!({"call": "store.read:own", "args": {"key": "k"}});
    let change = json!({"call": "store.put:own", "args": {"key": "k", "value": 1}});
    for with in [json!({}), read, change, json!({"emit": "done"})] {
        with_fleet(&["a", "b", "c"], async |rig| {
            rig.sick.lock().insert(name("b"));
            GUESTS.take();
            let needs = ["store.read:own", "store.write:own"];
            let first = json!({"id": "first", "on": "b", "run": "std#echo", "needs": needs, "with": with});
            let id = launch_steps(rig, "run", vec![first, json!({"id": "next", "on": "c", "run": "std#echo"})]).await;
            until(|| GUESTS.get()[0] >= 3).await;
            assert_eq!((status(rig, "a", id), GUESTS.get()[1]), (Status::InDoubt, 0), "{with}");
            assert!(["b", "c"].iter().all(|host| rig.node(host).runs().known(id).unwrap().is_none()), "{with}");

            rig.sick.lock().clear();
            until(|| status(rig, "a", id) == Status::Succeeded).await;
            assert_eq!(GUESTS.get()[1], usize::from(with != json!({})), "{with}");
        });
    }
}
