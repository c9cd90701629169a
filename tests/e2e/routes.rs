//! Routes, jackets and undo, and the commands around a run.

use serde_json::json;

use crate::harness::*;

const FAIL: &str = "[[step]]\nid = \"fail\"\nrun = \"std#fail\"\nwith = { message = \"it broke\" }\n";

#[test]
fn a_failed_run_is_undone_in_reverse_on_the_three_hosts_that_it_changed() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let write = |host: &str| {
        format!(
            "[[step]]\nid = \"{host}\"\non = \"{host}\"\ncall = \"files.write:data/new\"\nwith = {{ text = \"x\" }}\nundo = {{ call = \"files.remove:data/new\" }}\n"
        )
    };
    let look = "[[step]]\nid = \"look\"\ncall = \"files.read:data/new\"\nundo = { run = \"std#fail\", with = { message = \"a read has no undo\" } }\n";
    let run = fleet.run(&[&write("a"), &write("b"), &write("c"), look, FAIL].concat(), &[]);
    assert_eq!(
        trail(&run),
        ["a@a ok", "b@b ok", "c@c ok", "look@c ok", "fail@c failed", "c@c undone", "b@b undone", "a@a undone"]
    );
    assert_eq!((&run["status"], &run["remains_changed"]), (&json!("rolled-back"), &json!([])));
    assert_eq!(run["trail"][3]["output"]["text"], "x");
    assert!(["a", "b", "c"].iter().all(|host| !fleet.path(&format!("{host}/data/new")).exists()));
}

#[test]
fn an_undo_that_fails_does_not_stop_the_others_and_is_reported() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let stuck = note("two", "b") + "undo = { run = \"std#fail\", with = { message = \"stuck\" } }\n";
    let run = fleet.run(&[&undoable("one", "a"), &stuck, &note("three", "b"), FAIL].concat(), &[]);
    assert_eq!(run["status"], "undo-failed");
    assert_eq!(fleet.read("a/data/log"), "one undo-one ");
    assert_eq!([&run["remains_changed"][0]["step"], &run["remains_changed"][1]["step"]], ["two", "three"]);
}

#[test]
fn state_outputs_and_typed_parameters_travel() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let manifest = r#"
        params = { n = { type = "int", max = 9 }, to = { type = "host", within = "fleet=test", default = "c" } }
        [[step]]
        id = "add"
        on = "fleet=test"
        visit = "each"
        run = "std#set"
        with = { sum = "${ (has(state.sum) ? state.sum : 0) + params.n }" }
        [[step]]
        id = "say"
        on = "${ params.to }"
        run = "std#echo"
        with = { text = "${ state.sum } on ${ host.name }, $${literal}", visited = "${ size(steps.add.outputs) }" }
    "#;
    let run = fleet.run(manifest, &["-p", "n=2"]);
    assert_eq!(trail(&run), ["add@a ok", "add@b ok", "add@c ok", "say@c ok"]);
    assert_eq!(run["trail"][3]["output"], json!({"text": "6 on c, ${literal}", "visited": 3}));
    for (param, why) in [("n=ten", "not a whole number"), ("n=10", "above the maximum"), ("m=1", "no parameter `m`")] {
        fleet.wvm(&["run", ".", "-p", param]).code(2).says(why);
    }
    fleet.wvm(&["run", ".", "-p", "n=1", "-p", "to=elsewhere"]).code(2).says("no host called elsewhere");
    fleet.wvm(&["run", ".", "-p", "n=1", "-p", "to=fleet=test"]).code(2).says("is not a name");
}

#[test]
fn a_failed_post_condition_leaves_the_later_hosts_untouched_and_listed() {
    let fleet = TestFleet::of(&["a", "b", "c", "d"], "");
    let run = fleet.run(&(note("go", "*") + "visit = \"each\"\njacket = { ensure = \"host.name != 'b'\" }"), &[]);
    assert_eq!(trail(&run), ["go@a ok", "go@b failed"]);
    assert_eq!((&run["not_run"][0]["hosts"], &run["trail"][1]["output"]), (&json!(["c", "d"]), &json!({"bytes": 3})));
    assert_eq!(fleet.read("c/data/log"), "");
}

