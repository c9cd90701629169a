//! The files that people write.

use super::*;

/// What names the limit, the limit, a size far past that, and how to write a file of some size.
type FileCase = (&'static str, usize, usize, fn(usize) -> String);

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
    ("256", limits::LIST_ITEMS, 50_000, |n| {
        worklet(&format!("reroute.by = [{}]", each(n, ",", |it| format!("'role:r{it}'"))), "")
    }),
    ("16", limits::CAUSES, 20_000, |n| {
        let any = each(n, ",", |_| "{ when = 'true' }".into());
        rule(&format!("within = '1m'\nsequence = [{{ when = 'true' }}, {{ any = [{any}] }}]"))
    }),
    ("inside another", 1, 12, |n| {
        guard((0..n).fold("true".into(), |inner, it| format!("[1, 2, 3].all(v{it}, {inner})")))
    }),
    ("50ms", 50, 1, |n| rule(&format!("[[probe]]\nid = 'p'\ncall = 'host.facts'\nevery = '{n}ms'"))),
];

#[test]
fn one_file() {
    let trial = Trial::offline();
    trial.write("child.toml", &worklet("", ""));
    for (named, limit, far, text) in FILES {
        trial.both(named, (*limit, *far), |size| {
            trial.write("file.toml", &text(size));
            trial.order(&["check", "file.toml"])
        });
    }
}

#[test]
fn a_family_of_worklets() {
    let trial = Trial::offline();
    let parent = |file: &str, children: Vec<String>| {
        let steps = each(children.len(), "\n", |it| format!("[[step]]\nid = 's{it}'\nworklet = '{}'", children[it]));
        trial.write(file, &format!("name = 'w'\n{steps}"));
    };
    trial.both("4 generations", (limits::GENERATIONS, 1000), |n| {
        (1..n).for_each(|it| parent(&format!("g{it}.toml"), vec![format!("g{}.toml", it + 1)]));
        trial.write(&format!("g{n}.toml"), &worklet("", ""));
        trial.order(&["check", "g1.toml"])
    });
    trial.both("256", (limits::BUNDLED, limits::STEPS), |n| {
        parent("many.toml", Vec::from_iter((0..n).map(|it| format!("c{it}.toml"))));
        (0..n).for_each(|it| drop(trial.write(&format!("c{it}.toml"), &worklet(&format!("description = '{it}'"), ""))));
        trial.order(&["check", "many.toml"])
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn events_to_replay() {
    let trial = Trial::offline();
    trial.write("g/gauge.toml", &rule("when = 'false'"));
    trial.write("g/tests/t.toml", "replay = 'events.jsonl'\nexpect.dispatches = []");
    trial.both("256 MiB", (limits::REPLAY_BYTES, 64 << 30), |n| {
        let line = format!("{:127}\n", json!({"at": "0s", "type": "t", "data": {"used": 1}}).to_string());
        trial.write_sized("g/tests/events.jsonl", &line.repeat(limits::REPLAY_BYTES / line.len()), n);
        trial.order(&["test", "g"])
    });
}
