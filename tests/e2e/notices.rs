//! The source `lifecycle`, and notices to a real Alertmanager and to stand-ins for Slack and PagerDuty.

use std::{
    collections::BTreeMap,
    fs,
    net::SocketAddr,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
};

use axum::{Json, Router, http::StatusCode, routing::post};
use parking_lot::Mutex;
use serde_json::{Value, json};
use wvm::local::free_port;

use crate::{harness::*, incidents::BROKEN, servers::serve};

const NEEDS_PERSON: &str = "from = 'lifecycle'\nwhen = \"event.type == 'wvm.incident.needs-person'\"\n";

/// Keeps the bodies that it has answered with 200.
struct Receiver {
    url: String,
    status: Arc<AtomicU16>,
    bodies: Arc<Mutex<Vec<Value>>>,
}

impl Receiver {
    fn start(fleet: &TestFleet) -> Self {
        let listener = fleet.runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let (status, bodies) = (Arc::new(AtomicU16::new(200)), Arc::<Mutex<Vec<Value>>>::default());
        let (its_status, its_bodies) = (status.clone(), bodies.clone());
        let take = async move |Json(body)| {
            let status = its_status.load(Ordering::Relaxed);
            its_bodies.lock().extend((status == 200).then_some(body));
            StatusCode::from_u16(status).unwrap()
        };
        fleet.runtime.spawn(axum::serve(listener, Router::new().route("/", post(take))).into_future());
        Self { url, status, bodies }
    }

    #[track_caller]
    fn await_bodies(&self, count: usize) -> Vec<Value> {
        until(&format!("{count} notices"), || Some(self.bodies.lock().clone()).filter(|it| it.len() >= count))
    }
}

/// Three hosts that may be the hub, and `x` and `y`. All have the endpoint `team`.
fn start_hosts(fleet: &mut TestFleet, endpoint: &str) {
    for (name, role) in [("a", "work"), ("x", "work"), ("y", "work"), ("o1", "ops"), ("o2", "ops"), ("o3", "ops")] {
        fleet.add(name, &format!("role={role}"), &format!("[adapters.http.endpoints]\nteam = {endpoint}"));
    }
    fleet.start_all();
}

fn kill_hub(fleet: &TestFleet) -> String {
    let hub = until("one hub", || {
        let listed = fleet.wvm(&["gauges", "--json"]).json();
        let gauge = listed["gauges"].as_array()?.iter().find(|it| it["name"] == "notices")?.clone();
        let hubs = Vec::from_iter(gauge["hosts"].as_array()?.iter().filter(|it| it["hub"] == true));
        (hubs.len() == 1).then(|| hubs[0]["host"].as_str().unwrap().to_owned())
    });
    fleet.kill(&hub);
    hub
}

