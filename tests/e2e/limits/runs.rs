//! A run: what it is launched with, what it is sent, and its trail.

use wasm_encoder::{CustomSection, Encode as _};
use wvm_worklet::Amendment;

use super::*;

#[test]
fn what_it_is_launched_with() {
    let trial = Trial::of(&["a"], "");
    trial.both("256 KiB", (limits::PARAMS_BYTES - 16, 1_000_000), |n| {
        trial.try_run(&format!("params.p = {{ type = \"string\", default = \"{}\" }}\n{}", x(n), note("s", "a")))
    });
    trial.both("48", (limits::JSON_DEPTH - 2, 70), |n| {
        trial.try_run(&format!(
            "[[step]]\nid = \"s\"\nrun = \"std#echo\"\nwith.v = {}1{}",
            "[".repeat(n),
            "]".repeat(n)
        ))
    });
    trial.both("2 MiB", (20, 200), |n| {
        let child = |it| format!("name = 'c{it}'\n[[step]]\nid = 's'\nrun = 'std#echo'\nwith.v = '{}'", x(100 * KIB));
        (0..n).for_each(|it| drop(trial.write(&format!("c{it}.toml"), &child(it))));
        trial.try_run(&each(n, "\n", |it| format!("[[step]]\nid = 's{it}'\nif = 'false'\nworklet = 'c{it}.toml'")))
    });
    trial.both("MiB", (32 * MIB, 200 * MIB), |n| {
        let mut module = [&wvm_node::builtin::STD[..], &[0]].concat();
        CustomSection { name: "x".into(), data: vec![0; n - module.len() - 6].into() }.encode(&mut module);
        fs::write(trial.path("junctions.wasm"), module).unwrap();
        trial.try_run("[[step]]\nid = 's'\nrun = '#echo'")
    });
}

#[test]
fn answers_and_edits() {
    let trial = Trial::of(&["a"], GATE);
    let bounds = "reroute = { by = 'role:admin', write = ['k'] }\n";
    let waiting = || {
        let id =
            trial.launch(&[bounds, &note("s", "a"), "approval = { role = 'admin', input.k.type = 'string' }"].concat());
        (trial.await_waiting(&id, "an answer"), id).1
    };
    for (command, flag) in [("answer", "-p"), ("reroute", "--set")] {
        trial
            .both("16 KiB", (15 * KIB, 120_000), |n| trial.order(&[command, &waiting(), flag, &format!("k={}", x(n))]));
    }

    let client = trial.client();
    let amend = async |id: &str, wait: &str, key: String| {
        let edits = serde_json::from_value(json!([{"set": {key: 1}}])).unwrap();
        let amendment = Amendment { run: id.parse().unwrap(), edits, at: clock::now() };
        client.post_signed(&format!("/v1/amendments?wait={wait}"), &amendment).await
    };
    let id = trial.launch(&[bounds, &gate("a")].concat());
    wait_for("the step to begin", || trial.path("a/data/begun").exists());
    trial.fill("272", (limits::AMENDMENTS, 600), async |it| amend(&id, "0s", format!("k{it}")).await);
    trial.write("a/data/go", "");
    assert!(count(&trial.finish(&id)["trail"]) <= 1 + limits::EDITS_REFUSED);

    let id = waiting();
    trial.fill("pending", (limits::EDITS_REFUSED, 48), async |it| {
        let wait = if it < limits::EDITS_REFUSED { "25s" } else { "100ms" };
        let outcome = amend(&id, wait, format!("k{it}")).await?["outcome"].take();
        if outcome == "refused" { Ok(()) } else { Err(outcome.to_string()) }
    });
}

#[test]
fn crashes_during_a_step() {
    let (mut fleet, times) = (TestFleet::of(&["a"], GATE), limits::RESUMES as usize + 1);
    let id = fleet.launch(&(gate("a") + "jacket.idempotent = true"));
    for time in 1..=times {
        wait_for("the step to begin again", || fleet.read("a/data/begun").lines().count() == time);
        fleet.kill("a");
        fleet.start("a");
    }
    assert_eq!(trail(&fleet.finish(&id)), ["gate@a interrupted"]);
}

