//! Gauges: how they spread, what they remember, and the ingest listener.

use serde_json::{Value, json};

use crate::harness::*;

/// Applies a gauge whose rule appends `text` to `data/log` on host `a`.
fn apply(fleet: &TestFleet, on: &str, rule: &str, text: &str) {
    let step = "[[step]]\nid = \"note\"\non = \"a\"\ncall = \"files.append:data/log\"\nwith = { text = \"${ params.text } \" }";
    fleet
        .write("note/worklet.toml", &format!("name = \"note\"\nparams = {{ text = {{ type = \"string\" }} }}\n{step}"));
    let rule = format!("[[rule]]\nid = \"r\"\ndispatch = \"note\"\nparams = {{ text = \"${{ {text} }}\" }}\n{rule}");
    fleet.write("gauge.toml", &format!("name = \"g\"\non = \"{on}\"\n{rule}"));
    fleet.wvm(&["apply", "gauge.toml"]).code(0);
}

fn alert(name: &str, status: &str) -> Value {
    json!({"status": status, "labels": {"name": name}, "fingerprint": name, "startsAt": "2030-01-01T00:00:00Z", "endsAt": "0001-01-01T00:00:00Z"})
}

fn on_host(fleet: &TestFleet, host: &str) -> Option<Value> {
    let listed = fleet.wvm(&["gauges", "--json"]).json();
    listed["gauges"][0]["hosts"].as_array()?.iter().find(|it| it["host"] == host).cloned()
}

fn events(fleet: &TestFleet, kind: &str) -> Vec<Value> {
    fleet.wvm(&["events", "--json", "--limit=10000", "--type", kind]).code(0).json()["events"]
        .as_array()
        .unwrap()
        .clone()
}

/// Waits for a probe to take a sample that began after this call.
fn await_samples(fleet: &TestFleet, host: &str) {
    let sampled = || on_host(fleet, host).map(|it| it["probes"]["p"]["sampled"].clone()).filter(Value::is_string);
    for _ in 0..2 {
        let last = sampled();
        wait_for("a sample", || sampled().is_some_and(|now| Some(now) != last));
    }
}

const FLAG: &str = "from = \"p\"\nwhen = \"event.data.text == 'bad'\"\ncooldown = \"1h\"\n[[probe]]\nid = \"p\"\ncall = \"files.read:data/flag\"\nevery = \"50ms\"";

#[test]
fn two_replicas_and_a_restart_make_one_run_of_one_alert() {
    let mut fleet = TestFleet::of(&["a"], "");
    apply(&fleet, "a", "from = \"alerts\"", "event.data.labels.name");
    let body =
        json!({"version": "4", "status": "firing", "alerts": [alert("one", "firing"), alert("old", "resolved")]});
    let replicas = std::thread::scope(|scope| {
        [1, 2].map(|_| scope.spawn(|| fleet.ingest("a", "POST /v1/alerts", &body))).map(|it| it.join().unwrap())
    });
    assert_eq!(fleet.first_run()["status"], "succeeded");
    fleet.kill("a");
    fleet.start("a");
    assert_eq!((replicas, fleet.ingest("a", "POST /v1/alerts", &body)), ([200, 200], 200));
    assert_eq!((fleet.runs().len(), fleet.read("a/data/log").as_str()), (1, "one "));

    let mut grafana = json!({"version": "1", "orgId": 1, "alerts": [alert("two", "firing")]});
    grafana["alerts"][0]["values"] = Value::Null;
    assert_eq!(fleet.ingest("a", "PUT /v1/alerts", &grafana), 200);
    wait_for("Grafana's alert", || fleet.read("a/data/log") == "one two ");
}

