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
use wvm::{local::free_port, operator::Operator};
use wvm_author::{Own, Worklet};
use wvm_protocol::new_run_id;

use crate::{harness::*, servers::serve};

const EXAMPLE: &str = "agents/examples/redis-failover";
const REPLICAS: [&str; 2] = ["db-2", "db-3"];

/// The daemons go first. The old primary and its host are dead throughout.
struct Site {
    fleet: TestFleet,
    old: SocketAddr,
    /// Those of [`REPLICAS`].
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
        let example = in_repository(EXAMPLE);
        build(&example)?;
        let mut fleet = TestFleet::empty();
        let (front, socket) = (free_port().unwrap(), fleet.path("haproxy.sock"));
        for name in ["ops-1", "ops-2", "ops-3"] {
            fleet.add(name, "role=ops", "");
        }
        fleet.add("lb-1", "role=lb", &format!("[adapters.tcp.endpoints]\nhaproxy = {socket:?}"));
        let mut start = |name: &str| {
            let address = free_port().unwrap();
            let file = fs::read_to_string(example.join("hosts/db.toml")).unwrap();
            let endpoint = &file[file.find("[adapters").unwrap()..file.find("[[grant").unwrap()];
            fleet.add(name, "role=db,ip=127.0.0.1", &endpoint.replace("127.0.0.1:6379", &address.to_string()));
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
        let replicas = REPLICAS.map(start);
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

    /// Points everything at the dead primary again, and gives the place of the replica that has the most data.
    fn reset(&self) -> usize {
        self.ask_haproxy(&format!("set server redis/primary addr 127.0.0.1 port {}", self.old.port()));
        let [first, second] = self.replicas.each_ref().map(|(address, _)| {
            redis(*address, &format!("REPLICAOF 127.0.0.1 {}", self.old.port()));
            let info = redis(*address, "INFO replication");
            info.lines().find_map(|line| line.strip_prefix("slave_repl_offset:")).unwrap().parse::<u64>().unwrap()
        });
        usize::from(second > first)
    }

    /// The hosts whose servers are really not as [`Site::reset`] left them.
    fn changed(&self) -> Vec<&'static str> {
        let old = self.old.port();
        let is_changed = |place: usize| !redis(self.replicas[place].0, "INFO").contains(&format!("master_port:{old}"));
        let is_pointed = !self.ask_haproxy("show servers state redis").contains(&format!(" {old} "));
        let hosts = [(REPLICAS[0], is_changed(0)), (REPLICAS[1], is_changed(1)), ("lb-1", is_pointed)];
        hosts.into_iter().filter(|(_, is_changed)| *is_changed).map(|(host, _)| host).collect()
    }

    /// Launches the example from ops-3, with less patience for dead hosts than it has.
    fn launch(&self) -> String {
        let mut worklet = Worklet::load(&in_repository(EXAMPLE), Own::Skip).unwrap();
        let mut manifest: Value = serde_json::from_str(worklet.plan.manifest.get()).unwrap();
        manifest["takeover_after"] = json!("2s");
        manifest["step"][0]["reach"] = json!("1s");
        worklet.plan.manifest = serde_json::value::to_raw_value(&manifest).unwrap();
        let params = json!({"old_ip": "127.0.0.1", "old_port": self.old.port()});
        let launch = async {
            let operator = Operator::open(&self.fleet.fleet.home()).unwrap();
            operator.only_via("ops-3").await.unwrap();
            operator.launch(&worklet, params.as_object().unwrap(), (new_run_id(), false), None).await.unwrap()
        };
        self.fleet.runtime.block_on(launch).id.to_string()
    }

    /// Kills a host once its custody of the run meets a condition in SQL.
    fn kill_when(&self, host: &str, id: &str, condition: &str) {
        let sql = format!("SELECT count(*) FROM custody WHERE run = '{id}' AND {condition}");
        wait_for(condition, || self.fleet.count(host, &sql) == Some(1));
        self.fleet.kill(host);
    }

