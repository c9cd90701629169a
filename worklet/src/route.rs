//! Where a run stands. It is never carried: every host derives it by replaying the signed trail.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};
use wvm_types::{Name, Outcome, limits};

use crate::{Errand, Halt, Plan, Record, Rule, Status, Step, Visit};

/// The next thing to do.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stop {
    pub step: usize,
    /// Nothing if no host matched, or for an errand that the run's witness sees to.
    pub host: Option<Name>,
    /// The place in the trail of the visit that this undoes.
    pub undoes: Option<usize>,
    /// What it is for, if not for its step's action.
    pub errand: Option<Errand>,
}

/// A visit that changed its host.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub place: usize,
    pub step: usize,
    pub pass: u32,
    pub host: Name,
    /// Whether there was one is unknown, so it is reported and not undone.
    pub is_lost: bool,
    /// The outcome of its undo, once that has ended.
    pub undo: Option<Outcome>,
}

#[derive(Clone, Debug)]
enum Cursor {
    Locking {
        keeper: Name,
    },
    /// Before or after a step's visits.
    Errand {
        step: usize,
        errand: Errand,
    },
    Visiting(Visiting),
    Undoing {
        change: usize,
    },
    Finished,
}

/// One step, part of the way through its hosts.
#[derive(Clone, Debug, Default)]
struct Visiting {
    step: usize,
    /// Those that it has not set out for.
    hosts: VecDeque<Name>,
    total: usize,
    failures: usize,
    wave: Option<Wave>,
    /// The place of the entry that failed the step, and what is to be done once its wave is back.
    failed: Option<(usize, Rule)>,
    /// The hosts that it was reassigned from.
    tried: Vec<Name>,
}

/// The hosts that a step is visiting at once, each through a clone of the run.
#[derive(Clone, Debug)]
struct Wave {
    /// Those whose entries are not in the trail yet.
    out: Vec<Name>,
    is_canary: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Route {
    cursor: Cursor,
    /// The one host of the wave that this copy of the run is for, if it is a clone.
    pub branch: Option<Name>,
    /// The value of `steps` in expressions.
    pub steps: Value,
    /// How often an operator has resolved it.
    pub epoch: u32,
    /// How often the run has come to each step.
    pub passes: Vec<u32>,
    pub visited: HashMap<usize, Vec<Name>>,
    pub changes: Vec<Change>,
    /// The place of the entry that ended the way forward, and its halt if it had one.
    pub ending: Option<(usize, Option<Halt>)>,
    /// How many steps had been begun then, and the hosts which the last of them had yet to visit.
    pub abandoned: Option<(usize, Vec<Name>)>,
    /// Whether a dry run has left a change unmade.
    pub withheld: bool,
}

impl Visiting {
    fn send_wave(&mut self, step: &Step) {
        let canary = step.canary.filter(|_| self.hosts.len() == self.total);
        let size = canary.or(step.batch).map_or(self.total, |size| size.of(self.total)).clamp(1, limits::CLONES);
        let out = self.hosts.drain(..size.min(self.hosts.len())).collect();
        self.wave = Some(Wave { out, is_canary: canary.is_some() });
    }

    /// Counts a visit, and gives the rule to follow if the step has failed with it.
    fn count(&mut self, step: &Step, record: &Record) -> Option<Rule> {
        let rule = Some(step.on_failure.rule(record.outcome))
            .filter(|rule| record.outcome.is_failure() && *rule != Rule::Continue)?;
        self.failures += 1;
        let is_canary = self.wave.as_ref().is_some_and(|wave| wave.is_canary);
        // Promise 2: a change whose end is unknown is not made again elsewhere.
        let is_unsettled = record.is_lost()
            || record.calls.unsettled()
            || record.outcome == Outcome::Timeout && record.calls.changed();
        let may_move = record.host.is_some() && (!is_unsettled || step.jacket.idempotent);
        let rule = if rule == Rule::Reassign && !may_move { Rule::Abort } else { rule };
        (is_canary || self.failures > step.max_failures.of(self.total)).then_some(rule)
    }
}

impl Route {
    pub fn new(plan: &Plan) -> Self {
        let mut route = Self {
            cursor: Cursor::Finished,
            passes: vec![0; plan.steps.len()],
            epoch: 0,
            branch: None,
            steps: json!({}),
            visited: HashMap::new(),
            changes: Vec::new(),
            ending: None,
            abandoned: None,
            withheld: false,
        };
        route.cursor = plan
            .lock
            .as_ref()
            .map_or_else(|| route.enter(plan, 0), |lock| Cursor::Locking { keeper: lock.keeper.clone() });
        route
    }

