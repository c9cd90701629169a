//! The operators that remember: each turns the events of a key, and the passing of time, into events of its own.

mod aggregate;
mod burst;
mod custom;
mod heartbeat;
mod lateness;
mod levels;
mod sequence;
mod window;

use std::sync::Arc;

use serde::Serialize;
use wvm_jacket::Expression;
use wvm_types::{Digest, Name, Span, Time, to_json};
use wvm_worklet::Action;

use crate::{Signal, signal::Maker, store::Rows};

pub(crate) use custom::Custom;
pub(crate) use sequence::{Alternative, Step};
pub(crate) use window::Windowing;

/// After a restart, how long the probes have to catch up before anything counts as absent or late.
const CATCH_UP: Span = Span::seconds(30);

/// A window of many keys reports them in slices, so that the reports of all its keys are never in memory together.
pub(crate) const REPORTS_AT_ONCE: usize = 1000;

/// One moment of an operator's time, and what comes of it.
pub(crate) struct Moment<'a> {
    pub now: Time,
    pub maker: &'a Maker,
    pub out: &'a mut Vec<Signal>,
}

pub(crate) trait Operator: Send {
    /// `port` is the place of the event's source among those of its rule. All that was due has been woken.
    fn observe(&mut self, port: usize, signal: &Signal, at: &mut Moment<'_>) -> Result<(), String>;

    fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows));

    fn due(&self) -> Option<Time> {
        None
    }

    /// It may stop once it has given [`REPORTS_AT_ONCE`] events, and is then still due.
    fn wake(&mut self, _: &mut Moment<'_>) {}

    /// Whether a crash may take its latest changes back, so that they need no commit of their own.
    fn may_lag(&self) -> bool {
        false
    }

    /// Its rows have been restored, and it has seen nothing for a while.
    fn resume(&mut self, _now: Time) {}

    /// Whether a new hub may go on from a copy of its rows, which lacks the latest events.
    fn is_copied(&self) -> bool {
        true
    }

    /// The hosts whose events come to it.
    fn expect(&mut self, _hosts: &[Name], _now: Time) {}

    /// Gives how each key stands.
    fn current(&self, _: &mut Moment<'_>) {}
}

#[derive(Debug)]
pub(crate) enum Design {
    Window(Arc<Windowing>),
    Changes(Expression),
    /// What makes it rise, and what makes it fall.
    Hysteresis(Box<[Expression; 2]>),
    Custom(Box<Action>),
    Sequence(Arc<[Step]>),
    Burst(usize, Span),
    /// The keys that are expected, if not the hosts.
    Heartbeat(Span, Option<Vec<String>>),
}

/// All that it takes to make an operator.
#[derive(Debug)]
pub(crate) struct Recipe {
    /// The name of its state, which changes with its definition.
    pub part: String,
    pub design: Design,
    key: Option<Expression>,
    late: Option<Span>,
}

impl Recipe {
    pub fn new(
        name: String,
        definition: &impl Serialize,
        design: Design,
        (key, late): (Option<Expression>, Option<Span>),
    ) -> Self {
        Self { part: format!("{name}/{}", Digest::of(&to_json(definition)).short()), design, key, late }
    }

    /// Nothing for a custom operator, which the host must run.
    pub fn make(&self) -> Option<Box<dyn Operator>> {
        let key = self.key.clone();
        let operator: Box<dyn Operator> = match &self.design {
            Design::Window(windowing) => Box::new(window::Window::new(windowing.clone(), key)),
            Design::Changes(value) => Box::new(levels::Changes::new(value.clone(), key)),
            Design::Hysteresis(turns) => Box::new(levels::Hysteresis::new((**turns).clone(), key)),
            Design::Sequence(steps) => Box::new(sequence::Sequence::new(steps.clone(), key)),
            Design::Burst(count, within) => Box::new(burst::Burst::new(*count, *within, key)),
            Design::Heartbeat(period, keys) => Box::new(heartbeat::Heartbeat::new(*period, keys.clone(), key)),
            Design::Custom(_) => return None,
        };
        Some(match self.late {
            Some(late) => Box::new(lateness::Reordered::new(operator, late)),
            None => operator,
        })
    }

    pub fn describe(&self) -> String {
        match &self.design {
            Design::Window(it) => format!("window {}, every {}", it.length, it.every),
            Design::Changes(value) => format!("changes {value}"),
            Design::Hysteresis(turns) => format!("rise {}, fall {}", turns[0], turns[1]),
            Design::Custom(action) => format!("run {}", action.junction),
            Design::Sequence(steps) => format!("sequence of {}", steps.len()),
            Design::Burst(count, within) => format!("{count} within {within}"),
            Design::Heartbeat(period, _) => format!("missing for {period}"),
        }
    }
}
