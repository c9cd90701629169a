//! Probes: those that are ready to use, switching them, focus, and launching from one.

use std::{fs, process::Command};

use serde_json::json;

use crate::harness::*;

#[test]
fn each_ready_probe_gives_a_sample_when_asked_and_one_that_cannot_run_is_unknown() {
    let (mut fleet, job) = (TestFleet::empty(), Guard::spawn(Command::new("sleep").arg("600")));
    fleet.write("a/data/pid", &job.0.id().to_string());
    let adapters = "[adapters.process.matchers]\njob = { pidfile = \"data/pid\" }\n[adapters.service.units]\napi = { status = [\"false\"] }\n\
        [adapters.exec.commands.plugin]\nargv = [\"sh\", \"-c\", \"echo no such sensor; exit 3\"]\neffect = \"read\"\n";
    let mut server = TestFleet::of(&["tls"], "");
    fleet.add(
        "a",
        "fleet=test",
        &format!("{adapters}[adapters.tcp.endpoints]\ntls = \"{}\"", server.host("tls").address),
    );
    fleet.start_all();
    fleet.write("a/data/ca.pem", &fleet.read("operator/ca.pem"));
    let probes = [
        ("host.metrics", "/memory_used_percent"),
        ("process.list:job", "/processes/0/pid"),
        ("service.status:api", "/active"),
        ("tcp.check:tls", "/ok"),
        ("tcp.certificate:tls", "/days_left"),
        ("files.certificate:data/ca.pem", "/days_left"),
        ("files.stat:data/pid", "/sha256"),
    ];
    let table = |(index, (call, _)): (usize, &(&str, &str))| {
        format!("[[probe]]\nid = \"p{index}\"\ncall = \"{call}\"\nactive = false\n")
    };
    let plugin = "[[probe]]\nid = \"plugin\"\nrun = \"std#nagios\"\nneeds = [\"exec.run:plugin\"]\nwith = { command = \"plugin\" }\nactive = false";
    fleet.apply(&format!(
        "name = \"g\"\non = \"a\"\n{}{plugin}",
        probes.iter().enumerate().map(table).collect::<String>()
    ));
    let read = |index: usize| {
        let sampled = fleet.sample(&format!("g/p{index}"));
        sampled["events"][0]["data"].pointer(probes[index].1).unwrap_or_else(|| panic!("{sampled}")).clone()
    };
    assert_eq!([read(1), read(2), read(3)], [json!(job.0.id()), json!(false), json!(true)]);
    assert!(
        read(0).as_f64() > Some(0.0)
            && (700.0..740.0).contains(&read(4).as_f64().unwrap())
            && read(5).as_f64() > Some(740.0)
    );
    assert_eq!(read(6), wvm_types::Digest::of(job.0.id().to_string().as_bytes()).to_string());

    server.runtime.block_on(server.fleet.stop()).unwrap();
    server.fleet.hosts.clear();
    has(&fleet.sample("g/p4")["unknown"], "refused");
    fleet.wvm(&["probes", "sample", "g/plugin"]).code(1).says("no such sensor");
    fleet.wvm(&["probes", "sample", "g/plugn"]).code(2).says("`plugin`?");
}

#[test]
fn a_file_that_changes_while_the_daemon_is_down_is_noticed_once() {
    let mut fleet = TestFleet::of(&["a"], "");
    let file = fleet.write("a/data/app.conf", "one");
    fleet.apply(
        r#"name = "g"
on = "a"
probe = [{ id = "p", call = "files.stat:data/app.conf", every = "50ms" }]
stream = [{ id = "edits", from = "p", changes = "event.data.exists ? event.data.sha256 : 'gone'" }]
rule = [{ id = "r", from = "edits", dispatch = "note", params = { text = "${ string(size(event.data.value)) }" } }]"#,
    );
    fleet.await_samples("a");
    fleet.kill("a");
    fs::write(&file, "two").unwrap();
    fleet.start("a");
    fleet.await_samples("a");
    fs::remove_file(&file).unwrap();
    wait_for("both changes", || fleet.read("a/data/log") == "64 4 ");
}

#[test]
fn a_probe_is_switched_for_good_by_an_operator_and_for_a_while_by_a_rule() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    fleet.apply(r#"name = "g"
on = "*"
probe = [{ id = "p", call = "host.facts", every = "50ms" }, { id = "fine", call = "host.facts", every = "50ms", active = false }]
rule = [{ id = "r", from = "events", when = "event.type == 'odd'", focus = { probe = "fine", for = "3s" } }]"#);
    let is_on = |fleet: &TestFleet, host, probe: &str| fleet.gauge_on(host).unwrap()["probes"][probe]["active"] == true;
    fleet.wvm(&["probes", "deactivate", "g/p", "--host", "b"]).code(0);
    fleet.kill("b");
    fleet.start("b");
    fleet.await_samples("a");
    assert!(!is_on(&fleet, "b", "p") && fleet.gauge_on("b").unwrap()["probes"]["p"]["sampled"].is_null());
    fleet.wvm(&["probes", "activate", "g/p"]).code(0);
    fleet.await_samples("b");
    fleet.wvm(&["probes"]).code(0).says("g.fine");

    assert!(fleet.events("g.fine").is_empty());
    fleet.emit("b", "odd", &json!({}));
    wait_for("finer samples, and their end", || !fleet.events("g.fine").is_empty() && !is_on(&fleet, "b", "fine"));
    assert!(fleet.events("g.fine").iter().all(|event| event["host"] == "b"));
}

#[test]
fn a_junction_and_a_probe_launch_a_signed_worklet_within_one_budget() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.apply(r#"name = "g"
on = "a"
probe = [{ id = "p", call = "rules.launch:g/panic", with = { data = "probe" }, active = false }]
rule = [{ id = "panic", from = "junctions", budget = "2/1h", dispatch = "note", params = { text = "${ event.data }" } }]"#);
    let launched = fleet.sample("g/p")["events"][0]["data"].take();
    assert_eq!(fleet.finish(launched["run"].as_str().unwrap())["status"], "succeeded");
    let step = fleet.call("rules.launch:g/panic", "data = \"step\"");
    assert_eq!(fleet.finish(step["output"]["run"].as_str().unwrap())["cause"]["rule"], "panic");
    has(&fleet.call("rules.launch:g/panic", "data = \"third\"")["error"], "budget of 2/1h is spent");
    assert_eq!(fleet.read("a/data/log"), "probe step ");
}

#[test]
fn applying_a_gauge_again_while_it_reads_a_log_neither_repeats_nor_skips_a_line() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.write("a/data/app.log", "");
    let gauge = r#"name = "g"
on = "a"
probe = [{ id = "p", call = "files.follow:data/app.log", every = "50ms" }]
stream = [{ id = "lines", from = "p", window = "600d", every = "1d", aggregate = { n = "count()", last = "last(event.data.line)" } }]"#;
    fleet.apply(gauge);
    fleet.await_samples("a");
    fleet.append("a/data/app.log", &(1..=20_000).map(|n| format!("{n}\n")).collect::<String>());
    let read = until("the last line", || {
        fleet.apply(gauge);
        Some(fleet.current("g/lines")).filter(|it| it["last"] == 20_000.0)
    });
    assert_eq!(read["n"], 20_000.0);
}
