//! An operator that is a junction. Its events queue here, so a slow one holds nothing else up.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_types::{ClockStep, Time, limits};

use super::{Moment, Operator};
use crate::{
    Nature, Signal,
    store::{Keyed, Queue, Rows, Store},
};

#[derive(Default, Serialize, Deserialize)]
struct State(Option<Value>);

impl Keyed for State {
    fn is_blank(&self) -> bool {
        self.0.is_none()
    }

    fn follow_clock(&mut self, _: ClockStep) {}
}

pub(crate) struct Custom {
    waiting: Queue,
    state: Store<State>,
    /// The ticket of the attempt under way, how many events it has, and the longest chain among them.
    under_way: Option<(u64, usize, u64)>,
}

impl Default for Custom {
    fn default() -> Self {
        Self { waiting: Queue::default(), state: Store::new('='), under_way: None }
    }
}

impl Custom {
    fn state(&self) -> Value {
        self.state.get("").and_then(|State(state)| state.clone()).unwrap_or(json!({}))
    }

    /// The events and the state for an attempt, if one is to start.
    pub fn begin(&mut self, ticket: u64) -> Option<(Vec<Value>, Value)> {
        self.waiting.first().filter(|_| self.under_way.is_none())?;
        let mut bytes = 0;
        let batch =
            self.waiting.iter().take(limits::LINES).take_while(|json| (bytes += json.len(), bytes <= limits::MIB).1);
        let events: Vec<Value> = batch.map(|json| serde_json::from_slice(json).unwrap_or_default()).collect();
        let chain = events.iter().filter_map(|event| event[wvm_types::Event::CHAIN].as_u64()).max();
        self.under_way = Some((ticket, events.len(), chain.unwrap_or_default()));
        Some((events, self.state()))
    }

    pub fn awaits(&self, ticket: u64) -> bool {
        self.under_way.is_some_and(|(awaited, ..)| awaited == ticket)
    }

    /// Takes the output and any new state. If the attempt failed, gives why and how many events are lost with it.
    pub fn end(
        &mut self,
        result: Result<(Value, Option<Value>), String>,
        at: &mut Moment<'_>,
    ) -> Result<(), (String, usize)> {
        let (_, count, chain) = self.under_way.take().unwrap_or_default();
        (0..count).for_each(|_| drop(self.waiting.pop()));
        let (items, nature, state) = match result.map_err(|why| (why, count))? {
            (Value::Array(items), state) => (items, Nature::Occurrence, state),
            (Value::Null, state) => (Vec::new(), Nature::Occurrence, state),
            (item, state) => (vec![item], Nature::Sample, state),
        };
        (items.iter().try_for_each(|data| limits::check_json("an event that it gave", data, limits::EVENT_BYTES)))
            .map_err(|why| (why, count))?;
        self.state.update("", |State(known)| *known = state.or(known.take()));
        for (index, data) in items.into_iter().enumerate() {
            at.out.push(Signal { key: None, ..at.maker.make(&index.to_string(), (at.now, chain), nature, data) });
        }
        Ok(())
    }
}

impl Operator for Custom {
    fn observe(&mut self, _: usize, signal: &Signal, _: &mut Moment<'_>) -> Result<(), String> {
        self.waiting.push(Time::default(), &signal.event);
        Ok(())
    }

    fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows)) {
        visit(&mut self.waiting);
        visit(&mut self.state);
    }

    fn current(&self, at: &mut Moment<'_>) {
        at.out.push(at.maker.make("", (at.now, 0), Nature::Sample, self.state()));
    }
}
