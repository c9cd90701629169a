//! Runs on this host: taking them, moving them on, and knowing where they are.

mod board;
mod courier;
mod driver;
mod held;
mod intake;
mod search;

pub use board::Board;
pub use courier::{CANCEL_PATH, ENVELOPES_PATH, NEWS_PATH, frame};
pub use held::Held;
pub use intake::NotTaken;
pub use search::{PageQuery, RUNS_PATH};
