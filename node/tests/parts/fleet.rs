//! The test's environment.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt as _, future::BoxFuture};
use http::{Method, StatusCode};
use parking_lot::Mutex;
use rand::{SeedableRng as _, rngs::StdRng};
use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::watch;
use wvm_adapters::{AdaptersSpec, HostState, Prepared};
use wvm_fleet::{Authority, Enrolment, LinkError, Member, Membership, Reply, new_key};
use wvm_node::{
    AlertClaims, Clock, Connection, Env, Journal, Modules, Peers, Reading, Transport, TupleStores,
    runs::{self, ParkedRuns, RunManager, RunParts, RunSettings},
};
use wvm_protocol::peer;
use wvm_registry::oci::Address;
use wvm_types::{
    Attributes, Capability, ClockStep, Digest, Event, Fault as CallFault, Identity, Name, Signer, Span, Time, to_json,
};
use wvm_worklet::{Reason, Refusal, Run};

pub const START: Time = Time::from_millis(1_900_000_000_000);

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

struct TestClock {
    now: Mutex<Time>,
    steps: watch::Sender<ClockStep>,
}

impl Clock for TestClock {
    fn read(&self) -> Reading {
        Reading { now: *self.now.lock(), steps: *self.steps.borrow() }
    }

    fn resume(&self, steps: ClockStep) {
        self.steps.send_replace(steps);
    }

    fn steps(&self) -> watch::Receiver<ClockStep> {
        self.steps.subscribe()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Unreachable,
    /// The host does what it is asked, and its answer never comes.
    AnswerLost,
}

pub struct Host {
    pub env: Arc<Env>,
    pub journal: Arc<Journal>,
    pub peers: Arc<Peers>,
    pub stores: Arc<TupleStores>,
    pub claims: AlertClaims,
    pub runs: Arc<RunManager>,
    fault: Mutex<Option<Fault>>,
}

pub struct Fleet {
    hosts: BTreeMap<Name, Host>,
    members: Arc<Membership>,
    clock: Arc<TestClock>,
    pub operator: Signer,
    _dir: TempDir,
}

impl Fleet {
    pub async fn of(names: &[&str]) -> Arc<Self> {
        let dir = tempfile::tempdir().unwrap();
        let authority = Authority::new(START).unwrap();
        let enrol = |who: Enrolment| authority.enrol(&who, new_key(), START).unwrap().signer;
        let members = Arc::new(Membership::new(Arc::default()));
        let clock = Arc::new(TestClock { now: Mutex::new(START), steps: watch::Sender::default() });
        let link = Arc::<OnceLock<Weak<Self>>>::default();
        let mut hosts = BTreeMap::new();
        for (seed, text) in (0..).zip(names) {
            let me = name(text);
            let signer = enrol(Enrolment::host(me.clone(), BTreeMap::new()));
            members.update(Member::first(&signer, text.to_string()));
            let folder = dir.path().join(text);
            std::fs::create_dir(&folder).unwrap();

            let env = Env::new(clock.clone(), StdRng::seed_from_u64(seed));
            let parked = Arc::<ParkedRuns>::default();
            let told = parked.clone();
            let journal = Journal::open(env.clone(), &folder.join("journal.db"), move |it| told.on_commit(it)).unwrap();
            let transport = Arc::new(Calls { fleet: link.clone(), from: signer.identity.clone() });
            let peers = Peers::new(env.clone(), me.clone(), members.clone(), transport.clone());
            let modules =
                Modules::open(env.clone(), me.clone(), peers.clone(), transport, &folder.join("modules")).await;
            let parts = RunParts {
                env: env.clone(),
                trust: authority.trust().clone(),
                members: members.clone(),
                journal: journal.clone(),
                peers: peers.clone(),
                modules: modules.unwrap(),
                names: watch::channel(Arc::default()).1,
                parked,
            };
            let runs = RunManager::new(parts, run_settings(signer, folder)).unwrap();
            runs.start(Box::new(NoGauges)).unwrap();
            let stores = TupleStores::new(env.clone(), me.clone(), journal.clone(), peers.clone());
            let claims = AlertClaims::new(env.clone(), me.clone(), journal.clone(), members.clone(), peers.clone());
            hosts.insert(me, Host { env, journal, peers, stores, claims, runs, fault: Mutex::default() });
        }
        let operator = enrol(Enrolment::operator(name("operator"), []));
        let fleet = Arc::new(Self { hosts, members, clock, operator, _dir: dir });
        link.set(Arc::downgrade(&fleet)).unwrap();
        fleet
    }

    pub fn host(&self, host: &str) -> &Host {
        &self.hosts[&name(host)]
    }

    pub fn fail(&self, host: &str, fault: Option<Fault>) {
        *self.host(host).fault.lock() = fault;
    }

