//! Runs on this host: taking them, moving them on, and knowing where they are.

mod active;
mod amendments;
mod clones;
mod decisions;
mod driver;
mod endings;
mod full_disk;
mod handover;
mod held;
mod intake;
mod load;
mod locks;
mod mailbox;
mod messages;
mod moves;
mod orders;
mod parked;
mod priority;
mod residents;
mod restored;
mod search;
mod sending;
mod step;

pub use active::ActiveRuns;
pub use endings::Asked;
pub use full_disk::FullDiskLimiter;
pub use handover::NotTaken;
pub use held::HeldRun;
pub use locks::Locks;
pub use parked::ParkedRuns;
pub use priority::PrioritySemaphore;
pub use sending::frame;