#[test]
fn a_storm_of_alerts_is_stored_whole_and_dispatched_within_the_breaker() {
    let fleet = TestFleet::of(&["a"], "");
    apply(&fleet, "a", "from = \"alerts\"\nbreaker = \"5/1h\"", "event.data.labels.name");
    let padded = |n: u32| {
        let mut alert = alert(&n.to_string(), "firing");
        alert["annotations"] = json!({"text": "x".repeat(450)});
        alert
    };
    assert_eq!(
        fleet.ingest(
            "a",
            "POST /v1/alerts",
            &json!({"truncatedAlerts": 7, "alerts": (0..5000).map(padded).collect::<Vec<_>>()})
        ),
        200
    );
    assert_eq!((events(&fleet, "wvm.alert").len(), fleet.runs().len()), (5000, 5));
    assert_eq!(events(&fleet, "wvm.alerts.truncated")[0]["data"]["truncatedAlerts"], 7);
    assert_eq!(events(&fleet, "wvm.rule.exhausted").len(), 1);
    fleet.wvm(&["gauges"]).says("breaker open");
}

#[test]
fn ingest_refuses_a_wrong_token_and_a_wrong_body() {
    let fleet = TestFleet::of(&["a"], "");
    for header in ["", "Authorization: Bearer wrong\r\n"] {
        assert_eq!(http(&fleet.host("a").ingest, "POST /v1/alerts", header, "{\"alerts\": []}").unwrap().0, 401);
    }
    assert_eq!(fleet.ingest("a", "POST /v1/alerts", &json!({"text": "hello"})), 400);
    assert_eq!(
        fleet.ingest(
            "a",
            "POST /v1/events",
            &json!({"specversion": "1.0", "id": "1", "source": "s", "type": "wvm.alert"})
        ),
        400
    );
    assert_eq!(fleet.ingest("a", "GET /v1/hosts", &json!({})), 404);
    assert_eq!(fleet.wvm(&["events", "--json"]).json()["events"], json!([]));
}

#[test]
fn events_dispatch_once_each_within_the_budget_and_stay_data() {
    let fleet = TestFleet::of(&["a", "b"], "");
    apply(&fleet, "b", "from = \"events\"\nwhen = \"event.type == 'go'\"\nbudget = \"2/1h\"", "event.data.text");
    let event = json!({"specversion": "1.0", "id": "1", "source": "ci", "type": "go", "data": {"text": "${ 1 + 1 }"}});
    assert_eq!([1, 2].map(|_| fleet.ingest("b", "POST /v1/events", &event)), [200, 200]);
    assert_eq!(fleet.first_run()["params"]["text"], "${ 1 + 1 }");
    for (host, kind, text) in
        [("a", "go", "elsewhere"), ("b", "other", "unasked"), ("b", "go", "second"), ("b", "go", "third")]
    {
        fleet.wvm(&["emit", kind, "--host", host, "--data", &json!({"text": text}).to_string()]).code(0);
    }
    assert_eq!(fleet.runs().len(), 2);
    wait_for("both runs", || fleet.read("a/data/log") == "${ 1 + 1 } second ");
    assert_eq!(events(&fleet, "wvm.rule.exhausted")[0]["data"]["limit"], "budget");
}

#[test]
fn a_tripped_rule_keeps_its_cooldown_through_reloads_a_restart_and_another_apply() {
    let mut fleet = TestFleet::of(&["a"], "");
    apply(&fleet, "a", FLAG, "event.host");
    has(
        &until("the probe to fail", || {
            on_host(&fleet, "a").map(|it| it["probes"]["p"]["unknown"].clone()).filter(Value::is_string)
        }),
        "No such file",
    );
    assert!(fleet.runs().is_empty());
    fleet.write("a/data/flag", "bad");
    assert_eq!(fleet.first_run()["status"], "succeeded");

    (0..5).for_each(|_| assert!(fleet.reload("a", |file| file)));
    fleet.kill("a");
    fleet.start("a");
    await_samples(&fleet, "a");
    apply(&fleet, "a", FLAG, "event.host");
    await_samples(&fleet, "a");
    assert_eq!((fleet.runs().len(), &on_host(&fleet, "a").unwrap()["rules"]["r"]["tripped"]), (1, &json!(1)));
}

