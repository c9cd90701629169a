//! `count` events of a key `within` a time.

use std::{collections::VecDeque, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_jacket::Expression;
use wvm_types::{ClockStep, Span, Time, limits};

use super::{Moment, Operator};
use crate::{
    Nature, Signal,
    store::{Keyed, Rows, Store},
};

#[derive(Default, Serialize, Deserialize)]
struct Recent {
    /// When each event stops counting.
    lapses: VecDeque<Time>,
    latest: VecDeque<Arc<Value>>,
}

impl Keyed for Recent {
    fn is_blank(&self) -> bool {
        self.lapses.is_empty()
    }

    fn follow_clock(&mut self, step: ClockStep) {
        step.shift(&mut self.lapses);
    }

    fn due(&self) -> Option<Time> {
        self.lapses.back().copied()
    }
}

pub(super) struct Burst {
    count: usize,
    within: Span,
    key: Option<Expression>,
    keys: Store<Recent>,
}

impl Burst {
    pub fn new(count: usize, within: Span, key: Option<Expression>) -> Self {
        Self { count, within, key, keys: Store::new('=') }
    }
}

impl Operator for Burst {
    fn observe(&mut self, _: usize, signal: &Signal, at: &mut Moment<'_>) -> Result<(), String> {
        let key = signal.key(self.key.as_ref(), at.now)?;
        self.keys.update(&key, |recent| {
            recent.lapses.retain(|lapse| *lapse > at.now);
            recent.lapses.push_back(at.now + self.within);
            recent.latest.push_back(signal.event.clone());
            recent.latest.drain(..recent.latest.len().saturating_sub(recent.lapses.len().min(limits::CAUSES)));
            if recent.lapses.len() >= self.count {
                let matched = std::mem::take(recent).latest.into_iter().map(Arc::unwrap_or_clone).collect();
                let (key, matched) = (Some(Arc::from(&*key)), Some(Arc::new(matched)));
                at.out.push(Signal { event: signal.event.clone(), nature: Nature::Occurrence, key, matched });
            }
        });
        Ok(())
    }

    fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows)) {
        visit(&mut self.keys);
    }

    fn due(&self) -> Option<Time> {
        self.keys.due()
    }

    fn wake(&mut self, at: &mut Moment<'_>) {
        while let Some(key) = self.keys.first_due(at.now) {
            self.keys.update(&key, |recent| *recent = Recent::default());
        }
    }
}
