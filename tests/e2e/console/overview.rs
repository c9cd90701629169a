//! What the overview says during outages.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;
use wvm::local::free_port;

use super::{Browser, Console, sign_in};
use crate::{
    harness::*,
    incidents::BROKEN,
    namespaces::{address, network},
    servers::{alertmanager, serve},
};

fn await_headline(browser: &Browser<'_>, text: &str) {
    browser.await_text_in("h1", text);
}

fn await_host(browser: &Browser<'_>, host: &str, state: &str) {
    browser.await_element(&format!(".host[title='{host}: {state}']"));
}

/// A gauge that trips where `data/broken` is, and does nothing but say so.
fn watch(fleet: &TestFleet) {
    let rule = "rule = [{ id = 'r', from = 'p', when = 'event.data.exists', emit = 'broken' }]";
    fleet.apply(&format!("name = 'g'\non = '*'\n{BROKEN}{rule}"));
}

#[test]
fn the_host_of_a_scrape_or_an_alert_is_named_and_marked_and_a_silence_for_it_holds() {
    let Some(exporter) = program(&["prometheus-node-exporter", "node_exporter"]) else { return };
    let mut fleet = TestFleet::empty();
    let report = |fleet: &TestFleet, host: &str, code: u8| {
        let written = fleet.write(&format!("{host}/next"), &format!("job_exit_code {code}\n"));
        std::fs::rename(written, fleet.path(&format!("{host}/jobs.prom"))).unwrap();
    };
    let _exporters = ["a", "b", "c"].map(|host| {
        let address = free_port().unwrap();
        fleet.add(host, "fleet=test", &format!("[adapters.http.endpoints]\nexporter = 'http://{address}/metrics'"));
        report(&fleet, host, 0);
        let mut command = Command::new(&exporter);
        command.args([
            "--collector.disable-defaults",
            "--collector.textfile",
            &format!("--web.listen-address={address}"),
        ]);
        serve(command.arg("--collector.textfile.directory").arg(fleet.path(host)), address)
    });
    fleet.start_all();
    let Some((_alertmanager, api)) = alertmanager(&fleet, "a", "200ms", "1h") else { return };
    let Some((console, browser)) = sign_in(&fleet) else { return };
    fleet.apply(
        "name = 'jobs'\non = '*'
        probe = [{ id = 'p', call = 'http.scrape:exporter', with.metrics = 'job_exit_code', every = '200ms' }]
        rule = [{ id = 'r', from = 'p', when = 'event.data.job_exit_code != 0.0', dispatch = 'note', params.text = '${ event.host }' }]",
    );
    fleet.apply("name = 'alerts'\non = '*'\nrule = [{ id = 'r', from = 'alerts', emit = 'alerted' }]");
    await_headline(&browser, "All is well");

    report(&fleet, "b", 1);
    await_headline(&browser, "Something is broken");
    await_host(&browser, "b", "in trouble");
    let alert = json!([{"labels": {"alertname": "DiskFull", "instance": "c:9100"}}]).to_string();
    wait_for("Alertmanager to take it", || {
        http(api, "POST /api/v2/alerts", "Content-Type: application/json\r\n", &alert).is_some_and(|it| it.0 == 200)
    });
    await_host(&browser, "c", "in trouble");
    await_host(&browser, "a", "up");
    browser.await_text("DiskFull");
    assert!(!browser.text().contains("{}"));

    browser.open(&console.page("gauges/jobs"));
    browser.click("Silence");
    browser.fill("key", "a");
    assert_eq!(browser.each("dialog [name=host] option", "value"), ["", "a", "b", "c"]);
    assert!(!browser.each("dialog datalist option", "value").is_empty());
    browser.click("Silence");
    browser.await_text("Every rule is silenced on a until");
    report(&fleet, "a", 1);
    browser.click("Overview");
    browser.await_text("held by a silence of dev until");
    assert_eq!(fleet.read("a/data/log"), "b ");
}

