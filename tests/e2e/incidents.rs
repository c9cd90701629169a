//! Incidents: what is recorded, what needs a person, and the commands that show it.

use serde_json::{Value, json};

use crate::harness::*;

/// A probe that trips while `data/broken` is there.
pub const BROKEN: &str = "probe = [{ id = 'p', call = 'files.stat:data/broken', every = '50ms' }]\n";

impl TestFleet {
    pub fn incidents(&self, args: &[&str]) -> Vec<Value> {
        self.wvm(&[&["incidents", "--json"], args].concat()).code(0).json()["incidents"].as_array().unwrap().clone()
    }

    /// Waits for an incident whose JSON has this text and that passes a test.
    #[track_caller]
    pub fn await_incident(&self, text: &str, test: impl Fn(&Value) -> bool) -> Value {
        let is_it = |it: &Value| it.to_string().contains(text) && test(it);
        until(&format!("an incident with {text}"), || self.incidents(&[]).into_iter().find(is_it))
    }

    fn show_incident(&self, incident: &Value) -> Output {
        self.wvm(&["incidents", "show", incident["id"].as_str().unwrap()])
    }

    /// Writes a worklet whose only step fails, having changed nothing.
    pub fn write_failing(&self) {
        self.write("fails/worklet.toml", "name = 'fails'\n[[step]]\nid = 'look'\ncall = 'files.read:data/missing'");
    }
}

fn kinds(incident: &Value) -> Vec<&str> {
    incident["timeline"].as_array().unwrap().iter().map(|entry| entry["kind"].as_str().unwrap()).collect()
}

fn is_closed(incident: &Value) -> bool {
    !incident["closed"].is_null()
}

