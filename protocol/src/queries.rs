//! The queries of routes.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Digest, Name, Query, RunId, Span, Time, limits, text::join};
use wvm_worklet::{Report, Status};

use crate::Cursor;

/// How many items a list has, unless its query says.
pub(crate) const DEFAULT_LIMIT: usize = 100;

/// Which runs to list. A page may have fewer than its limit and still have a `next`.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PageQuery {
    pub name: Option<Name>,
    pub before: Option<Cursor>,
    pub limit: Option<usize>,
    /// Only those that have not ended.
    #[serde(default)]
    pub unfinished: bool,
    /// Only those with this in their worklet's name.
    pub name_part: Option<String>,
    pub status: Option<Statuses>,
    /// Only those that have had a step on this host, or are there now.
    pub host: Option<Name>,
    /// Only those that were launched at this time or later.
    pub since: Option<Time>,
}

#[derive(Clone)]
pub struct Statuses(pub Vec<Status>);

impl FromStr for Statuses {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Statuses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&join(&self.0, ","))
    }
}

wvm_types::serde_as_text!(Statuses, "statuses with commas between them, such as failed,undo-failed");

impl PageQuery {
    pub fn matches(&self, run: &Report) -> bool {
        let mut hosts = run.trail.iter().map(|entry| &entry.host).chain([&run.custodian]).flatten();
        self.name_part.as_ref().is_none_or(|part| run.name.as_str().contains(part))
            && self.status.as_ref().is_none_or(|Statuses(wanted)| wanted.contains(&run.status))
            && self.host.as_ref().is_none_or(|wanted| hosts.any(|host| host == wanted))
            && self.since.is_none_or(|since| since <= run.launched)
    }

    /// Whether it has a filter that a host of release 0.1 would refuse.
    pub fn has_new_filters(&self) -> bool {
        self.name_part.is_some() || self.status.is_some() || self.host.is_some() || self.since.is_some()
    }

    /// The same query without those filters.
    pub fn as_released(&self) -> Self {
        Self { name_part: None, status: None, host: None, since: None, ..self.clone() }
    }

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

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModuleQuery {
    /// Whether this host is to get it from others if it lacks it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fetch: bool,
    /// The offset of the first byte that is wanted, and how many at most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<usize>,
}
