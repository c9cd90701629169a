//! Looking after a host: secrets, the audit log, backups and `wvm doctor`.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::harness::*;

const SECRET: &str = "hunter2 \"and\" more";

#[test]
fn a_secret_reaches_its_command_and_nothing_that_is_kept_or_sent() {
    let mut fleet = TestFleet::empty();
    let script = "printf %s \"$KEY\" > data/got; echo \"key=$KEY\"; echo \"bad $KEY\" >&2; exit $0";
    let command = format!(
        "argv = {}\nargs = [\"[01]\"]\ncwd = \".\"\nenv = {{ KEY = \"${{secret.db}}\" }}",
        json!(["sh", "-c", script])
    );
    fleet.add("a", "fleet=test", "");
    fleet.add(
        "b",
        "fleet=test",
        &format!("[secrets]\ndb = {{ file = \"db.key\" }}\n[adapters.exec.commands.leak]\n{command}"),
    );
    fleet.write("b/db.key", &format!("{SECRET}\r\n"));
    fleet.start_all();
    let leak = |code| {
        fleet.run(
            &format!("[[step]]\nid = \"s\"\non = \"b\"\ncall = \"exec.run:leak\"\nwith = {{ args = [\"{code}\"] }}"),
            &[],
        )
    };
    assert_eq!(leak(0)["trail"][0]["output"]["stdout"], "key=[secret db]\n");
    has(&leak(1)["error"], "[secret db]");
    assert_eq!(fleet.read("b/data/got"), SECRET);
    let found = wvm(Command::new("grep").args(["-rl", "hunter2", "."]).current_dir(&fleet.fleet.dir)).stdout;
    assert_eq!(found.lines().collect::<std::collections::BTreeSet<_>>(), ["./b/data/got", "./b/db.key"].into());

    assert!(!fleet.reload("b", |file| file.replace("secret.db", "secret.bd")));
    assert!(fleet.log("b").contains("there is no secret `bd`"));
}

#[test]
fn the_audit_log_has_each_change_and_no_read_or_dry_run() {
    let mut fleet = TestFleet::of(&["a", "b"], GATE);
    let failing = "[[step]]\nid = \"look\"\ncall = \"files.read:data/none\"";
    fleet.run(&note("dry", "a"), &["--dry-run"]);
    let run = fleet.run(&[&undoable("one", "a"), &note("two", "b"), failing].concat(), &[]);
    let cut_short = fleet.launch(&gate("b"));
    wait_for("the command", || fleet.path("b/data/begun").exists());
    fleet.kill("b");
    fleet.start("b");
    fleet.finish(&cut_short);

    let audit = |args: &[&str]| fleet.wvm(&[&["audit", "--json"], args].concat()).code(0).json()["changes"].take();
    let line = |it: &Value| {
        ["host", "step", "undo", "capability", "outcome"].map(|key| it[key].to_string()).join(" ").replace('"', "")
    };
    let all = audit(&[]);
    assert_eq!(
        all.as_array().unwrap().iter().map(line).collect::<Vec<_>>(),
        [
            "b gate false exec.run:gate interrupted",
            "a one true files.append:data/log ok",
            "b two false files.append:data/log ok",
            "a one false files.append:data/log ok"
        ]
    );
    assert_eq!((&all[1]["run"], &all[1]["signer"]), (&run["id"], &json!("dev")));
    assert_eq!(audit(&["--host", "a", "--limit", "1"]), json!([all[1]]));
}

#[test]
fn a_backup_of_a_running_host_restores_its_history_and_gauges_with_its_runs_in_doubt() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    let waiting = |id, event| format!("{}jacket = {{ wake = {{ event = \"{event}\" }} }}", note(id, "b"));
    fleet.apply("name = \"g\"\non = \"b\"\nprobe = [{ id = \"p\", call = \"host.facts\", every = \"1s\" }]");
    let old = fleet.run(&note("old", "b"), &["--via", "b"])["id"].as_str().unwrap().to_owned();
    let (moved_on, stayed) = (fleet.launch(&waiting("first", "one")), fleet.launch(&waiting("second", "two")));
    fleet.await_parked("b", 2);
    let backup = |way| fleet.wvm(&["backup", way, "copy", "--config", "b/wvm.toml"]);
    backup("create").code(0);
    backup("create").code(2).says("exists already");
    backup("restore").code(2).says("in use");
    fleet.emit("b", "one", &json!({}));
    fleet.finish(&moved_on);

    fleet.kill("b");
    backup("restore").code(2).says("has a journal");
    fs::remove_dir_all(fleet.path("b/state")).unwrap();
    backup("restore").code(0).says("2 runs in doubt");
    fleet.start("b");
    assert_eq!(fleet.wvm(&["status", &old, "--json", "--via", "b"]).json()["status"], "succeeded");
    fleet.await_samples("b");
    has(&fleet.await_status(&stayed, "in-doubt")["waiting_for"], "restored from a backup");
    wait_for("the copy that is out of date to go", || fleet.log("b").contains("dropped the restored copy"));
    fleet.emit("b", "one", &json!({}));
    fleet.wvm(&["resolve", &stayed, "--retry"]);
    fleet.await_waiting(&stayed, "two");
    fleet.emit("b", "two", &json!({}));
    assert_eq!(fleet.finish(&stayed)["status"], "succeeded");
    assert_eq!(fleet.read("b/data/log"), "old first second ");
}

#[test]
fn the_doctor_finds_a_closed_port_an_idle_grant_a_refused_reload_and_a_blind_gauge() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    fleet.wvm(&["doctor"]).code(0).says("Nothing is amiss");
    fleet.wvm(&["doctor", "--config", "b/wvm.toml"]).code(0);

    assert!(fleet.reload("a", |file| file + "[[grant]]\nto = \"role:dev\"\nallow = [\"service.restart:ngnix\"]"));
    assert!(!fleet.reload("b", |file| file + "[[grant"));
    fleet.apply("name = \"g\"\non = \"role=none\"\nprobe = [{ id = \"p\", call = \"host.facts\", every = \"1s\" }]");
    fleet.kill("c");
    let found = fleet.wvm(&["doctor", "--json"]).code(1).json()["findings"].take();
    for (about, problem) in
        [("a", "ngnix"), ("b", "a reload was refused"), ("c", "does not answer"), ("gauge g", "no host that answers")]
    {
        let is_it = |it: &Value| it["about"] == about && it["problem"].as_str().unwrap().contains(problem);
        assert!(found.as_array().unwrap().iter().any(is_it), "{about}: {problem} is not in {found:#}");
    }
    fleet.wvm(&["doctor", "--config", "c/wvm.toml"]).code(1).says("nothing answers at");
}

#[test]
fn the_doctor_finds_a_skewed_clock_and_a_certificate_near_its_end() {
    let Some(faketime) = program(&["faketime"]) else { return };
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", "");
    fleet.start_all();
    let later = |by: &str, args: &[&str]| {
        let mut command = Command::new(&faketime);
        command.args(["--exclude-monotonic", "-f", by, WVM, "doctor"]).args(args);
        wvm(command.env("WVM_HOME", fleet.fleet.home()).current_dir(&fleet.fleet.dir))
    };
    later("+150", &[]).code(1).says("behind this machine's");
    later("+700d", &["--config", "a/wvm.toml"]).code(1).says("its certificate ends at");
}
