//! The routes that only hosts call, with the JSON that only they send. Membership's two routes are in `wvm_fleet`.

use std::{collections::BTreeMap, sync::Arc};

use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use wvm_adapters::daemon::tuples::Tuple;
use wvm_types::{Blob, Digest, Event, Identity, Incarnation, Name, Path, RunId, Signed, Span, Time};
use wvm_worklet::{Rank, custody::Reply};

use crate::*;

pub(crate) const fn get<Q, A>(path: &'static str) -> Route<Q, (), A> {
    Route::new(Method::GET, path, Audience::Hosts)
}

pub(crate) const fn post<Q, B, A>(path: &'static str) -> Route<Q, B, A> {
    Route::new(Method::POST, path, Audience::Hosts)
}

/// Hands a run over. The body is its envelope, or a delta of that.
pub const DELIVER: Route<Addressee, Binary, Empty> = post("/peer/v1/envelopes");
/// Tells of a run's progress or its end. The answer is its cancellation, if it has one.
pub const UPDATE: Route<(), Binary, Option<Signed>> = post("/peer/v1/news");
/// Tells of a run that has been resolved or taken over. The body is as for an update.
pub const NEW_EPOCH: Route<(), Binary, Empty> = post("/peer/v1/epochs");
/// Brings a clone's envelope back to the host that it left.
pub const RETURN_CLONE: Route<(), Binary, Empty> = post("/peer/v1/joins");
pub const RECALL: Route<(), Recall, Empty> = post("/peer/v1/recalls");
pub const CANCEL: Route<(), Signed, Empty> = post("/peer/v1/cancellations");
pub const DECIDE: Route<(), Signed, ()> = post("/peer/v1/decisions");
pub const AMEND: Route<(), Signed, Empty> = post("/peer/v1/amendments");
/// Asks to be told whenever a run of this worklet ends.
pub const AWAIT_ENDINGS: Route<(), Name, Empty> = post("/peer/v1/awaited");
pub const RUNS: Route<PageQuery, (), Vec<ListedRun>> = get("/peer/v1/runs");
/// The answer is the latest update that the host has.
pub const RUN: Route<(), (), Binary> = get("/peer/v1/runs/{id}");
/// The answer is whether the host is taking the run over for an operator just now.
pub const IS_RESOLVING: Route<(), (), bool> = get("/peer/v1/runs/{id}/resolving");
/// Asks whether the daemon has the caller's own name. If it has, the answer is that daemon.
pub const FIND_COPY: Route<(), Daemon, Option<Daemon>> = post("/peer/v1/copies");
/// Gives a host a certificate of its own key with other labels.
pub const NEW_CERTIFICATE: Route<(), Blob, Empty> = post("/peer/v1/certificate");
pub const GRANTS: Route<(), crate::GrantQuestion, crate::HostGrants> = post("/peer/v1/grants");
/// The hosts that have a relay link to this one.
pub const RELAYED: Route<(), (), Vec<Name>> = get("/peer/v1/relayed");
/// A relay's news of hosts that dial out: their records, each with whether it is up.
pub const RELAYED_NEWS: Route<(), Vec<(Signed, bool)>, Empty> = post("/peer/v1/relayed/news");
pub const LOAD: Route<(), (), f64> = get("/peer/v1/load");

/// A digest of each collection of the replicated map, by the collection's name.
pub const SUMMARIES: Route<(), (), BTreeMap<String, Digest>> = get("/peer/v1/map");
/// The answer has the documents that the caller lacks, as many as fit in a page.
pub const MISSING: Route<(), Holdings, Vec<Replica>> = post("/peer/v1/map/missing");
/// Says that the caller has a document which it could not push, so that the host compares its map with the caller's.
pub const NUDGE: Route<(), (), Empty> = post("/peer/v1/map/nudges");

pub const PUSH_HOST_RECORDS: Route<(), Vec<Signed>, Empty> = post("/peer/v1/host-records");
pub const HUB_COPY: Route<(), HubCopy, Empty> = post("/peer/v1/hub-copies");

pub const RESIDENTS: Route<ResidentQuery, (), Vec<Resident>> = get("/peer/v1/residents");
pub const ORDER_RESIDENT: Route<(), Signed, Option<Resident>> = post("/peer/v1/residents");
/// Hands a resident over. The body is its snapshot.
pub const DELIVER_RESIDENT: Route<Addressee, Binary, Empty> = post("/peer/v1/arrivals");
pub const OFFER_MESSAGE: Route<(), ForOperator<Offer>, Taken> = post("/peer/v1/messages");
/// The answer is why the host will not heed an operator's binding, if it will not.
pub const PUSH_BINDINGS: Route<(), Vec<Signed>, Option<String>> = post("/peer/v1/bindings");
/// Hosts of release 0.1 compare their bindings here, and have no [`SUMMARIES`].
pub const COMPARE_BINDINGS: Route<(), Comparison, Option<Vec<Box<RawValue>>>> = post("/peer/v1/bindings/sync");
pub const SWAP_TUPLES: Route<(), Swap, Vec<MirroredChange>> = post("/peer/v1/mirrors");

