//! A fleet whose faults the test switches on and off by hand.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::json;
use wvm_adapters::{AdaptersSpec, HostState};
use wvm_fleet::Enrolment;
use wvm_node::{Guest, Guests, Node, Telemetry};
use wvm_protocol::{Answer, Request};
use wvm_testfleet::{Discovery, Equipment, Identities, Scenario, Scheduler, TestFleet};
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
}

/// Runs a test on a fleet of these hosts, once they have found each other. The hosts `owner` and `mirror` share a store.
pub fn with_fleet(hosts: &[&str], test: impl AsyncFnOnce(&Rig)) {
    let identities = Identities::new(START - Span::days(1)).unwrap();
    let story = async |scheduler| {
        let rig = Arc::new_cyclic(|rig: &Weak<Rig>| {
            let mut fleet =
                TestFleet::new(scheduler, rig.clone(), identities.trust().clone(), START, Discovery::Gossip);
            for host in hosts {
                let signer = identities.enrol(&Enrolment::host(name(host), BTreeMap::new())).unwrap();
                fleet.add_host(signer, Default::default(), true);
            }
            let operator = identities.enrol(&Enrolment::operator(name("operator"), [])).unwrap();
            Rig { fleet: Arc::new(fleet), operator, identities, cuts: Mutex::default(), released: Mutex::default() }
        });
        for host in hosts {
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

struct Nothing;

impl Telemetry for Nothing {}

impl Guests for Nothing {
    fn is_compiled(&self, _: &Digest) -> bool {
        false
    }

    fn load<'a>(
        self: Arc<Self>,
        _: Digest,
        _: BoxFuture<'a, Result<Bytes, String>>,
    ) -> BoxFuture<'a, Result<Box<dyn Guest>, String>> {
        Box::pin(async { Err("these tests run no junction".into()) })
    }
}

impl Scenario for Rig {
    fn equip(&self, host: &Name) -> Equipment {
        let adapters = match host.as_str() {
            "owner" => json!({"store": {"s": {"mirrors": "mirror"}}}),
            "mirror" => json!({"store": {"s": {"owner": "owner"}}}),
            _ => json!({}),
        };
        let state = HostState {
            identity: self.identities.enrol(&Enrolment::host(host.clone(), BTreeMap::new())).unwrap().identity,
            revocations: self.identities.trust().revocations.clone(),
            command_notes: Default::default(),
            cursor_key: Digest::of(b""),
            open_logs: Default::default(),
        };
        let grants =
            serde_json::from_value(json!([{"to": "operator:operator", "allow": ["names.bind:services/*"]}])).unwrap();
        let machine = serde_json::from_value::<AdaptersSpec>(adapters).unwrap().build(grants, state);
        Equipment { machine: Arc::new(machine), guests: Arc::new(Nothing), telemetry: Arc::new(Nothing) }
    }

    fn transit(&self, from: &Name, to: &Name) -> Option<Duration> {
        (!self.cuts.lock().contains(&(from.clone(), to.clone()))).then_some(Duration::from_millis(1))
    }

    fn lacks_route(&self, host: &Name, path: &str) -> bool {
        self.released.lock().contains(host) && path.starts_with("/peer/v1/map")
    }
}
