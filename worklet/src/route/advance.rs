//! How each entry of the trail moves a run on.

use serde::Deserialize as _;
use serde_json::{Value, json};
use wvm_types::{Name, Outcome, limits};

use super::{Change, Cursor, Resident, Route, Stop, Then, Visiting, Wave};
use crate::{
    ControlStep, Halt, Plan, Record, Residence, Rule, Step, Visit, choice::Preference, flow, witness::Takeover,
};

impl Visiting {
    fn send_wave(&mut self, step: &Step) {
        let canary = step.canary.filter(|_| self.hosts.len() == self.total);
        let size = canary.or(step.batch).map_or(self.total, |size| size.of(self.total)).clamp(1, limits::CLONES);
        let out = self.hosts.drain(..size.min(self.hosts.len())).collect();
        self.wave = Some(Wave { out, is_canary: canary.is_some() });
    }

    pub(super) fn shortfall(&self, step: &Step) -> Option<usize> {
        Some(step.join.enough(self.total)?.saturating_sub(self.successes))
    }

    /// Counts a visit, and gives the rule to follow if the step has failed with it.
    fn count(&mut self, step: &Step, record: &Record) -> Option<Rule> {
        self.successes += usize::from(record.outcome == Outcome::Ok && record.control.is_none());
        let rule = Some(step.on_failure.rule(record.outcome, record.too_slow))
            .filter(|rule| record.outcome.is_failure() && *rule != Rule::Continue)?;
        self.failures += 1;
        let is_canary = self.wave.as_ref().is_some_and(|wave| wave.is_canary);
        // Promise 2: a change whose end is unknown is not made again elsewhere.
        let is_unsettled = record.is_unaccounted
            || record.calls.unsettled()
            || record.outcome == Outcome::Timeout && record.calls.changed();
        let may_move = record.host.is_some() && (!is_unsettled || step.jacket.idempotent);
        let rule = if rule == Rule::Reassign && !may_move { Rule::Abort } else { rule };
        let spare = step.join.enough(self.total).map(|enough| self.total.saturating_sub(enough));
        let allowed = spare.unwrap_or(step.max_failures.of(self.total));
        (is_canary || record.control.is_some() || self.failures > allowed).then_some(rule)
    }
}

