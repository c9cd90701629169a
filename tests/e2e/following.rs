//! The example that follows a changing primary, while numbered messages are sent to it by name.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::JoinHandle,
};

use serde_json::{Value, json};

use crate::harness::*;

const HOSTS: [&str; 3] = ["db-1", "db-2", "db-3"];
const WATCHER: &str = "/services/db/watcher";

struct Site {
    fleet: TestFleet,
    run: String,
    /// How many messages have been answered.
    sent: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    sender: JoinHandle<()>,
}

impl Site {
    fn new() -> Option<Self> {
        let (mut fleet, example) = (TestFleet::empty(), in_repository("agents/examples/follow-primary"));
        build(&example)?;
        for host in HOSTS {
            fleet.add(
                host,
                "role=db",
                "[adapters.exec.commands.role]\nargv = [\"cat\", \"data/role\"]\neffect = \"read\"",
            );
            fleet.write(&format!("{host}/data/role"), if host == HOSTS[0] { "primary" } else { "replica" });
        }
        fleet.start_all();
        fleet.apply_example("follow-primary", &[("2s", "200ms")]);
        wait_for("a primary", || fleet.wvm(&["ls", "/services/db/primary/streams/health"]).status == Some(0));
        let run = fleet.wvm(&["run", example.to_str().unwrap(), "--detach", "--json"]).code(0).json()["id"]
            .as_str()?
            .to_owned();
        fleet.await_resident(|it| it["host"] == HOSTS[0]);
        let (sent, stop, home) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default(), fleet.fleet.home());
        let (count, is_stopped) = (sent.clone(), stop.clone());
        let sender = std::thread::spawn(move || {
            for number in (1..).take_while(|_| !is_stopped.load(SeqCst)) {
                let data = json!({"number": number}).to_string();
                let answer = wvm(Command::new(WVM)
                    .args(["send", WATCHER, "--json", "--timeout", "2m", "--data", &data])
                    .env("WVM_HOME", &home));
                let tally = &answer.code(0).json()["residents"][0]["output"];
                assert_eq!([&tally["total"], &tally["times"]], [number, 1]);
                count.store(number, SeqCst);
            }
        });
        Some(Self { fleet, run, sent, stop, sender })
    }

    fn promote(&self, from: &str, to: &str) {
        self.fleet.write(&format!("{from}/data/role"), "replica");
        self.fleet.write(&format!("{to}/data/role"), "primary");
    }

    /// The journal of a host, to be read or tampered with.
    fn journal(&self, host: &str) -> rusqlite::Connection {
        rusqlite::Connection::open(self.fleet.path(&format!("{host}/state/journal.db"))).unwrap()
    }

    /// Waits until that host alone has the watcher, and it has answered more messages there.
    fn await_on(&self, host: &str) {
        let held = |host: &str| {
            self.journal(host).query_row("SELECT count(resident) FROM custody", [], |row| row.get::<_, u32>(0)).unwrap()
        };
        wait_for("exactly one copy, beside the primary", || HOSTS.iter().all(|it| held(it) == u32::from(*it == host)));
        let before = self.sent.load(SeqCst);
        wait_for("more answers", || self.sent.load(SeqCst) >= before + 2 || self.sender.is_finished());
    }

    /// Gives the hosts that the watcher says it has worked on.
    fn finish(self) -> Value {
        self.stop.store(true, SeqCst);
        self.sender.join().unwrap();
        let mut last = self.fleet.send(WATCHER, &json!({"number": 1}));
        assert_eq!([&last["total"], &last["times"]], [self.sent.load(SeqCst) + 1, 2]);
        self.fleet.wvm(&["residents", "cancel", &self.fleet.await_resident(|_| true)]).code(0);
        assert_eq!(self.fleet.finish(&self.run)["status"], "succeeded");
        last["hosts"].take()
    }
}

#[test]
fn a_watcher_follows_the_primary_across_three_hosts_and_counts_each_message_once() {
    let Some(site) = Site::new() else { return };
    site.await_on("db-1");
    for (from, to) in [("db-1", "db-2"), ("db-2", "db-3"), ("db-3", "db-1")] {
        site.promote(from, to);
        site.await_on(to);
    }
    assert_eq!(site.finish(), json!(["db-1", "db-2", "db-3", "db-1"]));
}

/// A trigger in one journal fails the write that would end a stage, so the move stands there until a daemon is killed.
#[test]
fn the_same_holds_with_either_daemon_killed_at_each_stage_of_a_move() {
    let Some(mut site) = Site::new() else { return };
    let stages = [
        ("about to set out", true, "INSERT ON mail WHEN new.key = 'leaving'"),
        ("sent and not taken", false, "INSERT ON custody WHEN new.resident IS NOT NULL"),
        ("taken and not acknowledged", true, "INSERT ON mail WHEN new.key LIKE 'moved/%'"),
        ("acknowledged and not released", true, "DELETE ON custody WHEN old.resident IS NOT NULL"),
        ("not yet named", false, "INSERT ON bindings WHEN new.key LIKE '% resident %'"),
    ];
    let cases = stages.iter().flat_map(|stage| [(stage, true), (stage, false)]);
    site.await_on(HOSTS[0]);
    for (index, ((stage, is_senders, write), kills_sender)) in cases.enumerate() {
        let (from, to) = (HOSTS[index % 3], HOSTS[(index + 1) % 3]);
        let [stuck, victim] = [*is_senders, kills_sender].map(|is_sender| if is_sender { from } else { to });
        let mark = format!("stage {index}: {stage}");
        site.journal(stuck)
            .execute_batch(&format!("CREATE TRIGGER stage BEFORE {write} BEGIN SELECT RAISE(ABORT, '{mark}'); END"))
            .unwrap();
        site.promote(from, to);
        wait_for(&mark, || site.fleet.log(stuck).contains(&mark));
        site.fleet.kill(victim);
        site.journal(stuck).execute_batch("DROP TRIGGER stage").unwrap();
        site.fleet.start(victim);
        site.await_on(to);
    }
    assert_eq!(site.finish().as_array().unwrap().last().unwrap(), "db-2");
}
