//! A name or a number is not an identity.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt as _,
    process::Command,
    time::Duration,
};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::NOBODY;
use crate::harness::*;

fn pids(fleet: &TestFleet, matcher: &str) -> Vec<u32> {
    let listed = fleet.answer(&format!("process.list:{matcher}"), "");
    listed["processes"].as_array().unwrap().iter().map(|it| it["pid"].as_u64().unwrap() as u32).collect()
}

#[test]
fn names_that_begin_alike_are_told_apart() {
    // The kernel keeps fifteen bytes of a name.
    let start = format!("field{:010}", rand::random::<u32>());
    let matchers =
        ["es-exporter", "is-exporter", "-script", "-absent", ""].map(|end| format!("\"m{end}\" = \"{start}{end}\"\n"));
    let fleet = TestFleet::of(&["a"], &format!("[adapters.process.matchers]\n{}", matchers.concat()));
    fleet.shell(&format!(
        "cp /bin/sleep {start}es-exporter; cp /bin/sleep {start}is-exporter; \
         printf '#!/bin/sh\\nread line\\n' > {start}-script; chmod +x {start}-script"
    ));
    let spawn = |end: &str| {
        let mut command = Command::new(fleet.path(&format!("{start}{end}")));
        Guard(command.arg("600").stdin(std::process::Stdio::piped()).spawn().unwrap())
    };
    let [mut meant, other, script] = ["es-exporter", "is-exporter", "-script"].map(spawn);
    // An upgrade replaces a program while it runs.
    fs::remove_file(fleet.path(&format!("{start}es-exporter"))).unwrap();
    assert_eq!(pids(&fleet, "mes-exporter"), [meant.0.id()]);
    assert_eq!(pids(&fleet, "m-script"), [script.0.id()]);
    assert!(pids(&fleet, "m-absent").is_empty());
    has(&fleet.call("process.signal:m", "signal = 'TERM'")["error"], "write the whole name");

    assert_eq!(fleet.answer("process.signal:mes-exporter", "signal = 'TERM'")["pids"], json!([meant.0.id()]));
    assert!(!meant.0.wait().unwrap().success() && is_running(other.0.id()) && is_running(script.0.id()));
}

#[test]
fn a_real_postgresql_is_found_by_its_pidfile_and_is_gone_once_it_has_stopped() {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let Some(bin) = versions.map(|it| it.path().join("bin")).find(|bin| bin.join("initdb").exists()) else {
        return skip("postgresql");
    };
    let data = tempfile::tempdir().unwrap();
    let command = |name: &str| {
        let mut command = Command::new(bin.join(name));
        if rustix::process::geteuid().is_root() {
            std::os::unix::fs::chown(&data, Some(NOBODY), Some(NOBODY)).unwrap();
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(&data).args(["-D", "."]);
        command
    };
    wvm(command("initdb").args(["--no-sync", "--no-locale"])).code(0);
    let mut server = Guard::spawn(command("postgres").args(["-c", "listen_addresses=", "-k"]).arg(data.path()));
    let pidfile = data.path().join("postmaster.pid");
    wait_for("PostgreSQL to be ready", || fs::read_to_string(&pidfile).is_ok_and(|it| it.contains("ready")));
    let fleet = TestFleet::of(&["a"], &format!("[adapters.process.matchers]\ndb = {{ pidfile = {pidfile:?} }}"));

    assert_eq!(pids(&fleet, "db"), [server.0.id()]);
    fleet.answer("process.signal:db", "signal = 'INT'");
    assert!(server.0.wait().unwrap().success());
    assert!(pids(&fleet, "db").is_empty());
}

#[test]
fn a_pidfile_that_is_unreadable_is_unknown_and_a_stale_one_signals_nobody() {
    let matchers = "bare = { pidfile = 'data/pid' }\nnamed = { pidfile = 'data/pid', name = 'sleep' }";
    let fleet = TestFleet::of(&["a"], &format!("[adapters.process.matchers]\n{matchers}"));
    for text in ["", "pid=12", "-1", "0", "12 13"] {
        fleet.write("a/data/pid", text);
        has(&fleet.call("process.list:bare", "")["error"], "no process id");
    }
    let bystander = Guard::spawn(Command::new("sleep").arg("600"));
    let pidfile = File::open(fleet.write("a/data/pid", &format!("\u{feff} {}\r\nmore\n", bystander.0.id()))).unwrap();
    assert_eq!(pids(&fleet, "bare"), [bystander.0.id()]);

    // As if the machine had rebooted, and the id had gone to another process.
    let ten_years = Duration::from_secs(3653 * 86_400);
    pidfile.set_modified(pidfile.metadata().unwrap().modified().unwrap() - ten_years).unwrap();
    assert!(pids(&fleet, "bare").is_empty());
    has(&fleet.call("process.signal:bare", "signal = 'KILL'")["error"], "no process matches");
    has(&fleet.call("process.signal:named", "signal = 'KILL'")["error"], "another instance");
    assert!(is_running(bystander.0.id()));
}

#[test]
fn a_process_has_its_cpu_state_age_threads_and_descriptors() {
    let busy = Guard::spawn(Command::new("sh").args(["-c", "exec 7</dev/null; while :; do :; done"]));
    let fleet = TestFleet::of(&["a"], "[adapters.process.matchers]\nm = { pidfile = 'data/pid' }");
    fleet.write("a/data/pid", &busy.0.id().to_string());
    let look = || fleet.answer("process.list:m", "")["processes"][0].take();
    let running: Value =
        until("it to use the processor", || Some(look()).filter(|it| it["cpu_percent"].as_f64() > Some(0.0)));
    let open = fs::read_dir(format!("/proc/{}/fd", busy.0.id())).unwrap().count();
    assert_eq!(json!([running["state"], running["threads"], running["open_files"]]), json!(["running", 1, open]));
    signal(busy.0.id(), Signal::STOP);
    wait_for("it to be idle", || look()["cpu_percent"] == 0.0 && look()["age_seconds"].as_u64() > Some(0));
    assert_eq!(look()["state"], "stopped");
}
