//! Hosts that are rebuilt, restored or copied, and rules whose host goes away.

use std::{fs, process::Command};

use rustix::process::Signal;
use serde_json::json;
use wvm::local::free_port;

use crate::harness::*;

fn alert(fleet: &TestFleet, host: &str, fingerprint: &str, status: &str, second: u8) {
    let starts = format!("2030-01-01T00:00:{second:02}Z");
    let alert = json!({"status": status, "fingerprint": fingerprint, "startsAt": starts, "labels": {"site": "one"}});
    assert_eq!(fleet.ingest(host, "POST /v1/alerts", &json!({"alerts": [alert]})), 200);
}

/// Waits until a host has this many of the fleet's records of rules' keys.
fn await_records(fleet: &TestFleet, host: &str, count: u32) {
    wait_for("the records", || {
        fleet.count(host, "SELECT count(*) FROM mail WHERE topic = 'host-records'") >= Some(count)
    });
}

#[test]
fn a_rebuilt_keeper_learns_who_has_its_lock() {
    let mut fleet = TestFleet::of(&["a", "keeper", "c"], GATE);
    let lock = "lock = { name = 'one', keeper = 'keeper' }\n";
    let holder = fleet.launch(&[lock, &gate("c")].concat());
    wait_for("the first run to be at work", || fleet.path("c/data/begun").exists());
    fleet.kill("keeper");
    fleet.rebuild("keeper");

    let waiter = fleet.launch(&[lock, &note("second", "c")].concat());
    fleet.await_waiting(&waiter, &format!("which run {holder} holds"));
    fleet.write("c/data/go", "");
    assert_eq!(fleet.finish(&waiter)["status"], "succeeded");
}

#[test]
fn a_rule_says_that_its_run_is_in_doubt_and_goes_on_once_that_is_known_to_be_lost() {
    let mut fleet = TestFleet::of(&["b", "a"], "");
    fleet.write("waits/worklet.toml", &format!("name = 'waits'\n{}jacket.wake = 'go'", note("one", "a")));
    fleet.apply("name = 'g'\non = 'b'\nrule = [{ id = 'r', from = 'events', when = \"event.type == 'bad'\", dispatch = 'waits' }]");
    fleet.emit("b", "bad", &json!({}));
    let first = until("a run", || fleet.runs().pop())["id"].as_str().unwrap().to_owned();
    fleet.await_waiting(&first, "go");
    fleet.kill("a");
    fleet.emit("b", "bad", &json!({}));
    wait_for("the rule to say why", || {
        fleet.wvm(&["gauges"]).stdout.contains(&format!("run {first}, which is in doubt"))
    });

    fleet.rebuild("a");
    wait_for("the second repair", || fleet.runs().len() == 2);
}

#[test]
fn a_restored_host_repairs_nothing_twice_and_says_what_it_has_lost() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    fleet.write("b/data/app.log", "");
    fleet.apply(
        r#"name = "g"
on = "b"
probe = [{ id = "p", call = "files.follow:data/app.log", every = "50ms" }]
rule = [{ id = "r", from = "p", key = "event.data.line", cooldown = "1h", dispatch = "note", params = { text = "${ key }" } }]"#,
    );
    fleet.await_samples("b");
    fleet.wvm(&["backup", "create", "saved", "--config", "b/wvm.toml"]).code(0);
    fleet.append("b/data/app.log", "one\ntwo\nthree\n");
    wait_for("three repairs", || fleet.read("a/data/log").split_whitespace().count() == 3);
    await_records(&fleet, "a", 3);

    fleet.kill("b");
    fs::rename(fleet.path("b/state"), fleet.path("b/broken")).unwrap();
    fleet
        .wvm(&["backup", "restore", "saved", "--config", "b/wvm.toml"])
        .code(0)
        .says("knows nothing of what it did since");
    fleet.start("b");
    fleet.await_samples("b");
    fleet.append("b/data/app.log", "two\nfour\n");
    wait_for("the new line's repair", || fleet.read("a/data/log").contains("four"));
    assert_eq!(fleet.runs().len(), 4);
    fleet.wvm(&["doctor"]).code(1).says("restored from a backup").says("are not read again");
}

