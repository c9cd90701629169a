//! Streams on real daemons: hubs, subscribers, grants and custom operators.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn follow(fleet: &TestFleet, name: &str, args: &[&str]) -> Follower {
    Follower::start(fleet, name, &[&["events", "--follow"], args].concat())
}

#[test]
fn the_hub_moves_when_it_dies_and_its_stand_in_misses_it() {
    let fleet = TestFleet::of(&["b", "c", "d"], "");
    fleet.apply(
        r#"name = "g"
on = "*"
probe = [{ id = "p", call = "host.facts", every = "200ms" }]
rule = [{ id = "quiet", from = "p", scope = "fleet", missing = "8s", emit = "host.quiet" }]"#,
    );
    let [hub] = &fleet.hubs()[..] else { panic!("there is not exactly one hub") };
    fleet.kill(hub);
    let missed = until("the dead hub to be missed", || {
        fleet.events("host.quiet").into_iter().find(|it| it["data"]["key"] == *hub)
    });
    assert_eq!(fleet.hubs(), [missed["host"].as_str().unwrap()]);
    for name in ["b", "c", "d"].into_iter().filter(|name| name != hub) {
        wait_for("nothing to wait for the dead", || {
            fleet.graph(name)["links"][hub]["waiting"].as_u64().unwrap_or_default() == 0
        });
    }
}

#[test]
fn subscribers_share_a_filter_at_the_source_and_an_event_crosses_once() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let wanted = ["--from", "events", "--when", "event.data > 1"];
    let mut followers = ["one", "two"].map(|name| follow(&fleet, name, &wanted));
    (0..4).for_each(|n| fleet.emit("b", "n", &json!(n)));
    followers.iter_mut().for_each(|it| assert_eq!([it.next(), it.next()], [2, 3]));
    let filter = fleet.node("b", "when").unwrap();
    assert_eq!([&filter["taken"], &filter["given"]], [4, 2]);
    wait_for("two crossings", || fleet.graph("b")["links"]["a"]["sent"] == 2);
    drop(followers);
    wait_for("the filter to be collected", || fleet.node("b", "when").is_none());
}

#[test]
fn a_new_subscriber_gets_the_state_and_then_what_comes() {
    let fleet = TestFleet::of(&["a", "b"], "");
    fleet.apply(
        "name = \"g\"\non = \"b\"\nstream = [{ id = \"version\", from = \"events\", changes = \"event.data\" }]",
    );
    fleet.emit("b", "running", &json!("v1"));
    assert_eq!(fleet.current("g/version")["value"], "v1");
    let mut follower = follow(&fleet, "follower", &["--once", "--from", "g/version"]);
    fleet.emit("b", "running", &json!("v2"));
    assert_eq!([follower.next()["value"].take(), follower.next()["value"].take()], ["v1", "v2"]);
    fleet.wvm(&["events", "--once", "--from", "g/verison"]).code(2).says("`g/version`?");
}

#[test]
fn a_subscriber_that_does_not_read_stalls_nothing_and_is_told_what_it_lost() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.apply("name = \"g\"\non = \"a\"\nrule = [{ id = \"r\", from = \"events\", when = \"event.type == 'last'\", dispatch = \"note\", params = { text = \"done\" } }]");
    let mut follower = follow(&fleet, "follower", &["--type", "big"]);
    signal(follower.process.0.id(), Signal::STOP);
    let event = |n: u32| json!({"specversion": "1.0", "id": n.to_string(), "source": "s", "type": "big", "data": {"n": n, "pad": "x".repeat(60_000)}});
    assert_eq!(fleet.ingest("a", "POST /v1/events", &(0..100).map(event).collect()), 200);
    fleet.emit("a", "last", &json!({}));
    signal(follower.process.0.id(), Signal::CONT);
    let read = std::iter::repeat_with(|| follower.next()).take_while(|data| data["n"] != 99).count() + 1;
    assert!(read < 100 && fleet.read("follower").contains(&format!("{} events were dropped", 100 - read)), "{read}");
    assert_eq!(fleet.first_run()["status"], "succeeded");
}

