//! What one host has to say of one incident at one moment.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Name, RunId, Time, limits, text::clip, to_json};

use crate::{Heading, IncidentId, Reason};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Note {
    pub incident: IncidentId,
    /// Without one, the note is dropped unless the incident is known.
    pub heading: Option<Heading>,
    pub at: Time,
    pub changes: Vec<Change>,
}

impl Note {
    pub fn new(incident: IncidentId, at: Time, changes: impl IntoIterator<Item = Change>) -> Self {
        Self { incident, heading: None, at, changes: changes.into_iter().collect() }
    }

    pub fn opening(incident: IncidentId, heading: Heading, changes: impl IntoIterator<Item = Change>) -> Self {
        Self { heading: Some(heading.clone()), ..Self::new(incident, heading.opened, changes) }
    }

    /// Says that the trouble is over, and why.
    pub fn ending(incident: IncidentId, at: Time, kind: EntryKind, text: &str) -> Self {
        Self::new(incident, at, [Change::Trouble(Trouble::Over), Change::Block(None), Change::entry(kind, text)])
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    Entry {
        kind: EntryKind,
        text: String,
        run: Option<RunId>,
        sample: Option<Value>,
    },
    Trouble(Trouble),
    /// Replaces any earlier block.
    Block(Option<Block>),
    Run(RunId, RunNote),
    Mark(Mark),
    /// The ids of the needs that a person has taken on.
    Acknowledged(Vec<String>),
}

impl Change {
    pub fn entry(kind: EntryKind, text: &str) -> Self {
        Self::Entry { kind, text: text.into(), run: None, sample: None }
    }

    pub fn entry_of_run(kind: EntryKind, text: &str, run: RunId) -> Self {
        Self::Entry { kind, text: text.into(), run: Some(run), sample: None }
    }

    /// An entry with the data that tripped a rule. Data that is too long is kept as the start of its JSON.
    pub fn tripped(text: &str, data: &Value) -> Self {
        let json = to_json(data);
        let sample = match json.len() > limits::INCIDENT_SAMPLE_BYTES {
            true => clip(&String::from_utf8_lossy(&json), limits::INCIDENT_SAMPLE_BYTES).into(),
            false => data.clone(),
        };
        Self::Entry { kind: EntryKind::Tripped, text: text.into(), run: None, sample: Some(sample) }
    }
}

/// How the trouble stands, apart from what is being done about it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trouble {
    /// It goes on until a host says that it is over, or until `lapses` if there is no further word of it.
    Lasting {
        lapses: Option<Time>,
    },
    /// Single events tell of it, and it counts as over at this time unless another comes.
    Passing {
        until: Time,
    },
    Over,
}

/// Why the fleet does nothing about the trouble, when only a person can change that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub reason: Reason,
    pub text: String,
    pub command: Option<String>,
    /// When it ends by itself, if it does.
    pub until: Option<Time>,
}

/// How one run of an incident stands. The note with the greater rank is the later.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunNote {
    pub rank: i64,
    pub launched: Time,
    pub worklet: Name,
    pub state: RunState,
    /// What it waits for, or why it did not succeed.
    pub text: String,
    /// The hosts that it has changed, or stands at.
    pub hosts: Vec<Name>,
    /// Whether its rule will fire again if the trouble goes on. Only the host that dispatched it knows.
    pub will_retry: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RunState {
    Running,
    AwaitsApproval,
    InDoubt,
    /// The only host that knew of it is down.
    OutOfSight,
    Succeeded(Remains),
    /// It was a rule's repair, and did not succeed.
    Failed(Remains),
    /// It did not succeed, and a person or its parent knows that already.
    Stopped(Remains),
}

impl RunState {
    /// What it has left changed, once it has ended.
    pub fn remains(self) -> Option<Remains> {
        match self {
            Self::Succeeded(remains) | Self::Failed(remains) | Self::Stopped(remains) => Some(remains),
            Self::Running | Self::AwaitsApproval | Self::InDoubt | Self::OutOfSight => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Remains {
    Nothing,
    /// Only changes whose steps have no `undo`, such as a restart.
    WithoutUndo,
    /// A change that was to be undone, or whose end is unknown.
    Unintended,
}

/// Says that a rule has acted on one lifecycle event, so that the gauge's next hub does not act on it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// As `GAUGE/RULE`.
    pub rule: String,
    pub event: String,
    /// The state that the event begins, if it begins one.
    pub begins: Option<String>,
    pub is_recovery: bool,
    /// The run of its notice, for as long as that has not got through.
    pub notice: Option<RunId>,
}

impl Mark {
    /// Whether the rule has done all that it had to for the start of this state.
    pub fn has_begun(&self, state: &str) -> bool {
        self.begins.as_deref() == Some(state) && self.notice.is_none()
    }
}

/// One line of a timeline.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "TimelineEntry")]
pub struct Entry {
    pub at: Time,
    /// The host that recorded it.
    pub host: Name,
    pub kind: EntryKind,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<RunId>,
    /// The data of the event that tripped the rule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EntryKind {
    Tripped,
    Held,
    /// A budget or a breaker is spent, or a launch was refused.
    Blocked,
    Dispatched,
    /// A rule raised an event, sent a notice or turned a probe on.
    Acted,
    Notified,
    Undelivered,
    Approval,
    InDoubt,
    Succeeded,
    Failed,
    /// A person has launched one of its runs again.
    Rerun,
    Recovered,
    Acknowledged,
    Down,
    Up,
    Blind,
    Stopped,
    /// The incident's subject is no more, or there has been no word of it.
    Closed,
    /// Entries were left out here.
    Omitted,
    /// A kind from a later release.
    #[serde(other)]
    Other,
}

impl fmt::Display for EntryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
