//! The examples that heal a web server and trace a fault to one, on real haproxy, nginx, Prometheus and Alertmanager.

use std::{
    collections::BTreeSet,
    io::{Read as _, Write as _},
    net::SocketAddr,
    os::unix::net::UnixStream,
    path::PathBuf,
    process::Command,
};

use serde_json::{Value, json};
use wvm::local::free_port;

use crate::{harness::*, servers::*};

const WEBS: [&str; 2] = ["web-1", "web-2"];

/// The daemons go first, or they would start nginx again.
struct Site {
    fleet: TestFleet,
    webs: Vec<Nginx>,
    example: PathBuf,
    front: SocketAddr,
    _haproxy: Guard,
}

impl Site {
    fn new() -> Option<Self> {
        let (mut webs, haproxy, _) = (Vec::new(), program(&["haproxy"])?, program(&["socat"])?);
        let example = in_repository("agents/examples/heal-web");
        build(&example)?;
        let (mut fleet, front, mut servers) = (TestFleet::empty(), free_port().unwrap(), String::new());
        let socket = fleet.path("haproxy.sock");
        let state = |name: &str, state: &str| {
            let argv = json!([example.join("hosts/haproxy-state"), socket, "web", state]);
            format!("[adapters.exec.commands.{name}]\nargv = {argv}\nargs = [\"web-[0-9]+\"]\n")
        };
        let tracer = std::fs::read_to_string(in_repository("agents/examples/trace-fault/hosts/lb.toml")).unwrap();
        let ask =
            tracer[tracer.find("[adapters").unwrap()..].replace("/run/haproxy/admin.sock", socket.to_str().unwrap());
        fleet.add("lb-1", "role=lb", &(state("drain", "drain") + &state("enable", "ready") + &ask));
        for name in WEBS {
            let metrics = "location /metrics { return 200 'site_up 1\\n'; }";
            webs.push(Nginx::start(&fleet, name, &format!("{metrics} location / {{ return 200 {name}; }}"))?);
            let Nginx { address, unit, .. } = webs.last()?;
            fleet.add(
                name,
                "role=web",
                &format!("logs = \"nginx\"\n[adapters.http.endpoints]\nlocal = \"http://{address}\"\n{unit}"),
            );
            servers += &format!("  server {name} {address} check inter 100ms rise 1 fall 1\n");
        }
        let timeouts = "defaults\n  mode http\n  timeout connect 1s\n  timeout client 5s\n  timeout server 5s";
        let config = format!(
            "global\n  maxconn 100\n  stats socket {} level admin\n{timeouts}\nfrontend site\n  bind {front}\n  default_backend web\nbackend web\n  balance roundrobin\n{servers}",
            socket.display()
        );
        let haproxy = Guard::spawn(Command::new(haproxy).arg("-db").arg("-f").arg(fleet.write("haproxy.cfg", &config)));
        let mut site = Self { fleet, webs, example, front, _haproxy: haproxy };
        site.fleet.start_all();
        site.await_serving(&WEBS);
        Some(site)
    }

    fn await_serving(&self, names: &[&str]) {
        let answers =
            || (0..4).map(|_| http(self.front, "GET /", "", "").unwrap_or_default().1).collect::<BTreeSet<_>>();
        wait_for("the right servers to answer through haproxy", || answers().iter().eq(names));
    }

    /// Kills web-1's nginx, and gives the id that it had.
    fn kill(&self) -> u32 {
        self.webs[0].kill()
    }

    fn apply(&self, gauge: &str) {
        self.fleet.wvm(&["apply", self.example.join(gauge).to_str().unwrap()]).code(0);
    }

    /// Whether haproxy itself says that it was told to drain this server.
    fn is_drained(&self, name: &str) -> bool {
        let (mut socket, mut table) = (UnixStream::connect(self.fleet.path("haproxy.sock")).unwrap(), String::new());
        socket.write_all(b"show servers state web\n").and_then(|()| socket.read_to_string(&mut table)).unwrap();
        let row = table
            .lines()
            .map(|line| line.split(' ').collect::<Vec<_>>())
            .find(|row| row.get(3) == Some(&name))
            .unwrap();
        const FORCED_DRAIN: u8 = 0x08;
        row[6].parse::<u8>().unwrap() & FORCED_DRAIN != 0
    }

