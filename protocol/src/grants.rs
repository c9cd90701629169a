//! The JSON of the routes that say what hosts allow, and what has been applied.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Blob, Capability, Digest, Name, Selector, Signed, Time};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GrantQuestion {
    pub on: Selector,
    /// The certificate of the operator that it is about, if that is not the caller.
    pub operator: Option<Blob>,
    /// The calls to judge.
    #[serde(default)]
    pub needs: Vec<Capability>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct HostGrants {
    pub host: Name,
    /// What its file and its policies grant to the operator.
    pub granted: BTreeSet<String>,
    /// The names in each table of its adapters.
    pub defined: BTreeMap<String, Vec<Name>>,
    /// Why it would refuse each of the question's `needs` that it would.
    pub denied: BTreeMap<String, String>,
    pub policies: Vec<PolicyStatus>,
}

/// What one host has made of a policy that concerns it.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyStatus {
    pub name: Name,
    pub in_force: Option<PolicyInForce>,
    /// Why a later version is not in force.
    pub problem: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyInForce {
    pub digest: Digest,
    /// Those of its quorum, the latest first, and when the earliest of them signed.
    pub signers: Vec<Name>,
    pub at: Time,
}

/// The signed gauges, schemas, policies and folders' inventories.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AppliedDocuments {
    pub documents: Vec<Signed>,
}
