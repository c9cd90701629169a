//! Older sources: syslog from the real `logger`, and lines in other forms.

use std::{
    io::Write as _,
    net::{TcpStream, UdpSocket},
    process::Command,
};

use serde_json::{Value, json};
use wvm::local::free_port;

use crate::harness::*;

#[test]
fn logger_drives_a_rule_through_syslog_in_both_forms_over_udp_and_tcp() {
    let (Some(logger), address) = (program(&["logger"]), free_port().unwrap()) else { return };
    let listener = |scheme| format!("[[listener]]\nlisten = \"{scheme}://{address}\"\nparse = \"syslog\"\n");
    let fleet = TestFleet::of(&["a"], &["udp", "tcp"].map(listener).concat());
    let when = "event.type == 'syslog' && event.data.severity == 'err' && event.data.app == 'api'";
    let rule = format!(
        "[[rule]]\nid = \"r\"\nfrom = \"events\"\nwhen = \"{when}\"\nkey = \"event.data.message\"\ndispatch = \".\""
    );
    fleet.write("gauge.toml", &format!("name = \"g\"\non = \"a\"\n{rule}"));
    fleet.write("worklet.toml", &format!("name = \"w\"\n{}", note("fired", "a")));
    fleet.wvm(&["apply", "gauge.toml"]).code(0);
    let log = |flags: &str, priority: &str| {
        let to = ["-n", "127.0.0.1", "-P", &address.port().to_string(), "-t", "api", "-p", priority, "--", flags];
        wvm(Command::new(&logger).args(flags.split(' ')).args(to)).code(0);
    };
    log("-d --rfc5424", "daemon.info");
    let forms = ["-d --rfc3164", "-d --rfc5424", "-T --rfc3164", "-T --rfc5424 --octet-count"];
    forms.iter().for_each(|flags| log(flags, "local3.err"));
    wait_for("four runs", || fleet.read("a/data/log") == "fired ".repeat(4));
    let mut messages: Vec<Value> = fleet.runs().iter().map(|run| run["cause"]["key"].clone()).collect();
    messages.sort_by_key(|message| forms.iter().position(|form| message == form));
    assert_eq!((messages, fleet.events("syslog").len()), (forms.map(Value::from).to_vec(), 5));
}

#[test]
fn lines_are_packaged_and_validated_and_what_cannot_be_read_is_a_dead_letter() {
    let forms = [
        ("parse = \"logfmt\"", "id=1 status=\"not ok\"\r\nwords\n"),
        ("parse = \"json\"", "\u{feff}{\"id\": \"2\", \"status\": \"not ok\"}\n\n{\"id\": 0}"),
        ("parse = { regex = '(?<id>\\d+): (?<status>.*)' }", "other\n3: not ok\n"),
        (
            "parse = \"syslog\"\nparse_message = \"logfmt\"",
            "404 not found\n<11>Oct  1 22:14:15 h api: id=4 status=\"not ok\"\n",
        ),
    ]
    .map(|(keys, text)| (free_port().unwrap(), keys, text));
    let listeners = forms.map(|(address, keys, _)| {
        format!("[[listener]]\nlisten = \"tcp://{address}\"\ntype = \"job\"\nschema = \"wvm:schema/job\"\n{keys}\n")
    });
    let fleet = TestFleet::of(&["a"], &listeners.concat());
    fleet.write("job/job.json", r#"{"required": ["id", "status"], "maxProperties": 2}"#);
    fleet.add_schema("job", "schema = \"job.json\"");
    let overlong = "x".repeat(200_000) + "\n";
    for (number, (address, _, text)) in (1..).zip(forms) {
        TcpStream::connect(address)
            .unwrap()
            .write_all([if number == 2 { &overlong } else { "" }, text].concat().as_bytes())
            .unwrap();
        let event = until("the event", || fleet.events("job").get(number - 1).cloned());
        assert_eq!(event["data"], json!({"id": number.to_string(), "status": "not ok"}));
    }
    assert_eq!(fleet.events("job")[3]["severity"], "err");
    wait_for("the dead letters", || {
        fleet.dead_letters().iter().map(|it| &it["reason"]).eq(["malformed", "malformed", "invalid", "malformed"])
    });
}

#[test]
fn a_component_packages_lines_in_order_and_one_that_spins_costs_one_event() {
    let (Some(module), address) = (build(&in_repository("agents/misbehave")), free_port().unwrap()) else { return };
    let listener =
        format!("[[listener]]\nlisten = \"udp://{address}\"\nschema = \"wvm:schema/job\"\nsenders = \"127.0.0.1\"");
    let fleet = TestFleet::of(&["a"], &listener);
    fleet.write("job/job.json", r#"{"properties": {"id": {"maximum": 9}}}"#);
    std::fs::copy(module, fleet.path("job/junctions.wasm")).unwrap();
    fleet.add_schema("job", "schema = \"job.json\"\npackage = \"#unpack\"");
    for (from, lines) in [("127.0.0.2:0", "0;stranger"), ("127.0.0.1:0", "1;ok\n2;spin\nnothing\nx;ok\n10;ok\n3;ok")] {
        UdpSocket::bind(from).unwrap().send_to(lines.as_bytes(), address).unwrap();
    }
    let taken = until("the events", || Some(fleet.events("line")).filter(|events| events.len() == 2));
    assert_eq!(
        [&taken[0]["data"], &taken[1]["data"]],
        [&json!({"id": 1, "status": "ok", "seen": 1}), &json!({"id": 3, "status": "ok", "seen": 2})]
    );
    assert!(fleet.dead_letters().iter().map(|it| &it["reason"]).eq(["processor", "processor", "invalid"]));

    fleet.write("open.toml", "name = \"h\"\n[[listener]]\nlisten = \"udp://0.0.0.0:5514\"");
    fleet.wvm(&["check", "open.toml"]).code(2).says("`senders`");
}
