//! Rules on real daemons: their actions, silences, and what keeps them from storms.

use serde_json::json;

use crate::{harness::*, servers::Nginx};

#[test]
fn a_slow_service_is_restarted_once_and_one_that_never_recovers_is_escalated_once() {
    let mut fleet = TestFleet::empty();
    let Some(pager) = Nginx::start(&fleet, "a", "return 204;") else { return };
    fleet.add("a", "fleet=test", &format!("[adapters.http.endpoints]\npager = \"http://{}\"\n{GATE}", pager.address));
    fleet.start_all();
    fleet.write("repair.toml", &format!("name = \"repair\"\n{}", gate("a")));
    fleet.write("a/data/state", "down");
    fleet.apply(
        r#"name = "g"
on = "a"
probe = [{ id = "p", call = "files.read:data/state", every = "50ms" }]
[[rule]]
id = "r"
from = "p"
when = "event.data.text == 'down'"
cooldown = "100ms"
budget = "3/1h"
dispatch = "repair.toml"
on_recovery = { notify = { endpoint = "pager", path = "/well" } }
on_exhausted = { notify = { endpoint = "pager", path = "/page" } }"#,
    );
    let count = |file: &str, text: &str| fleet.read(file).matches(text).count();
    wait_for("the repair", || count("a/data/begun", "\n") == 1);
    (0..3).for_each(|_| fleet.await_samples("a"));
    fleet.write("a/data/state", "up");
    wait_for("the recovery", || count("a/nginx/access.log", "POST /well") == 1);
    assert_eq!(count("a/data/begun", "\n"), 1);

    fleet.write("a/data/go", "");
    fleet.write("a/data/state", "down");
    wait_for("the escalation", || count("a/nginx/access.log", "POST /page") > 0);
    (0..3).for_each(|_| fleet.await_samples("a"));
    assert_eq!((count("a/data/begun", "\n"), count("a/nginx/access.log", "POST /page")), (3, 1));
}

#[test]
fn a_silence_holds_one_key_back_through_a_restart_until_it_is_lifted_and_a_shadow_only_records() {
    let mut fleet = TestFleet::of(&["a"], "");
    fleet.apply(
        r#"name = "g"
on = "a"
[[rule]]
id = "r"
from = "events"
when = "event.type == 'go'"
key = "event.data"
dispatch = "note"
params = { text = "${ key }" }
[[rule]]
id = "trial"
from = "events"
when = "event.type == 'go'"
shadow = true
dispatch = "note"
params = { text = "never" }"#,
    );
    fleet.wvm(&["silence", "g/rr"]).code(2).says("`r`?");
    fleet.wvm(&["silence", "g/r", "--key", "x", "--for", "5 min"]).code(0);
    fleet.kill("a");
    fleet.start("a");
    ["x", "y"].into_iter().for_each(|key| fleet.emit("a", "go", &json!(key)));
    wait_for("the other key's run", || fleet.read("a/data/log") == "y ");
    fleet.wvm(&["gauges"]).says("silenced for x until").says("in shadow");
    fleet.wvm(&["silence", "g/r", "--key", "x", "--lift"]).code(0);
    fleet.emit("a", "go", &json!("x"));
    wait_for("the key's run", || fleet.read("a/data/log") == "y x ");
    let recorded = fleet.events("wvm.rule.shadow");
    assert_eq!((recorded.len(), fleet.runs().len()), (3, 2));
    assert_eq!(recorded[0]["data"]["actions"], json!([{"dispatch": "note", "params": {"text": "never"}}]));
}

#[test]
fn a_repair_that_causes_its_own_trigger_stops_at_the_bound() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let step = "[[step]]\nid = \"s\"\non = \"b\"\nrun = \"std#emit\"\nwith = { type = \"broken\" }";
    fleet.write("repair.toml", &format!("name = \"repair\"\n{step}"));
    fleet.apply("name = \"g\"\non = \"*\"\nrule = [{ id = \"r\", from = \"events\", when = \"event.type == 'broken'\", dispatch = \"repair.toml\" }]");
    fleet.emit("a", "broken", &json!({}));
    has(&until("the refusal", || fleet.events("wvm.rule.refused").pop())["data"]["error"], "max_chain");
    assert_eq!(fleet.runs().len(), 4);
}

#[test]
fn hosts_that_receive_the_same_alerts_cause_one_run_for_each() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    fleet.apply(r#"name = "g"
on = "*"
rule = [{ id = "r", from = "alerts", dispatch = "note", params = { text = "${ key }" }, on_recovery = { emit = "well" } }]"#);
    let body = |status: &str| {
        let alert = |n: u8| json!({"status": status, "fingerprint": n.to_string(), "startsAt": "2030-01-01T00:00:00Z"});
        json!({"alerts": (0..8).map(alert).collect::<Vec<_>>()})
    };
    let (firing, fleet) = (&body("firing"), &fleet);
    let answers = std::thread::scope(|scope| {
        ["a", "b", "c"]
            .map(|host| scope.spawn(move || fleet.ingest(host, "POST /v1/alerts", firing)))
            .map(|it| it.join().unwrap())
    });
    assert_eq!((answers, fleet.ingest("b", "POST /v1/alerts", &body("resolved"))), ([200; 3], 200));
    wait_for("each owner to hear of the end", || fleet.events("well").len() == 8);
    assert_eq!(fleet.runs().len(), 8);
}

#[test]
fn a_run_names_all_the_events_that_caused_it() {
    let fleet = TestFleet::of(&["a", "b"], "");
    fleet.apply(
        r#"name = "g"
on = "*"
[[rule]]
id = "r"
from = "events"
scope = "fleet"
key = "event.data"
sequence = [{ when = "event.type == 'deployed'" }, { when = "event.type == 'crashed'", within = "5m" }]
dispatch = "note"
params = { text = "${ events[0].host }-${ events[1].host }" }"#,
    );
    fleet.emit("b", "deployed", &json!("api"));
    let hub = fleet.hubs().remove(0);
    wait_for("the first step", || fleet.node(&hub, "sequence").unwrap()["held"] == 1);
    fleet.emit("a", "crashed", &json!("api"));
    let run = fleet.first_run();
    assert_eq!(fleet.read("a/data/log"), "b-a ");
    let cited = run["cause"]["events"].as_array().unwrap().iter().map(|it| it["id"].clone());
    assert!(cited.eq(["deployed", "crashed"].map(|kind| fleet.events(kind)[0]["id"].clone())));
}
