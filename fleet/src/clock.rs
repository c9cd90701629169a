//! The one place that reads the wall clock.

use wvm_types::{Span, Time};

#[expect(clippy::disallowed_methods)]
pub fn now() -> Time {
    Time::from_millis(jiff::Timestamp::now().as_millisecond())
}

/// Sleeps until the wall clock says `time`, even if it is set or the machine is suspended meanwhile.
pub async fn sleep_until(time: Time) {
    while now() < time {
        tokio::time::sleep(time.since(now()).min(Span::minutes(1)).duration()).await;
    }
}
