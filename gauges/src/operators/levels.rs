//! The operators that remember how each key last stood: change detection, and hysteresis.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_jacket::Expression;
use wvm_types::{ClockStep, limits};

use super::{Moment, Operator};
use crate::{
    Nature, Signal,
    store::{Keyed, Rows, Store},
};

/// It has one value, unless the key is new.
#[derive(Default, Serialize, Deserialize)]
struct Level(Vec<Value>);

impl Keyed for Level {
    fn is_blank(&self) -> bool {
        self.0.is_empty()
    }

    fn follow_clock(&mut self, _: ClockStep) {}
}

fn current(keys: &Store<Level>, field: &str, at: &mut Moment<'_>) {
    for (key, Level(value)) in keys.iter() {
        at.out.push(at.maker.make(key, (at.now, 0), Nature::Sample, json!({"key": key, field: value.first()})));
    }
}

pub(super) struct Changes {
    value: Expression,
    key: Option<Expression>,
    keys: Store<Level>,
}

impl Changes {
    pub fn new(value: Expression, key: Option<Expression>) -> Self {
        Self { value, key, keys: Store::new('=') }
    }
}

impl Operator for Changes {
    fn observe(&mut self, _: usize, signal: &Signal, at: &mut Moment<'_>) -> Result<(), String> {
        let (key, value) = (signal.key(self.key.as_ref(), at.now)?, self.value.value(&signal.scope(at.now))?);
        let is_same =
            |known: &Value| *known == *value || known.is_f64() != value.is_f64() && known.as_f64() == value.as_f64();
        if self.keys.get(&key).is_some_and(|Level(known)| known.iter().any(is_same)) {
            self.keys.update(&key, |_| {});
            return Ok(());
        }
        limits::check_json("the value of `changes`", &value, limits::EVENT_BYTES)?;
        let previous =
            self.keys.update(&key, |Level(known)| std::mem::replace(known, vec![value.clone().into_owned()]).pop());
        let data = previous.map(|previous| json!({"key": key, "value": value, "previous": previous}));
        at.out.extend(data.map(|data| at.maker.make(&key, (at.now, signal.chain()), Nature::Occurrence, data)));
        Ok(())
    }

    fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows)) {
        visit(&mut self.keys);
    }

    fn current(&self, at: &mut Moment<'_>) {
        current(&self.keys, "value", at);
    }
}

pub(super) struct Hysteresis {
    /// What turns it when it is low, and when it is high.
    turns: [Expression; 2],
    key: Option<Expression>,
    keys: Store<Level>,
}

impl Hysteresis {
    pub fn new(turns: [Expression; 2], key: Option<Expression>) -> Self {
        Self { turns, key, keys: Store::new('=') }
    }
}

impl Operator for Hysteresis {
    fn observe(&mut self, _: usize, signal: &Signal, at: &mut Moment<'_>) -> Result<(), String> {
        let key = signal.key(self.key.as_ref(), at.now)?;
        let was_high = self.keys.get(&key).is_some_and(|Level(known)| known[..] == [true]);
        let high = was_high != self.turns[usize::from(was_high)].holds(&signal.scope(at.now))?;
        self.keys.update(&key, |Level(known)| *known = vec![high.into()]);
        let data = json!({"key": key, "high": high, "input": signal.event["data"]});
        limits::check_json("the event", &data, limits::EVENT_BYTES)?;
        at.out.push(at.maker.make(&key, (at.now, signal.chain()), Nature::Sample, data));
        Ok(())
    }

    fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows)) {
        visit(&mut self.keys);
    }

    fn current(&self, at: &mut Moment<'_>) {
        current(&self.keys, "high", at);
    }
}
