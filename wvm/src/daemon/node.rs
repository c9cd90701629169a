//! The parts of a running host, shared by all its tasks.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::error;
use wvm_fleet::{Links, Membership, SwimInput, clock};
use wvm_registry::{Pin, Registry};
use wvm_sandbox::Sandbox;
use wvm_store::Store;
use wvm_types::{ClockStep, Name, Time, Trust};
use wvm_worklet::{Verifier, World as _};

use super::{
    gauges::Gauges,
    modules::PrefetchHints,
    names::Names,
    notifier::Notifier,
    runs::{ActiveRuns, Asked, FullDiskLimiter, Locks, ParkedRuns, PrioritySemaphore},
    schemas::Schemas,
    settings::Settings,
    supervisor::Supervisor,
    telemetry::Metrics,
    view::View,
};

pub struct Node {
    pub name: Name,
    pub trust: Arc<Trust>,
    pub settings: RwLock<Arc<Settings>>,
    pub verifier: Verifier,
    pub store: Store,
    pub tasks: Supervisor,
    pub registry: Registry,
    pub _std: Pin,
    pub sandbox: Sandbox,
    pub links: Arc<Links>,
    pub members: Arc<Membership>,
    pub swim: mpsc::Sender<SwimInput>,
    pub active: Arc<ActiveRuns>,
    pub locks: Locks,
    pub junction_slots: PrioritySemaphore,
    pub notifier: Arc<Notifier>,
    pub parked: Arc<ParkedRuns>,
    pub full_disk: FullDiskLimiter,
    pub asked: Asked,
    /// When the daemon started, by [`clock::steady`].
    pub started: Time,
    /// The sum of the clock's steps that the journal had at the start.
    pub initial_clock_steps: ClockStep,
    pub is_draining: AtomicBool,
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
        View::new(self, clock::read())
    }

    /// Waits until this host's certificate is in date, since what it signed before that would never verify.
    pub async fn certified_world(&self) -> View<'_> {
        loop {
            let settings = self.settings();
            let world = self.world();
            let Err(why) = world.signer().identity.valid_at(world.now()) else { return world };
            error!("a run waits until this host has joined again and been sent SIGHUP: {why}");
            while Arc::ptr_eq(&settings, &self.settings()) && world.signer().identity.valid_at(clock::now()).is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
