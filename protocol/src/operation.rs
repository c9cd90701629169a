//! The JSON of the routes for running a fleet: decrees, health, the audit log and renewals.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_gauges::Directive;
use wvm_types::{Blob, Capability, Name, Outcome, RunId, Time};

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Decrees")]
pub struct Directives {
    #[serde(rename = "decrees")]
    pub directives: Vec<IssuedDirective>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Decreed")]
pub struct IssuedDirective {
    #[serde(flatten)]
    pub directive: Directive,
    pub by: Name,
    pub at: Time,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub host: Name,
    pub version: String,
    /// Its clock.
    pub now: Time,
    /// Why it cannot take work.
    pub unready: Option<String>,
    /// Whether it has the CA's key.
    pub enrols: bool,
    pub refused_reload: Option<String>,
    pub idle_grants: Vec<String>,
    /// On the disk of its state folder.
    pub free_bytes: Option<u64>,
    /// Of a sample of the hosts that are up.
    pub cannot_reach: BTreeMap<Name, String>,
    /// The members that call it, and that it cannot connect to.
    #[serde(default)]
    pub one_way_callers: Vec<Name>,
    /// One for each UDP listener.
    #[serde(default)]
    pub dropped_datagrams: Vec<DroppedDatagrams>,
    /// How many times its journal has lost something in the past week, and the latest of those.
    #[serde(default)]
    pub journal_loss_count: u32,
    #[serde(default)]
    pub journal_losses: Vec<JournalLoss>,
    /// How many runs are in doubt that it holds or answers for, and some of those.
    #[serde(default)]
    pub in_doubt_count: usize,
    #[serde(default)]
    pub runs_in_doubt: Vec<RunId>,
    /// The latest copy of this host that it has found running.
    #[serde(default)]
    pub copy: Option<CopySeen>,
    #[serde(default)]
    pub policies: Vec<crate::PolicyStatus>,
}

/// A second daemon with a host's name and key.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CopySeen {
    pub address: String,
    pub at: Time,
}

/// A record that was damaged and set aside, or commits that have gone.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct JournalLoss {
    /// When it was noticed.
    pub at: Time,
    pub run: Option<RunId>,
    pub reason: String,
}

/// The datagrams that the kernel dropped because a listener was behind.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DroppedDatagrams {
    pub listener: String,
    /// Since the daemon started.
    pub count: u64,
    /// When the daemon last saw the count grow.
    pub noticed: Option<Time>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Audit {
    pub changes: Vec<Change>,
    pub unreachable: Vec<Name>,
}

/// One adapter call that may have altered a host.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// It is empty if a host of release 0.1 gave the entry.
    #[serde(default)]
    pub id: String,
    pub at: Time,
    pub host: Name,
    pub capability: Capability,
    /// The call's arguments, less secrets. Release 0.1 recorded none.
    #[serde(default)]
    pub args: Value,
    pub run: RunId,
    pub worklet: Name,
    pub step: String,
    pub undo: bool,
    pub signer: Name,
    /// The gauge and the rule that launched the run.
    pub rule: Option<String>,
    /// That of the attempt, once it has ended.
    pub outcome: Option<Outcome>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Renewed {
    pub certificate: Blob,
}
