//! Counts, sequences and absences.

use serde_json::json;

use crate::rig::*;

const STUCK: &str = r#"
[[rule]]
from = "events"
key = "event.data"
sequence = [
  { when = "event.type == 'start'" },
  { absent = true, within = "1m", any = [{ when = "event.type == 'done'" }, { when = "event.type == 'failed'" }] },
]
"#;

fn play(rig: &mut Rig, events: &[(u32, &str, &str)]) {
    events.iter().for_each(|(second, kind, key)| rig.event(*second, kind, json!(key)));
}

#[test]
fn a_count_slides_goes_by_key_and_names_its_events() {
    let mut rig = Rig::forgetful("rule = [{ from = 'events', key = 'event.data', count = 3, within = '10s' }]");
    play(&mut rig, &[(0, "t", "x"), (6, "t", "x"), (7, "t", "y"), (11, "t", "x"), (12, "t", "x"), (13, "t", "x")]);
    assert_eq!(rig.launches(), ["x@12"]);
    assert!(rig.outside.launched[0].1.events.iter().map(|it| &it.id).eq(["t@6", "t@11", "t@12"]));
    assert_eq!(rig.until(100).node("3 within").held, 0);
}

#[test]
fn a_sequence_needs_its_steps_in_order_and_in_time() {
    let steps = ["a", "b", "c"].map(|kind| format!("{{ when = \"event.type == '{kind}'\" }}")).join(",");
    let mut rig = Rig::forgetful(&format!(
        "rule = [{{ from = 'events', key = 'event.data', within = '10s', sequence = [{steps}] }}]"
    ));
    play(
        &mut rig,
        &[(0, "a", "late"), (1, "a", "whole"), (2, "b", "backwards"), (3, "a", "backwards"), (4, "c", "backwards")],
    );
    play(&mut rig, &[(9, "b", "whole"), (11, "b", "late"), (12, "c", "late"), (18, "c", "whole"), (19, "c", "whole")]);
    assert_eq!(rig.launches(), ["whole@18"]);
}

#[test]
fn a_later_step_may_have_its_own_source_and_key_and_look_back() {
    let mut rig = Rig::forgetful(
        r#"
[[rule]]
sequence = [
  { from = "events", key = "event.data.service" },
  { from = "p", key = "event.data.name", when = "event.data.errors > events[0].data.errors", within = "1m" },
]
"#,
    );
    rig.event(0, "deploy", json!({"service": "api", "errors": 5}));
    for (second, name, errors) in [(1, "api", 5), (2, "web", 9), (3, "api", 6)] {
        rig.event(second, "g0.p", json!({"name": name, "errors": errors}));
    }
    assert_eq!(rig.launches(), ["api@3"]);
}

#[test]
fn an_absence_is_found_unless_an_alternative_comes() {
    let mut rig = Rig::of(&[STUCK]);
    play(
        &mut rig,
        &[
            (0, "start", "x"),
            (1, "start", "y"),
            (2, "start", "z"),
            (30, "done", "x"),
            (40, "failed", "z"),
            (50, "start", "y"),
        ],
    );
    assert_eq!(rig.until(500).launches(), ["y@61"]);
}

#[test]
fn after_a_restart_what_was_missed_has_time_to_come() {
    let mut rig = Rig::of(&[STUCK]);
    play(&mut rig, &[(0, "start", "x"), (1, "start", "y")]);
    rig.outside.now = time(600);
    rig.restart();
    play(&mut rig, &[(601, "done", "x")]);
    assert_eq!(rig.until(900).launches(), ["y@630"]);
}

#[test]
fn late_events_are_put_in_order_within_the_tolerance_and_set_aside_past_it() {
    let mut rig = Rig::of(&[&format!("{STUCK}late = '20s'")]);
    play(&mut rig, &[(100, "start", "x"), (100, "start", "y"), (110, "done", "swapped")]);
    for (comes, kind, happened, key) in
        [(115, "start", 105, "swapped"), (170, "done", 155, "x"), (175, "done", 120, "y")]
    {
        rig.until(comes).give(("a", kind), happened, json!(key));
    }
    assert_eq!(rig.until(500).launches(), ["y@180"]);
    assert!(rig.node("sequence").error.unwrap().contains("55s late"));
}

#[test]
fn a_heartbeat_that_stops_or_never_came_is_missed_and_its_return_is_a_recovery() {
    let mut rig = Rig::of(&[
        "rule = [{ from = 'events', when = 'event.type == \"beat\"', scope = 'fleet', missing = '30s', on_recovery = { emit = 'back' } }]",
    ]);
    for second in (0..200).step_by(10) {
        rig.until(second).give(("a", "beat"), second, json!({}));
        if !(50..150).contains(&second) {
            rig.give(("b", "beat"), second, json!({}));
        }
    }
    assert_eq!((rig.launches(), rig.raised("back", "key")), (vec!["c@30".into(), "b@70".into()], vec![json!("b")]));
    assert_eq!(rig.outside.launched[0].1.event.host, name("c"));
}

#[test]
fn a_hub_keeps_half_a_match_through_a_restart_unless_another_has_stood_in() {
    let mut rig = Rig::of(&[&format!("{STUCK}scope = 'fleet'")]);
    play(&mut rig, &[(0, "start", "x")]);
    rig.restart();
    play(&mut rig, &[(100, "start", "y")]);
    rig.hub = "b";
    rig.rebuild();
    rig.until(110).give(("c", "done"), 110, json!("y"));
    rig.hub = "a";
    rig.rebuild();
    play(&mut rig, &[(120, "noise", "z")]);
    assert_eq!(rig.until(500).launches(), ["x@60"]);
}

#[test]
fn the_backlog_after_a_restart_is_not_too_late() {
    let mut rig = Rig::of(&[&format!("{STUCK}late = '2s'")]);
    play(&mut rig, &[(0, "start", "x")]);
    rig.until(20).restart();
    rig.give(("a", "done"), 10, json!("x"));
    assert!(rig.until(500).launches().is_empty());
}
