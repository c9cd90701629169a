//! The machine's wall clock, and the noticing of its steps.
//!
//! It is compared with the time since boot, which nobody can set. NTP slews both alike, and both go on while the machine
//! is suspended, so the difference between them changes only by a step.

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use wvm_node::{Clock, Reading};
use wvm_types::ClockStep;

/// A smaller change in that difference is not worth waking every run for.
const SMALLEST_STEP_MS: i64 = 250;
/// The two clocks count as read together if no more than this has passed meanwhile.
const TOGETHER_MS: i64 = 20;

#[derive(Default)]
pub struct SystemClock {
    /// The wall clock less the time since boot, as it was after the latest step.
    difference: Mutex<Option<i64>>,
    steps: watch::Sender<ClockStep>,
}

fn millis_since_boot() -> i64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec * 1000 + time.tv_nsec / 1_000_000
}

impl Clock for SystemClock {
    fn read(&self) -> Reading {
        let mut known = self.difference.lock();
        let (now, difference) = loop {
            let before = millis_since_boot();
            let now = wvm_fleet::clock::now();
            if millis_since_boot() - before <= TOGETHER_MS {
                break (now, now.as_millis() - before);
            }
        };
        let step = difference - *known.get_or_insert(difference);
        if step.abs() >= SMALLEST_STEP_MS {
            *known = Some(difference);
            self.steps.send_modify(|steps| *steps = ClockStep::from_millis(steps.as_millis() + step));
        }
        Reading { now, steps: *self.steps.borrow() }
    }

    fn resume(&self, steps: ClockStep) {
        self.steps.send_replace(steps);
    }

    fn steps(&self) -> watch::Receiver<ClockStep> {
        self.steps.subscribe()
    }
}
