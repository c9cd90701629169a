//! Who may do what, and for how long: roles, freezes, revocation and the renewal of certificates.

use std::{fs, os::unix::fs::PermissionsExt as _};

use serde_json::{Value, json};
use wvm_fleet::{Credentials, Enrolment, clock, new_key};
use wvm_types::{Span, Time};

use crate::harness::*;

const WATCHER: &str = "name = \"g\"\non = \"a\"\nprobe = [{ id = \"p\", call = \"host.facts\", every = \"50ms\" }]";

fn grant_to_all(fleet: &TestFleet, host: &str, role: &str) {
    assert!(fleet.reload(host, |file| file + &format!("\n[[grant]]\nto = \"role:{role}\"\nallow = [\"*\"]\n")));
}

fn listed(fleet: &TestFleet, via: &str, host: &str) -> Option<Value> {
    let hosts = fleet.wvm(&["hosts", "--json", "--via", via]).code(0).json();
    hosts["hosts"].as_array().unwrap().iter().find(|it| it["name"] == host).cloned()
}

/// Puts in the place of an identity one that has this long left. Gives its end.
fn backdate(fleet: &TestFleet, dir: &str, left: Span) -> Time {
    let who = Enrolment::from(&*Credentials::load(&fleet.path(dir)).unwrap().signer.identity);
    let old = fleet.fleet.authority().unwrap().enrol(&who, new_key(), clock::now() + left - Span::days(730)).unwrap();
    old.save(&fleet.path(dir)).unwrap();
    old.signer.identity.not_after
}

/// Leaves a host that has not been started without the CA's key.
fn disempower(fleet: &TestFleet, host: &str) {
    let file = format!("{host}/wvm.toml");
    fleet.write(&file, &fleet.read(&file).replace("authority =", "# authority ="));
}

#[test]
fn roles_part_viewing_running_approving_and_administering() {
    let fleet = TestFleet::of(&["a"], "");
    let [viewer, runner, approver] = ["viewer", "runner", "approver"].map(|role| person(&fleet, role, role));
    ["viewer", "runner", "approver"].iter().for_each(|role| grant_to_all(&fleet, "a", role));
    fleet.write("w.toml", &format!("name = \"w\"\n{}approval = {{ role = \"approver\" }}", note("one", "a")));
    fleet.write("gauge.toml", WATCHER);
    let id = runner(&["run", "w.toml", "--detach", "--json"]).code(0).json()["id"].as_str().unwrap().to_owned();
    fleet.await_status(&id, "waiting");

    for onlooker in [&viewer, &approver] {
        onlooker(&["status", &id]).says("waiting");
        for order in [&["run", "w.toml"][..], &["cancel", &id], &["apply", "gauge.toml"], &["emit", "x"], &["freeze"]] {
            onlooker(order).code(2).says("takes the role `runner`");
        }
    }
    viewer(&["approve", &id]).code(2).says("takes the role `approver`");
    runner(&["approve", &id]).code(2).says("takes the role `approver`");
    for order in [&["invite", "x"][..], &["revoke", "viewer", "--operator"]] {
        runner(order).code(2).says("takes the role `admin`");
    }
    approver(&["approve", &id]).code(0);
    assert_eq!(fleet.finish(&id)["status"], "succeeded");
}

#[test]
fn a_freeze_holds_changes_across_a_restart_while_reads_and_probes_go_on() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    fleet.apply(WATCHER);
    {
        let runner = person(&fleet, "sam", "runner");
        runner(&["freeze", "--reason", "the audit"]).code(0);
        runner(&["freeze", "--lift"]).code(2).says("takes the role `admin`");
    }
    let id = fleet.launch(&note("one", "b"));
    fleet.await_waiting(&id, "sam's freeze of the fleet: the audit");
    assert_eq!(fleet.call("host.facts", "")["outcome"], "ok");
    fleet.await_samples("a");
    fleet.kill("b");
    fleet.start("b");
    fleet.await_parked("b", 1);
    assert_eq!(fleet.read("b/data/log"), "");
    fleet.wvm(&["doctor"]).code(1).says("sam froze it");

    fleet.wvm(&["freeze", "a"]).code(0);
    fleet.wvm(&["freeze", "--lift"]).code(0);
    assert_eq!(trail(&fleet.finish(&id)), ["one@b ok"]);
    let id = fleet.launch(&note("two", "a"));
    fleet.await_waiting(&id, "dev's freeze of a");
    fleet.wvm(&["freeze", "b", "--lift"]).code(2).says("there is no freeze of b");
    fleet.wvm(&["freeze", "c"]).code(2).says("no host called c");
    fleet.wvm(&["freeze", "a", "--lift"]).code(0);
    assert_eq!(trail(&fleet.finish(&id)), ["two@a ok"]);
}

