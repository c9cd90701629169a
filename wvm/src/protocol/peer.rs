//! The JSON that only hosts send each other.

use serde::{Deserialize, Serialize};
use wvm_adapters::daemon::tuples::Tuple;
use wvm_types::{Name, RunId, Time};
use wvm_worklet::Rank;

/// One line of a host's part of a list of runs.
#[derive(Serialize, Deserialize)]
pub struct ListedRun {
    pub id: RunId,
    pub name: Name,
    pub launched: Time,
    /// It orders what different hosts know of the run.
    pub rank: Rank,
    /// When it ended, or else the last moment at which it can be at work.
    pub over: Time,
}

/// A mirror's own changes to a store, and how far it has taken its owner's.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Swap {
    pub store: Name,
    pub taken: i64,
    pub changes: Vec<MirroredChange>,
}

#[derive(Serialize, Deserialize)]
pub struct MirroredChange {
    pub key: String,
    pub position: i64,
    pub stamp: i64,
    pub writer: Name,
    /// There is none if the key was deleted.
    pub tuple: Option<Tuple>,
}
