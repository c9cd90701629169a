//! The console, in a real browser.

use std::{
    io::{Read as _, Write as _},
    net::TcpStream,
};

use serde_json::{Value, json};

use crate::{browser::Browser, harness::*};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";

struct Console {
    follower: Follower,
    /// With its token.
    link: String,
    origin: String,
}

impl Console {
    fn start(fleet: &TestFleet) -> Self {
        let mut follower =
            Follower::spawn(fleet, "console.log", &["console", "--port=0", "--no-open", "--json", "--via", "a"]);
        let link = Self::next_link(&mut follower);
        Self { origin: link.split_once("/#").unwrap().0.into(), link, follower }
    }

    fn next_link(follower: &mut Follower) -> String {
        serde_json::from_str::<Value>(&follower.line()).unwrap()["url"].as_str().unwrap().into()
    }

    fn page(&self, path: &str) -> String {
        format!("{}/#/{path}", self.origin)
    }
}

#[test]
fn a_run_is_launched_watched_approved_and_read() {
    let fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let Some(browser) = Browser::start(&fleet) else { return };
    let last = "[[step]]\nid = \"greet\"\ncall = \"files.write:data/greeting\"\nwith = { text = \"${ params.text }\" }\n\
                approval = { role = \"dev\", message = \"Shall it greet?\" }\n\
                [[step]]\nid = \"read\"\ncall = \"files.read:data/greeting\"";
    let params = "params = { text = { type = \"string\" } }";
    fleet.write("walk/worklet.toml", &format!("name = \"walk\"\n{params}\n{}{}{last}", gate("b"), note("one", "c")));
    let console = Console::start(&fleet);
    browser.open(&console.link);
    browser.await_text("All is well");

    browser.click("Launch");
    browser.fill("text", MARKUP);
    browser.click("Dry run");
    browser.await_text("Ended: succeeded");
    assert!(!fleet.path("b/data/begun").exists());
    browser.open(&console.page("launch"));
    browser.fill("text", MARKUP);
    browser.click("Launch");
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
fn runs_are_rerouted_answered_denied_and_cancelled_and_a_gauge_is_silenced() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some(browser) = Browser::start(&fleet) else { return };
    let console = Console::start(&fleet);
    browser.open(&console.link);
    browser.await_text("All is well");
    let ask = "reroute = { by = [\"role:dev\"], hosts = \"*\", steps = [\"two\"] }\n[[step]]\nid = \"ask\"\nrun = \"std#echo\"\n\
               with = { n = \"${ input.n }\" }\napproval = { role = \"dev\", input = { n = { type = \"int\" } } }\n";
    let open_one = || {
        let id = fleet.launch(&format!("{ask}{}", note("two", "a")));
        browser.open(&console.page(&format!("runs/{id}")));
        browser.await_text(&id);
        browser.await_text("Step ask waits for");
        id
    };
    let id = open_one();
    browser.click("Reroute");
    browser.fill("step", "two");
    browser.fill("on", "b");
    browser.click("Reroute");
    browser.await_text("Rerouted.");
    browser.fill("n", "7");
    browser.click("Answer");
    let run = fleet.finish(&id);
    assert_eq!(trail(&run).last().unwrap(), "two@b ok");
    assert!(run["trail"].as_array().unwrap().iter().any(|it| it["output"] == json!({"n": 7})));

    let id = open_one();
    browser.click("Deny");
    browser.fill("reason", "not now");
    browser.click("Deny");
    has(&fleet.finish(&id)["error"], "dev denied it: not now");
    let id = open_one();
    browser.click("Cancel");
    browser.click("Cancel the run");
    assert_eq!(fleet.finish(&id)["status"], "cancelled");

    let rule = "rule = [{ id = \"hot\", from = \"p\", when = \"event.data.load1 > 1000.0\", dispatch = \"note\", params = { text = \"x\" } }]";
    fleet.apply(&format!(
        "name = \"g\"\non = \"*\"\nprobe = [{{ id = \"p\", call = \"host.metrics\", every = \"500ms\" }}]\n{rule}"
    ));
    browser.open(&console.page("gauges/g"));
    browser.click("Silence");
    browser.click("Silence");
    browser.await_text("Every rule is silenced");
    fleet.wvm(&["gauges"]).says("silenced");

    browser.open(&console.page("events?type=hello"));
    browser.await_text("Listening");
    ["other", "hello"]
        .iter()
        .for_each(|kind| fleet.emit("b", kind, &json!({"kind": kind, "text": MARKUP, "wide": "x".repeat(200)})));
    browser.await_text(MARKUP);
    assert_eq!(browser.value("document.querySelectorAll('main tbody tr, main img').length"), 1);
    for (page, text) in [
        ("", "hosts up"),
        ("runs", "cancelled"),
        ("gauges", "silenced"),
        ("gauges/g", "load1"),
        ("events", "hello"),
        ("names", "hosts"),
        ("launch", "Dry run"),
    ] {
        browser.open(&console.page(page));
        browser.await_text(text);
        assert!(!browser.overflows_a_phone(), "{page}");
    }
    assert_eq!(browser.errors(), json!([]));
}

#[test]
fn the_console_answers_only_its_own_page_and_each_link_works_once() {
    let fleet = TestFleet::of(&["a"], "");
    let mut console = Console::start(&fleet);
    let address = console.origin.trim_start_matches("http://").to_owned();
    let ask = |line: &str, host: &str, header: &str, body: Value| {
        let (mut stream, mut answer, body) = (TcpStream::connect(&address).unwrap(), String::new(), body.to_string());
        let head = format!(
            "{line} HTTP/1.0\r\nHost: {host}\r\nContent-Type: application/json\r\n{header}Content-Length: {}",
            body.len()
        );
        stream
            .write_all(format!("{head}\r\n\r\n{body}").as_bytes())
            .and_then(|()| stream.read_to_string(&mut answer))
            .unwrap();
        (answer[9..12].parse::<u16>().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    };
    let sign_in = |link: &str| ask("POST /session", &address, "", json!({"token": link.split_once('=').unwrap().1}));
    assert_eq!(ask("GET /api/v1/hosts", &address, "", Value::Null).0, 401);
    assert_eq!(sign_in("token=guess").0, 401);
    let session: Value = serde_json::from_str(&sign_in(&console.link).1).unwrap();
    assert_eq!(sign_in(&console.link).0, 401);
    assert_eq!(sign_in(&Console::next_link(&mut console.follower)).0, 200);

    let bearer = format!("Authorization: Bearer {}\r\n", session["session"].as_str().unwrap());
    assert_eq!(ask("GET /api/v1/hosts", &address, &bearer, Value::Null).0, 200);
    assert_eq!(ask("GET /api/v1/hosts", &address.replace("127.0.0.1", "rebound.example"), &bearer, Value::Null).0, 403);
    assert_eq!(
        ask("GET /api/v1/hosts", &address, &format!("{bearer}Origin: http://other.example\r\n"), Value::Null).0,
        403
    );
    assert_eq!(ask("POST /api/v1/invitations", &address, &bearer, json!({})).0, 405);
    let elsewhere = json!({"path": in_repository("agents/examples/tour"), "params": {}, "dry_run": false});
    assert!(ask("POST /api/runs", &address, &bearer, elsewhere).1.contains("not started with that worklet"));
}
