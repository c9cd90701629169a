//! The live tail.

use serde_json::json;

use super::{MARKUP, sign_in};
use crate::{harness::*, incidents::BROKEN};

#[test]
fn a_tail_with_no_type_has_samples_and_keeps_what_is_open_while_more_come() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    fleet.apply(&format!("name = 'g'\non = '*'\n{}", BROKEN.replace("50ms", "1s")));
    fleet.await_samples("b");
    let await_more = || {
        let newest = || browser.each("tbody tr:first-child time", "title");
        let before = until("a row", || Some(newest()).filter(|it| !it.is_empty()));
        wait_for("another sample", || newest() != before);
    };
    browser.open(&console.page("events?when=!event.data.exists"));
    await_more();
    browser.open(&console.page("events?host=b"));
    fleet.emit("b", "hello", &json!({"text": MARKUP}));
    browser.click("onerror");
    await_more();
    await_more();
    assert_eq!(browser.each("details[open] :focus", "tagName"), ["SUMMARY"]);
    assert!(browser.each("details[open]", "textContent")[0].contains(MARKUP));
    assert!(browser.each("tbody td:nth-child(2)", "textContent").iter().all(|host| host == "b"));
    assert_eq!(browser.each("main img", "src"), [""; 0]);
}

#[test]
fn a_tail_that_is_broken_off_says_so_and_fills_in_what_it_can() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    browser.open(&console.page("events?type=hello"));
    browser.await_text("Listening");
    fleet.emit("b", "other", &json!("unwanted"));
    fleet.emit("b", "hello", &json!("before"));
    browser.await_text("before");

    // A browser freezes a tab that has been hidden for a while.
    browser.devtools("Page.setWebLifecycleState", json!({"state": "frozen"}));
    fleet.kill("a");
    fleet.emit("b", "hello", &json!("meanwhile"));
    browser.devtools("Page.setWebLifecycleState", json!({"state": "active"}));
    browser.await_text("The tail was broken off from");
    browser.await_text("meanwhile");
    fleet.emit("b", "hello", &json!("afterwards"));
    browser.await_text("afterwards");
    assert!(!browser.text().contains("unwanted"));
}
