//! `worklet.toml`, as written. A charter carries it as JSON with the defaults left out, so a host
//! refuses exactly those worklets that use a key it does not know.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_jacket::JacketSpec;
use wvm_types::{Name, Object, Span, is_default};

use crate::{ActionSpec, Params};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(skip_serializing_if = "is_default")]
    pub version: Option<u32>,
    pub name: Name,
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub expires: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    pub undo_grace: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub params: Params,
    #[serde(default)]
    pub step: Vec<StepSpec>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepSpec {
    pub id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub on: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub visit: Option<Visit>,
    #[serde(skip_serializing_if = "is_default")]
    pub reach: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    pub call: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub run: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub with: Object,
    #[serde(skip_serializing_if = "is_default")]
    pub undo: Option<ActionSpec>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_failure: OnFailure,
    #[serde(default, skip_serializing_if = "is_default")]
    pub jacket: JacketSpec,
}

impl StepSpec {
    pub(crate) fn action(&self) -> ActionSpec {
        ActionSpec {
            call: self.call.clone(),
            run: self.run.clone(),
            needs: self.needs.clone(),
            with: self.with.clone(),
        }
    }
}

/// How many of the hosts that match a step visits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Visit {
    #[default]
    One,
    Each,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    /// Undo the run's changes in reverse.
    #[default]
    Abort,
    /// Fail, and undo nothing.
    Stop,
    Continue,
}
