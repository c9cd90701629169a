//! Logs under real rotation, and what the commands and the metrics say of lag and loss. The rules of following are
//! tested beside the adapter.

use std::{collections::BTreeSet, fs, os::unix::fs::symlink};

use rustix::process::Signal;
use serde_json::{Value, json};
use wvm::local::free_port;
use wvm_types::limits;

use crate::{harness::*, servers::Nginx};

/// A host with metrics, whose probe `p` has these keys, and a subscriber to it.
struct Watched {
    events: Follower,
    metrics: std::net::SocketAddr,
    fleet: TestFleet,
}

impl Watched {
    fn new(mut fleet: TestFleet, probe: &str, more: &str) -> Self {
        let metrics = free_port().unwrap();
        fleet.add("a", "fleet=test", &format!("nginx = 'nginx'\n[telemetry]\nlisten = '{metrics}'"));
        fleet.start_all();
        fleet.apply(&format!("name = 'g'\non = 'a'\n[[probe]]\nid = 'p'\nevery = '50ms'\n{probe}\n{more}"));
        fleet.await_samples("a");
        Self { events: Follower::start(&fleet, "events", &["events", "--follow", "--from", "g/p"]), metrics, fleet }
    }

    /// `data/app.log` is there, and empty.
    fn of(probe: &str, more: &str) -> Self {
        let fleet = TestFleet::empty();
        fleet.write("a/data/app.log", "");
        Self::new(fleet, probe, more)
    }

    fn line(&mut self) -> String {
        self.events.next()["line"].as_str().unwrap().to_owned()
    }

    fn probe(&self) -> Value {
        self.fleet.gauge_on("a").unwrap()["probes"]["p"].take()
    }

    #[track_caller]
    fn has_metric(&self, line: &str) {
        let metrics = http(self.metrics, "GET /metrics", "", "").unwrap().1;
        assert!(metrics.contains(line), "{line} is not in:\n{metrics}");
    }
}

const APP_LOG: &str = "call = 'files.follow:data/app.log'";

