//! Guards, branches, loops and failure rules, and `wvm plan`.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_guard_skips_a_step_or_a_host_and_is_never_true_by_accident() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let steps = [
        note("never", "gone") + "if = \"params.go\"\n",
        note("some", "*") + "visit = \"all\"\nbatch = 1\nif = \"host.name != 'a'\"\n",
        note("again", "a").replace("\"a\"", "{ step = \"some\" }"),
        note("broken", "a") + "if = \"state.missing\"\n",
    ];
    let run =
        fleet.run(&("params = { go = { type = \"bool\", default = false } }\n".to_owned() + &steps.concat()), &[]);
    assert_eq!(trail(&run), ["never@- skipped", "some@a skipped", "some@b ok", "again@b ok", "broken@- failed"]);
    has(&run["error"], "if `state.missing` cannot be evaluated");
    assert_eq!(fleet.read("a/data/log"), "");
}

#[test]
fn a_loop_goes_round_until_its_condition_or_its_bound_and_each_pass_is_undone() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let count = "[[step]]\nid = \"count\"\non = \"a\"\nrun = \"std#set\"\nwith = { n = \"${ has(state.n) ? state.n + 1 : 1 }\" }\n";
    let manifest = |times: u32| {
        let next = format!(
            "next = [{{ if = \"state.n < {times}\", goto = \"work\" }}, {{ if = \"state.n == 1\", goto = \"end\" }}]\n"
        );
        [&undoable("work", "b"), "max_passes = 3\n", count, &next, &note("after", "a")].concat()
    };
    assert_eq!(trail(&fleet.run(&manifest(1), &[])), ["work@b ok", "count@a ok"]);
    let run = fleet.run(&manifest(3), &[]);
    assert_eq!((&run["state"]["n"], trail(&run).len(), fleet.read("a/data/log").as_str()), (&json!(3), 7, "after "));

    fleet.write("b/data/log", "");
    let run = fleet.run(&manifest(9), &[]);
    has(&run["error"], "3 times already, its `max_passes`");
    assert_eq!(
        (&run["status"], fleet.read("b/data/log")),
        (&json!("rolled-back"), "work ".repeat(3) + &"undo-work ".repeat(3))
    );
}

#[test]
fn each_kind_of_failure_has_its_own_rule() {
    let fleet = TestFleet::of(&["a"], "");
    let handler = "[[step]]\nid = \"handler\"\nrun = \"std#echo\"\nwith = { why = \"${ steps.it.error }\" }\n";
    let run = |action: &str| {
        let rules = "on_failure = { denied = \"stop\", unreachable = \"continue\", failed = { goto = \"handler\" } }\n";
        fleet.run(
            &[&undoable("one", "a"), "[[step]]\nid = \"it\"\nnext = \"end\"\n", action, "\n", rules, handler].concat(),
            &[],
        )
    };
    let handled = run("call = \"files.read:data/none\"");
    assert_eq!(trail(&handled), ["one@a ok", "it@a failed", "handler@a ok"]);
    has(&handled["trail"][2]["output"]["why"], "No such file");
    assert_eq!(run("call = \"exec.run:none\"")["status"], "failed");
    assert_eq!(run("call = \"host.facts\"\non = \"role=none\"")["status"], "succeeded");
    assert_eq!(
        run("run = \"std#sleep\"\nwith = { seconds = 60 }\njacket = { timeout = \"50ms\" }")["status"],
        "rolled-back"
    );
}

#[test]
fn a_step_is_reassigned_unless_the_end_of_its_change_is_unknown() {
    let fleet = TestFleet::of(&["a", "b", "c"], GATE);
    let read = "[[step]]\nid = \"read\"\non = \"*\"\ncall = \"files.read:data/it\"\non_failure = \"reassign\"\n";
    let nowhere = fleet.run(read, &[]);
    assert_eq!(trail(&nowhere).iter().filter(|entry| entry.ends_with(" failed")).count(), 3);
    has(&nowhere["error"], "failed on every host");
    fleet.write("c/data/it", "x");
    let run = fleet.run(&(read.to_owned() + &note("there", "a").replace("\"a\"", "{ step = \"read\" }")), &[]);
    assert!(trail(&run).ends_with(&["read@c ok".into(), "there@c ok".into()]), "{run}");

    for (idempotent, timeouts) in [(false, 1), (true, 3)] {
        let run = fleet.run(
            &(gate("*")
                + &format!("on_failure = \"reassign\"\njacket = {{ timeout = \"1s\", idempotent = {idempotent} }}")),
            &[],
        );
        assert_eq!(trail(&run).iter().filter(|entry| entry.ends_with(" timeout")).count(), timeouts);
    }
}

#[test]
fn check_finds_unknown_and_unreachable_steps_and_unbounded_loops() {
    let fleet = TestFleet::empty();
    for (first, second, why) in [
        ("next = \"tow\"", "", "did you mean `two`?"),
        ("next = \"end\"", "", "nothing leads to step `two`"),
        ("", "on_failure = { goto = \"one\" }", "bound that with `max_passes`"),
        ("if = \"steps.two.output\"", "", "`steps.two` is not known here"),
        ("on_failure = { timout = \"stop\" }", "", "did you mean `timeout`?"),
        ("batch = 2", "", "`batch` takes visit = \"all\""),
    ] {
        fleet.write(
            "worklet.toml",
            &format!("name = \"w\"\n{}{first}\n{}{second}\n", note("one", "a"), note("two", "a")),
        );
        fleet.wvm(&["check"]).code(2).says(why);
    }
}

#[test]
fn plan_shows_hosts_and_capabilities_with_the_profiles_parameters_and_launches_nothing() {
    let mut fleet = TestFleet::empty();
    [("lb-1", "role=lb"), ("lb-2", "role=lb"), ("web-1", "role=web")]
        .iter()
        .for_each(|(name, label)| fleet.add(name, label, ""));
    fleet.start_all();
    let example = in_repository("agents/examples/heal-web");
    let plan = |args: &[&str]| fleet.wvm(&[&["plan", example.to_str().unwrap()], args].concat());
    fleet.write(
        "operator/profile.toml",
        "[params]\nhost = \"web-1\"\nunused = 1\n[worklet.heal-web]\nservice = \"api\"",
    );
    // These hosts define none of its commands.
    let steps = plan(&["--json"]).code(1).json()["steps"].clone();
    assert_eq!([&steps[1]["hosts"], &steps[2]["hosts"]], [&json!(["web-1"]), &json!(["lb-1", "lb-2"])]);
    assert_eq!(steps[1]["needs"][0], "service.restart:api");
    plan(&["-p", "service=nginx", "-p", "host=web-9"]).says("service.restart:nginx").says("web-9 (not in the fleet)");
    plan(&["--mermaid"]).says("flowchart TD").says("s1[\"repair<br>on web-1\"]").says("s1 --> s2");
    assert!(fleet.runs().is_empty());

    fleet.write("operator/profile.toml", "[worklet.heal-web]\nservce = \"api\"");
    plan(&[]).code(2).says("profile.toml").says("did you mean `service`?");
}
