use std::collections::BTreeMap;

use wvm_types::Problems;

use super::*;
use crate::Gauge;

/// A rule on a virtual clock. Its memory is stored and read back after every input, as if the daemon had restarted.
struct Bench {
    rule: Rule,
    rows: BTreeMap<String, Vec<u8>>,
    host: Recorder,
}

#[derive(Default)]
struct Recorder {
    second: u32,
    in_flight: bool,
    launched: Vec<u32>,
    announced: Vec<String>,
}

impl Dispatcher for Recorder {
    fn now(&self) -> Time {
        Time::default() + Span::seconds(self.second)
    }

    fn is_in_flight(&self, _: RunId) -> bool {
        self.in_flight
    }

    fn launch(&mut self, cause: Cause) -> Result<RunId, String> {
        self.launched.push(self.second);
        Ok(Digest::of(cause.key.as_bytes()).into())
    }

    fn announce(&mut self, _: &str, data: Value) {
        self.announced.push(data["limit"].as_str().unwrap().to_owned());
    }
}

impl Bench {
    fn new(mut rule: Value) -> Self {
        (rule["id"], rule["dispatch"]) = (json!("r"), json!("w"));
        let spec = json!({"name": "g", "on": "h", "probe": [{"id": "p", "call": "host.facts"}], "rule": [rule]});
        let mut problems = Problems::default();
        let gauge = Gauge::compile(&serde_json::from_value(spec).unwrap(), &mut problems);
        let rule = problems.finish(gauge).unwrap().rules.remove(0);
        Self { rule, rows: BTreeMap::new(), host: Recorder::default() }
    }

    fn at(&mut self, second: u32, input: Option<(Nature, Value)>) {
        let mut memory = Memory::default();
        self.rows.iter().for_each(|(row, json)| memory.restore(row, json).unwrap());
        self.host.second = second;
        self.rule.wake(&mut memory, &mut self.host);
        if let Some((nature, data)) = input {
            let event = Event::new("t", "s".into(), "i".into(), self.host.now(), "h".parse().unwrap(), data);
            self.rule.observe(&mut memory, (&event, &event.to_value()), nature, &mut self.host);
        }
        for (row, json) in memory.changes() {
            self.rows.remove(&row);
            self.rows.extend(json.map(|json| (row, json)));
        }
    }

    fn samples(&mut self, seconds: std::ops::Range<u32>, data: Value) {
        seconds.for_each(|second| self.at(second, Some((Nature::Sample, data.clone()))));
    }

    fn alert(&mut self, second: u32, fingerprint: &str, starts: u32, status: &str) {
        self.at(
            second,
            Some((Nature::Alert, json!({"fingerprint": fingerprint, "startsAt": starts, "status": status}))),
        );
    }
}

#[test]
fn trouble_must_last_for_the_hold_time_and_dispatches_once() {
    let mut bench = Bench::new(json!({"from": "p", "when": "!event.data.ok", "for": "10s"}));
    bench.samples(0..3, json!({"ok": false}));
    bench.samples(3..20, json!({"ok": true}));
    assert!(bench.host.launched.is_empty() && bench.rows.is_empty());
    bench.samples(20..60, json!({"ok": false}));
    assert_eq!(bench.host.launched, [30]);
}

#[test]
fn a_sample_that_cannot_be_judged_neither_trips_nor_clears() {
    let mut bench = Bench::new(json!({"from": "p", "when": "!event.data.ok", "for": "10s"}));
    bench.samples(0..2, json!({"ok": false}));
    bench.samples(2..30, json!({}));
    assert!(bench.host.launched.is_empty());
    bench.samples(30..31, json!({"ok": false}));
    assert_eq!(bench.host.launched, [30]);
}

#[test]
fn lasting_trouble_is_retried_after_the_cooldown_until_the_budget_is_spent() {
    let mut bench = Bench::new(json!({"from": "p", "cooldown": "1m", "budget": "3/1h"}));
    bench.host.in_flight = true;
    bench.samples(0..100, json!({}));
    bench.host.in_flight = false;
    bench.samples(100..3000, json!({}));
    assert_eq!(bench.host.launched, [0, 100, 160]);
    assert_eq!(bench.host.announced, ["budget"]);
    bench.samples(3590..3610, json!({}));
    assert_eq!(bench.host.launched, [0, 100, 160, 3600]);
}

#[test]
fn an_alert_is_one_episode_however_often_it_is_sent() {
    let mut bench = Bench::new(json!({"from": "alerts"}));
    for (second, starts, status) in
        [(0, 0, "firing"), (1, 0, "firing"), (9, 0, "resolved"), (10, 0, "firing"), (20, 20, "firing")]
    {
        bench.alert(second, "a", starts, status);
    }
    assert_eq!(bench.host.launched, [0, 20]);
}

#[test]
fn an_alert_that_still_fires_after_the_cooldown_gets_another_attempt() {
    let mut bench = Bench::new(json!({"from": "alerts", "cooldown": "1m"}));
    bench.alert(0, "a", 0, "firing");
    bench.alert(30, "a", 0, "firing");
    bench.at(70, None);
    bench.alert(80, "a", 0, "firing");
    assert_eq!(bench.host.launched, [0, 80]);
}

#[test]
fn a_held_alert_is_dispatched_on_time_unless_it_is_resolved() {
    let mut bench = Bench::new(json!({"from": "alerts", "for": "10s"}));
    bench.alert(0, "a", 0, "firing");
    bench.alert(1, "b", 0, "firing");
    bench.alert(5, "b", 0, "resolved");
    (6..30).for_each(|second| bench.at(second, None));
    assert_eq!(bench.host.launched, [10]);
}

#[test]
fn a_rule_sees_resolved_alerts_if_it_asks() {
    let mut bench = Bench::new(json!({"from": "alerts", "when": "event.data.status == 'resolved'"}));
    for (second, status) in [(0, "firing"), (1, "resolved"), (2, "resolved")] {
        bench.alert(second, "a", 0, status);
    }
    assert_eq!(bench.host.launched, [1]);
}

#[test]
fn the_breaker_bounds_a_storm_over_many_keys() {
    let mut bench = Bench::new(json!({"from": "events", "key": "event.data", "breaker": "5/1h"}));
    (0..200).for_each(|n| bench.at(n, Some((Nature::Occurrence, json!(n)))));
    assert_eq!(bench.host.launched, [0, 1, 2, 3, 4]);
    assert_eq!(bench.host.announced, ["breaker"]);
}
