//! A step's lock on its host, and a run's lock at its keeper.

use serde_json::json;

use crate::harness::*;

const LOCK: &str = "lock = { name = \"repair\", keeper = \"keeper\" }\n";

fn await_lock(fleet: &TestFleet, id: &str, holders: &[String]) {
    fleet.await_waiting(id, "the lock `repair`, which run");
    holders.iter().for_each(|holder| fleet.await_waiting(id, holder));
}

#[test]
fn fifty_runs_want_one_lock_and_there_are_never_two_holders() {
    let alone =
        "[adapters.exec.commands.alone]\nargv = [\"sh\", \"-c\", \"mkdir ../held && sleep 0.03 && rmdir ../held\"]";
    let fleet = TestFleet::of(&["a", "b", "keeper"], alone);
    let step = |on: &str| format!("[[step]]\nid = \"alone\"\non = \"{on}\"\ncall = \"exec.run:alone\"\n");
    for manifests in
        [[1, 2].map(|_| step("a") + "jacket = { lock = \"repair\" }"), ["a", "b"].map(|on| LOCK.to_owned() + &step(on))]
    {
        let ids: Vec<String> = manifests.iter().cycle().take(50).map(|manifest| fleet.launch(manifest)).collect();
        assert!(ids.iter().all(|id| fleet.finish(id)["status"] == "succeeded"));
    }
}

#[test]
fn a_lock_has_slots_and_a_wait_for_it_can_end() {
    let fleet = TestFleet::of(&["a"], GATE);
    let manifest = |more: &str| gate("a") + &format!("jacket = {{ lock = {{ name = \"repair\", slots = 2 }}{more} }}");
    let holders = [1, 2].map(|_| fleet.launch(&manifest("")));
    wait_for("both holders", || fleet.read("a/data/begun").lines().count() == 2);
    has(&fleet.run(&manifest(", wait = \"100ms\""), &[])["error"], "the lock `repair` was not free");
    assert_eq!(fleet.run(&manifest(""), &["--dry-run"])["status"], "succeeded");

    let [cancelled, next] = [1, 2].map(|_| fleet.launch(&manifest("")));
    await_lock(&fleet, &next, &holders);
    assert_eq!(fleet.wvm(&["cancel", &cancelled, "--json"]).json()["status"], "cancelled");
    assert_eq!(fleet.read("a/data/begun").lines().count(), 2);
    fleet.write("a/data/go", "");
    assert!(holders.iter().chain([&next]).all(|id| fleet.finish(id)["status"] == "succeeded"));
}

#[test]
fn a_fleet_lock_fails_closed_survives_its_keeper_and_is_freed_without_the_origin() {
    let mut fleet = TestFleet::of(&["origin-1", "a", "b", "keeper"], GATE);
    let fail = "[[step]]\nid = \"fail\"\nrun = \"std#fail\"\nwith = { message = \"no\" }";
    let holder = fleet.launch(&[LOCK, &note("one", "a"), "undo = { call = \"exec.run:gate\" }\n", fail].concat());
    wait_for("the undo to begin", || !fleet.read("a/data/begun").is_empty());
    ["origin-1", "keeper"].iter().for_each(|host| fleet.kill(host));

    let second = fleet.run(&(LOCK.to_owned() + &note("two", "here")), &["--detach", "--via", "b"]);
    let second = second["id"].as_str().unwrap();
    has(&fleet.await_status(second, "waiting")["waiting_for"], "keeper, which cannot be reached");
    fleet.start("keeper");
    await_lock(&fleet, second, std::slice::from_ref(&holder));
    assert_eq!(fleet.read("b/data/log"), "");

    fleet.write("a/data/go", "");
    assert_eq!(trail(&fleet.finish(second)), ["two@b ok"]);
    assert_eq!(fleet.finish(&holder)["status"], "rolled-back");
}

#[test]
fn a_run_that_expires_in_the_queue_has_run_nothing() {
    let fleet = TestFleet::of(&["a", "keeper"], GATE);
    let holder = fleet.launch(&(LOCK.to_owned() + &gate("a")));
    wait_for("the holder", || !fleet.read("a/data/begun").is_empty());
    let late = fleet.run(&["expires = \"1s\"\n", LOCK, &note("go", "a")].concat(), &[]);
    assert_eq!((&late["status"], &late["not_run"][0]["step"]), (&json!("expired"), &json!("go")));
    has(&late["error"], "while waiting for the lock `repair`");
    fleet.write("a/data/go", "");
    assert_eq!(fleet.finish(&holder)["status"], "succeeded");
}

#[test]
fn a_run_does_not_share_the_slot_of_a_clone_that_it_has_gone_on_without() {
    let (fleet, lock) = (TestFleet::of(&["a", "b"], GATE), "jacket = { lock = \"repair\" }\n");
    let id = fleet.launch(&[&gate("*"), "visit = \"all\"\njoin = \"any\"\n", lock, &note("next", "a"), lock].concat());
    wait_for("the clone on a", || !fleet.read("a/data/begun").is_empty());
    fleet.write("b/data/go", "");
    await_lock(&fleet, &id, std::slice::from_ref(&id));
    assert_eq!(fleet.read("a/data/log"), "");
    fleet.write("a/data/go", "");
    assert_eq!(fleet.finish(&id)["status"], "succeeded");
}
