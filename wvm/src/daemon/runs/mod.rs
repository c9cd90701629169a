//! Runs on this host: taking them, moving them on, and knowing where they are.

mod board;
mod clones;
mod courier;
mod decisions;
mod driver;
mod held;
mod intake;
mod locks;
mod orders;
mod search;

pub use board::Board;
pub use clones::JOINS_PATH;
pub use courier::{ENVELOPES_PATH, NEWS_PATH, frame};
pub use decisions::DECISIONS_PATH;
pub use held::Held;
pub use intake::NotTaken;
pub use locks::Locks;
pub use orders::{CANCEL_PATH, EPOCHS_PATH};
pub use search::{PageQuery, RUNS_PATH};
