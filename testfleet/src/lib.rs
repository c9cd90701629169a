//! A fleet of real nodes in one thread. The simulator and `wvm test` run on it.
//!
//! Each host is a [`Node`](wvm_node::Node) behind its real routes, with its real journal in memory. Only the world around
//! it is made up: the clock jumps to whatever is due next, the network is a function call, and a [`Scenario`] says what
//! goes wrong. The same scenario and seed always give the same story.

mod clock;
mod fleet;
mod host;
mod identities;
mod network;
mod scenario;
mod scheduler;

pub use self::{
    fleet::{Discovery, TestFleet},
    identities::Identities,
    network::CallError,
    scenario::{Commit, Equipment, Fate, Scenario},
    scheduler::{Scheduler, TooLong, current_host, current_task},
};
