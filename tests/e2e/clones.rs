//! `visit = "all"`: waves of clones, and their joins.

use serde_json::{Value, json};

use crate::harness::*;

fn sorted(run: &Value) -> Vec<String> {
    let mut entries = trail(run);
    entries.sort();
    entries
}

fn has_begun(fleet: &TestFleet, host: &str) -> bool {
    !fleet.read(&format!("{host}/data/begun")).is_empty()
}

fn gate_all(more: &str) -> String {
    format!("{}visit = \"all\"\n{more}\n", gate("*"))
}

#[test]
fn clones_run_side_by_side_and_join_with_their_outputs_by_host() {
    let fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let names = "[[step]]\nid = \"name\"\non = { step = \"gate\" }\nvisit = \"all\"\nrun = \"std#echo\"\nwith = { it = \"${ host.name }\" }\n";
    let keep = "[[step]]\nid = \"keep\"\nrun = \"std#set\"\nwith = { all = \"${ steps.name.outputs }\" }";
    let id = fleet.launch(&[&gate_all(""), names, keep].concat());
    wait_for("all three at once", || ["a", "b", "c"].iter().all(|host| has_begun(&fleet, host)));
    ["a", "b"].iter().for_each(|host| drop(fleet.write(&format!("{host}/data/go"), "")));
    wait_for("the straggler to be named", || fleet.await_status(&id, "waiting")["waiting_for"] == "c to finish");
    fleet.write("c/data/go", "");

    let run = fleet.finish(&id);
    assert_eq!(run["state"]["all"], json!({"a": {"it": "a"}, "b": {"it": "b"}, "c": {"it": "c"}}));
    assert_eq!((trail(&run).len(), trail(&run).pop().unwrap().as_str()), (7, "keep@a ok"));
    fleet.write("report.json", &run.to_string());
    fleet.wvm(&["verify", "report.json"]).code(0).says("7 entries by a, b, c");
}

#[test]
fn a_canary_goes_first_and_then_batches() {
    let hosts = ["a", "b", "c", "d"];
    let fleet = TestFleet::of(&hosts, GATE);
    let id = fleet.launch(&gate_all("canary = 1\nbatch = \"50%\""));
    for (wave, begun) in [(&["a"][..], 1), (&["b", "c"], 3), (&["d"], 4)] {
        wait_for("the wave", || wave.iter().all(|host| has_begun(&fleet, host)));
        assert_eq!(hosts.iter().filter(|host| has_begun(&fleet, host)).count(), begun);
        wave.iter().for_each(|host| drop(fleet.write(&format!("{host}/data/go"), "")));
    }
    assert_eq!(fleet.finish(&id)["status"], "succeeded");
}

#[test]
fn failures_are_allowed_up_to_max_failures_but_never_in_the_canary() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    fleet.kill("c");
    let run = |more: &str, broken: &str| {
        fleet.run(
            &format!(
                "{}reach = \"100ms\"\n{more}\njacket = {{ ensure = \"host.name != '{broken}'\" }}",
                note("go", "*")
            ),
            &[],
        )
    };
    for visit in ["visit = \"all\"", "visit = \"each\""] {
        let allowed = run(&format!("{visit}\nmax_failures = 2"), "b");
        assert_eq!(
            (&allowed["status"], sorted(&allowed)),
            (&json!("succeeded"), ["go@a ok", "go@b failed", "go@c unreachable"].map(String::from).into())
        );
        assert_eq!(run(&format!("{visit}\nmax_failures = \"50%\""), "b")["status"], "failed");
    }
    let canary = run("visit = \"all\"\ncanary = 1\nmax_failures = 3", "a");
    assert_eq!((trail(&canary), &canary["not_run"][0]["hosts"]), (vec!["go@a failed".to_owned()], &json!(["b", "c"])));
}

#[test]
fn a_wave_survives_the_death_of_its_join_and_of_a_clones_host() {
    let mut fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let step = gate_all("max_failures = 1").replace("\"*\"", "[\"b\", \"c\"]");
    let id = fleet.launch(&(step + &note("after", "a")));
    wait_for("both clones", || has_begun(&fleet, "b") && has_begun(&fleet, "c"));
    ["a", "c"].iter().for_each(|host| fleet.kill(host));
    fleet.write("b/data/go", "");
    wait_for("b's clone to end", || fleet.log("b").contains("step gate ok"));
    fleet.kill("b");
    ["b", "c", "a"].iter().for_each(|host| fleet.start(host));
    assert_eq!(sorted(&fleet.finish(&id)), ["after@a ok", "gate@b ok", "gate@c interrupted"]);
    assert_eq!(["b", "c"].map(|host| fleet.read(&format!("{host}/data/begun")).lines().count()), [1, 1]);
}

