//! A run's page, and the list of runs.

use serde_json::json;

use super::{Browser, Console, sign_in};
use crate::harness::*;

fn open_run(browser: &Browser<'_>, console: &Console, id: &str) {
    browser.open(&console.page(&format!("runs/{id}")));
    browser.await_text(id);
}

fn asking(id: &str, approval: &str) -> String {
    format!("[[step]]\nid = '{id}'\nrun = 'std#echo'\napproval = {{ role = 'dev', {approval} }}\n")
}

/// Waits until the page has asked for the run twice more.
fn await_refreshes(browser: &Browser<'_>) {
    let count = || {
        browser.value("performance.getEntriesByType('resource').filter((it) => it.name.includes('api/runs/')).length")
    };
    browser.value("performance.clearResourceTimings()");
    wait_for("the page to refresh", || count().as_u64() >= Some(2));
}

#[test]
fn each_decision_is_for_the_step_on_the_page_and_says_what_came_of_it() {
    let fleet = TestFleet::of(&["a"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    let id = fleet.launch(&[asking("first", ""), asking("second", ""), asking("third", "")].concat());
    open_run(&browser, &console, &id);
    for step in ["first", "second"] {
        browser.await_text(&format!("Step {step} waits for"));
        browser.click("Approve");
        browser.await_text(&format!("Approved step {step}"));
    }
    browser.await_text("Step third waits for");
    browser.click("Deny");
    browser.fill("reason", "not now");
    browser.click("Deny");
    browser.await_text("Denied step third");
    has(&fleet.finish(&id)["error"], "dev denied it: not now");

    open_run(&browser, &console, &fleet.launch(&asking("own", "second_person = true")));
    browser.click("Approve");
    browser.await_text("asks for a second person");
    await_refreshes(&browser);
    assert!(browser.text().contains("asks for a second person"));

    let id = fleet.launch(&asking("both", "quorum = 2, input = { n = { type = 'int', max = 9 } }"));
    fleet.await_waiting(&id, "an answer");
    person(&fleet, "other", "dev")(&["answer", &id, "-pn=7"]).code(0).says("still waits");
    open_run(&browser, &console, &id);
    browser.await_text("so far other answered n = 7");
    browser.fill("n", "12");
    browser.click("Answer");
    browser.await_text("above the maximum of 9");
    await_refreshes(&browser);
    assert!(browser.text().contains("above the maximum of 9"));
    assert_eq!(browser.each("[name=n]", "value"), ["12"]);
    browser.fill("n", "8");
    browser.click("Answer");
    browser.await_text_in("#notice", "still waits");
    browser.await_text_in("#notice", "dev answered n = 8");
}

#[test]
fn the_route_shows_each_edit_and_only_allowed_edits_are_offered() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    let spare = note("extra", "a").replace("[[step]]", "[[spare]]");
    let steps = [
        note("done", "a"),
        note("ask", "a"),
        "approval.role = 'dev'\n".into(),
        note("drop", "a"),
        note("keep", "a"),
        spare,
    ];
    let manifest = |by: &str| {
        format!("reroute = {{ by = '{by}', hosts = '*', steps = ['done', 'ask', 'drop'] }}\n{}", steps.concat())
    };
    open_run(&browser, &console, &fleet.launch(&manifest("role:others")));
    browser.await_text("Step ask waits for");
    assert!(!browser.text().contains("Reroute"));

    let id = fleet.launch(&manifest("role:dev"));
    open_run(&browser, &console, &id);
    browser.await_text("It will run on a");
    browser.click("Reroute");
    browser.fill("on", "b");
    assert_eq!(browser.each("[name=step] option", "value"), ["ask", "drop"]);
    browser.click("Reroute");
    browser.await_text("It will run on b");
    for (verb, step, said) in
        [("remove", "drop", "edit: remove drop"), ("insert", "keep", "edit: insert extra before keep")]
    {
        browser.click("Reroute");
        browser.choose("verb", verb);
        browser.choose("step", step);
        browser.click("Reroute");
        browser.await_text(said);
    }
    browser.await_text_in("[data-box=drop]", "taken out by an edit");
    assert_eq!(browser.each("[data-box]", "dataset.box"), ["done", "ask", "drop", "extra", "keep", "End"]);
    browser.click("Approve");
    browser.await_text_in("[data-box=ask]", "ok on b");
    browser.await_text_in("[data-box=extra]", "ok on a");
    assert_eq!(fleet.read("b/data/log"), "ask ");
}

#[test]
fn each_box_says_how_its_step_went_on_each_host_and_a_parent_links_to_its_child() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    for host in ["a", "c"] {
        fleet.write(&format!("{host}/data/there"), "");
    }
    let steps = "
        [[step]]
        id = 'change'
        on = 'a'
        call = 'files.append:data/log'
        with.text = 'x'
        undo.call = 'files.read:data/missing'
        [[step]]
        id = 'some'
        on = '*'
        visit = 'all'
        call = 'files.read:data/there'
        on_failure = 'continue'
        [[step]]
        id = 'again'
        on = 'b'
        call = 'files.read:data/made'
        max_passes = 2
        on_failure.goto = 'make'
        next = 'last'
        [[step]]
        id = 'make'
        call = 'files.write:data/made'
        with.text = 'x'
        next = 'again'
        [[step]]
        id = 'last'
        call = 'files.read:data/missing'
    ";
    open_run(&browser, &console, fleet.run(steps, &[])["id"].as_str().unwrap());
    for (step, text) in
        [("change", "undo failed on a"), ("some", "failed on b"), ("some", "ok on a, c"), ("again", "ok on b")]
    {
        browser.await_text_in(&format!("[data-box={step}]"), text);
    }
    assert!(!browser.each("[data-box=again]", "textContent")[0].contains("failed"));

    fleet.write("child.toml", &format!("name = 'child'\n{}", asking("inner", "")));
    open_run(&browser, &console, &fleet.launch("[[step]]\nid = 'sub'\nworklet = 'child.toml'"));
    browser.await_text("It waits for child run");
    browser.click(&browser.each("main ol a", "textContent")[0]);
    browser.await_text("Step inner waits for");
}

