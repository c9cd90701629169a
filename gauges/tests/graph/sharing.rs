//! What gauges and subscribers share, and what crosses between hosts.

use serde_json::json;

use crate::rig::*;

const ERRORS: &str = "[[stream]]\nid = 'errors'\nfrom = 'events'\nwhen = 'event.data.status >= 500'\n";

#[test]
fn one_filter_serves_all_who_want_it_and_goes_with_the_last() {
    let mut rig = Rig::of(&[ERRORS, ERRORS]);
    rig.tap("events", Some("event.data.status >= 500"));
    rig.event(0, "t", json!({"status": 502}));
    let filter = rig.node("when");
    assert_eq!(
        (filter.taken, Vec::from_iter(filter.users)),
        (1, ["g0/errors", "g1/errors", "operator sam via a (0)"].map(String::from).into())
    );
    rig.gauges.clear();
    rig.rebuild();
    assert_eq!(rig.node("when").taken, 1);
    rig.taps.clear();
    rig.rebuild();
    assert!(rig.nodes("a").is_empty());
}

#[test]
fn an_event_is_filtered_where_it_arises_and_crosses_once_for_all_who_want_it() {
    let gauge = format!(
        "{ERRORS}scope = 'fleet'\nwindow = '10s'\naggregate = {{ n = 'count()' }}\n[[rule]]\nfrom = 'errors'\nwhen = 'event.data.n >= 3'"
    );
    let mut rig = Rig::of(&[&gauge, &gauge]);
    rig.tap("events", Some("event.data.status >= 500"));
    for (host, status) in [("a", 500), ("b", 200), ("b", 503), ("c", 200), ("c", 504)] {
        rig.give((host, "t"), 0, json!({"status": status}));
    }
    assert_eq!((rig.outside.crossed, rig.outside.shown.len()), (2, 3));
    assert_eq!(rig.until(60).launches(), ["fleet@10", "fleet@10"]);
}

#[test]
fn a_gauge_reads_the_stream_of_another_and_a_loop_between_two_is_reported() {
    let mut rig = Rig::of(&[ERRORS, "rule = [{ from = 'g0/errors' }]"]);
    rig.event(5, "t", json!({"status": 500}));
    assert_eq!(rig.seconds(), [5]);
    let rig = Rig::of(&["stream = [{ id = 's', from = 'g1/s' }]", "stream = [{ id = 's', from = 'g0/s' }]"]);
    assert!(rig.graphs[&name("a")].problems[0].1.contains("leads back here"));
}

#[test]
fn a_rule_for_one_type_of_event_is_not_asked_about_others() {
    let mut rig = Rig::of(&["rule = [{ from = 'events', when = \"event.data.bad && event.type == 'x'\" }]"]);
    ["y", "x", "z"].into_iter().for_each(|kind| rig.event(0, kind, json!({"bad": true})));
    assert_eq!((rig.node("rule").taken, rig.seconds()), (1, vec![0]));
}

#[test]
fn a_rule_on_the_hub_is_sent_only_the_occurrences_that_it_is_about() {
    let mut rig = Rig::of(&["rule = [{ from = 'events', scope = 'fleet', when = 'event.data > 1' }]"]);
    (0..3).for_each(|n| rig.give(("b", "t"), 0, json!(n)));
    assert_eq!((rig.outside.crossed, rig.launches()), (1, vec!["b@0".into()]));
}
