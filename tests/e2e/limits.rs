//! Limits, tried at their edge and far past it, with a cap on the memory and the processor time of what meets them.

use std::process::Command;

use serde_json::{Value, json};
use wvm_types::limits::{self, KIB};

use crate::harness::*;

/// Going over either ends the process, and so fails the test.
const CAPPED: &str = "prlimit --data=1073741824 --cpu=120";

/// What it is, its limit, a size far past that, and how to write a file of some size.
type FileCase = (&'static str, usize, usize, fn(usize) -> String);

fn each(count: usize, between: &str, item: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..count).map(item)).join(between)
}

fn x(count: usize) -> String {
    "x".repeat(count)
}

fn worklet(top: &str, step: &str) -> String {
    format!("name = \"w\"\n{top}\n[[step]]\nid = \"s\"\ncall = \"host.facts\"\n{step}\n")
}

fn guard(condition: String) -> String {
    worklet("", &format!("if = \"{condition}\""))
}

fn rule(more: &str) -> String {
    format!("name = \"g\"\non = \"*\"\n[[rule]]\nid = \"r\"\nfrom = \"events\"\nemit = \"e\"\n{more}\n")
}

fn stream(more: &str) -> String {
    rule(&format!("[[stream]]\nid = \"s\"\nfrom = \"events\"\n{more}"))
}

const FILES: &[FileCase] = &[
    ("1 MiB", limits::FILE_BYTES, 100 << 20, |n| worklet("", "") + &"#".repeat(n - worklet("", "").len())),
    ("63", limits::NAME_BYTES, 500_000, |n| worklet("", "").replace("\"w\"", &format!("\"{}\"", x(n)))),
    ("1 KiB", limits::CAPABILITY_BYTES, 500_000, |n| {
        worklet("", "").replace("host.facts", &format!("files.read:d/{}", x(n - 13)))
    }),
    ("2 KiB", limits::EXPRESSION_BYTES, 500_000, |n| guard(format!("'{}' == ''", x(n - 8)))),
    ("32", 30, 1000, |n| guard(format!("{}{} == []", "[".repeat(n), "]".repeat(n)))),
    ("2000", limits::STEPS, 20_000, |n| {
        worklet("", &each(n - 1, "\n", |it| format!("[[step]]\nid = \"s{it}\"\ncall = \"host.facts\"")))
    }),
    ("1000", limits::ATTEMPTS as usize, 1 << 31, |n| worklet("", &format!("jacket.retry.attempts = {n}"))),
    ("32", limits::QUORUM, 1 << 31, |n| worklet("", &format!("approval = {{ role = \"r\", quorum = {n} }}"))),
    ("64", limits::CHILDREN, 20_000, |n| {
        let children = each(n, ",", |it| format!("{{ id = \"c{it}\", worklet = \"child.toml\" }}"));
        worklet("", "").replace("call = \"host.facts\"", &format!("children = [{children}]"))
    }),
    ("256", limits::EDITS, 1 << 31, |n| worklet(&format!("[reroute]\nby = [\"role:r\"]\nmax_edits = {n}"), "")),
    ("3660", 3660, 1_000_000, |n| worklet(&format!("expires = \"{n}d\""), "")),
    ("100", limits::PRIORITY as usize, 127, |n| worklet("", &format!("jacket.priority = {n}"))),
    ("1000", limits::GAUGE_PARTS, 15_000, |n| {
        rule(&each(n - 1, "\n", |it| format!("[[stream]]\nid = \"s{it}\"\nfrom = \"events\"")))
    }),
    ("32", limits::AGGREGATES, 20_000, |n| {
        stream(&format!("window = \"1m\"\n{}", each(n, "\n", |it| format!("aggregate.f{it} = \"count()\""))))
    }),
    ("600", limits::PANES as usize, 100_000_000, |n| {
        stream(&format!("window = \"{n}s\"\nevery = \"1s\"\naggregate.n = \"count()\""))
    }),
    ("16", limits::CAUSES, 20_000, |n| {
        rule(&format!(
            "sequence = [{}]",
            each(n, ",", |it| format!("{{ when = \"true\"{} }}", if it > 0 { ", within = \"1m\"" } else { "" }))
        ))
    }),
    ("1000", limits::BURST, 1 << 31, |n| rule(&format!("within = \"1m\"\ncount = {n}"))),
    ("1000000", limits::RATE_COUNT as usize, 1 << 40, |n| rule(&format!("budget = \"{n}/1h\""))),
    ("32", limits::LABELS, 50_000, |n| {
        format!("name = \"h\"\n{}", each(n, "\n", |it| format!("labels.l{it} = \"v\"")))
    }),
    ("16", limits::INTERESTS, 250, |n| {
        format!("name = \"h\"\nlisten = \"127.0.0.1:1\"\ninterest = [{}]", each(n, ",", |it| format!("\"w{it}\"")))
    }),
    ("16", limits::PATH_LEVELS, 400, |n| worklet("", &format!("on = \"{}\"", "/a".repeat(n)))),
];

