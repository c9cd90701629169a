//! What `wvm apply` signs and the fleet spreads.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Document, Kind, Name, Signed, Time};
use wvm_worklet::Modules;

/// Of two with one name, the one issued later stands.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deployment {
    pub name: Name,
    pub issued: Time,
    /// The gauge's file, or nothing if this removes the gauge.
    pub gauge: Option<Value>,
    /// The modules of its probes.
    pub modules: Modules,
    /// The charter that each rule launches.
    pub templates: BTreeMap<Name, Signed>,
}

impl Document for Deployment {
    const PURPOSE: &str = "gauge";
    const SIGNED_BY: Kind = Kind::Operator;
}
