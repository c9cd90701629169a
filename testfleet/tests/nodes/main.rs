//! Whole nodes, with faults that each test chooses. No test takes real time, or opens a port.

#![expect(clippy::unwrap_used)]

mod costs;
mod handover;
mod keepers;
mod replication;
mod resolving;
mod rig;

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use wvm_adapters::daemon::tuples::Tuple;
use wvm_fleet::LinkError;
use wvm_node::{Node, QUESTION};
use wvm_protocol::peer::{self, Claim};
use wvm_types::{Digest, Effect, Problems};

use self::rig::{name, until, with_fleet};

#[test]
fn a_request_that_was_not_sent_is_told_from_one_that_was_not_answered() {
    with_fleet(&["a", "b", "c", "d"], async |rig| {
        rig.crash("b");
        rig.cut("c", "a");
        let a = rig.node("a");
        assert!(matches!(a.peers().request(&name("c"), peer::LOAD, QUESTION).await, Err(LinkError::Unanswered(_))));
        assert!(matches!(a.peers().request(&name("b"), peer::LOAD, QUESTION).await, Err(LinkError::NotSent(_))));
        let gathered = a.peers().gather(peer::LOAD, QUESTION).await;
        assert_eq!(gathered.answers.into_keys().collect::<Vec<_>>(), [name("d")]);
        assert_eq!(gathered.unreachable, [name("b"), name("c")]);
    });
}

async fn put(host: &Node, key: &'static str, value: Option<Value>) {
    let tuple = value.map(|value| Tuple { value, expires: None });
    host.tuple_stores()
        .perform(&name("s"), Effect::Change, Box::new(move |store, _| store.set(key, tuple)))
        .await
        .unwrap();
}

async fn tuples(host: &Node) -> Value {
    let found = Arc::new(parking_lot::Mutex::new(json!({})));
    let into = found.clone();
    let mut visit = move |key: &str, tuple: &Tuple| {
        into.lock()[key] = tuple.value.clone();
        true
    };
    host.tuple_stores()
        .perform(&name("s"), Effect::Read, Box::new(move |store, _| store.scan("", &mut visit)))
        .await
        .unwrap();
    found.lock().clone()
}

#[test]
fn a_mirror_and_its_owner_agree_on_the_later_write_although_answers_are_lost() {
    with_fleet(&["owner", "mirror"], async |rig| {
        let (owner, mirror) = (rig.node("owner"), rig.node("mirror"));
        rig.cut("owner", "mirror");
        put(&mirror, "both", Some(json!("earlier"))).await;
        put(&owner, "deleted", Some(json!(1))).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        put(&owner, "both", Some(json!("later"))).await;
        put(&mirror, "deleted", None).await;
        put(&mirror, "own", Some(json!(2))).await;
        assert!(mirror.tuple_stores().reconcile(&name("s"), &name("owner")).await.is_err());

        rig.mend();
        while mirror.tuple_stores().reconcile(&name("s"), &name("owner")).await.unwrap() {}
        let expected = json!({"both": "later", "own": 2});
        assert_eq!((tuples(&owner).await, tuples(&mirror).await), (expected.clone(), expected));
    });
}

#[test]
fn an_alert_that_starts_again_stays_with_its_first_owner_while_that_is_up() {
    with_fleet(&["arbiter", "b", "c"], async |rig| {
        let spec = serde_json::from_value(json!({"name": "g", "on": "*"})).unwrap();
        let gauge = wvm_gauges::Gauge::compile(&spec, &mut Problems::default());
        let arbiter = rig.node("arbiter");
        let owner = async |episode: &[u8], claimant: &str| {
            let claims = vec![Claim { alert: Digest::of(b"alert"), episode: Digest::of(episode) }];
            arbiter.events().alert_claims().arbitrate(Some(&gauge), claims, name(claimant)).await.unwrap().remove(0)
        };
        assert_eq!(owner(b"first", "b").await, name("b"));
        assert_eq!(owner(b"second", "c").await, name("b"));
        rig.crash("b");
        until(|| arbiter.peers().live_others() == [name("c")]).await;
        assert_eq!(owner(b"second", "c").await, name("b"), "an episode keeps its owner");
        assert_eq!(owner(b"third", "c").await, name("c"));
    });
}
