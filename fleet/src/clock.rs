//! The one place that reads the wall clock.

use wvm_types::Time;

#[expect(clippy::disallowed_methods)]
pub fn now() -> Time {
    Time::from_millis(jiff::Timestamp::now().as_millisecond())
}
