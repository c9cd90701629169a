//! What each release stored must open whole in this one, and its runs must finish.
//!
//! `releases/` has a fleet for each, stopped by SIGKILL. `cargo test --test e2e -- --ignored preserve` adds this one's.

use std::{fs, process::Command};

use serde_json::{Value, json};
use wvm::local::free_port;
use wvm_fleet::clock;

use crate::harness::*;

/// Stands for the folder that the fleet is in.
const HERE: &str = "$FLEET";

#[test]
#[ignore = "it writes a fixture"]
fn preserve_a_fleet_of_this_release() {
    let mut fleet = TestFleet::of(&["a", "b"], GATE);
    fs::copy(build(&in_repository("agents/misbehave")).unwrap(), fleet.path("junctions.wasm")).unwrap();
    let count = |on: &str| format!("[[step]]\nid = \"count\"\non = \"{on}\"\nrun = \"#count\"\n");
    let finished = fleet.run(&note("finished", "b"), &[]);
    fleet.write("report.json", &finished.to_string());

    fleet.launch(&format!("expires = \"never\"\n{}", listener("counter", "b", "run = \"#count\"")));
    fleet.await_resident(|_| true);
    fleet.send("/services/counter", &json!({}));
    fleet.write("job/job.json", r#"{"required": ["id"]}"#);
    fleet.add_schema("job", "schema = \"job.json\"");
    fleet.write("repair.toml", &format!("name = \"repair\"\n{}", note("repaired", "b")));
    let rule = "[[rule]]\nid = \"r\"\nfrom = \"events\"\nwhen = \"event.type == 'broken'\"\ndispatch = \"repair.toml\"";
    fleet.write("gauge.toml", &format!("name = \"g\"\non = \"a\"\n{rule}"));
    fleet.wvm(&["apply", "gauge.toml"]).code(0);

    let parked =
        fleet.launch(&format!("lock = {{ name = \"l\", keeper = \"a\" }}\n{}jacket = {{ wake = \"go\" }}", count("b")));
    fleet.await_waiting(&parked, "go");
    let asking = fleet.launch(&(note("approved", "a") + "approval = { role = \"admin\" }"));
    fleet.await_waiting(&asking, "approv");
    let interrupted = fleet.launch(&(undoable("before", "a") + &gate("b")));
    wait_for("the change to begin", || !fleet.read("b/data/begun").is_empty());
    fleet.await_parked("b", 2);
    fleet.kill("b");
    fleet.write("b/data/go", "");
    let leaving = fleet.launch(&(count("a") + &note("arrived", "b") + "reach = \"1h\""));
    fleet.await_waiting(&leaving, "cannot be reached");
    fleet.kill("a");

    let runs = json!({"finished": finished["id"], "parked": parked, "asking": asking, "interrupted": interrupted, "leaving": leaving});
    fleet.write("notes.json", &json!({"stopped": clock::now().as_millis(), "runs": runs}).to_string());
    for host in fleet.fleet.hosts.clone() {
        let file = fs::read_to_string(&host.config).unwrap();
        fs::write(&host.config, file.replace(host.ingest.trim_start_matches("http://"), "127.0.0.1:0")).unwrap();
    }
    fleet.write("fleet.json", &fleet.read("fleet.json").replace(fleet.fleet.dir.to_str().unwrap(), HERE));
    let to = in_repository(&format!("tests/e2e/releases/{}.tar.xz", env!("CARGO_PKG_VERSION")));
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--exclude=*.log", "--exclude=commands", "--exclude=lifeline", "-cJf"]);
    wvm(tar.arg(to).arg(".").current_dir(&fleet.fleet.dir)).code(0);
    fleet.fleet.hosts.clear();
}

#[test]
fn every_release_s_fleet_opens_and_its_runs_finish() {
    let (Some(faketime), Some(_)) = (program(&["faketime"]), program(&["xz"])) else { return };
    let library = wvm(Command::new(faketime).args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"])).stdout;
    let releases = Vec::from_iter(fs::read_dir(in_repository("tests/e2e/releases")).unwrap().flatten());
    assert!(!releases.is_empty());
    for release in releases {
        let dir = tempfile::tempdir().unwrap();
        wvm(Command::new("tar").arg("-xf").arg(release.path()).current_dir(&dir)).code(0);
        let file = dir.path().join("fleet.json");
        fs::write(&file, fs::read_to_string(&file).unwrap().replace(HERE, dir.path().to_str().unwrap())).unwrap();
        let mut fleet = TestFleet::within(dir);
        let notes: Value = serde_json::from_str(&fleet.read("notes.json")).unwrap();
        // The upgrade took a minute.
        let offset = (notes["stopped"].as_i64().unwrap() - clock::now().as_millis()) / 1000 + 60;
        fleet.env = vec![
            ("LD_PRELOAD", library.trim().into()),
            ("FAKETIME", format!("{offset:+}")),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ];
        ["a", "b"].iter().for_each(|host| fleet.readdress(host, &free_port().unwrap().to_string()));
        ["a", "b"].iter().for_each(|host| fleet.start(host));
        finish(&fleet, &notes["runs"]);
    }
}

fn finish(fleet: &TestFleet, runs: &Value) {
    let id = |name: &str| runs[name].as_str().unwrap();
    assert_eq!(trail(&fleet.finish(id("leaving"))), ["count@a ok", "arrived@b ok"]);
    assert_eq!(trail(&fleet.finish(id("interrupted"))), ["before@a ok", "gate@b interrupted", "before@a undone"]);
    assert_eq!(trail(&fleet.finish(id("finished"))), ["finished@b ok"]);
    fleet.wvm(&["verify", "report.json"]).code(0);
    fleet.wvm(&["approve", id("asking")]).code(0);
    assert_eq!(fleet.finish(id("asking"))["status"], "succeeded");
    fleet.emit("b", "go", &json!({}));
    assert_eq!(fleet.finish(id("parked"))["state"], json!({"visited": ["b"]}));
    assert_eq!(fleet.send("/services/counter", &json!({})), 1);
    assert_eq!(fleet.residents()[0]["rounds"], 2);
    fleet.wvm(&["schema", "show", "job"]).code(0);
    fleet.emit("a", "broken", &json!({}));
    wait_for("the gauge's repair", || fleet.read("b/data/log") == "finished arrived repaired ");
    assert_eq!(fleet.read("a/data/log"), "before undo-before approved ");

    // Its files and its built component, as they are.
    fleet.wvm(&["apply", "gauge.toml"]).code(0);
    assert_eq!(fleet.wvm(&["run", "worklet.toml", "--json"]).code(0).json()["state"], json!({"visited": ["a"]}));
}
