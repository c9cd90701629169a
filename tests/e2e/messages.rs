//! Messages to residents.

use serde_json::json;

use crate::harness::*;

const ECHO: &str = "run = \"std#echo\"\nwith = { host = \"${ host.name }\", n = \"${ event.data.n }\" }";

#[test]
fn a_message_reaches_one_or_all_by_name_or_id_and_one_to_nobody_is_an_error() {
    let fleet = TestFleet::of(&["a", "b", "c"], "");
    let run = fleet.launch(&(listener("echo", "fleet=test", ECHO) + "visit = \"all\""));
    wait_for("three exports", || fleet.wvm(&["ls", "/services/echo"]).stdout.matches("resident").count() == 3);
    let all = fleet.wvm(&["send", "/services/*", "--all", "--data", "{\"n\": 1}", "--json"]).code(0).json();
    let mut hosts: Vec<_> =
        all["residents"].as_array().unwrap().iter().map(|it| it["output"]["host"].as_str().unwrap()).collect();
    hosts.sort_unstable();
    assert_eq!(hosts, ["a", "b", "c"]);
    assert_eq!(fleet.send("/services/echo(fleet=test)", &json!({"n": 2}))["n"], 2);
    let on_c = fleet.await_resident(|it| it["host"] == "c");
    assert_eq!(fleet.send(&on_c, &json!({"n": 3})), json!({"host": "c", "n": 3}));
    assert_eq!(fleet.residents().iter().map(|it| it["rounds"].as_u64().unwrap()).sum::<u64>(), 5);

    fleet.wvm(&["send", &on_c, "--data", "{}"]).code(1).says("failed").says("n");
    assert_eq!(fleet.call("messages.send:services/echo", "data = { n = 4 }")["output"]["output"]["n"], 4);
    assert_eq!(fleet.call("messages.send:services/echo", "to = \"/services/*\"")["outcome"], "denied");
    fleet.wvm(&["send", "/services/eco"]).code(2).says("/services has no `eco`");
    fleet.wvm(&["send", "/hosts/a"]).code(2).says("finds no resident");
    fleet.wvm(&["cancel", &run]).code(0);
    fleet.wvm(&["send", &on_c]).code(1).says("no host has that resident");
    wait_for("the name to go", || fleet.wvm(&["ls", "/services/echo"]).status == Some(2));
}

#[test]
fn messages_wait_in_order_through_a_restart_and_one_that_is_sent_again_counts_once() {
    let mut fleet = TestFleet::of(&["a", "b"], "");
    fleet.launch(&listener("log", "b", "call = \"files.append:data/log\"\nwith = { text = \"${ event.data } \" }"));
    let id = fleet.await_resident(|_| true);
    fleet.wvm(&["residents", "pause", &id]).code(0);
    for n in ["1", "2", "1"] {
        fleet.wvm(&["send", "/services/log", "--data", n, "--id", n, "--no-reply"]).code(0).says("queued");
    }
    fleet.wvm(&["send", "/services/log", "--data", "3", "--id", "3", "--timeout", "500ms"]).code(4).says("--id 3");
    fleet.kill("b");
    fleet.wvm(&["send", "/services/log", "--data", "0", "--timeout", "500ms"]).code(1).says("not delivered");
    let mut sender = Guard::spawn(&mut fleet.command(&["send", "/services/log", "--data", "4", "--timeout", "1m"]));
    fleet.start("b");
    fleet.wvm(&["residents", "resume", &id]).code(0);
    assert!(sender.0.wait().unwrap().success());
    fleet.wvm(&["send", "/services/log", "--data", "3", "--id", "3"]).code(0);
    assert_eq!(fleet.read("b/data/log"), "1 2 3 4 ");
}

#[test]
fn sending_and_watching_each_take_a_grant() {
    let fleet =
        TestFleet::of(&["a", "b"], "[[grant]]\nto = \"role:auditor\"\nallow = [\"messages.watch:services/open\"]");
    fleet.launch(&(listener("open", "b", ECHO) + &listener("closed", "b", ECHO)));
    fleet.await_resident(|it| it["step"] == "closed");
    person(&fleet, "kim", "auditor")(&["send", "/services/open"]).code(1).says("messages.send:services/open");
    fleet.write("w.toml", "name = \"w\"\nstep = [{ id = \"s\", on = \"a\", call = \"messages.send:services/open\" }]");
    person(&fleet, "sam", "guest")(&["run", "w.toml"]).code(1).says("a does not grant `messages.send:services/open`");
    let home = fleet.path("kim");
    let mut auditor =
        Follower::start(&fleet, "auditor", &["messages", "/services/*", "--home", home.to_str().unwrap()]);
    let mut admin = Follower::start(&fleet, "admin", &["messages", "/.../closed(fleet=test)"]);
    [("closed", 1), ("open", 2), ("closed", 3)]
        .into_iter()
        .for_each(|(name, n)| drop(fleet.send(&format!("/services/{name}"), &json!({"n": n}))));
    assert_eq!([auditor.next(), admin.next(), admin.next()].map(|data| data["n"].clone()), [2, 1, 3]);
}
