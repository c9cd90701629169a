//! Routes that change in flight, and hosts that are chosen by preference.

use serde_json::{Value, json};

use crate::harness::*;

/// A step that waits for the event `go` on its host, and so can be edited around.
fn pause(on: &str) -> String {
    note("pause", on) + "jacket = { wake = { event = \"go\" } }\n"
}

fn spare(id: &str) -> String {
    undoable(id, "here").replace("[[step]]", "[[spare]]")
}

fn edit(id: &str, with: &str) -> String {
    format!("[[step]]\nid = \"{id}\"\ncall = \"route.edit\"\nwith = {{ {with} }}\n")
}

fn as_application(fleet: &TestFleet, host: &str, request_line: &str, body: &Value) -> Value {
    let host = fleet.host(host);
    let token = format!("Authorization: Bearer {}\r\n", host.ingest_token);
    let (status, answer) = http(&host.ingest, request_line, &token, &body.to_string()).unwrap();
    assert_eq!(status, 200, "{answer}");
    serde_json::from_str(&answer).unwrap()
}

#[test]
fn a_junction_edits_its_route_and_what_it_inserted_is_undone() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let manifest = [
        "reroute = { by = \"junction\", hosts = \"fleet=test\", steps = [\"second\", \"third\"] }\n",
        &edit("first", "insert = \"extra\", on = \"c\""),
        &edit("again", "redirect = \"second\", on = \"b\""),
        &undoable("second", "a"),
        &edit("last", "remove = \"third\""),
        &undoable("third", "a"),
        "[[step]]\nid = \"fails\"\nrun = \"std#fail\"\nwith = { message = \"no\" }\n",
        &spare("extra"),
    ];
    let run = fleet.run(&manifest.concat(), &["--via", "a"]);
    let forth = ["first@a ok", "extra@c ok", "again@a ok", "second@b ok", "last@b ok", "fails@b failed"];
    assert_eq!(trail(&run), [&forth[..], &["second@b undone", "extra@c undone"]].concat());
    assert_eq!(run["trail"][0]["edits"], json!([{"insert": "extra", "on": ["c"]}]));
    assert_eq!(
        (&run["status"], &run["not_run"], fleet.read("a/data/log")),
        (&json!("rolled-back"), &json!([]), "".into())
    );
    fleet.write("report.json", &run.to_string());
    fleet.wvm(&["verify", "report.json"]).code(0);
}

#[test]
fn a_junctions_edit_outside_the_charter_fails_its_step() {
    let mut fleet = TestFleet::empty();
    [("a", "role=web"), ("b", "role=db")].iter().for_each(|(name, label)| fleet.add(name, label, ""));
    fleet.start_all();
    let bounds = "reroute = { by = \"junction\", hosts = \"role=web\" }\n";
    for (bounds, with, why) in [
        ("", "remove = \"second\"", "does not let its junctions edit"),
        (bounds, "remove = \"second\"", "not among the `steps`"),
        (bounds, "insert = \"extra\", on = \"b\"", "b is not within `role=web`"),
        (bounds, "insert = \"extra\", on = \"z\"", "no host called z"),
        (bounds, "insert = \"second\"", "no spare step `second`"),
    ] {
        let spares = if bounds.is_empty() { String::new() } else { spare("extra") };
        let run = fleet.run(&[bounds, &edit("first", with), &note("second", "a"), &spares].concat(), &["--via", "a"]);
        assert_eq!(trail(&run), ["first@a denied"]);
        has(&run["trail"][0]["error"], why);
    }
}

#[test]
fn an_operator_reroutes_a_parked_run_and_refusals_are_recorded() {
    let mut fleet = TestFleet::of(&["a", "b", "c"], "");
    let bounds = "reroute = { by = \"role:dev\", hosts = \"*\", steps = [\"pause\", \"last\"], write = \"ticket\" }\n";
    let id = fleet.launch(&[bounds, &note("first", "a"), &pause("b"), &note("last", "a"), &spare("extra")].concat());
    fleet.await_parked("b", 1);
    let reroute = |fleet: &TestFleet, args: &[&str]| fleet.wvm(&[&["reroute", &id], args].concat());

    person(&fleet, "eve", "guest")(&["reroute", &id, "--remove", "last"]).code(1).says("does not let operator eve");
    reroute(&fleet, &["--remove", "first"]).code(1).says("not among the `steps`");
    reroute(&fleet, &["--set", "other=1"]).code(1).says("see `write`");
    reroute(&fleet, &["--replace", "last", "--with", "extra", "--on", "c", "--set", "ticket=42"]).code(0);
    fleet.kill("b");
    fleet.start("b");
    reroute(&fleet, &["--redirect", "pause", "--on", "c"]).code(0).says("redirect pause on c");
    wait_for("the run to wait on c", || fleet.await_status(&id, "waiting")["custodian"] == "c");
    // It may come back to the host that it was called away from.
    reroute(&fleet, &["--redirect", "pause", "--on", "b"]).code(0);
    wait_for("the run to wait on b", || fleet.await_status(&id, "waiting")["custodian"] == "b");
    fleet.emit("b", "go", &json!({}));

    let run = fleet.finish(&id);
    let edits = ["b denied", "b denied", "b denied", "b ok", "b ok", "c ok"].map(|it| format!("(rerouted)@{it}"));
    assert_eq!(trail(&run), [&["first@a ok".into()], &edits[..], &["pause@b ok".into(), "extra@c ok".into()]].concat());
    assert_eq!((&run["status"], &run["state"]), (&json!("succeeded"), &json!({"ticket": 42})));
    fleet.wvm(&["status", &id]).says("by: operator eve").says("edit: replace last with extra on c");
    reroute(&fleet, &["--remove", "last"]).code(1).says("has ended as succeeded");
    fleet.write("report.json", &run.to_string());
    fleet.wvm(&["verify", "report.json"]).code(0);
}

