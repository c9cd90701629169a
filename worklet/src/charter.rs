//! The two documents that start a run: an operator's charter, and a host's launch under it.

use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use wvm_types::{Blob, Digest, Document, Event, Kind, Name, Object, Rate, RunId, Selector, Signed, Time, is_default};

use crate::{Modules, Rerun, witness::Witness};

/// All the authority that a run has. A host that does not know one of its keys refuses it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Charter {
    pub manifest: Box<RawValue>,
    pub modules: Modules,
    /// The parameters that the operator fixed.
    pub params: Object,
    pub issued: Time,
    pub mandate: Mandate,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rerun: Option<Arc<Rerun>>,
}

impl Document for Charter {
    const PURPOSE: &str = "charter";
    const SIGNED_BY: Kind = Kind::Operator;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Mandate {
    /// One run, from one host.
    Once { id: RunId, origin: Name, dry_run: bool },
    /// Runs that a gauge's rule launches by itself.
    Template(Bounds),
}

impl Mandate {
    /// A launcher cannot choose the id, so it cannot take that of another run.
    pub(crate) fn run_id(&self, launch: &Signed) -> RunId {
        match self {
            Self::Once { id, .. } => *id,
            Self::Template(_) => launch.digest().into(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bounds {
    pub gauge: Name,
    pub rule: Name,
    /// Which of the rule's launches it is, if not its own `dispatch`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub action: String,
    pub launchers: Selector,
    /// The parameters that a launcher fills, within their declared bounds.
    pub open: Vec<String>,
    /// For each launcher and key.
    pub budget: Rate,
    /// For all launchers and keys together.
    pub breaker: Rate,
    pub until: Time,
}

/// The head of a trail, signed by the origin.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launch {
    pub charter: Digest,
    pub at: Time,
    #[serde(skip_serializing_if = "is_default")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "is_default")]
    pub parent: Option<Descent>,
    /// The certificates of the hosts that parameters name, so that `within` can be checked anywhere.
    #[serde(default, skip_serializing_if = "is_default")]
    pub certificates: Vec<Blob>,
    /// The hosts of each step that binds early.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bound: BTreeMap<String, Vec<Name>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub witnesses: Vec<Witness>,
    /// The hosts chosen for the first step.
    pub next: Vec<Name>,
}

impl Document for Launch {
    const PURPOSE: &str = "launch";
    const SIGNED_BY: Kind = Kind::Host;
}

/// Why a template was launched, and with what.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cause {
    pub key: String,
    pub event: Event,
    /// All that made up a pattern.
    #[serde(default, skip_serializing_if = "is_default")]
    pub events: Vec<Citation>,
    pub params: Object,
}

/// An event, without its data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Citation {
    pub id: String,
    pub source: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub time: Time,
    pub host: Name,
}

/// What makes a launch that of a child.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Descent {
    /// The parent's, with the step due.
    pub envelope: Blob,
    pub child: String,
    pub params: Object,
}
