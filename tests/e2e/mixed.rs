//! A fleet in the middle of an upgrade: `old` runs a released daemon, and `new` runs this one.
//!
//! `WVM_RELEASED=PATH cargo test --test e2e -- --ignored mixed`, with the path of a released `wvm`.

use std::process::Command;

use serde_json::json;

use crate::{harness::*, modules::new_module};

/// The hosts `new` and `old`, and the wrapper that starts a host as the released daemon.
fn start_both() -> (TestFleet, String) {
    let released = std::env::var("WVM_RELEASED").expect("set WVM_RELEASED to the path of a released wvm");
    let mut fleet = TestFleet::empty();
    fleet.add(
        "new",
        "fleet=test",
        "[policy]\nsigners = 'role:dev'\nallow = ['exec.run:*']\nprograms = ['/bin/echo']\n",
    );
    fleet.add("old", "fleet=test", "");
    fleet.start("new");
    // The wrapper is given this build's path first, and drops it.
    let as_released = format!("sh -c 'shift; exec {released} \"$@\"' sh");
    fleet.start_under("old", &as_released);
    assert_eq!(fleet.count("old", "PRAGMA user_version"), Some(2));
    wait_for("the two to meet", || {
        ["new", "old"]
            .iter()
            .all(|via| fleet.wvm(&["hosts", "--json", "--via", via]).stdout.matches("\"alive\": true").count() == 2)
    });
    (fleet, as_released)
}

#[test]
#[ignore = "it needs a released build"]
fn a_released_daemon_gives_modules_and_is_not_troubled_by_a_folder_or_a_host_that_dials_out() {
    let (mut fleet, _) = start_both();
    fleet.add("edge", "fleet=test", "");
    fleet.fleet.make_dial_out(2).unwrap();
    fleet.fleet.spawn(2, Command::new(WVM), Some(&fleet.path("lifeline"))).unwrap();
    wait_for("a relay", || fleet.member("edge")["address"] == format!("edge@{}", fleet.host("new").address));

    fleet.write("git/policy.toml", "name = 'p'\non = 'new'\nadapters.exec.commands.say.argv = ['/bin/echo', 'hello']");
    fleet.write("git/gauge.toml", "name = 'g'\non = '*'\n[[rule]]\nid = 'r'\nfrom = 'alerts'\nemit = 'e'");
    fleet.wvm(&["apply", "git", "--via", "old"]).code(2).says("runs wvm 0.1");
    fleet.wvm(&["apply", "git"]).code(0).says("2 added").says("old did not say");
    fleet.wvm(&["call", "exec.run:say", "--on", "new"]).code(0).says("hello");
    fleet.wvm(&["call", "host.facts", "--on", "*"]).code(0).says("3 ok");

    new_module(&fleet, 1);
    let run = fleet.run("[[step]]\nid = 's'\non = 'new'\nrun = '#echo'", &["--via", "old"]);
    assert_eq!(run["status"], "succeeded");
    assert!(!fleet.wvm(&["hosts", "--via", "old"]).code(0).stdout.contains("edge"));
    assert!(!fleet.log("old").contains("member is down") && !fleet.log("new").contains("member is down"));
}

#[test]
#[ignore = "it needs a released build"]
fn released_and_new_daemons_finish_runs_move_a_resident_and_spread_a_gauge() {
    let (mut fleet, as_released) = start_both();
    for via in ["new", "old"] {
        let tour = [undoable("one", "old"), undoable("two", "new"), note("all", "*") + "visit = 'all'\n"].concat();
        assert_eq!(fleet.run(&tour, &["--via", via])["status"], "succeeded");
        let failing = tour + "[[step]]\nid = 'fail'\non = 'old'\nrun = 'std#fail'\nwith.message = 'no'";
        let run = fleet.run(&failing, &["--via", via]);
        assert_eq!(trail(&run)[5..], ["two@new undone", "one@old undone"]);
    }

    fleet.launch(&listener("echo", "old", "call = 'host.facts'"));
    let resident = fleet.await_resident(|_| true);
    for host in ["new", "old"] {
        fleet.wvm(&["move", &resident, host]).code(0);
        assert_eq!(fleet.send("/services/echo", &json!({}))["name"], host);
    }

    for (via, other) in [("new", "old"), ("old", "new")] {
        let rule = format!(
            "id = 'r'\nfrom = 'events'\nwhen = \"event.type == '{via}'\"\nscope = 'fleet'\nemit = 'seen-{via}'"
        );
        fleet.write("gauge.toml", &format!("name = '{via}'\non = '*'\nhub = '{via}'\n[[rule]]\n{rule}"));
        fleet.wvm(&["apply", "gauge.toml", "--via", via]).code(0);
        fleet.emit(other, via, &json!({}));
        wait_for("the event to cross to the hub", || fleet.events(&format!("seen-{via}")).len() == 1);
        fleet.wvm(&["freeze", other, "--via", via]).code(0);
        fleet.wvm(&["doctor", "--via", other]).code(1).says("freeze");
        fleet.wvm(&["freeze", other, "--lift", "--via", via]).code(0);
    }

    // Each in turn is down while the other takes a cancellation, a gauge and a binding.
    for (away, via) in [("old", "new"), ("new", "old")] {
        let waiting = format!("[[step]]\nid = 's'\non = '{away}'\nrun = 'std#echo'\njacket.delay = '30m'");
        let run = fleet.run(&waiting, &["--via", via, "--detach"])["id"].as_str().unwrap().to_owned();
        let held = format!("SELECT count(*) FROM custody WHERE run = '{run}'");
        wait_for("the run to arrive", || fleet.count(away, &held) == Some(1));
        fleet.kill(away);
        fleet.wvm(&["cancel", &run, "--via", via, "--timeout", "1s"]).code(4).says("The cancellation is recorded");
        fleet.write(
            "gauge.toml",
            &format!("name = 'while-{away}'\non = '*'\n[[rule]]\nid = 'r'\nfrom = 'alerts'\nemit = 'e'"),
        );
        fleet.wvm(&["apply", "gauge.toml", "--via", via]);
        fleet.wvm(&["bind", &format!("/services/while-{away}"), "/hosts/new", "--via", via]);
        if away == "old" {
            fleet.start_under(away, &as_released)
        } else {
            fleet.start(away)
        }
        wait_for("the cancellation", || fleet.wvm(&["status", &run, "--via", away]).stdout.contains("cancelled"));
        let has = |table: &str, key: &str| {
            fleet.count(away, &format!("SELECT count(*) FROM {table} WHERE {key} LIKE '%while-{away}'")) == Some(1)
        };
        wait_for("the gauge and the binding", || has("gauges", "name") && has("bindings", "key"));
    }
    let findings = fleet.wvm(&["doctor", "--json"]).code(1).json()["findings"].clone();
    assert_eq!(findings.as_array().unwrap().len(), 1, "{findings}");
    has(&findings[0].to_string().into(), "finish the upgrade");
}
