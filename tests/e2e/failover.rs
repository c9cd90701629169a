//! The example that fails Redis over behind haproxy, with both real, while the host that has the run is killed at each step.

use std::{
    fs,
    io::{Read as _, Write as _},
    net::{Shutdown, SocketAddr, TcpStream},
    os::unix::net::UnixStream,
    process::Command,
    time::Duration,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use wvm::local::free_port;

use crate::{harness::*, servers::serve};

/// The daemons go first. The old primary and its host are dead throughout.
struct Site {
    fleet: TestFleet,
    old: SocketAddr,
    /// Those of db-2 and db-3.
    replicas: [(SocketAddr, Guard); 2],
    front: SocketAddr,
    haproxy: Guard,
}

/// The answer to one command, which is empty if the server does not give one.
fn redis(address: SocketAddr, command: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    let mut answer = String::new();
    let _ = write!(stream, "{command}\r\nQUIT\r\n").and_then(|()| stream.read_to_string(&mut answer));
    answer
}

impl Site {
    fn new() -> Option<Self> {
        let (redis_server, haproxy) = (program(&["redis-server"])?, program(&["haproxy"])?);
        let mut fleet = TestFleet::empty();
        let (front, socket) = (free_port().unwrap(), fleet.path("haproxy.sock"));
        for name in ["ops-1", "ops-2", "ops-3"] {
            fleet.add(name, "role=ops", "");
        }
        fleet.add("lb-1", "role=lb", &format!("[adapters.tcp.endpoints]\nhaproxy = {socket:?}"));
        let mut start = |name: &str| {
            let address = free_port().unwrap();
            let endpoint =
                format!("redis = {{ address = \"{address}\", send = \"INFO replication\\r\\n\", until = \"role:\" }}");
            fleet.add(name, "role=db", &format!("[adapters.tcp.endpoints]\n{endpoint}"));
            let mut server = Command::new(&redis_server);
            server.args([
                "--bind",
                "127.0.0.1",
                "--port",
                &address.port().to_string(),
                "--save",
                "",
                "--logfile",
                "redis.log",
            ]);
            (address, serve(server.current_dir(fleet.path(name)), address))
        };
        let (old, primary) = start("db-1");
        let replicas = [start("db-2"), start("db-3")];
        let config = format!(
            "global\n  maxconn 100\n  stats socket {} level admin\n\
             defaults\n  mode tcp\n  retries 0\n  timeout connect 1s\n  timeout client 5s\n  timeout server 5s\n\
             listen redis\n  bind {front}\n  server primary {old}\n",
            socket.display()
        );
        let haproxy = serve(Command::new(haproxy).arg("-db").arg("-f").arg(fleet.write("haproxy.cfg", &config)), front);
        fleet.start_all();
        drop(primary);
        fleet.kill("db-1");
        Some(Self { fleet, old, replicas, front, haproxy })
    }

    fn ask_haproxy(&self, command: &str) -> String {
        let mut socket = UnixStream::connect(self.fleet.path("haproxy.sock")).unwrap();
        let mut answer = String::new();
        writeln!(socket, "{command}").and_then(|()| socket.shutdown(Shutdown::Write)).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        answer
    }

    /// Points everything at the dead primary again.
    fn reset(&self) {
        for (address, _) in &self.replicas {
            redis(*address, &format!("REPLICAOF 127.0.0.1 {}", self.old.port()));
        }
        self.ask_haproxy(&format!("set server redis/primary addr 127.0.0.1 port {}", self.old.port()));
    }

    /// The steps whose changes are really in place.
    fn changed(&self) -> Vec<&'static str> {
        let [new, other] = [0, 1].map(|place| redis(self.replicas[place].0, "INFO replication"));
        let port = self.replicas[0].0.port();
        let steps = [
            ("promote", new.contains("role:master")),
            ("follow", other.contains(&format!("master_port:{port}"))),
            ("point", self.ask_haproxy("show servers state redis").contains(&format!(" {port} "))),
        ];
        steps.into_iter().filter(|(_, is_changed)| *is_changed).map(|(step, _)| step).collect()
    }

    /// Launches the example. If a step is named, that one waits on its host for an event that never comes.
    fn launch(&self, waits: Option<&str>) -> String {
        let example = fs::read_to_string(in_repository("agents/examples/redis-failover/worklet.toml")).unwrap();
        let mut manifest: Value = toml::from_str(&example).unwrap();
        manifest["takeover_after"] = json!("2s");
        for step in manifest["step"].as_array_mut().unwrap().iter_mut().filter(|step| step["id"].as_str() == waits) {
            step["jacket"]["wake"] = json!("never");
        }
        self.fleet.write("failover.toml", &toml::to_string(&manifest).unwrap());
        let ports = [format!("-pnew_port={}", self.replicas[0].0.port()), format!("-pold_port={}", self.old.port())];
        let fixed = "run failover.toml --detach --json --via ops-3 -pnew=db-2 -preplica=db-3 -pnew_ip=127.0.0.1 -pold_ip=127.0.0.1";
        let args: Vec<&str> = fixed.split(' ').chain(ports.iter().map(String::as_str)).collect();
        self.fleet.wvm(&args).code(0).json()["id"].as_str().unwrap().to_owned()
    }

    /// Holds the report against Redis and haproxy, and gives its status with the steps that it says remain changed.
    fn judge(&self, run: &Value) -> String {
        let remains = run["remains_changed"].as_array().unwrap().iter().map(|it| it["step"].as_str().unwrap());
        let remains: Vec<&str> = remains.collect();
        if run["status"] == "succeeded" {
            assert!(redis(self.front, "SET key value").starts_with("+OK"), "{run}");
        } else {
            // A change whose end is unknown may have been made or not.
            let changed = self.changed();
            assert!(changed.iter().all(|step| remains.contains(step)), "{changed:?} are changed: {run}");
        }
        assert_eq!(run["takeovers"], 1, "{run}");
        format!("{} {}", run["status"].as_str().unwrap(), remains.join(" ")).trim().to_owned()
    }
}

