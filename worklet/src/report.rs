//! A run as its users see it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{
    Blob, Capability, Event, Name, Outcome, RunId, Time, is_default,
    text::{clip, hint},
};

use crate::{Citation, ControlStep, Record, Run, route::Change};

const NO_UNDO: &str = "it has no `undo`";
const UNKNOWN: &str = "its host never said what it did, so look there";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Running,
    Waiting,
    InDoubt,
    Succeeded,
    Failed,
    RolledBack,
    UndoFailed,
    Cancelled,
    Expired,
}

impl Status {
    pub const ALL: [Self; 9] = [
        Self::Running,
        Self::Waiting,
        Self::InDoubt,
        Self::Succeeded,
        Self::Failed,
        Self::RolledBack,
        Self::UndoFailed,
        Self::Cancelled,
        Self::Expired,
    ];

    pub fn is_final(self) -> bool {
        !matches!(self, Self::Running | Self::Waiting | Self::InDoubt)
    }
}

impl std::str::FromStr for Status {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|status| status.to_string() == text.trim()).ok_or_else(|| {
            format!("there is no status {:?}: {}", clip(text, 80), hint(text, Self::ALL.map(|it| it.to_string())))
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a custodian says of a run between two entries of its trail. It is news, and is not signed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Situation {
    pub stage: Stage,
    pub custodian: Name,
    pub in_doubt: bool,
    pub waiting_for: Option<String>,
}

/// In the order that they happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Leaving,
    HandedOver,
    Arrived,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub id: RunId,
    pub name: Name,
    pub status: Status,
    /// Why it did not succeed.
    pub error: Option<String>,
    pub dry_run: bool,
    /// How often an operator has resolved it. After that, work may have been repeated.
    pub resolved: usize,
    /// The hosts that can take it over, and how often they have.
    #[serde(default, skip_serializing_if = "is_default")]
    pub witnesses: Vec<Name>,
    #[serde(default)]
    pub takeovers: usize,
    pub signer: Name,
    pub origin: Name,
    pub parent: Option<RunId>,
    pub cause: Option<Trigger>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rerun: Option<RerunOf>,
    pub launched: Time,
    pub expires: Time,
    pub ended: Option<Time>,
    /// The host that has it, the step that is due and what that waits for, until it has ended.
    pub custodian: Option<Name>,
    pub step: Option<String>,
    pub waiting_for: Option<String>,
    pub params: Value,
    pub state: Value,
    /// What the route function of a program has returned.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub output: Value,
    pub trail: Vec<Record>,
    /// What a run that did not succeed has left behind, and the visits of any run whose ends are unknown.
    pub remains_changed: Vec<Remainder>,
    pub not_run: Vec<NotRun>,
    /// The signed envelope, from which `wvm verify` derives all of the above again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Blob>,
}

/// The run that this one repeats, and the step that it begins at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RerunOf {
    pub of: RunId,
    pub from: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Trigger {
    pub gauge: Name,
    pub rule: Name,
    pub key: String,
    pub event: Event,
    pub events: Vec<Citation>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Remainder {
    pub step: String,
    pub host: Name,
    pub changes: Vec<Capability>,
    pub why: String,
}

impl Remainder {
    /// Whether the change was never meant to be undone.
    pub fn has_no_undo(&self) -> bool {
        self.why == NO_UNDO
    }

    /// As the parent of this worklet reports it.
    pub(crate) fn within(self, child: &Name) -> Self {
        Self { step: format!("{child}/{}", self.step), ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NotRun {
    pub step: String,
    /// Empty if the step's hosts were never chosen.
    pub hosts: Vec<Name>,
}

/// Orders what different hosts know of one run: the greater is the later. The epoch counts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rank(pub i64);

impl Rank {
    /// The bits below the epoch. They are all set once the run has ended.
    pub const ENDED: i64 = (1 << 20) - 1;
    pub(crate) const EPOCHS: i64 = i64::MAX >> 20;

    pub fn is_final(self) -> bool {
        self.0 & Self::ENDED == Self::ENDED
    }
}

impl Run {
    pub fn rank(&self, situation: &Situation) -> Rank {
        let progress =
            if self.verdict().is_some() { Rank::ENDED } else { self.trail.len() as i64 * 3 + situation.stage as i64 };
        Rank(self.epoch() * (Rank::ENDED + 1) + progress)
    }

    /// The report, without its receipt.
    pub fn report(&self, situation: &Situation) -> Report {
        let verdict = self.verdict();
        let live = verdict.is_none().then_some(situation);
        let status = verdict.unwrap_or(match situation {
            Situation { in_doubt: true, .. } => Status::InDoubt,
            Situation { waiting_for: Some(_), .. } => Status::Waiting,
            _ => Status::Running,
        });
        let cause = self.bounds().zip(self.cause.clone()).map(|(bounds, cause)| Trigger {
            gauge: bounds.gauge.clone(),
            rule: bounds.rule.clone(),
            key: cause.key,
            event: cause.event,
            events: cause.events,
        });
        let error = self.route.ending.map(|(place, _)| {
            let Record { step, host, error, control, .. } = &*self.trail[place];
            let error = error.as_deref().unwrap_or("failed");
            match host {
                _ if *control == Some(ControlStep::Program) => error.to_owned(),
                Some(host) => format!("step `{step}` on {host}: {error}"),
                None => format!("step `{step}`: {error}"),
            }
        });
        Report {
            id: self.id,
            name: self.plan.name.clone(),
            status,
            error,
            dry_run: self.is_dry(),
            resolved: self.trail.iter().filter(|record| record.control == Some(ControlStep::Resolution)).count(),
            witnesses: self.witnesses().iter().map(|witness| witness.host.clone()).collect(),
            takeovers: self.route.takeovers,
            signer: self.signer.name.clone(),
            origin: self.origin.clone(),
            parent: self.parent(),
            cause,
            rerun: self.rerun().map(|rerun| RerunOf { of: rerun.of, from: rerun.from.clone() }),
            launched: self.launched,
            expires: self.expires,
            ended: self.ended(),
            custodian: live.map(|live| live.custodian.clone()),
            step: self.due_step().map(str::to_owned),
            waiting_for: live.and_then(|live| live.waiting_for.clone()),
            params: self.params.clone(),
            state: self.state.clone(),
            output: self.output().cloned().unwrap_or_default(),
            trail: self.visits().cloned().collect(),
            remains_changed: verdict.map(|verdict| self.remainders(verdict)).unwrap_or_default(),
            not_run: self.not_run(),
            receipt: None,
        }
    }

    fn remainders(&self, verdict: Status) -> Vec<Remainder> {
        self.standing_changes().filter(|left| verdict != Status::Succeeded || left.why.starts_with(UNKNOWN)).collect()
    }

    /// What it and its children have changed, or may have, and have not undone.
    pub(crate) fn standing_changes(&self) -> impl Iterator<Item = Remainder> {
        self.route.changes.iter().flat_map(|change| match self.plan.steps[change.step].action {
            _ if change.is_unaccounted && !self.plan.steps[change.step].may_change() => Vec::new(),
            None if !change.is_unaccounted => self.trail[change.account].remains.clone(),
            _ => Vec::from_iter((change.undo != Some(Outcome::Undone)).then(|| self.remainder(change))),
        })
    }

    fn remainder(&self, change: &Change) -> Remainder {
        let (step, record) = (&self.plan.steps[change.step], &self.trail[change.place]);
        let why = match (change.undo, &step.undo) {
            _ if change.is_unaccounted && step.action.is_none() => {
                format!("{UNKNOWN}, and at the runs whose `parent` is this one")
            }
            _ if change.is_unaccounted => UNKNOWN.to_owned(),
            (Some(Outcome::Lost), _) => "its host was lost before it could be undone".to_owned(),
            (Some(outcome), _) => format!("its undo did not succeed ({outcome})"),
            (None, None) => NO_UNDO.to_owned(),
            (None, Some(_)) if self.route.ending.is_none() => "its parent did not undo it".to_owned(),
            (None, Some(_)) if self.plan.is_program() => "the program failed, and asked for no undo".to_owned(),
            (None, Some(_)) => "the step that failed has on_failure = \"stop\"".to_owned(),
        };
        let mut changes: Vec<_> = record.calls.iter().filter(|c| c.changed()).map(|c| c.capability.clone()).collect();
        changes.extend(change.marks.clone());
        if change.is_unaccounted && change.marks.is_empty() {
            changes.extend(step.needs(&self.params).unwrap_or_default());
        }
        changes.dedup();
        Remainder { step: step.id.clone(), host: change.host.clone(), changes, why }
    }

    fn not_run(&self) -> Vec<NotRun> {
        let (route, not_run) = (&self.route, |index: usize, hosts: &[Name]| NotRun {
            step: self.plan.steps[index].id.clone(),
            hosts: hosts.to_vec(),
        });
        let unneeded = route.unneeded.iter().map(|(index, hosts)| not_run(*index, hosts));
        let Some((begun, hosts)) = &route.abandoned else { return unneeded.collect() };
        let rest = begun.checked_sub(1).filter(|_| !hosts.is_empty()).map(|index| not_run(index, hosts));
        let later = if *begun > self.plan.main { route.edits.resume } else { *begun }..self.plan.main;
        let later = later.filter(|index| route.passes[*index] == 0 && !route.edits.removed.contains(index));
        unneeded.chain(rest).chain(later.map(|index| not_run(index, &[]))).collect()
    }
}
