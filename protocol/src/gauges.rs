//! The JSON of the routes for gauges and events.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_gauges::{NodeStatus, Source, Summary, Switch};
use wvm_types::{Event, Name, Selector, Several, Time, text::clip};

/// Where a gauge has arrived.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    pub name: Name,
    /// The hosts that run it now.
    pub hosts: Vec<Name>,
    /// Hosts that do not have it yet, each with the reason. They fetch it when they can.
    pub pending: BTreeMap<Name, String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Gauges {
    pub gauges: Vec<GaugeStatus>,
    pub unreachable: Vec<Name>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GaugeStatus {
    pub name: Name,
    pub on: Selector,
    pub signer: Name,
    pub applied: Time,
    pub expires: Time,
    pub hosts: Vec<GaugeOnHost>,
    pub silences: Vec<Switch>,
    /// Its file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec: Option<Value>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GaugeOnHost {
    pub host: Name,
    pub probes: BTreeMap<Name, ProbeStatus>,
    pub rules: BTreeMap<Name, Summary>,
    pub hub: bool,
    /// The parts that cannot be wired, or have lost events.
    pub problems: Vec<String>,
    /// The first kind alone, and the second with its figures.
    #[serde(default)]
    pub unwired: Vec<String>,
    #[serde(default)]
    pub losses: Vec<PartLoss>,
}

/// What one operator of a probe, a stream or a rule has not passed on since the daemon started.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PartLoss {
    pub part: String,
    pub is_a_rule: bool,
    /// The events that were malformed, late, not granted or could not be judged.
    pub set_aside: u64,
    /// The events and keys for which there was no room.
    pub dropped: u64,
    pub sets_aside_all: bool,
    pub last: Option<Time>,
    pub reason: String,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ProbeStatus {
    pub active: bool,
    /// Whether an operator has turned it off, although its gauge has it on.
    #[serde(default)]
    pub switched_off: bool,
    /// Of the events that it can send.
    pub types: Vec<String>,
    /// When it last gave a result.
    pub sampled: Option<Time>,
    /// Why its state is unknown, if it is.
    pub unknown: Option<String>,
    /// The bytes of its logs that wait to be read, and since when some have.
    #[serde(default)]
    pub lag_bytes: u64,
    pub behind_since: Option<Time>,
    #[serde(default)]
    pub lost: Lost,
    /// How many files its last sample could not read, and the first few with their reasons.
    #[serde(default)]
    pub skipped_files: usize,
    #[serde(default)]
    pub skipped: Vec<String>,
    /// How many values its last sample left out because they were NaN.
    #[serde(default)]
    pub unknown_values: u64,
}

impl ProbeStatus {
    pub fn describe_lag(&self) -> Option<String> {
        (self.lag_bytes > 0).then(|| format!("lags {} behind its logs", bytesize::ByteSize(self.lag_bytes)))
    }

    pub fn describe_losses(&self) -> Option<String> {
        let (last, reason) = self.lost.last.zip(self.lost.reason.as_ref())?;
        Some(format!("has lost lines or left a gap ({}), the last at {last}: {}", self.lost.count, clip(reason, 300)))
    }

    pub fn describe_skipped(&self) -> Option<String> {
        let first = self.skipped.first()?;
        Some(format!("skips files that it cannot read ({}), such as {}", self.skipped_files, clip(first, 300)))
    }
}

/// What a probe has lost. It outlasts a restart.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Lost {
    /// Gaps in logs, lines that were cut, items that no event could hold, and dead letters.
    pub count: u64,
    /// The bytes that are known to be lost. A gap may have held more.
    pub bytes: u64,
    pub last: Option<Time>,
    pub reason: Option<String>,
}

impl Lost {
    pub fn add(&mut self, count: u64, bytes: u64, reason: String, now: Time) {
        self.count += count;
        self.bytes += bytes;
        self.last = Some(now);
        self.reason = Some(reason);
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Emit {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub data: Value,
    /// Its `dataschema` and `datacontenttype`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Events {
    pub events: Vec<Event>,
    pub unreachable: Vec<Name>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Subscribe {
    #[serde(default)]
    pub from: Several<Source>,
    pub when: Option<String>,
    /// Whether to answer with how each key stands now, and whether to keep what comes later.
    #[serde(default)]
    pub current: bool,
    #[serde(default)]
    pub follow: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Delivery {
    /// Of the subscription, if it goes on.
    pub id: Option<String>,
    pub events: Vec<Event>,
    /// How many were lost since the last delivery, because they were not collected in time.
    pub dropped: u64,
    /// Why else some may be missing.
    pub problems: Vec<String>,
    pub unreachable: Vec<Name>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sample {
    pub gauge: Name,
    pub probe: Name,
    pub host: Option<Name>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Sampled {
    pub host: Name,
    pub events: Vec<Event>,
    pub unknown: Option<String>,
}

/// One answer from each host.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ByHost<T> {
    pub hosts: Vec<T>,
    pub unreachable: Vec<Name>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct HostGraph {
    pub host: Name,
    pub nodes: Vec<NodeStatus>,
    /// By the host that they lead to.
    pub links: BTreeMap<Name, LinkStatus>,
    /// The events from other hosts that nothing here could take.
    pub strays: u64,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct LinkStatus {
    pub waiting: u64,
    pub bytes: u64,
    pub sent: u64,
    pub dropped: u64,
    pub error: Option<String>,
    /// Since when every try to send has failed.
    pub stuck_since: Option<Time>,
    /// Why events go directly and not through the broker, if they do.
    pub broker_error: Option<String>,
}
