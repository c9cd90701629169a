//! Tuples: a worklet's own, a host's stores, and their mirrors.

use serde_json::{Value, json};

use crate::harness::*;

fn on(fleet: &TestFleet, host: &str, operation: &str, with: &str) -> Value {
    let step = format!("[[step]]\nid = \"s\"\ncall = \"store.{operation}:jobs\"\nwith = {{ {with} }}");
    fleet.run(&step, &["--via", &fleet.host(host).address])["trail"][0].take()
}

fn all(fleet: &TestFleet, host: &str) -> Value {
    let tuples = on(fleet, host, "query", "")["output"]["tuples"].take();
    Value::Object(
        tuples
            .as_array()
            .unwrap()
            .iter()
            .map(|it| (it["key"].as_str().unwrap().to_owned(), it["value"].clone()))
            .collect(),
    )
}

#[test]
fn a_runs_own_tuples_travel_with_it_and_on_to_its_resident() {
    let fleet = TestFleet::of(&["a", "b"], "");
    let step = |id: &str, on: &str, call: &str, with: &str| {
        format!("[[step]]\nid = \"{id}\"\non = \"{on}\"\ncall = \"tuples.{call}\"\nwith = {{ {with} }}\n")
    };
    let manifest = [
        step(
            "put",
            "a",
            "batch",
            "put = [{ key = \"k/1\", value = { n = 1 } }, { key = \"k/2\", value = { n = 2 } }, { key = \"l\", value = { n = 2 } }]",
        ),
        step("find", "b", "query", "prefix = \"k/\", where = { n = 2 }"),
        step("stay", "a", "read", "key = \"k/1\"") + "jacket.drop_off = true",
    ];
    let run = fleet.run(&manifest.concat(), &[]);
    assert_eq!(run["trail"][1]["output"]["tuples"], json!([{"key": "k/2", "value": {"n": 2}, "expires": null}]));
    assert_eq!(run["trail"][3]["output"]["value"], json!({"n": 1}));
}

#[test]
fn a_store_is_shared_by_grant_with_atomic_batches_paging_and_expiry() {
    let fleet =
        TestFleet::of(&["a"], "[adapters.store.jobs]\n[[grant]]\nto = \"role:reader\"\nallow = [\"store.read:jobs\"]");
    on(
        &fleet,
        "a",
        "batch",
        "put = [{ key = \"a\", value = 1 }, { key = \"b\", value = 2 }, { key = \"c\", value = 3, ttl = \"1s\" }]",
    );
    has(
        &on(&fleet, "a", "batch", "expect = [{ key = \"a\", value = 0 }], delete = [\"b\"]")["error"],
        "not as expected",
    );
    has(&on(&fleet, "a", "batch", "delete = [\"b\"], put = [{ key = \"\", value = 0 }]")["error"], "is no key");
    wait_for("the tuple to expire", || all(&fleet, "a") == json!({"a": 1, "b": 2}));
    assert_eq!(on(&fleet, "a", "query", "limit = 1")["output"]["truncated"], true);
    assert_eq!(on(&fleet, "a", "query", "after = \"a\"")["output"]["tuples"][0]["key"], "b");
    on(
        &fleet,
        "a",
        "batch",
        "expect = [{ key = \"a\", value = 1 }, { key = \"z\" }], delete = [\"a\"], put = [{ key = \"z\", value = 9 }]",
    );
    assert_eq!(all(&fleet, "a"), json!({"b": 2, "z": 9}));

    let reader = person(&fleet, "kim", "reader");
    reader(&["run", "worklet.toml"]).code(0);
    on(&fleet, "a", "delete", "key = \"b\"");
    reader(&["run", "worklet.toml"]).code(1).says("store.delete:jobs");
    fleet.write("w.toml", &format!("name = \"w\"\n{}jacket.wake.tuple = \"jobs\"", note("s", "a")));
    person(&fleet, "sam", "guest")(&["run", "w.toml"]).code(1).says("store.read:jobs");
}

#[test]
fn a_jacket_wakes_for_each_tuple_that_fits_whether_it_is_there_or_yet_to_come() {
    let mut fleet = TestFleet::of(&["a"], "[adapters.store.jobs]");
    on(
        &fleet,
        "a",
        "batch",
        "put = [{ key = \"odd\", value = 5 }, { key = \"old\", value = \"stuck\" }, { key = \"fine\", value = \"done\" }]",
    );
    let step = "[[step]]\nid = \"s\"\ncall = \"files.append:data/log\"\nwith = { text = \"${ event.data.key } \" }\n";
    let id = fleet.launch(&format!(
        "{step}jacket = {{ repeat = 2, wake = {{ tuple = \"jobs\", if = \"event.data.value.startsWith('stuck')\" }} }}"
    ));
    fleet.await_waiting(&id, "a tuple in jobs");
    fleet.await_parked("a", 1);
    fleet.kill("a");
    fleet.start("a");
    on(&fleet, "a", "put", "key = \"fine\", value = \"stuck\"");
    assert_eq!((&fleet.finish(&id)["status"], fleet.read("a/data/log").as_str()), (&json!("succeeded"), "old fine "));
}

#[test]
fn a_mirror_works_while_it_is_cut_off_and_the_later_write_stands_on_both() {
    let mut fleet = TestFleet::empty();
    fleet.add("owner", "role=core", "[adapters.store.jobs]\nmirrors = \"role=edge\"");
    fleet.add("edge", "role=edge", "[adapters.store.jobs]\nowner = \"owner\"");
    fleet.add("other", "role=web", "[adapters.store.jobs]\nowner = \"owner\"");
    fleet.start_all();
    on(
        &fleet,
        "owner",
        "batch",
        "put = [{ key = \"both\", value = 0 }, { key = \"x\", value = 0 }, { key = \"y\", value = 0 }]",
    );
    wait_for("the mirror to fill", || all(&fleet, "edge") == all(&fleet, "owner"));
    assert_eq!(all(&fleet, "other"), json!({}));

    fleet.kill("owner");
    on(
        &fleet,
        "edge",
        "batch",
        "put = [{ key = \"both\", value = \"earlier\" }, { key = \"new\", value = \"edge\" }], delete = [\"x\"]",
    );
    assert_eq!(all(&fleet, "edge"), json!({"both": "earlier", "new": "edge", "y": 0}));
    fleet.kill("edge");
    fleet.start("owner");
    on(&fleet, "owner", "batch", "put = [{ key = \"both\", value = \"later\" }], delete = [\"y\"]");
    fleet.start("edge");
    for host in ["owner", "edge"] {
        wait_for("the two to agree", || all(&fleet, host) == json!({"both": "later", "new": "edge"}));
    }
}
