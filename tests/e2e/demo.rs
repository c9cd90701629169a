//! `wvm demo` and `wvm dev`.

use std::{
    fs,
    io::{BufRead as _, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use crate::harness::*;

/// The processes that have `dir` in their command line.
fn processes_of(dir: &Path) -> usize {
    let lines =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
    lines.filter(|line| String::from_utf8_lossy(line).contains(dir.to_str().unwrap())).count()
}

#[test]
fn the_demo_repairs_a_killed_service_with_no_toolchain_and_leaves_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let demo = wvm(Command::new(WVM).arg("demo").env_clear().env("TMPDIR", dir.path()));
    let (before, after) = demo.code(0).stdout.split_once("succeeded").unwrap();
    assert!(before.contains("502") && after.contains("200  hello from web-1"), "{}", demo.stdout);
    assert_eq!((processes_of(dir.path()), fs::read_dir(dir.path()).unwrap().count()), (0, 0));
}

#[test]
fn a_demo_that_is_killed_leaves_no_process_either() {
    let dir = tempfile::tempdir().unwrap();
    let mut demo =
        Guard(Command::new(WVM).arg("demo").env("TMPDIR", dir.path()).stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(demo.0.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("2.")));
    assert!(processes_of(dir.path()) >= 5);
    drop(demo);
    wait_for("the daemons and services to go", || processes_of(dir.path()) == 0);
}

#[test]
fn a_dev_fleet_runs_the_tour_and_stops() {
    struct Stop<'a>(&'a Path);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            wvm(Command::new(WVM).args(["dev", "--stop", "--dir"]).arg(self.0));
        }
    }
    let dir = tempfile::tempdir().unwrap();
    let stop = Stop(dir.path());
    wvm(Command::new(WVM).args(["dev", "--hosts", "4", "--detach", "--dir"]).arg(dir.path())).code(0);
    let listed: serde_json::Value = serde_json::from_slice(&fs::read(dir.path().join("fleet.json")).unwrap()).unwrap();
    assert!(
        ["name", "pid", "config", "address", "ingest", "ingest_token"]
            .iter()
            .all(|key| !listed["hosts"][3][key].is_null())
    );

    let mut tour = Command::new(WVM);
    tour.args(["run", "--json"])
        .arg(in_repository("agents/examples/tour"))
        .env("WVM_HOME", dir.path().join("operator"));
    assert_eq!(wvm(&mut tour).code(0).json()["state"]["hosts"]["host-4"]["labels"]["fleet"], "dev");
    let second = wvm(Command::new(WVM).args(["serve", "--config"]).arg(dir.path().join("host-1/wvm.toml")));
    second.code(2).says("in use by process");

    drop(stop);
    wait_for("the daemons to go", || processes_of(dir.path()) == 0);
    wvm(&mut tour).code(3).says("no host could take the request");
}
