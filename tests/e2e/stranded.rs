//! Runs whose custodian is down or has been rebuilt.

use serde_json::Value;
use wvm::local::free_port;

use crate::harness::*;

fn unfinished(fleet: &TestFleet, via: &str) -> Vec<Value> {
    fleet.wvm(&["runs", "--unfinished", "--json", "--via", via]).code(0).json()["runs"].as_array().unwrap().clone()
}

fn waiting_on(host: &str) -> String {
    note("last", host) + "jacket.wake = 'go'\n"
}

#[test]
fn a_run_on_a_dead_host_is_in_doubt_everywhere_until_that_host_is_back() {
    let telemetry = free_port().unwrap();
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", &format!("[telemetry]\nlisten = '{telemetry}'"));
    fleet.add("b", "fleet=test", "");
    fleet.add("lost", "fleet=test", "");
    fleet.start_all();
    let await_metric = |count: u32| {
        let line = format!("wvm_runs_held{{state=\"in-doubt\"}} {count}");
        wait_for(&line, || http(telemetry, "GET /metrics", "", "").unwrap().1.contains(&line));
    };
    let id = fleet.launch(&(note("first", "b") + &waiting_on("lost")));
    fleet.await_waiting(&id, "go");
    fleet.kill("lost");

    for runs in [unfinished(&fleet, "a"), unfinished(&fleet, "b"), fleet.runs()] {
        assert_eq!((runs.len(), &runs[0]["status"]), (1, &"in-doubt".into()));
        has(&runs[0]["waiting_for"], "lost, which had it last and does not answer");
    }
    await_metric(1);
    fleet.wvm(&["doctor"]).code(1).says(&format!("run {id}")).says("it is in doubt");

    fleet.start("lost");
    await_metric(0);
    assert_eq!(unfinished(&fleet, "a")[0]["status"], "waiting");
    wait_for("the doctor to find nothing", || fleet.wvm(&["doctor"]).status == Some(0));
}

#[test]
fn a_run_whose_origin_died_with_it_is_reported_by_a_host_that_passed_it_on() {
    let fleet = TestFleet::of(&["lost", "b", "c"], "");
    let ended = fleet.run(&[note("one", "b"), note("two", "lost"), note("three", "c")].concat(), &[]);
    let id = fleet.launch(&(note("first", "b") + &waiting_on("lost")));
    fleet.await_waiting(&id, "go");
    fleet.kill("lost");

    let runs = until("the run to be listed", || Some(unfinished(&fleet, "c")).filter(|runs| !runs.is_empty()));
    assert_eq!((runs.len(), &runs[0]["id"], &runs[0]["status"]), (1, &id.as_str().into(), &"in-doubt".into()));
    let doctor = fleet.wvm(&["doctor", "--via", "c"]);
    doctor.code(1).says(&format!("run {id}"));
    assert!(!doctor.stdout.contains(ended["id"].as_str().unwrap()), "{}", doctor.stdout);

    fleet.wvm(&["resolve", &id, "--fail", "--via", "c"]).code(0);
    assert_eq!(fleet.finish(&id)["status"], "failed");
    assert!(unfinished(&fleet, "b").is_empty());
    fleet.wvm(&["runs", "--unfinished", "--via", "b"]).says("No runs on the hosts that answered.");
}

#[test]
fn a_run_on_a_rebuilt_host_is_in_doubt_and_cancelling_it_does_not_exit_0() {
    let mut fleet = TestFleet::of(&["a", "rebuilt"], "");
    let id = fleet.launch(&waiting_on("rebuilt"));
    fleet.await_waiting(&id, "go");
    fleet.kill("rebuilt");
    fleet.rebuild("rebuilt");

    wait_for("the list to say so", || {
        unfinished(&fleet, "a")[0]["waiting_for"] == "`wvm resolve`, since rebuilt had it last and has lost it"
    });
    wait_for("the doctor to find it", || fleet.wvm(&["doctor"]).stdout.contains(&format!("run {id}")));
    fleet.wvm(&["cancel", &id, "--timeout", "100ms"]).code(4).says(&format!("wvm resolve {id} --fail"));

    fleet.wvm(&["resolve", &id, "--fail", "--via", "a"]).code(0);
    fleet.finish(&id);
    let incident = fleet.await_incident("`last` on rebuilt may remain", |it| it["needs_person"] == true);
    fleet.wvm(&["incidents", "ack", incident["id"].as_str().unwrap()]).code(0);
    fleet.wvm(&["doctor"]).code(0);
}
