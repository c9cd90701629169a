//! What operators and hosts ask of a host, and what it answers.
//!
//! Each [`Route`] says its method, its path, who may call it, and the types of its query, its body and its answer. The
//! daemon's router, the OpenAPI document and every client are made from the same constants: [`routes`] for operators,
//! and [`peer`] for hosts.

pub mod peer;
pub mod routes;
pub mod witness;

mod enrolment;
mod gauges;
mod grants;
mod incidents;
mod operation;
mod queries;
mod residents;
mod route;
mod schemas;

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_fleet::{Member, Reply};
use wvm_types::{Digest, Document, Kind, Labels, Name, RunId, Span, Time, text::clip};
use wvm_worklet::{Reason, Report};

pub use wvm_adapters::daemon::runs::{Amended, Fate};

pub use enrolment::*;
pub use gauges::*;
pub use grants::*;
pub use incidents::*;
pub use operation::*;
pub use queries::*;
pub use residents::*;
pub use route::*;
pub use schemas::*;
pub use wvm_types::ADMIN_ROLE;

/// In a query, it lets a request use the places that a host keeps for urgent work.
pub const URGENT: &str = "urgent=true";

/// The body of every answer that is not 2xx.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub error: String,
    /// Why a signed document was refused for good, with a status of 422.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// The modules to upload before asking again, with a status of 424.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<Digest>,
    /// With a status of 503: the host is still fetching the modules that it needs for this.
    #[serde(default, skip_serializing_if = "wvm_types::is_default")]
    pub fetching: bool,
}

/// What an answer that is not 2xx says.
pub fn complaint(reply: &Reply) -> String {
    serde_json::from_slice::<Problem>(&reply.body).map_or_else(
        |_| format!("it answered {}: {}", reply.status, clip(&String::from_utf8_lossy(&reply.body), 200)),
        |problem| problem.error,
    )
}

/// An operator's order to stop a run and undo it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cancellation {
    pub run: RunId,
}

impl Document for Cancellation {
    const PURPOSE: &str = "cancellation";
    const SIGNED_BY: Kind = Kind::Operator;
}

/// The answer to a cancellation or a resolution.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Ordered {
    pub run: RunId,
    /// Hosts that could not be told.
    pub unreachable: Vec<Name>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Runs<T = Report> {
    pub runs: Vec<T>,
    /// Hosts that did not answer, and may know of more.
    pub unreachable: Vec<Name>,
    pub next: Option<Cursor>,
}

/// A place in the list of runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor(pub Time, pub RunId);

impl FromStr for Cursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text
            .split_once('-')
            .and_then(|(time, id)| Some(Self(Time::from_millis(time.parse().ok()?), id.parse().ok()?)));
        parts.ok_or_else(|| "this is not the `next` of a page of runs".into())
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0.as_millis(), self.1)
    }
}

wvm_types::serde_as_text!(Cursor, "the `next` of a page of runs");

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Hosts {
    pub hosts: Vec<Host>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Host {
    pub name: Name,
    pub address: String,
    pub alive: bool,
    /// Whether it has missed a probe. Unless it answers soon, it is then taken to be down.
    #[serde(default)]
    pub suspect: bool,
    pub draining: bool,
    /// Whether it has the CA's key.
    pub enrols: bool,
    pub labels: Labels,
    pub interest: Vec<Name>,
    pub certificate_expires: Time,
    /// How long it may be down before it is forgotten.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ephemeral: Option<Span>,
    /// Whether it listens for nobody. Its address then has its name and those of its relays.
    #[serde(default)]
    pub dial_out: bool,
}

impl Host {
    pub fn new(member: Member, is_suspect: bool) -> Self {
        let dial_out = member.dials_out();
        let Member { identity, address, alive, flags, .. } = member;
        let (name, labels) = (identity.name.clone(), identity.labels.clone());
        Self {
            name,
            address,
            alive,
            suspect: alive && is_suspect,
            labels,
            interest: flags.interest.to_vec(),
            draining: flags.draining,
            enrols: flags.enrols,
            certificate_expires: identity.not_after,
            ephemeral: identity.ephemeral,
            dial_out,
        }
    }
}

/// For an event, a subscription or a message.
pub fn new_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}

pub fn new_run_id() -> RunId {
    Digest::of(&rand::random::<[u8; 16]>()).into()
}
