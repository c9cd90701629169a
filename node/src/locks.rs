//! The locks of this host: those of its steps, and those that it keeps for the fleet. Waiters are served by rank.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Result;
use parking_lot::Mutex;
use wvm_jacket::Lock;
use wvm_store::{Lease, Write};
use wvm_types::{Name, RunId, Time};
use wvm_worklet::custody::{LockKey, Slots};

use crate::{Bug, Env, Journal, priority::PriorityQueue, retry_forever};

pub struct Locks {
    env: Arc<Env>,
    journal: Arc<Journal>,
    by_key: Mutex<HashMap<LockKey, Arc<State>>>,
    /// The run behind each holder of a step's lock. A fleet-wide lock is held under the run's own id.
    runs: Mutex<HashMap<RunId, RunId>>,
}

#[derive(Default)]
struct State {
    holders: Mutex<Slots>,
    queue: PriorityQueue,
}

/// A slot of a step's lock, until this is dropped.
pub struct StepLock {
    locks: Arc<Locks>,
    key: LockKey,
    holder: RunId,
}

impl Drop for StepLock {
    fn drop(&mut self) {
        self.locks.release(&self.key, self.holder);
        self.locks.runs.lock().remove(&self.holder);
    }
}

impl Locks {
    /// Reads back the leases that this host has given out.
    pub fn open(env: Arc<Env>, journal: Arc<Journal>) -> Result<Arc<Self>> {
        let leases = journal.read(|journal| journal.leases(env.now()))?;
        let locks = Self { env, journal, by_key: Mutex::default(), runs: Mutex::default() };
        for Lease { run, lock, lapses } in leases {
            locks.state(LockKey::OfTheFleet(lock.name)).holders.lock().0.insert(run, (lock.slots, Some(lapses)));
        }
        Ok(Arc::new(locks))
    }

    fn state(&self, key: LockKey) -> Arc<State> {
        self.by_key.lock().entry(key).or_default().clone()
    }

    /// Waits for a slot. A holder that has one already keeps it.
    async fn acquire(&self, key: LockKey, lock: &Lock, holder: RunId, rank: Time, lapses: Option<Time>) {
        let state = self.state(key);
        if !state.holders.lock().0.contains_key(&holder) {
            state.queue.wait(&self.env, rank, || state.holders.lock().take(lock, holder, lapses, self.env.now())).await;
        }
    }

    fn release(&self, key: &LockKey, holder: RunId) {
        let mut by_key = self.by_key.lock();
        let Some(state) = by_key.get(key) else { return };
        state.holders.lock().0.remove(&holder);
        state.queue.notify_first();
        if Arc::strong_count(state) == 1 && state.holders.lock().0.is_empty() {
            by_key.remove(key);
        }
    }

    /// The runs that hold a lock now.
    pub fn holders(&self, key: &LockKey) -> BTreeSet<RunId> {
        let Some(state) = self.by_key.lock().get(key).cloned() else { return BTreeSet::new() };
        let runs = self.runs.lock();
        state.holders.lock().0.keys().map(|holder| *runs.get(holder).unwrap_or(holder)).collect()
    }

    /// Waits for a slot of a step's lock.
    pub async fn lock_step(self: &Arc<Self>, lock: &Lock, run: RunId, rank: Time) -> StepLock {
        // A run, its clones and its residents can be at work on one host together, and each needs a slot of its own.
        let holder = self.env.new_run_id();
        let key = LockKey::OfSteps(lock.name.clone());
        self.acquire(key.clone(), lock, holder, rank, None).await;
        self.runs.lock().insert(holder, run);
        StepLock { locks: self.clone(), key, holder }
    }

    /// Waits for a slot of a fleet-wide lock until `give_up` ends, and says whether the lease was given and committed.
    pub async fn lease(&self, lease: Lease, rank: Time, give_up: impl Future<Output = ()>) -> bool {
        let key = LockKey::OfTheFleet(lease.lock.name.clone());
        tokio::select! {
            biased;
            () = self.acquire(key, &lease.lock, lease.run, rank, Some(lease.lapses)) => {}
            () = give_up => return false,
        }
        if !self.env.has(Bug::UnsavedLease) {
            retry_forever(|| self.journal.commit(vec![Write::SaveLease(lease.clone())])).await;
        }
        true
    }

    /// Commits a lease that an earlier incarnation gave out, whether a slot is free or not. Says whether it was unknown.
    pub async fn adopt(&self, lease: Lease) -> Result<bool> {
        self.journal.commit(vec![Write::SaveLease(lease.clone())]).await?;
        let state = self.state(LockKey::OfTheFleet(lease.lock.name));
        Ok(state.holders.lock().0.insert(lease.run, (lease.lock.slots, Some(lease.lapses))).is_none())
    }

    /// Frees the slot of a run that has ended.
    pub async fn end_lease(&self, name: &Name, run: RunId) -> Result<()> {
        self.journal.commit(vec![Write::RemoveLease(run)]).await?;
        self.release(&LockKey::OfTheFleet(name.clone()), run);
        Ok(())
    }
}
