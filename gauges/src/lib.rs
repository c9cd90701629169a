//! Gauges: their files, the events that senders post, and the rules that turn events into launches.
//!
//! Pure: the time is an argument, and a launch is asked of a [`Dispatcher`].

pub mod ingest;

mod deployment;
mod gauge;
mod memory;
mod rule;
mod window;

pub use deployment::Deployment;
pub use gauge::{Gauge, GaugeSpec, Origin, Probe};
pub use memory::{Memory, Summary};
pub use rule::{Dispatcher, Nature, Rule};
