//! Makes a witness more patient while one subject's epochs follow each other quickly.
//!
//! Hosts that are overloaded answer late and so look lost, and each takeover adds to their load. Without this, the witnesses
//! of many runs could keep unseating each other for ever.

use std::time::Duration;

use tokio::time::Instant;

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(60);
/// An epoch that has lasted this long was no part of a contest.
const CALM: Duration = Duration::from_secs(180);

#[derive(Default)]
pub(super) struct Backoff {
    epoch: Option<i64>,
    /// When that last changed.
    changed: Option<Instant>,
    extra: Duration,
}

impl Backoff {
    /// How much longer than usual to wait, now that the witness would promise no lower epoch than this.
    pub fn extra_wait(&mut self, epoch: i64) -> Duration {
        let is_calm = self.changed.is_none_or(|changed| changed.elapsed() > CALM);
        if is_calm {
            self.extra = Duration::ZERO;
        }
        if self.epoch.replace(epoch).is_some_and(|before| before != epoch) {
            self.changed = Some(Instant::now());
            if !is_calm {
                self.extra = (2 * self.extra).clamp(FIRST, LONGEST);
            }
        }
        self.extra
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_first_two_takeovers_are_prompt_and_a_contest_is_forgotten_once_it_is_calm() {
        let mut backoff = Backoff::default();
        let seconds = [2, 2, 4, 6, 6, 8, 10].map(|epoch| backoff.extra_wait(epoch).as_secs());
        assert_eq!(seconds, [0, 0, 0, 1, 1, 2, 4]);
        tokio::time::sleep(2 * CALM).await;
        assert_eq!([10, 12].map(|epoch| backoff.extra_wait(epoch).as_secs()), [0, 0]);
    }
}