#[test]
fn a_failover_completes_or_says_what_remains_whichever_step_its_host_dies_at() {
    let Some(mut site) = Site::new() else { return };
    site.reset();
    let run = site.fleet.finish(&site.launch(None));
    assert_eq!((&run["status"], site.changed()), (&json!("succeeded"), vec!["promote", "follow", "point"]), "{run}");

    for (step, host, expected) in [
        ("promote", "db-2", "failed"),
        ("confirm", "db-2", "succeeded"),
        ("follow", "db-3", "succeeded"),
        ("point", "lb-1", "rolled-back"),
    ] {
        site.reset();
        let id = site.launch(Some(step));
        // Until another host has heard that the step before has ended, a takeover must take its end for unknown.
        let told =
            format!("SELECT count(*) FROM news WHERE run = '{id}' AND situation ->> 'waiting_for' LIKE '%never%'");
        wait_for("the origin to hear of the wait", || site.fleet.count("ops-3", &told) == Some(1));
        site.fleet.kill(host);
        assert_eq!(site.judge(&site.fleet.finish(&id)), expected, "before {step}");
        site.fleet.start(host);
    }

    // A server that is paused leaves the step in the middle of its change, and makes that change when it goes on.
    for (step, host, server, expected) in [
        ("promote", "db-2", site.replicas[0].1.0.id(), "undo-failed promote"),
        ("follow", "db-3", site.replicas[1].1.0.id(), "succeeded follow"),
        ("point", "lb-1", site.haproxy.0.id(), "undo-failed point"),
    ] {
        site.reset();
        signal(server, Signal::STOP);
        let id = site.launch(None);
        let marked =
            format!("SELECT count(*) FROM custody WHERE run = '{id}' AND phase ->> '$.working.marks[0]' NOTNULL");
        wait_for("the change to begin", || site.fleet.count(host, &marked) == Some(1));
        site.fleet.kill(host);
        signal(server, Signal::CONT);
        assert_eq!(site.judge(&site.fleet.finish(&id)), expected, "during {step}");
        site.fleet.start(host);
    }
}