    pub fn declare_down(&self, host: &str) {
        let mut member = self.members.get(&name(host)).unwrap();
        member.alive = false;
        self.members.update(member);
    }

    pub fn pass(&self, span: Span) {
        let mut now = self.clock.now.lock();
        *now = *now + span;
    }
}

/// One host's transport, which calls the other hosts' parts.
struct Calls {
    fleet: Arc<OnceLock<Weak<Fleet>>>,
    from: Arc<Identity>,
}

struct Call {
    fleet: Arc<Fleet>,
    from: Arc<Identity>,
    to: Name,
}

impl Calls {
    fn fleet(&self) -> Arc<Fleet> {
        self.fleet.get().unwrap().upgrade().unwrap()
    }
}

impl Transport for Calls {
    fn connect<'a>(&'a self, member: &'a Member) -> BoxFuture<'a, Result<Box<dyn Connection>, LinkError>> {
        let call = Call { fleet: self.fleet(), from: self.from.clone(), to: member.identity.name.clone() };
        let connected = match self.is_live(member) {
            true => Ok(Box::new(call) as Box<dyn Connection>),
            false => Err(LinkError::NotSent("there is no route".into())),
        };
        std::future::ready(connected).boxed()
    }

    fn connect_live<'a>(&'a self, member: &'a Member) -> BoxFuture<'a, Result<Box<dyn Connection>, LinkError>> {
        self.connect(member)
    }

    fn is_live(&self, member: &Member) -> bool {
        *self.fleet().hosts[&member.identity.name].fault.lock() != Some(Fault::Unreachable)
    }

    fn download<'a>(&'a self, _: &'a Address, _: Digest) -> BoxFuture<'a, Result<Bytes, wvm_registry::Error>> {
        panic!("no test has a registry")
    }
}

impl Connection for Call {
    fn request<'a>(
        &'a self,
        _: Method,
        path: &'a str,
        body: Bytes,
        _: Duration,
    ) -> BoxFuture<'a, Result<Reply, LinkError>> {
        let host = &self.fleet.hosts[&self.to];
        let answer = async move {
            let json = if path == peer::SWAP_TUPLES.path {
                to_json(&host.stores.swap(&self.from, serde_json::from_slice(&body).unwrap()).await.unwrap().unwrap())
            } else if path == peer::DELIVER.path {
                host.runs.clone().receive(&body, &self.from.name).await.unwrap();
                Vec::new()
            } else if path == peer::UPDATE.path {
                let (run, situation) = host.runs.open_update(&body).unwrap();
                to_json(&host.runs.receive_update(&run, &situation).await.unwrap())
            } else if path == peer::PREFETCH.path {
                Vec::new()
            } else {
                assert_eq!(path, peer::LOAD.path);
                to_json(&0.5)
            };
            match *host.fault.lock() {
                Some(_) => Err(LinkError::Unanswered("it hung up".into())),
                None => Ok(Reply { status: StatusCode::OK, body: json.into() }),
            }
        };
        answer.boxed()
    }
}

fn run_settings(signer: Signer, folder: PathBuf) -> RunSettings {
    let state = HostState {
        identity: signer.identity.clone(),
        revocations: Arc::default(),
        command_notes: folder,
        cursor_key: Digest::of(b""),
        open_logs: Arc::default(),
    };
    let adapters = Arc::new(AdaptersSpec::default().build(Vec::new(), state));
    RunSettings { signer, adapters, maintenance: Default::default(), max_runs: 100, max_junctions: 1 }
}

/// A host with no gauges and no names, whose runs only wait.
struct NoGauges;

impl runs::Host for NoGauges {
    fn freeze(&self) -> Option<String> {
        None
    }

    fn is_draining(&self) -> bool {
        false
    }

    fn check_template(&self, _: &Run) -> Result<(), Refusal> {
        Ok(())
    }

    fn prepare(&self, _: &Run, call: &Capability, _: Value) -> Result<Prepared, CallFault> {
        panic!("no test calls {call}")
    }

    fn emit<'a>(&'a self, _: &Run, kind: &'a str, _: Value) -> BoxFuture<'a, Result<(), CallFault>> {
        panic!("no test emits {kind}")
    }

    fn ingest(&self, _: Vec<Event>) -> BoxFuture<'_, anyhow::Result<()>> {
        panic!("no test awaits a run's end")
    }

    fn observe_message(&self, _: Event, _: Attributes) -> BoxFuture<'_, anyhow::Result<()>> {
        panic!("no test sends a message")
    }

    fn see_to_export(&self, _: &Run, _: u32) {}

    fn review_exports(&self) {}

    fn note_step(&self, _: &Run, _: usize) {}

    fn note_ending(&self, _: &Run) {}

    fn note_change(&self, _: &Capability) {}

    fn note_refusal(&self, _: Reason) {}
}
