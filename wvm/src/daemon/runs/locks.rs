//! The locks of this host: those of its steps, and those that it keeps for the fleet. Waiters are served by rank.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;

use wvm_fleet::clock;
use wvm_jacket::Lock;
use wvm_store::{Lease, Write};
use wvm_types::{Name, RunId, Time};
use wvm_worklet::custody::Slots;

use super::priority::PriorityQueue;
use crate::daemon::Node;

/// Whether it is kept for the fleet, and its name. The two kinds never meet.
type Key = (bool, Name);

#[derive(Default)]
pub struct Locks(Mutex<HashMap<Key, Arc<State>>>);

#[derive(Default)]
struct State {
    holders: Mutex<Slots>,
    queue: PriorityQueue,
}

/// A step's lock, until this is dropped.
pub struct Guard {
    pub(super) node: Arc<Node>,
    pub(super) name: Name,
    pub(super) run: RunId,
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.node.locks.release(&(false, self.name.clone()), self.run);
    }
}

impl Locks {
    fn state(&self, key: Key) -> Arc<State> {
        self.0.lock().entry(key).or_default().clone()
    }

    /// Waits for a slot. A run that has one already keeps it.
    pub(super) async fn acquire(&self, lock: &Lock, (run, rank): (RunId, Time), lease: Option<Time>) {
        let state = self.state((lease.is_some(), lock.name.clone()));
        if state.holders.lock().0.contains_key(&run) {
            return;
        }
        state.queue.wait(rank, || state.holders.lock().take(lock, run, lease, clock::now())).await;
    }

    fn release(&self, key: &Key, run: RunId) {
        let mut all = self.0.lock();
        let Some(state) = all.get(key) else { return };
        state.holders.lock().0.remove(&run);
        state.queue.nudge();
        if Arc::strong_count(state) == 1 && state.holders.lock().0.is_empty() {
            all.remove(key);
        }
    }
}

impl Node {
    pub(super) fn restore_leases(&self) -> Result<()> {
        for Lease { run, lock, lapses } in self.store.read(|journal| journal.leases(clock::now()))? {
            self.locks.state((true, lock.name)).holders.lock().0.insert(run, (lock.slots, Some(lapses)));
        }
        Ok(())
    }

    /// Frees the slot of a run that has ended, if this host keeps its lock.
    pub(super) async fn end_lease(&self, name: &Name, run: RunId) -> Result<()> {
        self.commit(vec![Write::RemoveLease(run)]).await?;
        self.locks.release(&(true, name.clone()), run);
        Ok(())
    }
}