    pub fn stop(&self) -> Option<Stop> {
        let stop = |step: usize, host: Option<&Name>, errand| Stop { step, host: host.cloned(), undoes: None, errand };
        match (&self.cursor, &self.branch) {
            (_, Some(branch)) => self.stop_of_clone(branch),
            (Cursor::Locking { keeper }, _) => Some(stop(0, Some(keeper), Some(Errand::Lock))),
            (Cursor::Errand { step, errand }, _) => Some(stop(*step, None, Some(*errand))),
            (Cursor::Visiting(Visiting { step, wave: Some(_), .. }), _) => Some(stop(*step, None, Some(Errand::Join))),
            (Cursor::Visiting(Visiting { step, hosts, .. }), _) => Some(stop(*step, hosts.front(), None)),
            (Cursor::Undoing { change }, _) => {
                let Change { place, step, host, .. } = &self.changes[*change];
                Some(Stop { undoes: Some(*place), ..stop(*step, Some(host), None) })
            }
            (Cursor::Finished, _) => None,
        }
    }

    /// What the clone for this host has yet to do, if there is one.
    pub fn stop_of_clone(&self, host: &Name) -> Option<Stop> {
        let Cursor::Visiting(Visiting { step, .. }) = &self.cursor else { return None };
        self.clones_out().contains(host).then(|| Stop {
            step: *step,
            host: Some(host.clone()),
            undoes: None,
            errand: None,
        })
    }

    pub fn clones_out(&self) -> &[Name] {
        if let Cursor::Visiting(Visiting { wave: Some(wave), .. }) = &self.cursor { &wave.out } else { &[] }
    }

    /// The step whose hosts are to be chosen now, if any.
    pub fn choosing(&self) -> Option<usize> {
        match &self.cursor {
            Cursor::Visiting(Visiting { step, total: 0, .. }) => Some(*step),
            _ => None,
        }
    }

    /// The hosts that the current step has yet to set out for.
    pub fn pending(&self) -> impl Iterator<Item = &Name> {
        let hosts = if let Cursor::Visiting(visiting) = &self.cursor { Some(&visiting.hosts) } else { None };
        hosts.into_iter().flatten()
    }

    pub fn has_visited(&self) -> bool {
        !self.visited.is_empty()
    }

    /// The hosts that the current step may not be given to again.
    pub fn tried(&self) -> &[Name] {
        if let Cursor::Visiting(visiting) = &self.cursor { &visiting.tried } else { &[] }
    }

    /// Which pass of its step a stop belongs to.
    pub fn pass(&self, stop: &Stop) -> u32 {
        if let Cursor::Undoing { change } = self.cursor { self.changes[change].pass } else { self.passes[stop.step] }
    }

    pub fn choose(&mut self, plan: &Plan, chosen: &[Name]) {
        if let (Cursor::Visiting(visiting), [_, ..]) = (&mut self.cursor, chosen) {
            (visiting.hosts, visiting.total) = (chosen.iter().cloned().collect(), chosen.len());
            if plan.steps[visiting.step].visit == Visit::All {
                visiting.send_wave(&plan.steps[visiting.step]);
            }
        }
    }

    /// Moves past a stop that was due, which ended as `record` says. That is at `place` in the trail.
    pub fn advance(&mut self, plan: &Plan, place: usize, record: &Record) {
        if record.errand == Some(Errand::Resolution) {
            self.epoch += 1;
            return;
        }
        self.withheld |= record.calls.withheld();
        self.cursor = match std::mem::replace(&mut self.cursor, Cursor::Finished) {
            Cursor::Finished => Cursor::Finished,
            Cursor::Locking { .. } if record.outcome == Outcome::Ok => self.enter(plan, 0),
            Cursor::Locking { .. } => {
                (self.ending, self.abandoned) = (Some((place, record.halt)), Some((0, Vec::new())));
                Cursor::Finished
            }
            Cursor::Undoing { change } => {
                self.changes[change].undo = Some(record.outcome);
                self.undo_before(plan, change)
            }
            Cursor::Errand { step, errand } => self.pass_errand(plan, (step, errand), place, record),
            Cursor::Visiting(visiting) => self.visit(plan, visiting, place, record),
        };
    }

    /// Comes to a step, or to the end of the route.
    fn enter(&mut self, plan: &Plan, index: usize) -> Cursor {
        let Some(step) = plan.steps.get(index) else { return Cursor::Finished };
        self.passes[index] += 1;
        match step.max_passes.is_some() || step.guard.as_ref().is_some_and(|guard| !guard.reads(&["host"])) {
            true => Cursor::Errand { step: index, errand: Errand::Guard },
            false => Self::past_guard(plan, index),
        }
    }

    fn past_guard(plan: &Plan, step: usize) -> Cursor {
        match plan.steps[step].approval {
            Some(_) => Cursor::Errand { step, errand: Errand::Approval },
            None => Cursor::Visiting(Visiting { step, ..Visiting::default() }),
        }
    }

    fn leave(&mut self, plan: &Plan, step: usize) -> Cursor {
        let next = &plan.steps[step].next;
        if next.choices.is_empty() {
            self.enter(plan, next.otherwise)
        } else {
            Cursor::Errand { step, errand: Errand::Branch }
        }
    }

