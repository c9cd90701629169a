//! Runs on this host: taking them, moving them on, and knowing where they are.

mod amendments;
mod board;
mod clones;
mod courier;
mod decisions;
mod driver;
mod endings;
mod held;
mod intake;
mod line;
mod load;
mod locks;
mod lot;
mod orders;
mod residents;
mod search;
mod step;

pub use amendments::AMENDMENTS_PATH;
pub use board::Board;
pub use clones::{JOINS_PATH, RECALLS_PATH};
pub use courier::{ENVELOPES_PATH, NEWS_PATH, frame};
pub use decisions::DECISIONS_PATH;
pub use endings::{AWAITED_PATH, Asked};
pub use held::Held;
pub use intake::NotTaken;
pub use line::Turnstile;
pub use load::LOAD_PATH;
pub use locks::Locks;
pub use lot::Lot;
pub use orders::{CANCEL_PATH, EPOCHS_PATH};
pub use residents::{RESIDENTS_PATH, ResidentQuery};
pub use search::{PageQuery, RUNS_PATH};
