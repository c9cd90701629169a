//! Tokens for many hosts, ephemeral hosts, new labels, and a host's fragments.

use rustix::process::Signal;
use serde_json::json;
use wvm::local::free_port;

use crate::{enrolment::serve, harness::*};

fn invite(fleet: &TestFleet, line: &str) -> String {
    fleet.wvm(&Vec::from_iter(["invite"].into_iter().chain(line.split(' ')))).code(0).stdout.trim().to_owned()
}

/// Joins from the folder `machine`, which gets a file with no name, as from an image.
fn join(fleet: &TestFleet, token: &str, machine: &str, name: &str) -> Output {
    let file = format!("{machine}/wvm.toml");
    if !fleet.path(&file).exists() {
        let grant = "[[grant]]\nto = 'role:dev'\nallow = ['host.facts']\n";
        fleet.write(&file, &format!("listen = '{}'\n{grant}", free_port().unwrap()));
    }
    fleet.wvm(&["join", token, "--name", name, "--config", &file])
}

fn start(fleet: &TestFleet, machine: &str, name: &str) -> Guard {
    let daemon = serve(&fleet.fleet.dir, &format!("{machine}/wvm.toml"));
    wait_for("the new host", || fleet.member(name)["alive"] == true);
    daemon
}

#[test]
fn a_token_enrols_its_number_of_hosts_and_refuses_the_rest_by_name() {
    let fleet = TestFleet::of(&["a"], "");
    let token = invite(&fleet, "web-* --uses 2 --label role=web");
    join(&fleet, &token, "one", "db-1").code(2).says("is for the names `web-*`, and not for db-1");
    join(&fleet, &token, "one", "web-1").code(0);
    join(&fleet, &token, "one", "web-1").code(0).says("nothing was done");
    join(&fleet, &token, "twin", "web-1").code(2).says("has just joined under that name");
    let _one = start(&fleet, "one", "web-1");
    assert_eq!(fleet.member("web-1")["labels"], json!({"role": "web"}));
    join(&fleet, &token, "twin", "web-1").code(2).says("a live member has that name");
    join(&fleet, &token, "two", "web-2").code(0);
    join(&fleet, &token, "three", "web-3").code(2).says("is spent");
    join(&fleet, &token, "one", "web-1").code(0);
    fleet.wvm(&["tokens"]).code(0).says("2 of 2").says("spent");

    let token = invite(&fleet, "* --uses 5");
    let id = fleet.wvm(&["tokens", "--json"]).json()["tokens"][1]["id"].as_str().unwrap().to_owned();
    fleet.wvm(&["tokens", "withdraw", &id]).code(0);
    join(&fleet, &token, "three", "web-3").code(2).says(&format!("token {id} has been withdrawn"));
    fleet.wvm(&["invite", "web-*", "--uses", "2", "--operator"]).code(2);
    fleet.wvm(&["invite", "web-*"]).code(2).says("--uses");
    person(&fleet, "kim", "runner")(&["tokens"]).code(2).says("`admin`");
}

#[test]
fn an_ephemeral_host_is_forgotten_with_its_incident_and_is_a_member_again_if_it_comes_back() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    join(&fleet, &invite(&fleet, "spot-* --uses 9 --ephemeral 8s"), "spot", "spot-1").code(0);
    drop(start(&fleet, "spot", "spot-1"));
    let open = || fleet.wvm(&["incidents", "--open"]).stdout;
    wait_for("its incident", || open().contains("spot-1"));
    wait_for("it to be forgotten", || {
        ["a", "b"].iter().all(|via| !fleet.wvm(&["hosts", "--via", via]).stdout.contains("spot-1"))
    });
    wait_for("its incident to close", || !open().contains("spot-1"));
    fleet.kill("a");
    fleet.start("a");
    fleet.wvm(&["call", "host.facts", "--on", "*"]).code(0).says("2 ok, 0 failed");
    start(&fleet, "spot", "spot-1");
}

#[test]
fn one_command_changes_labels_and_check_refuses_what_a_reload_would() {
    let fleet = TestFleet::of(&["a"], "");
    let (token, port) = (invite(&fleet, "web-1 --label role=web --label canary=yes"), free_port().unwrap().to_string());
    fleet.wvm(&["join", &token, "--config", "web/wvm.toml", "--listen", &port]).code(0);
    let daemon = start(&fleet, "web", "web-1");
    let file = fleet.read("web/wvm.toml");
    for (old, new, why) in
        [("\"web\"", "\"db\"", "wvm label web-1"), (port.as_str(), "127.0.0.1:9", "only with a restart")]
    {
        fleet.write("web/wvm.toml", &file.replace(old, new));
        fleet.wvm(&["check", "web/wvm.toml"]).code(2).says(why);
    }
    fleet.write("web/wvm.toml", &file);

    fleet.wvm(&["label", "web-1", "cnary-"]).code(2).says("did you mean `canary`?");
    fleet.wvm(&["label", "web-1", "zone=b", "canary-"]).code(0);
    let labels = json!({"role": "web", "zone": "b"});
    wait_for("the labels", || fleet.member("web-1")["labels"] == labels);
    fleet.wvm(&["check", "web/wvm.toml"]).code(0).says("no longer count");
    drop(daemon);
    let _again = serve(&fleet.fleet.dir, "web/wvm.toml");
    wait_for("its restart", || fleet.wvm(&["grants", "--on", "zone=b"]).stdout.contains("web-1"));
}

#[test]
fn fragments_add_to_a_file_and_two_that_disagree_leave_the_host_as_it_was() {
    let fleet = TestFleet::of(&["a"], "");
    let command = |word: &str| format!("\u{feff}[adapters.exec.commands.say]\r\nargv = ['echo', '{word}']\r\n");
    fleet.write("a/wvm.d/10-say.toml", &command("first"));
    fleet.write("a/wvm.d/10-say.toml.dpkg-old", "not TOML");
    assert!(fleet.reload("a", |file| file));
    fleet.write("a/wvm.d/20-other.toml", &command("second"));
    fleet.wvm(&["check", "a/wvm.d/20-other.toml"]).code(2).says("10-say.toml and a/wvm.d/20-other.toml");
    signal(fleet.host("a").pid, Signal::HUP);
    wait_for("the refusal", || fleet.wvm(&["doctor"]).stdout.contains("20-other.toml"));
    fleet.wvm(&["call", "exec.run:say", "--on", "a"]).code(0).says("first");
}
