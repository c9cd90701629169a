//! A simulated host's wall clock.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use tokio::{sync::watch, time::Instant};
use wvm_node::{Clock, Reading};
use wvm_types::{ClockStep, Span, Time};

/// The true time, which no host knows.
#[derive(Clone, Copy)]
pub struct TrueTime {
    start: Time,
    started: Instant,
}

impl TrueTime {
    pub fn starting_at(start: Time) -> Self {
        Self { start, started: Instant::now() }
    }

    pub fn now(self) -> Time {
        self.start + Span::of(self.started.elapsed())
    }
}

/// The clock as one process sees it. The error outlasts the process, and the count of the steps does not.
pub struct HostClock {
    time: TrueTime,
    error_ms: Arc<AtomicI64>,
    steps: watch::Sender<ClockStep>,
}

impl HostClock {
    pub fn new(time: TrueTime, error_ms: Arc<AtomicI64>) -> Self {
        Self { time, error_ms, steps: watch::Sender::default() }
    }

    pub fn note_step(&self, millis: i64) {
        self.steps.send_modify(|steps| *steps = ClockStep::from_millis(steps.as_millis() + millis));
    }
}

impl Clock for HostClock {
    fn read(&self) -> Reading {
        let now = Time::from_millis(self.time.now().as_millis() + self.error_ms.load(Ordering::Relaxed));
        Reading { now, steps: *self.steps.borrow() }
    }

    fn resume(&self, steps: ClockStep) {
        self.steps.send_replace(steps);
    }

    fn steps(&self) -> watch::Receiver<ClockStep> {
        self.steps.subscribe()
    }
}
