//! The examples that heal a web server and trace a fault to one, on real haproxy, nginx and Alertmanager.

use std::{
    collections::BTreeSet,
    io::{Read as _, Write as _},
    net::SocketAddr,
    os::unix::net::UnixStream,
    path::PathBuf,
    process::Command,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use wvm::local::free_port;

use crate::harness::*;

const WEBS: [&str; 2] = ["web-1", "web-2"];

struct Site {
    fleet: TestFleet,
    example: PathBuf,
    front: SocketAddr,
    _haproxy: Guard,
}

impl Site {
    fn new() -> Option<Self> {
        let (nginx, haproxy, _) = (program(&["nginx"])?, program(&["haproxy"])?, program(&["socat"])?);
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
            let (address, prefix) = (free_port().unwrap(), fleet.path(&format!("{name}/nginx")));
            let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
                .map(|kind| format!("{kind}_temp_path tmp;"))
                .concat();
            let server = format!("server {{ listen {address}; location / {{ return 200 {name}; }} }}");
            // One process, so that killing it kills the server.
            let config = format!(
                "master_process off; pid nginx.pid; error_log error.log notice;\nevents {{}}\nhttp {{ access_log off; {temporary} {server} }}\n"
            );
            fleet.write(&format!("{name}/nginx/nginx.conf"), &config);
            let start =
                [nginx.to_str().unwrap(), "-p", prefix.to_str().unwrap(), "-c", "nginx.conf", "-e", "error.log"];
            let stop = [&start[..], &["-s", "stop"]].concat();
            let unit = format!("[adapters.service.units.nginx]\nstart = {}\nstop = {}\n", json!(start), json!(stop));
            fleet.add(
                name,
                "role=web",
                &format!("logs = \"nginx\"\n[adapters.http.endpoints]\nlocal = \"http://{address}\"\n{unit}"),
            );
            assert!(Command::new(start[0]).args(&start[1..]).status().unwrap().success());
            servers += &format!("  server {name} {address} check inter 100ms rise 1 fall 1\n");
        }
        let timeouts = "defaults\n  mode http\n  timeout connect 1s\n  timeout client 5s\n  timeout server 5s";
        let config = format!(
            "global\n  maxconn 100\n  stats socket {} level admin\n{timeouts}\nfrontend site\n  bind {front}\n  default_backend web\nbackend web\n  balance roundrobin\n{servers}",
            socket.display()
        );
        let haproxy = Guard::spawn(Command::new(haproxy).arg("-db").arg("-f").arg(fleet.write("haproxy.cfg", &config)));
        let mut site = Self { fleet, example, front, _haproxy: haproxy };
        site.fleet.start_all();
        site.await_serving(&WEBS);
        Some(site)
    }

    fn await_serving(&self, names: &[&str]) {
        let answers =
            || (0..4).map(|_| http(self.front, "GET /", "", "").unwrap_or_default().1).collect::<BTreeSet<_>>();
        wait_for("the right servers to answer through haproxy", || answers().iter().eq(names));
    }

    fn nginx(&self, name: &str) -> Option<u32> {
        self.fleet.read(&format!("{name}/nginx/nginx.pid")).trim().parse().ok().filter(|pid: &u32| is_running(pid))
    }

    /// Kills web-1's nginx, and gives the id that it had.
    fn kill(&self) -> u32 {
        let pid = self.nginx("web-1").unwrap();
        signal(pid, Signal::KILL);
        pid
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
        assert_ne!(self.nginx("web-1").unwrap(), killed);
        assert!(!self.is_drained("web-1"));
        self.await_serving(&WEBS);
        assert_eq!(self.fleet.runs().len(), 1);
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        // The daemons go first, or they would start nginx again.
        self.fleet.runtime.block_on(self.fleet.fleet.stop()).unwrap();
        WEBS.iter().filter_map(|name| self.nginx(name)).for_each(|pid| signal(pid, Signal::KILL));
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
fn alertmanager_notices_and_the_same_worklet_repairs() {
    let Some(alertmanager) = program(&["prometheus-alertmanager", "alertmanager"]) else { return };
    let Some(site) = Site::new() else { return };
    site.apply("alerts.toml");
    let (lb, api) = (site.fleet.host("lb-1"), free_port().unwrap());
    let hook = json!({"url": format!("{}/v1/alerts", lb.ingest), "http_config": {"authorization": {"credentials": lb.ingest_token}}});
    let config = json!({
        "route": {"receiver": "wvm", "group_wait": "0s", "group_interval": "200ms", "repeat_interval": "200ms"},
        "receivers": [{"name": "wvm", "webhook_configs": [hook]}],
    });
    let mut command = Command::new(alertmanager);
    command.arg("--config.file").arg(site.fleet.write("alertmanager.yml", &config.to_string()));
    command.arg("--storage.path").arg(site.fleet.path("alertmanager"));
    let _alertmanager =
        Guard::spawn(command.args([&format!("--web.listen-address={api}"), "--cluster.listen-address="]));

    let killed = site.kill();
    site.await_serving(&["web-2"]);
    let alerts =
        json!([{"labels": {"alertname": "WebDown", "host": "web-1"}}, {"labels": {"alertname": "Other"}}]).to_string();
    let post = || http(api, "POST /api/v2/alerts", "Content-Type: application/json\r\n", &alerts);
    wait_for("Alertmanager to take the alert", || post().is_some_and(|(status, _)| status == 200));
    let run = site.fleet.first_run();
    assert_eq!(run["cause"]["event"]["data"]["labels"]["alertname"], "WebDown");

    let sent = || {
        let metrics = http(api, "GET /metrics", "", "").unwrap().1;
        metrics.lines().find_map(|line| {
            line.strip_prefix("alertmanager_notifications_total{integration=\"webhook\"} ")?.parse::<u32>().ok()
        })
    };
    wait_for("Alertmanager to repeat itself", || sent() >= Some(3));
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
