//! Runs on this host: taking them, moving them on, and knowing where they are.

mod active;
mod amendments;
mod clones;
mod decisions;
mod driver;
mod endings;
mod full_disk;
mod handover;
mod held;
mod host;
mod intake;
mod load;
mod mailbox;
mod messages;
mod moves;
mod orders;
mod parked;
mod residents;
mod restored;
mod search;
mod sending;
mod step;
mod view;

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use wvm_adapters::Adapters;
use wvm_fleet::{Membership, Tree};
use wvm_jacket::Calendar;
use wvm_types::{Name, Signer, Time, Trust};
use wvm_worklet::Verifier;

use self::{active::ActiveRuns, endings::Asked, full_disk::FullDiskLimiter};
use crate::{Env, Journal, Locks, Modules, Peers, PrioritySemaphore};

pub use self::{
    handover::NotTaken, held::HeldRun, host::Host, parked::ParkedRuns, search::Found, sending::frame, view::View,
};

/// What a reload or a renewed certificate can change.
pub struct RunSettings {
    pub signer: Signer,
    pub adapters: Arc<Adapters>,
    pub maintenance: Calendar,
    /// How many runs may be in memory, and how many of their junctions may run at once.
    pub max_runs: usize,
    pub max_junctions: usize,
}

/// The other parts that runs use.
pub struct RunParts {
    pub env: Arc<Env>,
    pub trust: Arc<Trust>,
    pub members: Arc<Membership>,
    pub journal: Arc<Journal>,
    pub peers: Arc<Peers>,
    pub modules: Arc<Modules>,
    /// The journal must tell it of each commit.
    pub parked: Arc<ParkedRuns>,
    pub names: watch::Receiver<Arc<Tree>>,
}

/// How many runs this host has in custody.
pub struct Census {
    pub active: usize,
    pub in_doubt: usize,
    pub parked: usize,
}

pub struct RunManager {
    /// This host.
    name: Name,
    env: Arc<Env>,
    trust: Arc<Trust>,
    members: Arc<Membership>,
    journal: Arc<Journal>,
    peers: Arc<Peers>,
    modules: Arc<Modules>,
    names: watch::Receiver<Arc<Tree>>,
    /// The rest of the host uses the runs too, and so is given only at [`RunManager::start`].
    host: OnceLock<Box<dyn Host>>,
    settings: RwLock<Arc<RunSettings>>,
    verifier: Verifier,
    active: Arc<ActiveRuns>,
    parked: Arc<ParkedRuns>,
    locks: Arc<Locks>,
    junction_slots: PrioritySemaphore,
    full_disk: FullDiskLimiter,
    asked: Asked,
    /// When the host started, by [`Env::steady`].
    started: Time,
    /// Once this is cancelled, no attempt begins a first change.
    stopping: CancellationToken,
    /// The attempts that have begun a change, until their end is committed.
    changing: TaskTracker,
}

impl RunManager {
    pub fn new(parts: RunParts, settings: RunSettings) -> Result<Arc<Self>> {
        let RunParts { env, trust, members, journal, peers, modules, parked, names } = parts;
        let junction_slots = PrioritySemaphore::new(env.clone());
        junction_slots.set_limit(settings.max_junctions);
        Ok(Arc::new(Self {
            name: settings.signer.identity.name.clone(),
            host: OnceLock::new(),
            settings: RwLock::new(Arc::new(settings)),
            verifier: Verifier::new(trust.clone()),
            active: Arc::default(),
            locks: Locks::open(env.clone(), journal.clone())?,
            full_disk: FullDiskLimiter::default(),
            asked: Asked::default(),
            started: env.steady(),
            stopping: CancellationToken::new(),
            changing: TaskTracker::new(),
            junction_slots,
            env,
            trust,
            members,
            journal,
            peers,
            modules,
            names,
            parked,
        }))
    }

    pub fn configure(&self, settings: RunSettings) {
        self.junction_slots.set_limit(settings.max_junctions);
        *self.settings.write() = Arc::new(settings);
    }

    pub fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    pub fn census(&self) -> Census {
        let (held, in_doubt) = self.active.census(&self.name);
        Census { active: held - in_doubt, in_doubt, parked: self.parked.count() }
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

    fn settings(&self) -> Arc<RunSettings> {
        self.settings.read().clone()
    }

    fn host(&self) -> &dyn Host {
        &**self.host.get().expect("no run is taken before the start")
    }

    fn tree(&self) -> Arc<Tree> {
        self.names.borrow().clone()
    }
}