#[test]
fn an_edit_waits_for_a_running_junction_and_survives_it() {
    let fleet = TestFleet::of(&["a", "b"], GATE);
    let bounds = "reroute = { by = \"role:dev\", steps = [\"gate\", \"last\"], write = \"ticket\" }\n";
    let id = fleet.launch(&[bounds, &gate("b"), &note("last", "a")].concat());
    wait_for("the junction to begin", || !fleet.read("b/data/begun").is_empty());
    fleet.wvm(&["reroute", &id, "--remove", "gate", "--timeout", "100ms"]).code(4);
    fleet
        .wvm(&["reroute", &id, "--remove", "last", "--set", "ticket=OPS-1", "--timeout", "100ms"])
        .code(4)
        .says("busy");
    fleet.write("b/data/go", "");
    let run = fleet.finish(&id);
    assert_eq!(trail(&run), ["(rerouted)@b denied", "(rerouted)@b ok", "gate@b ok"]);
    has(&run["trail"][0]["error"], "too late");
    assert_eq!(run["state"], json!({"ticket": "OPS-1"}));
}

#[test]
fn an_application_and_another_worklet_see_and_edit_what_the_charter_opens() {
    let mut fleet = TestFleet::empty();
    [("a", "role=web"), ("b", "role=db")].iter().for_each(|(name, label)| fleet.add(name, label, ""));
    fleet.start_all();
    let manifest = [
        "[reroute]\nby = [\"app:role=web\", \"worklet:helper\"]\nhosts = \"*\"\nread = \"open\"\n",
        "[[step]]\nid = \"set\"\non = \"b\"\nrun = \"std#set\"\nwith = { open = 1, closed = 2 }\n",
        &pause("b"),
        &spare("extra"),
    ];
    fleet.run(&note("ended", "a"), &[]);
    let id = fleet.launch(&manifest.concat());
    fleet.await_waiting(&id, "go");
    assert_eq!(fleet.wvm(&["runs", "--unfinished", "--json"]).json()["runs"].as_array().unwrap().len(), 1);

    let seen = json!([{"id": id, "name": "test", "step": "pause", "state": {"open": 1}}]);
    assert_eq!(as_application(&fleet, "a", "GET /v1/runs?name=test", &Value::Null)["runs"], seen);
    assert_eq!(as_application(&fleet, "b", "GET /v1/runs", &Value::Null)["runs"], json!([]));
    let edits = json!({"run": id, "edits": [{"insert": "extra", "on": "a"}]});
    has(&as_application(&fleet, "b", "POST /v1/edits", &edits)["error"], "does not let the application on b");
    assert_eq!(as_application(&fleet, "a", "POST /v1/edits", &edits)["outcome"], "made");

    let helper = |name: &str, run: &str| {
        let steps = format!(
            "[[step]]\nid = \"find\"\non = \"a\"\ncall = \"runs.list:test\"\n[[step]]\nid = \"edit\"\ncall = \"runs.edit:test\"\n\
             with = {{ run = \"{run}\", edits = [{{ insert = \"extra\", on = \"b\", before = \"end\" }}] }}"
        );
        fleet.write("helper.toml", &format!("name = \"{name}\"\n{steps}"));
        fleet.wvm(&["run", "helper.toml", "--json"]).json()
    };
    let stranger = helper("stranger", &id);
    assert_eq!(stranger["trail"][0]["output"]["runs"], json!([]));
    has(&stranger["error"], "does not let worklet stranger on a");
    has(&helper("helper", stranger["id"].as_str().unwrap())["error"], "is not one of test");
    assert_eq!(helper("helper", "${ steps.find.output.runs[0].id }")["status"], "succeeded");

    fleet.emit("b", "go", &json!({}));
    let steps: Vec<String> = trail(&fleet.finish(&id)).into_iter().filter(|it| !it.starts_with('(')).collect();
    assert_eq!(steps, ["set@b ok", "pause@b ok", "extra@a ok", "extra@b ok"]);
}

