//! The queries of routes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Digest, Name, Query, RunId, Span, Time, limits};

use crate::Cursor;

/// How many items a list has, unless its query says.
pub(crate) const DEFAULT_LIMIT: usize = 100;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PageQuery {
    pub name: Option<Name>,
    pub before: Option<Cursor>,
    pub limit: Option<usize>,
    /// Only those that have not ended.
    #[serde(default)]
    pub unfinished: bool,
}

impl PageQuery {
    pub fn count(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).clamp(1, limits::PAGE)
    }
}

/// How long to wait for a run to end, or for its trail to be longer than `after`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunQuery {
    pub wait: Option<Span>,
    pub after: Option<usize>,
    /// Lets the request in when the host is shedding others.
    pub urgent: Option<bool>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitQuery {
    pub wait: Option<Span>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResidentQuery {
    pub run: Option<RunId>,
    pub from: Option<RunId>,
    pub limit: Option<usize>,
}

impl ResidentQuery {
    pub fn page(from: Option<RunId>, limit: usize) -> Self {
        Self { run: None, from, limit: Some(limit) }
    }

    pub fn count(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).clamp(1, limits::PAGE)
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NameQuery {
    pub query: Query,
    pub after: Option<Digest>,
    #[serde(default)]
    pub wait: Span,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EventQuery {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub host: Option<Name>,
    pub limit: Option<usize>,
}

impl EventQuery {
    pub fn is_for(&self, host: &Name) -> bool {
        self.host.as_ref().is_none_or(|wanted| wanted == host)
    }

    pub fn count(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).min(limits::INGEST_EVENTS)
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditQuery {
    pub host: Option<Name>,
    pub before: Option<Time>,
    pub limit: Option<usize>,
}

impl AuditQuery {
    pub fn count(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).min(limits::PAGE)
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModuleQuery {
    /// Whether this host is to get it from others if it lacks it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fetch: bool,
}