#[test]
fn a_cancellation_says_what_came_of_it_and_a_run_in_doubt_is_resolved_and_run_again() {
    let fleet = TestFleet::of(&["a", "b"], GATE);
    let Some((console, browser)) = sign_in(&fleet) else { return };
    let [earlier, later] = [(); 2].map(|()| fleet.launch(&asking("ask", "")));
    open_run(&browser, &console, &earlier);
    open_run(&browser, &console, &later);
    browser.click("Cancel");
    browser.await_element("dialog[open]");
    browser.back();
    browser.await_text(&earlier);
    assert_eq!(browser.each("dialog", "open"), [""; 0]);

    browser.click("Cancel");
    fleet.wvm(&["approve", &earlier]).code(0);
    assert_eq!(fleet.finish(&earlier)["status"], "succeeded");
    browser.click("Cancel the run");
    browser.await_text("It had succeeded");
    open_run(&browser, &console, &later);
    browser.click("Cancel");
    browser.click("Cancel the run");
    browser.await_text("Cancelled.");

    let id = fleet.launch(&gate("b"));
    wait_for("the step to begin", || fleet.path("b/data/begun").exists());
    fleet.kill("b");
    browser.open(&console.page("runs?show=unfinished"));
    browser.await_text_in("tbody", "in doubt");
    open_run(&browser, &console, &id);
    browser.await_text("This run is in doubt");
    browser.click("Count it as failed");
    browser.click("Resolve");
    browser.await_text("a has taken the run over");
    browser.await_text("Ended: ");
    browser.click("Rerun");
    browser.click("Rerun");
    browser.await_text("Repeats");
    assert_eq!(fleet.runs()[0]["rerun"]["of"], json!(id));
}

#[test]
fn a_failed_run_is_found_among_many_by_its_status_its_host_its_time_or_part_of_its_name() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    let fails = "[[step]]\nid = 'look'\non = 'c'\ncall = 'files.read:data/missing'";
    fleet.write("odd.toml", &format!("name = 'the-odd-one'\n{}{fails}", note("pass", "b")));
    fleet.wvm(&["run", "odd.toml"]).code(1);
    for _ in 0..51 {
        fleet.launch(&note("one", "a"));
    }
    browser.open(&console.page("runs"));
    browser.await_text("Older");
    assert!(!browser.text().contains("the-odd-one"));
    browser.choose("show", "any failure");
    browser.click("Apply");
    browser.await_text("the-odd-one");
    for (filter, count) in
        [("show=failed", 1), ("host=b&since=1h", 1), ("name=odd", 1), ("host=b&show=running", 0), ("since=0s", 0)]
    {
        browser.open(&console.page("names"));
        browser.await_text("Query");
        browser.open(&console.page(&format!("runs?{filter}")));
        browser.await_text(if count == 0 { "No run matches" } else { "the-odd-one" });
        assert_eq!(browser.each("tbody tr", "tagName").len(), count, "{filter}");
    }
}

#[test]
fn a_programs_page_shows_the_steps_so_far_and_takes_the_answer_that_it_waits_for() {
    let Some(program) = crate::programs::routes() else { return };
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    let launched = fleet.wvm(&["run", &program, "-ptake=ask", "--detach", "--json"]).code(0).json();
    open_run(&browser, &console, launched["id"].as_str().unwrap());
    browser.await_text("Yet to be chosen");
    browser.await_text("Step how_many waits for");
    assert!(!browser.text().contains("It will run on"));
    browser.fill("number", "7");
    browser.click("Answer");
    browser.await_text("ok on b");
    browser.await_text("It returned");
    assert!(!browser.text().contains("Yet to be chosen"));
}
