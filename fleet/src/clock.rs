//! The one place that reads the wall clock, and that notices when it is set.
//!
//! The wall clock is compared with the time since boot, which nobody can set. NTP slews both alike, and both go on
//! while the machine is suspended, so the difference between them changes only by a step.

use std::sync::LazyLock;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use wvm_types::{ClockStep, Span, Time};

/// A smaller change in that difference is not worth waking every run for.
const SMALLEST_STEP_MS: i64 = 250;
/// The two clocks count as read together if no more than this has passed meanwhile.
const TOGETHER_MS: i64 = 20;

/// The wall clock less the time since boot, as it was after the latest step.
static DIFFERENCE: Mutex<Option<i64>> = Mutex::new(None);
static STEPS: LazyLock<watch::Sender<ClockStep>> = LazyLock::new(watch::Sender::default);

/// The wall clock, with the sum of all the steps that it had taken by then.
#[derive(Clone, Copy)]
pub struct Reading {
    pub now: Time,
    pub steps: ClockStep,
}

#[expect(clippy::disallowed_methods)]
pub fn now() -> Time {
    Time::from_millis(jiff::Timestamp::now().as_millisecond())
}

fn millis_since_boot() -> i64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec * 1000 + time.tv_nsec / 1_000_000
}

pub fn read() -> Reading {
    let mut known = DIFFERENCE.lock();
    let (now, difference) = loop {
        let before = millis_since_boot();
        let now = now();
        if millis_since_boot() - before <= TOGETHER_MS {
            break (now, now.as_millis() - before);
        }
    };
    let step = difference - *known.get_or_insert(difference);
    if step.abs() >= SMALLEST_STEP_MS {
        *known = Some(difference);
        STEPS.send_modify(|steps| *steps = ClockStep::from_millis(steps.as_millis() + step));
    }
    Reading { now, steps: *STEPS.borrow() }
}

/// A time that no step moves. It is for measuring lengths in memory, and is not to be shown or stored.
pub fn steady() -> Time {
    let Reading { now, steps } = read();
    now - steps
}

/// Makes the sum of the steps go on from that of the daemon's last run. It is called before any time is reckoned.
pub fn resume(steps: ClockStep) {
    STEPS.send_replace(steps);
}

/// Is told of each step, once any reading has noticed it.
pub fn steps() -> watch::Receiver<ClockStep> {
    STEPS.subscribe()
}

/// Sleeps until the wall clock says `time`. A caller whose time was reckoned from a length must also heed [`steps`].
pub async fn sleep_until(time: Time) {
    while let now = read().now
        && now < time
    {
        tokio::time::sleep(time.since(now).min(Span::minutes(1)).duration()).await;
    }
}
