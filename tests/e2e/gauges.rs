//! Gauges: how they spread, what they remember, and the ingest listener.

use serde_json::{Value, json};

use crate::harness::*;

/// Applies a gauge whose rule appends `text` to `data/log` on host `a`.
fn apply(fleet: &TestFleet, on: &str, rule: &str, text: &str) {
    let rule = format!("[[rule]]\nid = \"r\"\ndispatch = \"note\"\nparams = {{ text = \"${{ {text} }}\" }}\n{rule}");
    fleet.apply(&format!("name = \"g\"\non = \"{on}\"\n{rule}"));
}

fn alert(name: &str, status: &str) -> Value {
    json!({"status": status, "labels": {"name": name}, "fingerprint": name, "startsAt": "2030-01-01T00:00:00Z", "endsAt": "0001-01-01T00:00:00Z"})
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
    assert_eq!((fleet.events("wvm.alert").len(), fleet.runs().len()), (5000, 5));
    assert_eq!(fleet.events("wvm.alerts.truncated")[0]["data"]["truncatedAlerts"], 7);
    assert_eq!(fleet.events("wvm.rule.exhausted").len(), 1);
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
fn grafana_may_sign_its_webhook_and_cloudevents_may_come_in_headers() {
    let fleet = TestFleet::of(&["a"], "");
    let (host, body) = (fleet.host("a"), json!({"version": "1", "alerts": [alert("one", "firing")]}).to_string());
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, host.ingest_token.as_bytes());
    let signature: String =
        ring::hmac::sign(&key, body.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let post = |line, headers: &str, body: &str| http(&host.ingest, line, headers, body).unwrap().0;
    let signed = format!("X-Grafana-Alerting-Signature: {signature}\r\n");
    assert_eq!([&body.replace("one", "two"), &body].map(|body| post("POST /v1/alerts", &signed, body)), [401, 200]);
    assert_eq!(fleet.events("wvm.alert").len(), 1);

    let binary =
        "ce-specversion: 1.0\r\nce-id: \"%2525\"\r\nce-source: ci\r\nce-type: built\r\nContent-Type: text/plain\r\n";
    assert_eq!(post("POST /v1/events", &format!("Authorization: Bearer {}\r\n{binary}", host.ingest_token), "ok"), 200);
    assert_eq!(["id", "data"].map(|field| fleet.events("built")[0][field].clone()), ["%25", "ok"]);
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
    wait_for("both runs", || fleet.read("a/data/log") == "${ 1 + 1 } second ");
    assert_eq!(fleet.runs().len(), 2);
    assert_eq!(fleet.events("wvm.rule.exhausted")[0]["data"]["limit"], "budget");
}

#[test]
fn a_tripped_rule_keeps_its_cooldown_through_reloads_a_restart_and_another_apply() {
    let mut fleet = TestFleet::of(&["a"], "");
    apply(&fleet, "a", FLAG, "event.host");
    has(
        &until("the probe to fail", || {
            fleet.gauge_on("a").map(|it| it["probes"]["p"]["unknown"].clone()).filter(Value::is_string)
        }),
        "No such file",
    );
    assert!(fleet.runs().is_empty());
    fleet.write("a/data/flag", "bad");
    assert_eq!(fleet.first_run()["status"], "succeeded");

    (0..5).for_each(|_| assert!(fleet.reload("a", |file| file)));
    fleet.kill("a");
    fleet.start("a");
    fleet.await_samples("a");
    apply(&fleet, "a", FLAG, "event.host");
    fleet.await_samples("a");
    assert_eq!((fleet.runs().len(), &fleet.gauge_on("a").unwrap()["rules"]["r"]["tripped"]), (1, &json!(1)));
}

#[test]
fn a_gauge_reaches_hosts_that_were_down_came_later_or_were_relabelled_and_can_be_removed() {
    let mut fleet = TestFleet::of(&["a", "down"], "");
    fleet.add("other", "fleet=other", "");
    fleet.start_all();
    fleet.kill("down");
    apply(&fleet, "fleet=test", FLAG, "event.host");
    assert!(fleet.gauge_on("other").is_none());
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
    fleet.await_samples("a");
    fleet.append("a/data/app.log", "fine\nERROR one\n");
    fleet.first_run();
    fleet.kill("a");
    fleet.append("a/data/app.log", "ERROR two\n");
    fleet.start("a");
    fleet.await_samples("a");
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
    let [refused] = &fleet.events("wvm.rule.refused")[..] else { panic!("there is not exactly one") };
    has(&refused["data"]["error"], "not a whole number");
}
