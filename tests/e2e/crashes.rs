//! Promises 1 to 4, with daemons that are killed, paused and started again.

use rustix::process::Signal;
use serde_json::json;

use crate::{
    harness::*,
    impostors::{ENVELOPES, Impostor},
};

fn await_gate(fleet: &TestFleet, host: &str, times: usize) {
    wait_for("the command to begin", || fleet.read(&format!("{host}/data/begun")).lines().count() == times);
}

#[test]
fn a_run_finishes_without_its_cli_and_origin_and_the_report_comes_home() {
    let Some(module) = build(&in_repository("agents/misbehave")) else { return };
    let mut fleet = TestFleet::of(&["origin-1", "b", "c", "d"], GATE);
    std::fs::copy(module, fleet.path("junctions.wasm")).unwrap();
    // They are down while the origin lives, so they cannot have had the module from it.
    ["c", "d"].iter().for_each(|host| fleet.kill(host));
    let count = |on: &str| format!("[[step]]\nid = \"{on}\"\non = \"{on}\"\nrun = \"#count\"\n");
    fleet.write(
        "worklet.toml",
        &["name = \"far\"\n", &gate("b"), &count("c"), &count("d"), &note("last", "d")].concat(),
    );
    let cli = Guard::spawn(&mut fleet.command(&["run", "."]));
    await_gate(&fleet, "b", 1);
    drop(cli);
    fleet.kill("origin-1");
    ["c", "d"].iter().for_each(|host| fleet.start(host));
    fleet.write("b/data/go", "");

    let run = fleet.first_run();
    assert_eq!((&run["status"], &run["state"]), (&json!("succeeded"), &json!({"visited": ["c", "d"]})));
    for host in ["c", "d"] {
        assert!(fleet.log(host).contains("fetched a module") && !fleet.log(host).contains("from=origin-1"));
    }

    // The host that owes the report is restarted too. Then only the origin is left to ask.
    fleet.kill("d");
    fleet.start("d");
    fleet.start("origin-1");
    wait_for("the report to come home", || fleet.log("origin-1").contains("the run ended: succeeded"));
    ["b", "c", "d"].iter().for_each(|host| fleet.kill(host));
    assert_eq!(fleet.finish(run["id"].as_str().unwrap())["trail"], run["trail"]);
    assert_eq!(fleet.read("d/data/log"), "last ");
}

#[test]
fn a_change_that_the_daemon_died_in_is_interrupted_and_not_repeated() {
    let mut fleet = TestFleet::of(&["a", "b"], GATE);
    let id = fleet.launch(&(undoable("one", "a") + &gate("b") + "jacket = { retry = { attempts = 3 } }"));
    await_gate(&fleet, "b", 1);
    fleet.kill("b");
    assert!(is_running(fleet.read("b/data/begun").trim()));
    fleet.start("b");
    assert!(!is_running(fleet.read("b/data/begun").trim()));
    fleet.write("b/data/go", "");
    let run = fleet.finish(&id);
    assert_eq!(trail(&run), ["one@a ok", "gate@b interrupted", "one@a undone"]);
    assert_eq!(run["remains_changed"][0]["changes"], json!(["exec.run:gate"]));
    assert_eq!(fleet.read("b/data/begun").lines().count(), 1);
    assert_eq!(fleet.run(&gate("b"), &[])["status"], "succeeded");
}

#[test]
fn an_idempotent_change_and_a_read_simply_run_again() {
    for (adapters, jacket) in
        [(GATE.to_owned(), "jacket = { idempotent = true }"), (format!("{GATE}effect = \"read\""), "")]
    {
        let mut fleet = TestFleet::of(&["a"], &adapters);
        let id = fleet.launch(&(gate("a") + jacket));
        await_gate(&fleet, "a", 1);
        fleet.kill("a");
        fleet.start("a");
        await_gate(&fleet, "a", 2);
        fleet.write("a/data/go", "");
        assert_eq!(trail(&fleet.finish(&id)), ["gate@a ok"]);
    }
}

