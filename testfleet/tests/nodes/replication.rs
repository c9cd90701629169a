//! The replicated map reaches a host that missed a push, whatever has happened meanwhile to the host that made it.

use std::time::Duration;

use wvm_fleet::{Author, Binding, Meaning};
use wvm_gauges::{Deployment, Directive};
use wvm_protocol::{Cancellation, routes};
use wvm_types::RunId;
use wvm_worklet::Status;

use crate::{
    handover::{custodies, launch, status},
    rig::{Rig, START, name, until, with_fleet},
};

/// Cancels on `c` a run that is on `b`, while `b` is down.
async fn cancel_behind_its_back(rig: &Rig) -> RunId {
    let run = launch(rig).await;
    until(|| custodies(rig, "b") == 1 && custodies(rig, "a") == 0).await;
    // Its origin would tell it too.
    rig.crash("a");
    rig.crash("b");
    let ordered = rig.call("c", routes::CANCEL.json(&rig.operator.sign(&Cancellation { run }))).await;
    assert_eq!(ordered.unreachable, [name("a"), name("b")]);
    run
}

#[test]
fn a_cancellation_outlives_the_host_that_took_it_and_a_restart_of_every_other() {
    with_fleet(&["a", "b", "c", "d"], async |rig| {
        let run = cancel_behind_its_back(rig).await;
        rig.crash("c");
        rig.crash("d");
        tokio::time::sleep(Duration::from_secs(50 * 60)).await;
        rig.start("d").await;
        rig.start("b").await;
        until(|| status(rig, "b", run) == Status::Cancelled).await;
    });
}

#[test]
fn a_released_host_is_sent_the_cancellation_that_it_cannot_pull() {
    with_fleet(&["a", "b", "c"], async |rig| {
        rig.released.lock().extend([name("b"), name("c")]);
        let run = cancel_behind_its_back(rig).await;
        rig.crash("c");
        rig.start("c").await;
        rig.start("b").await;
        until(|| status(rig, "b", run) == Status::Cancelled).await;
    });
}

#[test]
fn deployments_and_bindings_are_pulled_from_new_and_from_released_hosts() {
    for is_released in [false, true] {
        with_fleet(&["a", "b"], async |rig| {
            rig.released.lock().extend(is_released.then(|| name("a")));
            rig.crash("b");
            let freeze = Directive::Freeze { host: None, reason: None };
            let freeze = Deployment { directive: Some(freeze.clone()), ..Deployment::removal(freeze.name(), START) };
            rig.call("a", routes::ISSUE_DIRECTIVE.json(&rig.operator.sign(&freeze))).await;
            let alias = Binding {
                name: "/services/db".parse().unwrap(),
                at: START,
                until: None,
                author: Author::Operator,
                meaning: Some(Meaning::Alias(vec!["/hosts/a".parse().unwrap()])),
            };
            rig.call("a", routes::BIND.json(&vec![rig.operator.sign(&alias)])).await;

            rig.start("b").await;
            let b = rig.node("b");
            until(|| b.deployments().freeze().is_some()).await;
            until(|| b.names().tree().hosts(&"/services/db".parse().unwrap()) == Ok(vec![name("a")])).await;
        });
    }
}
