//! Runs with witnesses, whose hosts are killed, paused and rebuilt.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{harness::*, namespaces::Namespace};

const WITNESSED: &str = "witnesses = ['a', 'w1', 'w2']\ntakeover_after = '2s'\n";

/// `a` and two more are the witnesses, and `x` and `y` are labelled `role=work`.
fn fleet() -> TestFleet {
    let mut fleet = TestFleet::empty();
    for (name, label) in
        [("a", "role=ops"), ("w1", "role=ops"), ("w2", "role=ops"), ("x", "role=work"), ("y", "role=work")]
    {
        fleet.add(name, label, GATE);
    }
    fleet.start_all();
    fleet
}

fn await_gate(fleet: &TestFleet, host: &str) {
    wait_for("the change to begin", || !fleet.read(&format!("{host}/data/begun")).is_empty());
}

/// The trail, without the host that took the run over, which may be any witness.
fn story(run: &Value) -> Vec<String> {
    trail(run).into_iter().map(|line| if line.starts_with("(takeover)") { "takeover".into() } else { line }).collect()
}

#[test]
fn a_run_whose_host_dies_in_a_change_undoes_the_rest_and_says_what_remains() {
    let fleet = fleet();
    let id = fleet.launch(&[WITNESSED, &undoable("one", "y"), &gate("x"), &note("never", "y")].concat());
    await_gate(&fleet, "x");
    fleet.kill("x");

    let run = fleet.finish(&id);
    assert_eq!(story(&run), ["one@y ok", "takeover", "gate@x lost", "one@y undone"]);
    assert_eq!((&run["status"], &run["takeovers"]), (&json!("failed"), &json!(1)));
    assert_eq!(run["remains_changed"][0]["changes"], json!(["exec.run:gate"]));
    assert_eq!(fleet.read("y/data/log"), "one undo-one ");
    fleet.wvm(&["status", &id]).says("x did not answer for 2s").says("remains changed: gate on x");
    fleet.write("report.json", &run.to_string());
    fleet.wvm(&["verify", "report.json"]).code(0);
}

#[test]
fn only_a_step_that_is_unmarked_or_idempotent_is_reassigned() {
    let mut fleet = fleet();
    let reassigned =
        |jacket: &str| format!("{WITNESSED}{}on_failure = {{ lost = 'reassign' }}\n{jacket}", gate("role=work"));
    for (jacket, is_marked, status, remains) in [
        ("jacket.wake = 'go'", false, "succeeded", 0),
        ("", true, "failed", 1),
        ("jacket.idempotent = true", true, "succeeded", 1),
    ] {
        let id = fleet.launch(&reassigned(jacket));
        let holder = until("the step to begin", || match is_marked {
            true => {
                ["x", "y"].into_iter().find(|host| fleet.path(&format!("{host}/data/begun")).exists()).map(String::from)
            }
            false => fleet.await_status(&id, "waiting")["custodian"].as_str().map(String::from),
        });
        let other = if holder == "x" { "y" } else { "x" };
        fleet.kill(&holder);
        fleet.write(&format!("{other}/data/go"), "");
        fleet.emit(other, "go", &json!({}));

        let run = fleet.finish(&id);
        assert_eq!(
            (&run["status"], run["remains_changed"].as_array().unwrap().len()),
            (&json!(status), remains),
            "{run}"
        );
        assert_eq!(fleet.path(&format!("{other}/data/ended")).exists(), status == "succeeded");
        for file in ["x/data/begun", "y/data/begun", &format!("{other}/data/go"), &format!("{other}/data/ended")] {
            let _ = fs::remove_file(fleet.path(file));
        }
        fleet.start(&holder);
    }
}

#[test]
fn clones_that_outlive_the_host_of_their_join_are_not_run_again() {
    let fleet = fleet();
    let id = fleet.launch(&[WITNESSED, &gate("role=work"), "visit = 'all'\n", &note("after", "y")].concat());
    ["x", "y"].iter().for_each(|host| await_gate(&fleet, host));
    fleet.kill("a");
    wait_for("the takeover", || fleet.wvm(&["status", &id, "--json", "--via", "w1"]).json()["takeovers"] == 1);
    ["x/data/go", "y/data/go"].iter().for_each(|file| drop(fleet.write(file, "")));

    let run = fleet.finish(&id);
    assert_eq!((&run["status"], &run["remains_changed"]), (&json!("succeeded"), &json!([])), "{run}");
    assert!(["x", "y"].iter().all(|host| fleet.read(&format!("{host}/data/begun")).lines().count() == 1));
    assert_eq!(fleet.read("y/data/log"), "after ");
}

