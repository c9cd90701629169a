use wvm::{json, testing::Fleet};

use super::*;

fn info(offset: u64) -> wvm::Value {
    json!({"ok": true, "body": format!("tcp_port:6379\r\nrole:slave\r\nslave_repl_offset:{offset}\r\n")})
}

/// The old primary is dead, and db-3 has more of its data than db-2.
fn fleet() -> Fleet {
    Fleet::new()
        .host("lb-1", "role=lb")
        .host("db-1", "role=db,ip=10.0.0.1")
        .host("db-2", "role=db,ip=10.0.0.2")
        .host("db-3", "role=db,ip=10.0.0.3")
        .down("db-1")
        .answer("db-2", "tcp.check:redis", info(100))
        .answer("db-3", "tcp.check:redis", info(200))
}

fn fail_over(fleet: Fleet, haproxy_says: &str) -> wvm::testing::Run<Host> {
    fleet
        .answer("role=db", "tcp.request:redis", json!({"ok": true, "body": "+OK"}))
        .answer("lb-1", "tcp.request:haproxy", json!({"ok": true, "body": haproxy_says}))
        .run(|route| redis_failover(route, Failover { old_ip: "10.0.0.1".into(), old_port: 6379 }))
}

#[test]
fn the_replica_with_the_most_data_is_promoted() {
    let run = fail_over(fleet(), "IP changed");
    assert_eq!(run.result.unwrap(), "db-3");
    assert_eq!(run.trail[3..], ["follow@db-3 ok", "follow@db-2 ok", "point@lb-1 ok"]);
    assert_eq!(run.calls[3].args["send"], "REPLICAOF 10.0.0.3 6379\r\n");
}

#[test]
fn the_next_best_is_promoted_if_the_best_fails() {
    let run = fail_over(fleet().fail("db-3", "tcp.request:redis", "connection refused"), "IP changed");
    assert_eq!(run.result.unwrap(), "db-2");
}

#[test]
fn the_replicas_go_back_if_haproxy_refuses() {
    let run = fail_over(fleet(), "No such server.");
    assert_eq!(run.result.unwrap_err().host().unwrap(), &"lb-1");
    assert_eq!(run.trail[7..], ["follow@db-2 undone", "follow@db-3 undone"]);
    assert_eq!(run.calls.last().unwrap().args["send"], "REPLICAOF 10.0.0.1 6379\r\n");
}
