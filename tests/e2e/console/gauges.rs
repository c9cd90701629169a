//! A gauge's page.

use rustix::process::Signal;

use super::sign_in;
use crate::{harness::*, incidents::BROKEN};

#[test]
fn a_plot_has_the_field_that_a_rule_reads_the_series_in_trouble_and_a_gap() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    fleet.apply(
        r#"name = 'g'
        on = 'b'
        probe = [{ id = 'p', call = 'host.metrics', every = '300ms' }]
        rule = [{ id = 'r', from = 'p', when = "event.data.disks['/'].used_percent > 100.5", emit = 'full' }]"#,
    );
    browser.open(&console.page("gauges/g"));
    browser.await_text("p disks['/'].used_percent");
    browser.await_text_in(".plot", "threshold 100.5");
    fleet.await_samples("b");
    signal(fleet.host("b").pid, Signal::STOP);
    browser.await_text_in(".badge.c0", " ago");
    signal(fleet.host("b").pid, Signal::CONT);
    wait_for("a broken line", || browser.each(".series", "getAttribute('d')")[0].matches('M').count() > 1);

    fleet.apply(
        "name = 'many'
        on = 'a'
        stream = [{ id = 's', from = 'events', when = 'event.type == \"depth\"', key = 'event.data.key', window = '5m', every = '1s', aggregate.n = 'last(event.data.n)' }]
        rule = [{ id = 'r', from = 's', when = 'event.data.n < 2.0', emit = 'low' }]",
    );
    for (key, depth) in ('a'..='i').zip([5, 6, 7, 8, 9, 10, 11, 12, 1]) {
        fleet.emit("a", "depth", &serde_json::json!({"key": format!("queue-{key}"), "n": depth}));
    }
    browser.open(&console.page("gauges/many"));
    browser.await_text("3 more");
    browser.await_text_in(".badge.c0", "queue-i: 1");
}

#[test]
fn the_last_run_of_a_rule_is_the_latest_on_any_host() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    let rule = "rule = [{ id = 'r', from = 'p', when = 'event.data.exists', dispatch = 'note', params.text = 'x' }]";
    fleet.apply(&format!("name = 'g'\non = '*'\n{BROKEN}{rule}"));
    browser.open(&console.page("gauges/g"));
    for (count, host) in [(1, "a"), (2, "c"), (3, "b")] {
        fleet.write(&format!("{host}/data/broken"), "");
        let latest = until("the repair", || Some(fleet.runs()).filter(|runs| runs.len() == count)).remove(0);
        browser.await_element(&format!("p > a[href$='{}']", latest["id"].as_str().unwrap()));
    }
}
