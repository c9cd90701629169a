//! The commands of `docs/fleet.md`, read from that page and run on eleven machines, three of them behind two NATs.

use std::{cell::RefCell, collections::BTreeMap, fs, os::unix::fs::PermissionsExt as _, path::Path, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use crate::{
    harness::*,
    manual::shell_blocks,
    namespaces::{Namespace, address, network},
};

/// A machine is told by its network namespace, since they all share one file system.
const QUEUECTL: &str = r#"#!/bin/sh
stuck=$(dirname "$0")/stuck-$(stat -Lc %i /proc/self/ns/net)
case $1 in
    check) test ! -e "$stuck" && echo flowing ;;
    requeue) rm -f "$stuck" ;;
    stick) touch "$stuck" ;;
esac
"#;
/// The daemons are this test's own children, and all run as its user.
const STAND_INS: &str = "sudo() { if [ $1 = -u ]; then shift 2; fi; \"$@\"; }; systemctl() { :; }";

struct Machines {
    daemons: RefCell<BTreeMap<String, Guard>>,
    nets: BTreeMap<String, Namespace>,
    _routers: Vec<Namespace>,
    _hub: Namespace,
    dir: TempDir,
}

/// Puts a machine on the private side of a router, which lets out what it sends and nothing in.
fn behind(router: &Namespace, number: usize) -> Namespace {
    let net = Namespace::new("--net").unwrap();
    router.shell(&format!("ip link add to{number} up master inside type veth peer name wire netns {}", net.pid()));
    net.shell(&format!(
        "ip link set lo up; ip link set wire up; ip address add 10.0.0.{number}/24 dev wire; ip route add default via 10.0.0.1"
    ));
    net
}

impl Machines {
    fn new() -> Option<Self> {
        let (hub, mut nets) = network(10)?;
        let routers = nets.split_off(8);
        for router in &routers {
            router.shell(
                "ip link add inside up type bridge; ip address add 10.0.0.1/24 dev inside; echo 1 > /proc/sys/net/ipv4/ip_forward
                 nft 'add table nat; add chain nat out { type nat hook postrouting priority 100; }; add rule nat out oifname wire masquerade'",
            );
        }
        nets.extend([(0, 8), (0, 9), (1, 10)].map(|(site, number)| behind(&routers[site], number)));
        let names = ["lb-1".to_owned()].into_iter().chain(shops());
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("bin")).unwrap();
        fs::write(dir.path().join("bin/queuectl"), QUEUECTL).unwrap();
        fs::set_permissions(dir.path().join("bin/queuectl"), fs::Permissions::from_mode(0o755)).unwrap();
        Some(Self { daemons: RefCell::default(), nets: names.zip(nets).collect(), _routers: routers, _hub: hub, dir })
    }

    /// A script as it runs on a machine. Any other name is the operator's own machine, beside the hosts that listen.
    fn command(&self, machine: &str, script: &str) -> Command {
        let (dir, own) = (self.dir.path(), self.dir.path().join(machine));
        fs::create_dir_all(own.join("etc")).unwrap();
        let paths = [
            ("/etc/wvm", own.join("etc")),
            ("/var/lib/wvm", own.join("state")),
            ("/usr/local/libexec/shop", dir.join("bin")),
        ];
        let script =
            paths.iter().fold(script.to_owned(), |script, (its, ours)| script.replace(its, ours.to_str().unwrap()));
        let wrapper = self.nets.get(machine).map_or("env".into(), Namespace::wrapper);
        let path = format!("{}:{}", Path::new(WVM).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut command = Command::new("env");
        command.args(wrapper.split(' ')).args(["unshare", "--uts", "bash", "-ec"]);
        command.arg(format!("hostname {machine}; {STAND_INS}\n{script}"));
        command.current_dir(own).env("PATH", path).env("WVM_HOME", dir.join("operator"));
        command
    }

    fn run(&self, machine: &str, script: &str) -> Output {
        wvm(&mut self.command(machine, script))
    }

    fn wvm(&self, line: &str) -> Output {
        self.run("laptop", &format!("wvm {line}"))
    }

    fn start(&self, machine: &str) {
        self.kill(machine);
        let daemon = Guard::spawn(&mut self.command(machine, "exec wvm serve --config /etc/wvm/wvm.toml 2>>log"));
        self.daemons.borrow_mut().insert(machine.into(), daemon);
    }

    fn kill(&self, machine: &str) {
        self.daemons.borrow_mut().remove(machine);
    }

    fn log(&self, machine: &str) -> String {
        fs::read_to_string(self.dir.path().join(machine).join("log")).unwrap_or_default()
    }

    fn hosts(&self) -> Vec<Value> {
        self.wvm("hosts --json").code(0).json()["hosts"].as_array().unwrap().clone()
    }

    /// The names of a host's relays.
    fn relays(&self, host: &str) -> Vec<String> {
        let hosts = self.hosts();
        let own = hosts.iter().find(|it| it["name"] == host).and_then(|it| it["address"].as_str()?.split_once('@'));
        let relays = own.into_iter().flat_map(|(_, relays)| relays.split(','));
        relays
            .filter_map(|at| Some(hosts.iter().find(|it| it["address"] == at)?["name"].as_str()?.to_owned()))
            .collect()
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        for machine in self.nets.keys().filter(|_| std::thread::panicking()) {
            eprintln!("--- {machine}\n{}", self.log(machine));
        }
    }
}

