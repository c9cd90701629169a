//! A worklet: its manifest, its signed charter and trail, its wire format, and the decisions of custody.
//!
//! Pure: the time, the host's facts and the fleet's members are arguments.

pub mod custody;
pub mod topics;
pub mod tuples;
pub mod wire;
pub mod witness;

mod action;
mod amendment;
mod approval;
mod charter;
mod child;
mod choice;
mod control;
mod flow;
mod join;
mod keepers;
mod launch;
mod manifest;
mod params;
mod placement_order;
mod plan;
mod program;
mod refusal;
mod report;
mod reroute;
mod rerun;
mod resolution;
mod route;
mod run;
mod step;
mod target;
mod trail;
mod verifier;
mod watch;
mod world;

pub use action::{Action, ActionSpec, Junction, Modules, OWN_MODULE, STD_MODULE, is_reference};
pub use amendment::Proposal;
pub use approval::{Approval, Decision};
pub use charter::{Bounds, Cause, Charter, Citation, Descent, Launch, Mandate};
pub use child::Child;
pub use flow::Rule;
pub use keepers::Grant;
pub use launch::Ancestor;
pub use manifest::{FleetLock, Manifest, Visit};
pub use params::{Param, ParamType, Params};
pub use placement_order::{PlacementOrder, VerifiedResident};
pub use plan::Plan;
pub use program::{PROGRAM_STEP, ProgramClaim, ProgramInput, ProgramStep, ProgramTurn, Replayed, Unproven};
pub use refusal::{Reason, Refusal};
pub use report::{Rank, Remainder, Report, Situation, Stage, Status};
pub use reroute::{Amendment, Editor, HostAmendment, OpenEdits, Rerouting};
pub use rerun::Rerun;
pub use resolution::Resolution;
pub use route::{Insertion, Itinerary};
pub use run::{ChainedEnvelope, Run};
pub use step::Step;
pub use target::Target;
pub use trail::{Call, CallResult, Calls, ControlStep, Entry, Halt, Record, Residence};
pub use verifier::Verifier;
pub use watch::Watch;
pub use world::{Candidate, Site, Which, World};
pub use wvm_types::Edit;
