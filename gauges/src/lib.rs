//! Gauges: their files, the events that senders post, and the graph of operators and rules that those flow through.
//!
//! Pure: the time, and all that is to be done, are asked of a [`Host`].

pub mod ingest;

mod binder;
mod deployment;
mod gauge;
mod graph;
mod host;
mod operators;
mod packager;
mod probe;
mod rule;
mod signal;
mod source;
mod stage;
mod store;
mod stream;

pub use binder::{Alias, Binder};
pub use deployment::{Deployment, Directive, Holding, Inventory, PolicySignature, PolicyVersion, Switch};
pub use gauge::{Gauge, GaugeSpec};
pub use graph::{Audience, Crossing, Graph, NodeStatus, Placed, Row, Tap, Target, Task};
pub use host::{Host, RunState};
pub use packager::Packager;
pub use probe::Probe;
pub use rule::{Act, Case, Decision, Hold, KeyId, KeyRecord, KeyRecords, Launch, Occasion, Progress, Rule, Summary};
pub use signal::{Nature, Signal};
pub use source::Source;
pub use stream::Stream;
