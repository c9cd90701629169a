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
    has(&fleet.await_status(&id, "in-doubt")["waiting_for"], "lost, which had it last and does not answer");
    fleet.wvm(&["resolve", &id]).code(2);
    fleet
        .wvm(&["resolve", &id, "--fail", "--via", "z"])
        .code(0)
        .says("work may be repeated until these hosts hear of it: lost");
    let run = fleet.finish(&id);
    assert_eq!(trail(&run), ["one@a ok", "(resolved)@z ok", "gate@lost interrupted", "one@a undone"]);
    assert_eq!(
        [&run["status"], &run["resolved"], &run["remains_changed"][0]["changes"]],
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
    assert_eq!([&run["status"], &run["remains_changed"][0]["host"]], ["succeeded", "lost"]);
    wait_for("the old join to be dropped", || fleet.log("a").contains("dropped this copy"));
}

#[test]
fn a_retry_that_never_reaches_its_host_still_lists_what_may_have_changed() {
    let (fleet, id) = stranded(&(gate("lost") + "reach = \"100ms\"\n"));
    fleet.wvm(&["resolve", &id, "--retry"]).code(0);
    let run = fleet.finish(&id);
    assert_eq!(trail(&run)[2..], ["gate@lost unreachable", "one@a undone"]);
    assert_eq!([&run["status"], &run["remains_changed"][0]["host"]], ["failed", "lost"]);
}

#[test]
fn a_run_is_found_through_its_clones_when_the_host_that_they_left_is_gone() {
    let fleet = TestFleet::of(&["lost", "a", "b"], GATE);
    let id = fleet.launch(&(gate("*").replace("\"*\"", "[\"a\", \"b\"]") + "visit = \"all\""));
    wait_for("both clones", || ["a", "b"].iter().all(|host| !fleet.read(&format!("{host}/data/begun")).is_empty()));
    fleet.kill("lost");
    fleet.wvm(&["resolve", &id, "--fail"]).code(0);
    assert_eq!(fleet.finish(&id)["remains_changed"].as_array().unwrap().len(), 2);
    wait_for("the clones to be stopped", || {
        !["a", "b"].iter().any(|host| is_running(fleet.read(&format!("{host}/data/begun")).trim()))
    });
}

#[test]
fn here_does_not_move_to_the_host_that_takes_a_run_over() {
    let fleet = TestFleet::of(&["a", "lost"], "");
    let id = fleet.launch(&[&note("one", "lost"), &note("two", "here"), "approval = { role = \"dev\" }"].concat());
    fleet.await_status(&id, "waiting");
    fleet.wvm(&["resolve", &id, "--retry", "--via", "a"]).code(0);
    fleet.wvm(&["approve", &id]).code(0);
    assert_eq!(trail(&fleet.finish(&id)).pop().unwrap(), "two@lost ok");
}
