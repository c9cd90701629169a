//! A host that dials out, over a link that is cut or slow.

use std::{fs, process::Command};

use serde_json::json;
use wvm_node::builtin::STD;

use crate::{
    enrolment::serve,
    harness::*,
    namespaces::{Namespace, address, network},
};

/// The hosts `a` and `b` listen in the test's own namespace, and `edge` dials out from another.
struct Site {
    fleet: TestFleet,
    hub: Namespace,
    edge: Namespace,
}

impl Site {
    fn start() -> Option<Self> {
        let (hub, mut nets) = network(1)?;
        let mut fleet = TestFleet::empty();
        for name in ["a", "b", "edge"] {
            fleet.add(name, &format!("place={name}"), "");
        }
        fleet.readdress("a", "192.0.2.100:7401");
        fleet.readdress("b", "192.0.2.100:7402");
        fleet.start("a");
        fleet.start("b");
        fleet.fleet.make_dial_out(2).unwrap();
        let edge = nets.remove(0);
        let mut command = Command::new("nsenter");
        command.args(edge.wrapper().split(' ').skip(1)).arg(WVM);
        fleet.fleet.spawn(2, command, Some(&fleet.path("lifeline"))).unwrap();
        wait_for("two relays", || fleet.member("edge")["address"].as_str().is_some_and(|it| it.contains(',')));
        Some(Self { fleet, hub, edge })
    }

    /// The bytes that the edge has been sent.
    fn received(&self) -> usize {
        let table = fs::read_to_string(format!("/proc/{}/net/dev", self.edge.pid())).unwrap();
        table.split_once("wire:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
}

/// How many relay links the edge has, by its own log.
fn count_links(fleet: &TestFleet) -> usize {
    let log = fleet.log("edge");
    log.matches("linked to a relay").count() - log.matches("lost a relay").count()
}

#[test]
fn a_host_that_is_cut_off_repairs_itself_and_catches_up_later() {
    let Some(Site { fleet, edge, hub: _hub }) = Site::start() else { return };
    fleet.write("edge/data/flag", "good");
    fleet.write("fix.toml", &format!("name = 'fix'\n{}", note("fixed", "here")));
    let probe = "probe = [{ id = 'p', call = 'files.read:data/flag', every = '200ms' }]";
    let rule = "id = 'r'\nfrom = 'p'\nwhen = \"event.data.text == 'bad'\"\ndispatch = 'fix.toml'";
    fleet.write("gauge.toml", &format!("name = 'g'\non = 'edge'\n{probe}\n[[rule]]\n{rule}"));
    fleet.wvm(&["apply", "gauge.toml"]).code(0).says("It runs on edge");
    fleet.wvm(&["doctor"]).code(0);

    edge.shell("nft add rule chaos input drop");
    fleet.write("edge/data/flag", "bad");
    wait_for("the repair", || fleet.read("edge/data/log") == "fixed ");
    let waiting = fleet.launch(&note("later", "edge"));
    wait_for("it to be down", || fleet.member("edge")["alive"] == false);
    wait_for("it to know", || fleet.log("edge").contains("cut off from the fleet"));
    fleet.wvm(&["runs"]).says("no answer from edge");
    fleet.write("gauge.toml", "name = 'missed'\non = '*'\n[[rule]]\nid = 'r'\nfrom = 'alerts'\nemit = 'e'");
    fleet.wvm(&["apply", "gauge.toml"]).code(0).says("edge will hear of this");

    edge.shell("nft flush chain chaos input");
    assert_eq!(fleet.finish(&waiting)["status"], "succeeded");
    wait_for("the gauge", || fleet.count("edge", "SELECT count(*) FROM gauges WHERE name = 'missed'") == Some(1));
    wait_for("its incident", || {
        fleet.wvm(&["incidents", "--host", "edge", "--json"]).stdout.contains("\"dispatched\"")
    });
    fleet.wvm(&["runs", "--name", "fix"]).code(0).says("succeeded");
    let incidents = fleet.wvm(&["incidents"]).stdout;
    assert!(!incidents.contains("Host a is down"), "the edge has spread its own view:\n{incidents}");
    assert_eq!(["a", "b"].map(|host| fleet.log(host).matches("member is down").count()), [1, 1]);

    // The second link may come back some seconds after the first.
    wait_for("both of its links", || count_links(&fleet) == 2);
    let copied = wvm(Command::new("cp").arg("-r").arg(fleet.path("edge")).arg(fleet.path("copy")));
    copied.code(0);
    let mut copy = serve(&fleet.fleet.dir, "copy/wvm.toml");
    wait_for("a copy of it to stop", || copy.0.try_wait().unwrap().is_some());
    fleet.wvm(&["doctor"]).code(1).says("a copy of it");
    fleet.wvm(&["revoke", "edge"]);
    wait_for("its links to be closed", || count_links(&fleet) == 0);
}

#[test]
fn a_large_module_crosses_a_slow_link_that_breaks_on_the_way_and_its_run_is_never_in_doubt() {
    const PADDING: usize = 2_500_000;
    let Some(site) = program(&["tc"]).and_then(|_| Site::start()) else { return };
    let Site { fleet, hub, .. } = &site;
    let mut module = STD.to_vec();
    let padding = wasm_encoder::CustomSection { name: "x".into(), data: vec![7; PADDING].into() };
    wasm_encoder::ComponentSection::append_to_component(&padding, &mut module);
    fs::write(fleet.path("junctions.wasm"), &module).unwrap();
    hub.shell("tc qdisc add dev to0 root tbf rate 256kbit burst 4kb latency 1s");

    let before = site.received();
    let id = fleet.launch("[[step]]\nid = 's'\non = 'place=edge'\nrun = '#echo'\nwith.word = 'arrived'");
    let await_bytes = |count: usize| {
        wait_for("the module to move", || {
            let run = fleet.wvm(&["status", &id, "--json", "--wait", "--timeout", "1s"]).json();
            assert!(["running", "waiting", "succeeded"].contains(&run["status"].as_str().unwrap()), "{}", run["error"]);
            site.received() - before > count
        });
    };
    await_bytes(PADDING / 2);
    // The connection that carries the module is reset at both ends.
    let to_edge = format!("ss -Htn state established dst {}", address(0));
    hub.shell(&format!(
        "until {to_edge} | awk '$2 > 8000 {{ print $4 }}' | grep . >{0}; do :; done",
        fleet.path("busy").display()
    ));
    let port = fleet.read("busy").trim().rsplit(':').next().unwrap().to_owned();
    site.edge.shell(&format!("nft add rule chaos input tcp dport {port} reject with tcp reset"));
    hub.shell(&format!("nft 'add table cut; add chain cut input {{ type filter hook input priority 0; }}; add rule cut input tcp sport {port} reject with tcp reset'"));
    await_bytes(PADDING * 3 / 4);
    await_bytes(PADDING);
    assert_eq!(fleet.finish(&id)["trail"][0]["output"], json!({"word": "arrived"}));
    assert!(site.received() - before < module.len() * 13 / 10, "it began again: {}", site.received() - before);
    assert!(!fleet.log("a").contains("member is down"));
}
