//! What each operator makes of its events.

use serde_json::{Value, json};

use crate::rig::*;

pub fn stream(keys: &str) -> Rig {
    let mut rig = Rig::forgetful(&format!("stream = [{{ id = 's', {keys} }}]"));
    rig.tap("g0/s", None);
    rig
}

#[test]
fn a_tumbling_window_gives_each_figure_and_then_says_that_it_is_empty() {
    let figures =
        ["sum", "min", "max", "mean", "last", "increase"].map(|it| format!("{it} = '{it}(event.data)'")).join(",");
    let mut rig = stream(&format!(
        "from = 'events', window = '10s', aggregate = {{ n = 'count()', big = 'rate(event.data > 3)', {figures} }}"
    ));
    [2, 6, 1, 3].into_iter().zip(1..).for_each(|(value, second)| rig.event(second, "t", json!(value)));
    let data: Vec<&Value> = rig.until(100).outside.shown.iter().map(|event| &event["data"]).collect();
    let full = json!({"key": "a", "n": 4.0, "big": 0.1, "sum": 12.0, "min": 1.0, "max": 6.0, "mean": 3.0, "last": 3.0, "increase": 7.0});
    let empty = json!({"key": "a", "n": 0.0, "big": 0.0, "sum": 0.0, "min": null, "max": null, "mean": null, "last": null, "increase": null});
    assert_eq!(data, [&full, &empty]);
    assert_eq!(rig.node("window").held, 0);
}

#[test]
fn a_sliding_window_counts_each_event_for_its_length() {
    let mut rig = stream("from = 'events', window = '30s', every = '10s', aggregate = { n = 'count()' }");
    [1, 2, 15, 39].into_iter().for_each(|second| rig.event(second, "t", json!({})));
    assert_eq!(rig.until(200).shown("n"), json!([2.0, 3.0, 3.0, 2.0, 1.0, 1.0, 0.0]));
}

#[test]
fn a_percentile_is_within_one_percent() {
    let mut rig = stream(
        "from = 'events', window = '1m', aggregate = { low = 'p5(event.data)', mid = 'p50(event.data)', high = 'p99.9(event.data)' }",
    );
    rig.forgetful = false;
    (1..=1000).for_each(|n| rig.event(1, "t", json!(f64::from(n * 7 % 1000 + 1 - 100) / 1000.0)));
    for (figure, truth) in [("low", -0.05), ("mid", 0.4), ("high", 0.899)] {
        let found = rig.until(60).shown(figure)[0].as_f64().unwrap();
        assert!((found / truth - 1.0).abs() <= 0.01, "{figure} is {found}");
    }
}

#[test]
fn a_change_is_told_by_key_and_a_first_value_is_none() {
    let mut rig = stream("from = 'events', key = 'event.type', changes = 'event.data'");
    [("x", 1), ("y", 5), ("x", 1), ("x", 2), ("y", 5), ("x", 1)]
        .into_iter()
        .for_each(|(key, n)| rig.event(0, key, json!(n)));
    assert_eq!((rig.shown("previous"), rig.shown("value")), (json!([1, 2]), json!([2, 1])));
    let now = rig.graphs[&name("a")].current(&rig.taps[0], &rig.outside);
    assert_eq!(now.iter().map(|event| event["data"]["value"].as_i64().unwrap()).sum::<i64>(), 6);
}

#[test]
fn hysteresis_does_not_flap_between_its_marks() {
    let mut rig = stream("from = 'p', rise = 'event.data > 90', fall = 'event.data < 80'");
    [85, 91, 89, 91, 81, 79, 89].into_iter().for_each(|n| rig.event(0, "g0.p", json!(n)));
    assert_eq!(rig.shown("high"), json!([false, true, true, true, true, false, false]));
}

#[test]
fn lines_are_parsed_filtered_and_reshaped_and_a_malformed_one_is_set_aside() {
    let mut rig = stream(
        "from = ['p', 'events'], parse = 'json', when = 'event.data.n > 1', data = { twice = '${ event.data.n * 2 }' }",
    );
    rig.forgetful = false;
    rig.event(0, "g0.p", json!([{"line": "{\"n\": 1}"}, {"line": "{\"n\": "}, {"line": "{\"n\": 2}"}]));
    rig.event(0, "t", json!({"line": "{\"n\": 3}"}));
    assert_eq!((rig.shown("twice"), rig.node("parse").set_aside), (json!([4, 6]), 1));
    assert!(rig.node("parse").error.unwrap().contains("is not a JSON object"));
}

#[test]
fn the_present_state_of_a_window_leaves_out_what_has_lapsed() {
    let mut rig = stream("from = 'events', window = '10s', aggregate = { n = 'count()' }");
    [1, 2, 11].into_iter().for_each(|second| rig.event(second, "t", json!({})));
    assert_eq!(rig.graphs[&name("a")].current(&rig.taps[0], &rig.outside)[0]["data"]["n"], 1.0);
}

#[test]
fn the_times_that_logs_have_are_read_and_one_without_an_offset_is_not_guessed_at() {
    let mut rig = stream("from = 'events', time = 'event.data'");
    rig.forgetful = false;
    let times = json!([
        "2030-01-01T01:00:00+0100",
        "2030-01-01 00:00:00Z",
        "31/Dec/2029:19:00:00 -0500",
        1893456000.0,
        "1893456000000",
        "2030-01-01 00:00:00"
    ]);
    times.as_array().unwrap().iter().for_each(|time| rig.event(0, "t", time.clone()));
    assert!(rig.outside.shown.iter().map(|event| &event["time"]).eq(["2030-01-01T00:00:00.000Z"; 5]));
    assert!(rig.node("time").error.unwrap().contains("lacks its offset"));
}
