//! The examples of gauges, on the real programs that they are for.

use std::process::Command;

use serde_json::json;
use wvm::local::free_port;

use crate::{harness::*, servers::*};

const WEBS: [&str; 3] = ["web-1", "web-2", "web-3"];

#[test]
fn a_job_that_starts_and_never_finishes_is_found_in_a_rotated_log_and_cleaned_up() {
    let mut fleet = TestFleet::empty();
    let matchers =
        "[adapters.process.matchers]\nbackup = { pidfile = \"locks/backup\" }\nexport = { pidfile = \"locks/export\" }";
    let (job, log) = (Guard::spawn(Command::new("sleep").arg("600")), "batch-1/logs/jobs.log");
    let lock = fleet.write("batch-1/locks/backup", &job.0.id().to_string());
    fleet.write(log, "job export run 1 started\n");
    fleet.add("batch-1", "role=batch", &format!("logs = \"logs\"\nlocks = \"locks\"\n{matchers}"));
    fleet.start_all();
    fleet.apply_example("stuck-job", &[("30m", "3s"), ("1s", "50ms")]);
    wait_for("the first sample", || fleet.gauge_on("batch-1").unwrap()["probes"]["log"]["sampled"].is_string());
    fleet.kill("batch-1");
    fleet.append(log, "job export run 2 started\nnoise\n");
    std::fs::rename(fleet.path(log), fleet.path(&format!("{log}.1"))).unwrap();
    fleet.append(log, "job export run 2 finished\njob backup run 9 started\n");
    fleet.start("batch-1");

    let run = fleet.first_run();
    assert_eq!(trail(&run), ["find@batch-1 ok", "kill@batch-1 ok", "unlock@batch-1 ok"]);
    assert_eq!(run["cause"]["event"]["data"]["line"], "job backup run 9 started");
    wait_for("the job to die", || !is_running(job.0.id()));
    assert!(!lock.exists() && fleet.runs().len() == 1);
}

/// Three nginx, whose `/api` fails until the example's flag is there.
struct Site {
    fleet: TestFleet,
    webs: Vec<Nginx>,
}

impl Site {
    fn new(setting: &str) -> Option<Self> {
        let (mut fleet, mut webs) = (TestFleet::empty(), Vec::new());
        for name in WEBS {
            let flag = fleet.path(&format!("{name}/data/fallback"));
            let server = format!(
                "if (-f {}) {{ return 200; }} location /api {{ return 502; }} location / {{ return 200; }}",
                flag.display()
            );
            webs.push(Nginx::start(&fleet, name, &server)?);
            fleet.add(name, "role=web", "logs = \"nginx\"\nflags = \"data\"\n");
            let file = format!("{name}/wvm.toml");
            fleet.write(&file, &format!("{setting}\n{}", fleet.read(&file)));
        }
        fleet.start_all();
        fleet.apply_example("error-rate", &[("10s", "500ms"), ("1s", "50ms")]);
        for name in WEBS {
            wait_for("the first sample", || {
                fleet.gauge_on(name).is_some_and(|it| it["probes"]["access"]["sampled"].is_string())
            });
        }
        Some(Self { fleet, webs })
    }

    /// Twenty requests to each server, of which two fail. Those come first, so that no repair can overtake them.
    fn load(&self) {
        for (web, n) in (0..20).flat_map(|n| self.webs.iter().map(move |web| (web, n))) {
            assert_eq!(web.status(if n < 2 { "/api" } else { "/" }), Some(if n < 2 { 502 } else { 200 }));
        }
    }

    fn await_requests(&self, count: f64) {
        let expected = json!({"key": "fleet", "requests": count, "errors": count / 10.0});
        wait_for("each request to be counted once", || self.fleet.current("error-rate/site") == expected);
    }

    fn assert_fell_back(&self) {
        self.await_requests(120.0);
        let run = self.fleet.first_run();
        assert_eq!((&run["status"], &run["cause"]["key"]), (&json!("succeeded"), &json!("fleet")));
        assert!(self.webs.iter().all(|web| web.status("/api") == Some(200)));
        assert_eq!(self.fleet.runs().len(), 1);
    }
}

#[test]
fn an_error_rate_across_three_logs_trips_one_rule() {
    let Some(site) = Site::new("") else { return };
    site.load();
    site.await_requests(60.0);
    assert!(site.fleet.runs().is_empty());
    site.load();
    site.assert_fell_back();
}