#[test]
fn a_repair_is_one_incident_that_outlives_its_host_with_the_audit_log() {
    let mut fleet = TestFleet::empty();
    fleet.write("key", "hunter2hunter2");
    for name in ["a", "b", "web"] {
        fleet.add(name, "fleet=test", "[secrets]\nkey = { file = '../key' }");
    }
    fleet.start_all();
    let steps = "[[step]]\nid = 'say'\ncall = 'files.append:data/log'\nwith.text = '${ run.id } hunter2hunter2'\n\
        [[step]]\nid = 'mend'\ncall = 'files.remove:data/broken'";
    fleet.write("mend/worklet.toml", &format!("name = 'mend'\n{steps}"));
    fleet.apply(&format!(
        "name = 'g'\non = 'web'\n{BROKEN}rule = [{{ id = 'r', from = 'p', when = 'event.data.exists', for = '300ms', dispatch = 'mend' }}]"
    ));
    fleet.wvm(&["check", "gauge.toml"]).code(0).says("a repair that fails is not tried again");
    fleet.await_samples("web");
    fleet.wvm(&["incidents"]).code(0).says("No incidents.");

    fleet.write("web/data/broken", "");
    let incident = fleet.await_incident("mend", is_closed);
    let mut story = kinds(&incident);
    story[3..].sort();
    assert_eq!(story, ["tripped", "held", "dispatched", "recovered", "succeeded"]);
    assert_eq!(incident["summary"], "Rule g/r tripped on web: `event.data.exists` is true");
    assert_eq!((&incident["hosts"], &incident["timeline"][0]["sample"]["exists"]), (&json!(["web"]), &json!(true)));
    assert!(incident["repaired_alone"] == true && incident["ms_to_repair"].as_i64() >= Some(300), "{incident}");
    let run = incident["runs"][0].as_str().unwrap();
    assert_eq!(fleet.read("web/data/log"), format!("{run} hunter2hunter2"));

    let copied = "SELECT count(*) FROM audit_copies WHERE outcome NOTNULL";
    wait_for("the copies", || ["a", "b"].iter().all(|host| fleet.count(host, copied) == Some(2)));
    assert_eq!(fleet.wvm(&["audit", "--export"]).code(0).stdout.lines().count(), 2);
    fleet.kill("web");
    fleet.wvm(&["incidents", "--host", "web", "--since", "1h"]).says("1 repaired alone").says("may be incomplete");
    fleet.await_incident("Host web is down", |it| it["needs_person"] == false);
    fleet.wvm(&["revoke", "web"]).code(0);
    fleet.await_incident("web has been revoked", is_closed);
    let exported = fleet.wvm(&["audit", "--export", "--host", "web"]);
    let changes =
        Vec::from_iter(exported.code(0).stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!((changes.len(), &changes[1]["args"]), (2, &json!({"text": format!("{run} [secret key]")})));
}

#[test]
fn an_incident_alone_says_why_there_was_no_repair() {
    let command = "[adapters.exec.commands.undefined]\nargv = ['true']\n";
    let fleet = TestFleet::of(&["a", "b"], command);
    fleet.write("denied/worklet.toml", "name = 'denied'\n[[step]]\nid = 'restart'\ncall = 'exec.run:undefined'");
    let rule =
        |id: &str, keys: &str| format!("[[rule]]\nid = '{id}'\nfrom = 'p'\nwhen = 'event.data.exists'\n{keys}\n");
    let note = "dispatch = 'note'\nparams.text = 'x'";
    let rules = [
        rule("silenced", note),
        rule("cooling", &format!("cooldown = '1h'\n{note}")),
        rule("spent", &format!("cooldown = '10ms'\nbudget = '1/1d'\n{note}")),
        rule("refused", "dispatch = 'denied'"),
    ];
    fleet.apply(&format!("name = 'g'\non = 'b'\n{BROKEN}{}", rules.concat()));
    assert!(fleet.reload("b", |file| file.replace(command, "")));
    fleet.await_samples("b");
    fleet.wvm(&["silence", "g/silenced", "--key", "c"]).code(0).says("matches nothing").says("b");
    let silenced = fleet.wvm(&["silence", "g/silenced", "--key", "b", "--reason", "disk swap"]);
    assert_eq!(silenced.code(0).stderr, "");

    fleet.write("b/data/broken", "");
    for (why, needs_person) in [
        ("held by a silence of dev until", false),
        (": disk swap", false),
        ("held by its cooldown of 1h", false),
        ("the budget of 1/1d is spent", true),
        ("exec.run:undefined", true),
    ] {
        fleet.show_incident(&fleet.await_incident(why, |it| it["needs_person"] == needs_person)).code(0).says(why);
    }
    fleet.wvm(&["doctor"]).code(1).says("it needs a person").says("wvm rerun");
    let denied = fleet.await_incident("exec.run:undefined", |_| true);
    fleet.wvm(&["incidents", "ack", denied["id"].as_str().unwrap(), "--note", "on it"]).code(0).says("It is open");
    fleet.show_incident(&denied).says("dev acknowledged it: on it");

    fleet.wvm(&["probes", "deactivate", "g/p"]).code(0);
    fleet.wvm(&["doctor"]).code(1).says("probe p is turned off on b");
    std::fs::remove_file(fleet.path("b/data/broken")).unwrap();
    fleet.wvm(&["probes", "activate", "g/p"]).code(0);
    wait_for("all to close", || fleet.incidents(&["--open"]).is_empty());
    assert!(fleet.reload("b", |file| file + command));
    fleet.wvm(&["doctor"]).code(0);

    // The same trouble a second time is an incident of its own.
    fleet.write("b/data/broken", "");
    wait_for("four more", || fleet.incidents(&[]).len() == 8);
    fleet.wvm(&["gauges", "remove", "g"]).code(0);
    wait_for("the removal to close them", || fleet.incidents(&["--open"]).is_empty());
}

#[test]
fn an_incident_names_its_hosts_whatever_the_key_is() {
    let fleet = TestFleet::of(&["a", "db-3"], "");
    fleet.apply(
        r#"name = "g"
on = "*"
rule = [
  { id = "alert", from = "alerts", emit = "x" },
  { id = "constant", from = "events", when = "event.type == 'slow'", key = "'all'", scope = "fleet", emit = "y" },
  { id = "own", from = "events", when = "event.type == 'full'", summary = "${ event.data.mount } is full", emit = "z" },
]"#,
    );
    let labels = json!({"alertname": "DiskFull", "instance": "db-3.example.com:9100"});
    let alert = json!({"status": "firing", "labels": labels, "annotations": {"summary": "98% \u{1b}[2Jused"}});
    assert_eq!(fleet.ingest("a", "POST /v1/alerts", &json!({"alerts": [alert]})), 200);
    fleet.emit("db-3", "slow", &json!({}));
    fleet.emit("db-3", "full", &json!({"mount": "/var"}));
    for summary in [
        r"DiskFull is firing on db-3: 98% \u{1b}[2Jused (rule g/alert)",
        "Rule g/constant tripped on db-3: `event.type == 'slow'` is true",
        "/var is full",
    ] {
        assert_eq!(fleet.await_incident("", |it| it["summary"] == summary)["hosts"], json!(["db-3"]));
    }
    assert!(fleet.incidents(&["--host", "a"]).is_empty());
    fleet.wvm(&["incidents", "--host", "db3"]).code(2).says("did you mean `db-3`");
    fleet.wvm(&["incidents", "show", "0123456789ab"]).code(2).says("no incident");
}

#[test]
fn changes_that_remain_need_a_person_however_many_runs_follow_and_runs_can_be_found() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let failed = fleet.run(&(note("one", "b") + "[[step]]\nid = 'look'\ncall = 'files.read:data/missing'"), &[]);
    for _ in 0..3 {
        fleet.run(&note("fine", "a"), &[]);
    }
    let incident = fleet.await_incident("`one` on b may remain", |it| it["needs_person"] == true);
    assert_eq!((&incident["hosts"], fleet.incidents(&[]).len()), (&json!(["b"]), 1));

    let found = |args: &[&str]| fleet.wvm(&[&["runs", "--json"], args].concat()).code(0).json();
    let count = |args: &[&str]| found(args)["runs"].as_array().unwrap().len();
    assert_eq!(found(&["--status", "failed,expired"])["runs"][0]["id"], failed["id"]);
    assert_eq!([count(&["--host", "b"]), count(&["--name", "es"]), count(&["--name", "x"])], [1, 4, 0]);
    assert_eq!([count(&["--since", "1h"]), count(&["--since", "2999-01-01T00:00:00Z"])], [4, 0]);
    let next = found(&["--status", "succeeded", "--limit", "2"])["next"].take();
    assert_eq!(count(&["--status", "succeeded", "--before", next.as_str().unwrap()]), 1);
    fleet.wvm(&["runs", "--status", "broken"]).code(2).says("rolled-back");

    fleet.wvm(&["incidents", "ack", incident["id"].as_str().unwrap(), "--via", "b"]).code(0).says("It is closed");
    wait_for("the other host to hear", || fleet.incidents(&["--open", "--via", "a"]).is_empty());
}

