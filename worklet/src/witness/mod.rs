//! Witnesses let a run outlive its custodian. A majority of them commits each effect first, and promises each new epoch.
//!
//! `tests/model/takeover.pml` is a model of the protocol.

mod choice;
mod promise;
mod record;
mod restart;
mod subject;
mod takeover;

pub(crate) use choice::Witnessing;
pub use choice::{Witness, majority};
pub use promise::{Marks, Position, Promise};
pub use record::WitnessRecord;
pub use restart::Restart;
pub use subject::{Subject, Summary};
pub(crate) use takeover::{STEP as TAKEOVER_STEP, Takeover};
