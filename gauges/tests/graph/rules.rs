//! When a rule fires. Its memory is read back from its rows after every input.

use serde_json::json;

use crate::rig::*;

fn rule(keys: &str) -> Rig {
    Rig::forgetful(&format!("rule = [{{ {keys} }}]"))
}

#[test]
fn trouble_must_last_for_the_hold_time_and_dispatches_once() {
    let mut rig = rule("from = 'p', when = '!event.data.ok', for = '10s'");
    rig.samples(0..3, json!({"ok": false}));
    rig.samples(3..20, json!({"ok": true}));
    assert_eq!((rig.seconds(), rig.node("rule").held), (vec![], 0));
    rig.samples(20..60, json!({"ok": false}));
    assert_eq!(rig.seconds(), [30]);
}

#[test]
fn a_sample_that_cannot_be_judged_neither_trips_nor_clears() {
    let mut rig = rule("from = 'p', when = '!event.data.ok', for = '10s'");
    rig.samples(0..2, json!({"ok": false}));
    rig.samples(2..30, json!({}));
    assert!(rig.seconds().is_empty());
    rig.samples(30..31, json!({"ok": false}));
    assert_eq!(rig.seconds(), [30]);
}

#[test]
fn lasting_trouble_is_retried_after_the_cooldown_until_the_budget_is_spent_and_escalated_once() {
    let mut rig = rule("from = 'p', cooldown = '1m', budget = '3/1h', on_exhausted = { emit = 'page' }");
    rig.outside.in_flight = true;
    rig.samples(0..100, json!({}));
    rig.outside.in_flight = false;
    rig.samples(100..400, json!({}));
    assert_eq!(rig.seconds(), [0, 100, 160]);
    assert_eq!(
        [rig.raised("wvm.rule.exhausted", "limit"), rig.raised("page", "occasion")],
        [["budget"], ["exhausted"]]
    );
    rig.samples(3590..3610, json!({}));
    assert_eq!(rig.seconds(), [0, 100, 160, 3600]);
}

#[test]
fn only_trouble_that_was_acted_on_is_recovered_from() {
    let mut rig = rule("from = 'p', when = '!event.data.ok', for = '5s', on_recovery = { emit = 'well' }");
    for (seconds, ok) in [(0..2, false), (2..4, true), (4..12, false), (12..20, true)] {
        rig.samples(seconds, json!({"ok": ok}));
    }
    assert_eq!((rig.seconds(), rig.raised("well", "key")), (vec![9], vec![json!("a")]));
}

#[test]
fn resolved_ends_every_episode_of_its_alert_that_began_no_later() {
    let mut rig = rule("from = 'alerts', key = \"'all'\", for = '16s', on_recovery = { emit = 'well' }");
    for (second, name, starts, status) in [
        (0, "flaps", 0, "firing"),
        (12, "flaps", 4, "resolved"),
        // A replica that lags.
        (13, "flaps", 4, "firing"),
        (40, "lasts", 40, "firing"),
        (45, "lasts", 30, "resolved"),
        (46, "flaps", 44, "resolved"),
        (70, "lasts", 60, "resolved"),
    ] {
        rig.alert(second, name, starts, status);
    }
    assert_eq!((rig.seconds(), rig.raised("well", "key").len()), (vec![56], 1));
}

#[test]
fn an_alert_is_one_episode_however_often_it_is_sent() {
    let mut rig = rule("from = 'alerts', on_recovery = { emit = 'well' }");
    for (second, starts, status) in [
        (0, 0, "firing"),
        (1, 0, "firing"),
        (8, 0, "resolved"),
        (9, 0, "resolved"),
        (10, 0, "firing"),
        (20, 20, "firing"),
    ] {
        rig.alert(second, "x", starts, status);
    }
    assert_eq!((rig.seconds(), rig.raised("well", "key").len()), (vec![0, 20], 1));
}

#[test]
fn an_alert_that_still_fires_after_the_cooldown_gets_another_attempt() {
    let mut rig = rule("from = 'alerts', cooldown = '1m'");
    [0, 30, 80].into_iter().for_each(|second| rig.alert(second, "x", 0, "firing"));
    assert_eq!(rig.seconds(), [0, 80]);
}

#[test]
fn a_held_alert_is_dispatched_on_time_unless_it_is_resolved() {
    let mut rig = rule("from = 'alerts', for = '10s'");
    rig.alert(0, "x", 0, "firing");
    rig.alert(1, "y", 0, "firing");
    rig.alert(5, "y", 0, "resolved");
    assert_eq!(rig.until(30).launches(), ["x@10"]);
}

