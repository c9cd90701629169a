//! Sequences of events that share a key, with time bounds, alternatives and absences.
//!
//! A key has at most one partial match at each step, so its room is bounded whatever comes.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_jacket::Expression;
use wvm_types::{ClockStep, Span, Time};

use super::{CATCH_UP, Moment, Operator};
use crate::{
    Nature, Signal,
    store::{Keyed, Rows, Store},
};

#[derive(Debug)]
pub(crate) struct Step {
    pub any: Vec<Alternative>,
    /// Whether the step is met by none of them coming.
    pub is_absence: bool,
    /// From the step before.
    pub within: Span,
}

#[derive(Debug)]
pub(crate) struct Alternative {
    pub ports: Vec<usize>,
    pub when: Option<Expression>,
    pub key: Option<Expression>,
}

#[derive(Serialize, Deserialize)]
struct Partial {
    deadline: Time,
    /// A list, with one for each earlier step that is no absence.
    events: Value,
}

/// By the step that each waits at.
#[derive(Default, Serialize, Deserialize)]
struct Partials(BTreeMap<usize, Partial>);

impl Keyed for Partials {
    fn is_blank(&self) -> bool {
        self.0.is_empty()
    }

    fn follow_clock(&mut self, step: ClockStep) {
        step.shift(self.0.values_mut().map(|partial| &mut partial.deadline));
    }

    fn due(&self) -> Option<Time> {
        self.0.values().map(|partial| partial.deadline).min()
    }
}

impl Partials {
    /// Brings a match to a step, or to its end. Of two at one step, that which is likelier to be met stays.
    fn reach(
        &mut self,
        (steps, index): (&[Step], usize),
        (key, events): (&str, Value),
        now: Time,
        out: &mut Vec<Signal>,
    ) {
        match steps.get(index) {
            Some(step) if step.is_absence && self.0.contains_key(&index) => {}
            Some(step) => drop(self.0.insert(index, Partial { deadline: now + step.within, events })),
            None => {
                let event = Arc::new(events.as_array().and_then(|events| events.last()).cloned().unwrap_or_default());
                out.push(Signal {
                    event,
                    nature: Nature::Occurrence,
                    key: Some(key.into()),
                    matched: Some(Arc::new(events)),
                });
            }
        }
    }
}

pub(super) struct Sequence {
    steps: Arc<[Step]>,
    key: Option<Expression>,
    keys: Store<Partials>,
}

impl Sequence {
    pub fn new(steps: Arc<[Step]>, key: Option<Expression>) -> Self {
        Self { steps, key, keys: Store::new('=') }
    }

    /// The key of the match that an event meets in this way, if it does.
    fn meets(&self, index: usize, way: &Alternative, signal: &Signal, now: Time) -> Result<Option<String>, String> {
        let (key, scope) = (signal.key(way.key.as_ref().or(self.key.as_ref()), now), signal.scope(now));
        let holds = |scope| way.when.as_ref().map_or(Ok(true), |when| when.holds(scope));
        let partial = key.as_ref().ok().and_then(|key| self.keys.get(key)?.0.get(&index));
        let is_met = match partial {
            _ if index == 0 => holds(&scope)?,
            Some(partial) => holds(&scope.clone().with("events", &partial.events))?,
            // An event that would have met the step must have a key, or an absence would be found wrongly and in silence.
            None => key.is_err() && way.when.is_some() && holds(&scope) == Ok(true),
        };
        is_met.then(|| key.map(String::from)).transpose()
    }
}

impl Operator for Sequence {
    fn is_copied(&self) -> bool {
        false
    }

    fn observe(&mut self, port: usize, signal: &Signal, at: &mut Moment<'_>) -> Result<(), String> {
        let mut outcome = Ok(());
        // The last step first, so that one event moves a match on by one step only.
        for (index, step) in self.steps.iter().enumerate().rev() {
            let ways = step.any.iter().filter(|way| way.ports.contains(&port));
            let mut met = ways
                .map(|way| self.meets(index, way, signal, at.now).unwrap_or_else(|why| (outcome = Err(why), None).1));
            let Some(key) = met.find_map(|key| key) else { continue };
            self.keys.update(&key, |partials| {
                let mut events = partials.0.remove(&index).map_or(json!([]), |partial| partial.events);
                if let Some(list) = events.as_array_mut().filter(|_| !step.is_absence) {
                    list.push((*signal.event).clone());
                    partials.reach((&self.steps, index + 1), (&key, events), at.now, at.out);
                }
            });
        }
        outcome
    }

    fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows)) {
        visit(&mut self.keys);
    }

    fn due(&self) -> Option<Time> {
        self.keys.due()
    }

    fn wake(&mut self, at: &mut Moment<'_>) {
        while let Some(key) = self.keys.first_due(at.now) {
            self.keys.update(&key, |partials| {
                let first = partials.0.iter().min_by_key(|(_, partial)| partial.deadline).map(|(index, _)| *index);
                if let Some((index, Partial { deadline, events })) =
                    first.and_then(|index| partials.0.remove_entry(&index))
                    && self.steps[index].is_absence
                {
                    partials.reach((&self.steps, index + 1), (&key, events), deadline, at.out);
                }
            });
        }
    }

    fn resume(&mut self, now: Time) {
        for key in self.keys.keys() {
            self.keys.update(&key, |partials| {
                for (index, partial) in partials.0.iter_mut().filter(|(index, _)| self.steps[**index].is_absence) {
                    partial.deadline = partial.deadline.max(now + CATCH_UP.min(self.steps[*index].within));
                }
            });
        }
    }
}
