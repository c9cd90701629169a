//! Worklets that are one program in Rust. `agents/routes` has their routes, and `envelopes` the forged steps.

use std::{fs, sync::LazyLock};

use serde_json::{Value, json};

use crate::{harness::*, manual::code_blocks, registry::registry};

/// The folder of the program, once it is built.
pub fn routes() -> Option<String> {
    static BUILT: LazyLock<bool> = LazyLock::new(|| build(&in_repository("agents/routes")).is_some());
    BUILT.then(|| in_repository("agents/routes").to_str().unwrap().to_owned())
}

struct Trial {
    fleet: TestFleet,
    program: String,
}

impl Trial {
    fn new() -> Option<Self> {
        let program = routes()?;
        let mut fleet = TestFleet::empty();
        for (name, labels) in [("a", "fleet=test"), ("b", "fleet=test"), ("outside", "fleet=other")] {
            fleet.add(name, labels, "");
        }
        fleet.start_all();
        Some(Self { fleet, program })
    }

    fn take(&self, route: &str, args: &[&str]) -> Value {
        let take = format!("-ptake={route}");
        self.fleet.wvm(&[&["run", &self.program, &take, "--json", "--via=a"], args].concat()).json()
    }

    fn launch(&self, route: &str) -> String {
        self.take(route, &["--detach"])["id"].as_str().unwrap().to_owned()
    }

    /// What has been written on a host since this was last asked.
    fn written(&self, host: &str) -> String {
        let text = self.fleet.read(&format!("{host}/data/log"));
        self.fleet.write(&format!("{host}/data/log"), "");
        text
    }
}

#[test]
fn variables_loops_and_failures_work_across_hops() {
    let Some(trial) = Trial::new() else { return };
    let run = trial.take("relay", &[]);
    assert_eq!((&run["status"], &run["output"]), (&json!("succeeded"), &json!("${ run.id }++++")), "{run}");
    assert_eq!(trail(&run), ["note@a ok", "note@b ok", "note@a ok", "note@b ok", "(program)@- ok"]);
    assert_eq!(run["trail"][4]["logs"], json!(["the word has come back"]));
    assert_eq!(trial.written("b"), "${ run.id }+ ${ run.id }+++ ");

    let id = run["id"].as_str().unwrap();
    trial.fleet.wvm(&["rerun", id, "--from", "note"]).code(2).says("only be rerun from its beginning");
    trial.fleet.wvm(&["rerun", id]).code(0).says("output: \"${ run.id }++++\"");

    trial.fleet.write("b/data/broken", "");
    let run = trial.take("results", &[]);
    assert_eq!(run["output"], json!({"a": "x", "b": "Failed", "outside": "Denied", "nobody": "Unreachable"}), "{run}");

    trial.written("a");
    let run = trial.take("roll", &[]);
    assert_eq!(run["status"], "rolled-back", "{run}");
    assert_eq!(run["error"], "step `note` on b: b is broken");
    assert_eq!(trial.written("a"), "roll undo-roll ");

    let run = trial.take("child", &[]);
    assert_eq!((&run["status"], &run["error"]), (&json!("rolled-back"), &json!("the parent fails")), "{run}");
    assert!(trial.written("b").ends_with("child undo-child "));
}

#[test]
fn a_route_function_that_goes_wrong_fails_the_run_with_the_reason_and_the_run_undoes() {
    let Some(trial) = Trial::new() else { return };
    for (route, why) in [
        ("loop", "the route function ran out of fuel"),
        ("panic", "the route function panicked at routes/src/lib.rs"),
        ("no-batch", "a `batch` has at least one host"),
    ] {
        let run = trial.take(route, &[]);
        has(&run["error"], why);
        assert_eq!((&run["status"], trial.written("a").as_str()), (&json!("rolled-back"), "before undo-before "));
    }
    let run = trial.take("stop", &[]);
    assert_eq!((&run["status"], trial.written("a").as_str()), (&json!("failed"), "before "));
    has(&run["remains_changed"][0]["why"], "asked for no undo");
}

