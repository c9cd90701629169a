//! `wvm apply FOLDER`, and the denials that `apply`, `plan` and `doctor` foresee.

use std::fs;

use serde_json::Value;

use crate::harness::*;

fn gauge(name: &str) -> String {
    format!("name = '{name}'\non = '*'\n[[rule]]\nid = 'r'\nfrom = 'alerts'\ndispatch = '../note'\n")
}

fn write_worklet(fleet: &TestFleet, folder: &str, step: &str) {
    fleet.write(&format!("{folder}/note/worklet.toml"), &format!("name = 'note'\n{step}"));
}

/// Each gauge's name, with when it was applied.
fn applied(fleet: &TestFleet) -> Vec<(String, Value)> {
    let listed = fleet.wvm(&["gauges", "--json"]).code(0).json();
    let pair = |it: &Value| (it["name"].as_str().unwrap().to_owned(), it["applied"].clone());
    listed["gauges"].as_array().unwrap().iter().map(pair).collect()
}

fn names(fleet: &TestFleet) -> Vec<String> {
    applied(fleet).into_iter().map(|(name, _)| name).collect()
}

#[test]
fn a_folder_is_checked_whole_and_only_what_differs_is_applied() {
    let fleet = TestFleet::of(&["a", "b"], "");
    write_worklet(&fleet, "git", &note("s", "a"));
    fleet.write("git/gauges/first.toml", &gauge("first"));
    fleet.write("git/gauges/quiet.toml", "name = 'quiet'\non = '*'\n[[rule]]\nid = 'r'\nfrom = 'alerts'\nemit = 'e'");
    fleet.write("git/order/schema.toml", "name = 'order'\nuris = ['urn:order']");
    fleet.write("git/.github/broken.toml", "[");
    fleet.write("git/netlify.toml", "[build]");
    for (text, why) in [(gauge("wrong").replace("from", "form"), "z.toml"), (gauge("first"), "are both gauge first")] {
        fleet.write("git/gauges/z.toml", &text);
        fleet.wvm(&["apply", "git"]).code(2).says(why);
    }
    fs::remove_file(fleet.path("git/gauges/z.toml")).unwrap();
    let viewer = person(&fleet, "ci", "viewer");
    viewer(&["apply", "git", "--dry-run"]).code(1).says("+ gauge first").says("3 to add");
    assert_eq!(names(&fleet), [""; 0]);

    fleet.wvm(&["apply", "git"]).code(0).says("3 added").says("netlify.toml is left out");
    let before = applied(&fleet);
    viewer(&["apply", "git", "--dry-run"]).code(0).says("3 unchanged");
    fleet.write("git/gauges/first.toml", &format!("\u{feff}# A comment\r\n{}", gauge("first").replace('\n', "\r\n")));
    fleet.wvm(&["apply", "git"]).code(0).says("0 added, 0 changed");
    assert_eq!(applied(&fleet), before);

    write_worklet(&fleet, "git", &note("s", "b"));
    viewer(&["apply", "git", "--dry-run"]).code(1).says("~ gauge first").says(r#"worklet.r.step.s.on: "a" → "b""#);
    fleet.wvm(&["apply", "git"]).code(0).says("1 changed");
    let after = applied(&fleet);
    assert!(after[0] != before[0] && after[1] == before[1], "{before:?} became {after:?}");
}

#[test]
fn pruning_removes_only_what_that_folder_applied() {
    let fleet = TestFleet::of(&["a"], "");
    let file = |folder: &str, name: &str| format!("{folder}/gauges/{name}.toml");
    for folder in ["ours/fleet", "theirs/fleet", "hand"] {
        write_worklet(&fleet, folder, &note("s", "a"));
    }
    fleet.write("ours/fleet/fleet.toml", "name = 'ours'");
    for name in ["gone", "kept", "moved", "replaced"] {
        fleet.write(&file("ours/fleet", name), &gauge(name));
    }
    fleet.wvm(&["apply", "ours/fleet"]).code(0);
    for name in ["moved", "other"] {
        fleet.write(&file("theirs/fleet", name), &gauge(name));
    }
    fleet.wvm(&["apply", "theirs/fleet", "--prune"]).code(0).says("0 removed");
    fleet.write(&file("ours/fleet", "kept"), &gauge("kept").replace("'*'", "'a'"));
    fleet.wvm(&["apply", "ours/fleet"]).code(0).says("1 changed");
    fleet.write(&file("hand", "replaced"), &gauge("replaced").replace("'*'", "'a'"));
    fleet.wvm(&["apply", &file("hand", "replaced")]).code(0);

    fs::rename(fleet.path("ours"), fleet.path("checkout")).unwrap();
    for name in ["gone", "moved", "replaced"] {
        fs::remove_file(fleet.path(&file("checkout/fleet", name))).unwrap();
    }
    fleet.wvm(&["apply", "checkout/fleet"]).code(0).says("gauge gone  is no longer in the folder");
    fleet.wvm(&["apply", "checkout/fleet", "--prune", "--dry-run"]).code(1).says("1 to remove");
    fleet.wvm(&["apply", "checkout/fleet", "--prune"]).code(0).says("- gauge gone");
    assert_eq!(names(&fleet), ["kept", "moved", "other", "replaced"]);
    fs::remove_file(fleet.path(&file("theirs/fleet", "moved"))).unwrap();
    fleet.wvm(&["apply", "theirs/fleet", "--prune"]).code(0).says("1 removed");
    assert_eq!(names(&fleet), ["kept", "other", "replaced"]);

    fs::remove_file(fleet.path(&file("checkout/fleet", "kept"))).unwrap();
    for removed in ["1 removed", "0 removed"] {
        fleet.wvm(&["apply", "checkout/fleet", "--prune"]).code(0).says(removed);
    }
}

#[test]
fn a_repair_that_its_hosts_would_deny_is_reported_before_it_is_needed() {
    let fix = "[adapters.exec.commands.fix]\nargv = ['true']\n";
    let mut fleet = TestFleet::empty();
    fleet.add("web-1", "role=web", fix);
    fleet.add("web-2", "role=web", "");
    fleet.add("lb", "role=lb", "");
    fleet.start_all();
    let step = "[[step]]\nid = 'fix'\non = '${ params.host }'\ncall = 'exec.run:fix'\n";
    write_worklet(&fleet, "git", &format!("params.host.type = 'host'\n{step}"));
    fleet.write("git/g/gauge.toml", &(gauge("g").replace("'*'", "'role=web'") + "params.host = '${ event.host }'"));
    let denial = "step note/fix would be denied on web-2: `exec.run:fix`: this host has no `fix`";
    fleet.wvm(&["plan", "git/note", "-p", "host=web-1"]).code(0);
    fleet.wvm(&["plan", "git/note", "-p", "host=web-2"]).code(1).says(denial);
    for args in [&["apply", "git/g"][..], &["apply", "git"], &["apply", "git", "--dry-run"], &["doctor"]] {
        fleet.wvm(args).code(1).says(denial);
    }
    assert!(fleet.reload("web-2", |file| file + fix));
    fleet.wvm(&["doctor"]).code(0);

    let token = fleet.wvm(&["invite", "sam", "--operator", "--role", "approver", "--role", "runner", "--role", "web"]);
    let sam = |args: &[&str]| wvm(fleet.command(args).env("WVM_HOME", fleet.path("sam")));
    sam(&["join", token.stdout.trim()]).code(0);
    sam(&["plan", "git/note", "-p", "host=web-1"]).code(1).says("web-1 does not grant `exec.run:fix`");
    sam(&["call", "exec.run:fix", "--on", "lb"]).code(1).says("has no `fix`").says("to = \"role:web\"");
    sam(&["grants"]).code(0).says("web-1, web-2 (2)").says("nothing").says("exec.commands: fix");
}
