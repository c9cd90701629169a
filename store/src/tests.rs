//! The store by itself, on a real file. The rows of runs are tested with real daemons.

use std::{fs, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use rusqlite::Connection;
use serde_json::json;
use tempfile::TempDir;
use wvm_adapters::daemon::tuples::Tuple;
use wvm_jacket::Lock;
use wvm_types::{ClockStep, Digest, Event, Name, Signed, Span, Time};
use wvm_worklet::{
    Which,
    topics::{RecordChange, TopicRecord},
};

use super::*;

const NOW: Time = Time::from_millis(1_900_000_000_000);

struct Journal {
    store: Store,
    /// The topics that commits have reported, in order.
    notified: Arc<Mutex<Vec<String>>>,
    dir: TempDir,
}

impl Journal {
    fn within(dir: TempDir) -> Self {
        let notified = Arc::<Mutex<Vec<String>>>::default();
        let seen = notified.clone();
        let on_commit = move |changes: &Changes| seen.lock().extend(changes.topics.clone());
        let store = Store::open(&dir.path().join("journal.db"), NOW).unwrap();
        store.on_commit(on_commit).unwrap();
        Self { store, notified, dir }
    }

    fn new() -> Self {
        Self::within(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    async fn commit(&self, writes: impl IntoIterator<Item = Write>) -> Result<Changes, Conflict> {
        self.store.try_commit(Batch::new(NOW, ClockStep::NONE, writes)).await.unwrap()
    }

    /// Closes the journal, lets `meanwhile` do something to its file, and opens it again.
    async fn reopen(self, meanwhile: impl FnOnce(PathBuf)) -> Self {
        self.store.close().await.unwrap();
        meanwhile(self.path("journal.db"));
        Self::within(self.dir)
    }

    fn has(&self, key: &str) -> bool {
        self.store.read(|journal| journal.claimed(key)).unwrap().is_some()
    }

    fn losses(&self) -> Vec<String> {
        self.store.read(|journal| journal.losses(NOW, 100)).unwrap().into_iter().map(|loss| loss.reason).collect()
    }
}

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

fn claim(key: &str) -> Write {
    Write::Claim { key: key.into(), answer: key.into(), keep_until: NOW }
}

fn put(topic: &str, key: &str) -> Write {
    let record = TopicRecord { topic: topic.into(), key: key.into(), body: b"body".into(), keep_until: NOW };
    Write::ChangeRecords(RecordChange::Put(record))
}

#[tokio::test]
async fn a_batch_that_conflicts_leaves_nothing_wakes_nobody_and_spoils_no_other() {
    let journal = Journal::new();
    let (first, second, third) = tokio::join!(
        journal.commit([claim("a"), put("one", "k")]),
        journal.commit([put("two", "k"), claim("b"), claim("a")]),
        journal.commit([claim("c")]),
    );
    assert!(first.is_ok() && third.is_ok());
    assert_eq!(second.unwrap_err(), Conflict::Claimed { key: "a".into(), answer: b"a".into() });
    assert_eq!(["a", "b", "c"].map(|key| journal.has(key)), [true, false, true]);
    assert_eq!(*journal.notified.lock(), ["one"]);
}

#[tokio::test]
async fn an_optional_part_that_conflicts_undoes_only_itself() {
    let journal = Journal::new();
    let parts = [vec![claim("a")], vec![put("lost", "k"), claim("b"), claim("a")], vec![claim("c")]];
    let changes = journal.commit(parts.map(Write::Optional)).await.unwrap();
    assert_eq!((changes.optional, changes.topics), (vec![true, false, true], vec![]));
    assert_eq!(["a", "b", "c"].map(|key| journal.has(key)), [true, false, true]);
}

#[tokio::test]
async fn a_record_wakes_a_parked_custody_even_if_it_came_while_that_was_being_parked() {
    let journal = Journal::new();
    let seen = journal.store.read(|journal| journal.record_position()).unwrap();
    let until = NOW + Span::days(1);
    let park = |custody: &str| Write::Park { custody: custody.into(), until, topics: vec![custody.into()], seen };
    journal.commit([put("early", "k")]).await.unwrap();
    assert_eq!(journal.commit(["early", "late", "never"].map(park)).await.unwrap().parked, 3);
    assert!(journal.commit([put("late", "k")]).await.unwrap().is_due_sooner);

    let mut changes = journal.commit([Write::Unpark(10)]).await.unwrap();
    changes.unparked.sort();
    assert_eq!((changes.unparked, changes.parked), (vec!["early".into(), "late".into()], -2));
}

#[tokio::test]
async fn an_event_is_moved_back_with_the_clock_once_whether_it_comes_before_or_after_the_step_is_noted() {
    let journal = Journal::new();
    let step = ClockStep::from_millis(-3_600_000);
    let add = async |kind: &str, steps: ClockStep| {
        let event = Event::new(kind, "s".into(), kind.into(), NOW, name("a"), json!(1));
        journal.store.commit(Batch::new(NOW + steps, steps, [Write::AddEvents(vec![event])])).await.unwrap();
    };
    add("before", ClockStep::NONE).await;
    add("overtaking", step).await;
    journal.commit([Write::SetClockSteps(step)]).await.unwrap();
    add("overtaken", ClockStep::NONE).await;
    add("after", step).await;

    let is_seen =
        |kind, since| journal.store.read(|journal| journal.event(kind, since, Which::Latest)).unwrap().is_some();
    for kind in ["before", "overtaking", "overtaken", "after"] {
        assert!(is_seen(kind, NOW + step) && !is_seen(kind, NOW + step + Span::millis(1)), "{kind}");
    }
}

/// One row in each table that needs no run, and the statement that damages it.
fn one_row_of_each() -> Vec<(Write, &'static str)> {
    let signed = || serde_json::from_value::<Signed>(json!({"body": "", "certificate": "", "signature": ""})).unwrap();
    let store = TupleStore { name: name("s"), host: name("a"), is_mirrored: true };
    let tuple = Some(Tuple { value: json!(1), expires: Some(NOW - Span::seconds(1)) });
    let change = TupleChange { key: "k".into(), position: 0, stamp: NOW.as_millis(), writer: name("b"), tuple };
    let state = StateRow { gauge: name("g"), part: "p".into(), row: "r".into(), json: Some(b"1".into()) };
    let lease = Lease { run: Digest::of(b"").into(), lock: Lock { name: name("l"), slots: 1 }, lapses: NOW };
    let event = Event::new("t", "s".into(), "1".into(), NOW, name("a"), json!(1));
    vec![
        (put("t", "k"), "UPDATE mail SET body = x'00' WHERE key = 'k'"),
        (Write::SaveLease(lease), "UPDATE leases SET slots = 3"),
        (
            Write::SaveMembers(vec![MemberRow { name: name("a"), record: signed(), alive: true }]),
            "UPDATE members SET alive = 0",
        ),
        (Write::SaveGauge { name: name("g"), signed: signed(), parts: Vec::new() }, "UPDATE gauges SET name = 'f'"),
        (Write::SaveGaugeState(vec![state]), "UPDATE gauge_state SET json = x'33'"),
        (Write::AddEvents(vec![event]), "UPDATE events SET type = 'u'"),
        (Write::AddToOutbox { host: name("b"), count: 1, json: "[1]".into() }, "UPDATE outbox SET json = '[3]'"),
        (Write::SaveBinding { key: "k".into(), signed: signed() }, "UPDATE bindings SET key = 'j'"),
        (Write::Tuples(store, TupleWrite::Merge(vec![change])), "UPDATE tuples SET writer = 'c'"),
    ]
}

#[tokio::test]
async fn sound_rows_pass_their_checksums_and_each_damaged_one_is_set_aside_at_the_start() {
    let journal = Journal::new();
    let (writes, damages): (Vec<_>, Vec<_>) = one_row_of_each().into_iter().unzip();
    journal.commit(writes).await.unwrap();
    journal.commit([Write::Forget { runs_before: NOW, audit_before: NOW, count: 10 }]).await.unwrap();
    let journal = journal.reopen(drop).await;
    assert_eq!(journal.losses(), [""; 0]);

    let journal =
        journal.reopen(|file| Connection::open(file).unwrap().execute_batch(&damages.join(";")).unwrap()).await;
    assert_eq!(journal.losses().len(), damages.len());
    assert!(journal.store.read(|journal| journal.gauges()).unwrap().is_empty());
}

#[tokio::test]
async fn damage_that_a_read_meets_is_not_returned_and_is_set_aside_by_the_next_commit() {
    let journal = Journal::new();
    journal.commit([put("t", "good"), put("t", "bad")]).await.unwrap();
    let damage = "UPDATE mail SET body = CAST('bodx' AS BLOB) WHERE key = 'bad'";
    Connection::open(journal.path("journal.db")).unwrap().execute(damage, []).unwrap();

    let read = journal.store.read(|journal| journal.records("t", "")).unwrap();
    assert_eq!(read, [("good".to_owned(), b"body".to_vec())]);
    journal.store.met_damage().await;
    journal.commit([]).await.unwrap();
    assert_eq!(journal.losses(), ["an order, message or result failed its checksum, and was set aside"]);
}

#[tokio::test]
async fn a_closed_journal_is_one_whole_file() {
    let journal = Journal::new();
    journal.commit([claim("a")]).await.unwrap();
    journal.store.close().await.unwrap();
    assert!(!journal.path("journal.db-wal").exists() && !journal.path("journal.db-shm").exists());
    assert!(journal.store.commit(Batch::new(NOW, ClockStep::NONE, [claim("b")])).await.is_err());

    let elsewhere = tempfile::tempdir().unwrap();
    fs::copy(journal.path("journal.db"), elsewhere.path().join("journal.db")).unwrap();
    assert!(Journal::within(elsewhere).has("a"));
}

#[tokio::test]
async fn a_journal_that_has_gone_backwards_or_is_empty_is_noticed_once() {
    let mut old = Vec::new();
    let journal = Journal::new().reopen(|file| old = fs::read(file).unwrap()).await;
    journal.commit([claim("a")]).await.unwrap();

    let journal = journal.reopen(|file| fs::write(file, old).unwrap()).await.reopen(drop).await;
    assert!(
        matches!(&journal.losses()[..], [loss] if loss.contains("gone back by 2 commits")),
        "{:?}",
        journal.losses()
    );
    assert!(!journal.has("a"), "the room that was kept for the log must bring no commit back");

    let journal = journal.reopen(|file| fs::write(file, "").unwrap()).await;
    assert!(matches!(&journal.losses()[..], [loss] if loss.contains("it was empty")), "{:?}", journal.losses());
}

#[test]
fn a_journal_from_a_later_release_is_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("journal");
    Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 99").unwrap();
    let before = fs::read(&path).unwrap();
    assert!(format!("{:#}", Store::open(&path, NOW).err().unwrap()).contains("upgrade wvm"));
    assert_eq!(fs::read(&path).unwrap(), before);
}
