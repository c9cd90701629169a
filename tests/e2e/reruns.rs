//! `wvm rerun`.

use std::{fs, sync::Arc};

use serde_json::{Value, json};
use wvm::operator::Operator;
use wvm_protocol::{RunQuery, new_run_id, routes};
use wvm_worklet::Mandate;

use crate::harness::*;

/// A step that fails until its host has the file `data/mended`.
const NEEDS_MENDING: &str = "[[step]]\nid = 'check'\ncall = 'files.read:data/mended'\n";

fn id(run: &Value) -> &str {
    run["id"].as_str().unwrap()
}

#[test]
fn a_rerun_from_a_step_has_the_parameters_outputs_and_hosts_of_before_wherever_it_is_launched() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let append = |id: &str, on: &str| {
        let text = "${ params.word }-${ steps.facts.output.name } ";
        format!("[[step]]\nid = '{id}'\non = {on}\ncall = 'files.append:data/log'\nwith.text = '{text}'\n")
    };
    let manifest = [
        "params.word.type = 'string'\nlock = { name = 'l', keeper = 'a' }\n",
        &undoable("one", "b"),
        "[[step]]\nid = 'facts'\ncall = 'host.facts'\n",
        NEEDS_MENDING,
        &append("home", "'origin'"),
        &append("back", "{ step = 'one' }"),
    ];
    let failed = fleet.run(&manifest.concat(), &["-p", "word=hello", "--via", "a"]);
    assert_eq!(failed["status"], "rolled-back");

    fleet.write("b/data/mended", "");
    let output = fleet.wvm(&["rerun", id(&failed), "--from", "check", "--via", "c", "--json"]);
    let again = output.code(0).says("were undone, and are not done again: one").json();
    assert_eq!(trail(&again), ["check@b ok", "home@a ok", "back@b ok"]);
    assert_eq!(again["rerun"], json!({"of": id(&failed), "from": "check"}));
    assert_eq!([fleet.read("a/data/log"), fleet.read("b/data/log")], ["hello-b ", "one undo-one hello-b "]);
    fleet.write("report.json", &again.to_string());
    fleet.wvm(&["verify", "report.json"]).code(0);

    // The second time round, the outputs are those that the rerun was given.
    let third = fleet.wvm(&["rerun", id(&again), "--from", "back", "--via", "b", "--json"]).code(0).json();
    assert_eq!(trail(&third), ["back@b ok"]);
    fleet.wvm(&["rerun", id(&third), "--via", "c"]).code(0).says("from step one");
    assert_eq!(fleet.read("a/data/log"), "hello-b hello-b ");
    fleet.wvm(&["rerun", id(&failed), "--from", "chek"]).code(2).says("its steps are one, facts, check");
}

#[test]
fn a_rerun_keeps_the_state_and_fetches_its_module_from_the_hosts_that_ran_it() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some(module) = build(&in_repository("agents/misbehave")) else { return };
    fs::copy(module, fleet.path("junctions.wasm")).unwrap();
    let count = |id: &str| format!("[[step]]\nid = '{id}'\non = 'a'\nrun = '#count'\n");
    let first = fleet.run(&(count("one") + &count("two")), &["--via", "a"]);
    assert_eq!(first["state"]["visited"], json!(["a", "a"]));
    fs::remove_file(fleet.path("junctions.wasm")).unwrap();

    let state = |more: &[&str]| {
        fleet.wvm(&[&["rerun", id(&first), "--via", "b", "--json"], more].concat()).code(0).json()["state"].take()
    };
    assert_eq!(state(&["--from", "two"])["visited"], json!(["a", "a", "a"]));
    assert_eq!(state(&[])["visited"], json!(["a", "a"]));
}

#[test]
fn a_run_that_a_rule_dispatched_is_run_again_with_its_event() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let step = "[[step]]\nid = 's'\ncall = 'files.append:data/log'\nwith.text = '${ event.data.text } '";
    fleet.write("say/worklet.toml", &format!("name = 'say'\n{step}"));
    fleet.apply("name = 'g'\non = '*'\n[[rule]]\nid = 'r'\nfrom = 'events'\ndispatch = 'say'");
    fleet.emit("b", "trouble", &json!({"text": "seen"}));
    fleet.wvm(&["rerun", id(&fleet.first_run()), "--via", "a"]).code(0);
    assert_eq!(fleet.read("b/data/log"), "seen seen ");
}

#[test]
fn neither_the_command_nor_a_charter_that_was_made_by_hand_skips_an_approval() {
    let fleet = TestFleet::of(&["a"], "");
    let asking =
        fleet.launch(&[&note("one", "a"), &note("two", "a"), "approval.role = 'dev'\n", NEEDS_MENDING].concat());
    fleet.await_waiting(&asking, "approval");
    fleet.wvm(&["rerun", &asking]).code(2).says("has not ended");
    fleet.wvm(&["approve", &asking]).code(0);
    assert_eq!(fleet.finish(&asking)["status"], "failed");

    let refusal = "could skip the approval of step `two`: begin at `two`";
    fleet.wvm(&["rerun", &asking, "--from", "check"]).code(2).says(refusal);
    let by_hand = async {
        let operator = Operator::open(&fleet.path("operator")).unwrap();
        let (earlier, _) = operator.verified(asking.parse().unwrap()).await.unwrap();
        let mut rerun = earlier.prepare_rerun(Some("two")).unwrap();
        rerun.from = "check".into();
        let mandate = Mandate::Once { id: new_run_id(), origin: earlier.origin.clone(), dry_run: false };
        let charter = earlier.charter_of_rerun(Arc::new(rerun), wvm_fleet::clock::now(), mandate);
        operator
            .call(routes::LAUNCH.query(&RunQuery::default()).json(&operator.signer().sign(&charter)))
            .await
            .unwrap_err()
            .to_string()
    };
    has(&fleet.runtime.block_on(by_hand).into(), refusal);

    let again = fleet.wvm(&["rerun", &asking, "--from", "two", "--detach"]).code(0).stdout.trim().to_owned();
    fleet.await_waiting(&again, "approval");
    assert_eq!(fleet.read("a/data/log"), "one two ");
}
