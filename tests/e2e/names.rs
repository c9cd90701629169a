//! The name tree: lookups, aliases, exports, and what follows a name.

use serde_json::json;

use crate::harness::*;

fn databases() -> TestFleet {
    let mut fleet = TestFleet::empty();
    [("a", "role=app"), ("b", "role=db"), ("c", "role=db")]
        .into_iter()
        .for_each(|(name, label)| fleet.add(name, label, ""));
    fleet.start_all();
    fleet
}

/// The host of each thing that a query finds.
fn hosts(fleet: &TestFleet, query: &str, via: &str) -> String {
    let listed = fleet.wvm(&["ls", query, "--json", "--via", &fleet.host(via).address]);
    let names = serde_json::from_str::<serde_json::Value>(&listed.stdout).unwrap_or_default()["names"].take();
    names.as_array().into_iter().flatten().filter_map(|it| it["host"].as_str()).collect()
}

#[test]
fn names_find_hosts_and_one_that_finds_nothing_says_which_part_failed() {
    let fleet = databases();
    fleet.wvm(&["bind", "/db/all", "/hosts/*(role=db)"]).code(0);
    assert_eq!(
        ["/hosts/*(role!=db)", "/labels/role/db/*", "/db/..."].map(|query| hosts(&fleet, query, "b")),
        ["a", "bc", "bc"]
    );
    let run = fleet.run(&(note("each", "/db/all") + "visit = \"all\""), &[]);
    assert_eq!((trail(&run).len(), fleet.read("c/data/log").as_str()), (2, "each "));
    fleet.wvm(&["plan", "worklet.toml"]).says("b, c");

    fleet.wvm(&["ls", "/db/al/x"]).code(2).says("/db has no `al`").says("`all`");
    has(&fleet.run(&note("s", "/db/all(role=web)"), &[])["error"], "there is all(role=db)");
    has(&fleet.run(&(note("s", "/db/all") + "within = \"role=app\""), &[])["error"], "not within `role=app`");
    fleet.wvm(&["bind", "/x", "/y"]).code(0);
    fleet.wvm(&["bind", "/y", "/x"]).code(0).says("loop: /y → /x → /y");
    fleet.wvm(&["bind", "/hosts/z", "/x"]).code(2).says("filled by the daemon");
    fleet.wvm(&["unbind", "/db"]).code(2).says("no alias");
    fleet.wvm(&["unbind", "/db/all"]).code(0);
    fleet.wvm(&["ls", "/db"]).code(2).says("/ has no `db`");
}

#[test]
fn an_export_goes_with_its_host_and_no_other_lookup_is_touched() {
    let mut fleet = databases();
    for name in ["a", "b"] {
        assert!(fleet.reload(name, |file| format!(
            "export = [{{ name = \"/services/cache\", attributes = {{ port = \"6379\" }} }}]\n{file}"
        )));
    }
    fleet.wvm(&["bind", "/primary", "/hosts/b", "--via", "a"]).code(0);
    wait_for("both exports", || hosts(&fleet, "/services/cache(port=6379)", "c") == "ab");
    let near = note("s", "/services/cache") + "prefer = { near = \"role\" }";
    assert_eq!(trail(&fleet.run(&near, &["--via", "c"])), ["s@b ok"]);

    let mut watch = Follower::spawn(&fleet, "watch", &["ls", "--watch", "/services/*", "--via", "c"]);
    assert!([watch.line(), watch.line()].iter().all(|line| line.starts_with("+ /services/cache")));
    fleet.kill("a");
    assert_eq!([hosts(&fleet, "/primary", "b"), hosts(&fleet, "/primary", "c")], ["b", "b"]);
    assert!(watch.line().starts_with("- /services/cache  service  a"));
    fleet.wvm(&["bind", "/primary", "/hosts/c", "--via", &fleet.host("b").address]).code(0).says("not in effect on a");
    fleet.start("a");
    assert!(watch.line().starts_with("+ /services/cache  service  a"));
    wait_for("the host to catch up", || hosts(&fleet, "/primary", "a") == "c");
}