#[test]
fn a_spent_budget_a_probe_that_is_off_and_changes_that_remain_are_shown_until_they_end() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    watch(&fleet);
    await_headline(&browser, "All is well");
    fleet.wvm(&["probes", "deactivate", "g/p", "--host", "b"]).code(0);
    await_headline(&browser, "Not all is looked after");
    browser.await_text("probe p is turned off on b, until someone turns it on");

    let rule = "rule = [{ id = 'r', from = 'events', when = 'event.type == \"hot\"', budget = '1/1d', emit = 'cool' }]";
    fleet.apply(&format!("name = 'heat'\non = 'a'\n{rule}"));
    for _ in 0..2 {
        fleet.emit("a", "hot", &json!({}));
    }
    await_headline(&browser, "1 thing needs you");
    browser.await_text("the budget of 1/1d is spent until");
    let budget = fleet.await_incident("budget", |it| it["needs_person"] == true);
    browser.open(&console.page(&format!("incidents/{}", budget["id"].as_str().unwrap())));
    browser.click("Acknowledge");
    browser.fill("note", "mine");
    browser.click("Acknowledge");
    browser.await_text("dev acknowledged it: mine");

    let fails = "[[step]]\nid = 'look'\ncall = 'files.read:data/missing'";
    let cannot_undo = note("change", "b") + "undo.call = 'files.read:data/missing'\n";
    fleet.run(&(cannot_undo + fails), &["--via", "b"]);
    fleet.await_incident("left changes", |it| it["needs_person"] == true);
    for _ in 0..26 {
        fleet.launch(&note("later", "a"));
    }
    fleet.kill("b");
    browser.click("Overview");
    await_host(&browser, "b", "down");
    await_headline(&browser, "1 thing needs you");
    browser.await_text("has left changes behind");
}

#[test]
fn a_host_that_hangs_is_in_doubt_before_it_is_down_even_if_the_console_talks_to_it() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let Some((_console, browser)) = sign_in(&fleet) else { return };
    watch(&fleet);
    await_headline(&browser, "All is well");
    signal(fleet.host("c").pid, Signal::STOP);
    await_host(&browser, "c", "not answering");
    browser.await_text("2 / 3");
    signal(fleet.host("c").pid, Signal::CONT);
    await_headline(&browser, "All is well");

    signal(fleet.host("a").pid, Signal::STOP);
    await_headline(&browser, "The fleet's condition is not known");
    browser.await_text("No answer from a");
    await_host(&browser, "b", "up");
    signal(fleet.host("a").pid, Signal::CONT);
}

#[test]
fn each_side_of_a_partition_says_what_it_cannot_see() {
    const HOSTS: [&str; 3] = ["a", "b", "c"];
    let Some((_hub, nets)) = network(HOSTS.len()) else { return };
    let mut fleet = TestFleet::empty();
    for (index, host) in HOSTS.into_iter().enumerate() {
        fleet.add(host, "fleet=test", "");
        fleet.readdress(host, &format!("{}:7400", address(index)));
    }
    for (host, net) in HOSTS.into_iter().zip(&nets) {
        fleet.start_under(host, &net.wrapper());
    }
    let Some((_console, browser)) = sign_in(&fleet) else { return };
    browser.await_text("3 / 3");
    watch(&fleet);
    await_headline(&browser, "All is well");

    nets[2].shell(&format!("nft add rule chaos input ip saddr {{ {}, {} }} drop", address(0), address(1)));
    fleet.write("c/data/broken", "");
    browser.await_text("No answer from c");
    await_host(&browser, "c", "down");
    await_headline(&browser, "Something is broken");

    let cut_off = Console::start(&fleet, &["--via", &fleet.host("c").address]);
    browser.open(&cut_off.link);
    browser.await_text("No answer from a, b");
    await_host(&browser, "c", "in trouble");

    nets[2].shell("nft flush chain chaos input");
    std::fs::remove_file(fleet.path("c/data/broken")).unwrap();
    await_headline(&browser, "All is well");
}