fn capped(fleet: &TestFleet, args: &[&str]) -> Output {
    let mut command = Command::new("prlimit");
    command.args(CAPPED.split(' ').skip(1)).arg(WVM).args(args);
    wvm(command.env("WVM_HOME", fleet.fleet.home()).current_dir(&fleet.fleet.dir))
}

/// Collects each case that is refused at its limit, or is not refused past it in a few words that name the limit.
#[derive(Default)]
struct Misses(Vec<String>);

impl Misses {
    fn try_both(&mut self, named: &str, (limit, far): (usize, usize), attempt: impl Fn(usize) -> Result<(), String>) {
        let miss = match (attempt(limit), attempt(far)) {
            (Err(why), _) => format!("{limit} was refused: {why}"),
            (_, Ok(())) => format!("{far} was taken"),
            (_, Err(why)) if why.len() > 8 * KIB => format!("{far} was refused in {} bytes: {why}", why.len()),
            (_, Err(why)) if !why.replace(',', "").contains(named) => format!("{far} was refused with: {why}"),
            _ => return,
        };
        self.0.push(format!("{named}: {miss:.400}"));
    }

    fn assert_none(self) {
        assert!(self.0.is_empty(), "{}", self.0.join("\n"));
    }
}

#[test]
fn files_are_taken_up_to_each_limit_and_refused_far_past_it() {
    let (fleet, mut misses) = (TestFleet::empty(), Misses::default());
    fleet.write("child.toml", &worklet("", ""));
    for (named, limit, far, text) in FILES {
        misses.try_both(named, (*limit, *far), |size| {
            fleet.write("file.toml", &text(size));
            let checked = capped(&fleet, &["check", "file.toml"]);
            if checked.status == Some(0) { Ok(()) } else { Err(checked.code(2).stderr.clone()) }
        });
    }
    misses.assert_none();
}

fn capped_host(adapters: &str) -> TestFleet {
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", adapters);
    fleet.start_under("a", CAPPED);
    fleet
}

