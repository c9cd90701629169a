//! Alertmanager, syslog and CloudEvents, as their senders really speak.

use std::{
    io::{Read as _, Write as _},
    net::{TcpStream, UdpSocket},
    process::{Command, Stdio},
};

use rustix::process::Signal;
use serde_json::{Value, json};
use wvm::local::free_port;
use wvm_fleet::clock;
use wvm_types::{Span, limits};

use crate::{harness::*, servers::alertmanager};

const RECOVERING: &str =
    "name = 'g'\non = '*'\nrule = [{ id = 'r', from = 'alerts', emit = 'ill', on_recovery = { emit = 'well' } }]";

#[test]
fn an_alert_that_flaps_between_two_notifications_of_alertmanager_recovers() {
    let fleet = TestFleet::of(&["a"], "");
    let Some((_alertmanager, api)) = alertmanager(&fleet, "a", "6s", "1h") else { return };
    fleet.apply(RECOVERING);
    let post = |starts, ends| {
        let alerts = json!([{"labels": {"alertname": "Down"}, "startsAt": starts, "endsAt": ends}]).to_string();
        wait_for("Alertmanager to take it", || {
            http(api, "POST /api/v2/alerts", "Content-Type: application/json\r\n", &alerts)
                .is_some_and(|it| it.0 == 200)
        });
    };
    let now = clock::now();
    let [first, cleared, second, cleared_again] = [40, 30, 20, 10].map(|ago| now - Span::seconds(ago));
    post(first, now + Span::minutes(60));
    wait_for("the rule to fire", || !fleet.events("ill").is_empty());
    post(first, cleared);
    post(second, now + Span::minutes(60));
    post(second, cleared_again);
    wait_for("the recovery", || !fleet.events("well").is_empty());
    let alerts = fleet.events("wvm.alert");
    assert_eq!(alerts.iter().find(|it| it["data"]["status"] == "resolved").unwrap()["data"]["startsAt"], json!(second));
    assert_eq!(fleet.gauge_on("a").unwrap()["rules"]["r"]["tripped"], 0);
}

#[test]
fn a_later_resolved_reaches_the_host_that_has_the_episode() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    fleet.apply(RECOVERING);
    for (name, fired_at, resolved_at) in [("one", "a", "b"), ("two", "b", "c"), ("three", "c", "a")] {
        for (host, status, second) in [(fired_at, "firing", 0), (resolved_at, "resolved", 4)] {
            let alert =
                json!({"status": status, "fingerprint": name, "startsAt": format!("2030-01-01T00:00:0{second}Z")});
            assert_eq!(fleet.ingest(host, "POST /v1/alerts", &json!({"alerts": [alert]})), 200);
        }
    }
    wait_for("three recoveries", || fleet.events("well").len() == 3);
}

#[test]
fn each_message_of_pythons_syslog_handler_is_one_event_at_once() {
    let (Some(python), address) = (program(&["python3"]), free_port().unwrap()) else { return };
    let fleet = TestFleet::of(&["a"], &format!("[[listener]]\nlisten = 'tcp://{address}'\nparse = 'syslog'"));
    let script = format!(
        "import logging, logging.handlers, socket, sys
logging.root.addHandler(logging.handlers.SysLogHandler(('127.0.0.1', {}), socktype=socket.SOCK_STREAM))
for text in ['failed\\n  at main', 'second', 'third\\n<4> more']: logging.error(text)
sys.stdin.read()",
        address.port()
    );
    let _open = Guard(Command::new(python).args(["-c", &script]).stdin(Stdio::piped()).spawn().unwrap());
    let events = until("three events", || Some(fleet.events("syslog")).filter(|events| events.len() == 3));
    let messages = Vec::from_iter(events.iter().map(|event| event["data"]["message"].clone()));
    assert_eq!(messages, ["failed\n  at main", "second", "third\n<4> more"]);
}

