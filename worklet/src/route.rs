//! Where a run stands. It is never carried: every host derives it by replaying the signed trail.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};
use wvm_types::{Name, Outcome};

use crate::{Halt, OnFailure, Plan, Record, Status, Visit};

/// The next thing to do.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stop {
    pub step: usize,
    /// Nothing if no host matched.
    pub host: Option<Name>,
    /// The place in the trail of the visit that this undoes.
    pub undoes: Option<usize>,
}

/// A visit that changed its host.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub place: usize,
    pub step: usize,
    pub host: Name,
    /// The outcome of its undo, once that has ended.
    pub undo: Option<Outcome>,
}

#[derive(Clone, Debug)]
enum Cursor {
    Visiting { step: usize, hosts: VecDeque<Name> },
    Undoing { change: usize },
    Finished,
}

#[derive(Clone, Debug)]
pub(crate) struct Route {
    cursor: Cursor,
    /// The value of `steps` in expressions.
    pub steps: Value,
    pub visited: HashMap<usize, Vec<Name>>,
    pub changes: Vec<Change>,
    /// The place of the entry that ended the way forward, and its halt if it had one.
    pub ending: Option<(usize, Option<Halt>)>,
    /// The step that ended it, and the hosts which that step had yet to visit.
    pub abandoned: Option<(usize, Vec<Name>)>,
    /// Whether a dry run has left a change unmade.
    pub withheld: bool,
}

impl Route {
    pub fn new() -> Self {
        Self {
            cursor: Cursor::Visiting { step: 0, hosts: VecDeque::new() },
            steps: json!({}),
            visited: HashMap::new(),
            changes: Vec::new(),
            ending: None,
            abandoned: None,
            withheld: false,
        }
    }

    pub fn stop(&self) -> Option<Stop> {
        match &self.cursor {
            Cursor::Visiting { step, hosts } => Some(Stop { step: *step, host: hosts.front().cloned(), undoes: None }),
            Cursor::Undoing { change } => {
                let Change { place, step, host, .. } = self.changes[*change].clone();
                Some(Stop { step, host: Some(host), undoes: Some(place) })
            }
            Cursor::Finished => None,
        }
    }

    /// The step whose hosts are to be chosen now, if any.
    pub fn choosing(&self) -> Option<usize> {
        match &self.cursor {
            Cursor::Visiting { step, hosts } if hosts.is_empty() => Some(*step),
            _ => None,
        }
    }

    /// The hosts that the current step has yet to visit.
    pub fn pending(&self) -> impl Iterator<Item = &Name> {
        let hosts = if let Cursor::Visiting { hosts, .. } = &self.cursor { Some(hosts) } else { None };
        hosts.into_iter().flatten()
    }

    pub fn choose(&mut self, chosen: &[Name]) {
        if let Cursor::Visiting { hosts, .. } = &mut self.cursor {
            hosts.extend(chosen.iter().cloned());
        }
    }

    /// Moves past the current stop, which ended as `record` says. That is at `place` in the trail.
    pub fn advance(&mut self, plan: &Plan, place: usize, record: &Record) {
        self.withheld |= record.calls.withheld();
        self.cursor = match std::mem::replace(&mut self.cursor, Cursor::Finished) {
            Cursor::Finished => Cursor::Finished,
            Cursor::Undoing { change } => {
                self.changes[change].undo = Some(record.outcome);
                self.undo_before(plan, change)
            }
            Cursor::Visiting { step, mut hosts } => {
                hosts.pop_front();
                self.remember(plan, step, place, record);
                let rule = plan.steps[step].on_failure;
                if record.halt.is_some() || record.outcome.is_failure() && rule != OnFailure::Continue {
                    self.ending = Some((place, record.halt));
                    self.abandoned = Some((step, hosts.into()));
                    let stays = record.halt.is_none() && rule == OnFailure::Stop;
                    if stays { Cursor::Finished } else { self.undo_before(plan, self.changes.len()) }
                } else if !hosts.is_empty() {
                    Cursor::Visiting { step, hosts }
                } else if step + 1 < plan.steps.len() {
                    Cursor::Visiting { step: step + 1, hosts }
                } else {
                    Cursor::Finished
                }
            }
        };
    }

    fn remember(&mut self, plan: &Plan, step: usize, place: usize, record: &Record) {
        let result = &mut self.steps[&record.step];
        result["outcome"] = json!(record.outcome);
        result["host"] = json!(record.host);
        result["output"] = record.output.clone();
        let Some(host) = &record.host else { return };
        if plan.steps[step].visit == Visit::Each {
            result["outputs"][host.as_str()] = record.output.clone();
        }
        if record.outcome != Outcome::Unreachable {
            self.visited.entry(step).or_default().push(host.clone());
        }
        if record.calls.changed() {
            self.changes.push(Change { place, step, host: host.clone(), undo: None });
        }
    }

    fn undo_before(&self, plan: &Plan, change: usize) -> Cursor {
        let earlier = self.changes[..change].iter().rposition(|change| plan.steps[change.step].undo.is_some());
        earlier.map_or(Cursor::Finished, |change| Cursor::Undoing { change })
    }

    /// How the run ended, once it has.
    pub fn verdict(&self) -> Option<Status> {
        let mut undos = self.changes.iter().filter_map(|change| change.undo);
        matches!(self.cursor, Cursor::Finished).then(|| match self.ending {
            None => Status::Succeeded,
            _ if undos.clone().any(|undo| undo != Outcome::Undone) => Status::UndoFailed,
            Some((_, Some(Halt::Cancelled))) => Status::Cancelled,
            Some((_, Some(Halt::Expired))) => Status::Expired,
            _ if undos.next().is_some() => Status::RolledBack,
            _ => Status::Failed,
        })
    }
}
