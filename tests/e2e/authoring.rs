//! `new`, `build`, `check` and `test`, and the files in `agents/`.

use std::{fs, process::Command};

use wvm_author::is_fresh;

use crate::harness::*;
use wvm_node::builtin::STD;

#[test]
fn the_std_component_matches_its_sources_and_names_no_machine() {
    let dir = in_repository("agents/std");
    assert_eq!(wvm_sandbox::notes(&STD, "wvm-sources").unwrap().len(), 1);
    assert!(is_fresh(&dir, &STD).unwrap(), "rebuild it with `cargo run -- build agents/std`");
    assert!([".cargo", ".rustup"].iter().all(|part| !String::from_utf8_lossy(&STD).contains(part)));
}

#[test]
fn a_new_worklet_is_checked_built_tested_run_and_rebuilt_outside_the_checkout() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.wvm(&["new", "hello"]).code(0);
    fleet.wvm(&["new", "hello"]).code(2).says("exists already");
    fleet.wvm(&["check", "hello"]).code(0);
    if build(&fleet.path("hello")).is_none() {
        return;
    }
    fleet.wvm(&["test", "hello"]).code(0).says("1 passed");
    fleet.wvm(&["run", "hello", "-p", "greeting=hey"]).code(0).says("hey from a");

    fleet.write("hello/src/lib.rs", &fleet.read("hello/src/lib.rs").replace("{} from {}", "{} at {}"));
    fleet.wvm(&["run", "hello"]).code(0).says("hello at a");
    fleet
        .wvm(&["test", "hello"])
        .code(1)
        .says("trail[0].output.message: expected \"hi from web-1\", found \"hi at web-1\"");

    fleet.write("hello/worklet.toml", &fleet.read("hello/worklet.toml").replace("#greet", "#great"));
    fleet.wvm(&["check", "hello"]).code(2).says("did you mean `greet`?").says("worklet.toml:10");
}

#[test]
fn the_examples_are_sound_and_pass_their_own_tests() {
    let in_agents = |args: &[&str]| wvm(Command::new(WVM).args(args).current_dir(in_repository("agents/examples")));
    for path in [
        "../demo",
        "tour",
        "heal-web",
        "heal-web/alerts.toml",
        "heal-web/hosts/lb.toml",
        "heal-web/hosts/web.toml",
        "trace-fault/hosts/lb.toml",
        "redis-failover/hosts/db.toml",
        "redis-failover/hosts/lb.toml",
    ] {
        in_agents(&["check", path]).code(0);
    }
    for example in ["stuck-job", "error-rate", "node-exporter", "nagios", "job-table", "follow-primary"] {
        in_agents(&["check", example]).code(0);
        in_agents(&["check", &format!("{example}/host.toml")]).code(0);
    }
    for example in ["stuck-job", "error-rate", "follow-primary"] {
        in_agents(&["test", example]).code(0);
    }
    for example in ["heal-web", "redis-failover", "rolling-restart", "trace-fault"] {
        if build(&in_repository("agents/examples").join(example)).is_some() {
            in_agents(&["test", example]).code(0).says("0 failed");
        }
    }
}

#[test]
fn mistakes_in_any_file_show_their_line_and_what_was_meant() {
    let dir = tempfile::tempdir().unwrap();
    let check = |name: &str, text: &[u8]| {
        fs::write(dir.path().join(name), text).unwrap();
        wvm(Command::new(WVM).args(["check", name]).current_dir(dir.path()))
    };
    let worklet = "name = \"w\"\n[[step]]\nid = \"s\"\ncall = \"servce.restart:x\"\n[step.jacket]\ntimout = \"5 min\"\nwhen = \"hots.load1 < 1\"\n";
    check("worklet.toml", worklet.as_bytes())
        .code(2)
        .says("`service`?")
        .says("worklet.toml:6:1")
        .says("`timeout`?")
        .says("`host`?");
    let right = worklet.replace("servce", "service").replace("timout", "timeout").replace("hots", "host");
    check("worklet.toml", format!("\u{feff}{}", right.replace('\n', "\r\n")).as_bytes()).code(0);
    check("utf16.toml", &right.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
        .code(2)
        .says("save it as UTF-8");

    let gauge =
        "name = \"g\"\non = \"role=web\"\n[[rule]]\nid = \"r\"\nfrom = \"alert\"\ncooldwn = \"5m\"\ndispatch = \".\"\n";
    check("gauge.toml", gauge.as_bytes()).code(2).says("`alerts`?").says("gauge.toml:6:1").says("`cooldown`?");
    let host =
        "name = \"h\"\nlisen = \"127.0.0.1:1\"\n[adapters.http.endpoints]\napi = { uri = \"http://127.0.0.1:1\" }\n";
    check("wvm.toml", host.as_bytes()).code(2).says("`listen`?").says("wvm.toml:4:9").says("`url`?");
}

#[test]
fn the_files_in_the_manual_are_sound() {
    let fleet = TestFleet::empty();
    let blocks = |page: &str| -> Vec<String> {
        let text = fs::read_to_string(in_repository(&format!("docs/{page}.md"))).unwrap();
        text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
    };
    fleet.write("restart-api/worklet.toml", &blocks("worklets")[0]);
    for (index, worklet) in ["worklets", "routes", "jackets", "rerouting", "residents", "tuples"]
        .map(blocks)
        .concat()
        .into_iter()
        .chain(blocks("names").pop())
        .collect::<Vec<_>>()
        .iter()
        .enumerate()
    {
        fleet.write(&format!("{index}/worklet.toml"), worklet);
        fleet.wvm(&["check", &index.to_string()]).code(0);
    }
    fleet.write("0/tests/doc.toml", &blocks("junctions")[0]);
    fleet.wvm(&["test", "0/tests/doc.toml"]).code(0).says("1 passed");

    let gauges = blocks("gauges");
    let parts = ["probes", "streams", "rules"].map(blocks).concat().concat() + &blocks("names")[0];
    fleet.write("gauge/gauge.toml", &(gauges[0].clone() + &parts).replace("../heal-web", "../0"));
    fleet.write("gauge/tests/doc.toml", &gauges[2].replace("6h", "1m"));
    let page = fs::read_to_string(in_repository("docs/gauges.md")).unwrap();
    fleet.write("gauge/tests/night.jsonl", page.split("```json\n").nth(1).unwrap().split("```").next().unwrap());
    fleet.wvm(&["test", "gauge"]).code(0).says("1 passed");

    fleet.fleet.authority().unwrap();
    fleet.write("admin-ca.pem", &fleet.read("operator/ca.pem"));
    ["ingest.token", "pager.token"].iter().for_each(|file| drop(fleet.write(file, "0123456789abcdef\n")));
    fleet.write(
        "wvm.toml",
        &format!(
            "name = \"h\"\n{}{}",
            blocks("adapters").concat() + &blocks("operation").concat(),
            gauges[1].clone() + &blocks("listeners")[0]
        ),
    );
    fleet.write("job/job.json", "{}");
    fleet.write("job/schema.toml", &blocks("schemas")[0]);
    fleet.wvm(&["check", "job"]).code(0);
    assert_eq!(fleet.wvm(&["check", "wvm.toml"]).code(0).stderr, "");
}