#[test]
fn a_topic_takes_a_grant_to_publish_and_to_subscribe() {
    let grant = "[[grant]]\nto = \"role:auditor\"\nallow = [\"events.subscribe:audit\"]";
    let fleet = TestFleet::of(&["a"], &format!("[adapters.events.topics]\naudit = 'audit\\..*'\n{grant}"));
    let (auditor, guest) = (person(&fleet, "kim", "auditor"), person(&fleet, "sam", "guest"));
    fleet.write("spy.toml", "name = \"spy\"\non = \"a\"\nstream = [{ id = \"s\", from = \"events\", when = \"event.type == 'audit.login'\", time = \"event.data\" }]\nrule = [{ id = \"r\", from = \"events\", when = \"event.type == 'audit.login'\", emit = \"leak\" }]");
    guest(&["apply", "spy.toml"]).code(0);
    auditor(&["emit", "audit.login"]).code(2).says("events.publish:audit");
    guest(&["emit", "open"]).code(0);
    fleet.emit("a", "audit.login", &json!("secret"));
    assert!(!guest(&["graph"]).stdout.contains("secret"));
    auditor(&["events"]).says("audit.login");
    let seen = guest(&["events", "--json"]).json();
    assert!(seen["events"].as_array().unwrap().iter().map(|it| &it["type"]).eq(["open"]));
    guest(&["gauges"]).says("events.subscribe:audit");
}

#[test]
fn a_custom_operator_keeps_its_state_across_a_restart_and_a_panic_loses_only_its_batch() {
    let Some(module) = build(&in_repository("agents/misbehave")) else { return };
    let mut fleet = TestFleet::of(&["a"], "");
    std::fs::copy(module, fleet.path("junctions.wasm")).unwrap();
    fleet.apply(r##"name = "g"
on = "a"
stream = [{ id = "total", from = "events", run = "#total" }]
rule = [{ id = "r", from = "total", when = "event.data >= 10", dispatch = "note", params = { text = "${ string(event.data) }" } }]"##);
    fleet.emit("a", "n", &json!(4));
    wait_for("the first total", || fleet.current("g/total")["total"] == 4);
    fleet.kill("a");
    fleet.start("a");
    fleet.emit("a", "n", &json!("many"));
    has(&until("the panic", || Some(fleet.node("a", "run")?["error"].take()).filter(Value::is_string)), "not a number");
    fleet.emit("a", "n", &json!(7));
    wait_for("the run", || fleet.read("a/data/log") == "11 ");
}

#[test]
fn a_healthy_window_is_saved_only_with_another_commit_or_at_a_stop() {
    let fleet = TestFleet::of(&["a"], "");
    let gauge = r#"name = "g"
on = "*"
probe = [{ id = "p", call = "host.facts", every = "100ms" }]
stream = [{ id = "w", from = "p", window = "1d", aggregate = { n = "count()" } }]
rule = [{ id = "r", from = "w", when = "event.data.n < 1.0", emit = "quiet" }]"#;
    fleet.apply(gauge);
    let taken = || fleet.node("a", "window").unwrap()["taken"].as_u64().unwrap();
    let await_more = || {
        let before = taken();
        wait_for("more samples", || taken() > before + 3);
        before + 3
    };
    let saved = || {
        let sql = "SELECT coalesce(max(CAST(json AS TEXT) ->> '$.figures[0][0]'), 0) FROM gauge_state WHERE row = '=a'";
        u64::from(fleet.count("a", sql).unwrap())
    };
    let seen = await_more();
    assert!(saved() < seen);
    fleet.emit("a", "anything", &json!({}));
    assert!(saved() >= seen);

    // The samples that wait go with their gauge.
    await_more();
    fleet.wvm(&["gauges", "remove", "g"]).code(0);
    fleet.emit("a", "anything", &json!({}));
    assert_eq!(saved(), 0);

    fleet.apply(gauge);
    let seen = await_more();
    assert!(saved() < seen);
    signal(fleet.host("a").pid, Signal::TERM);
    fleet.await_exit("a");
    assert!(saved() >= seen);
}
