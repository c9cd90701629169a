//! Hosts that are given more than they can do. The benchmark's `overload` has the rates and the memory.

use std::{io::Write as _, net::TcpStream};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use wvm_types::limits;

use crate::harness::*;

#[test]
fn a_full_host_turns_new_runs_away_takes_urgent_ones_and_cancellations_and_recovers() {
    let fleet = TestFleet::of(&["a", "b"], &format!("{GATE}[limits]\nruns = 10\njunctions = 2\n"));
    let launch = || fleet.run(&gate("a"), &["--detach", "--via", "a"])["id"].take();
    let mut taken = vec![launch(), launch()];
    wait_for("both places to be taken", || fleet.read("a/data/begun").lines().count() == 2);
    taken.extend((2..8).map(|_| launch()));
    fleet.wvm(&["run", ".", "--via", "a"]).code(3).says("too near its limit of 10 runs");

    // A run that is under way is taken for a little longer, and is then kept by its sender.
    let arrive = || fleet.run(&(note("first", "b") + &gate("a")), &["--detach", "--via", "b"])["id"].take();
    let arrived = arrive();
    wait_for("it to arrive", || fleet.count("a", "SELECT count(*) FROM custody") == Some(9));
    let kept = arrive();
    fleet.await_waiting(kept.as_str().unwrap(), "too near its limit");

    let urgent = fleet.run(&(note("urgent", "a") + "jacket = { priority = 100 }"), &["--detach", "--via", "a"]);
    let begun = |id: &serde_json::Value| fleet.wvm(&["cancel", id.as_str().unwrap(), "--json"]).code(0).json();
    assert_eq!(begun(&taken[0])["status"], "cancelled");
    // It had the place that came free, though others had waited longer.
    assert_eq!(fleet.finish(urgent["id"].as_str().unwrap())["status"], "succeeded");

    fleet.write("a/data/go", "");
    for id in taken[1..].iter().chain([&arrived, &kept]) {
        assert_eq!(fleet.finish(id.as_str().unwrap())["status"], "succeeded");
    }
    assert_eq!(fleet.run(&gate("a"), &["--via", "a"])["status"], "succeeded");
}

#[test]
fn idle_and_slow_connections_do_not_use_a_host_up() {
    let most = getrlimit(Resource::Nofile).maximum;
    if most.is_some_and(|it| it < 4 * limits::CONNECTIONS as u64) {
        return skip("a limit of 16,384 open files");
    }
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let fleet = TestFleet::of(&["a"], "");
    let host = fleet.host("a");
    let crowd = |address: &str, opening: &str| {
        let connect = |_| {
            let mut stream = TcpStream::connect(address.trim_start_matches("http://")).unwrap();
            stream.write_all(opening.as_bytes()).map(|()| stream).unwrap()
        };
        Vec::from_iter((0..limits::CONNECTIONS + 500).map(connect))
    };
    let event = json!({"specversion": "1.0", "id": "1", "source": "s", "type": "t"});
    let unfinished = format!(
        "POST /v1/events HTTP/1.1\r\nAuthorization: Bearer {}\r\nContent-Length: 999\r\n\r\n{{",
        host.ingest_token
    );
    for opening in ["", &unfinished] {
        let _crowds = (crowd(&host.address, ""), crowd(&host.ingest, opening));
        assert_eq!(fleet.ingest("a", "POST /v1/events", &event) / 100, 2);
        assert_eq!(fleet.call("host.facts", "")["outcome"], "ok");
    }
}