impl Route {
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
        match record.control {
            Some(ControlStep::Resolution) => return self.begin_epoch(place, record),
            Some(ControlStep::Reroute) => return self.reroute(plan, record),
            Some(ControlStep::Takeover) => return self.take_over(record),
            Some(ControlStep::Restart) => return self.follow_restart(record),
            Some(ControlStep::Verdict) => return self.is_verdict_confirmed = true,
            Some(ControlStep::Revocation) => {
                self.epoch += 1;
                self.id_epoch = self.epoch;
                self.is_verdict_confirmed = false;
                self.ending = Some((place, Some(Halt::Cancelled)));
                return self.cursor = self.wind_up(plan, Rule::Abort);
            }
            _ => {}
        }
        self.edits.made += record.edits.len();
        self.edits.apply(plan, &record.edits, None);
        self.withheld |= record.calls.withheld();
        self.cursor = match std::mem::replace(&mut self.cursor, Cursor::Finished) {
            Cursor::Finished => Cursor::Finished,
            Cursor::Locking { .. } if record.outcome == Outcome::Ok => self.begin(plan),
            Cursor::Locking { .. } => {
                (self.ending, self.abandoned) = (Some((place, record.halt)), Some((self.start, Vec::new())));
                Cursor::Finished
            }
            Cursor::Undoing { change } => {
                self.changes[change].undo = Some(record.outcome);
                self.changes[change].undone_at = Some(place);
                if !record.children.is_empty() {
                    self.changes[change].account = place;
                }
                self.undo_before(plan, change)
            }
            Cursor::ControlStep { control: ControlStep::Program, .. } => self.pass_program(plan, place, record),
            Cursor::ControlStep { step, control } => self.pass_control_step(plan, (step, control), place, record),
            Cursor::Calling { resident, then, .. } => self.pass_resident(plan, (resident, then), place, record),
            Cursor::Visiting(visiting) => self.visit(plan, visiting, place, record),
        };
        if let Some(host) = &record.host {
            self.marks.remove(host);
        }
    }

    /// Comes to a step, or to the end of the route.
    pub(super) fn enter(&mut self, plan: &Plan, index: usize) -> Cursor {
        if index == flow::PROGRAM {
            return Cursor::ControlStep { step: plan.steps.len() - 1, control: ControlStep::Program };
        }
        let index = if index == flow::RESUME { self.edits.resume } else { index };
        let index = match (self.edits.take_detour(index), plan.steps.get(index)) {
            (Some(spare), _) => spare,
            _ if let Some(calling) = self.call_on_resident(plan, Then::Enter(index)) => return calling,
            (_, Some(step)) if self.edits.removed.contains(&index) => {
                let onward = step.next.otherwise.max(step.below);
                let Some(spare) = self.edits.take_replacement(index, onward) else { return self.enter(plan, onward) };
                spare
            }
            (_, Some(_)) => index,
            (_, None) => return Cursor::Finished,
        };
        let step = &plan.steps[index];
        self.passes[index] += 1;
        self.edits.begin_pass(index);
        match step.max_passes.is_some() || step.guard.as_ref().is_some_and(|guard| !guard.reads(&["host"])) {
            true => Cursor::ControlStep { step: index, control: ControlStep::Guard },
            false => Self::past_guard(plan, index),
        }
    }

    fn past_guard(plan: &Plan, step: usize) -> Cursor {
        match plan.steps[step].approval {
            Some(_) => Cursor::ControlStep { step, control: ControlStep::Approval },
            None => Self::past_approval(plan, step),
        }
    }

    fn past_approval(plan: &Plan, step: usize) -> Cursor {
        match plan.steps[step].prefer {
            Preference::LeastLoaded => Cursor::ControlStep { step, control: ControlStep::Survey },
            _ => Cursor::Visiting(Visiting { step, ..Visiting::default() }),
        }
    }

    fn leave(&mut self, plan: &Plan, step: usize) -> Cursor {
        self.residents.iter_mut().for_each(|resident| resident.hear_of(step));
        let next = &plan.steps[step].next;
        if next.choices.is_empty() {
            self.enter(plan, next.otherwise)
        } else {
            Cursor::ControlStep { step, control: ControlStep::Branch }
        }
    }

    fn pass_control_step(
        &mut self,
        plan: &Plan,
        (index, control): (usize, ControlStep),
        place: usize,
        record: &Record,
    ) -> Cursor {
        let step = &plan.steps[index];
        if record.outcome != Outcome::Ok && control != ControlStep::Branch {
            self.remember(step, (index, place), record, None);
        }
        let rule = step.on_failure.rule(record.outcome, false);
        match (control, record.outcome) {
            _ if record.halt.is_some() => self.end(plan, (index, Vec::new()), (place, record.halt), Rule::Abort),
            (ControlStep::Guard, Outcome::Ok) => Self::past_guard(plan, index),
            (ControlStep::Guard, Outcome::Skipped) => self.enter(plan, step.below),
            (ControlStep::Approval, Outcome::Ok) => {
                self.steps[&step.id]["input"] = record.output["input"].clone();
                // A dry run has asked nobody, so what depends on the answers cannot be evaluated.
                self.withheld |=
                    record.output.is_null() && step.approval.as_ref().is_some_and(|it| it.input.names().count() > 0);
                if step.is_only_an_approval() { self.leave(plan, index) } else { Self::past_approval(plan, index) }
            }
            (ControlStep::Survey, Outcome::Ok | Outcome::Skipped) => {
                self.loads = record.output.clone();
                Cursor::Visiting(Visiting { step: index, ..Visiting::default() })
            }
            (_, Outcome::Ok) => {
                self.enter(plan, record.output.as_u64().map_or(plan.steps.len(), |place| place as usize))
            }
            // Only a dry run gets here. It goes straight on, since going back could lead it round for ever.
            (_, Outcome::Skipped) => self.enter(plan, step.next.otherwise.max(step.below)),
            _ if rule == Rule::Continue => self.enter(plan, step.next.otherwise),
            _ => self.end(plan, (index, Vec::new()), (place, None), rule),
        }
    }

    fn visit(&mut self, plan: &Plan, mut visiting: Visiting, place: usize, record: &Record) -> Cursor {
        let (index, step) = (visiting.step, &plan.steps[visiting.step]);
        visiting.is_begun = true;
        let failure = visiting.count(step, record).map(|rule| (place, rule));
        // In a wave the gravest rule counts, in whatever order its clones come back.
        let gravity = |(_, rule): &(usize, Rule)| [Rule::Abort, Rule::Stop].iter().position(|it| it == rule);
        visiting.failed = failure.into_iter().chain(visiting.failed).max_by_key(gravity);
        if record.halt.is_some() {
            self.ending.get_or_insert((place, record.halt));
        }
        if record.control.is_none() {
            self.remember(step, (index, place), record, None);
            if let (Some(Residence::Left), Some(host)) = (record.resident, &record.host) {
                self.leave_resident(step, index, host.clone());
            }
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
                Cursor::Visiting(Visiting { step: index, tried: visiting.tried, is_begun: true, ..Visiting::default() })
            }
            (_, Some((place, rule))) => self.end(plan, (index, visiting.hosts.into()), (place, None), rule),
            _ if visiting.hosts.is_empty() => self.leave(plan, index),
            _ if visiting.shortfall(step) == Some(0) => {
                self.unneeded.push((index, visiting.hosts.into()));
                self.leave(plan, index)
            }
            _ => {
                if step.visit == Visit::All {
                    visiting.send_wave(step);
                }
                Cursor::Visiting(visiting)
            }
        }
    }

    /// Follows the rule of a step that has failed, with these hosts unvisited.
    pub(super) fn end(
        &mut self,
        plan: &Plan,
        (step, hosts): (usize, Vec<Name>),
        ending: (usize, Option<Halt>),
        rule: Rule,
    ) -> Cursor {
        if rule == Rule::Goto(flow::PROGRAM) {
            self.note_failure_for_program(step, ending.0, hosts);
            return self.enter(plan, flow::PROGRAM);
        }
        if let Rule::Goto(handler) = rule {
            return self.enter(plan, handler);
        }
        (self.ending, self.abandoned) = (Some(ending), Some((step + 1, hosts)));
        self.wind_up(plan, rule)
    }

    pub(super) fn wind_up(&self, plan: &Plan, rule: Rule) -> Cursor {
        match self.call_on_resident(plan, Then::End(rule)) {
            Some(calling) => calling,
            None if rule == Rule::Stop => Cursor::Finished,
            None => self.undo_before(plan, self.changes.len()),
        }
    }

    /// Notes the result of a visit, or of the `resident` that one left.
    pub(super) fn remember(
        &mut self,
        step: &Step,
        (index, place): (usize, usize),
        record: &Record,
        resident: Option<&Resident>,
    ) {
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
        let is_passed_over = matches!(record.outcome, Outcome::Unreachable | Outcome::Lost)
            || record.outcome == Outcome::Skipped && record.attempts == 0;
        if !is_passed_over && resident.is_none() && (self.passes[index] == 1 || !visited.contains(host)) {
            visited.push(host.clone());
        }
        let pass = resident.map_or(self.passes[index], |resident| resident.pass);
        if record.changed() || record.is_unaccounted || record.outcome == Outcome::Ok {
            // This visit speaks for one that was lost and then tried again.
            self.changes.retain(|it| !(it.is_unaccounted && (it.step, it.pass, &it.host) == (index, pass, host)));
        }
        let is_unaccounted =
            record.is_unaccounted || resident.is_some() && record.resident.is_none() && step.may_change();
        if record.changed() || is_unaccounted {
            let input = resident.map_or(&self.steps[&step.id]["input"], |resident| &resident.input).clone();
            // A clone that its join has gone without may be at work in this very epoch, so that one is not undone.
            let is_fenced = is_unaccounted && (record.outcome == Outcome::Lost || record.halt.is_some());
            self.changes.push(Change {
                place,
                step: index,
                pass,
                input,
                host: host.clone(),
                is_unaccounted,
                marks: self.marks.get(host).filter(|_| is_fenced).cloned().unwrap_or_default(),
                undo: None,
                undone_at: None,
                account: place,
            });
        }
    }

    fn take_over(&mut self, record: &Record) {
        let Takeover { epoch, silent, marks } = Takeover::deserialize(&record.output).unwrap_or_default();
        self.epoch = epoch;
        self.takeovers += 1;
        self.silent.extend(silent);
        self.marks = marks;
    }

    /// Whatever was due may have been done in the epoch before, until a later entry says how it stands.
    fn begin_epoch(&mut self, place: usize, record: &Record) {
        self.epoch = record.output["epoch"].as_i64().unwrap_or_default();
        self.id_epoch = self.epoch;
        self.is_witnessed &= record.output["force"] != true;
        self.marks.clear();
        for stop in self.stops_on_hosts().into_iter().filter(|it| it.control.is_none() && it.undoes.is_none()) {
            let (pass, Stop { step, host, .. }) = (self.pass(&stop), stop);
            let is_noted = |it: &Change| it.is_unaccounted && it.step == step && Some(&it.host) == host.as_ref();
            if let Some(host) = host.clone().filter(|_| !self.changes.iter().any(is_noted)) {
                self.changes.push(Change {
                    place,
                    step,
                    pass,
                    input: Value::Null,
                    host,
                    is_unaccounted: true,
                    marks: Vec::new(),
                    undo: None,
                    undone_at: None,
                    account: place,
                });
            }
        }
    }

    fn undo_before(&self, plan: &Plan, change: usize) -> Cursor {
        let earlier = self.changes[..change].iter().rposition(|change| {
            (!change.is_unaccounted || !change.marks.is_empty()) && plan.steps[change.step].can_be_undone()
        });
        earlier.map_or(Cursor::Finished, |change| Cursor::Undoing { change })
    }
}