#[test]
fn sigterm_lets_a_change_end() {
    let mut fleet = TestFleet::of(&["a"], GATE);
    let id = fleet.launch(&(gate("a") + &note("after", "a")));
    await_gate(&fleet, "a", 1);
    signal(fleet.host("a").pid, Signal::TERM);
    wait_for("the daemon to hear", || fleet.log("a").contains("stopping"));
    fleet.write("a/data/go", "");
    fleet.await_exit("a");
    assert_eq!(fleet.read("a/data/log"), "");
    fleet.start("a");
    assert_eq!(trail(&fleet.finish(&id)), ["gate@a ok", "after@a ok"]);
}

#[test]
fn a_run_waits_for_a_host_that_is_down_and_each_step_runs_once() {
    let mut fleet = TestFleet::of(&["origin-1", "a", "b", "c"], "");
    fleet.kill("b");
    let id = fleet.launch(&[note("one", "a"), note("two", "b"), note("three", "c")].concat());
    has(&fleet.await_status(&id, "waiting")["waiting_for"], "b, which cannot be reached");
    fleet.kill("origin-1");
    fleet.kill("a");
    fleet.start("a");
    fleet.start("b");
    assert_eq!(fleet.finish(&id)["status"], "succeeded");
    assert_eq!(["a", "b", "c"].map(|host| fleet.read(&format!("{host}/data/log"))), ["one ", "two ", "three "]);
}

#[test]
fn a_host_that_comes_back_after_expiry_runs_nothing() {
    let mut fleet = TestFleet::of(&["a", "b", "c"], "");
    fleet.call("host.facts", "");
    fleet.kill("b");
    let id =
        fleet.launch(&["expires = \"3s\"\n", &undoable("one", "a"), &note("two", "b"), &note("three", "c")].concat());
    let run = fleet.await_status(&id, "expired");
    fleet.start("b");
    assert_eq!(trail(&run), ["one@a ok", "two@b unreachable", "one@a undone"]);
    assert_eq!(fleet.run(&note("later", "b"), &[])["status"], "succeeded");
    assert_eq!(["a", "b", "c"].map(|host| fleet.read(&format!("{host}/data/log"))), ["one undo-one ", "later ", ""]);
}

#[test]
fn a_delivery_that_was_never_answered_is_in_doubt_until_its_receiver_speaks() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    fleet.kill("b");
    // It answers everything but an envelope, on which it hangs up.
    let impostor = Impostor::start(&fleet, ("b", "b"), |path| (path != ENVELOPES).then_some((200, String::new())));
    let id = fleet.launch(&[undoable("one", "a"), note("two", "b")].concat());
    wait_for("the envelope", || impostor.was_asked(ENVELOPES));
    drop(impostor);
    has(&fleet.await_status(&id, "in-doubt")["waiting_for"], "b to say whether it has the worklet");

    // Neither a restart nor a cancellation may undo what b might have gone on from.
    fleet.kill("a");
    fleet.start("a");
    assert_eq!(fleet.wvm(&["cancel", &id, "--timeout", "200ms", "--json"]).code(4).json()["status"], "in-doubt");
    assert_eq!(fleet.read("a/data/log"), "one ");
    fleet.start("b");
    let run = fleet.finish(&id);
    let logs = (fleet.read("a/data/log"), fleet.read("b/data/log"));
    // The envelope and the cancellation race to b.
    match run["status"].as_str().unwrap() {
        "succeeded" => assert_eq!(logs, ("one ".into(), "two ".into())),
        status => assert_eq!((status, logs.0.as_str()), ("cancelled", "one undo-one ")),
    }
}

#[test]
fn a_link_that_has_gone_silent_leaves_no_run_in_doubt() {
    let fleet = TestFleet::of(&["a", "b"], "");
    fleet.run(&note("warm", "b"), &[]);
    signal(fleet.host("b").pid, Signal::STOP);
    wait_for("gossip to notice", || fleet.wvm(&["hosts", "--json"]).json()["hosts"][1]["alive"] == false);
    let run = fleet.run(&(note("go", "b") + "reach = \"100ms\""), &[]);
    fleet.kill("b");
    assert_eq!(trail(&run), ["go@b unreachable"]);
}
