//! `missing`: a key whose events have stopped, or have never come.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use wvm_jacket::Expression;
use wvm_types::{ClockStep, Name, Span, Time};

use super::{Moment, Operator};
use crate::{
    Nature, Signal,
    signal::Maker,
    store::{Keyed, Rows, Store},
};

/// How long a key that nobody expects is reported as missing.
const FORGET: Span = Span::days(1);

/// The time of a beat is not worth a write: after a restart, every key gets a full period.
#[derive(Default, Serialize, Deserialize)]
struct Pulse {
    is_watched: bool,
    host: Option<Name>,
    missing_since: Option<Time>,
    #[serde(skip)]
    due: Option<Time>,
}

impl Keyed for Pulse {
    fn is_blank(&self) -> bool {
        !self.is_watched
    }

    fn follow_clock(&mut self, step: ClockStep) {
        step.shift(&mut self.missing_since);
        step.shift(&mut self.due);
    }

    fn due(&self) -> Option<Time> {
        self.due
    }
}

pub(super) struct Heartbeat {
    period: Span,
    expects_hosts: bool,
    expected: Vec<String>,
    key: Option<Expression>,
    keys: Store<Pulse>,
}

impl Heartbeat {
    pub fn new(period: Span, expected: Option<Vec<String>>, key: Option<Expression>) -> Self {
        Self {
            period,
            expects_hosts: expected.is_none(),
            expected: expected.unwrap_or_default(),
            key,
            keys: Store::new('='),
        }
    }
}

impl Pulse {
    fn report(&self, key: &str, at: &mut Moment<'_>) {
        let maker = Maker { host: self.host.clone().unwrap_or(at.maker.host.clone()), ..at.maker.clone() };
        let data = json!({"key": key, "missing": self.missing_since.is_some(), "since": self.missing_since});
        at.out.push(maker.make(key, (at.now, 0), Nature::Sample, data));
    }
}

impl Operator for Heartbeat {
    fn is_copied(&self) -> bool {
        false
    }

    fn observe(&mut self, _: usize, signal: &Signal, at: &mut Moment<'_>) -> Result<(), String> {
        let key = if self.key.is_some() { signal.key(self.key.as_ref(), at.now)? } else { signal.host().into() };
        self.keys.update(&key, |pulse| {
            // The rule may remember a silence that this operator does not, if the hub has moved.
            let is_news = pulse.missing_since.is_some() || pulse.host.is_none();
            *pulse = Pulse {
                is_watched: true,
                host: signal.host().parse().ok(),
                missing_since: None,
                due: Some(at.now + self.period),
            };
            if is_news {
                pulse.report(&key, at);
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
            self.keys.update(&key, |pulse| {
                let since = *pulse.missing_since.get_or_insert(pulse.due.unwrap_or(at.now) - self.period);
                pulse.host = pulse.host.take().or(key.parse().ok().filter(|_| self.expects_hosts));
                pulse.report(&key, at);
                pulse.due = Some(at.now + self.period);
                pulse.is_watched = at.now < since + FORGET || self.expected.iter().any(|it| *it == *key);
            });
        }
    }

    fn resume(&mut self, now: Time) {
        let keys: Vec<Arc<str>> = self.keys.keys();
        keys.iter().for_each(|key| self.keys.update(key, |pulse| pulse.due = Some(now + self.period)));
    }

    fn expect(&mut self, hosts: &[Name], now: Time) {
        if self.expects_hosts {
            self.expected = hosts.iter().map(Name::to_string).collect();
        }
        for key in &self.expected {
            self.keys
                .update(key, |pulse| (pulse.is_watched, pulse.due) = (true, pulse.due.or(Some(now + self.period))));
        }
    }
}