fn shops() -> impl Iterator<Item = String> {
    (1..=10).map(|number| format!("shop-{number}"))
}

#[test]
fn ten_hosts_enrol_from_one_token_take_a_repair_from_a_folder_and_pass_a_run_from_site_to_site() {
    let Some(machines) = Machines::new() else { return };
    let init = format!("wvm init --config /etc/wvm/wvm.toml --name lb-1 --label role=lb --advertise {}", address(0));
    machines.run("lb-1", &init).code(0);
    machines.start("lb-1");
    wait_for("the first host", || machines.wvm("hosts").status == Some(0));

    let [image, dial_out, invite, join, folder, apply] = shell_blocks("docs/fleet.md").try_into().unwrap();
    let token = machines.run("laptop", &invite).code(0).stdout.trim().to_owned();
    for shop in shops() {
        machines.run(&shop, &image).code(0);
        if ["shop-8", "shop-9"].contains(&shop.as_str()) {
            machines.run(&shop, &dial_out).code(0);
        }
        machines.run(&shop, &join.replace("TOKEN", &token)).code(0);
        machines.start(&shop);
    }
    // The last was left without the fragment.
    until("the advice", || Some(machines.wvm("doctor")).filter(|it| it.stdout.contains("dial_out = true")))
        .says("shop-10");
    machines.run("shop-10", &dial_out).code(0);
    machines.start("shop-10");
    wait_for("all to be reached", || {
        let hosts = machines.hosts();
        hosts.len() == 11 && hosts.iter().all(|it| it["alive"] == true) && machines.relays("shop-10").len() == 2
    });
    wait_for("every host to know", || machines.wvm("doctor").status == Some(0));

    machines.run("laptop", &folder).code(0);
    machines.run("laptop", &apply).code(0).says("2 added").says("(10)  ok\n  flowing").says("10 ok, 0 failed");
    for shop in shops() {
        machines.run(&shop, "/usr/local/libexec/shop/queuectl stick").code(0);
    }
    wait_for("ten repairs", || {
        machines.wvm("runs --name requeue --status succeeded").stdout.matches("succeeded").count() == 10
    });
    machines.wvm("call exec.run:queue-check --on role=shop").code(0);

    let step =
        |host: &str| format!("[[step]]\nid = '{}'\non = '{host}'\ncall = 'exec.run:requeue'\n", host.replace('-', ""));
    let crossing = format!("name = 'crossing'\n{}", ["shop-8", "shop-10", "shop-9"].map(step).concat());
    fs::write(machines.dir.path().join("laptop/crossing.toml"), crossing).unwrap();
    let crosses = || {
        let run = machines.wvm("run crossing.toml --json --via shop-8").code(0).json();
        assert_eq!(trail(&run), ["shop8@shop-8 ok", "shop10@shop-10 ok", "shop9@shop-9 ok"]);
    };
    crosses();

    let lost = machines.relays("shop-10").into_iter().find(|relay| relay != "lb-1").unwrap();
    machines.kill(&lost);
    crosses();
    wait_for("a new relay", || {
        let relays = machines.relays("shop-10");
        relays.len() == 2 && !relays.contains(&lost)
    });
    crosses();
    for edge in ["shop-8", "shop-9"] {
        assert!(!machines.log("lb-1").contains(&format!("member is down host={edge}")), "{edge} has flapped");
    }
}
