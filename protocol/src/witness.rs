//! The routes between a run's custodians, its witnesses and the keepers of its lock. Only hosts call them.
//!
//! Most bodies are a line of JSON and then an envelope or a resident's snapshot, as [`with_header`] makes them.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use wvm_types::{Capability, Name, RunId, Signed, to_json};
use wvm_worklet::{Rank, Reason, Refusal};

use crate::{
    Binary, Empty, Route,
    peer::{get, post},
};

/// Has a witness accept a run or a resident. The header is a [`Proposal`].
pub const ACCEPT: Route<(), Binary, Empty> = post("/peer/v1/witness/acceptances");
/// Asks a witness to promise an epoch. The header is a [`Ballot`]. The answer's is a [`Vote`], and the witness's own copy
/// follows it if that has come further.
pub const PROMISE: Route<(), Binary, Binary> = post("/peer/v1/witness/promises");
pub const CUSTODY: Route<(), CustodyQuestion, CustodyAnswer> = post("/peer/v1/witness/custody");
/// The answer is the witness's copy of a run, as an update. Its custodian may have gone further.
pub const COPY: Route<(), (), Binary> = get("/peer/v1/witness/runs/{id}");
/// Has a host start a resident again. The header is the witnesses' promises.
pub const RESTART: Route<(), Binary, Empty> = post("/peer/v1/witness/restarts");
/// Tells of a resident that has been started again. The header is the promises, and its run's envelope follows.
pub const RESTARTED: Route<(), Binary, Empty> = post("/peer/v1/witness/restarted");

/// Asks one of a lock's several keepers for a slot. The header is the slot's number.
pub const ASK_FOR_SLOT: Route<(), Binary, SlotAnswer> = post("/peer/v1/locks/grants");
pub const GIVE_SLOT_BACK: Route<(), Ticket, Empty> = post("/peer/v1/locks/returns");
/// The runs that the host has not seen end, and that have a lock which the caller keeps.
pub const LOCKED_RUNS: Route<(), (), Vec<RunId>> = get("/peer/v1/locks/runs");

pub fn with_header(header: &impl Serialize, rest: &[u8]) -> Bytes {
    [&to_json(header), &b"\n"[..], rest].concat().into()
}

pub fn split_header<T: DeserializeOwned>(body: &[u8]) -> Result<(T, &[u8]), Refusal> {
    let mut parts = body.splitn(2, |byte| *byte == b'\n');
    let header =
        serde_json::from_slice(parts.next().unwrap_or_default()).map_err(|why| Reason::Malformed.because(why))?;
    Ok((header, parts.next().unwrap_or_default()))
}

#[derive(Serialize, Deserialize)]
pub struct Proposal {
    /// The changes that the caller is about to begin. The list is empty for children or a resident.
    pub mark: Option<Vec<Capability>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Ballot {
    pub epoch: i64,
    pub taker: Name,
    /// An operator's resolution. With one, any host may ask, and a witness does not wait for `takeover_after`.
    pub resolution: Option<Signed>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Vote {
    Promised(Signed),
    /// The witness would promise this epoch, and no lower one.
    TooLow(i64),
    /// A host has confirmed custody to the witness lately.
    Held,
    /// The subject is over.
    Closed,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CustodyQuestion {
    pub run: RunId,
    pub resident: Option<RunId>,
    pub epoch: i64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct CustodyAnswer {
    /// Whether the host has the run itself, or the resident, in that epoch.
    pub has_it: bool,
    /// Whether the run can go on only when clones come back.
    pub awaits_clones: bool,
    /// Whether the host has a clone that has yet to end.
    pub has_clone: bool,
    /// How far the run has come, as far as the host knows.
    pub rank: Option<Rank>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SlotAnswer {
    Granted {
        grant: Signed,
        ticket: Ticket,
    },
    /// The slot is another run's. These are all the slots that the keeper has given to others.
    Taken(BTreeMap<u32, RunId>),
}

/// Tells one grant from any later one, so that giving it back late frees nothing.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub lock: Name,
    pub slot: u32,
    pub id: String,
}
