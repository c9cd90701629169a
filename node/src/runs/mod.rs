//! Runs on this host: taking them, moving them on, and knowing where they are.

mod active;
mod amendments;
mod arrival;
mod broadcasts;
mod calls;
mod clones;
mod decisions;
mod driver;
mod endings;
mod full_disk;
mod handover;
mod held;
mod incident_notes;
mod intake;
mod keepers;
mod lease_recovery;
mod load;
mod mailbox;
mod messages;
mod moves;
mod orders;
mod parked;
mod programs;
mod residents;
mod restored;
mod search;
mod sending;
mod sole_resolver;
mod step;
mod stranded;
mod view;
mod witness;

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::Result;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use wvm_fleet::Tree;
use wvm_types::{Name, RunId, Time, Trust};
use wvm_worklet::Verifier;

use self::{
    active::ActiveRuns, endings::Asked, full_disk::FullDiskLimiter, lease_recovery::Heard, programs::Programs,
    stranded::StrandedRuns, witness::Witnessed,
};
use crate::{
    Basics, CurrentSettings, Deployments, Env, Events, Journal, Locks, Members, Modules, Names, Peers,
    PrioritySemaphore, Telemetry, TupleStores, gauges::GraphQueue, incidents::Inbox, replication::Replicator,
};

pub use self::{broadcasts::Broadcast, handover::NotTaken, search::Found, sending::frame, view::View};
pub(crate) use self::{calls::CallSource, held::HeldRun, incident_notes::notices_blocked, parked::ParkedRuns};

/// The other parts that runs use, besides the [`Basics`].
pub(crate) struct RunParts {
    pub members: Arc<Members>,
    pub modules: Arc<Modules>,
    pub tuple_stores: Arc<TupleStores>,
    pub deployments: Arc<Deployments>,
    pub names: Arc<Names>,
    pub events: Arc<Events>,
    /// The journal must tell it of each commit.
    pub parked: Arc<ParkedRuns>,
}

/// The runs that this host has in custody.
pub struct Census {
    pub active: usize,
    /// With the stranded ones that it answers for.
    pub in_doubt: Vec<RunId>,
    pub parked: usize,
}

pub struct RunManager {
    /// This host.
    name: Name,
    env: Arc<Env>,
    trust: Arc<Trust>,
    verifier: Arc<Verifier>,
    settings: CurrentSettings,
    journal: Arc<Journal>,
    peers: Arc<Peers>,
    replicator: Arc<Replicator>,
    telemetry: Arc<dyn Telemetry>,
    graph: GraphQueue,
    inbox: Inbox,
    members: Arc<Members>,
    modules: Arc<Modules>,
    tuple_stores: Arc<TupleStores>,
    deployments: Arc<Deployments>,
    names: Arc<Names>,
    events: Arc<Events>,
    active: Arc<ActiveRuns>,
    parked: Arc<ParkedRuns>,
    locks: Arc<Locks>,
    programs: Programs,
    junction_slots: PrioritySemaphore,
    full_disk: FullDiskLimiter,
    asked: Asked,
    /// The runs that this host is taking over for an operator.
    resolving: Mutex<BTreeSet<RunId>>,
    stranded: Mutex<StrandedRuns>,
    witnessed: Witnessed,
    /// Held while a slot of a lock with several keepers is granted or freed.
    granting: tokio::sync::Mutex<()>,
    heard: Heard,
    /// Whether no host of the fleet is ever lost or rebuilt, as in `wvm test`.
    is_in_fixed_fleet: AtomicBool,
    /// When the host started, by [`Env::steady`].
    started: Time,
    /// Once this is cancelled, no attempt begins a first change.
    stopping: CancellationToken,
    /// The attempts that have begun a change, until their end is committed.
    changing: TaskTracker,
}

impl RunManager {
    pub(crate) fn open(basics: &Basics, parts: RunParts) -> Result<Arc<Self>> {
        let RunParts { members, modules, tuple_stores, deployments, names, events, parked } = parts;
        let manager = Self {
            name: basics.name.clone(),
            env: basics.env.clone(),
            trust: basics.trust.clone(),
            verifier: basics.verifier.clone(),
            settings: basics.settings.clone(),
            journal: basics.journal.clone(),
            peers: basics.peers.clone(),
            replicator: basics.replicator.clone(),
            telemetry: basics.telemetry.clone(),
            graph: basics.graph.clone(),
            inbox: basics.inbox.clone(),
            active: Arc::default(),
            locks: Locks::open(basics.env.clone(), basics.journal.clone())?,
            programs: Programs::new(basics.env.clone(), modules.clone()),
            junction_slots: PrioritySemaphore::new(basics.env.clone()),
            full_disk: FullDiskLimiter::default(),
            asked: Asked::default(),
            resolving: Mutex::default(),
            stranded: Mutex::default(),
            witnessed: Witnessed::default(),
            granting: Default::default(),
            heard: Heard::default(),
            is_in_fixed_fleet: AtomicBool::new(false),
            started: basics.env.steady(),
            stopping: CancellationToken::new(),
            changing: TaskTracker::new(),
            members,
            modules,
            tuple_stores,
            deployments,
            names,
            events,
            parked,
        };
        manager.follow_settings();
        Ok(Arc::new(manager))
    }

    pub(crate) fn follow_settings(&self) {
        self.junction_slots.set_limit(self.settings.get().limits.junctions);
    }

    pub(crate) fn note_fixed_fleet(&self) {
        self.is_in_fixed_fleet.store(true, Ordering::Relaxed);
    }

    fn is_in_fixed_fleet(&self) -> bool {
        self.is_in_fixed_fleet.load(Ordering::Relaxed)
    }

    pub fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    pub fn census(&self) -> Result<Census> {
        let (active, mut in_doubt) = self.active.census(&self.name);
        in_doubt.extend(self.stranded_runs()?);
        in_doubt.sort();
        in_doubt.dedup();
        Ok(Census { active, in_doubt, parked: self.parked.count() })
    }

    /// From now on no attempt begins a first change.
    pub fn stop(&self) {
        self.stopping.cancel();
        self.changing.close();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Ends, after [`RunManager::stop`], once the end of every change that was under way is committed.
    pub async fn changes_ended(&self) {
        self.changing.wait().await;
    }

    pub fn changes_under_way(&self) -> usize {
        self.changing.len()
    }

    fn tree(&self) -> Arc<Tree> {
        self.names.tree()
    }
}
