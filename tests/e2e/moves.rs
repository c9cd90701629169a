//! Moving, copying, saving and restoring residents, and draining a host.

use serde_json::{Value, json};

use crate::harness::*;

/// For each message, the batch that it has.
const KEEPER: &str =
    "call = \"tuples.batch\"\nwith = { expect = \"${ event.data.expect }\", put = \"${ event.data.put }\" }";

/// Puts a number under `n`, provided that it had the one before.
#[track_caller]
fn count(fleet: &TestFleet, to: &str, n: u32) {
    let expect = json!([{"key": "n", "value": (n > 1).then(|| n - 1)}]);
    assert_eq!(fleet.send(to, &json!({"expect": expect, "put": [{"key": "n", "value": n}]}))["ok"], true);
}

fn save(fleet: &TestFleet, resident: &str, file: &str) -> Value {
    fleet.wvm(&["checkpoint", resident, file, "--json"]).code(0).json()
}

#[test]
fn a_resident_moves_with_its_tuples_timer_and_waiting_messages_and_its_run_follows() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let run = fleet.launch(&listener("keep", "a", KEEPER).replace("repeat", "every = \"1h\", repeat"));
    let id = fleet.await_resident(|_| true);
    count(&fleet, "/services/keep", 1);
    fleet.wvm(&["send", &id, "--no-reply", "--data", r#"{"expect": [{"key": "n", "value": 1}], "put": []}"#]).code(0);
    let (before, timer) = (save(&fleet, &id, "before"), fleet.residents()[0]["waiting_for"].clone());
    has(&timer, "round 2");
    for host in ["b", "c", "a", "c"] {
        fleet.wvm(&["move", "/services/keep", host]).code(0).says(&format!("on {host}"));
    }
    let after = save(&fleet, &id, "after");
    assert_eq!([&after["host"], &after["messages"], &after["digest"]], [&json!("c"), &json!(1), &before["digest"]]);
    fleet.await_resident(|it| it["waiting_for"] == timer);

    wait_for("the run to follow", || trail(&fleet.wvm(&["status", &run, "--json"]).json()).len() == 5);
    wait_for("the run to arrive", || fleet.await_status(&run, "waiting")["custodian"] == "c");
    fleet.kill("b");
    fleet.wvm(&["residents", "cancel", &id]).code(0);
    let ended = fleet.finish(&run);
    assert_eq!((&ended["status"], trail(&ended).last().unwrap().as_str()), (&json!("succeeded"), "keep@c ok"));
    fleet.wvm(&["verify", fleet.write("report.json", &ended.to_string()).to_str().unwrap()]).code(0);
}

#[test]
fn a_move_that_is_refused_leaves_the_resident_whole_where_it_was() {
    let mut fleet = TestFleet::empty();
    fleet.add("a", "role=db", "extra = \"data\"");
    [("bare", "role=db"), ("down", "role=db"), ("web", "role=web")]
        .into_iter()
        .for_each(|(name, label)| fleet.add(name, label, ""));
    fleet.start_all();
    let action = "run = \"std#call\"\nneeds = [\"files.read:extra\"]\nwithin = \"role=db\"\nwith = { capability = \"tuples.batch\", args = \"${ event.data }\" }";
    fleet.launch(
        &(listener("keep", "a", action) + &undoable("tied", "a") + "jacket = { drop_off = true, every = \"1h\" }"),
    );
    let (id, tied) = (fleet.await_resident(|it| it["step"] == "keep"), fleet.await_resident(|it| it["step"] == "tied"));
    count(&fleet, &id, 1);
    fleet.kill("down");
    for (host, why) in
        [("bare", "has no `extra`"), ("down", "down could not take it"), ("nobody", "no host called nobody")]
    {
        fleet.wvm(&["move", &id, host]).code(1).says("stays on a").says(why);
    }
    fleet.wvm(&["move", &tied, "bare"]).code(1).says("has an `undo`");
    let guest = person(&fleet, "sam", "guest");
    guest(&["move", &id, "web"]).code(1).says("stays within `role=db`");
    guest(&["copy", &id, "a"]).code(2).says("who signed its run");
    count(&fleet, "/services/keep", 2);
    assert_eq!(fleet.residents().len(), 2);
}

#[test]
fn a_restored_checkpoint_is_identical_to_what_was_saved_in_place_or_on_another_host() {
    let mut fleet = TestFleet::of(&["a", "b", "c"], "");
    let run = fleet.launch(&listener("keep", "b", KEEPER));
    let id = fleet.await_resident(|_| true);
    (1..=3).for_each(|n| count(&fleet, &id, n));
    fleet.send(&id, &json!({"expect": [], "put": (0..500).map(|n| json!({"key": format!("k{n}"), "value": [n, "é"]})).collect::<Value>()}));
    fleet.wvm(&["residents", "pause", &id]).code(0);
    fleet.wvm(&["send", &id, "--no-reply", "--data", r#"{"expect": [], "put": [{"key": "n", "value": 10}]}"#]).code(0);
    let saved = save(&fleet, &id, "saved");
    fleet.wvm(&["residents", "resume", &id]).code(0);
    count(&fleet, &id, 11);
    assert_ne!(save(&fleet, &id, "later")["digest"], saved["digest"]);

    fleet.wvm(&["move", &id, "c"]).code(0);
    fleet.wvm(&["restore", "saved", "--on", "a"]).code(2).says("is alive on c");
    fleet.wvm(&["restore", "saved"]).code(0);
    fleet.kill("c");
    fleet.start("c");
    assert_eq!(save(&fleet, &id, "again")["digest"], saved["digest"]);

    fleet.kill("c");
    let new =
        fleet.wvm(&["restore", "saved", "--on", "a", "--json"]).code(0).says("if its host comes back").json()["id"]
            .take();
    let new = new.as_str().unwrap();
    assert_eq!((new == id, &save(&fleet, new, "elsewhere")["digest"]), (false, &saved["digest"]));
    fleet.wvm(&["residents", "resume", new]).code(0);
    count(&fleet, new, 11);
    fleet.wvm(&["checkpoint", new, "worklet.toml"]).code(2).says("is no checkpoint");
    fleet.wvm(&["restore", fleet.write("junk", "WVR").to_str().unwrap()]).code(2).says("not a checkpoint");
    fleet.wvm(&["cancel", &run, "--via", "a", "--timeout", "1s"]);
    wait_for("the new one to end with its run", || fleet.residents().is_empty());
}

#[test]
fn a_change_that_was_made_after_a_checkpoint_is_reported_though_the_resident_was_restored() {
    let fleet = TestFleet::of(&["a"], "");
    let run = fleet.launch(&listener("write", "a", "call = 'files.append:data/log'\nwith.text = 'changed'"));
    let id = fleet.await_resident(|_| true);
    save(&fleet, &id, "saved");
    fleet.send(&id, &json!({}));
    fleet.wvm(&["restore", "saved"]).code(0);
    fleet.wvm(&["cancel", &run]).code(0);
    assert_eq!(fleet.finish(&run)["remains_changed"][0]["step"], "write");
}

#[test]
fn a_junction_moves_itself_and_is_told_what_has_happened_to_it() {
    let Some(module) = build(&in_repository("agents/misbehave")) else { return };
    let fleet = TestFleet::of(&["a", "b"], "");
    std::fs::copy(module, fleet.path("junctions.wasm")).unwrap();
    fleet.launch(&listener(
        "roam",
        "a",
        "run = \"#roam\"\nneeds = [\"resident.move\"]\nwithin = \"*\"\nwith = { to = \"${ event.data }\" }",
    ));
    let id = fleet.await_resident(|_| true);
    let ask = |to: &str, data: Value| fleet.send(to, &data);
    assert_eq!(
        [ask(&id, json!("b")), ask(&id, json!(null)), ask(&id, json!(null))],
        [json!(["a", null]), json!(["b", "moved"]), json!(["b", null])]
    );
    let copy = fleet.wvm(&["copy", &id, "a", "--json"]).code(0).json()["id"].as_str().unwrap().to_owned();
    assert_eq!(
        [ask(&copy, json!("b")), ask(&copy, json!(null)), ask(&id, json!(null))],
        [json!(["a", "copied"]), json!(["b", "moved"]), json!(["b", null])]
    );
    save(&fleet, &id, "saved");
    fleet.wvm(&["restore", "saved"]).code(0);
    assert_eq!(ask(&id, json!(null)), json!(["b", "restored"]));
}

#[test]
fn a_drain_moves_what_can_move_names_what_cannot_and_keeps_new_work_away() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    fleet.launch(&(listener("keep", "b", KEEPER) + "within = \"fleet=test\"\n" + &listener("tied", "b", KEEPER)));
    let tied = fleet.await_resident(|it| it["step"] == "tied");
    count(&fleet, "/services/keep", 1);
    fleet.await_parked("b", 3);
    fleet.wvm(&["drain", "b"]).code(1).says(&tied).says("tied to this host");
    fleet.wvm(&["residents", "cancel", &tied]).code(0);
    wait_for("the host to be empty", || fleet.wvm(&["drain", "b"]).status == Some(0));
    fleet.kill("b");
    count(&fleet, "/services/keep", 2);
    fleet.start("b");
    fleet.wvm(&["move", "/services/keep", "b"]).code(1).says("b is being drained");
    (0..6).for_each(|_| assert_eq!(trail(&fleet.run(&note("s", "fleet=test"), &[])), ["s@a ok"]));
    fleet.wvm(&["hosts"]).says("draining");
    fleet.wvm(&["drain", "b", "--undo"]).code(0);
    fleet.wvm(&["move", "/services/keep", "b"]).code(0);
}

#[test]
fn a_drained_resident_tries_one_host_after_another_until_one_takes_it() {
    let mut fleet = TestFleet::empty();
    ["a", "b", "c", "d", "e"]
        .into_iter()
        .for_each(|name| fleet.add(name, "role=db", if "ae".contains(name) { "extra = \"data\"" } else { "" }));
    fleet.start_all();
    fleet.launch(&listener("keep", "a", "call = \"files.list:extra\"\nwithin = \"role=db\""));
    fleet.await_resident(|_| true);
    fleet.wvm(&["drain", "a"]).code(0);
    assert_eq!(fleet.residents()[0]["host"], "e");
}

#[test]
fn a_copy_of_a_resident_that_is_in_the_middle_of_a_change_begins_that_round_again() {
    let fleet = TestFleet::of(&["a", "b"], GATE);
    fleet.launch(&(gate("a") + "jacket = { drop_off = true, every = \"1h\" }"));
    wait_for("the change to begin", || !fleet.read("a/data/begun").is_empty());
    fleet.write("b/data/go", "");
    fleet.wvm(&["copy", &fleet.await_resident(|_| true), "b"]).code(0);
    fleet.await_resident(|it| it["host"] == "b" && it["last"]["outcome"] == "ok");
    fleet.write("a/data/go", "");
}
