//! Steps that are other worklets.

use serde_json::{Value, json};

use crate::harness::*;

const FAIL: &str = "[[step]]\nid = \"fail\"\nrun = \"std#fail\"\nwith = { message = \"no good\" }\n";

/// Writes a worklet with the parameter `host`.
fn child(fleet: &TestFleet, name: &str, steps: &str) {
    let params = "params = { host = { type = \"host\" } }";
    fleet.write(&format!("{name}/worklet.toml"), &format!("name = \"{name}\"\n{params}\n{steps}"));
}

fn step(worklet: &str, host: &str) -> String {
    format!("[[step]]\nid = \"sub\"\nworklet = \"{worklet}\"\nwith = {{ host = \"{host}\" }}\n")
}

fn side_by_side(children: &[(&str, &str)]) -> String {
    let one = |(worklet, host): &(&str, &str)| {
        format!("[[step.children]]\nid = \"{host}\"\nworklet = \"{worklet}\"\nwith = {{ host = \"{host}\" }}\n")
    };
    "[[step]]\nid = \"both\"\n".to_owned() + &children.iter().map(one).collect::<String>()
}

fn status(fleet: &TestFleet, id: &Value, via: &str) -> Value {
    fleet.wvm(&["status", id.as_str().unwrap(), "--json", "--via", via]).json()
}

#[test]
fn a_child_gives_its_result_and_is_undone_with_its_parent_and_so_is_a_grandchild() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let set = "[[step]]\nid = \"set\"\nrun = \"std#set\"\nwith = { seen = \"${ host.name }\" }\n";
    child(&fleet, "inner", &undoable("inner", "${ params.host }"));
    child(&fleet, "outer", &[&undoable("outer", "${ params.host }"), &step("../inner", "c"), set].concat());
    let echo = "[[step]]\nid = \"echo\"\nrun = \"std#echo\"\nwith = { seen = \"${ steps.sub.output.state.seen }\" }\n";
    let manifest = [&undoable("first", "b"), &step("outer", "b"), echo].concat();

    let run = fleet.run(&manifest, &["--via", "a"]);
    assert_eq!((trail(&run).len(), &run["trail"][2]["output"]), (3, &json!({"seen": "b"})));
    let outer = status(&fleet, &run["trail"][1]["children"][0], "a");
    assert_eq!((&outer["parent"], &outer["status"]), (&run["id"], &json!("succeeded")));
    ["b", "c"].iter().for_each(|host| drop(fleet.write(&format!("{host}/data/log"), "")));

    let run = fleet.run(&(manifest.clone() + FAIL), &["--via", "a"]);
    assert_eq!((&run["status"], &run["remains_changed"]), (&json!("rolled-back"), &json!([])), "{run}");
    assert_eq!(fleet.read("b/data/log"), "first outer undo-outer undo-first ");
    assert_eq!(fleet.read("c/data/log"), "inner undo-inner ");
    let outer = status(&fleet, &run["trail"][1]["children"][0], "c");
    assert_eq!(outer["status"], "cancelled");
    fleet.write("report.json", &outer.to_string());
    fleet.wvm(&["verify", "report.json"]).code(0);

    let dry = fleet.run(&manifest, &["--dry-run"]);
    assert_eq!((&dry["status"], fleet.read("c/data/log").as_str()), (&json!("succeeded"), "inner undo-inner "));
    fleet.wvm(&["plan", "worklet.toml"]).code(0).says("child       outer").says("files.append:data/log");
}

#[test]
fn children_run_side_by_side_across_a_restart_and_one_that_fails_undoes_the_other() {
    let mut fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let steps = undoable("work", "${ params.host }") + &gate("here");
    child(&fleet, "good", &steps);
    child(&fleet, "bad", &(steps + FAIL));
    let id = fleet.run(&side_by_side(&[("good", "b"), ("bad", "c")]), &["--detach", "--via", "a"])["id"].clone();
    wait_for("both to be at work", || ["b", "c"].iter().all(|it| !fleet.read(&format!("{it}/data/begun")).is_empty()));
    fleet.await_waiting(id.as_str().unwrap(), "child runs");
    fleet.kill("a");
    ["b", "c"].iter().for_each(|host| drop(fleet.write(&format!("{host}/data/go"), "")));
    wait_for("the bad one to undo", || fleet.read("c/data/log") == "work undo-work ");
    fleet.start("a");

    let run = fleet.finish(id.as_str().unwrap());
    assert_eq!(trail(&run), ["both@a failed", "both@a undone"]);
    has(&run["error"], "no good");
    assert_eq!((&run["status"], fleet.read("b/data/log").as_str()), (&json!("rolled-back"), "work undo-work "));
    let left = run["remains_changed"].as_array().unwrap().iter().map(|it| it["step"].as_str().unwrap());
    assert_eq!(left.collect::<Vec<_>>(), ["good/gate", "bad/gate"]);
}

