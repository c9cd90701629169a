//! When a step's rounds run: times, paces, windows and what was missed.

use serde_json::{Value, json};
use wvm_fleet::clock;
use wvm_types::{Span, Time};

use crate::harness::*;

/// A step that gives the time at which it ran.
const STAMP: &str =
    "[[step]]\nid = \"stamp\"\nrun = \"std#emit\"\nwith = { type = \"ran\", data = \"${ string(now) }\" }\n";

fn time(value: &Value) -> Time {
    value.as_str().unwrap().parse().unwrap()
}

#[test]
fn a_step_that_is_due_runs_at_its_time_although_the_daemon_restarts() {
    let mut fleet = TestFleet::of(&["a"], "");
    let due = clock::now() + Span::seconds(8);
    let id = fleet.launch(&(note("go", "a") + &format!("jacket = {{ at = \"{due}\" }}")));
    fleet.await_parked("a", 1);
    fleet.kill("a");
    fleet.start("a");
    let run = fleet.finish(&id);
    assert_eq!((trail(&run), fleet.read("a/data/log")), (vec!["go@a ok".to_owned()], "go ".to_owned()));
    assert!(time(&run["ended"]) >= due);
}

#[test]
fn rounds_repeat_by_count_and_until_their_output_says_so() {
    let fleet = TestFleet::of(&["a"], "");
    let run = fleet.run(&(note("go", "a") + "jacket = { every = \"100ms\", repeat = 3, jitter = \"20ms\" }"), &[]);
    assert_eq!((&run["trail"][0]["rounds"], fleet.read("a/data/log")), (&json!(3), "go go go ".to_owned()));

    let poll = "[[step]]\nid = \"poll\"\ncall = \"files.read:data/flag\"\non_failure = \"continue\"\n\
                jacket = { every = \"50ms\", until = \"output.text == 'up'\" }";
    let id = fleet.launch(poll);
    fleet.await_waiting(&id, "round");
    fleet.write("a/data/flag", "up");
    let run = fleet.finish(&id);
    assert_eq!((trail(&run), &run["trail"][0]["output"]["text"]), (vec!["poll@a ok".to_owned()], &json!("up")));
}

#[test]
fn what_was_missed_while_down_follows_the_policy() {
    let mut fleet = TestFleet::of(&["a"], "");
    let due = clock::now() + Span::seconds(4);
    let launch =
        |id: &str, more: &str| fleet.launch(&(note(id, "a") + &format!("jacket = {{ at = \"{due}\", {more} }}")));
    let ids = [
        launch("once", "missed = \"once\""),
        launch("skip", "missed = \"skip\""),
        launch("all", "missed = \"all\", every = \"100ms\", repeat = 4"),
    ];
    fleet.kill("a");
    assert_eq!(fleet.read("a/data/log"), "");
    wait_for("the time to pass", || clock::now() > due + Span::millis(500));
    fleet.start("a");
    assert_eq!(ids.map(|id| trail(&fleet.finish(&id)).join("")), ["once@a ok", "skip@a skipped", "all@a ok"]);
    assert_eq!(["once", "skip", "all"].map(|id| fleet.read("a/data/log").matches(id).count()), [1, 0, 4]);
}

#[test]
fn a_daily_time_comes_once_on_the_days_that_the_clocks_change() {
    let fleet = TestFleet::empty();
    for (cron, start, times) in [
        ("30 2 * * *", "2027-03-13T12:00:00Z", ["2027-03-14T07:00:00", "2027-03-15T06:30:00"]),
        ("30 1 * * *", "2026-10-31T12:00:00Z", ["2026-11-01T05:30:00", "2026-11-02T06:30:00"]),
    ] {
        let jacket = format!("jacket = {{ cron = \"{cron}\", timezone = \"America/New_York\", repeat = 2 }}");
        fleet.write("w/worklet.toml", &format!("name = \"daily\"\nexpires = \"never\"\n{STAMP}{jacket}"));
        let events = times.map(|time| format!("{{ data = \"{time}Z\" }}")).join(", ");
        fleet.write(
            "w/tests/t.toml",
            &format!("start = \"{start}\"\n[expect]\nstatus = \"succeeded\"\nevents = [{events}]"),
        );
        fleet.wvm(&["test", "w"]).code(0);
    }
}

#[test]
fn a_hosts_blackout_holds_changes_back_but_not_reads_or_undos() {
    const CLOSED: &str = "\n[maintenance]\nblackout = \"Mon-Sun\"\n";
    let fleet = TestFleet::of(&["a", "b"], "");
    let id = fleet.launch(&(undoable("first", "a") + &note("never", "b") + "jacket = { window = \"2099-01-01\" }"));
    fleet.await_waiting(&id, "its window, at 2099-01-01");
    assert!(fleet.reload("a", |file| file + CLOSED));
    assert_eq!(fleet.wvm(&["cancel", &id, "--json"]).json()["status"], "cancelled");
    assert_eq!(fleet.call("files.read:data/log", "")["output"]["text"], "first undo-first ");

    has(&fleet.run(&note("go", "a"), &["--dry-run"])["trail"][0]["notes"][0], "would wait here");
    let id = fleet.launch(&note("go", "a"));
    fleet.await_waiting(&id, "this host's maintenance window");
    fleet.await_parked("a", 1);
    assert!(fleet.reload("a", |file| file.replace(CLOSED, "")));
    assert_eq!(trail(&fleet.finish(&id)), ["go@a ok"]);
}
