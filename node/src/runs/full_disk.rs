//! Keeps a full disk's reserve for cleaning, by letting each worklet that rules launch have only a few runs.
//!
//! The daemon cannot tell which worklet cleans. A rule that fires without end must not use the room up, and the rule that
//! fires once because the disk is full must still be heard. An operator's own runs are never held back.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;
use wvm_store::Room;
use wvm_types::{Name, Time, limits};

#[derive(Default)]
pub struct FullDiskLimiter {
    /// When each worklet's latest runs were let in, the oldest first.
    admitted: Mutex<HashMap<Name, VecDeque<Time>>>,
}

impl FullDiskLimiter {
    /// Counts a run that a rule launched, or says why there is no room for it.
    pub fn admit(&self, room: Room, worklet: &Name, is_urgent: bool, now: Time) -> Result<(), String> {
        let rate = match room {
            Room::Ample => return Ok(()),
            Room::CleaningOnly if !is_urgent => limits::RULE_RUNS_ON_THE_LAST_RESERVE,
            Room::CleaningOnly | Room::Reserve => limits::RULE_RUNS_ON_A_FULL_DISK,
        };
        let mut admitted = self.admitted.lock();
        let longest = limits::RULE_RUNS_ON_THE_LAST_RESERVE.per;
        admitted.retain(|_, times| times.back().is_some_and(|latest| now < *latest + longest));
        let times = admitted.entry(worklet.clone()).or_default();
        times.retain(|time| now < *time + rate.per);
        if times.len() >= rate.count as usize {
            return Err(format!("its disk is full, so it takes only {rate} runs of {worklet} from rules"));
        }
        times.push_back(now);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use wvm_types::Span;

    use super::*;

    #[test]
    fn a_rule_that_keeps_firing_leaves_room_for_another_worklet() {
        let limiter = FullDiskLimiter::default();
        let admitted = |room, worklet: &str, is_urgent, minute| {
            let now = Time::default() + Span::minutes(minute);
            (0..100).filter(|_| limiter.admit(room, &worklet.parse().unwrap(), is_urgent, now).is_ok()).count()
        };
        assert_eq!(admitted(Room::Ample, "noisy", false, 0), 100);
        assert_eq!(admitted(Room::Reserve, "noisy", false, 0), 10);
        assert_eq!(admitted(Room::Reserve, "noisy", false, 1), 10);
        assert_eq!(admitted(Room::CleaningOnly, "noisy", false, 2), 0);
        assert_eq!(admitted(Room::CleaningOnly, "clean", false, 2), 1);
        assert_eq!(admitted(Room::CleaningOnly, "urgent", true, 2), 10);
        assert_eq!(admitted(Room::CleaningOnly, "noisy", false, 61), 1);
    }
}
