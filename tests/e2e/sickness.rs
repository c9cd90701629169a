//! Hosts whose disks are full, failing or damaged.

use std::{
    fs,
    io::Write as _,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{harness::*, namespaces::Namespace};

/// The hosts `a` and `b`. The folder of `a` is a small disk of its own, which `data/junk` can fill.
struct SmallDisk {
    fleet: TestFleet,
    mounts: Namespace,
    junk: PathBuf,
}

impl SmallDisk {
    fn new() -> Option<Self> {
        let mounts = Namespace::new("--mount")?;
        let mut fleet = TestFleet::of(&["b", "a"], "");
        fleet.kill("a");
        let dir = fleet.path("a").display().to_string();
        mounts.shell(&format!(
            "cp -a {dir} {dir}.copy; mount -t tmpfs -o size=64m tmpfs {dir}; cp -a {dir}.copy/. {dir}"
        ));
        fleet.start_under("a", &mounts.wrapper());
        Some(Self { junk: mounts.path(&fleet.path("a/data/junk")), fleet, mounts })
    }
}

fn fill(junk: &Path) {
    let mut file = fs::File::options().create(true).append(true).open(junk).unwrap();
    assert!((0..20_000).any(|_| file.write_all(&[1; 4096]).is_err()));
}

#[test]
fn the_worklet_that_cleans_a_full_disk_runs_on_it() {
    let (Some(module), Some(disk)) = (build(&in_repository("agents/misbehave")), SmallDisk::new()) else { return };
    let SmallDisk { mut fleet, mounts, junk } = disk;
    let fill = || fill(&junk);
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
    // A clean stop must not give the room of the journal's log away.
    signal(fleet.host("a").pid, Signal::TERM);
    wait_for("the daemon to stop", || !is_running(fleet.host("a").pid));
    fill();
    fleet.start_under("a", &mounts.wrapper());
    fill();

    fs::copy(module, fleet.path("junctions.wasm")).unwrap();
    let steps = "[[step]]\nid = \"look\"\non = \"a\"\nrun = \"#count\"\n[[step]]\nid = \"clean\"\non = \"a\"\ncall = \"files.remove:data/junk\"";
    assert_eq!(trail(&fleet.run(steps, &["--via", "b"])), ["look@a ok", "clean@a ok"]);
    assert!(!junk.exists());
    fleet.kill("a");
}

#[test]
fn a_rule_that_fires_without_end_leaves_a_full_disk_s_reserve_for_the_rule_that_cleans() {
    let Some(SmallDisk { fleet, junk, mounts: _mounts }) = SmallDisk::new() else { return };
    fleet.write("noisy.toml", "name = 'noisy'\n[[step]]\nid = 's'\ncall = 'host.facts'\njacket.wake = 'never'");
    fleet.write("clean.toml", "name = 'clean'\n[[step]]\nid = 's'\ncall = 'files.remove:data/junk'");
    let rule = |kind: &str| {
        let keys = "from = 'events'\nkey = 'event.id'\nbreaker = '10000/1h'";
        format!("[[rule]]\nid = '{kind}'\nwhen = \"event.type == '{kind}'\"\ndispatch = '{kind}.toml'\n{keys}\n")
    };
    fleet.apply(&format!("name = 'g'\non = 'a'\n{}{}", rule("noisy"), rule("clean")));
    fill(&junk);

    let event = |kind: &str, id: u32| json!({"specversion": "1.0", "id": id.to_string(), "source": kind, "type": kind});
    for batch in 0..4 {
        let events = (batch * 500..(batch + 1) * 500).map(|id| event("noisy", id));
        assert_eq!(fleet.ingest("a", "POST /v1/events", &events.collect()) / 100, 2);
    }
    has(&fleet.gauge_on("a").unwrap()["rules"]["noisy"]["error"], "its disk is full");
    assert_eq!(fleet.ingest("a", "POST /v1/events", &event("clean", 0)) / 100, 2);
    wait_for("the disk to be cleaned", || !junk.exists());

    let runs = fleet.runs();
    assert!(runs.len() < 100, "{} runs were let in", runs.len());
    let log = fleet.log("a");
    assert_eq!(log.matches("dispatched").count(), runs.len());
    fleet.kill("a");
}

#[test]
fn a_firing_whose_commit_fails_is_not_logged() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.write("w.toml", &format!("name = 'w'\n{}", note("fired", "a")));
    fleet.apply("name = 'g'\non = 'a'\nrule = [{ id = 'r', from = 'events', dispatch = 'w.toml' }]");
    let event = json!({"specversion": "1.0", "id": "1", "source": "s", "type": "t"});
    edit_journal(&fleet, "CREATE TRIGGER refuse BEFORE INSERT ON events BEGIN SELECT raise(ABORT, 'no'); END");
    assert_eq!(fleet.ingest("a", "POST /v1/events", &event) / 100, 5);
    edit_journal(&fleet, "DROP TRIGGER refuse");
    assert_eq!(fleet.ingest("a", "POST /v1/events", &event) / 100, 2);
    assert_eq!(trail(&fleet.first_run()), ["fired@a ok"]);
    assert_eq!(fleet.log("a").matches("dispatched").count(), 1);
}

