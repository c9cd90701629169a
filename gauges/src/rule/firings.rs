//! Counts firings in a sliding window, in bounded room however large the budget.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use wvm_types::{ClockStep, Rate, Time};

const BUCKETS: i64 = 60;

/// Firings that are close together count from the latest of them, so the error is on the safe side.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Firings(VecDeque<(Time, u32)>);

impl Firings {
    pub fn used(&self, rate: Rate, now: Time) -> u32 {
        self.0.iter().filter(|(time, _)| *time + rate.per > now).map(|(_, count)| count).sum()
    }

    /// The firings of others that this does not count. After a restore, it counts some of its host's earlier ones.
    pub fn lacking<'a>(&self, others: impl Iterator<Item = &'a Self>) -> Self {
        let mut lacking = Vec::from_iter(others.flat_map(|other| &other.0).filter(|it| !self.0.contains(it)).copied());
        lacking.sort();
        Self(lacking.into())
    }

    pub fn is_spent(&self, rate: Rate, now: Time) -> bool {
        self.used(rate, now) >= rate.count
    }

    /// When the oldest firing that counts against the rate stops counting.
    pub fn eases(&self, rate: Rate, now: Time) -> Option<Time> {
        self.0.iter().map(|(time, _)| *time + rate.per).find(|time| *time > now)
    }

    pub fn latest(&self) -> Option<Time> {
        self.0.back().map(|(time, _)| *time)
    }

    pub fn follow_clock(&mut self, step: ClockStep) {
        step.shift(self.0.iter_mut().map(|(time, _)| time));
    }

    pub fn add(&mut self, rate: Rate, now: Time) {
        self.0.retain(|(time, _)| *time + rate.per > now);
        let bucket = |time: Time| time.as_millis() / (rate.per.duration().as_millis() as i64 / BUCKETS).max(1);
        match self.0.back_mut() {
            Some((time, count)) if bucket(*time) >= bucket(now) => (*time, *count) = (now.max(*time), *count + 1),
            _ => self.0.push_back((now, 1)),
        }
    }
}
