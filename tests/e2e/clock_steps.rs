//! A daemon whose wall clock is set while it runs. libfaketime reads the clock's offset from a file.

use std::{fs, process::Command};

use serde_json::json;
use wvm_fleet::clock;
use wvm_types::Span;

use crate::harness::*;

/// The host `a`, of which only the daemon has the false clock.
fn host_with_a_false_clock() -> Option<TestFleet> {
    let faketime = program(&["faketime"])?;
    let library = wvm(Command::new(faketime).args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"])).stdout;
    let mut fleet = TestFleet::of(&["a"], "");
    fleet.kill("a");
    let file = fleet.write("offset", "+0");
    let settings = "FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1";
    let wrapper = format!("env 'LD_PRELOAD={}' FAKETIME_TIMESTAMP_FILE={} {settings}", library.trim(), file.display());
    fleet.start_under("a", &wrapper);
    Some(fleet)
}

/// Sets the clock, and waits until the daemon has noticed.
fn set_clock(fleet: &TestFleet, offset: &str) {
    fs::rename(fleet.write("offset.new", offset), fleet.path("offset")).unwrap();
    wait_for("the step to be noticed", || fleet.log("a").contains("the clock was set by"));
}

fn rounds(fleet: &TestFleet) -> usize {
    fleet.read("a/data/log").matches("round").count()
}

#[test]
fn rounds_windows_and_parked_delays_go_on_when_the_clock_is_set_back() {
    let Some(fleet) = host_with_a_false_clock() else { return };
    let stream =
        "id = 's'\nfrom = 'events'\nwhen = \"event.type == 't'\"\nwindow = '2s'\naggregate = { n = 'count()' }";
    let rule = "id = 'r'\nfrom = 's'\nwhen = 'event.data.n > 0'\nemit = 'closed'";
    fleet.apply(&format!("name = 'g'\non = 'a'\n[[stream]]\n{stream}\n[[rule]]\n{rule}"));
    let delayed = fleet.launch(&(note("delayed", "a") + "jacket.delay = '12s'"));
    fleet.await_parked("a", 1);
    fleet.launch(&(note("round", "a") + "jacket.every = '1s'"));
    wait_for("a round", || rounds(&fleet) > 0);
    fleet.emit("a", "t", &json!({}));

    // Each wait below gives up long before the clock is back where it was.
    set_clock(&fleet, "-4m");
    let before = rounds(&fleet);
    wait_for("more rounds", || rounds(&fleet) >= before + 2);
    wait_for("the window to close", || !fleet.events("closed").is_empty());
    assert_eq!(trail(&fleet.finish(&delayed)), ["delayed@a ok"]);
}

#[test]
fn a_clock_that_is_set_forwards_brings_a_date_nearer_and_cuts_no_delay_short() {
    let Some(fleet) = host_with_a_false_clock() else { return };
    let delayed = fleet.launch(&(note("delayed", "a") + "jacket.delay = '3m'"));
    let dated = fleet.launch(&format!("{}jacket.at = '{}'", note("dated", "a"), clock::now() + Span::minutes(3)));
    fleet.await_parked("a", 2);
    fleet.launch(&(note("round", "a") + "jacket = { every = '1s', missed = 'all' }"));

    set_clock(&fleet, "+4m");
    assert_eq!(trail(&fleet.finish(&dated)), ["dated@a ok"]);
    fleet.await_parked("a", 1);
    fleet.await_waiting(&delayed, "its time");
    assert!(!fleet.read("a/data/log").contains("delayed"));
    assert!(rounds(&fleet) < 100, "the rounds of four minutes were made up");
}