    fn assert_healed(&self, run: &Value, killed: u32) {
        assert_eq!(trail(run), ["drain@lb-1 ok", "repair@web-1 ok", "restore@lb-1 ok"], "{run}");
        assert_eq!((&run["status"], &run["trail"][1]["output"]["healthy"]), (&json!("succeeded"), &json!(true)));
        assert_ne!(self.webs[0].pid().unwrap(), killed);
        assert!(!self.is_drained("web-1"));
        self.await_serving(&WEBS);
        assert_eq!(self.fleet.runs().len(), 1);
    }
}

#[test]
fn a_probe_notices_and_the_backend_is_drained_restarted_and_put_back() {
    let Some(site) = Site::new() else { return };
    site.apply("gauge.toml");
    let killed = site.kill();
    let run = site.fleet.first_run();
    assert_eq!(run["cause"]["event"]["type"], "web-down.health");
    site.assert_healed(&run, killed);
}

#[test]
fn prometheus_notices_and_through_alertmanager_the_same_worklet_repairs() {
    let Some(prometheus) = program(&["prometheus"]) else { return };
    let Some(site) = Site::new() else { return };
    site.apply("alerts.toml");
    let Some((_alertmanager, api)) = alertmanager(&site.fleet, "lb-1", "200ms", "200ms") else { return };

    let rules = std::fs::read_to_string(site.example.join("prometheus-rules.yml")).unwrap().replace("30s", "2s");
    let targets = Vec::from_iter(
        WEBS.iter().zip(&site.webs).map(|(name, it)| json!({"targets": [it.address], "labels": {"host": name}})),
    );
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": [site.fleet.write("rules.yml", &rules)],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [api]}]}]},
        "scrape_configs": [{"job_name": "web", "static_configs": targets}],
    });
    let (mut command, web) = (Command::new(prometheus), free_port().unwrap());
    command.arg("--config.file").arg(site.fleet.write("prometheus.yml", &config.to_string()));
    command.arg("--storage.tsdb.path").arg(site.fleet.path("prometheus"));
    let _prometheus =
        serve(command.args([&format!("--web.listen-address={web}"), "--rules.alert.resend-delay=1s"]), web);

    let killed = site.kill();
    let run = site.fleet.first_run();
    assert_eq!(run["cause"]["event"]["data"]["labels"]["alertname"], "WebDown");
    wait_for("Prometheus to see the repair", || {
        site.fleet.events("wvm.alert").iter().any(|it| it["data"]["status"] == "resolved")
    });
    site.assert_healed(&run, killed);
}

#[test]
fn a_broken_configuration_leaves_the_backend_drained_and_says_why() {
    let Some(site) = Site::new() else { return };
    site.apply("gauge.toml");
    site.fleet.write("web-1/nginx/nginx.conf", "no_such_directive on;\n");
    site.kill();
    let run = site.fleet.first_run();
    assert_eq!(trail(&run), ["drain@lb-1 ok", "repair@web-1 failed"]);
    assert_eq!(run["status"], "failed");
    assert!(site.is_drained("web-1") && !site.is_drained("web-2"));
    site.await_serving(&["web-2"]);

    let shown = site.fleet.wvm(&["status", run["id"].as_str().unwrap()]);
    shown
        .code(1)
        .says("unknown directive \"no_such_directive\"")
        .says("remains changed: drain on lb-1 (exec.run:drain)")
        .says("not run: restore");
}

#[test]
fn a_fault_is_followed_from_the_balancer_to_the_backend_that_it_names() {
    let Some(site) = Site::new() else { return };
    let example = in_repository("agents/examples/trace-fault");
    let trace = || site.fleet.wvm(&["run", example.to_str().unwrap(), "--json", "--via", "lb-1"]).code(0).json();
    assert_eq!(trail(&trace()), ["ask@lb-1 ok", "tell@- skipped"]);
    site.kill();
    site.await_serving(&["web-2"]);
    let run = until("haproxy to know", || Some(trace()).filter(|run| trail(run).len() > 2));
    assert_eq!(trail(&run), ["ask@lb-1 ok", "inspect@web-1 ok", "tell@lb-1 ok"]);
    let events = site.fleet.wvm(&["events", "--type", "fault.traced", "--json"]).json();
    let found = &events["events"][0]["data"];
    assert_eq!(
        (&found["balancer"], &found["backends"]["web-1"]["answers"]),
        (&json!({"web-1": "L4CON"}), &json!(false))
    );
}
