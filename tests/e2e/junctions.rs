//! The sandbox's limits, and what a user is told when a junction breaks one.

use serde_json::{Value, json};

use crate::harness::*;

fn fleet() -> Option<TestFleet> {
    let module = build(&in_repository("agents/misbehave"))?;
    let fleet = TestFleet::of(&["a"], "");
    std::fs::copy(module, fleet.path("junctions.wasm")).unwrap();
    Some(fleet)
}

fn step(junction: &str, more: &str) -> String {
    format!("[[step]]\nid = \"{junction}\"\nrun = \"#{junction}\"\n{more}\n")
}

fn entry(fleet: &TestFleet, junction: &str, more: &str) -> Value {
    fleet.run(&step(junction, more), &[])["trail"][0].clone()
}

#[test]
fn a_panic_a_trap_and_each_limit_reach_the_user_with_their_message() {
    let Some(fleet) = fleet() else { return };
    for (junction, message) in [
        ("panic", "no disk called panic"),
        ("recurse", "call stack exhausted"),
        ("hoard", "memory limit of 64 MiB"),
        ("gush", "over the limit of 1 MiB"),
    ] {
        let entry = entry(&fleet, junction, "");
        assert_eq!(entry["outcome"], "failed");
        has(&entry["error"], message);
    }
    has(&entry(&fleet, "count", "with = { stray = 1 }")["error"], "unknown field `stray`");

    let logs = entry(&fleet, "chatter", "")["logs"].clone();
    has(logs.as_array().unwrap().last().unwrap(), "more lines, over the limit of 16 KiB");
    assert!(!fleet.wvm(&["run", "."]).says("line 0").stdout.contains('\u{1b}'));
}

#[test]
fn every_run_of_a_junction_is_a_fresh_instance() {
    let Some(fleet) = fleet() else { return };
    let run = fleet.run(&(step("count", "") + &step("count", "").replacen("count", "again", 1)), &[]);
    assert_eq!([&run["trail"][0]["output"], &run["trail"][1]["output"]], [1, 1]);
    assert_eq!(run["state"], json!({"visited": ["a", "a"]}));
}

#[test]
fn a_call_that_the_step_did_not_ask_for_is_denied() {
    let Some(fleet) = fleet() else { return };
    fleet.write("a/data/secret", "x");
    for (capability, why) in [
        ("files.read:data/secret", "add it to the step's `needs`"),
        ("files.read:data/public/../secret", "leads out of its root"),
    ] {
        let entry = entry(
            &fleet,
            "reach",
            &format!("needs = [\"files.read:data/public\"]\nwith = {{ capability = \"{capability}\" }}"),
        );
        assert_eq!(entry["outcome"], "denied");
        has(&entry["error"], why);
    }
}

#[test]
fn more_junctions_spin_than_there_are_cores_and_all_are_stopped() {
    let Some(fleet) = fleet() else { return };
    let spinners = std::thread::available_parallelism().unwrap().get().min(16) + 2;
    let endless: Vec<String> =
        (0..spinners).map(|_| fleet.launch(&step("spin", "jacket = { timeout = \"1h\" }"))).collect();

    let timed = entry(&fleet, "spin", "jacket = { timeout = \"1s\" }");
    assert_eq!((&timed["outcome"], &timed["logs"]), (&json!("timeout"), &json!(["spinning"])));
    assert_eq!(entry(&fleet, "count", "")["outcome"], "ok");

    for id in endless {
        assert_eq!(fleet.wvm(&["cancel", &id, "--json"]).code(0).json()["status"], "cancelled");
    }
    let threads = || std::fs::read_dir(format!("/proc/{}/task", fleet.host("a").pid)).unwrap().flatten();
    let is_busy = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") R "))
    };
    wait_for("every thread to rest", || !threads().any(is_busy));
}