#[test]
fn a_host_that_was_only_paused_can_change_nothing_more() {
    let fleet = fleet();
    let waits = note("late", "x") + "jacket.delay = '4s'\non_failure = { lost = { goto = 'handler' } }\nnext = 'end'\n";
    let id = fleet.launch(&[WITNESSED, &waits, &note("handler", "y")].concat());
    fleet.await_waiting(&id, "its time");
    signal(fleet.host("x").pid, Signal::STOP);
    let run = fleet.finish(&id);
    signal(fleet.host("x").pid, Signal::CONT);

    assert_eq!(story(&run), ["takeover", "late@x lost", "handler@y ok"]);
    wait_for("the old copy to go", || fleet.count("x", "SELECT count(*) FROM custody") == Some(0));
    assert_eq!(fleet.read("x/data/log"), "");
    assert_eq!(fleet.wvm(&["status", &id, "--json", "--via", "x"]).json()["trail"], run["trail"]);
}

#[test]
fn without_a_majority_a_run_waits_and_only_a_forced_resolution_goes_on() {
    let mut fleet = fleet();
    let id = fleet.launch(&[WITNESSED, &note("one", "x"), "jacket.wake = 'go'\n"].concat());
    fleet.await_waiting(&id, "go");
    fleet.kill("w1");
    fleet.kill("w2");
    // A witness that comes back without its journal has forgotten what it accepted.
    fleet.rebuild("w2");
    fleet.emit("x", "go", &json!({}));
    fleet.await_waiting(&id, "w2: it has been rebuilt or restored since the launch");
    assert_eq!(fleet.read("x/data/log"), "");

    fleet.wvm(&["resolve", &id, "--retry"]).code(2).says("it takes 2 of its witnesses").says("--force");
    fleet.wvm(&["resolve", &id, "--retry", "--force"]).code(0).says("a change may be made twice");
    assert_eq!(fleet.finish(&id)["status"], "succeeded");
    assert_eq!(fleet.read("x/data/log"), "one ");
}

#[test]
fn a_key_that_is_launched_again_on_a_rebuilt_origin_is_one_run() {
    let mut fleet = fleet();
    let manifest = [&WITNESSED.replace("2s", "5s"), &note("one", "x"), "jacket.wake = 'go'\n"].concat();
    let launch = |fleet: &TestFleet| fleet.run(&manifest, &["--detach", "--key", "k", "--via", "x"])["id"].take();
    let id = launch(&fleet);
    fleet.kill("x");
    fleet.rebuild("x");
    assert_eq!(launch(&fleet), id);
    fleet.await_waiting(id.as_str().unwrap(), "go");
    fleet.emit("x", "go", &json!({}));
    assert_eq!(fleet.finish(id.as_str().unwrap())["status"], "succeeded");
    assert_eq!(fleet.read("x/data/log"), "one ");
}

#[test]
fn the_report_of_a_run_outlives_the_only_host_that_it_visited() {
    let mut fleet = fleet();
    let id = fleet.run(&[WITNESSED, &note("one", "x")].concat(), &["--via", "x"])["id"].take();
    wait_for("a witness to keep the report", || fleet.count("w1", "SELECT count(*) FROM runs") == Some(1));
    fleet.kill("x");
    fleet.rebuild("x");
    assert_eq!(fleet.wvm(&["status", id.as_str().unwrap(), "--json"]).json()["status"], "succeeded");
}

#[test]
fn a_run_that_only_its_witnesses_have_is_found_before_they_notice_the_loss() {
    let fleet = fleet();
    // The witnesses first ask for the run 10s after its launch.
    let manifest = [&WITNESSED.replace("2s", "10m"), &note("one", "x"), "jacket.wake = 'never'\n"].concat();
    let id = fleet.run(&manifest, &["--via", "x", "--detach"])["id"].take();
    fleet.kill("x");
    for host in ["y", "a"] {
        let run = fleet.wvm(&["status", id.as_str().unwrap(), "--via", host, "--json"]).json();
        assert_eq!(run["status"], "in-doubt", "{run}");
        assert!(run["waiting_for"].as_str().unwrap().contains("its witnesses to take it over"), "{run}");
    }
}

