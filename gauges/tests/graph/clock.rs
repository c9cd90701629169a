//! When the wall clock is set, windows, holds and budgets keep their lengths.

use serde_json::json;
use wvm_types::ClockStep;

use crate::{rig::*, streams::stream};

/// Runs until the second `at`, sets the clock there, and gives the second that it is then.
fn set_clock(rig: &mut Rig, at: u32, by: i32) -> u32 {
    let step = ClockStep::from_millis(i64::from(by) * 1000);
    rig.until(at).outside.now = time(at) + step;
    rig.graphs.values_mut().for_each(|graph| graph.follow_clock(step));
    rig.settle();
    at.saturating_add_signed(by)
}

#[test]
fn a_window_closes_on_time_with_all_its_events() {
    for (by, late) in [(-120, ""), (120, ""), (-120, ", late = '1s'"), (120, ", late = '1s'")] {
        let mut rig = stream(&format!("from = 'events', window = '10s', aggregate = {{ n = 'count()' }}{late}"));
        rig.event(1003, "t", json!({}));
        let now = set_clock(&mut rig, 1003, by);
        rig.event(now + 2, "t", json!({}));
        assert_eq!(rig.until(now + 6).shown("n"), json!([]));
        assert_eq!(rig.until(now + 8).shown("n"), json!([2.0]));
    }
}

#[test]
fn trouble_must_still_last_for_its_hold_time() {
    for by in [-120, 120] {
        let mut rig = Rig::forgetful("rule = [{ from = 'p', when = '!event.data.ok', for = '10s' }]");
        rig.samples(1000..1004, json!({"ok": false}));
        let now = set_clock(&mut rig, 1004, by);
        rig.samples(now..now + 20, json!({"ok": false}));
        assert_eq!(rig.seconds(), [now + 6]);
    }
}

#[test]
fn a_budget_comes_back_neither_sooner_nor_later() {
    for by in [-120, 120] {
        let mut rig = Rig::forgetful("rule = [{ from = 'events', when = \"event.type == 't'\", budget = '1/1m' }]");
        rig.event(1000, "t", json!({}));
        let now = set_clock(&mut rig, 1010, by);
        (now..now + 60).for_each(|second| rig.event(second, "t", json!({})));
        assert_eq!(rig.seconds(), [1000, now + 50]);
    }
}
