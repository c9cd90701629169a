//! Several hosts' parts in one process, with a clock that the test sets and a transport that is a function call.

#![expect(clippy::unwrap_used)]

mod fleet;
mod handover;

use std::{pin::pin, sync::Arc};

use futures_util::FutureExt as _;
use serde_json::{Value, json};
use wvm_adapters::daemon::{store::Store, tuples::Tuple};
use wvm_fleet::LinkError;
use wvm_jacket::Lock;
use wvm_node::{Locks, PrioritySemaphore, QUESTION};
use wvm_protocol::peer::{self, Claim};
use wvm_store::Lease;
use wvm_types::{Digest, Effect, Problems, Span};

use self::fleet::{Fault, Fleet, Host, START, name};

#[tokio::test]
async fn a_request_that_was_not_sent_is_told_from_one_that_was_not_answered() {
    let fleet = Fleet::of(&["a", "b", "c", "d"]).await;
    fleet.fail("b", Some(Fault::Unreachable));
    fleet.fail("c", Some(Fault::AnswerLost));
    let peers = &fleet.host("a").peers;
    assert!(matches!(peers.request(&name("b"), peer::LOAD, QUESTION).await, Err(LinkError::NotSent(_))));
    assert!(matches!(peers.request(&name("c"), peer::LOAD, QUESTION).await, Err(LinkError::Unanswered(_))));
    let gathered = peers.gather(peer::LOAD, QUESTION).await;
    assert_eq!(gathered.answers.into_keys().collect::<Vec<_>>(), [name("d")]);
    assert_eq!(gathered.unreachable, [name("b"), name("c")]);
}

#[tokio::test]
async fn a_permit_goes_to_the_earliest_rank_and_a_higher_limit_lets_more_in() {
    let fleet = Fleet::of(&["a"]).await;
    let slots = PrioritySemaphore::new(fleet.host("a").env.clone());
    slots.set_limit(1);
    let first = slots.acquire(START).await;
    let mut usual = pin!(slots.acquire(START + Span::seconds(9)));
    let mut urgent = pin!(slots.acquire(START + Span::seconds(1)));
    assert!((&mut usual).now_or_never().is_none() && (&mut urgent).now_or_never().is_none());
    drop(first);
    assert!((&mut usual).now_or_never().is_none());
    let _second = urgent.await;
    slots.set_limit(2);
    let _third = usual.await;
    assert_eq!(slots.taken(), 2);
}

#[tokio::test]
async fn a_lease_outlasts_a_restart_until_it_is_ended_or_lapses() {
    let fleet = Fleet::of(&["a"]).await;
    let host = fleet.host("a");
    let restart = || Locks::open(host.env.clone(), host.journal.clone()).unwrap();
    let lock = Lock { name: name("l"), slots: 1 };
    let run = |text: &str| Digest::of(text.as_bytes()).into();
    let try_lease = async |locks: &Locks, holder: &str| {
        let lease = Lease { run: run(holder), lock: lock.clone(), lapses: host.env.now() + Span::minutes(10) };
        locks.lease(lease, START, std::future::ready(())).await
    };
    assert!(try_lease(&restart(), "first").await);
    let locks = restart();
    assert!(!try_lease(&locks, "second").await);
    assert!(try_lease(&locks, "first").await, "a run that asks again keeps its slot");
    assert!(locks.lock_step(&lock, START).now_or_never().is_some(), "a step's lock of the same name is another lock");

    locks.end_lease(&lock.name, run("first")).await.unwrap();
    assert!(try_lease(&restart(), "second").await);
    fleet.pass(Span::minutes(11));
    assert!(try_lease(&restart(), "third").await);
}

async fn put(host: &Host, key: &'static str, value: Option<Value>) {
    let tuple = value.map(|value| Tuple { value, expires: None });
    host.stores.perform(&name("s"), Effect::Change, Box::new(move |store, _| store.set(key, tuple))).await.unwrap();
}

async fn tuples(host: &Host) -> Value {
    let found = Arc::new(parking_lot::Mutex::new(json!({})));
    let into = found.clone();
    let mut visit = move |key: &str, tuple: &Tuple| {
        into.lock()[key] = tuple.value.clone();
        true
    };
    host.stores.perform(&name("s"), Effect::Read, Box::new(move |store, _| store.scan("", &mut visit))).await.unwrap();
    found.lock().clone()
}

#[tokio::test]
async fn a_mirror_and_its_owner_agree_on_the_later_write_although_an_answer_is_lost() {
    let fleet = Fleet::of(&["owner", "mirror"]).await;
    let (owner, mirror) = (fleet.host("owner"), fleet.host("mirror"));
    owner.stores.configure([(name("s"), Store { mirrors: "mirror".parse().ok(), owner: None })].into());
    mirror.stores.configure([(name("s"), Store { mirrors: None, owner: Some(name("owner")) })].into());
    put(mirror, "both", Some(json!("earlier"))).await;
    put(owner, "deleted", Some(json!(1))).await;
    fleet.pass(Span::seconds(1));
    put(owner, "both", Some(json!("later"))).await;
    put(mirror, "deleted", None).await;
    put(mirror, "own", Some(json!(2))).await;

    fleet.fail("owner", Some(Fault::AnswerLost));
    assert!(mirror.stores.reconcile(&name("s"), &name("owner")).await.is_err());
    fleet.fail("owner", None);
    while mirror.stores.reconcile(&name("s"), &name("owner")).await.unwrap() {}
    let expected = json!({"both": "later", "own": 2});
    assert_eq!((tuples(owner).await, tuples(mirror).await), (expected.clone(), expected));
}

#[tokio::test]
async fn an_alert_that_starts_again_stays_with_its_first_owner_while_that_is_up() {
    let fleet = Fleet::of(&["arbiter", "b", "c"]).await;
    let spec = serde_json::from_value(json!({"name": "g", "on": "*"})).unwrap();
    let gauge = wvm_gauges::Gauge::compile(&spec, &mut Problems::default());
    let owner = async |episode: &[u8], claimant: &str| {
        let claims = vec![Claim { alert: Digest::of(b"alert"), episode: Digest::of(episode) }];
        fleet.host("arbiter").claims.arbitrate(Some(&gauge), claims, name(claimant)).await.unwrap().remove(0)
    };
    assert_eq!(owner(b"first", "b").await, name("b"));
    assert_eq!(owner(b"second", "c").await, name("b"));
    fleet.declare_down("b");
    assert_eq!(owner(b"second", "c").await, name("b"), "an episode keeps its owner");
    assert_eq!(owner(b"third", "c").await, name("c"));
}
