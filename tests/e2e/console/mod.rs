//! The console, in a real browser.

mod browser;
mod events;
mod gauges;
mod launching;
mod overview;
mod runs;

use std::{
    io::{Read as _, Write as _},
    net::TcpStream,
};

use serde_json::{Value, json};

use self::browser::Browser;
use crate::harness::*;

const MARKUP: &str = "<img src=x onerror=alert(1)><b>bold</b>";

struct Console {
    follower: Follower,
    /// With its token.
    link: String,
    origin: String,
}

impl Console {
    fn start(fleet: &TestFleet, args: &[&str]) -> Self {
        let args = [&["console", "--port=0", "--no-open", "--json"], args].concat();
        let mut follower = Follower::spawn(fleet, "console.log", &args);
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

/// A console that talks to the fleet's first host for as long as that answers, and a browser that is signed in to it.
fn sign_in(fleet: &TestFleet) -> Option<(Console, Browser<'_>)> {
    let browser = Browser::start(fleet)?;
    let console = Console::start(fleet, &[]);
    browser.open(&console.link);
    browser.await_text("hosts answer");
    Some((console, browser))
}

#[test]
fn every_page_fits_a_phone_and_shows_a_mistake_in_plain_words() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let Some((console, browser)) = sign_in(&fleet) else { return };
    fleet.write_failing();
    fleet.write("b/data/broken", "");
    fleet.apply(&format!(
        "name = 'g'\non = '*'\n{}rule = [{{ id = 'r', from = 'p', when = 'event.data.exists', dispatch = 'fails' }}]",
        crate::incidents::BROKEN
    ));
    let incident = fleet.await_incident("fails", |it| it["needs_person"] == true);
    fleet.wvm(&["bind", "/services/db/primary", "/hosts/a"]).code(0);
    for (page, text) in [
        ("", "1 thing needs you"),
        ("incidents", "1 in need of a person"),
        (&format!("incidents/{}", incident["id"].as_str().unwrap()), "Needs a person"),
        ("runs", "by rule g/r"),
        (&format!("runs/{}", incident["runs"][0].as_str().unwrap()), "What caused it"),
        ("gauges", "tripped"),
        ("gauges/g", "Last run"),
        ("events", "g.p"),
        ("names", "fleet=test"),
        ("names?query=/services/...", "/services/db/primary → /hosts/a"),
        ("names?query=fleet%3Dtest", "/hosts/b"),
        ("launch", "Dry run"),
    ] {
        browser.open(&console.page(page));
        browser.await_text(text);
        assert!(!browser.overflows_a_phone(), "{page}");
        assert!(!browser.text().contains('`'), "{page}");
    }
    assert_eq!(browser.errors(), json!([]));

    let why = fleet.wvm(&["ls", "/services/nope/*"]).stderr.trim().trim_start_matches("error: ").replace('`', "");
    for (page, text) in [
        ("names?query=/services/nope/*", why.as_str()),
        ("runs?name=+", "by rule g/r"),
        ("runs?since=soon", "Since: write how long ago"),
        ("incidents?host=a+b", "Host: "),
        ("runs/nonsense", "This cannot be shown"),
        ("gauges/h", "there is no gauge h"),
        ("events?host=c", "the fleet has no host called c"),
    ] {
        browser.open(&console.page(page));
        browser.await_text(text);
        assert!(!browser.text().contains('`') && !browser.text().contains("deserialize"), "{page}");
    }
}

#[test]
fn the_console_answers_only_its_own_page_and_each_link_works_once() {
    let fleet = TestFleet::of(&["a"], "");
    let mut console = Console::start(&fleet, &[]);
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
    let use_link = |link: &str| ask("POST /session", &address, "", json!({"token": link.split_once('=').unwrap().1}));
    assert_eq!(ask("GET /api/v1/hosts", &address, "", Value::Null).0, 401);
    assert_eq!(use_link("token=guess").0, 401);
    let session: Value = serde_json::from_str(&use_link(&console.link).1).unwrap();
    assert_eq!(use_link(&console.link).0, 401);
    assert_eq!(use_link(&Console::next_link(&mut console.follower)).0, 200);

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