/// Rotates nginx's log five times while it answers requests. Gives what was seen, and the folder of the logs.
fn rotate_under_nginx(options: &str) -> Option<(Watched, BTreeSet<u32>, u32)> {
    let logrotate = program(&["logrotate"])?;
    let fleet = TestFleet::empty();
    let nginx = Nginx::start(&fleet, "a", "location / { return 200; }")?;
    let mut watched = Watched::new(fleet, "call = 'files.follow:nginx/access.log'", "");
    let fleet = &watched.fleet;
    let options = options.replace("PID", &until("nginx's id", || nginx.pid()).to_string());
    fleet.write(
        "logrotate.conf",
        &format!("{} {{\nrotate 9\n{options}\n}}\n", fleet.path("a/nginx/access.log").display()),
    );
    let request = |n: u32| assert_eq!(nginx.status(&format!("/{n}/")), Some(200));
    let last = std::thread::scope(|scope| {
        let rotations = scope.spawn(|| {
            for _ in 0..5 {
                fleet.await_samples("a");
                fleet.shell(&format!("{} --force --state state logrotate.conf", logrotate.display()));
            }
        });
        let mut sent = 0;
        while !rotations.is_finished() && sent < 10_000 {
            request(sent);
            sent += 1;
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        sent
    });
    request(last);
    let mut seen = BTreeSet::new();
    while !seen.contains(&last) {
        let line = watched.line();
        assert!(seen.insert(request_number(&line)), "{line} came twice");
    }
    Some((watched, seen, last))
}

fn request_number(line: &str) -> u32 {
    line.split_once("GET /").unwrap().1.split('/').next().unwrap().parse().unwrap()
}

#[test]
fn every_request_is_seen_once_while_logrotate_renames_and_compresses() {
    let options = "create\ncompress\npostrotate\nkill -USR1 PID\nendscript";
    let Some((watched, seen, last)) = rotate_under_nginx(options) else { return };
    assert_eq!(seen, (0..=last).collect());
    assert_eq!(watched.probe()["lost"]["count"], 0);
    watched.fleet.wvm(&["doctor"]).code(0);
}

#[test]
fn every_line_that_logrotate_keeps_is_seen_once_while_it_copies_and_truncates() {
    let Some((watched, seen, _)) = rotate_under_nginx("copytruncate") else { return };
    // What nginx writes between the copy and the truncation is in no file.
    let kept = watched.fleet.shell("cat a/nginx/access.log*");
    let missed = kept.lines().map(request_number).filter(|number| !seen.contains(number)).count();
    assert!(missed == 0 || watched.probe()["lost"]["count"].as_u64() > Some(0), "{missed} were lost without a word");
    assert!(seen.len() > missed);
}

#[test]
fn a_gap_is_shown_everywhere_and_outlasts_a_restart() {
    let mut watched = Watched::of(APP_LOG, "");
    let fleet = &watched.fleet;
    watched.has_metric("wvm_probe_losses_total{gauge=\"g\",probe=\"p\"} 0");
    signal(fleet.host("a").pid, Signal::STOP);
    fleet.shell("cd a/data; for n in 0 1; do echo ERR$n >> app.log; mv app.log app.log.1; done; echo ERR2 > app.log");
    signal(fleet.host("a").pid, Signal::CONT);
    assert_eq!([(); 3].map(|()| watched.line()), ["ERR0", "ERR1", "ERR2"]);
    watched.fleet.kill("a");
    watched.fleet.start("a");
    watched.fleet.await_samples("a");
    watched.fleet.wvm(&["gauges"]).says("left a gap (1)");
    watched.fleet.wvm(&["doctor"]).code(1).says("probe p on a has lost lines or left a gap");
    watched.has_metric("wvm_probe_losses_total{gauge=\"g\",probe=\"p\"} 1");
}

#[test]
fn json_is_read_through_an_absolute_link_up_to_the_size_of_an_event() {
    let fleet = TestFleet::empty();
    symlink(fleet.write("a/data/releases/app.log", ""), fleet.path("a/data/prod.log")).unwrap();
    let mut watched = Watched::new(fleet, "call = 'files.follow:data/prod.log'\nparse = 'json'", "");
    for size in [9_000, 20_000, 60_000] {
        watched.fleet.append("a/data/releases/app.log", &format!("{}\n", json!({"text": "x".repeat(size)})));
        assert_eq!(watched.events.next()["text"].as_str().unwrap().len(), size);
    }
    watched.fleet.wvm(&["doctor"]).code(0);
}

#[test]
fn a_pattern_follows_each_days_file_and_a_stack_trace_is_one_record() {
    let fleet = TestFleet::empty();
    fleet.write("a/data/log_2030-01-01.log", "00:00 old\n");
    let probe = r"call = 'files.follow:data'
        with = { pattern = 'log_*.log', record_start = '^\d\d:\d\d ' }";
    let mut watched = Watched::new(fleet, probe, "");
    watched.fleet.write("a/data/log_2030-01-02.log", "00:01 failed\n  at main\n  at start\n00:02 next\n");
    assert_eq!(
        watched.events.next(),
        json!({"line": "00:01 failed\n  at main\n  at start", "file": "log_2030-01-02.log"})
    );
    assert_eq!(watched.line(), "00:02 next");

    symlink("/etc/passwd", watched.fleet.path("a/data/log_odd.log")).unwrap();
    watched.fleet.append("a/data/log_2030-01-01.log", "23:59 late\n");
    assert_eq!(watched.line(), "23:59 late");
    watched.fleet.wvm(&["doctor"]).code(1).says("log_odd.log: it leads out of its root");
}

#[test]
fn a_log_that_grows_faster_than_it_is_read_shows_its_lag() {
    let watched = Watched::of(APP_LOG, "");
    fs::write(watched.fleet.path("a/data/app.log"), "x\n".repeat(32 << 20)).unwrap();
    wait_for("the lag", || watched.probe()["lag_bytes"].as_u64() > Some(16 << 20));
    watched.fleet.wvm(&["gauges"]).says("behind its logs");
    watched.fleet.wvm(&["doctor"]).code(1).says("probe p on a lags");
    watched.has_metric("wvm_probe_lag_bytes{gauge=\"g\",probe=\"p\"} 6");
}

#[test]
fn a_probe_takes_a_backlog_in_samples_of_its_own_limit() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.write("a/data/app.log", "");
    fleet.apply(&format!("name = 'g'\non = 'a'\n[[probe]]\nid = 'p'\nactive = false\n{APP_LOG}"));
    let sample = || fleet.sample("g/p")["events"].as_array().unwrap().len();
    assert_eq!(sample(), 0);
    fleet.append("a/data/app.log", &"line\n".repeat(limits::PROBE_LINES + 7));
    assert_eq!([sample(), sample()], [limits::PROBE_LINES, 7]);
}

#[test]
fn a_gauge_that_sets_aside_all_that_it_gets_is_a_finding() {
    let watched = Watched::of(APP_LOG, "[[rule]]\nid = 'r'\nfrom = 'p'\nwhen = 'event.data.level == 1'\nemit = 'x'");
    watched.fleet.append("a/data/app.log", "one\ntwo\n");
    wait_for("the finding", || {
        watched.fleet.wvm(&["doctor"]).stdout.contains("r on a sets aside all that it gets (2)")
    });
    watched.has_metric("wvm_events_set_aside_total{gauge=\"g\",part=\"r\"} 2");
}
