//! A run goes from `a` to `b` through the real tasks and the real journals (promises 1 and 3).

use std::time::Duration;

use serde_json::json;
use wvm_node::builtin::STD_DIGEST;
use wvm_types::{Digest, RunId, Span};
use wvm_worklet::{Charter, Mandate, Plan, Report, Status};

use crate::fleet::{Fault, Fleet, START, name};

/// Launches on `a` a run that waits on `b` for an hour before its junction.
async fn launch(fleet: &Fleet) -> RunId {
    let step = json!({"id": "s", "on": "b", "run": "std#echo", "reach": "1m", "jacket": {"delay": "1h"}});
    let manifest = serde_json::from_value(json!({"name": "w", "expires": "1d", "step": [step]})).unwrap();
    let plan = Plan::new(manifest).unwrap();
    let charter = Charter {
        modules: plan.modules().into_iter().map(|key| (key, *STD_DIGEST)).collect(),
        manifest: plan.manifest,
        params: Default::default(),
        issued: START,
        mandate: Mandate::Once { id: Digest::of(b"run").into(), origin: name("a"), dry_run: false },
    };
    fleet.host("a").runs.clone().launch(fleet.operator.sign(&charter)).await.unwrap()
}

/// Lets the fleet's time pass, a second at each look, until `a` reports the run so.
async fn until(fleet: &Fleet, id: RunId, holds: impl Fn(&Report) -> bool) {
    for _ in 0..3000 {
        if holds(&fleet.host("a").runs.known(id).unwrap().unwrap().report(false)) {
            return;
        }
        fleet.pass(Span::seconds(1));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("the run never came to that");
}

/// The custodies that a host's journal has on disk.
fn custodies(fleet: &Fleet, host: &str) -> usize {
    let count = |journal: wvm_store::Reader<'_>| Ok(journal.active_custodies()?.len() + journal.count_parked()?);
    fleet.host(host).journal.read(count).unwrap()
}

#[tokio::test]
async fn a_delivery_whose_answer_is_lost_is_in_doubt_and_is_taken_once() {
    let fleet = Fleet::of(&["a", "b"]).await;
    fleet.fail("b", Some(Fault::AnswerLost));
    let id = launch(&fleet).await;
    until(&fleet, id, |run| run.status == Status::InDoubt).await;
    assert_eq!((custodies(&fleet, "a"), custodies(&fleet, "b")), (1, 1));

    fleet.fail("b", None);
    until(&fleet, id, |_| custodies(&fleet, "a") == 0).await;
    assert_eq!(custodies(&fleet, "b"), 1);
    assert_eq!(fleet.host("a").env.task_failure().or(fleet.host("b").env.task_failure()), None);
}

#[tokio::test]
async fn a_run_that_was_never_sent_fails_at_its_sender_and_is_nowhere_else() {
    let fleet = Fleet::of(&["a", "b"]).await;
    fleet.fail("b", Some(Fault::Unreachable));
    let id = launch(&fleet).await;
    until(&fleet, id, |run| run.status == Status::Failed).await;
    assert_eq!((custodies(&fleet, "a"), custodies(&fleet, "b")), (0, 0));
}
