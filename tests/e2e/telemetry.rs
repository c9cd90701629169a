//! Metrics, health, traces and JSON logs.

use std::{
    collections::BTreeSet,
    fs::File,
    process::{Command, Stdio},
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::Value;
use wvm::local::free_port;

use crate::harness::*;

#[test]
fn metrics_pass_promtool_and_readiness_ends_before_the_last_change_does() {
    let Some(promtool) = program(&["promtool"]) else { return };
    let address = free_port().unwrap();
    let fleet = TestFleet::of(&["a"], &format!("{GATE}[telemetry]\nlisten = \"{address}\""));
    let get = |path: &str| http(address, &format!("GET {path}"), "", "").unwrap();
    let rule = "rule = [{ id = \"r\", from = \"p\", dispatch = \"note\", params = { text = \"x\" } }]";
    fleet.apply(&format!(
        "name = \"g\"\non = \"a\"\nprobe = [{{ id = \"p\", call = \"host.facts\", every = \"1h\" }}]\n{rule}"
    ));
    fleet.first_run();
    fleet.call("files.read:data/none", "");
    let expected = [
        "wvm_runs_total{status=\"succeeded\"} 1",
        "wvm_runs_total{status=\"failed\"} 1",
        "wvm_changes_total{adapter=\"files\"} 1",
        "wvm_step_duration_seconds_count 2",
        "wvm_rule_firings_total{gauge=\"g\",rule=\"r\"} 1",
        "wvm_members{state=\"up\"} 1",
    ];
    let text =
        until("the counts", || Some(get("/metrics").1).filter(|text| expected.iter().all(|it| text.contains(it))));
    let checked = Command::new(promtool)
        .args(["check", "metrics"])
        .stdin(File::open(fleet.write("metrics", &text)).unwrap())
        .output()
        .unwrap();
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
    assert_eq!((get("/healthz").0, get("/readyz").0), (200, 200));

    fleet.launch(&gate("a"));
    wait_for("the command", || fleet.path("a/data/begun").exists());
    signal(fleet.host("a").pid, Signal::TERM);
    wait_for("it to say so", || get("/readyz") == (503, "it is stopping\n".into()));
    fleet.write("a/data/go", "");
    fleet.await_exit("a");
    assert_eq!(fleet.read("a/data/ended"), "x\n");
}

#[test]
fn a_run_is_one_trace_across_its_hosts() {
    let (mut fleet, spans) = (TestFleet::empty(), Arc::new(Mutex::new(Vec::new())));
    let listener = fleet.runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (url, kept) = (format!("http://{}/v1/traces", listener.local_addr().unwrap()), spans.clone());
    let collect = async move |axum::Json(body): axum::Json<Value>| {
        let batch = &body["resourceSpans"][0];
        let host = batch["resource"]["attributes"][1]["value"]["stringValue"].as_str().unwrap();
        kept.lock()
            .extend(batch["scopeSpans"][0]["spans"].as_array().unwrap().iter().map(|it| (host.to_owned(), it.clone())));
    };
    fleet.runtime.spawn(
        axum::serve(listener, axum::Router::new().route("/v1/traces", axum::routing::post(collect))).into_future(),
    );
    ["a", "b", "c"].iter().for_each(|name| fleet.add(name, "fleet=test", &format!("[telemetry]\ntraces = \"{url}\"")));
    fleet.start_all();

    let run = fleet.run(
        &[&undoable("one", "b"), "[[step]]\nid = \"two\"\non = \"c\"\ncall = \"files.read:data/none\""].concat(),
        &["--via", "a"],
    );
    let spans = until("four spans", || Some(spans.lock().clone()).filter(|all| all.len() >= 4));
    let told =
        spans.iter().map(|(host, it)| format!("{host} {} {}", it["name"].as_str().unwrap(), it["status"]["code"]));
    assert_eq!(Vec::from_iter(BTreeSet::from_iter(told)), ["a test 2", "b one null", "b undo one null", "c two 2"]);
    let root = &spans.iter().find(|(_, it)| it["name"] == "test").unwrap().1;
    for (_, span) in &spans {
        assert_eq!(span["traceId"], format!("{:0>32}", run["id"].as_str().unwrap()));
        assert!(span == root || span["parentSpanId"] == root["spanId"]);
    }
}

#[test]
fn a_json_log_is_one_object_a_line_and_names_the_run() {
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", "");
    let mut serve = fleet.command(&["serve", "--config", "a/wvm.toml", "--log-format", "json"]);
    let _daemon =
        Guard(serve.stdin(Stdio::null()).stderr(File::create(fleet.path("a/wvm.log")).unwrap()).spawn().unwrap());
    wait_for("the host", || fleet.wvm(&["hosts"]).status == Some(0));
    let run = fleet.run(&note("one", "a"), &[]);
    let lines: Vec<Value> = fleet.log("a").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|it| ["timestamp", "level", "message"].iter().all(|key| it[key].is_string())));
    assert!(lines.iter().any(|it| it["run"] == run["id"]), "{lines:?}");
}