#[test]
fn a_repair_whose_only_host_dies_needs_a_person_until_that_is_back() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    fleet.write("slow/worklet.toml", &format!("name = 'slow'\n{}jacket.wake = 'go'", note("one", "b")));
    fleet.apply("name = 'g'\non = 'b'\nrule = [{ id = 'r', from = 'events', when = \"event.type == 'bad'\", dispatch = 'slow' }]");
    fleet.emit("b", "bad", &json!({}));
    wait_for("a to hear of it", || !fleet.incidents(&["--via", "a"]).is_empty());
    fleet.kill("b");
    fleet.await_incident("no other host knows how far", |it| it["needs_person"] == true);
    fleet.start("b");
    fleet.await_incident("no other host knows how far", |it| it["needs_person"] == false && !is_closed(it));
    fleet.emit("b", "go", &json!({}));
    fleet.await_incident("ended as succeeded", is_closed);
}

#[test]
fn the_command_of_a_page_ends_its_need_and_a_late_acknowledgement_changes_nothing() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.write_failing();
    fleet.apply("name = 'g'\non = 'a'\nrule = [{ id = 'r', from = 'events', when = \"event.type == 'bad'\", dispatch = 'fails' }]");
    fleet.emit("a", "bad", &json!({}));
    let incident = fleet.await_incident("wvm rerun", |_| true);
    let command = Vec::from_iter(incident["needs"][0]["command"].as_str().unwrap().split(' ').skip(1));
    fleet.wvm(&command).code(1);
    fleet.await_incident("dev ran", |it| it["needs_person"] == true);

    fleet.write("a/data/missing", "");
    fleet.wvm(&command).code(0);
    let closed = fleet.await_incident("ended as succeeded", is_closed);
    assert_eq!(closed["repaired_alone"], false);
    fleet.wvm(&["incidents", "ack", closed["id"].as_str().unwrap()]).code(0);
    assert_eq!(fleet.incidents(&[]), [closed]);
}

#[test]
fn a_blind_probe_is_an_incident_until_it_sees_again() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.apply("name = 'g'\non = 'a'\nprobe = [{ id = 'p', call = 'files.read:data/later', every = '50ms' }]");
    fleet.await_incident("Probe g/p cannot see on a", |it| it["kind"] == "gauge" && !is_closed(it));
    fleet.write("a/data/later", "");
    fleet.await_incident("sampling again", is_closed);
}