    fn pass_errand(&mut self, plan: &Plan, (index, errand): (usize, Errand), place: usize, record: &Record) -> Cursor {
        let step = &plan.steps[index];
        if record.outcome != Outcome::Ok && errand != Errand::Branch {
            self.remember(step, index, place, record);
        }
        let rule = step.on_failure.rule(record.outcome);
        match (errand, record.outcome) {
            _ if record.halt.is_some() => self.end(plan, (index, Vec::new()), (place, record.halt), Rule::Abort),
            (Errand::Guard, Outcome::Ok) => Self::past_guard(plan, index),
            (Errand::Guard, Outcome::Skipped) => self.enter(plan, index + 1),
            (Errand::Approval, Outcome::Ok) => {
                self.steps[&step.id]["input"] = record.output["input"].clone();
                // A dry run has asked nobody, so what depends on the answers cannot be evaluated.
                self.withheld |=
                    record.output.is_null() && step.approval.as_ref().is_some_and(|it| it.input.names().count() > 0);
                Cursor::Visiting(Visiting { step: index, ..Visiting::default() })
            }
            (_, Outcome::Ok) => self.enter(plan, record.output.as_u64().map_or(usize::MAX, |place| place as usize)),
            // Only a dry run gets here. It goes straight on, since going back could lead it round for ever.
            (_, Outcome::Skipped) => self.enter(plan, step.next.otherwise.max(index + 1)),
            _ if rule == Rule::Continue => self.enter(plan, step.next.otherwise),
            _ => self.end(plan, (index, Vec::new()), (place, None), rule),
        }
    }

    fn visit(&mut self, plan: &Plan, mut visiting: Visiting, place: usize, record: &Record) -> Cursor {
        let (index, step) = (visiting.step, &plan.steps[visiting.step]);
        let failure = visiting.count(step, record).map(|rule| (place, rule));
        visiting.failed = visiting.failed.or(failure);
        if record.halt.is_some() {
            self.ending.get_or_insert((place, record.halt));
        }
        if record.errand.is_none() {
            self.remember(step, index, place, record);
            // Whatever a clone says, the run goes on only from the join.
            if let Some(wave) = &mut visiting.wave {
                wave.out.retain(|host| Some(host) != record.host.as_ref());
                return Cursor::Visiting(visiting);
            }
            visiting.hosts.pop_front();
        }
        match (self.ending, visiting.failed) {
            (Some(halt), _) => self.end(plan, (index, visiting.hosts.into()), halt, Rule::Abort),
            (_, Some((_, Rule::Reassign))) => {
                self.visited.entry(index).or_default().retain(|host| Some(host) != record.host.as_ref());
                visiting.tried.extend(record.host.clone());
                Cursor::Visiting(Visiting { step: index, tried: visiting.tried, ..Visiting::default() })
            }
            (_, Some((place, rule))) => self.end(plan, (index, visiting.hosts.into()), (place, None), rule),
            _ if visiting.hosts.is_empty() => self.leave(plan, index),
            _ => {
                if step.visit == Visit::All {
                    visiting.send_wave(step);
                }
                Cursor::Visiting(visiting)
            }
        }
    }

    /// Follows the rule of a step that has failed, with these hosts unvisited.
    fn end(
        &mut self,
        plan: &Plan,
        (step, hosts): (usize, Vec<Name>),
        ending: (usize, Option<Halt>),
        rule: Rule,
    ) -> Cursor {
        if let Rule::Goto(handler) = rule {
            return self.enter(plan, handler);
        }
        (self.ending, self.abandoned) = (Some(ending), Some((step + 1, hosts)));
        if rule == Rule::Stop { Cursor::Finished } else { self.undo_before(plan, self.changes.len()) }
    }

    fn remember(&mut self, step: &Step, index: usize, place: usize, record: &Record) {
        let result = &mut self.steps[&record.step];
        result["outcome"] = json!(record.outcome);
        result["error"] = json!(record.error);
        result["host"] = json!(record.host);
        result["output"] = record.output.clone();
        let Some(host) = &record.host else { return };
        if step.visit != Visit::One {
            result["outputs"][host.as_str()] = record.output.clone();
        }
        let visited = self.visited.entry(index).or_default();
        let is_passed_over =
            record.outcome == Outcome::Unreachable || record.outcome == Outcome::Skipped && record.attempts == 0;
        if !is_passed_over && (self.passes[index] == 1 || !visited.contains(host)) {
            visited.push(host.clone());
        }
        if record.calls.changed() || record.is_lost() {
            self.changes.push(Change {
                place,
                step: index,
                pass: self.passes[index],
                host: host.clone(),
                is_lost: record.is_lost(),
                undo: None,
            });
        }
    }

    fn undo_before(&self, plan: &Plan, change: usize) -> Cursor {
        let earlier =
            self.changes[..change].iter().rposition(|change| !change.is_lost && plan.steps[change.step].undo.is_some());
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
            _ if undos.next().is_some() && !self.changes.iter().any(|change| change.is_lost) => Status::RolledBack,
            _ => Status::Failed,
        })
    }
}
