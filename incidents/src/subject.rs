//! What an incident is about, and how it is named.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Digest, Name, RunId, Time, to_json};

const ID_BYTES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IncidentId(u64);

impl IncidentId {
    /// Hosts that give the same seed mean the same incident.
    pub fn of(seed: &impl Serialize) -> Self {
        Self(Digest::of(&to_json(seed)).as_bytes()[..ID_BYTES].iter().fold(0, |id, byte| id << 8 | u64::from(*byte)))
    }
}

impl fmt::Display for IncidentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:01$x}", self.0, 2 * ID_BYTES)
    }
}

impl FromStr for IncidentId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = Some(text.trim()).filter(|digits| digits.len() == 2 * ID_BYTES);
        let id = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()).map(Self);
        id.ok_or_else(|| {
            format!("an incident's id has {} hexadecimal digits: `wvm incidents` lists them", 2 * ID_BYTES)
        })
    }
}

wvm_types::serde_as_text!(IncidentId, "the id of an incident");

/// A subject may have many incidents, one after another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    /// One key of a rule, or without a key the rule as a whole. `host` is there if the rule runs on each host for itself.
    Rule { gauge: Name, rule: Name, host: Option<Name>, key: Option<String> },
    /// A host that is down.
    Host(Name),
    /// A run that needs a person, and belongs to no other incident.
    Run(RunId),
    /// A probe that cannot see.
    Probe { gauge: Name, probe: Name, host: Name },
    /// A gauge that has stopped.
    Gauge(Name),
    /// A rule whose notices do not get through.
    Notices { gauge: Name, rule: Name },
    /// Stands for the incidents of a group that came too quickly to be announced one by one.
    Storm { group: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "IncidentKind")]
pub enum Kind {
    Rule,
    Host,
    Run,
    Gauge,
    Notice,
    Storm,
}

impl Subject {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Rule { .. } => Kind::Rule,
            Self::Host(_) => Kind::Host,
            Self::Run(_) => Kind::Run,
            Self::Probe { .. } | Self::Gauge(_) => Kind::Gauge,
            Self::Notices { .. } => Kind::Notice,
            Self::Storm { .. } => Kind::Storm,
        }
    }

    /// Names the incidents that tend to come together with this one, in words that fit after "incidents of".
    pub fn group(&self) -> String {
        match self {
            Self::Rule { gauge, rule, .. } => format!("rule {gauge}/{rule}"),
            Self::Host(_) => "hosts that are down".into(),
            Self::Run(_) => "runs".into(),
            Self::Probe { .. } | Self::Gauge(_) => "gauges".into(),
            Self::Notices { .. } => "notices".into(),
            Self::Storm { .. } => "storms".into(),
        }
    }

    pub fn gauge(&self) -> Option<&Name> {
        match self {
            Self::Rule { gauge, .. } | Self::Probe { gauge, .. } | Self::Gauge(gauge) | Self::Notices { gauge, .. } => {
                Some(gauge)
            }
            Self::Host(_) | Self::Run(_) | Self::Storm { .. } => None,
        }
    }

    pub fn rule(&self) -> Option<&Name> {
        match self {
            Self::Rule { rule, .. } | Self::Notices { rule, .. } => Some(rule),
            _ => None,
        }
    }

    /// The id of a subject that has only one incident, which opens again when its trouble comes back.
    pub fn sole_incident(&self) -> IncidentId {
        IncidentId::of(self)
    }
}

/// What an incident is called. That of the part which opened first stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heading {
    pub subject: Subject,
    pub summary: String,
    pub hosts: Vec<Name>,
    pub opened: Time,
    /// When the trouble began, if its first sign says.
    pub began: Option<Time>,
}

impl Heading {
    pub fn new(subject: Subject, summary: String, hosts: Vec<Name>, opened: Time) -> Self {
        Self { subject, summary, hosts, opened, began: None }
    }
}