fn start_alertmanager(fleet: &TestFleet) -> Option<(Guard, SocketAddr)> {
    let mut command = Command::new(program(&["prometheus-alertmanager", "alertmanager"])?);
    let api = free_port().unwrap();
    let config = json!({"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]});
    command.arg("--config.file").arg(fleet.write("alertmanager.yml", &config.to_string()));
    command.arg("--storage.path").arg(fleet.path("alertmanager"));
    Some((serve(command.args([&format!("--web.listen-address={api}"), "--cluster.listen-address="]), api), api))
}

fn each_need_raises_one_alert_and_resolves_it(kills_the_sender: bool) {
    let mut fleet = TestFleet::empty();
    let Some((_alertmanager, api)) = start_alertmanager(&fleet) else { return };
    start_hosts(&mut fleet, &format!("'http://{api}/api/v2/alerts'"));
    let active = || serde_json::from_str::<Vec<Value>>(&http(api, "GET /api/v2/alerts", "", "").unwrap().1).unwrap();
    let notify = "notify = { endpoint = 'team', format = 'alertmanager' }";
    fleet.apply(&format!("name = 'notices'\non = 'role=ops'\n[[rule]]\nid = 'page'\n{NEEDS_PERSON}{notify}"));

    fleet.write_failing();
    let rules = "rule = [\n{ id = 'failed', from = 'p', when = 'event.data.exists', dispatch = 'fails' },\n\
        { id = 'budget', from = 'events', when = \"event.type == 'bad'\", budget = '1/1d', emit = 'seen' },\n]";
    fleet.apply(&format!("name = 'g'\non = 'x'\n{BROKEN}{rules}"));
    let idle = |name: &str, keys: &str| {
        fleet.write(&format!("{name}.toml"), &format!("name = '{name}'\non = 'x'\n{keys}\n{BROKEN}"))
    };
    idle("sams", "");
    idle("lapses", "expires = '2s'");
    person(&fleet, "sam", "dev")(&["apply", "sams.toml"]).code(0);
    let stranded = fleet.launch(&(note("waits", "y") + "jacket.wake = 'never'"));
    fleet.await_waiting(&stranded, "never");

    let first_hub = kills_the_sender.then(|| kill_hub(&fleet));
    fleet.write("x/data/broken", "");
    fleet.emit("x", "bad", &json!({}));
    fleet.emit("x", "bad", &json!({}));
    let remains = fleet.run(&(note("one", "x") + "[[step]]\nid = 'look'\ncall = 'files.read:data/missing'"), &[]);
    let asks = fleet.launch(&(note("asks", "x") + "approval = { role = 'dev' }"));
    fleet.wvm(&["apply", "lapses.toml"]).code(0);
    fleet.wvm(&["revoke", "sam", "--operator"]).says("Revoked");
    fleet.kill("y");

    let expected = [
        ("failed, and will not be tried again", "wvm rerun ".to_owned()),
        ("the budget of 1/1d is spent", "wvm incidents show ".into()),
        ("has left changes behind", format!("wvm status {}", remains["id"].as_str().unwrap())),
        ("waits for approval", format!("wvm approve {asks}")),
        ("is in doubt", format!("wvm resolve {stranded}")),
        ("its signature ran out", "wvm apply ".into()),
        ("sam, who applied it, has been revoked", "wvm apply ".into()),
    ];
    let alerts = until("every alert", || Some(active()).filter(|alerts| alerts.len() >= expected.len()));
    let mut incidents = BTreeMap::new();
    for (text, command) in &expected {
        let alert =
            alerts.iter().map(|it| &it["annotations"]).find(|it| it["summary"].as_str().unwrap().contains(text));
        let alert = alert.unwrap_or_else(|| panic!("no alert says {text}: {alerts:#?}"));
        has(&alert["command"], command);
        incidents.insert(*text, alert["incident"].as_str().unwrap());
    }
    let sent = |fleet: &TestFleet| fleet.runs().iter().filter(|run| run["name"] == "notify").count();
    assert_eq!((alerts.len(), sent(&fleet)), (expected.len(), expected.len()));

    if let Some(hub) = first_hub {
        let marked = |it: &Value| it.to_string().contains("was sent");
        wait_for("the marks", || fleet.incidents(&["--needs-person"]).iter().all(marked));
        kill_hub(&fleet);
        fleet.start(&hub);
    }
    fs::remove_file(fleet.path("x/data/broken")).unwrap();
    for text in ["the budget of 1/1d is spent", "has left changes behind"] {
        fleet.wvm(&["incidents", "ack", incidents[text]]).code(0);
    }
    fleet.wvm(&["approve", &asks]).code(0);
    fleet.start("y");
    fleet.wvm(&["gauges", "remove", "lapses"]).code(0);
    fleet.wvm(&["apply", "sams.toml"]).code(0);
    wait_for("every alert to be resolved", || active().is_empty());
    // The hub that is dead has the runs of the first notices.
    assert_eq!(sent(&fleet), if kills_the_sender { 1 } else { 2 } * expected.len());
}

#[test]
fn each_way_of_needing_a_person_raises_one_alert_and_resolves_it() {
    each_need_raises_one_alert_and_resolves_it(false);
}

#[test]
fn the_same_holds_when_the_host_that_would_have_sent_it_is_killed() {
    each_need_raises_one_alert_and_resolves_it(true);
}

#[test]
fn a_page_that_dies_with_its_hub_is_sent_by_the_next_and_a_host_that_dies_is_told_of() {
    let mut fleet = TestFleet::empty();
    let receiver = Receiver::start(&fleet);
    fleet.write("key", "R0UT1NGKEY");
    let endpoint = format!("{{ url = '{}', fields.routing_key = '${{secret.pd}}' }}", receiver.url);
    start_hosts(&mut fleet, &(endpoint + "\n[secrets]\npd = { file = '../key' }"));
    let when = "event.type in ['wvm.incident.needs-person', 'wvm.host.down']";
    let notify = "notify = { endpoint = 'team', format = 'pagerduty', severity = 'error' }";
    fleet.apply(&format!(
        "name = 'notices'\non = 'role=ops'\n[[rule]]\nid = 'page'\nfrom = 'lifecycle'\nwhen = \"{when}\"\n{notify}"
    ));

    receiver.status.store(429, Ordering::Relaxed);
    let id = fleet.launch(&(note("asks", "x") + "approval = { role = 'dev' }"));
    fleet.await_incident("429", |it| it["kind"] == "notice" && it["needs_person"] == true);
    fleet.wvm(&["doctor"]).code(1).says("The notices of rule notices/page do not get through");
    let hub = kill_hub(&fleet);
    receiver.status.store(200, Ordering::Relaxed);

    let triggers = receiver.await_bodies(2);
    let about =
        |text: &str| triggers.iter().find(|it| it["payload"]["summary"].as_str().unwrap().contains(text)).unwrap();
    let (page, down) = (about(&format!("Run: wvm approve {id}")), about(&format!("Host {hub} is down")));
    assert_eq!(
        json!([page["routing_key"], page["event_action"], page["payload"]["severity"], down["payload"]["source"]]),
        json!(["R0UT1NGKEY", "trigger", "error", hub])
    );
    fleet.wvm(&["approve", &id]).code(0);
    let resolve = json!({"routing_key": "R0UT1NGKEY", "event_action": "resolve", "dedup_key": page["dedup_key"]});
    assert_eq!(receiver.await_bodies(3)[2], resolve);
    assert!(!fleet.wvm(&["audit", "--export"]).stdout.contains("R0UT1NGKEY"));

    // The hub comes back with its own page still unsent, which must not be the last word.
    fleet.start(&hub);
    wait_for("its notices", || fleet.runs().iter().all(|run| run["status"] == "succeeded"));
    for key in [&page["dedup_key"], &down["dedup_key"]] {
        let last = || receiver.bodies.lock().iter().rfind(|it| it["dedup_key"] == *key).cloned().unwrap();
        wait_for("the resolution to be the last word", || last()["event_action"] == "resolve");
    }
}

#[test]
fn a_storm_of_alerts_is_a_handful_of_notices_whose_text_stays_text() {
    let mut fleet = TestFleet::empty();
    let receiver = Receiver::start(&fleet);
    for name in ["a", "b"] {
        fleet.add(name, "fleet=test", &format!("[adapters.http.endpoints]\nteam = '{}'", receiver.url));
    }
    fleet.start_all();
    fleet.write_failing();
    fleet.apply(&format!("name = 'notices'\non = '*'\n[[rule]]\nid = 'tell'\n{NEEDS_PERSON}notify = {{ endpoint = 'team', format = 'slack' }}"));
    fleet.apply("name = 'g'\non = 'a'\nrule = [{ id = 'r', from = 'alerts', dispatch = 'fails' }]");

    let storm = |status: &str| {
        let alert =
            |number| json!({"status": status, "labels": {"alertname": "<!channel> & co", "n": format!("{number}")}});
        assert_eq!(fleet.ingest("a", "POST /v1/alerts", &json!({"alerts": Vec::from_iter((0..5000).map(alert))})), 200);
    };
    storm("firing");
    let needing =
        || fleet.wvm(&["incidents", "--needs-person", "--json", "--limit", "1"]).json()["summary"]["count"].take();
    // The breaker lets 100 repairs fail, and then there are the breaker's own incident and the storm's.
    wait_for("every failure", || needing() == 102);
    let texts = Vec::from_iter(receiver.await_bodies(6).iter().map(|it| it["text"].as_str().unwrap().to_owned()));
    assert!(texts.iter().any(|text| text.ends_with("Run: wvm incidents --needs-person")), "{texts:#?}");
    assert!(texts.iter().any(|text| text.contains("&lt;!channel&gt; &amp; co")), "{texts:#?}");
    let whole = fleet.wvm(&["incidents", "--needs-person", "--json", "--limit", "200"]);
    whole.says("further ones get no incident of their own");

    storm("resolved");
    wait_for("only the breaker and the storm to be left", || needing() == 2);
    assert!(receiver.await_bodies(10).len() <= 11);
}

#[test]
fn a_notice_that_is_refused_is_not_repeated_and_causes_no_other() {
    let mut fleet = TestFleet::empty();
    let receiver = Receiver::start(&fleet);
    receiver.status.store(400, Ordering::Relaxed);
    fleet.add("a", "fleet=test", &format!("[adapters.http.endpoints]\nteam = '{}'", receiver.url));
    fleet.start_all();
    let all = "[[rule]]\nid = 'all'\nfrom = 'lifecycle'\nnotify = { endpoint = 'team', format = 'slack' }\n";
    let count = "[[rule]]\nid = 'count'\nfrom = 'lifecycle'\nemit = { type = 'saw', data = '${ event.type }' }\n";
    let released = "[[rule]]\nid = 'released'\nfrom = 'events'\nwhen = \"event.type != 'saw'\"\nemit = 'wrong'";
    fleet.apply(&format!("name = 'notices'\non = 'a'\n{all}{count}{released}"));

    fleet.run(&note("one", "a"), &[]);
    fleet.await_incident("400", |it| it["kind"] == "notice");
    let notice = until("the notice to fail", || fleet.runs().into_iter().find(|run| run["status"] == "failed"));
    assert_eq!(notice["trail"][0]["attempts"], 1);
    // Whatever the failure would have caused comes before the event of a later run.
    fleet.run(&note("two", "a"), &[]);
    let seen = until("the second event", || Some(fleet.events("saw")).filter(|events| events.len() >= 2));
    assert!(seen.iter().all(|event| event["data"] == "wvm.run.ended"), "{seen:#?}");
    assert!(fleet.runs().len() <= 4 && fleet.events("wrong").is_empty());

    fleet.write(
        "gauge.toml",
        &format!("name = 'g'\non = 'a'\n{all}when = \"event.type == 'wvm.incident.needs_person'\""),
    );
    fleet.wvm(&["check", "gauge.toml"]).code(2).says("did you mean `wvm.incident.needs-person`");
    // A released gauge may have a probe of that name.
    fleet.write("gauge.toml", &format!("name = 'g'\non = 'a'\n{}{all}", BROKEN.replace("'p'", "'lifecycle'")));
    fleet.wvm(&["apply", "gauge.toml"]).code(0);
    fleet.await_incident("Rule g/all tripped on a", |_| true);
}
