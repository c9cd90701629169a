//! The JSON of the routes for incidents.

use std::{collections::BTreeSet, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_incidents::{Incident, IncidentId};
use wvm_types::{Name, Time, limits};

use crate::queries::DEFAULT_LIMIT;

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IncidentQuery {
    /// Only those that have not closed.
    #[serde(default)]
    pub open: bool,
    #[serde(default)]
    pub needs_person: bool,
    /// Only those that were open at any time since this.
    pub since: Option<Time>,
    pub host: Option<Name>,
    pub before: Option<IncidentCursor>,
    pub limit: Option<usize>,
    /// Asks no other host whether it answers. `unreachable` then has the hosts that are known to be down.
    #[serde(default)]
    pub local: bool,
}

impl IncidentQuery {
    pub fn count(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).clamp(1, limits::PAGE)
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Incidents {
    pub incidents: Vec<Incident>,
    /// Hosts that did not answer, and may know of more.
    pub unreachable: Vec<Name>,
    /// Hosts of release 0.1, which record no incidents.
    pub unrecorded: Vec<Name>,
    pub next: Option<IncidentCursor>,
    /// Of all that the query finds, on every page.
    pub summary: IncidentSummary,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct IncidentSummary {
    pub count: usize,
    pub open: usize,
    pub needing_person: usize,
    /// The hosts that the open ones concern.
    pub hosts: BTreeSet<Name>,
    pub repaired_alone: usize,
    /// How long those took.
    pub median_ms_to_repair: Option<i64>,
    pub longest_ms_to_repair: Option<i64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Acknowledgement {
    /// What the person has done, or will do.
    pub note: Option<String>,
}

/// A place in the list of incidents.
#[derive(Clone, Copy)]
pub struct IncidentCursor(pub Time, pub IncidentId);

impl FromStr for IncidentCursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(time, id): (&str, &str)| Some(Self(Time::from_millis(time.parse().ok()?), id.parse().ok()?));
        text.split_once('-').and_then(parse).ok_or_else(|| "this is not the `next` of a page of incidents".into())
    }
}

impl fmt::Display for IncidentCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0.as_millis(), self.1)
    }
}

wvm_types::serde_as_text!(IncidentCursor, "the `next` of a page of incidents");