#[test]
fn a_copy_of_a_host_does_not_start_and_the_doctor_reports_it() {
    let fleet = TestFleet::of(&["a", "b"], "");
    wait_for("b to have stored its own record", || fleet.count("b", "SELECT count(*) FROM members") == Some(2));
    signal(fleet.host("b").pid, Signal::STOP);
    wvm(Command::new("cp").arg("-a").arg(fleet.path("b")).arg(fleet.path("copy"))).code(0);
    signal(fleet.host("b").pid, Signal::CONT);
    let address = free_port().unwrap().to_string();
    let file = fleet.read("copy/wvm.toml").replace(&fleet.host("b").address, &address);
    let file = file.replace(fleet.host("b").ingest.trim_start_matches("http://"), &free_port().unwrap().to_string());
    fleet
        .write("copy/wvm.toml", &file.replace(fleet.path("b").to_str().unwrap(), fleet.path("copy").to_str().unwrap()));

    let copy = fleet.wvm(&["serve", "--config", "copy/wvm.toml"]);
    assert_ne!(copy.status, Some(0));
    copy.says(&format!("b is running already, at {}", fleet.host("b").address));
    assert_eq!(fleet.run(&note("one", "b"), &[])["status"], "succeeded");
    assert_eq!(fleet.read("b/data/log"), "one ");
    fleet.wvm(&["doctor"]).code(1).says(&format!("a copy of it, with its name and key, was started at {address}"));
}

#[test]
fn a_keys_cooldown_and_recovery_belong_to_the_fleet() {
    let fleet = TestFleet::of(&["a", "b", "c", "d"], "");
    fleet.apply(
        r#"name = "g"
on = "*"
[[rule]]
id = "r"
from = "alerts"
key = "event.data.labels.site"
cooldown = "1h"
budget = "1/1d"
dispatch = "note"
params = { text = "repair" }
on_recovery = { emit = "well" }"#,
    );
    alert(&fleet, "b", "first", "firing", 0);
    assert_eq!(fleet.first_run()["status"], "succeeded");
    ["a", "c", "d"].iter().for_each(|host| await_records(&fleet, host, 1));
    alert(&fleet, "c", "second", "firing", 1);
    alert(&fleet, "d", "third", "firing", 2);

    fleet.kill("b");
    wait_for("b to be known as down", || {
        let hosts = fleet.wvm(&["hosts", "--json", "--via", "a"]).json();
        hosts["hosts"].as_array().unwrap().iter().any(|it| it["alive"] == false)
    });
    alert(&fleet, "a", "first", "resolved", 0);
    wait_for("the recovery", || fleet.events("well").len() == 1);
    assert_eq!(fleet.read("a/data/log"), "repair ");
}

#[test]
fn a_hubs_successor_goes_on_with_its_counts_and_its_recoveries() {
    let fleet = TestFleet::of(&["b", "c", "d"], "");
    fleet.apply(
        r#"name = "g"
on = "*"
[[rule]]
id = "often"
from = "events"
scope = "fleet"
when = "event.type == 'error'"
key = "'all'"
count = 3
within = "1h"
emit = "often"
[[rule]]
id = "state"
from = "events"
scope = "fleet"
when = "event.type in ['error', 'often']"
key = "'all'"
emit = "down"
on_recovery = { emit = "up" }"#,
    );
    let [hub] = &fleet.hubs()[..] else { panic!("there is not exactly one hub") };
    let others: Vec<&str> = ["b", "c", "d"].into_iter().filter(|name| name != hub).collect();
    (0..2).for_each(|_| fleet.emit(others[0], "error", &json!({})));
    let copied = "SELECT length(body) - length(replace(cast(body AS TEXT), '\"error\"', '\"erro\"')) FROM mail WHERE topic = 'hub-copies'";
    for host in &others {
        wait_for("a copy with both events", || fleet.count(host, copied) >= Some(2));
        await_records(&fleet, host, 1);
    }

    fleet.kill(hub);
    wait_for("the successor", || fleet.hubs().len() == 1);
    fleet.emit(others[0], "error", &json!({}));
    wait_for("the count to be reached", || fleet.events("often").len() == 1);
    fleet.emit(others[0], "well", &json!({}));
    wait_for("the recovery", || fleet.events("up").len() == 1);
    assert_eq!(fleet.events("down").len(), 0, "the successor fired again for the same trouble");
}
