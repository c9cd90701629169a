//! All that a host does: runs, gauges, events, names, modules and membership. [`Node`] puts the parts together.
//!
//! Each part has private fields, and is given only what it uses. None opens a socket, reads the system's clock or starts
//! a task by itself, so the simulator and `wvm test` run this very code. `clippy.toml` keeps it so. Every `select!` is
//! `biased`, since the simulator could not repeat tokio's own random choice.

pub mod attempt;
pub mod builtin;
pub mod program;
pub mod runs;
pub mod sealed;

mod audit;
mod copies;
mod deployments;
mod downloads;
mod env;
mod ephemeral;
mod events;
mod gauges;
mod guests;
mod incidents;
mod journal;
mod locks;
mod machine;
mod members;
mod modules;
mod names;
mod node;
mod notifier;
mod one_way;
mod peers;
mod planted;
mod priority;
mod reconfigurer;
mod replication;
mod schemas;
mod settings;
mod supervisor;
mod telemetry;
#[cfg(test)]
mod tests;
mod tokens;
mod transport;
mod tuple_stores;
mod upkeep;
mod vouching;

use self::{
    journal::{PAUSE_AFTER_FAULT, retry_forever},
    locks::{Locks, StepLock},
    node::Basics,
    notifier::WATCH_EVERY,
    priority::PrioritySemaphore,
    settings::CurrentSettings,
};

pub use wvm_sandbox::ModuleSource;

pub use self::{
    audit::AuditCopies,
    copies::Copies,
    deployments::{Deployments, LatestPolicy},
    env::{Clock, Env, Reading, Tasks},
    events::{AlertClaims, Events},
    gauges::{Broker, Gauges, HubCopies, Outbox, PARCEL_BYTES, Parcel, Subscribers},
    guests::{Guest, Guests},
    incidents::Incidents,
    journal::Journal,
    machine::Machine,
    members::Members,
    modules::Modules,
    names::Names,
    node::{Node, Platform},
    peers::{Gathered, Peers, QUESTION, TRANSFER},
    planted::Bug,
    reconfigurer::{Reconfiguration, Reconfigurations, Reconfigurer},
    replication::ReplicatedMap,
    schemas::{ReadState, Schemas, Unread, Verdicts},
    settings::{Limits, Settings},
    telemetry::Telemetry,
    tokens::{TokenError, Tokens},
    transport::{Connection, Transport},
    tuple_stores::TupleStores,
};