#[test]
fn a_revoked_operators_runs_gauges_and_connections_end_and_a_host_that_was_away_learns_of_it() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    fleet.write("gauge.toml", WATCHER);
    let wait = "jacket = { wake = { event = \"go\" } }";
    fleet.write("w.toml", &format!("name = \"w\"\n{}{}{wait}", note("one", "a"), note("two", "a")));
    fleet.kill("b");
    {
        let sam = person(&fleet, "sam", "dev");
        sam(&["apply", "gauge.toml"]);
        let id = sam(&["run", "w.toml", "--detach", "--json"]).code(0).json()["id"].as_str().unwrap().to_owned();
        fleet.await_parked("a", 1);
        let mut tail = fleet.command(&["events", "--follow", "--via", "a"]);
        let mut tail = Guard::spawn(tail.env("WVM_HOME", fleet.path("sam")));

        fleet.wvm(&["revoke", "dev", "--operator"]).code(2).says("that is you");
        fleet.wvm(&["revoke", "sam", "--operator"]).code(4).says("Gauge g was theirs");
        sam(&["hosts"]).code(2).says("revoked");
        assert!(!until("the tail to be cut off", || tail.0.try_wait().unwrap()).success());
        let run = fleet.finish(&id);
        has(&run["error"], "revoked");
        assert_eq!(fleet.read("a/data/log"), "one ");
        assert_eq!(fleet.wvm(&["gauges", "--json"]).json()["gauges"], json!([]));
    }
    fleet.start("b");
    let mut as_sam = fleet.command(&["hosts", "--via", &fleet.host("b").address]);
    wait_for("b to hear", || wvm(as_sam.env("WVM_HOME", fleet.path("sam"))).stderr.contains("revoked"));
    fleet.wvm(&["revoke"]).code(0).says("sam");
}

#[test]
fn a_revoked_host_is_shut_out_for_good() {
    let mut fleet = TestFleet::of(&["a", "b", "c"], "");
    let visit_all = || trail(&fleet.run(&(note("hi", "*") + "visit = \"each\""), &["--via", "a"]));
    assert_eq!(visit_all().len(), 3);
    fleet.wvm(&["revoke", "c"]).code(0);
    assert_eq!(visit_all(), ["hi@a ok", "hi@b ok"]);
    fleet.kill("a");
    fleet.start("a");
    assert_eq!((listed(&fleet, "a", "c"), listed(&fleet, "b", "c")), (None, None));

    // Nobody has told it, so it still takes a launch. No other host takes the run from it.
    let via = fleet.host("c").address.clone();
    let run = fleet.run(&format!("expires = \"3s\"\n{}", note("late", "a")), &["--via", &via, "--detach"]);
    fleet.wvm(&["status", run["id"].as_str().unwrap(), "--wait", "--via", &via]).code(1);
    assert_eq!(fleet.read("a/data/log"), "hi hi ");
}

#[test]
fn the_certificates_of_a_host_and_an_operator_renew_themselves_with_no_restart() {
    let mut fleet = TestFleet::empty();
    ["a", "b"].iter().for_each(|name| fleet.add(name, "fleet=test", ""));
    disempower(&fleet, "b");
    ["b/state/identity", "operator"].iter().for_each(|dir| _ = backdate(&fleet, dir, Span::days(100)));
    fleet.start_all();
    let is_fresh = |end: Time| end > clock::now() + Span::days(700);
    wait_for("the others to see the new one", || {
        is_fresh(listed(&fleet, "a", "b").unwrap()["certificate_expires"].as_str().unwrap().parse().unwrap())
    });
    for dir in ["b/state/identity", "operator"] {
        assert!(is_fresh(Credentials::load(&fleet.path(dir)).unwrap().signer.identity.not_after), "{dir}");
    }
    assert_eq!(trail(&fleet.run(&(note("one", "b") + &note("two", "a")), &[])), ["one@b ok", "two@a ok"]);
    assert_eq!(fleet.log("b").matches("serving as").count(), 1);
}

#[test]
fn a_certificate_left_to_expire_is_named_with_its_date_and_its_hosts_worklets_are_kept() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    let id =
        fleet.launch(&format!("{}jacket = {{ wake = {{ event = \"go\" }} }}\n{}", note("one", "b"), note("two", "a")));
    fleet.await_parked("b", 1);
    fleet.kill("b");
    disempower(&fleet, "b");
    let end = backdate(&fleet, "b/state/identity", Span::ZERO);
    wait_for("its end", || clock::now() > end + Span::seconds(1));
    fleet.wvm(&["serve", "--config", "b/wvm.toml"]).code(2).says(&end.to_string());
    fleet.wvm(&["doctor", "--config", "b/wvm.toml"]).code(1).says(&end.to_string());

    let token = fleet.wvm(&["invite", "b", "--label", "fleet=test"]).code(0).stdout.clone();
    fleet.wvm(&["join", token.trim(), "--config", "b/wvm.toml"]).code(0);
    fleet.start("b");
    fleet.emit("b", "go", &json!({}));
    assert_eq!(trail(&fleet.finish(&id)), ["one@b ok", "two@a ok"]);
}

#[test]
fn a_key_that_others_can_read_is_not_used() {
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", "");
    for (key, command) in
        [("operator/key.pem", &["hosts"][..]), ("a/state/identity/key.pem", &["serve", "--config", "a/wvm.toml"])]
    {
        fs::set_permissions(fleet.path(key), fs::Permissions::from_mode(0o644)).unwrap();
        fleet.wvm(command).code(2).says("chmod");
    }
}