#[test]
fn a_host_heeds_only_the_bindings_that_it_grants() {
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", "[[grant]]\nto = \"role:dba\"\nallow = [\"names.bind:db\"]");
    fleet.add("b", "fleet=test", "");
    fleet.start_all();
    let dba = person(&fleet, "kim", "dba");
    fleet.wvm(&["bind", "/db/primary", "/hosts/a"]).code(0);
    dba(&["bind", "/web", "/hosts/b", "--via", "a"]).code(2).says("names.bind:web");
    dba(&["bind", "/db/primary", "/hosts/b", "--via", "a"]).code(0).says("not in effect on b");
    assert_eq!(["a", "b"].map(|via| hosts(&fleet, "/db/primary", via)), ["b", "a"]);
    fleet.write("w.toml", &format!("name = \"w\"\n{}", listener("web", "a", "run = \"std#echo\"")));
    dba(&["run", "w.toml"]).says("names.bind:services/web");
}

#[test]
fn a_step_binds_late_or_early_and_a_jacket_waits_for_a_name() {
    let fleet = databases();
    fleet.wvm(&["bind", "/primary", "/hosts/a"]).code(0);
    let manifest = [
        &note("wait", "a"),
        "jacket.bound = { name = \"/primary\", to = \"role=db\" }\n",
        &note("late", "/primary"),
        &note("early", "/primary"),
        "bind = \"early\"",
    ];
    let id = fleet.launch(&manifest.concat());
    fleet.await_waiting(&id, "/primary to be bound to role=db");
    fleet.await_parked("a", 1);
    fleet.wvm(&["bind", "/primary", "/hosts/c"]).code(0);
    assert_eq!(trail(&fleet.finish(&id)), ["wait@a ok", "late@c ok", "early@a ok"]);
    fleet.write("w.toml", &format!("name = \"w\"\n{}bind = \"early\"", note("s", "/nowhere")));
    fleet.wvm(&["run", "w.toml"]).code(2).says("binds early: / has no `nowhere`");
}

#[test]
fn a_stream_drives_an_alias_and_a_directory_and_their_readers_rebind() {
    let fleet = databases();
    fleet.apply(
        r#"name = "db"
on = "role=db"
[[stream]]
id = "health"
from = "events"
when = "event.type == 'beat'"
[[stream]]
id = "primary"
from = "events"
when = "event.type == 'promoted'"
bind = { name = "/db/primary", to = "/hosts/${ event.host }" }
[[stream]]
id = "shards"
from = "events"
when = "event.type == 'serves'"
bind = { name = "/db/shards/${ event.data }", to = "/hosts/${ event.host }", lasts = "4s" }"#,
    );
    fleet.apply(
        r#"name = "reader"
on = "a"
rule = [{ id = "r", from = "/db/primary/streams/health", dispatch = "note", params = { text = "${ event.data }" } }]"#,
    );
    let mut follower =
        Follower::start(&fleet, "follower", &["events", "--follow", "--from", "/db/primary/streams/health"]);
    for (primary, other, log) in [("b", "c", "b "), ("c", "b", "b c ")] {
        fleet.emit(primary, "promoted", &json!({}));
        wait_for("both to rebind", || {
            fleet.node(primary, "to operator").is_some() && fleet.node(other, "to operator").is_none()
        });
        [other, primary].into_iter().for_each(|host| fleet.emit(host, "beat", &json!(host)));
        assert_eq!(follower.next(), primary);
        wait_for("the rule", || fleet.read("a/data/log") == log);
    }

    [("b", "*"), ("b", "one"), ("c", "two")]
        .into_iter()
        .for_each(|(host, shard)| fleet.emit(host, "serves", &json!(shard)));
    wait_for("the directory", || hosts(&fleet, "/db/shards/*", "a") == "bc");
    fleet.wvm(&["gauges"]).says("cannot be a level of a name");
    wait_for("the leases to end", || hosts(&fleet, "/db/shards/*", "a").is_empty());
    fleet.wvm(&["gauges", "remove", "db"]).code(0);
    fleet.wvm(&["ls", "/db/primary"]).code(2);
}
