//! Events and gauges on a daemon. The limits of the graph itself are tried in `gauges/tests/graph/limits.rs`.

use wvm_gauges::Switch;

use super::*;

const GAUGE: &str = "name = 'g'\non = '*'\nrule = [{ id = 'r', from = 'events', when = 'false', emit = 'e' }]";

#[test]
fn a_request_to_ingest() {
    let trial = Trial::of(&["a"], "");
    trial.both("64 KiB", (limits::EVENT_BYTES - 200, 8_000_000), |n| trial.try_events(0..1, &json!(x(n)).to_string()));
    trial.both("20000", (limits::INGEST_EVENTS, 100_000), |n| trial.try_events(0..n, "1"));
    trial.both("8 MiB", (8_000, 100_000), |n| trial.try_events(0..n, &json!(x(KIB - 80)).to_string()));
    trial.both("limit", (limits::JSON_DEPTH - 2, 1_000_000), |n| {
        trial.try_events(0..1, &("[".repeat(n) + &"]".repeat(n)))
    });
}

#[test]
fn samples_subscribers_and_silences() {
    let Some(trial) = Trial::of(&["a"], "").with_junctions() else { return };
    let sample = |items: usize, bytes: usize| {
        let probe = swell(&format!("what = 'list', times = {items}, bytes = {bytes}"));
        trial.apply(&format!("{GAUGE}\n[[probe]]\nid = 'p{items}'\nactive = false\n{probe}"));
        trial.order(&["probes", "sample", &format!("g/p{items}")])?;
        all_of(items, trial.events(&format!("g.p{items}")).len())
    };
    trial.both("10000", (limits::PROBE_EVENTS, 200_000), |n| {
        sample(n, 0).or_else(|why| if why == "kept 100." { Ok(()) } else { Err(why) })
    });
    trial.both("kept 100.", (limits::SAMPLES_KEPT, 1000), |n| sample(n, 0));
    trial.both("kept 4.", (4, 16), |n| sample(n, 60 * KIB));
    trial.both("30d", (30, 3000), |n| trial.order(&["silence", "g", "--for", &format!("{n}d")]));

    let client = trial.client();
    trial.fill("64", (limits::SUBSCRIBERS, 300), async |_| {
        client.post("/v1/subscriptions", &json!({"follow": true})).await
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn gauges_and_switches() {
    let trial = Trial::of(&["a"], "");
    let client = trial.client();
    trial.both("8 MiB", (6, 100), |n| {
        trial.write(
            "big/worklet.toml",
            &format!("name = 'w'\n[[step]]\nid = 's'\nrun = 'std#echo'\nwith.v = '{}'", x(1_000_000)),
        );
        let rules = each(n, "", |it| format!("[[rule]]\nid = 'r{it}'\nfrom = 'alerts'\ndispatch = 'big'\n"));
        trial.write("gauge.toml", &format!("name = 'g0'\non = '*'\n{rules}"));
        trial.order(&["apply", "gauge.toml"])
    });
    trial.fill("1000", (limits::GAUGES, 2 * limits::GAUGES), async |it| {
        trial.write("gauge.toml", &GAUGE.replace("'g'", &format!("'g{it}'")));
        trial.order(&["apply", "gauge.toml"])
    });
    for (until, active) in [(Some(clock::now() + limits::LONGEST_SILENCE), None), (None, Some(true))] {
        trial.fill("2000", (limits::SWITCHES, 2 * limits::SWITCHES), async |it| {
            let (gauge, part, host) = ("g1".parse().unwrap(), "r".parse().ok(), format!("h{it}").parse().ok());
            let switch = Switch { gauge, part, host, key: None, until, active, reason: None };
            client.post_signed("/v1/gauges", &switch.issue(clock::now())?).await
        });
    }
    trial.try_events(0..1, "1").unwrap();
}

#[test]
#[ignore = "xtask/limits runs it"]
fn events_that_are_kept() {
    let (trial, next) = (Trial::of(&["a"], ""), Cell::new(0));
    trial.both("kept 100", (limits::EVENTS_KEPT, 10 * limits::EVENTS_KEPT), |n| {
        (next.replace(n)..n).step_by(10_000).try_for_each(|first| trial.try_events(first..first + 10_000, "1"))?;
        all_of(n, trial.count("a", "SELECT count(*) FROM events").unwrap() as usize)
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn events_that_wait_for_a_host() {
    let (trial, next) = (Trial::of(&["a", "b"], ""), Cell::new(0));
    trial.apply("name = 'g'\non = '*'\nhub = 'b'\nrule = [{ id = 'r', from = 'events', scope = 'fleet', emit = 'e' }]");
    trial.kill("b");
    trial.both("kept 1", (1000, 20_000), |n| {
        let data = json!(x(60 * KIB)).to_string();
        (next.replace(n)..n).step_by(100).try_for_each(|first| trial.try_events(first..first + 100, &data))?;
        let link = trial.graph("a")["links"]["b"].take();
        let [waiting, dropped] = ["waiting", "dropped"].map(|it| link[it].as_u64().unwrap() as usize);
        assert!(waiting + dropped >= n && waiting * 60 * KIB < limits::OUTBOX_BYTES, "{link}");
        all_of(n, waiting)
    });
}