/// Runs SQL on the journal of `a`, as another program.
fn edit_journal(fleet: &TestFleet, sql: &str) {
    rusqlite::Connection::open(fleet.path("a/state/journal.db")).unwrap().execute_batch(sql).unwrap();
}

/// The host `a` with three runs that are parked until the event `go`.
fn three_waiting_runs() -> (TestFleet, [String; 3]) {
    let fleet = TestFleet::of(&["a"], "");
    let ids = ["one", "two", "three"].map(|step| fleet.launch(&(note(step, "a") + "jacket.wake = 'go'")));
    fleet.await_parked("a", 3);
    (fleet, ids)
}

fn stop(fleet: &TestFleet) {
    signal(fleet.host("a").pid, Signal::TERM);
    fleet.await_exit("a");
}

#[test]
fn a_clean_stop_leaves_the_runs_in_one_whole_file() {
    let (mut fleet, ids) = three_waiting_runs();
    stop(&fleet);
    assert!(!fleet.path("a/state/journal.db-wal").exists());
    fleet.start("a");
    fleet.wvm(&["doctor"]).code(0);
    fleet.emit("a", "go", &json!({}));
    assert!(ids.iter().all(|id| fleet.finish(id)["status"] == "succeeded"));
}

#[test]
fn a_journal_that_has_lost_its_log_is_reported_and_what_it_still_holds_is_in_doubt() {
    let (mut fleet, ids) = three_waiting_runs();
    stop(&fleet);
    fleet.start("a");
    fleet.emit("a", "go", &json!({}));
    ids.iter().for_each(|id| drop(fleet.finish(id)));
    fleet.kill("a");
    fs::remove_file(fleet.path("a/state/journal.db-wal")).unwrap();

    fleet.start("a");
    fleet.wvm(&["doctor"]).code(1).says("it had gone back by").says("Runs now in doubt here: 3");
    fleet.emit("a", "go", &json!({}));
    ids.iter().for_each(|id| drop(fleet.await_status(id, "in-doubt")));
    assert_eq!(fleet.read("a/data/log").split_whitespace().count(), 3, "a step was repeated");

    stop(&fleet);
    fs::write(fleet.path("a/state/journal.db"), "").unwrap();
    fleet.start("a");
    fleet.wvm(&["doctor"]).code(1).says("it was empty");
}

#[test]
fn a_run_that_its_custodian_has_lost_is_in_doubt_and_can_be_resolved() {
    let mut fleet = TestFleet::of(&["b", "a"], "");
    let id = fleet.launch(&(note("one", "a") + "jacket.wake = 'go'"));
    fleet.await_waiting(&id, "go");
    stop(&fleet);
    fs::remove_file(fleet.path("a/state/journal.db")).unwrap();
    fleet.start("a");

    has(&fleet.await_status(&id, "in-doubt")["waiting_for"], "a had it last and has lost it");
    assert_eq!(fleet.runs()[0]["status"], "in-doubt");
    fleet.wvm(&["resolve", &id, "--retry"]).code(0);
    fleet.await_waiting(&id, "go");
    fleet.emit("a", "go", &json!({}));
    assert_eq!(fleet.finish(&id)["status"], "succeeded");
}

