//! What the graph holds at each of its limits, and far past it.

use serde_json::{Value, json};
use wvm_types::limits::{self, KIB};

use crate::rig::*;

/// It holds too much to be read back after each event.
fn stream(keys: &str) -> Rig {
    let mut rig = crate::streams::stream(keys);
    rig.forgetful = false;
    rig
}

fn text(bytes: usize) -> Value {
    "x".repeat(bytes).into()
}

#[test]
fn keys_past_the_limit_push_out_the_least_recent_and_are_counted() {
    let mut rig = stream("from = 'p', key = 'event.data', changes = 'true'");
    for batch in (0..limits::KEYS + 5).collect::<Vec<_>>().chunks(limits::PROBE_EVENTS) {
        rig.event(0, "g0.p", json!(batch));
    }
    let node = rig.node("changes");
    assert_eq!((node.held, node.dropped), (limits::KEYS, 5));
}

#[test]
#[ignore = "xtask/limits runs it"]
fn so_do_keys_that_are_too_large_together() {
    let (mut rig, bytes) = (stream("from = 'events', key = 'event.data[0]', changes = 'event.data[1]'"), 8000);
    let mut fill = |keys: std::ops::Range<usize>| {
        keys.for_each(|key| rig.event(0, "t", json!([key, text(bytes)])));
        rig.node("changes")
    };
    assert_eq!(fill(0..16_000).dropped, 0);
    let node = fill(16_000..80_000);
    assert!(node.held * bytes < limits::KEYS_BYTES && node.held + node.dropped as usize == 80_000);
}

#[test]
fn long_keys_are_cut_and_stay_apart() {
    let mut rig = Rig::of(&["rule = [{ from = 'events', key = 'event.data' }]"]);
    [limits::KEY_BYTES, 60_000, 60_001].into_iter().for_each(|bytes| rig.event(0, "t", text(bytes)));
    let [whole, one, other] = [0, 1, 2].map(|index| rig.outside.launched[index].1.key.clone());
    assert_eq!(whole, text(limits::KEY_BYTES));
    assert!(one != other && one.len() <= limits::KEY_BYTES + '…'.len_utf8());
}

#[test]
fn a_change_may_be_as_large_as_an_event_and_no_larger() {
    let mut rig = stream("from = 'events', changes = 'event.data + event.data'");
    [0, 30_000, 60_000].into_iter().for_each(|bytes| rig.event(0, "t", text(bytes)));
    assert_eq!((rig.outside.shown.len(), rig.node("changes").set_aside), (1, 1));
}

#[test]
fn occurrences_wait_for_a_run_up_to_the_limit() {
    let mut rig = Rig::of(&["rule = [{ from = 'p', budget = '100000/1h' }]"]);
    rig.outside.in_flight = true;
    rig.event(0, "g0.p", json!(vec![0; 1 + limits::KEY_QUEUE]));
    assert_eq!(rig.node("rule").dropped, 0);
    rig.event(0, "g0.p", json!(vec![0; 5000]));
    rig.outside.in_flight = false;
    assert_eq!((rig.until(3000).outside.launched.len(), rig.node("rule").dropped), (1 + limits::KEY_QUEUE, 5000));
}

#[test]
fn late_events_are_held_up_to_the_limit() {
    let mut rig = stream("from = 'events', late = '1m', window = '1m', aggregate = { n = 'count()' }");
    let fitting = limits::QUEUE_BYTES / (61 * KIB);
    (0..fitting).for_each(|_| rig.event(0, "t", text(60 * KIB)));
    assert_eq!(rig.node("window").dropped, 0);
    (fitting..1000).for_each(|_| rig.event(0, "t", text(60 * KIB)));
    let counted = rig.until(200).shown("n")[0].as_f64().unwrap() as usize;
    assert!(counted * 60 * KIB < limits::QUEUE_BYTES && counted + rig.node("window").dropped as usize == 1000);
}

#[test]
fn the_oldest_episodes_of_a_key_are_forgotten() {
    let mut rig = Rig::of(&["rule = [{ from = 'alerts', key = '1', budget = '100000/1h' }]"]);
    let mut launches_on_repeat = |count: usize| {
        (0..count as u32).for_each(|it| rig.alert(it, &it.to_string(), 0, "firing"));
        let before = rig.outside.launched.len();
        rig.alert(count as u32, "0", 0, "firing");
        rig.outside.launched.len() - before
    };
    assert_eq!([limits::KEY_EPISODES, 2000].map(&mut launches_on_repeat), [0, 1]);
}

#[test]
fn what_too_many_operators_or_ways_lead_to_is_not_wired() {
    let given = |levels: usize, from: &dyn Fn(usize) -> String| {
        let stream = |(level, side): (usize, &str)| {
            let from = if level == 0 { "'events'".into() } else { from(level - 1) };
            format!("{{ id = '{side}{level}', from = {from}, data = '{side}{level}' }}")
        };
        let streams = Vec::from_iter((0..levels).flat_map(|level| [(level, "a"), (level, "b")]).map(stream));
        let mut rig = Rig::of(&[&format!("stream = [{}]", streams.join(","))]);
        rig.tap(&format!("g0/a{}", levels - 1), None);
        rig.event(0, "t", json!(0));
        rig.outside.shown.len()
    };
    assert_eq!([limits::GRAPH_DEPTH - 2, 499].map(|levels| given(levels, &|it| format!("'a{it}'"))), [1, 0]);
    assert_eq!([10, 60].map(|levels| given(levels, &|it| format!("['a{it}', 'b{it}']"))), [512, 0]);
}
