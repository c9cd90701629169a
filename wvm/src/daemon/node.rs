//! The parts of a running host, shared by all its tasks.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::RwLock;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::error;
use wvm_fleet::{Links, Membership, SwimInput, clock};
use wvm_jacket::TUPLE;
use wvm_registry::{Pin, Registry};
use wvm_sandbox::Sandbox;
use wvm_types::{Capability, Event, Identity, Kind, Name, Query, Selector, Signer, Time, Trust};
use wvm_worklet::{Candidate, Run, Site, Verifier, Which, World};

use super::{
    gauges::Gauges,
    modules::PrefetchHints,
    names::Names,
    notifier::Notifier,
    runs::{ActiveRuns, Asked, Locks, ParkedRuns, PrioritySemaphore},
    schemas::Schemas,
    settings::Settings,
    telemetry::Metrics,
};
use crate::journal::{Journal, events, topics, tuples};

pub struct Node {
    pub name: Name,
    pub trust: Arc<Trust>,
    pub settings: RwLock<Arc<Settings>>,
    pub verifier: Verifier,
    pub journal: Journal,
    pub registry: Registry,
    pub _std: Pin,
    pub sandbox: Sandbox,
    pub links: Arc<Links>,
    pub members: Arc<Membership>,
    pub swim: mpsc::Sender<SwimInput>,
    pub active: Arc<ActiveRuns>,
    pub locks: Locks,
    pub junction_slots: PrioritySemaphore,
    pub notifier: Notifier,
    pub parked: ParkedRuns,
    pub asked: Asked,
    pub started: Time,
    pub gauges: Gauges,
    pub names: Names,
    pub schemas: Schemas,
    pub prefetch_hints: PrefetchHints,
    /// Told of each revocation.
    pub revoked: watch::Sender<()>,
    /// Why the last reload was refused, if it was.
    pub refused_reload: RwLock<Option<String>>,
    pub metrics: Metrics,
    pub spans: mpsc::Sender<Value>,
    /// Once this is cancelled, no attempt begins a first change.
    pub stopping: CancellationToken,
    /// Attempts that have begun a change, until their end is committed.
    pub changing: TaskTracker,
}

impl Node {
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }

    /// The sandbox, and the memory that one junction may have.
    pub fn sandbox(&self) -> (&Sandbox, usize) {
        (&self.sandbox, self.settings().limits.junction_memory.as_u64().try_into().unwrap_or(usize::MAX))
    }

    /// This host at this moment, for the pure crates.
    pub fn world(&self) -> View<'_> {
        self.world_at(clock::now())
    }

    /// The same, once this host's certificate is in date: what it signed before that would never verify.
    pub async fn certified_world(&self) -> View<'_> {
        loop {
            let world = self.world();
            let Err(why) = world.signer().identity.valid_at(world.now) else { return world };
            error!("a run waits until this host has joined again and been sent SIGHUP: {why}");
            while Arc::ptr_eq(&world.settings, &self.settings())
                && world.signer().identity.valid_at(clock::now()).is_err()
            {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    pub fn world_at(&self, now: Time) -> View<'_> {
        View { node: self, settings: self.settings(), now, facts: OnceLock::new() }
    }
}

pub struct View<'a> {
    node: &'a Node,
    settings: Arc<Settings>,
    now: Time,
    facts: OnceLock<Value>,
}

impl World for View<'_> {
    fn now(&self) -> Time {
        self.now
    }

    fn signer(&self) -> &Signer {
        &self.settings.credentials.signer
    }

    fn facts(&self) -> Value {
        self.facts.get_or_init(|| self.settings.adapters.host_variable()).clone()
    }

    fn locate(&self, query: &Query) -> Result<Vec<Name>, String> {
        self.node.names.tree().hosts(query)
    }

    fn members(&self, selector: &Selector) -> Vec<Candidate> {
        let members = self.node.members.matching(selector).into_iter();
        members
            .map(|member| Candidate {
                identity: member.identity,
                alive: member.alive && !member.flags.draining,
                interest: member.flags.interest,
            })
            .collect()
    }
}

impl Site for View<'_> {
    fn verifier(&self) -> &Verifier {
        &self.node.verifier
    }

    fn started(&self) -> Time {
        self.node.started
    }

    fn is_linked(&self, host: &Name) -> bool {
        self.node.members.get(host).is_some_and(|member| self.node.links.is_live(&member))
    }

    fn topic_records(&self, topic: &str, prefix: &str) -> Vec<(String, Vec<u8>)> {
        let topic_records = self.node.journal.look(|db| topics::read(db, topic, prefix));
        topic_records.inspect_err(|why| error!("{why:#}")).unwrap_or_default()
    }

    fn first_topic_record(&self, topic: &str, prefix: &str) -> Option<(String, Vec<u8>)> {
        self.node.journal.look(|db| topics::first(db, topic, prefix)).inspect_err(|why| error!("{why:#}")).ok()?
    }

    fn event(&self, kind: &str, since: Time, which: Which) -> Option<(i64, Value)> {
        let as_event = |it: tuples::Change| {
            let (time, data) =
                (Time::from_millis(it.stamp), json!({"key": it.key, "value": it.tuple.map(|tuple| tuple.value)}));
            (
                it.position,
                Event::new(kind, "/stores".into(), it.position.to_string(), time, it.writer, data).into_value(),
            )
        };
        let found = self.node.journal.look(|db| match kind.strip_prefix(TUPLE) {
            Some(store) => Ok(tuples::one(db, store, which, self.now)?.map(as_event)),
            None => events::one(db, kind, since, which),
        });
        found.inspect_err(|why| error!("{why:#}")).ok()?
    }

    fn permits(&self, operator: &Identity, right: &Capability) -> Result<(), String> {
        self.settings.adapters.permits(operator, right).map_err(|why| why.to_string())
    }

    fn may_read(&self, reader: &Identity, kind: &str) -> Result<(), String> {
        self.settings.adapters.guard(reader, "subscribe", kind).map_err(|why| why.to_string())
    }

    fn freeze(&self, needs: &[Capability]) -> Option<String> {
        self.node.freeze().filter(|_| needs.iter().any(|need| self.settings.adapters.may_change(need)))
    }

    fn is_revoked(&self, run: &Run) -> bool {
        let (revocations, root) = (&self.node.trust.revocations, run.root());
        revocations.check(&run.signer).is_err()
            || run.bounds().is_some()
                && revocations.latest(Kind::Host, &root.origin).is_some_and(|at| root.launched <= at)
    }

    fn opening(&self, needs: &[Capability]) -> Option<Time> {
        match needs.iter().any(|need| self.settings.adapters.may_change(need)) {
            true => self.settings.maintenance.opening(self.now),
            false => Some(self.now),
        }
    }
}