#[test]
fn a_host_with_an_interest_is_visited_once_if_the_charter_allows() {
    let mut fleet = TestFleet::empty();
    for (name, label) in [("a", "role=web"), ("b", "role=audit"), ("c", "role=audit"), ("d", "role=db")] {
        fleet.add(name, label, "");
    }
    fleet.start_all();
    ["b", "d"].iter().for_each(|host| assert!(fleet.reload(host, |file| format!("interest = \"test\"\n{file}"))));
    wait_for("a to hear of the interest", || {
        let hosts = fleet.wvm(&["hosts", "--via", "a", "--json"]).json();
        hosts["hosts"].as_array().unwrap().iter().filter(|it| it["interest"] == json!(["test"])).count() == 2
    });
    let steps = note("first", "a") + &note("second", "a");
    assert_eq!(trail(&fleet.run(&steps, &["--via", "a"])), ["first@a ok", "second@a ok"]);

    let open = format!("reroute = {{ interest = \"look\", hosts = \"role=audit\" }}\n{steps}{}", spare("look"));
    assert_eq!(
        trail(&fleet.run(&open, &["--via", "a"])),
        ["(rerouted)@a ok", "first@a ok", "second@a ok", "look@b ok"]
    );
    let cloned = fleet.run(&(open + "visit = \"all\"\n"), &["--via", "a"]);
    assert_eq!(trail(&cloned), ["(rerouted)@a ok", "first@a ok", "look@b ok", "second@a ok"]);
}

#[test]
fn one_prefers_the_nearest_or_the_least_loaded() {
    let mut fleet = TestFleet::empty();
    for (name, label) in [("a", "zone=x"), ("b", "zone=y"), ("c", "zone=x"), ("d", "zone=z")] {
        fleet.add(name, label, GATE);
    }
    fleet.start_all();
    let one = |prefer: &str| {
        format!(
            "[[step]]\nid = \"one\"\non = [\"b\", \"c\", \"d\"]\nvisit = \"one\"\nrun = \"std#echo\"\nprefer = {prefer}\n"
        )
    };
    for _ in 0..4 {
        assert_eq!(trail(&fleet.run(&one("{ near = \"zone\" }"), &["--via", "a"])), ["one@c ok"]);
    }
    // The hosts share one machine, whose load average moves a little between their answers.
    for host in ["b", "c"].repeat(4) {
        fleet.launch(&gate(host));
    }
    wait_for("b and c to be busy", || {
        ["b", "c"].map(|it| fleet.read(&format!("{it}/data/begun")).lines().count()) == [4, 4]
    });
    for _ in 0..4 {
        assert_eq!(trail(&fleet.run(&one("\"least-loaded\""), &["--via", "a"])), ["one@d ok"]);
    }
    ["b", "c"].iter().for_each(|host| drop(fleet.write(&format!("{host}/data/go"), "")));
}

#[test]
fn edits_keep_their_order_and_a_loop_its_bound() {
    let fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let manifest = [
        "reroute = { by = \"role:dev\", hosts = \"c\", steps = [\"gate\", \"body\"] }\n",
        &pause("a"),
        &gate("b").replace("\"b\"", "[\"a\", \"b\"]"),
        "max_passes = 2\n",
        &note("body", "a"),
        &note("tail", "a"),
        "next = [{ if = \"steps.gate.host == 'b'\", goto = \"gate\" }]\n",
        &["after", "before", "instead"].map(spare).concat(),
    ];
    let id = fleet.launch(&manifest.concat());
    fleet.await_waiting(&id, "go");
    let reroute = |args: &[&str]| fleet.wvm(&[&["reroute", &id], args].concat());
    reroute(&["--set", &format!("deep={}{}", "[".repeat(123), "]".repeat(123))]).code(2).says("nested deeper");
    reroute(&["--remove", "gate"]).code(1).says("bounds a loop");
    reroute(&["--insert", "after"]).code(0);
    reroute(&["--insert", "before", "--before", "pause"]).code(0);
    reroute(&["--replace", "body", "--with", "instead"]).code(0);
    fleet.write("a/data/go", "");
    fleet.emit("a", "go", &json!({}));
    wait_for("the junction to begin", || !fleet.read("b/data/begun").is_empty());
    reroute(&["--redirect", "gate", "--on", "c", "--timeout", "100ms"]).code(4);
    ["b", "c"].iter().for_each(|host| drop(fleet.write(&format!("{host}/data/go"), "")));
    let run = fleet.finish(&id);
    let steps: Vec<String> =
        trail(&run).iter().filter(|it| !it.starts_with('(')).map(|it| it.replace(" ok", "")).collect();
    assert_eq!(steps.join(" "), "before@a pause@a after@a gate@a gate@b instead@b tail@a gate@c instead@c tail@a");
}

#[test]
fn a_refused_edit_voids_no_approval() {
    let fleet = TestFleet::of(&["a"], "");
    let id = fleet.launch(&(note("ask", "a") + "approval = { role = \"dev\", quorum = 2 }"));
    fleet.await_waiting(&id, "approv");
    fleet.wvm(&["approve", &id]).code(0);
    fleet.wvm(&["reroute", &id, "--set", "a=1"]).code(1);
    person(&fleet, "sam", "dev")(&["approve", &id]).code(0);
    assert_eq!(fleet.finish(&id)["status"], "succeeded");
}
