//! A fleet whose faults the test switches on and off by hand.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use wvm_adapters::{AdaptersSpec, HostState};
use wvm_fleet::{Enrolment, GOSSIP_PATH, MEMBER_RECORDS_PATH};
use wvm_node::{Guest, Guests, Node, Telemetry};
use wvm_protocol::{Answer, Request};
use wvm_sandbox::{Ending, Host, Input, Logs};
use wvm_store::MemoryDisk;
use wvm_testfleet::{Commit, Discovery, Equipment, Fate, Identities, Scenario, Scheduler, TestFleet};
use wvm_types::{Digest, Name, Signer, Span, Time};

pub const START: Time = Time::from_millis(1_900_000_000_000);

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub struct Rig {
    pub fleet: Arc<TestFleet>,
    pub operator: Signer,
    identities: Identities,
    /// The links that lose everything, each from its first host to its second.
    cuts: Mutex<BTreeSet<(Name, Name)>>,
    /// The hosts that answer as those of release 0.1 do.
    pub released: Mutex<BTreeSet<Name>>,
    /// The hosts whose commits fail.
    pub sick: Mutex<BTreeSet<Name>>,
    /// Whether all gossip is refused, while other requests get through.
    pub refuses_gossip: AtomicBool,
    /// Each host has its journal in here.
    pub dir: TempDir,
}

/// Runs a test on a fleet of these hosts, once they have found each other. The hosts `owner` and `mirror` share a store.
pub fn with_fleet(hosts: &[&str], test: impl AsyncFnOnce(&Rig)) {
    let identities = Identities::new(START - Span::days(1)).unwrap();
    let story = async |scheduler| {
        let rig = Arc::new_cyclic(|rig: &Weak<Rig>| {
            let mut fleet =
                TestFleet::new(scheduler, rig.clone(), identities.trust().clone(), START, Discovery::Gossip)
                    .verifying_apart();
            for host in hosts {
                let signer = identities.enrol(&Enrolment::host(name(host), BTreeMap::new())).unwrap();
                fleet.add_host(signer, Default::default(), true);
            }
            let operator = identities.enrol(&Enrolment::operator(name("operator"), [])).unwrap();
            let (cuts, released, sick, refuses_gossip) = Default::default();
            Rig {
                fleet: Arc::new(fleet),
                operator,
                identities,
                cuts,
                released,
                sick,
                refuses_gossip,
                dir: tempfile::tempdir().unwrap(),
            }
        });
        for host in hosts {
            let disk = MemoryDisk::with_log(&rig.dir.path().join(host)).unwrap();
            rig.fleet.reuse_disk(&name(host), disk).unwrap();
            rig.start(host).await;
        }
        until(|| hosts.iter().all(|host| rig.node(host).peers().live_others().len() == hosts.len() - 1)).await;
        // A host that crashed before it had stored the members would know only its seed, which a test may crash too.
        let stored = |host: &str| rig.fleet.disk(&name(host)).unwrap().read(|journal| journal.members()).unwrap().len();
        until(|| hosts.iter().all(|host| stored(host) == hosts.len())).await;
        test(&rig).await;
        assert_eq!(rig.fleet.task_failure(), None);
    };
    Scheduler::run(Some(0), 5_000_000, story).unwrap();
}

/// Lets up to ten minutes of the fleet's time pass.
pub async fn until(holds: impl Fn() -> bool) {
    for _ in 0..6000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("it never came to that");
}

impl Rig {
    pub fn node(&self, host: &str) -> Arc<Node> {
        self.fleet.node(&name(host)).unwrap()
    }

    pub async fn start(&self, host: &str) {
        self.fleet.start(&name(host)).await.unwrap();
    }

    pub fn crash(&self, host: &str) {
        self.fleet.crash(&name(host));
    }

    pub fn cut(&self, from: &str, to: &str) {
        self.cuts.lock().insert((name(from), name(to)));
    }

    pub fn mend(&self) {
        self.cuts.lock().clear();
    }

    pub async fn call<A: Answer>(&self, host: &str, request: Request<A>) -> A {
        self.fleet.call(&self.operator.identity, &name(host), request).await.unwrap()
    }
}

/// No telemetry, and guests that only make the call or raise the event that their arguments name.
struct Nothing;

impl Telemetry for Nothing {}

impl Guests for Nothing {
    fn is_compiled(&self, _: &Digest) -> bool {
        true
    }

    fn load<'a>(
        self: Arc<Self>,
        _: Digest,
        _: &'a dyn wvm_node::ModuleSource,
    ) -> BoxFuture<'a, Result<Box<dyn Guest>, String>> {
        Box::pin(async { Ok(Box::new(Self) as Box<dyn Guest>) })
    }
}

thread_local! {
    /// How many guests have started, and how many of them have had an answer to a call or an event.
    pub static GUESTS: Cell<[usize; 2]> = Cell::default();
}

impl Guest for Nothing {
    fn run<'a>(&'a self, input: Input<'a>, host: &'a mut dyn Host, _: &'a Logs) -> BoxFuture<'a, Ending> {
        Box::pin(async move {
            host.begin();
            GUESTS.with(|it| it.update(|[started, answered]| [started + 1, answered]));
            match (input.args["call"].as_str(), input.args["emit"].as_str()) {
                (Some(call), _) => drop(host.call(call, input.args["args"].clone()).await.unwrap()),
                (_, Some(kind)) => host.emit(kind, json!({})).await.unwrap(),
                _ => return Ending::Succeeded { output: json!({}), state: None },
            }
            GUESTS.with(|it| it.update(|[started, answered]| [started, answered + 1]));
            Ending::Succeeded { output: json!({}), state: None }
        })
    }
}

impl Scenario for Rig {
    fn equip(&self, host: &Name) -> Equipment {
        let adapters = match host.as_str() {
            "owner" => json!({"store": {"s": {"mirrors": "mirror"}}}),
            "mirror" => json!({"store": {"s": {"owner": "owner"}}}),
            _ => json!({"store": {"own": {}}}),
        };
        let state = HostState {
            identity: self.identities.enrol(&Enrolment::host(host.clone(), BTreeMap::new())).unwrap().identity,
            revocations: self.identities.trust().revocations.clone(),
            command_notes: Default::default(),
            cursor_key: Digest::of(b""),
            open_logs: Default::default(),
        };
        let grants = serde_json::from_value(
            json!([{"to": "operator:operator", "allow": ["names.bind:services/*", "store.*:own"]}]),
        )
        .unwrap();
        let machine = serde_json::from_value::<AdaptersSpec>(adapters).unwrap().build(grants, state);
        Equipment { machine: Arc::new(machine), guests: Arc::new(Nothing), telemetry: Arc::new(Nothing) }
    }

    fn transit(&self, from: &Name, to: &Name) -> Option<Duration> {
        (!self.cuts.lock().contains(&(from.clone(), to.clone()))).then_some(Duration::from_millis(1))
    }

    fn commit(&self, host: &Name) -> Commit {
        Commit { fate: if self.sick.lock().contains(host) { Fate::Fails } else { Fate::Succeeds }, ..Commit::default() }
    }

    fn lacks_route(&self, host: &Name, path: &str) -> bool {
        let is_gossip = path.starts_with(GOSSIP_PATH) || path.starts_with(MEMBER_RECORDS_PATH);
        is_gossip && self.refuses_gossip.load(Ordering::Relaxed)
            || self.released.lock().contains(host) && path.starts_with("/peer/v1/map")
    }
}