#[test]
fn too_few_witnesses_are_counted_and_check_advises_them() {
    let fleet = TestFleet::of(&["a", "b"], "");
    fleet.write("w.toml", &format!("name = 'w'\nwitnesses = 3\n{}", note("one", "b")));
    fleet
        .wvm(&["run", "w.toml"])
        .code(2)
        .says("it needs 3 witnesses, and only 2 of the fleet's hosts can be one (a, b)");

    fleet.write("w.toml", &format!("name = 'w'\n{}", undoable("one", "b")));
    fleet.wvm(&["check", "w.toml"]).code(0).says("add `witnesses = 3`");
    fleet.write("w.toml", &format!("name = 'w'\ntakeover_after = '5s'\n{}", note("one", "b")));
    fleet.wvm(&["check", "w.toml"]).code(2).says("only witnesses take a run over");
}

#[test]
fn a_resident_starts_again_from_its_last_round_and_its_run_follows_it() {
    let mut fleet = fleet();
    let claims = "call = 'tuples.batch'\nwith.expect = [{ key = '${ event.data.job }' }]\n\
        with.put = [{ key = '${ event.data.job }', value = 1 }]";
    let id = fleet.launch(&[WITNESSED, &listener("claims", "role=work", claims)].concat());
    fleet.await_resident(|_| true);
    let claim = |fleet: &TestFleet, job: &str| {
        let sent = fleet.wvm(&["send", "/services/claims", "--data", &json!({"job": job}).to_string(), "--json"]);
        sent.json()["residents"][0]["output"]["ok"].as_bool().unwrap()
    };
    assert!(claim(&fleet, "first"));

    let first = fleet.residents()[0]["host"].as_str().unwrap().to_owned();
    fleet.kill(&first);
    fleet.await_resident(|it| it["host"] != first);
    assert_eq!([claim(&fleet, "first"), claim(&fleet, "second")], [false, true]);
    fleet.start(&first);
    wait_for("the old copy to go", || fleet.count(&first, "SELECT count(*) FROM custody") == Some(0));
    assert_eq!((claim(&fleet, "second"), fleet.residents().len()), (false, 1));

    fleet.wvm(&["cancel", &id]).code(0);
    let run = fleet.finish(&id);
    assert_eq!(run["trail"].as_array().unwrap().last().unwrap()["rounds"], 4, "{run}");
}

#[test]
fn a_lock_outlives_one_of_its_keepers_and_stays_with_a_run_that_is_taken_over() {
    let fleet = fleet();
    let locked = format!("{WITNESSED}lock = {{ name = 'one', keeper = ['x', 'w1', 'w2'] }}\n");
    let steps = [note("one", "x"), "jacket.wake = 'never'\non_failure = { lost = 'continue' }\n".into(), gate("y")];
    let holder = fleet.launch(&(locked.clone() + &steps.concat()));
    fleet.await_waiting(&holder, "never");
    fleet.kill("x");
    await_gate(&fleet, "y");

    let waiter = fleet.launch(&(locked + &note("second", "y")));
    fleet.await_waiting(&waiter, &format!("the lock `one`, which run {holder} holds"));
    fleet.write("y/data/go", "");
    assert_eq!([&fleet.finish(&holder)["status"], &fleet.finish(&waiter)["status"]], ["succeeded"; 2]);
}

#[test]
fn a_step_that_reboots_ends_when_the_boot_id_has_changed_or_its_host_stays_away() {
    let Some(machine) = Namespace::new("--mount") else { return };
    let mut fleet = fleet();
    machine.shell(&format!("mount --bind {} /proc/sys/kernel/random/boot_id", fleet.write("boot", "1\n").display()));
    let restart = |fleet: &mut TestFleet| {
        fleet.kill("x");
        fleet.start_under("x", &machine.wrapper());
    };
    restart(&mut fleet);

    let id = fleet.launch(&[&note("reboot", "x"), "reboots = true\n", &note("after", "x")].concat());
    fleet.await_waiting(&id, "the host to reboot");
    fleet.await_parked("x", 1);
    restart(&mut fleet);
    fleet.await_waiting(&id, "the host to reboot");
    fleet.await_parked("x", 1);
    fleet.write("boot", "2\n");
    restart(&mut fleet);
    assert_eq!(trail(&fleet.finish(&id)), ["reboot@x ok", "after@x ok"]);

    let id = fleet.launch(
        &[WITNESSED, &undoable("drain", "y"), &note("reboot", "x"), "reboots = true\ntakeover_after = '4s'"].concat(),
    );
    fleet.await_waiting(&id, "the host to reboot");
    fleet.kill("x");
    assert_eq!(story(&fleet.finish(&id)), ["drain@y ok", "takeover", "reboot@x lost", "drain@y undone"]);
}