fn flip_a_bit(fleet: &TestFleet, table: &str, run: &str) {
    let db = rusqlite::Connection::open(fleet.path("a/state/journal.db")).unwrap();
    let select = format!("SELECT envelope FROM {table} WHERE run = ?");
    let mut envelope: Vec<u8> = db.query_row(&select, [run], |row| row.get(0)).unwrap();
    let middle = envelope.len() / 2;
    envelope[middle] ^= 1;
    db.execute(&format!("UPDATE {table} SET envelope = ? WHERE run = ?"), (envelope, run)).unwrap();
}

#[test]
fn a_run_with_one_bit_flipped_is_set_aside_and_reported_and_the_rest_go_on() {
    for is_stopped in [true, false] {
        let (mut fleet, [damaged, misreported, sound]) = three_waiting_runs();
        if is_stopped {
            stop(&fleet);
        }
        flip_a_bit(&fleet, "custody", &damaged);
        flip_a_bit(&fleet, "news", &misreported);
        if is_stopped {
            fleet.start("a");
        }
        assert_eq!(fleet.wvm(&["runs", "--json"]).code(0).json()["unreachable"], json!([]));
        fleet.wvm(&["doctor"]).code(1).says(&format!("lost data of run {damaged}")).says("failed its checksum");
        has(&fleet.await_status(&damaged, "in-doubt")["waiting_for"], "was damaged");
        fleet.await_waiting(&misreported, "go");

        fleet.emit("a", "go", &json!({}));
        assert!([misreported, sound].iter().all(|id| fleet.finish(id)["status"] == "succeeded"));
        assert!(!fleet.read("a/data/log").contains("one"));
        fleet.wvm(&["resolve", &damaged, "--retry"]).code(0);
        assert_eq!(fleet.finish(&damaged)["status"], "succeeded");
    }
}

#[test]
fn a_read_that_fails_is_not_taken_for_no_cancellation() {
    let mut fleet = TestFleet::of(&["a"], GATE);
    let first = "[[step]]\nid = 'first'\nrun = 'std#echo'\njacket.wake = 'start'\n";
    let id = fleet.launch(&format!("{first}{}{}", gate("a"), note("after", "a")));
    // A daemon that knows that a run has no record at all does not read the table.
    fleet.kill("a");
    edit_journal(
        &fleet,
        &format!("INSERT INTO mail (topic, key, keep_until, body) VALUES ('run/{id}', 'x', 1e15, x'')"),
    );
    fleet.start("a");
    fleet.emit("a", "start", &json!({}));
    wait_for("the change to begin", || !fleet.read("a/data/begun").is_empty());
    // With the table under another name every read of it fails. Meanwhile the run's cancellation is put in.
    edit_journal(&fleet, "ALTER TABLE mail RENAME TO away");
    edit_journal(
        &fleet,
        &format!("INSERT INTO away (topic, key, keep_until, body) VALUES ('run/{id}', 'cancel', 1e15, x'')"),
    );
    fleet.write("a/data/go", "");
    wait_for("the read to fail", || fleet.log("a").contains("it will be resumed from its last commit"));
    edit_journal(&fleet, "ALTER TABLE away RENAME TO mail");
    assert_eq!(fleet.finish(&id)["status"], "cancelled");
    assert_eq!(fleet.read("a/data/log"), "");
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
        // That may be the arrival with its mark, and the host cannot know then that the change never began.
        let (trail, log) = (trail(&fleet.finish(&id)), fleet.read("b/data/log"));
        if calls != "pwrite64" && log.is_empty() {
            assert_eq!(trail, ["one@a ok", "two@b interrupted"]);
        } else {
            assert_eq!(trail, ["one@a ok", "two@b ok"]);
            assert_eq!(log, "two ");
        }
    }
}

#[test]
fn a_damaged_journal_is_reported_and_left_as_it_is() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.run(&note("one", "a"), &[]);
    let serve = || fleet.wvm(&["serve", "--config", "a/wvm.toml"]);
    fleet.kill("a");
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