#[test]
fn a_rule_sees_resolved_alerts_if_it_asks() {
    let mut rig = rule("from = 'alerts', when = 'event.data.status == \"resolved\"'");
    for (second, status) in [(0, "firing"), (1, "resolved"), (2, "resolved")] {
        rig.alert(second, "x", 0, status);
    }
    assert_eq!(rig.seconds(), [1]);
}

#[test]
fn the_breaker_bounds_a_storm_over_many_keys() {
    let mut rig = rule("from = 'events', key = 'event.data', breaker = '5/1h'");
    (0..200).for_each(|n| rig.event(n, "t", json!(n)));
    assert_eq!(
        (rig.seconds(), rig.raised("wvm.rule.exhausted", "limit")),
        (vec![0, 1, 2, 3, 4], vec![json!("breaker")])
    );
}

#[test]
fn the_events_of_a_key_wait_for_its_run_and_those_of_another_do_not() {
    let mut rig = rule("from = 'events', key = 'event.data'");
    rig.outside.in_flight = true;
    [(0, "x"), (1, "x"), (2, "y")].into_iter().for_each(|(second, key)| rig.event(second, "t", json!(key)));
    assert_eq!(rig.until(50).launches(), ["x@0", "y@2"]);
    rig.outside.in_flight = false;
    assert_eq!(rig.until(100).outside.launched[2].1.event.id, "t@1");
}

#[test]
fn a_rule_that_feeds_itself_stops_at_its_chain() {
    let mut rig = rule("from = 'events', when = 'event.type == \"t\"', emit = 't', max_chain = 3");
    rig.event(0, "t", json!({}));
    assert_eq!((rig.raised("t", "key").len(), rig.raised("wvm.rule.refused", "key").len()), (3, 1));
}

#[test]
fn a_rule_in_shadow_records_what_it_would_have_done() {
    let mut rig = rule("from = 'p', shadow = true, params = { host = '${ event.host }' }");
    rig.samples(0..5, json!({}));
    assert!(rig.seconds().is_empty());
    assert_eq!(rig.raised("wvm.rule.shadow", "actions"), [json!([{"dispatch": "w", "params": {"host": "a"}}])]);
}

#[test]
fn keys_that_would_have_no_effect_are_refused() {
    for (parts, why) in [
        ("rule = [{ from = 'p', within = '1m' }]", "`within` is for"),
        ("rule = [{ from = 'p', count = 3 }]", "with `within`"),
        ("rule = [{ from = 'p', missing = '1m', for = '1m' }]", "remove `for`"),
        ("rule = [{ from = 'p', sequence = [{ absent = true }, { within = '1m' }] }]", "starts the clock"),
        ("rule = [{ from = 'p', focus = { probe = 'p', for = '1m' } }]", "always on"),
        ("stream = [{ id = 's', from = 'p', key = 'event.host' }]", "`key` is for"),
        ("stream = [{ id = 's', from = 's' }]", "no such source above"),
        (
            "stream = [{ id = 's', from = 'p', window = '1m', every = '7s', aggregate = { n = 'count()' } }]",
            "whole number",
        ),
        ("stream = [{ id = 's', from = 'p', window = '1m', aggregate = { n = 'maen(event.data)' } }]", "`mean`?"),
        ("hub = 'a'", "there is none"),
    ] {
        let error = compile("g", parts).unwrap_err();
        assert!(error.contains(why), "{parts}: {error}");
    }
}

#[test]
fn neither_a_recovery_nor_later_trouble_overtakes_a_long_run() {
    let mut rig = rule("from = 'p', when = 'event.data', budget = '5/10s', on_recovery = { dispatch = 'w' }");
    rig.outside.in_flight = true;
    rig.samples(0..1, json!(true));
    rig.samples(1..100, json!(false));
    assert_eq!(rig.seconds(), [0]);
    rig.outside.in_flight = false;
    while rig.seconds().len() < 2 {
        rig.until((rig.outside.now.as_millis() / 1000) as u32 + 1);
    }
    rig.outside.in_flight = true;
    rig.samples(110..150, json!(false));
    rig.samples(150..160, json!(true));
    assert_eq!(rig.seconds().len(), 2);
}

#[test]
fn a_rule_does_not_recover_by_its_own_event_nor_before_its_notification_has_gone() {
    let mut rig = rule(
        "from = 'events', when = 'event.type == \"full\"', emit = 'page', notify = 'pager', on_recovery = { notify = 'pager' }",
    );
    rig.event(0, "full", json!({}));
    assert_eq!(rig.until(10).seconds(), [0]);
    rig.outside.in_flight = true;
    rig.event(20, "ok", json!({}));
    assert_eq!(rig.until(60).seconds(), [0]);
    rig.outside.in_flight = false;
    assert_eq!(rig.until(70).seconds().len(), 2);
}
