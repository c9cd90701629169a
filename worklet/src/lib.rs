//! A worklet: its manifest, its signed charter and trail, its wire format, and the decisions of custody.
//!
//! Pure: the time, the host's facts and the fleet's members are arguments.

pub mod custody;
pub mod wire;

mod action;
mod approval;
mod charter;
mod errand;
mod flow;
mod manifest;
mod params;
mod plan;
mod refusal;
mod report;
mod resolution;
mod route;
mod run;
mod target;
mod trail;
mod verifier;

pub use action::{Action, ActionSpec, Junction, Modules, OWN_MODULE, STD_MODULE};
pub use approval::{Approval, Decision};
pub use charter::{Bounds, Cause, Charter, Launch, Mandate};
pub use flow::Rule;
pub use manifest::{FleetLock, Manifest, Visit};
pub use params::Params;
pub use plan::{Plan, Step};
pub use refusal::{Reason, Refusal};
pub use report::{Rank, Remainder, Report, Situation, Stage, Status};
pub use resolution::Resolution;
pub use run::Run;
pub use target::Target;
pub use trail::{Call, CallResult, Calls, Entry, Errand, Halt, Record};
pub use verifier::Verifier;

use std::sync::Arc;

use wvm_types::{Identity, Name, Selector, Signer, Time};

/// What a host knows when it takes a decision.
pub trait World {
    fn now(&self) -> Time;

    /// This host.
    fn signer(&self) -> &Signer;

    /// The value of `host` in conditions. Only asked for when one reads it.
    fn facts(&self) -> serde_json::Value;

    /// The known members that match, this host included, in the order of their names.
    fn members(&self, selector: &Selector) -> Vec<Candidate>;

    /// Whether a run could be sent to `host` at once. A wrong answer costs time, and never safety.
    fn is_linked(&self, _host: &Name) -> bool {
        false
    }
}

pub struct Candidate {
    pub identity: Arc<Identity>,
    pub alive: bool,
}
