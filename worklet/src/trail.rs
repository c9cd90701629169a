//! The entries of a trail: what happened at each stop, signed by the host that saw it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Capability, Digest, Document, Effect, Kind, Name, Outcome, RunId, Signed, Time, is_default, limits};

use crate::{Edit, Remainder};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// The digest of all that comes before it. For a clone's entry, of all that came before its wave.
    pub previous: Digest,
    pub record: Record,
    /// The digest of the state that goes on from here.
    pub state: Digest,
    /// The hosts chosen for the next step, if this entry ends one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub next: Vec<Name>,
    /// The operators' decisions that settled an approval, an operator's resolution, an outsider's amendment, witnesses'
    /// promises or keepers' grants.
    #[serde(default, skip_serializing_if = "is_default")]
    pub signatures: Vec<Signed>,
}

impl Document for Entry {
    const PURPOSE: &str = "trail entry";
    const SIGNED_BY: Kind = Kind::Host;
}

/// One visit of a step, or its undo. This is also an item of `trail` in a report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub step: String,
    /// Nothing if no host matched.
    pub host: Option<Name>,
    pub outcome: Outcome,
    pub output: Value,
    pub error: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub undo: bool,
    #[serde(rename = "errand", skip_serializing_if = "is_default")]
    pub control: Option<ControlStep>,
    /// Why the run ends here whatever the step's `on_failure` says.
    #[serde(skip_serializing_if = "is_default")]
    pub halt: Option<Halt>,
    pub started: Time,
    pub ended: Time,
    pub attempts: u32,
    /// How many rounds ended, if the step repeats.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rounds: u32,
    /// Whether its timeout was that of `too_slow`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub too_slow: bool,
    /// Whether the visit was given up with no word from its host, which may have changed anything.
    #[serde(rename = "lost", default, skip_serializing_if = "is_default")]
    pub is_unaccounted: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub resident: Option<Residence>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub edits: Vec<Edit>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub children: Vec<RunId>,
    /// What those children have changed and not undone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub remains: Vec<Remainder>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub calls: Calls,
    #[serde(default, skip_serializing_if = "is_default")]
    pub logs: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub notes: Vec<String>,
    /// The first keys of the state that it changed, each with the start of its new JSON, or nothing if it went.
    #[serde(default, skip_serializing_if = "is_default")]
    pub state_changes: BTreeMap<String, Option<String>>,
}

impl Record {
    pub(crate) fn changed(&self) -> bool {
        self.calls.changed() || !self.remains.is_empty()
    }

    pub(crate) fn new(step: &str, outcome: Outcome, now: Time) -> Self {
        Self {
            step: step.to_owned(),
            host: None,
            outcome,
            output: Value::Null,
            error: None,
            undo: false,
            control: None,
            halt: None,
            started: now,
            ended: now,
            attempts: 0,
            rounds: 0,
            too_slow: false,
            is_unaccounted: false,
            resident: None,
            edits: Vec::new(),
            children: Vec::new(),
            remains: Vec::new(),
            calls: Calls::default(),
            logs: Vec::new(),
            notes: Vec::new(),
            state_changes: BTreeMap::new(),
        }
    }
}

/// What an entry says of a resident.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Residence {
    Left,
    /// It was told that the steps of its `wake` have finished.
    Woken,
    /// It has gone to the `host` of the output, and the run follows it.
    Moved,
    /// The entry is the resident's own account.
    Ended,
}

/// A stop that runs no junction. A report shows one only if it has something to say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Errand")]
pub enum ControlStep {
    /// Taking the run's lock: at its keeper, or from a majority of several.
    Lock,
    /// Looking at a step's `if` and `max_passes`, before setting out for its hosts.
    Guard,
    Approval,
    /// Choosing among a step's `next`. The output is the index of the step chosen.
    Branch,
    /// Going on from a wave of clones, at the host that they left.
    Join,
    /// Taking the run over on an operator's word, which begins a new epoch.
    Resolution,
    /// Asking the hosts that match for their load, which is the output.
    Survey,
    /// An outsider's edits or their refusal, or the edits that hosts' interest calls for.
    Reroute,
    /// Turning a child that has succeeded to its undo, which begins a new epoch.
    Revocation,
    /// Taking the run over with the promises of its witnesses, which begins a new epoch.
    Takeover,
    /// Following a resident that its witnesses have started again on another host.
    Restart,
    /// Having a majority of the witnesses accept the whole trail, before the run counts as ended.
    Verdict,
    /// Asking a program's route function what comes next. The output is the step that it asks for, or what it returns.
    Program,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Halt {
    Cancelled,
    Expired,
    /// The trail has reached its limit, or a loop its bound.
    Full,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Call {
    pub capability: Capability,
    /// Nothing if it was refused before that was known.
    pub effect: Option<Effect>,
    pub result: CallResult,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CallResult {
    Done,
    Failed,
    Denied,
    /// A change that a dry run did not make.
    Withheld,
    /// It began, and its end is unknown.
    Unfinished,
}

impl Call {
    /// Whether it may have altered the host.
    pub fn changed(&self) -> bool {
        self.effect == Some(Effect::Change) && !matches!(self.result, CallResult::Denied | CallResult::Withheld)
    }
}

/// The adapter calls of one visit, equal ones counted together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Calls(Vec<Call>);

impl Calls {
    pub fn record(&mut self, capability: Capability, effect: Option<Effect>, result: CallResult) {
        self.add(Call { capability, effect, result, count: 1 });
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|call| self.add(call));
    }

    fn add(&mut self, call: Call) {
        let same = |known: &&mut Call| {
            (&known.capability, known.effect, known.result) == (&call.capability, call.effect, call.result)
        };
        if let Some(known) = self.0.iter_mut().find(same) {
            known.count = known.count.saturating_add(call.count);
        } else if self.0.len() < limits::CALLS_RECORDED {
            self.0.push(call);
        } else if call.effect == Some(Effect::Change)
            && let Some(lesser) = self.0.iter().rposition(|known| !known.changed())
        {
            // Undo is decided from this list, so reads must not crowd a change out of it.
            self.0[lesser] = call;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Call> {
        self.0.iter()
    }

    pub fn changed(&self) -> bool {
        self.iter().any(Call::changed)
    }

    /// Whether a change was begun whose end is unknown.
    pub fn unsettled(&self) -> bool {
        self.iter().any(|call| call.changed() && call.result == CallResult::Unfinished)
    }

    pub fn withheld(&self) -> bool {
        self.iter().any(|call| call.result == CallResult::Withheld)
    }
}