#[test]
fn the_same_gauge_works_through_nats_and_loses_nothing_when_the_broker_is_killed() {
    let Some(nats) = program(&["nats-server"]) else { return };
    let (store, address) = (tempfile::tempdir().unwrap(), free_port().unwrap());
    let mut command = Command::new(nats);
    command
        .args(["-js", "-a", "127.0.0.1", "-p", &address.port().to_string(), "--auth", "secret", "-sd"])
        .arg(store.path());
    let broker = serve(&mut command, address);
    let Some(site) = Site::new(&format!("nats = {{ url = \"nats://{address}\", token = \"secret\" }}")) else { return };
    site.load();
    site.await_requests(60.0);

    drop(broker);
    site.load();
    let hub = site.fleet.hubs().remove(0);
    site.assert_fell_back();
    let sender = WEBS.iter().find(|name| **name != hub).unwrap();
    let broker_error = || site.fleet.graph(sender)["links"][&hub]["broker_error"].take();
    has(&broker_error(), "broker");
    let _broker = serve(&mut command, address);
    wait_for("events to go through the broker again", || {
        site.webs.iter().for_each(|web| assert_eq!(web.status("/"), Some(200)));
        broker_error().is_null()
    });
}

#[test]
fn node_exporter_drives_a_rule_and_its_absence_is_unknown() {
    let Some(exporter) = program(&["prometheus-node-exporter", "node_exporter"]) else { return };
    let (mut fleet, address) = (TestFleet::empty(), free_port().unwrap());
    let codes = |backup: u8| format!("job_exit_code{{task=\"backup\"}} {backup}\njob_exit_code{{task=\"export\"}} 0\n");
    let textfile = fleet.write("batch-1/data/jobs.prom", &codes(0));
    fleet.write("batch-1/data/mended", &codes(0));
    let unit = "[adapters.service.units]\nbackup = { start = [\"mv\", \"data/mended\", \"data/jobs.prom\"] }";
    fleet.add(
        "batch-1",
        "role=batch",
        &format!("[adapters.http.endpoints]\nexporter = \"http://{address}/metrics\"\n{unit}"),
    );
    fleet.start_all();
    let mut command = Command::new(exporter);
    command.args([
        "--collector.disable-defaults",
        "--collector.meminfo",
        "--collector.textfile",
        &format!("--web.listen-address={address}"),
    ]);
    let exporter = serve(command.arg("--collector.textfile.directory").arg(textfile.parent().unwrap()), address);
    fleet.apply_example("node-exporter", &[("30s", "200ms")]);
    wait_for("the memory to be judged", || fleet.current("node/pressure")["high"].is_boolean());
    assert!(fleet.runs().is_empty());

    std::fs::rename(fleet.write("batch-1/data/failed", &codes(3)), &textfile).unwrap();
    let run = fleet.first_run();
    assert_eq!((&run["status"], &run["params"]["task"]), (&json!("succeeded"), &json!("backup")));
    wait_for("the rule to clear", || fleet.gauge_on("batch-1").unwrap()["rules"]["failed"]["tripped"] == 0);
    drop(exporter);
    wait_for("both probes to be unknown", || fleet.events("wvm.probe.unknown").len() >= 2);
    assert_eq!(fleet.runs().len(), 1);
}

#[test]
fn a_nagios_plugin_drives_a_rule_and_judges_the_repair() {
    let Some(plugin) = program(&["check_http"]) else { return };
    let mut fleet = TestFleet::empty();
    let Some(nginx) = Nginx::start(&fleet, "web-1", "return 200;") else { return };
    let argv = json!([plugin, "-I", "127.0.0.1", "-p", nginx.address.port().to_string()]);
    fleet.add(
        "web-1",
        "role=web",
        &format!("{}[adapters.exec.commands.check_http]\nargv = {argv}\neffect = \"read\"", nginx.unit),
    );
    fleet.start_all();
    fleet.apply_example("nagios", &[("10s", "100ms"), ("20s", "300ms")]);
    let healthy = until("a sample", || Some(fleet.current("nagios/http")).filter(|it| it["ok"] == true));
    assert!(healthy["perf"]["time"].is_f64() && healthy["perf"]["size"].as_f64() > Some(0.0), "{healthy}");

    nginx.kill();
    let run = fleet.first_run();
    has(&run["cause"]["event"]["data"]["text"], "Connection refused");
    assert_eq!(trail(&run), ["restart@web-1 ok", "check@web-1 ok"]);
    assert_eq!(nginx.status("/"), Some(200));
}