fn megabytes(steps: usize) -> String {
    each(steps, "", |it| format!("[[step]]\nid = 's{it}'\n{}", swell("what = 'output', bytes = 1000000")))
}

#[test]
#[ignore = "xtask/limits runs it"]
fn its_trail() {
    let Some(trial) = Trial::of(&["a"], "").with_junctions() else { return };
    trial.both("8 MiB", (8, 1000), |n| trial.try_run(&megabytes(n)));
    trial.write("child.toml", &format!("name = 'c'\n{}", note("s", "a")));
    trial.both("4 MiB", (4, 8), |n| trial.try_run(&(megabytes(n) + "[[step]]\nid = 'c'\nworklet = 'child.toml'")));

    let steps = |n: usize| {
        let step = |it| format!("[[step]]\nid = 's{it}'\nrun = 'std#echo'\nmax_passes = 1000\n");
        let count = "[[step]]\nid = 'n'\nrun = 'std#set'\nwith.n = '${ (has(state.n) ? state.n : 0) + 1 }'\n";
        // A pass has an entry for each step, and one for each `max_passes` and for the `next`.
        format!("{}{count}next = [{{ if = 'state.n < {}', goto = 's0' }}]", each(63, "", step), n / 128)
    };
    trial.both("4096", (limits::VISITS - 128, 64_000), |n| trial.try_run(&steps(n)));
}

/// The cap has no room for a copy of the trail for each host.
#[test]
#[ignore = "xtask/limits runs it"]
fn the_clones_of_a_large_run() {
    let Some(trial) = Trial::of(&["a"], "").with_junctions() else { return };
    let wave = |count: usize| {
        let hosts = each(count, ", ", |it| format!("'h{it}'"));
        megabytes(7) + &format!("[[step]]\nid = 'w'\non = [{hosts}]\nvisit = 'all'\nrun = 'std#echo'\n")
    };
    let why = trial.try_run(&(wave(limits::CLONES) + "join = { need = 'all', within = '1s' }")).unwrap_err();
    assert!(why.contains("step `w`"), "{why}");

    // Only 18 such clones are out at once, so some of 24 are held back. This runs without the cap, which is meant for
    // one host, since `wvm test` has all 24 in one process.
    trial.write("worklet.toml", &format!("name = 'w'\n{}", wave(24)));
    let hosts = each(24, "\n", |it| format!("hosts.h{it} = {{}}"));
    trial.write("tests/t.toml", &format!("expect.status = 'succeeded'\n{hosts}"));
    trial.fleet.wvm(&["test", "."]).code(0);
}

#[test]
#[ignore = "xtask/limits runs it"]
fn a_page_of_large_runs() {
    let Some(trial) = Trial::of(&["a"], "").with_junctions() else { return };
    trial.both("kept 17.", (16, 64), |n| {
        (0..n).try_for_each(|_| trial.try_run(&megabytes(1)).map(drop))?;
        all_of(n, count(&trial.order(&["runs", "--json"])?["runs"]))
    });
}

#[test]
#[ignore = "xtask/limits runs it"]
fn the_hosts_of_a_step() {
    let trial = Trial::offline();
    trial.write("w/worklet.toml", "name = 'w'\n[[step]]\nid = 's'\non = '*'\nvisit = 'all'\nrun = 'std#echo'");
    // Each host of a test is a whole node, so 4,000 would not fit in the trial's memory. 500 are two waves.
    trial.both("4096", (500, 20_000), |n| {
        let hosts = each(n, "\n", |it| format!("hosts.h{it} = {{}}"));
        trial.write("w/tests/t.toml", &format!("expect.status = 'succeeded'\n{hosts}"));
        trial.order(&["test", "w"])
    });
}