#[test]
fn no_match_and_an_unreachable_match_are_reported() {
    let fleet = TestFleet::of(&["a", "b"], "");
    has(&fleet.run(&note("go", "role=db"), &[])["error"], "no host matches `role=db`");
    fleet.kill("b");
    let run = fleet.run(&(note("go", "fleet=test") + "visit = \"each\"\nreach = \"200ms\""), &[]);
    assert_eq!(trail(&run), ["go@a ok", "go@b unreachable"]);
    assert_eq!(fleet.wvm(&["runs", "--json"]).json()["unreachable"], json!(["b"]));
}

#[test]
fn a_jacket_waits_retries_and_gives_up() {
    let fleet = TestFleet::of(&["a"], "");
    let never = fleet.run(&(note("go", "a") + "jacket = { when = \"host.load1 < 0.0\", wait = \"300ms\" }"), &[]);
    assert_eq!((trail(&never), fleet.read("a/data/log")), (vec!["go@a timeout".to_owned()], String::new()));

    let id = fleet.launch(&(note("go", "a") + "jacket = { when = \"has(host.labels.ready)\" }"));
    has(&fleet.await_status(&id, "waiting")["waiting_for"], "has(host.labels.ready)");
    assert!(fleet.reload("a", |file| file.replace("labels = {", "labels = { ready = \"yes\",")));
    assert_eq!(fleet.finish(&id)["status"], "succeeded");

    let id = fleet.launch("[[step]]\nid = \"read\"\ncall = \"files.read:data/late\"\njacket = { retry = { attempts = 1000, backoff = \"50ms\" } }");
    has(&fleet.await_status(&id, "waiting")["waiting_for"], "of 1000");
    fleet.write("a/data/late", "here");
    assert!(fleet.finish(&id)["trail"][0]["attempts"].as_u64() > Some(1));

    let thrice = fleet.run(&format!("{FAIL}jacket = {{ retry = {{ attempts = 3, backoff = \"1ms\" }} }}"), &[]);
    assert_eq!((&thrice["trail"][0]["attempts"], &thrice["trail"][0]["error"]), (&json!(3), &json!("it broke")));
}

#[test]
fn a_change_that_timed_out_is_repeated_only_if_it_is_idempotent() {
    let fleet = TestFleet::of(&["a"], GATE);
    fleet.call("host.facts", "");
    for (idempotent, attempts) in [(false, 1), (true, 2)] {
        let jacket = format!(
            "jacket = {{ timeout = \"1s\", retry = {{ attempts = 2, backoff = \"1ms\" }}, idempotent = {idempotent} }}"
        );
        let entry =
            fleet.run(&format!("[[step]]\nid = \"slow\"\ncall = \"exec.run:gate\"\n{jacket}"), &[])["trail"][0].clone();
        assert_eq!((&entry["outcome"], &entry["attempts"]), (&json!("timeout"), &json!(attempts)));
    }
    assert_eq!(fleet.read("a/data/begun").lines().count(), 3);
}

#[test]
fn a_dry_run_walks_the_route_reads_and_changes_nothing() {
    let fleet = TestFleet::of(&["a", "b"], "");
    fleet.write("b/data/seen", "real");
    let read = "[[step]]\nid = \"read\"\non = \"b\"\ncall = \"files.read:data/seen\"\n";
    let run = fleet.run(&[read, &note("change", "a"), "jacket = { ensure = \"false\" }"].concat(), &["--dry-run"]);
    assert_eq!((&run["status"], &run["trail"][0]["output"]["text"]), (&json!("succeeded"), &json!("real")));
    assert!(!fleet.path("a/data/log").exists());
    fleet.wvm(&["run", ".", "--dry-run"]).code(0).says("would change: files.append:data/log").says("was not evaluated");

    let run = fleet.run(&(note("change", "a") + "undo = { call = \"exec.run:none\" }"), &["--dry-run"]);
    has(&run["error"], "its undo would be denied");
    let later = |with: &str| {
        format!(
            "{}[[step]]\nid = \"tail\"\ncall = \"files.tail:data/log\"\nwith = {{ lines = {with} }}",
            note("change", "a")
        )
    };
    assert_eq!(
        ["1", "\"many\""].map(|lines| fleet.run(&later(lines), &["--dry-run"])["trail"][1]["outcome"].clone()),
        ["skipped", "failed"]
    );
}