#[test]
fn runs_and_calls_work_up_to_each_limit_and_are_refused_or_cut_far_past_it() {
    let commands = "[adapters.exec.commands.print]\nargv = [\"head\", \"/dev/zero\", \"-c\"]\nargs = [\"[0-9]+\"]\n[adapters.store.s]\n";
    let (fleet, mut misses) = (capped_host(commands), Misses::default());
    let run = |manifest: String| {
        fleet.write("worklet.toml", &format!("name = \"w\"\n{manifest}"));
        let ran = capped(&fleet, &["run", ".", "--json"]);
        match ran.status {
            Some(0) => Ok(ran.json()["trail"][0]["output"].take()),
            Some(1) => Err(ran.json()["error"].to_string()),
            _ => Err(ran.code(2).stderr.clone()),
        }
    };
    let call = |capability: &str, with: &str| {
        run(format!("[[step]]\nid = \"s\"\ncall = \"{capability}\"\nwith = {{ {with} }}"))
    };
    let whole = |output: Value| if output["truncated"] == true { Err("truncated".to_owned()) } else { Ok(()) };
    let nested = |depth: usize| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));

    misses.try_both("256 KiB", (limits::PARAMS_BYTES - 16, 1_000_000), |n| {
        run(format!("params.p = {{ type = \"string\", default = \"{}\" }}\n{}", x(n), note("s", "a"))).map(drop)
    });
    misses.try_both("48", (limits::JSON_DEPTH - 2, 70), |n| {
        run(format!("[[step]]\nid = \"s\"\nrun = \"std#echo\"\nwith.v = {}", nested(n))).map(drop)
    });
    misses.try_both("512 KiB", (limits::FILE_READ_BYTES, 4 << 30), |n| {
        let file = fleet.write("a/data/file", &x(n.min(limits::FILE_READ_BYTES)));
        std::fs::File::options().write(true).open(file).unwrap().set_len(n as u64).unwrap();
        call("files.read:data/file", "").map(drop)
    });
    assert_eq!(call("files.stat:data/file", "").unwrap()["sha256"], Value::Null);
    misses.try_both("1000", (limits::LINES, 1 << 30), |n| {
        fleet.write("a/data/lines", &"line\n".repeat(100_000));
        call("files.tail:data/lines", &format!("lines = {n}")).map(drop)
    });
    misses.try_both("truncated", (limits::DIRECTORY_ENTRIES, 50_000), |n| {
        (0..n).for_each(|it| drop(fleet.write(&format!("a/data/many/{it}"), "")));
        call("files.list:data/many", "").and_then(whole)
    });
    misses.try_both("truncated", (limits::CAPTURE_BYTES, 2 << 30), |n| {
        call("exec.run:print", &format!("args = [\"{n}\"]")).and_then(whole)
    });
    misses.try_both("64 KiB", (limits::TUPLE_BYTES - 100, 1_000_000), |n| {
        call("store.put:s", &format!("key = \"k\", value = \"{}\"", x(n))).map(drop)
    });
    misses.try_both("256", (limits::KEY_BYTES, 1_000_000), |n| {
        call("store.put:s", &format!("key = \"{}\", value = 1", x(n))).map(drop)
    });
    misses.assert_none();
}

#[test]
fn events_and_messages_are_taken_up_to_each_limit_and_refused_far_past_it() {
    let (fleet, mut misses) = (capped_host(""), Misses::default());
    let host = fleet.host("a");
    let post = |kind: &str, body: String| {
        let headers = format!("Authorization: Bearer {}\r\nContent-Type: {kind}\r\n", host.ingest_token);
        let (status, answer) = http(&host.ingest, "POST /v1/events", &headers, &body).unwrap();
        if status / 100 == 2 { Ok(()) } else { Err(answer) }
    };
    let batch = |count: usize, data: &str| {
        let event = |it| format!(r#"{{"specversion":"1.0","id":"{it}","source":"s","type":"t","data":{data}}}"#);
        post("application/cloudevents-batch+json", format!("[{}]", each(count, ",", event)))
    };
    misses.try_both("64 KiB", (limits::EVENT_BYTES - 200, 8_000_000), |n| batch(1, &json!(x(n)).to_string()));
    misses.try_both("20000", (limits::INGEST_EVENTS, 100_000), |n| batch(n, "1"));
    misses.try_both("8 MiB", (8_000, 100_000), |n| batch(n, &json!(x(KIB - 80)).to_string()));
    misses.try_both("limit", (limits::JSON_DEPTH - 2, 1_000_000), |n| batch(1, &("[".repeat(n) + &"]".repeat(n))));

    let command = |args: &[&str]| {
        let output = capped(&fleet, args);
        if output.status == Some(0) { Ok(()) } else { Err(output.code(2).stderr.clone()) }
    };
    fleet.launch(&listener("l", "a", "call = \"host.facts\""));
    fleet.await_resident(|_| true);
    misses.try_both("60 KiB", (60 * KIB - 4, 130_000), |n| {
        command(&["send", "/services/l", "--data", &json!(x(n)).to_string()])
    });
    misses.try_both("5m", (5, 100_000), |n| command(&["send", "/services/l", "--timeout", &format!("{n}m")]));
    misses.try_both("32", (limits::ALIAS_TARGETS, 3000), |n| {
        let targets = each(n, " ", |it| format!("/hosts/h{it}"));
        command(&Vec::from_iter(["bind", "/services/many"].into_iter().chain(targets.split(' '))))
    });
    misses.try_both("1000", (limits::PAGE, 1 << 30), |n| command(&["runs", "--limit", &n.to_string()]));
    misses.assert_none();
}
