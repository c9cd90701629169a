//! Launching from the console.

use serde_json::json;

use super::{MARKUP, sign_in};
use crate::harness::*;

#[test]
fn a_run_is_launched_watched_approved_and_read() {
    let fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let last = "[[step]]\nid = \"greet\"\ncall = \"files.write:data/greeting\"\nwith = { text = \"${ params.text }\" }\n\
                approval = { role = \"dev\", message = \"Shall it greet?\" }\n\
                [[step]]\nid = \"read\"\ncall = \"files.read:data/greeting\"";
    let params = "params = { text = { type = \"string\" } }";
    fleet.write("walk/worklet.toml", &format!("name = \"walk\"\n{params}\n{}{}{last}", gate("b"), note("one", "c")));
    let Some((console, browser)) = sign_in(&fleet) else { return };
    browser.await_text("No gauge is watching yet");

    browser.click("Launch");
    browser.fill("text", MARKUP);
    browser.click("Dry run");
    browser.await_text("Ended: succeeded");
    assert!(!fleet.path("b/data/begun").exists());
    browser.click("Launch for real");
    browser.await_text("gate on b");

    browser.click("Overview");
    browser.await_element(".traveller[data-at=b]");
    fleet.write("b/data/go", "");
    browser.await_element(".traveller[data-at=c]");
    browser.await_text("1 thing needs you");
    browser.open(&console.page(&format!("runs/{}", fleet.runs()[0]["id"].as_str().unwrap())));
    browser.await_text("Shall it greet?");
    browser.click("Approve");
    browser.await_text("Ended: succeeded");
    browser.click("read on c");
    for text in [&format!("\"text\": \"{MARKUP}\""), "files.read:data/greeting", "Signed by c, and verified here"] {
        browser.await_text(text);
    }
    assert_eq!(fleet.read("c/data/greeting"), MARKUP);
    assert_eq!(browser.value("document.querySelectorAll('main img, main b').length"), 0);
    assert!(!browser.overflows_a_phone());
    assert_eq!(browser.errors(), json!([]));
}

#[test]
fn a_launch_has_the_values_of_wvm_run_and_is_made_once_although_its_answer_is_lost() {
    let fleet = TestFleet::of(&["a"], "");
    let params = r#"
        [params]
        zone = { type = "string", default = "east" }
        lines = { type = "string", default = "one\r\ntwo\n" }
        big = { type = "int", default = 9007199254740993 }
        typed = { type = "int" }
        alpha = { type = "bool", default = true }
    "#;
    fleet.write("w/worklet.toml", &format!("name = 'w'\n{params}\n{}", note("one", "a")));
    fleet.write("operator/profile.toml", "[params]\nzone = 'west'");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    browser.open(&console.page("launch"));
    browser.fill("typed", "9007199254740995");
    assert_eq!(browser.each("main form [name]", "name"), ["zone", "lines", "big", "typed", "alpha"]);

    let lose_one_answer = "window.fetch = ((real) => async (path, request) => {
        const answer = await real(path, request);
        if (path !== 'api/runs') return answer;
        window.fetch = real;
        throw new TypeError('lost');
    })(window.fetch.bind(window))";
    browser.value(lose_one_answer);
    browser.click("Launch");
    browser.await_text("may have been done");
    browser.click("Launch");
    browser.await_text("Ended: succeeded");
    browser.await_text("\"big\": 9007199254740993");
    let [launched] = &fleet.runs()[..] else { panic!("there is not just one run") };
    let by_command = fleet.wvm(&["run", "w", "-ptyped=9007199254740995", "--json"]).json();
    assert_eq!(launched["params"], by_command["params"]);
    assert_eq!(launched["params"]["zone"], "west");
}