#[test]
fn cancelling_halts_the_junction_and_undoes() {
    let fleet = TestFleet::of(&["a", "b"], GATE);
    let id = fleet.launch(
        &[
            &undoable("one", "a"),
            "[[step]]\nid = \"slow\"\non = \"b\"\ncall = \"exec.run:gate\"\n",
            &note("never", "a"),
        ]
        .concat(),
    );
    let command: u32 = until("the command", || fleet.read("b/data/begun").trim().parse().ok());
    fleet.wvm(&["status", &id]).code(4).says("held by b");
    fleet.wvm(&["cancel", &id]).code(0);
    let run = fleet.finish(&id);
    assert_eq!((&run["status"], fleet.read("a/data/log").as_str()), (&json!("cancelled"), "one undo-one "));
    assert_eq!(trail(&run), ["one@a ok", "slow@b interrupted", "one@a undone"]);
    assert!(!is_running(command));
    fleet.wvm(&["cancel", "00000000000000000000"]).code(2).says("knows of a run");
}

#[test]
fn a_key_launches_once_through_any_host() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let ids =
        ["a", "a", "b"].map(|via| fleet.run(&note("go", "b"), &["--key", "deploy-7", "--via", via])["id"].clone());
    assert!(ids[0] == ids[1] && ids[1] == ids[2]);
    assert_eq!(fleet.read("b/data/log"), "go ");
}

#[test]
fn pages_of_runs_cover_the_whole_fleet_once() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let mut launched =
        ["a", "b", "c", "b", "c"].map(|via| fleet.run(&note("go", "c"), &["--via", via])["id"].clone()).to_vec();
    let (mut listed, mut args) = (Vec::new(), vec!["runs".to_owned(), "--json".into(), "--limit=2".into()]);
    loop {
        let page = fleet.wvm(&args.iter().map(String::as_str).collect::<Vec<_>>()).json();
        listed.extend(page["runs"].as_array().unwrap().iter().map(|run| run["id"].clone()));
        let Some(next) = page["next"].as_str() else { break };
        args.splice(3.., [format!("--before={next}")]);
    }
    launched.reverse();
    assert_eq!(listed, launched);
}

#[test]
fn a_report_verifies_offline_and_an_altered_one_does_not() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let run = fleet.run(&[&note("one", "a"), &note("two", "b"), FAIL].concat(), &[]);
    ["a", "b"].iter().for_each(|host| fleet.kill(host));
    let verify = |report: &serde_json::Value, more: &[&str]| {
        fleet.write("report.json", &report.to_string());
        fleet.wvm(&[&["verify", "report.json"], more].concat())
    };
    verify(&run, &[]).code(0).says("verified");
    for (pointer, value) in [
        ("/status", json!("succeeded")),
        ("/trail/1/host", json!("a")),
        ("/state", json!({"x": 1})),
        ("/receipt", json!("AAAA")),
    ] {
        let mut altered = run.clone();
        *altered.pointer_mut(pointer).unwrap() = value;
        verify(&altered, &[]).code(1).says("not verified");
    }
    let other = TestFleet::empty();
    other.fleet.authority().unwrap();
    verify(&run, &["--ca", other.fleet.home().to_str().unwrap()]).code(1).says("not issued by this fleet");
}
