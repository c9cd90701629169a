//! What a host tells whoever watches it. The daemon makes metrics and traces of it, and the simulator checks it.

use wvm_protocol::Health;
use wvm_types::Capability;
use wvm_worklet::{
    Reason, Run,
    custody::{Custody, Job},
};

/// No method may block, and each does nothing unless it is implemented.
pub trait Telemetry: Send + Sync {
    /// The calling task is about to make an attempt at this job.
    fn note_attempt(&self, _custody: &Custody, _job: &Job) {}

    fn note_change(&self, _change: &Capability) {}

    /// This host has signed the entry at this place in the run's trail.
    fn note_step(&self, _run: &Run, _place: usize) {}

    /// This host has kept an update of the run, which may be its final report.
    fn note_update(&self, _run: &Run) {}

    fn note_refusal(&self, _reason: Reason) {}

    /// So many events and dead letters have been committed.
    fn note_events(&self, _events: usize, _dead_letters: usize) {}

    /// A request was answered with 503.
    fn note_shed(&self) {}

    /// Adds what only the host's process knows, such as the free space on its disk.
    fn complete_health(&self, _health: &mut Health) {}
}