#[test]
fn a_program_waits_for_people_and_events_and_goes_on_after_its_hosts_restart() {
    let Some(mut trial) = Trial::new() else { return };
    let id = trial.launch("ask");
    trial.fleet.await_waiting(&id, "an answer (number) by someone with the role `dev`: How many?");
    trial.fleet.wvm(&["approve", &id, "-pnumber=10"]).code(2).says("above the maximum");
    trial.fleet.wvm(&["approve", &id, "-pnumber=7"]).code(0);
    assert_eq!(trial.fleet.finish(&id)["output"], "7");
    let id = trial.launch("ask");
    trial.fleet.await_waiting(&id, "How many?");
    trial.fleet.wvm(&["deny", &id, "--reason", "not now"]).code(0);
    has(&trial.fleet.finish(&id)["error"], "step `how_many`: dev denied it: not now");

    let [id, cancelled] = ["wait"; 2].map(|route| trial.launch(route));
    for id in [&id, &cancelled] {
        trial.fleet.await_waiting(id, "the event `go`");
    }
    trial.fleet.wvm(&["cancel", &cancelled]).code(0);
    assert_eq!(trial.fleet.finish(&cancelled)["status"], "cancelled");
    for host in ["a", "b"] {
        trial.fleet.kill(host);
        trial.fleet.start(host);
    }
    trial.fleet.emit("b", "go", &json!({}));
    assert_eq!(trial.fleet.finish(&id)["output"], "last");
    assert_eq!(trial.written("a"), "first first undo-first last ");
}

#[test]
fn a_program_is_planned_rehearsed_pushed_and_dispatched_like_any_worklet() {
    let Some(trial) = Trial::new() else { return };
    let Trial { fleet, program } = &trial;
    fleet.wvm(&["check", program]).code(0).says("worklet routes");
    fleet.wvm(&["plan", program, "-ptake=relay"]).code(0).says("note  within fleet=test").says("files.append:data/log");
    fleet.wvm(&["plan", program, "-ptake=relay", "--mermaid"]).code(0).says("route <--> s1");

    let run = trial.take("relay", &["--dry-run"]);
    assert_eq!((&run["status"], &run["trail"][3]["calls"][1]["result"]), (&json!("succeeded"), &json!("withheld")));
    let run = trial.take("ask", &["--dry-run"]);
    assert_eq!(trail(&run), ["how_many@- ok", "(program)@- skipped"]);
    fleet.wvm(&["status", run["id"].as_str().unwrap()]).says("the program stopped early");
    fleet.wvm(&["run", program, "-ptake=walk", "-pcount=-1"]).code(2).says("`count`").says("below the minimum of 0");
    assert_eq!(trial.written("a") + &trial.written("b"), "");

    let Some((_registry, address)) = registry(fleet, "") else { return };
    let tag = format!("oci://{address}/routes:1");
    fleet.wvm(&["push", program, &tag]).code(0).says("junctions.wasm").says("child.toml");
    let rule =
        format!("id = 'r'\nfrom = 'events'\nwhen = \"event.type == 'x'\"\ndispatch = '{tag}'\nparams.take = 'roll'");
    fleet.write("gauge.toml", &format!("name = 'g'\non = 'outside'\n[[rule]]\n{rule}"));
    fleet.wvm(&["apply", "gauge.toml"]).code(0);
    fleet.emit("outside", "x", &json!({}));
    let dispatched = until("the rule's run", || fleet.runs().into_iter().find(|run| !run["cause"].is_null()));
    assert_eq!(fleet.finish(dispatched["id"].as_str().unwrap())["output"], 2);
}

#[test]
fn a_new_program_works_as_it_is_made_and_its_mistakes_are_found_before_it_runs() {
    let fleet = TestFleet::of(&["a"], "");
    fleet.wvm(&["new", "hello", "--program"]).code(0);
    assert!(!fleet.path("hello/worklet.toml").exists());
    if build(&fleet.path("hello")).is_none() {
        return;
    }
    fleet.wvm(&["test", "hello"]).code(0).says("1 passed");
    fleet.wvm(&["run", "hello", "-pgreeting=hey"]).code(0).says("hey from a");

    let source = fleet.read("hello/src/lib.rs");
    let check = |right: &str, wrong: &str| {
        assert!(source.contains(right));
        fs::write(fleet.path("hello/src/lib.rs"), source.replace(right, wrong)).unwrap();
        fleet.wvm(&["check", "hello"])
    };
    check("greeting.cpus", "greeting.cups").code(2).says("no field `cups`");
    check(".with(params.greeting)", "").code(2).says("no method named `run`");
    check("timeout =", "timout =").code(2).says("src/lib.rs:19: in `greet`, `timout`").says("did you mean `timeout`?");
    check("within = \"*\", ", "").code(2).says("src/lib.rs:19: in `greet`, `within`: say where it may run");
    for page in ["README.md", "docs/programs.md"] {
        check(&source, &code_blocks(page, "rust")[0]).code(0);
    }
}
