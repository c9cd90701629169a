//! Steps that wait for people.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_quorum_of_others_with_the_role_approves_across_a_restart() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    let approval = "approval = { role = \"admin\", quorum = 2, second_person = true, message = \"really?\" }";
    let id = fleet.launch(&[&note("one", "b"), &note("two", "a"), approval].concat());
    has(
        &fleet.await_status(&id, "waiting")["waiting_for"],
        "approval by 2 with the role `admin`, other than dev: really?",
    );
    fleet.wvm(&["approve", &id]).code(2).says("asks for a second person");
    person(&fleet, "guest", "guest")(&["approve", &id]).code(2).says("takes the role `admin`");
    {
        let first = person(&fleet, "first", "admin");
        first(&["approve", &id, "--step", "one"]).code(2).says("the step that waits is `two`");
        first(&["approve", &id]).code(0);
        first(&["approve", &id]).code(0);
    }
    fleet.kill("b");
    fleet.start("b");
    wait_for("the tally", || {
        fleet.await_status(&id, "waiting")["waiting_for"].as_str().unwrap().contains("(so far first)")
    });
    assert_eq!(fleet.read("a/data/log"), "");

    person(&fleet, "second", "admin")(&["approve", &id]).code(0);
    let run = fleet.finish(&id);
    assert_eq!(trail(&run), ["one@b ok", "two@- ok", "two@a ok"]);
    assert_eq!(run["trail"][1]["output"]["approved_by"], json!(["first", "second"]));
    fleet.wvm(&["approve", &id]).code(2).says("not waiting for a person");
}

#[test]
fn a_denial_and_a_deadline_fail_the_step() {
    let fleet = TestFleet::of(&["a"], "");
    let manifest = |within: &str| {
        [undoable("one", "a"), note("two", "a"), format!("approval = {{ role = \"dev\", within = \"{within}\" }}")]
            .concat()
    };
    let id = fleet.launch(&manifest("1h"));
    fleet.await_status(&id, "waiting");
    fleet.wvm(&["deny", &id, "--reason", "not on a Friday"]).code(0);
    let run = fleet.finish(&id);
    assert_eq!(trail(&run), ["one@a ok", "two@- denied", "one@a undone"]);
    has(&run["error"], "dev denied it: not on a Friday");
    assert_eq!(trail(&fleet.run(&manifest("100ms"), &[]))[1], "two@- timeout");
    assert_eq!(fleet.run(&manifest("1h"), &["--dry-run"])["status"], "succeeded");
    assert_eq!(fleet.read("a/data/log"), "one undo-one ".repeat(2));
}

#[test]
fn an_answer_is_typed_and_reaches_the_step() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let input = "input = { size = { type = \"int\", max = 9 }, where = { type = \"host\", default = \"b\" } }";
    let step = "[[step]]\nid = \"grow\"\non = \"${ input.where }\"\nrun = \"std#echo\"\nwith = { twice = \"${ input.size * 2 }\" }\n";
    let id = fleet.launch(&format!("{step}approval = {{ role = \"dev\", {input} }}"));
    has(&fleet.await_status(&id, "waiting")["waiting_for"], "an answer (size, where)");
    fleet.wvm(&["approve", &id]).code(2).says("`size` has no default");
    fleet.wvm(&["answer", &id, "-p", "size=10"]).code(2).says("above the maximum");
    fleet.wvm(&["answer", &id, "-p", "size=4"]).code(0);
    let last = fleet.finish(&id)["trail"][1].clone();
    assert_eq!((&last["host"], &last["output"]), (&json!("b"), &json!({"twice": 8})));
}

#[test]
fn each_pass_of_a_loop_is_undone_with_its_own_answer() {
    let fleet = TestFleet::of(&["a"], "");
    let step = undoable("go", "a").replace("\"undo-go ", "\"undo-${ input.word } ");
    let id = fleet.launch(
        &(step
            + "next = \"go\"\nmax_passes = 2\napproval = { role = \"dev\", input = { word = { type = \"string\" } } }"),
    );
    for (entries, word) in [(0, "word=one"), (2, "word=two")] {
        wait_for("the question", || trail(&fleet.await_status(&id, "waiting")).len() == entries);
        fleet.wvm(&["answer", &id, "-p", word]).code(0);
    }
    assert_eq!(fleet.finish(&id)["status"], "rolled-back");
    assert_eq!(fleet.read("a/data/log"), "go go undo-two undo-one ");
}