#[test]
fn cancelling_reaches_every_clone_and_undoes_each() {
    let fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let id =
        fleet.launch(&gate_all("batch = 2\nundo = { call = \"files.append:data/log\", with = { text = \"undo\" } }"));
    wait_for("the first wave", || has_begun(&fleet, "a") && has_begun(&fleet, "b"));
    fleet.wvm(&["cancel", &id]).code(0);
    assert_eq!(
        sorted(&fleet.finish(&id)),
        ["gate@a interrupted", "gate@a undone", "gate@b interrupted", "gate@b undone"]
    );
    assert!(!has_begun(&fleet, "c"));
}

#[test]
fn the_rolling_restart_stops_at_a_broken_host_and_undoes() {
    let hosts: Vec<String> = (1..=10).map(|number| format!("app-{number:02}")).collect();
    let mut fleet = TestFleet::empty();
    let unit = r#"
        [adapters.service.units.app]
        cwd = "data"
        restart = ["sh", "-c", "cat release >> started; if [ -e fragile ] && grep -q new release; then rm -f up; else touch up; fi"]
        status = ["test", "-e", "up"]
    "#;
    for host in &hosts {
        fleet.add(host, "role=app", &format!("app = \"data\"\n{unit}"));
        fleet.write(&format!("{host}/data/release"), "old\n");
    }
    fleet.start_all();
    let example = in_repository("agents/examples/rolling-restart");
    if build(&example).is_none() {
        return;
    }
    let oncall = person(&fleet, "on-call", "oncall");
    let roll = || {
        let launched =
            fleet.wvm(&["run", example.to_str().unwrap(), "-p", "release=new", "-p", "canary=app-01", "--detach"]);
        let id = launched.code(0).stdout.trim();
        wait_for("the approval", || {
            fleet.await_status(id, "waiting")["waiting_for"].as_str().unwrap().contains("the canary is healthy")
        });
        assert_eq!(["app-01", "app-02"].map(|host| fleet.read(&format!("{host}/data/release"))), ["new\n", "old\n"]);
        oncall(&["approve", id]).code(0);
        fleet.finish(id)
    };
    let started =
        || hosts.iter().map(|host| fleet.read(&format!("{host}/data/started")).replace('\n', " ")).collect::<Vec<_>>();

    fleet.write("app-06/data/fragile", "");
    let run = roll();
    assert_eq!((&run["status"], &run["not_run"][0]["hosts"]), (&json!("rolled-back"), &json!(hosts[6..])));
    has(&run["error"], "on app-06");
    assert_eq!(started(), [["new old "; 6].as_slice(), &[""; 4]].concat());
    assert!(fleet.path("app-06/data/up").exists());

    std::fs::remove_file(fleet.path("app-06/data/fragile")).unwrap();
    assert_eq!(roll()["status"], "succeeded");
    assert!(started().iter().all(|starts| starts.ends_with("new ")));
}

#[test]
fn a_join_goes_on_with_any_or_a_quorum_and_gives_up_at_its_deadline() {
    let fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let all = |join: &str| gate("fleet=test") + &format!("visit = \"all\"\njoin = {join}\n");
    fleet.write("a/data/go", "");
    let any = fleet.run(&all("\"any\""), &[]);
    assert_eq!(trail(&any), ["gate@a ok", "gate@b skipped", "gate@c skipped"]);
    assert_eq!(any["remains_changed"].as_array().unwrap().len(), 2);

    let late = fleet.run(&all("{ need = \"quorum\", within = \"2s\" }"), &[]);
    assert_eq!(
        (&late["status"], &trail(&late)[1..3]),
        (&json!("failed"), &["gate@b timeout", "gate@c timeout"].map(String::from)[..])
    );

    fleet.write("c/data/go", "");
    let quorum = fleet.run(&all("\"quorum\""), &[]);
    assert_eq!((&quorum["status"], &trail(&quorum)[2]), (&json!("succeeded"), &"gate@b skipped".to_owned()));
    has(&fleet.run(&all("4"), &[])["error"], "needs 4 hosts");
}
