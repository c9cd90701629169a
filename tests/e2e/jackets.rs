//! What wakes a step, what halts it, and its place in a queue.

use serde_json::json;

use crate::harness::*;

const ECHO: &str = "[[step]]\nid = \"echo\"\non = \"a\"\nrun = \"std#echo\"\nwith = { saw = \"${ event.data }\" }\n";

#[test]
fn a_parked_step_wakes_on_the_event_that_matches_after_a_restart() {
    let mut fleet = TestFleet::of(&["a"], "");
    let id = fleet.launch(&format!("{ECHO}jacket.wake = {{ event = \"deployed\", if = \"event.data.n > 1\" }}"));
    fleet.emit("a", "deployed", &json!({"n": 1}));
    fleet.await_parked("a", 1);
    fleet.kill("a");
    fleet.start("a");
    fleet.await_waiting(&id, "the event `deployed`");
    fleet.emit("a", "deployed", &json!({"n": 2}));
    assert_eq!(fleet.finish(&id)["trail"][0]["output"], json!({"saw": {"n": 2}}));

    let late = fleet.run(&format!("{ECHO}jacket = {{ wake = \"deployed\", wait = \"50ms\" }}"), &[]);
    assert_eq!(trail(&late), ["echo@a timeout"]);
}

#[test]
fn a_step_wakes_when_another_worklet_ends_elsewhere() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let id = fleet.launch(&format!("{ECHO}jacket.wake = {{ worklet = \"backup\" }}"));
    fleet.await_waiting(&id, "a run of backup to end");
    fleet.write("backup.toml", &format!("name = \"backup\"\n{}", note("go", "b")));
    let backup = fleet.wvm(&["run", "backup.toml", "--via", "b", "--json"]).code(0).json();
    assert_eq!(
        fleet.finish(&id)["trail"][0]["output"]["saw"],
        json!({"run": backup["id"], "status": "succeeded", "error": null})
    );
}

#[test]
fn a_parked_step_sees_its_condition_come_true_and_can_be_cancelled() {
    let fleet = TestFleet::of(&["a"], "");
    let when = |condition: &str| fleet.launch(&(note("go", "a") + &format!("jacket.when = \"{condition}\"")));
    let soon = wvm_fleet::clock::now() + wvm_types::Span::seconds(6);
    let ids = [when(&format!("now > timestamp('{soon}')")), when("has(events.ready)"), when("host.cpus < 0")];
    fleet.await_parked("a", 3);
    fleet.emit("a", "ready", &json!({}));
    assert_eq!(fleet.wvm(&["cancel", &ids[2], "--json"]).json()["status"], "cancelled");
    assert!(ids[..2].iter().all(|id| fleet.finish(id)["status"] == "succeeded"));
    assert_eq!(fleet.read("a/data/log"), "go go ");
}

#[test]
fn an_exit_condition_halts_a_running_junction() {
    let fleet = TestFleet::of(&["a"], GATE);
    let id = fleet.launch(&(gate("a") + "jacket = { until = \"has(events.enough)\", idempotent = true }"));
    let pid = until("the command", || Some(fleet.read("a/data/begun")).filter(|pid| !pid.is_empty()));
    fleet.emit("a", "enough", &json!({}));
    let run = fleet.finish(&id);
    assert_eq!(trail(&run), ["gate@a ok"]);
    has(&run["trail"][0]["notes"][0], "halted");
    wait_for("the command to be killed", || !is_running(pid.trim()));

    let broken = fleet.run(&(note("go", "a") + "jacket.until = \"state.absent > 1\""), &[]);
    has(&broken["error"], "absent");
    assert_eq!((trail(&broken), fleet.read("a/data/log")), (vec!["go@a failed".to_owned()], String::new()));
}

#[test]
fn a_visit_that_is_too_slow_has_a_rule_of_its_own() {
    let fleet = TestFleet::of(&["a"], "");
    let slow = "[[step]]\nid = \"slow\"\nrun = \"std#sleep\"\nwith = { seconds = 50 }\njacket.too_slow = \"200ms\"\n\
                on_failure = { too_slow = { goto = \"page\" } }\nnext = \"end\"\n";
    let run = fleet.run(&(slow.to_owned() + &note("page", "a")), &[]);
    assert_eq!(trail(&run), ["slow@a timeout", "page@a ok"]);
    assert_eq!(run["trail"][0]["too_slow"], true);
}

#[test]
fn priority_orders_the_queues_for_a_lock_and_for_the_host() {
    for (limits, lock) in [("", ", lock = \"one\""), ("\n[limits]\njunctions = 1\n", "")] {
        let fleet = TestFleet::of(&["a"], &format!("{GATE}{limits}"));
        let launch =
            |step: String, priority: i8| fleet.launch(&format!("{step}jacket = {{ priority = {priority}{lock} }}"));
        launch(gate("a"), 0);
        wait_for("the holder", || !fleet.read("a/data/begun").is_empty());
        let ids =
            [("low", -50), ("usual", 0), ("high", 50), ("last", -100)].map(|(id, rank)| launch(note(id, "a"), rank));
        fleet.write("a/data/go", "");
        assert!(ids.iter().all(|id| fleet.finish(id)["status"] == "succeeded"));
        assert_eq!(fleet.read("a/data/log"), "high usual low last ");
    }
}

#[test]
fn a_long_route_between_two_hosts_outlives_both_and_verifies() {
    let mut fleet = TestFleet::of(&["a", "b"], GATE);
    let hop = |n: usize| {
        if n == 50 { gate("a") + "jacket.idempotent = true\n" } else { note(&format!("s{n}"), ["a", "b"][n % 2]) }
    };
    let id = fleet.launch(&(0..100).map(hop).collect::<String>());
    wait_for("the middle", || !fleet.read("a/data/begun").is_empty());
    for host in ["b", "a"] {
        fleet.kill(host);
        fleet.start(host);
    }
    fleet.write("a/data/go", "");
    let run = fleet.finish(&id);
    assert_eq!((&run["status"], trail(&run).len()), (&json!("succeeded"), 100));
    assert_eq!(fleet.read("b/data/log"), (1..100).step_by(2).map(|n| format!("s{n} ")).collect::<String>());
    fleet.write("report.json", &run.to_string());
    fleet.wvm(&["verify", "report.json"]).code(0);
}
