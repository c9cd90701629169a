//! What runs need of the rest of their host.

use anyhow::Result;
use futures_util::future::BoxFuture;
use serde_json::Value;
use wvm_adapters::Prepared;
use wvm_types::{Attributes, Capability, Event, Fault};
use wvm_worklet::{Reason, Refusal, Run};

/// The host's gauges, names and telemetry, as its runs use them.
pub trait Host: Send + Sync {
    /// The freeze that this host is under, in words.
    fn freeze(&self) -> Option<String>;

    fn is_draining(&self) -> bool;

    /// Refuses a run that was launched from a template after its gauge was replaced or removed.
    fn check_template(&self, run: &Run) -> Result<(), Refusal>;

    /// Checks a step's call against this host's grants.
    fn prepare(&self, run: &Run, call: &Capability, args: Value) -> Result<Prepared, Fault>;

    /// Raises an event for a step.
    fn emit<'a>(&'a self, run: &Run, kind: &'a str, data: Value) -> BoxFuture<'a, Result<(), Fault>>;

    /// Raises events of the host's own, and ends once they are committed.
    fn ingest(&self, events: Vec<Event>) -> BoxFuture<'_, Result<()>>;

    /// Shows the gauges a message for a resident that has these attributes.
    fn observe_message(&self, message: Event, attributes: Attributes) -> BoxFuture<'_, Result<()>>;

    /// Sees that a resident's name is exported, after this many moves.
    fn see_to_export(&self, run: &Run, moves: u32);

    /// Brings the exported names in line with the residents, since one has gone.
    fn review_exports(&self);

    /// This host has signed the entry at this place in the run's trail.
    fn note_step(&self, run: &Run, place: usize);

    /// This host has kept an update of the run, which may be its final report.
    fn note_ending(&self, run: &Run);

    fn note_change(&self, change: &Capability);

    fn note_refusal(&self, reason: Reason);
}
