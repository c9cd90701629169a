//! The parts of a host that are handed their environment.
//!
//! Each part has private fields, and is given only what it uses. None opens a socket, reads the system's clock or starts
//! a task by itself, so a test can run several hosts' parts in one process. `clippy.toml` keeps it so.

pub mod attempt;
pub mod builtin;
pub mod runs;

mod alert_claims;
mod env;
mod journal;
mod locks;
mod modules;
mod notifier;
mod peers;
mod priority;
mod supervisor;
mod transport;
mod tuple_stores;

use self::notifier::WATCH_EVERY;

pub use self::{
    alert_claims::AlertClaims,
    env::{Clock, Env, Reading},
    journal::{Journal, PAUSE_AFTER_FAULT, retry_forever},
    locks::{Locks, StepLock},
    modules::{ModuleSettings, Modules},
    peers::{Gathered, Peers, QUESTION, TRANSFER},
    priority::PrioritySemaphore,
    transport::{Connection, Transport},
    tuple_stores::TupleStores,
};