    /// Holds the report against Redis and haproxy, and gives its status, its new primary and the hosts that it says
    /// remain changed.
    fn judge(&self, id: &str) -> String {
        let run = self.fleet.finish(id);
        let remains = run["remains_changed"].as_array().unwrap().iter().map(|it| it["host"].as_str().unwrap());
        let remains: Vec<&str> = remains.collect();
        if let Some(primary) = REPLICAS.iter().position(|host| run["output"] == *host) {
            assert!(redis(self.front, &format!("SET key {id}")).starts_with("+OK"), "{run}");
            assert!(redis(self.replicas[primary].0, "GET key").contains(id), "{run}");
        } else {
            // A change whose end is unknown may have been made or not.
            let changed = self.changed();
            assert!(changed.iter().all(|host| remains.contains(host)), "{changed:?} are changed: {run}");
        }
        let words = [run["status"].as_str(), run["output"].as_str()].into_iter().flatten();
        Vec::from_iter(words.map(str::to_owned).chain(remains.iter().map(|host| format!("remains:{host}")))).join(" ")
    }
}

/// Which host dies.
#[derive(Clone, Copy, Debug)]
enum Victim {
    BestReplica,
    OtherReplica,
    Balancer,
}

#[test]
fn a_failover_completes_or_says_what_remains_whichever_step_its_host_dies_at() {
    let Some(mut site) = Site::new() else { return };
    let best = site.reset();
    assert_eq!(site.judge(&site.launch()), format!("succeeded {}", REPLICAS[best]));
    assert_eq!(site.changed(), ["db-2", "db-3", "lb-1"]);

    // The host that waits for the replicas' offsets dies, and the run starts again with them.
    let best = site.reset();
    let server = site.replicas[0].1.0.id();
    signal(server, Signal::STOP);
    let id = site.launch();
    site.kill_when("ops-3", &id, "phase ->> '$.joining.forked'");
    signal(server, Signal::CONT);
    assert_eq!(site.judge(&id), format!("succeeded {}", REPLICAS[best]));
    site.fleet.start("ops-3");

    for (victim, is_changing, expected) in [
        (Victim::BestReplica, false, "succeeded OTHER"),
        (Victim::OtherReplica, false, "succeeded BEST"),
        (Victim::Balancer, false, "rolled-back"),
        (Victim::BestReplica, true, "succeeded OTHER remains:BEST"),
        (Victim::OtherReplica, true, "succeeded BEST remains:OTHER"),
        (Victim::Balancer, true, "undo-failed remains:lb-1"),
    ] {
        let best = site.reset();
        let (host, server) = match victim {
            Victim::BestReplica => (REPLICAS[best], site.replicas[best].1.0.id()),
            Victim::OtherReplica => (REPLICAS[1 - best], site.replicas[1 - best].1.0.id()),
            Victim::Balancer => ("lb-1", site.haproxy.0.id()),
        };
        // A freeze holds the run on its host just before the change.
        site.fleet.wvm(&["freeze", host]).says("Froze");
        let id = site.launch();
        // Until another host has heard that the step before has ended, a takeover must take its end for unknown.
        let told =
            format!("SELECT count(*) FROM news WHERE run = '{id}' AND situation ->> 'waiting_for' LIKE '%freeze%'");
        wait_for("the origin to hear of the wait", || site.fleet.count("ops-3", &told) == Some(1));
        if is_changing {
            // A server that is paused leaves the step in the middle of its change, and makes that when it goes on.
            signal(server, Signal::STOP);
            site.fleet.wvm(&["freeze", host, "--lift"]).says("db-1 will hear of this when it can");
            site.kill_when(host, &id, "phase ->> '$.working.marks[0]' NOTNULL");
            signal(server, Signal::CONT);
        } else {
            site.fleet.kill(host);
        }
        let expected = expected.replace("BEST", REPLICAS[best]).replace("OTHER", REPLICAS[1 - best]);
        assert_eq!(site.judge(&id), expected, "{victim:?}, changing: {is_changing}");
        site.fleet.start(host);
        if !is_changing {
            site.fleet.wvm(&["freeze", host, "--lift"]).says("db-1 will hear of this when it can");
        }
    }
}
