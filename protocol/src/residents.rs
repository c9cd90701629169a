//! The JSON of the routes for residents, their messages, and names.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_fleet::Found;
use wvm_types::{Digest, Name, Path, Query, RunId, Time};
use wvm_worklet::custody::Past;

pub use wvm_adapters::daemon::messages::{Delivered, Message, Progress, Sent};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Residents {
    pub residents: Vec<Resident>,
    pub unreachable: Vec<Name>,
    /// The `from` of the next page.
    pub next: Option<RunId>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Resident {
    pub id: RunId,
    pub run: RunId,
    pub worklet: Name,
    pub step: String,
    pub host: Name,
    /// Its export.
    pub name: Option<Path>,
    pub paused: bool,
    /// Nothing while its junction runs.
    pub waiting_for: Option<String>,
    /// How many have ended, and the latest of them.
    pub rounds: u32,
    pub last: Option<Past>,
    /// How many wait.
    pub messages: usize,
    pub tuple_bytes: usize,
    /// Whether it can move unbidden.
    pub may_move: bool,
    pub follow: Option<Query>,
    pub moves: u32,
    /// When the latest summons that it has seen to was signed, and why its latest move or restoration failed.
    pub heeded: Option<Time>,
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    pub draining: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Listed {
    pub names: Vec<Found>,
    /// Why there are none.
    pub error: Option<String>,
    /// The `after` of a request that waits for a change.
    pub version: Digest,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Spread {
    /// The hosts that do not heed the bindings yet, each with the reason.
    pub pending: BTreeMap<Name, String>,
}

/// The resident that a placement order is for, or the copy that it has made.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Placed {
    pub resident: RunId,
}
