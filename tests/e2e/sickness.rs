//! Hosts whose disks are full, failing or damaged.

use std::{fs, io::Write as _, process::Command};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{harness::*, namespaces::Namespace};

#[test]
fn the_worklet_that_cleans_a_full_disk_runs_on_it() {
    let (Some(module), Some(mounts)) = (build(&in_repository("agents/misbehave")), Namespace::new("--mount")) else {
        return;
    };
    let mut fleet = TestFleet::of(&["b", "a"], "");
    fleet.kill("a");
    let dir = fleet.path("a").display().to_string();
    mounts.shell(&format!("cp -a {dir} {dir}.copy; mount -t tmpfs -o size=64m tmpfs {dir}; cp -a {dir}.copy/. {dir}"));
    fleet.start_under("a", &mounts.wrapper());
    let junk = mounts.path(&fleet.path("a/data/junk"));
    let fill = || {
        let mut file = fs::File::options().create(true).append(true).open(&junk).unwrap();
        assert!((0..20_000).any(|_| file.write_all(&[1; 4096]).is_err()));
    };
    fill();

    // A full disk brings a storm of events, several times the size of the reserve.
    for batch in 0..100 {
        let event = |it| json!({"specversion": "1.0", "id": format!("{batch}-{it}"), "source": "s", "type": "t", "data": "x".repeat(2000)});
        assert_eq!(fleet.ingest("a", "POST /v1/events", &Value::from_iter((0..100).map(event))) / 100, 2);
        fill();
    }
    fleet.kill("a");
    fleet.start_under("a", &mounts.wrapper());
    fill();

    fs::copy(module, fleet.path("junctions.wasm")).unwrap();
    let steps = "[[step]]\nid = \"look\"\non = \"a\"\nrun = \"#count\"\n[[step]]\nid = \"clean\"\non = \"a\"\ncall = \"files.remove:data/junk\"";
    assert_eq!(trail(&fleet.run(steps, &["--via", "b"])), ["look@a ok", "clean@a ok"]);
    assert!(!junk.exists());
    fleet.kill("a");
}

#[test]
fn a_failed_write_or_sync_is_never_acknowledged() {
    let Some(strace) = program(&["strace"]) else { return };
    for calls in ["pwrite64", "fsync,fdatasync"] {
        let mut fleet = TestFleet::of(&["a", "b"], "");
        let pid = fleet.host("b").pid.to_string();
        let inject = [format!("--trace={calls}"), format!("--inject={calls}:error=EIO")];
        let tracer = Guard::spawn(Command::new(&strace).args(["-f", "-p", &pid]).args(inject));
        let is_traced = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("status")).is_ok_and(|status| !status.contains("TracerPid:\t0\n"))
        };
        wait_for("strace", || fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().all(is_traced));

        assert_eq!(
            fleet.ingest("b", "POST /v1/alerts", &json!({"alerts": [{"labels": {"a": "b"}, "status": "firing"}]}))
                / 100,
            5
        );
        fleet.write("worklet.toml", "name = \"w\"\n[[step]]\nid = \"look\"\ncall = \"host.facts\"");
        fleet.wvm(&["run", ".", "--via", "b"]).code(4).says("disk I/O error");
        let id = fleet.launch(&(note("one", "a") + &note("two", "b")));
        fleet.await_status(&id, "in-doubt");
        assert_eq!(fleet.read("b/data/log"), "");

        drop(tracer);
        // What it wrote and could not sync may be there after a restart, or not.
        if calls != "pwrite64" {
            fleet.kill("b");
            fleet.start("b");
        }
        assert_eq!(trail(&fleet.finish(&id)), ["one@a ok", "two@b ok"]);
        assert_eq!(fleet.read("b/data/log"), "two ");
    }
}

#[test]
fn a_damaged_journal_is_reported_and_left_as_it_is() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.run(&note("one", "a"), &[]);
    let serve = || fleet.wvm(&["serve", "--config", "a/wvm.toml"]);
    signal(fleet.host("a").pid, Signal::TERM);
    fleet.await_exit("a");
    let (file, log) = (fleet.path("a/state/journal.db"), fleet.path("a/state/journal.db-wal"));

    let (whole, logged) = (fs::read(&file).unwrap(), fs::read(&log).unwrap());
    fs::write(&file, "").unwrap();
    serve().code(2).says("is damaged, and is left as it is");
    assert!(fs::read(&log).unwrap() == logged);

    // With the log folded in, the file alone is the journal.
    fs::write(&file, whole).unwrap();
    let edit = |sql: &str| {
        rusqlite::Connection::open(&file).unwrap().execute_batch(sql).unwrap();
        fs::read(&file).unwrap()
    };
    let (whole, newer) = (edit("PRAGMA wal_checkpoint"), edit("PRAGMA user_version = 99"));
    let garbled = |from: usize, to: usize| [&whole[..from], &vec![0x5a; to - from], &whole[to..]].concat();
    for (bytes, message) in [
        (garbled(0, 100), "is damaged"),
        (garbled(8192, 40_960), "is damaged"),
        (whole[..whole.len() / 2].to_vec(), "is damaged"),
        (newer, "upgrade wvm"),
    ] {
        fs::write(&file, &bytes).unwrap();
        serve().code(2).says("journal.db").says(message);
        assert!(fs::read(&file).unwrap() == bytes, "it was changed");
    }
}
