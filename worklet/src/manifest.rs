//! `worklet.toml`, as written. A charter carries it as JSON with the defaults left out, so a host
//! refuses exactly those worklets that use a key it does not know.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    num::NonZeroU32,
    str::FromStr,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use wvm_jacket::{JacketSpec, Lock};
use wvm_types::{Name, Object, Portion, Problems, Selector, Several, Span, is_default, limits};

use crate::{ActionSpec, Approval, Params, Rerouting, Rule, child::ChildSpec, flow::OnFailure, join::Join};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(skip_serializing_if = "is_default")]
    pub version: Option<u32>,
    pub name: Name,
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub expires: Option<Lifetime>,
    #[serde(skip_serializing_if = "is_default")]
    pub undo_grace: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    pub lock: Option<FleetLock>,
    #[serde(skip_serializing_if = "is_default")]
    pub witnesses: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub takeover_after: Option<Span>,
    /// Whether a route function chooses the steps. `step` then lists what that function may ask for.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(skip)]
    pub program: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub params: Params,
    #[serde(default)]
    pub step: Vec<StepSpec>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reroute: Rerouting,
    /// The steps that only an edit leads to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spare: Vec<StepSpec>,
    /// The children's manifests, by their paths. Whoever reads the file fills this in.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub bundled: BTreeMap<String, Manifest>,
}

impl Manifest {
    /// The path of each child, and where that stands in this file.
    pub fn children(&self) -> Vec<(String, String)> {
        let steps = [("step", &self.step), ("spare", &self.spare)].into_iter();
        let steps = steps.flat_map(|(key, steps)| {
            steps.iter().enumerate().map(move |(index, step)| (format!("{key}/{index}"), step))
        });
        steps
            .flat_map(|(path, step)| {
                step.child_specs().map(move |(place, it)| (it.worklet, format!("{path}{place}/worklet")))
            })
            .collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifetime {
    For(Span),
    Never,
}

impl FromStr for Lifetime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("never") { Ok(Self::Never) } else { text.parse().map(Self::For) }
    }
}

impl fmt::Display for Lifetime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::For(span) = self { span.fmt(f) } else { f.write_str("never") }
    }
}

wvm_types::serde_as_text!(Lifetime, "a duration with its unit, such as \"15m\", or \"never\"");

/// A lock that the whole run holds, from before its first step until after its undo.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { name = \"repair\", slots = 1, keeper = \"lb-1\" }")]
pub struct FleetLock {
    pub name: Name,
    #[serde(skip_serializing_if = "is_default")]
    slots: Option<NonZeroU32>,
    /// One keeper is written without a list, as hosts of release 0.1 read it.
    #[serde(rename = "keeper", alias = "keepers", serialize_with = "one_or_list")]
    pub keepers: Several<Name>,
}

fn one_or_list<S: Serializer>(keepers: &Several<Name>, serializer: S) -> Result<S::Ok, S::Error> {
    match &keepers[..] {
        [keeper] => keeper.serialize(serializer),
        keepers => keepers.serialize(serializer),
    }
}

impl FleetLock {
    pub fn lock(&self) -> Lock {
        Lock::new(self.name.clone(), self.slots)
    }

    /// The keeper that a run goes to for the lock, unless there are several.
    pub fn sole_keeper(&self) -> Option<&Name> {
        self.keepers.first().filter(|_| self.keepers.len() == 1)
    }

    pub(crate) fn check(&self, problems: &mut Problems) {
        for keeper in self.keepers.iter() {
            problems.take("lock/keeper", Name::of_host(keeper.as_str()));
        }
        let count = self.keepers.len();
        if !(1..=limits::KEEPERS).contains(&count) || BTreeSet::from_iter(self.keepers.iter()).len() < count {
            problems.add("lock/keeper", format!("a lock has from 1 to {} different keepers", limits::KEEPERS));
        }
        if count > 1 && self.lock().slots > limits::NUMBERED_SLOTS {
            problems.add(
                "lock/slots",
                format!("with several keepers, a lock has at most {} slots", limits::NUMBERED_SLOTS),
            );
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StepSpec {
    pub id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub on: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub within: Option<Selector>,
    #[serde(skip_serializing_if = "is_default")]
    pub bind: Option<Bind>,
    #[serde(skip_serializing_if = "is_default")]
    pub visit: Option<Visit>,
    #[serde(skip_serializing_if = "is_default")]
    pub batch: Option<Portion>,
    #[serde(skip_serializing_if = "is_default")]
    pub canary: Option<Portion>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_failures: Option<Portion>,
    #[serde(skip_serializing_if = "is_default")]
    pub reach: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    pub takeover_after: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reboots: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub prefer: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub join: Option<Value>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dismiss: Several<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub call: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub run: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub worklet: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub children: Vec<ChildSpec>,
    #[serde(skip_serializing_if = "is_default")]
    pub permit: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub with: Object,
    #[serde(skip_serializing_if = "is_default")]
    pub undo: Option<ActionSpec>,
    #[serde(skip_serializing_if = "is_default")]
    pub on_failure: Option<Value>,
    #[serde(rename = "if", skip_serializing_if = "is_default")]
    pub guard: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub next: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_passes: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "is_default")]
    pub approval: Option<Approval>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub jacket: JacketSpec,
}

impl StepSpec {
    /// Gives its `join`, and notes the keys on how many hosts that would have no effect with this `visit`.
    pub(crate) fn check_portions(
        &self,
        visit: Visit,
        on_failure: &OnFailure,
        path: &str,
        problems: &mut Problems,
    ) -> Join {
        for (key, size) in [("batch", self.batch), ("canary", self.canary)] {
            match size {
                Some(_) if visit != Visit::All => {
                    problems.add(format!("{path}/{key}"), format!("`{key}` takes visit = \"all\""))
                }
                Some(size) if size.is_zero() => {
                    problems.add(format!("{path}/{key}"), format!("a `{key}` has at least one host"))
                }
                _ => {}
            }
        }
        if self.prefer.is_some() && visit != Visit::One {
            problems.add(format!("{path}/prefer"), "`prefer` takes visit = \"one\": otherwise no host is left out");
        }
        if self.join.is_some() && visit != Visit::All {
            problems.add(format!("{path}/join"), "`join` takes visit = \"all\"");
        }
        if visit != Visit::One && on_failure.rules().any(|(_, rule)| rule == Rule::Reassign) {
            problems.add(
                format!("{path}/on_failure"),
                "\"reassign\" takes visit = \"one\": otherwise no other host is left",
            );
        }
        if on_failure.rules().all(|(_, rule)| rule == Rule::Continue)
            && (self.max_failures.is_some() || self.canary.is_some())
        {
            let why = "with \"continue\" no failure stops the step, so `max_failures` and `canary` would do nothing";
            problems.add(format!("{path}/on_failure"), why);
        }
        let join = self.join.as_ref().and_then(|join| problems.take(format!("{path}/join"), Join::parse(join)));
        let join = join.unwrap_or_default();
        if !join.needs_all() && self.max_failures.is_some() {
            let why = "this `join` says how many visits must succeed: remove `max_failures`";
            problems.add(format!("{path}/max_failures"), why);
        }
        join
    }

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Visit {
    #[default]
    One,
    /// In turn.
    Each,
    /// At once.
    All,
}

/// When a step's labels or name are turned into hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Bind {
    /// At the launch.
    Early,
    /// When the run sets out for the step.
    Late,
}
