//! The parts that no route reaches. `testfleet/tests` has the tests of whole nodes.

use std::{pin::pin, sync::Arc};

use futures_util::{FutureExt as _, future::BoxFuture};
use rand::{SeedableRng as _, rngs::StdRng};
use tokio::sync::watch;
use wvm_jacket::Lock;
use wvm_store::{Lease, MemoryDisk};
use wvm_types::{ClockStep, Digest, Span, Time};

use crate::{Clock, Env, Journal, Locks, PrioritySemaphore, Reading, Tasks};

const START: Time = Time::from_millis(1_900_000_000_000);

struct StoppedClock(Time);

impl Clock for StoppedClock {
    fn read(&self) -> Reading {
        Reading { now: self.0, steps: ClockStep::NONE }
    }

    fn resume(&self, _: ClockStep) {}

    fn steps(&self) -> watch::Receiver<ClockStep> {
        watch::channel(ClockStep::NONE).1
    }
}

/// Runs each task at once, as far as it goes.
pub struct AtOnce;

impl Tasks for AtOnce {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        task.now_or_never();
    }
}

fn env_at(now: Time) -> Arc<Env> {
    Arc::new(Env::new(Arc::new(StoppedClock(now)), StdRng::seed_from_u64(0), Arc::new(AtOnce)))
}

#[tokio::test]
async fn a_permit_goes_to_the_earliest_rank_and_a_higher_limit_lets_more_in() {
    let slots = PrioritySemaphore::new(env_at(START));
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
    let (store, mut writer) = MemoryDisk::new().unwrap().open(START).unwrap();
    let journal = Journal::new(env_at(START), store, |_| {}).unwrap();
    let restart_at = |now| Locks::open(env_at(now), journal.clone()).unwrap();
    let lock = Lock { name: "l".parse().unwrap(), slots: 1 };
    let run = |text: &str| Digest::of(text.as_bytes()).into();
    let try_lease = async |locks: &Locks, holder: &str| {
        let lease = Lease { run: run(holder), lock: lock.clone(), lapses: START + Span::minutes(10) };
        locks.lease(lease, START, std::future::ready(())).await
    };
    let test = async {
        assert!(try_lease(&restart_at(START), "first").await);
        let locks = restart_at(START);
        assert!(!try_lease(&locks, "second").await);
        assert!(try_lease(&locks, "first").await, "a run that asks again keeps its slot");
        assert!(
            locks.lock_step(&lock, run("second"), START).now_or_never().is_some(),
            "a step's lock of that name is another lock"
        );

        locks.end_lease(&lock.name, run("first")).await.unwrap();
        assert!(try_lease(&restart_at(START), "second").await);
        assert!(try_lease(&restart_at(START + Span::minutes(11)), "third").await);
    };
    let disk = async {
        loop {
            writer.take_queued().await;
            writer.finish(None);
        }
    };
    futures_util::future::select(pin!(test), pin!(disk)).await;
}