pub const GAUGES: Route<(), (), Vec<GaugeStatus>> = get("/peer/v1/gauges");
/// Switches, schemas and directives spread by it too.
pub const PUSH_GAUGE: Route<(), Signed, Empty> = post("/peer/v1/gauges");
/// Hosts of release 0.1 compare their gauges here.
pub const COMPARE_GAUGES: Route<(), Versions, Vec<Box<RawValue>>> = post("/peer/v1/gauges/sync");
pub const GRAPH: Route<(), (), HostGraph> = get("/peer/v1/graph");
pub const SAMPLE: Route<(), ForOperator<Sample>, Option<Sampled>> = post("/peer/v1/samples");
/// The body is a signed parcel of events, and the answer is how far the sender's outbox has been taken.
pub const PARCEL: Route<(), Binary, i64> = post("/peer/v1/parcels");
pub const CLAIM_ALERTS: Route<(), Claims, Vec<Name>> = post("/peer/v1/alert-claims");
/// Hosts of release 0.1 claim episodes here, each by itself.
pub const CLAIM_EPISODES: Route<(), Vec<Digest>, Vec<Name>> = post("/peer/v1/claims");
pub const TAP: Route<(), ForOperator<Tapping>, Tapped> = post("/peer/v1/taps");
pub const EVENTS: Route<(), ForOperator<EventQuery>, Vec<Event>> = post("/peer/v1/events");
pub const DEAD_LETTERS: Route<(), ForOperator<EventQuery>, Vec<DeadLetter>> = post("/peer/v1/dead-letters");
pub const REPLAY: Route<(), ForOperator<EventQuery>, Option<Replayed>> = post("/peer/v1/replays");

/// Has the host fetch and compile a charter's modules.
pub const PREFETCH: Route<(), Signed, Empty> = post("/peer/v1/prefetch");
pub const MODULES: Route<(), (), Vec<Module>> = get("/peer/v1/modules");
pub const TEND_MODULES: Route<(), ForOperator<Tend>, Option<Tended>> = post("/peer/v1/modules");
pub const HEALTH: Route<(), (), Health> = get("/peer/v1/health");
pub const AUDIT: Route<(), AuditQuery, Vec<Change>> = post("/peer/v1/audit");
/// Sends entries of the caller's audit log. The answer says how much of that log the host now has. The journal has both types.
pub const COPY_AUDIT: Route<(), Binary, Binary> = post("/peer/v1/audit/copies");

/// One of two daemons that run as the same host.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Daemon {
    pub address: String,
    /// When it joined the fleet. There is no time if it has yet to.
    pub joined: Option<Time>,
}

/// What a gauge's hub has of its streams and counts, for a host that would take its place.
#[derive(Serialize, Deserialize)]
pub struct HubCopy {
    pub gauge: Name,
    /// Whether the sender has just ceased to be the hub.
    pub is_last: bool,
    /// The part, the name and the JSON of each row.
    pub rows: Vec<(String, String, Box<RawValue>)>,
}

/// Whom a hand-over is meant for. A later incarnation cannot say whether an earlier one took it.
#[derive(Serialize, Deserialize)]
pub struct Addressee {
    pub incarnation: Option<Incarnation>,
}

/// A question with the certificate of the operator for whom a host asks it, since each host has its own grants.
#[derive(Serialize, Deserialize)]
pub struct ForOperator<T>(pub Blob, pub T);

impl<T: Clone> ForOperator<T> {
    pub fn new(operator: &Identity, question: &T) -> Self {
        Self(operator.certificate.clone(), question.clone())
    }
}

/// Of two documents with one key, the one with the greater version stands. The digest settles a tie.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub Time, pub Option<Digest>);

pub type Versions = BTreeMap<String, Version>;

/// What a host has of one collection of the replicated map.
#[derive(Serialize, Deserialize)]
pub struct Holdings {
    pub collection: String,
    pub versions: Versions,
}

/// One document of the replicated map, on its way to a host that lacks it.
#[derive(Serialize, Deserialize)]
pub struct Replica {
    pub version: Version,
    pub document: Box<RawValue>,
}

/// When each binding that a host has was made, by its key.
pub type BindingVersions = BTreeMap<String, Time>;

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

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Recall {
    pub run: RunId,
    pub wave: Digest,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Offer {
    pub resident: RunId,
    /// Its export, or its name under /residents.
    pub name: Path,
    pub id: String,
    pub source: String,
    pub data: Value,
    pub chain: u64,
    /// How long to hold the answer back for a reply.
    pub hold: Span,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Taken {
    Replied(Reply),
    Queued,
    Absent,
    /// For now.
    Busy(String),
    Refused(String),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claims {
    pub gauge: Name,
    pub claims: Vec<Claim>,
}

/// Digests of the gauge's name with the alert's fingerprint, and with its start as well.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    pub alert: Digest,
    pub episode: Digest,
}

/// The versions follow only if the summaries differ, so hosts that agree swap a few bytes.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Comparison {
    pub summary: Digest,
    pub versions: Option<BindingVersions>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tapping {
    pub id: String,
    pub wish: Subscribe,
}

#[derive(Serialize, Deserialize)]
pub struct Tapped {
    pub host: Name,
    pub current: Vec<Arc<Value>>,
    pub is_new: bool,
    /// Why the host last set an event aside.
    pub error: Option<String>,
}