#[test]
fn a_gauge_reaches_hosts_that_were_down_came_later_or_were_relabelled_and_can_be_removed() {
    let mut fleet = TestFleet::of(&["a", "down"], "");
    fleet.add("other", "fleet=other", "");
    fleet.start_all();
    fleet.kill("down");
    apply(&fleet, "fleet=test", FLAG, "event.host");
    assert!(on_host(&fleet, "other").is_none());
    fleet.add("later", "fleet=test", "");
    fleet.start_all();
    assert!(fleet.reload("other", |file| file.replace("fleet = \"other\"", "fleet = \"test\"")));
    for host in ["down", "later", "other"] {
        fleet.write(&format!("{host}/data/flag"), "bad");
        wait_for("its run", || fleet.read("a/data/log").contains(host));
    }

    fleet.kill("down");
    fleet.wvm(&["gauges", "remove", "g"]).code(0).says("down will hear of this");
    fleet.start("down");
    wait_for("the gauge to go", || fleet.wvm(&["gauges", "--json"]).json() == json!({"gauges": [], "unreachable": []}));
}

#[test]
fn a_followed_log_gives_each_line_once_across_a_restart() {
    let mut fleet = TestFleet::of(&["a"], "");
    fleet.write("a/data/app.log", "ERROR before\n");
    let rule = "from = \"p\"\nwhen = \"event.data.line.startsWith('ERROR')\"\n[[probe]]\nid = \"p\"\ncall = \"files.follow:data/app.log\"\nevery = \"50ms\"";
    apply(&fleet, "a", rule, "event.data.line");
    await_samples(&fleet, "a");
    let append = |fleet: &TestFleet, text: &str| {
        let mut log = std::fs::File::options().append(true).open(fleet.path("a/data/app.log")).unwrap();
        std::io::Write::write_all(&mut log, text.as_bytes()).unwrap();
    };
    append(&fleet, "fine\nERROR one\n");
    fleet.first_run();
    fleet.kill("a");
    append(&fleet, "ERROR two\n");
    fleet.start("a");
    await_samples(&fleet, "a");
    wait_for("both lines", || fleet.read("a/data/log") == "ERROR one ERROR two ");
    assert_eq!(fleet.runs().len(), 2);
}

#[test]
fn a_probe_may_not_make_a_change() {
    let fleet = TestFleet::of(&["a"], GATE);
    fleet.write("gauge.toml", "name = \"g\"\non = \"a\"\n[[probe]]\nid = \"p\"\ncall = \"service.restart:x\"");
    fleet.wvm(&["apply", "."]).code(2).says("a probe may only read");
    fleet.write("gauge.toml", "name = \"g\"\non = \"a\"\n[[probe]]\nid = \"p\"\ncall = \"exec.run:gate\"");
    fleet.wvm(&["apply", "."]).code(0);
    wait_for("the refusal", || fleet.wvm(&["gauges"]).stdout.contains("effect = \"read\""));
    assert_eq!(fleet.read("a/data/begun"), "");
}

#[test]
fn a_launch_that_is_refused_is_announced_once_and_does_not_feed_itself() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.write("worklet.toml", &format!("name = \"w\"\nparams = {{ n = {{ type = \"int\" }} }}\n{}", note("go", "a")));
    let rule = "[[rule]]\nid = \"r\"\nfrom = \"events\"\ndispatch = \".\"\nparams = { n = \"x${ event.id }\" }";
    fleet.write("gauge.toml", &format!("name = \"g\"\non = \"a\"\n{rule}"));
    fleet.wvm(&["apply", "."]).code(0);
    fleet.wvm(&["emit", "go"]).code(0);
    let [refused] = &events(&fleet, "wvm.rule.refused")[..] else { panic!("there is not exactly one") };
    has(&refused["data"]["error"], "not a whole number");
}
