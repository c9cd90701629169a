//! `wvm call`, a step's whole output, and parameters that are selectors.

use serde_json::json;

use crate::harness::*;

fn web_fleet(adapters: &str) -> TestFleet {
    let mut fleet = TestFleet::empty();
    for (name, label) in [("lb", "role=lb"), ("web-1", "role=web"), ("web-2", "role=web"), ("web-3", "role=web")] {
        fleet.add(name, label, adapters);
    }
    fleet.start_all();
    fleet
}

#[test]
fn a_call_prints_whole_answers_by_host_and_folds_those_that_are_alike() {
    let fleet = web_fleet("[adapters.exec.commands.show]\nargv = ['cat', 'text']\ncwd = 'data'\neffect = 'read'\n");
    let long = String::from_iter((1..=300).map(|line| format!("line\t{line}\n")));
    for (host, text) in [("web-1", long.as_str()), ("web-2", "odd \u{1b}[2J one\n"), ("web-3", &long)] {
        fleet.write(&format!("{host}/data/text"), text);
    }
    let call = |rest: &[&str]| fleet.wvm(&[&["call", "exec.run:show", "--on"], rest].concat());
    let printed = call(&["role=web"]);
    printed.code(0).says("web-1, web-3 (2)  ok\n  line\t1\n").says("  line\t300\nweb-2  ok\n  odd \\u{1b}[2J one\n");
    call(&["*"]).code(1).says("lb  failed").says("No such file").says("3 ok, 1 failed");
    call(&["role=db"]).code(2).says("no host matches `role=db`");
    call(&["web1"]).code(2).says("did you mean `web-1`?");
    fleet.wvm(&["call", "exec.rnu:show", "--on", "lb"]).code(2).says("did you mean `run`?");

    let run = call(&["role=web", "--json"]).code(0).json();
    let id = run["id"].as_str().unwrap();
    fleet.wvm(&["status", id, "--output", "call"]).code(0).says("line\t300");
    fleet.wvm(&["status", id, "--output", "cal"]).code(2).says("did you mean `call`?");

    fleet.kill("web-1");
    wait_for("gossip to notice", || fleet.member("web-1")["alive"] == false);
    call(&["role=web"]).code(1).says("web-1  unreachable");
    let with = json!({"text": "${ 1 + 1 } $${ x"}).to_string();
    let append = ["call", "files.append:data/log", "--on", "role=web", "--limit", "1", "--with", &with];
    fleet.wvm(&[&append[..], &["--dry-run"]].concat()).code(0).says("would change: files.append:data/log");
    fleet.wvm(&append).code(0).says("1 ok, 0 failed, of 3 that match");
    assert_eq!(["web-2", "web-3"].map(|host| fleet.read(&format!("{host}/data/log"))), ["${ 1 + 1 } $${ x", ""]);
    fleet.wvm(&["audit"]).code(0).says("files.append:data/log");
}

#[test]
fn a_selector_parameter_finds_hosts_only_within_its_bound() {
    let fleet = web_fleet("");
    let step = note("s", "${ params.hosts }") + "visit = 'each'\n";
    let worklet = format!("params.hosts = {{ type = 'selector', within = 'role=web' }}\n{step}");
    let visited = |hosts: &str| trail(&fleet.run(&worklet, &["-p", &format!("hosts={hosts}")]));
    assert_eq!(visited("*"), ["s@web-1 ok", "s@web-2 ok", "s@web-3 ok"]);
    assert_eq!(visited("web-2"), ["s@web-2 ok"]);
    for outside in ["role=lb", "lb"] {
        assert_eq!(visited(outside), ["s@- unreachable"]);
    }
    fleet.wvm(&["plan", "worklet.toml", "-p", "hosts=role!=db"]).code(0).says("web-1, web-2, web-3");
    fleet.wvm(&["run", "worklet.toml", "-p", "hosts=role="]).code(2).says("parameter `hosts`");
    for (old, new, why) in
        [(", within = 'role=web'", "", "bound a `selector`"), ("\"${ params", "\"web-${ params", "stands alone")]
    {
        fleet.write("worklet.toml", &format!("name = 'w'\n{}", worklet.replace(old, new)));
        fleet.wvm(&["check", "worklet.toml"]).code(2).says(why);
    }
}