#[test]
fn cancelling_a_parent_cancels_its_child_and_a_childs_failed_undo_is_loud() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let wait = note("wait", "here") + "jacket = { wake = { event = \"never\" } }\n";
    child(&fleet, "slow", &(undoable("work", "${ params.host }") + &wait));
    let id = fleet.run(&(undoable("first", "a") + &step("slow", "b")), &["--detach", "--via", "a"])["id"].clone();
    fleet.await_parked("b", 1);
    assert_eq!(fleet.wvm(&["cancel", id.as_str().unwrap(), "--json"]).code(0).json()["status"], "cancelled");
    assert_eq!(["a", "b"].map(|it| fleet.read(&format!("{it}/data/log"))), ["first undo-first ", "work undo-work "]);

    child(&fleet, "stuck", &(note("work", "b") + "undo = { run = \"std#fail\", with = { message = \"stuck\" } }\n"));
    let run = fleet.run(&(step("stuck", "b") + FAIL), &[]);
    assert_eq!((&run["status"], &run["remains_changed"][0]["step"]), (&json!("undo-failed"), &json!("stuck/work")));
}

#[test]
fn check_refuses_a_child_that_is_missing_circular_or_could_choose_its_rights() {
    let fleet = TestFleet::empty();
    let check = |steps: &str, says: &str| {
        fleet.write("worklet.toml", &format!("name = \"test\"\n{steps}"));
        fleet.wvm(&["check", "worklet.toml"]).code(2).says(says);
    };
    check(&step("absent", "a"), "there is no ./absent");
    child(&fleet, "circle", &step(".", "a"));
    check(&step("circle", "a"), "cannot be its own child");
    child(&fleet, "rights", "[[step]]\nid = \"only\"\ncall = \"service.restart:${ params.host }\"\n");
    check(&step("rights", "${ state.unit }"), "decides one of the child's rights");
    check("[[step]]\nid = \"sub\"\nworklet = \"rights\"\n", "host");
    child(&fleet, "wrong", "[[step]]\nid = \"only\"\ncall = \"service.restrt:a\"\n");
    check(&step("wrong", "a"), "wrong/worklet.toml:5");
}

#[test]
fn resolving_a_parent_cancels_the_child_that_it_waited_for() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let wait = note("wait", "here") + "jacket = { wake = { event = \"never\" } }\n";
    child(&fleet, "slow", &(undoable("work", "${ params.host }") + &wait));
    let id = fleet.run(&(step("slow", "c") + "on = \"b\""), &["--detach", "--via", "a"])["id"].clone();
    fleet.await_parked("c", 1);
    fleet.kill("b");
    fleet.wvm(&["resolve", id.as_str().unwrap(), "--fail", "--via", "a"]).code(0);
    wait_for("the child to undo", || fleet.read("c/data/log") == "work undo-work ");
}

#[test]
fn a_parent_sees_the_calls_of_its_descendants_and_refuses_those_that_it_does_not_permit() {
    let fleet = TestFleet::of(&["a", "b"], "");
    fleet.write("grandchild.toml", &format!("name = \"grandchild\"\n{}{}", note("fine", "b"), note("secret", "b")));
    fleet.write(
        "child.toml",
        &format!("name = \"child\"\n{}[[step]]\nid = \"more\"\nworklet = \"grandchild.toml\"", note("own", "a")),
    );
    let run = fleet.run("[[step]]\nid = \"s\"\nworklet = \"child.toml\"\npermit = \"call.host == 'a' || !args.text.startsWith('secret')\"", &[]);
    has(&run["error"], "does not permit `files.append:data/log`");
    assert_eq!([fleet.read("a/data/log"), fleet.read("b/data/log")], ["own ", "fine "]);
    assert_eq!(
        run["trail"][0]["output"]["calls"][0],
        serde_json::json!({"step": "own", "host": "a", "capability": "files.append:data/log", "result": "done", "count": 1})
    );
}
