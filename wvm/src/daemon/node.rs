//! The parts of a running host, shared by all its tasks.

use std::sync::{Arc, atomic::AtomicBool};

use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use wvm_fleet::{Links, Membership, SwimInput};
use wvm_node::{AlertClaims, Env, Journal, Modules, Peers, TupleStores, runs::RunManager};
use wvm_types::{ClockStep, Name, Trust};

use super::{gauges::Gauges, names::Names, schemas::Schemas, settings::Settings, telemetry::Metrics};

pub struct Node {
    pub name: Name,
    pub trust: Arc<Trust>,
    pub settings: RwLock<Arc<Settings>>,
    pub env: Arc<Env>,
    pub journal: Arc<Journal>,
    pub peers: Arc<Peers>,
    pub modules: Arc<Modules>,
    pub tuple_stores: Arc<TupleStores>,
    pub alert_claims: AlertClaims,
    pub links: Arc<Links>,
    pub members: Arc<Membership>,
    pub swim: mpsc::Sender<SwimInput>,
    /// The sum of the clock's steps that the journal had at the start.
    pub initial_clock_steps: ClockStep,
    pub is_draining: AtomicBool,
    pub runs: Arc<RunManager>,
    pub gauges: Gauges,
    pub names: Names,
    pub schemas: Schemas,
    /// Told of each revocation.
    pub revoked: watch::Sender<()>,
    /// Why the last reload was refused, if it was.
    pub refused_reload: RwLock<Option<String>>,
    pub metrics: Metrics,
    pub spans: mpsc::Sender<Value>,
}

impl Node {
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }
}
