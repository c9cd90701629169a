//! The gauges that run on this host: their probes, their graph, and the events that cross to other hosts.

mod arrivals;
mod decisions;
mod engine;
mod hub_copies;
mod outbox;
mod pending;
mod probe;
mod queue;
mod sampler;
mod shared_keys;
mod status;
mod subscribers;

use std::sync::Arc;

use wvm_fleet::Membership;
use wvm_types::Name;

use crate::{
    CurrentSettings, Deployments, Env, Events, Incidents, Journal, Members, Modules, Names, Peers, Schemas, Telemetry,
    incidents::Inbox, replication::HostRecords, runs::RunManager,
};

pub(crate) use self::{
    engine::Engine,
    outbox::Links,
    queue::{GraphQueue, Work},
};
pub use self::{
    hub_copies::HubCopies,
    outbox::{Broker, Outbox, PARCEL_BYTES, Parcel},
    status::Gauges,
    subscribers::Subscribers,
};

/// The other parts of the host, which the graph's task and the probes use.
pub(crate) struct EngineParts {
    pub env: Arc<Env>,
    /// This host.
    pub name: Name,
    pub settings: CurrentSettings,
    pub journal: Arc<Journal>,
    pub members: Arc<Membership>,
    pub telemetry: Arc<dyn Telemetry>,
    pub graph: GraphQueue,
    pub modules: Arc<Modules>,
    pub deployments: Arc<Deployments>,
    pub names: Arc<Names>,
    pub schemas: Arc<Schemas>,
    pub events: Arc<Events>,
    pub runs: Arc<RunManager>,
    pub outbox: Arc<Outbox>,
    pub peers: Arc<Peers>,
    pub host_records: Arc<HostRecords>,
    pub inbox: Inbox,
    pub incidents: Arc<Incidents>,
    pub gossip: Arc<Members>,
    pub subscribers: Arc<Subscribers>,
}
