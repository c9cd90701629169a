//! Junctions that stay on a host while their run moves on.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_resident_is_listed_paused_woken_resumed_and_cancelled_across_a_restart() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    let id =
        fleet.launch(&(note("tick", "b") + "jacket = { drop_off = true, every = \"1h\" }\n" + &note("after", "a")));
    let resident = fleet.await_resident(|it| it["rounds"] == 1);
    wait_for("the run to move on", || fleet.read("a/data/log") == "after ");
    fleet.wvm(&["residents", "pause", &resident]).code(0).says("Paused step tick of test on b");
    fleet.await_parked("b", 2);
    fleet.kill("b");
    fleet.wvm(&["residents", "wake", &resident]).code(3).says("b did not");
    fleet.start("b");
    fleet.wvm(&["residents", "--run", &id]).says("paused");

    fleet.wvm(&["residents", "wake", &resident]).code(0);
    fleet.await_resident(|it| it["rounds"] == 2 && it["paused"] == true);
    fleet.wvm(&["residents", "resume", &resident]).code(0);
    fleet.await_resident(|it| it["waiting_for"].as_str().is_some_and(|text| text.starts_with("round 3")));
    fleet.wvm(&["residents", "cancel", &resident]).code(0);

    let run = fleet.finish(&id);
    assert_eq!(trail(&run), ["tick@b ok", "after@a ok", "tick@b ok"]);
    assert_eq!((&run["trail"][2]["resident"], &run["trail"][2]["rounds"]), (&json!("ended"), &json!(2)));
    assert_eq!((fleet.residents().len(), fleet.read("b/data/log")), (0, "tick tick ".to_owned()));
    fleet.wvm(&["residents", "wake", &resident]).code(2).says("no host has that resident");
}

#[test]
fn a_run_that_aborts_ends_its_residents_and_undoes_what_they_changed() {
    let fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let stay = undoable("stay", "fleet=test") + "visit = \"all\"\njacket = { drop_off = true, every = \"1h\" }\n";
    let id = fleet.launch(&(stay + &gate("a")));
    wait_for("three residents", || fleet.residents().iter().filter(|it| it["rounds"] == 1).count() == 3);
    let page = fleet.wvm(&["residents", "--limit", "2", "--json"]).json();
    let rest = fleet.wvm(&["residents", "--from", page["next"].as_str().unwrap(), "--json"]).json();
    assert_eq!([page, rest].map(|it| it["residents"].as_array().unwrap().len()), [2, 1]);

    assert_eq!(fleet.wvm(&["cancel", &id, "--json"]).json()["status"], "cancelled");
    assert_eq!(["a", "b", "c"].map(|host| fleet.read(&format!("{host}/data/log"))), ["stay undo-stay "; 3]);
    assert_eq!(fleet.residents().len(), 0);
}

#[test]
fn steps_and_residents_wait_for_each_other() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let manifest = [
        &note("later", "b"),
        "jacket = { drop_off = true, wake = { step = \"first\" } }\n",
        "[[step]]\nid = \"watch\"\non = \"a\"\nrun = \"std#sleep\"\nwith = { seconds = 50 }\njacket.drop_off = true\n",
        &note("first", "b"),
        &note("last", "b"),
        "dismiss = \"watch\"\njacket.wake = { step = \"later\" }\n",
    ]
    .concat();
    assert_eq!(fleet.run(&manifest, &[])["status"], "succeeded");
    assert_eq!(fleet.read("b/data/log"), "first later last ");
}

#[test]
fn a_resident_that_fails_fails_its_run() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let fail = "[[step]]\nid = \"fail\"\non = \"b\"\nrun = \"std#fail\"\nwith = { message = \"no\" }\njacket.drop_off = true\n";
    let run = fleet.run(&(fail.to_owned() + &undoable("go", "a")), &[]);
    assert_eq!(trail(&run), ["fail@b ok", "go@a ok", "fail@b failed", "go@a undone"]);
}

#[test]
fn going_back_to_a_resident_does_not_move_here() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let watch = note("watch", "b") + "jacket = { drop_off = true, every = \"1h\" }\n";
    let run = fleet.run(&[&watch, &note("first", "a"), &note("second", "here"), "dismiss = \"watch\""].concat(), &[]);
    assert_eq!(trail(&run).last().unwrap(), "second@a ok");
}

#[test]
fn a_resident_that_its_run_has_given_up_ends_when_its_host_is_back() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    let manifest = note("tick", "b") + "jacket = { drop_off = true, every = \"1h\" }\n";
    let id = fleet.run(&manifest, &["--detach", "--via", "a"])["id"].as_str().unwrap().to_owned();
    fleet.await_parked("b", 2);
    fleet.kill("b");
    fleet.wvm(&["resolve", &id, "--fail", "--via", "a"]).code(0);
    assert_eq!(fleet.finish(&id)["status"], "failed");
    fleet.start("b");
    wait_for("the resident to end", || fleet.residents().is_empty());
}