/// Begins a request to a host's ingest listener.
fn begin_post(fleet: &TestFleet, path: &str, headers: &[u8], length: usize) -> TcpStream {
    let host = fleet.host("a");
    let mut stream = TcpStream::connect(host.ingest.trim_start_matches("http://")).unwrap();
    let head =
        format!("POST {path} HTTP/1.0\r\nAuthorization: Bearer {}\r\nContent-Length: {length}\r\n", host.ingest_token);
    stream.write_all(&[head.as_bytes(), headers, b"\r\n"].concat()).unwrap();
    stream
}

#[test]
fn a_binary_cloudevent_keeps_its_bytes_and_its_unencoded_headers() {
    let fleet = TestFleet::of(&["a"], "");
    let subjects: [&[u8]; 3] = [b"caf\xe9", "café".as_bytes(), b"caf%C3%A9"];
    for (id, subject) in subjects.into_iter().enumerate() {
        let attributes = format!("ce-specversion: 1.0\r\nce-id: {id}\r\nce-source: s\r\nce-type: t\r\nce-subject: ");
        let mut stream = begin_post(&fleet, "/v1/events", &[attributes.as_bytes(), subject, b"\r\n"].concat(), 2);
        let mut answer = String::new();
        stream.write_all(b"\xff\x00").and_then(|()| stream.read_to_string(&mut answer)).unwrap();
        assert!(answer.contains(" 200 "), "{answer}");
    }
    let read = Value::from_iter(fleet.events("t").iter().map(|event| json!([event["subject"], event["data_base64"]])));
    assert_eq!(read, json!(vec![["café", "/wA="]; 3]));
}

#[test]
fn alerts_are_taken_while_events_are_shed() {
    let fleet = TestFleet::of(&["a"], "");
    let event = json!({"specversion": "1.0", "id": "1", "source": "s", "type": "t", "data": "x".repeat(30_000)});
    let mut unfinished = Vec::new();
    wait_for("events to be shed", || {
        let mut stream = begin_post(&fleet, "/v1/events", b"", limits::INGEST_BYTES);
        stream.write_all(&vec![b' '; limits::INGEST_BYTES - 1]).unwrap();
        unfinished.push(stream);
        fleet.ingest("a", "POST /v1/events", &event) == 503
    });
    let alert = json!({"labels": {"name": "x"}, "annotations": {"text": "x".repeat(30_000)}});
    assert_eq!(fleet.ingest("a", "POST /v1/alerts", &json!({"alerts": [alert]})), 200);
}

#[test]
fn datagrams_that_the_kernel_drops_while_the_daemon_is_behind_are_counted() {
    const SENT: usize = 3000;
    let (address, metrics) = (free_port().unwrap(), free_port().unwrap());
    let file = format!("[telemetry]\nlisten = '{metrics}'\n[[listener]]\nlisten = 'udp://{address}'");
    let fleet = TestFleet::of(&["a"], &file);
    let dropped = || {
        let series = format!("wvm_listener_dropped_total{{listener=\"udp://{address}\"}} ");
        let text = http(metrics, "GET /metrics", "", "")?.1;
        text.lines().find_map(|line| line.strip_prefix(&series)?.parse::<usize>().ok())
    };
    wait_for("a count of zero", || dropped() == Some(0));

    signal(fleet.host("a").pid, Signal::STOP);
    let sender = UdpSocket::bind("127.0.0.1:0").unwrap();
    for number in 0..SENT {
        sender.send_to(format!("{number:2000}").as_bytes(), address).unwrap();
    }
    signal(fleet.host("a").pid, Signal::CONT);

    let lost = until("the drops", || dropped().filter(|count| *count > 0));
    wait_for("each datagram to be an event or a drop", || fleet.events("line").len() + lost == SENT);
    fleet.wvm(&["doctor"]).code(1).says(&format!("{lost} datagrams for udp://{address} were dropped"));
}
