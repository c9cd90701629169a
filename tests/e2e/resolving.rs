//! `wvm resolve`, and what happens when the host that was given up comes back.

use serde_json::json;

use crate::harness::*;

/// A run whose second step has begun on `lost`, which has then been killed.
fn stranded(gate: &str) -> (TestFleet, String) {
    let fleet = TestFleet::of(&["a", "lost", "z"], GATE);
    let id = fleet.launch(&[&undoable("one", "a"), gate, &note("three", "z")].concat());
    wait_for("the step to begin", || !fleet.read("lost/data/begun").is_empty());
    fleet.kill("lost");
    (fleet, id)
}

#[test]
fn a_run_whose_custodian_is_gone_is_failed_and_undone_and_says_what_is_unknown() {
    let (mut fleet, id) = stranded(&gate("lost"));
    has(&fleet.await_status(&id, "waiting")["waiting_for"], "lost, which had it last and does not answer");
    fleet.wvm(&["resolve", &id]).code(2);
    fleet
        .wvm(&["resolve", &id, "--fail", "--via", "z"])
        .code(0)
        .says("work may be repeated until these hosts hear of it: lost");
    let run = fleet.finish(&id);
    assert_eq!(trail(&run), ["one@a ok", "(resolved)@z ok", "gate@lost interrupted", "one@a undone"]);
    assert_eq!(
        [&run["status"], &run["epoch"], &run["remains_changed"][0]["changes"]],
        [&json!("failed"), &json!(1), &json!(["exec.run:gate"])]
    );
    fleet.wvm(&["resolve", &id, "--retry"]).code(2).says("nothing to resolve");

    // Its own copy would undo the first step again. With z down, only a's refusal can stop that.
    fleet.kill("z");
    fleet.start("lost");
    wait_for("the old copy to be dropped", || fleet.log("lost").contains("dropped this copy"));
    assert_eq!((fleet.read("a/data/log").as_str(), &fleet.finish(&id)["trail"]), ("one undo-one ", &run["trail"]));
    fleet.write("report.json", &run.to_string());
    fleet.wvm(&["verify", "report.json"]).code(0);
}

#[test]
fn a_retry_goes_on_when_the_host_is_back_and_the_later_steps_run_once() {
    let (mut fleet, id) = stranded(&(gate("lost") + "jacket = { idempotent = true }\n"));
    fleet.wvm(&["resolve", &id, "--retry"]).code(0);
    fleet.write("lost/data/go", "");
    fleet.start("lost");
    assert_eq!(trail(&fleet.finish(&id)), ["one@a ok", "(resolved)@a ok", "gate@lost ok", "three@z ok"]);
    wait_for("the old copy to be dropped", || fleet.log("lost").contains("dropped this copy"));
    assert_eq!(fleet.read("z/data/log"), "three ");
}

#[test]
fn a_wave_goes_on_without_a_clone_that_was_given_up() {
    let (fleet, id) = stranded(&(gate("*") + "visit = \"all\"\nmax_failures = 1\n"));
    ["a", "z"].iter().for_each(|host| drop(fleet.write(&format!("{host}/data/go"), "")));
    wait_for("the others", || fleet.await_status(&id, "waiting")["waiting_for"] == "lost to finish");
    fleet.wvm(&["resolve", &id, "--fail", "--via", "z"]).code(0);
    let run = fleet.finish(&id);
    assert_eq!(trail(&run)[3..], ["(resolved)@z ok", "gate@lost interrupted", "three@z ok"]);
    wait_for("the old join to be dropped", || fleet.log("a").contains("dropped this copy"));
}
