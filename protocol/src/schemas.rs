//! The JSON of the routes for schemas, dead letters and modules.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_schemas::{Listing, Rejection};
use wvm_types::{Digest, Event, Name, Time};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Schemas {
    pub schemas: Vec<Published>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Published {
    #[serde(flatten)]
    pub listing: Arc<Listing>,
    pub signer: Name,
    pub added: Time,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DeadLetter {
    /// As it was sent.
    pub event: Event,
    #[serde(flatten)]
    pub rejection: Rejection,
    /// When it was last tried.
    pub at: Time,
    /// The gauge and the probe that gave it.
    pub probe: Option<(Name, Name)>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DeadLetters {
    pub letters: Vec<DeadLetter>,
    pub unreachable: Vec<Name>,
}

/// What became of one host's dead letters.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Replayed {
    pub host: Name,
    pub taken: usize,
    pub dropped: usize,
    pub still_dead: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Modules {
    pub modules: Vec<Module>,
    pub unreachable: Vec<Name>,
}

/// A component or a bundle.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Module {
    pub digest: Digest,
    pub bytes: u64,
    /// The schema whose bundle it is.
    pub schema: Option<String>,
    pub junctions: Vec<String>,
    pub holders: Vec<Holder>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Holder {
    pub host: Name,
    /// By an operator.
    pub pinned: bool,
    /// By a run, a gauge or a schema.
    pub in_use: bool,
    pub compiled: bool,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tend {
    pub chore: Chore,
    pub host: Option<Name>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Chore {
    Pin(Digest),
    Unpin(Digest),
    Prune,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Tended {
    pub host: Name,
    /// How many modules it was done to, and their size.
    pub modules: usize,
    pub bytes: u64,
    pub error: Option<String>,
}
