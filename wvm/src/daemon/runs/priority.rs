//! A queue in the order of rank, and the one in which steps wait for their turn to run.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;
use wvm_fleet::clock;
use wvm_types::Time;

type Place = (Time, u64);

/// The waiters, and how many there have been.
#[derive(Default)]
pub struct PriorityQueue(Mutex<(BTreeMap<Place, Arc<Notify>>, u64)>);

struct Ticket<'a>(&'a PriorityQueue, Place);

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.0.0.lock().0.remove(&self.1);
        self.0.nudge();
    }
}

impl PriorityQueue {
    /// Waits until this is first in the queue and `take` succeeds. A failure may say when to try again without a nudge.
    pub async fn wait<T>(&self, rank: Time, mut take: impl FnMut() -> Result<T, Option<Time>>) -> T {
        let nudged = Arc::<Notify>::default();
        let ticket = {
            let (waiters, count) = &mut *self.0.lock();
            *count += 1;
            waiters.insert((rank, *count), nudged.clone());
            Ticket(self, (rank, *count))
        };
        loop {
            let is_first = self.0.lock().0.keys().next() == Some(&ticket.1);
            let again = match is_first.then(&mut take) {
                Some(Ok(taken)) => return taken,
                Some(Err(again)) => again,
                None => None,
            };
            tokio::select! {
                () = nudged.notified() => {}
                () = clock::sleep_until(again.unwrap_or_default()), if again.is_some() => {}
            }
        }
    }

    /// Has the first waiter try again.
    pub fn nudge(&self) {
        self.0.lock().0.values().take(1).for_each(|first| first.notify_one());
    }
}

/// Bounds the steps that run at once.
#[derive(Default)]
pub struct PrioritySemaphore {
    queue: PriorityQueue,
    inside: Mutex<usize>,
}

pub struct Admission<'a>(&'a PrioritySemaphore);

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        *self.0.inside.lock() -= 1;
        self.0.queue.nudge();
    }
}

impl PrioritySemaphore {
    pub(super) async fn enter(&self, rank: Time, most: impl Fn() -> usize) -> Admission<'_> {
        let enter = || match &mut *self.inside.lock() {
            inside if *inside < most() => Ok((Admission(self), *inside += 1).0),
            _ => Err(None),
        };
        self.queue.wait(rank, enter).await
    }

    pub(super) fn inside(&self) -> usize {
        *self.inside.lock()
    }

    /// For when the bound has changed.
    pub fn nudge(&self) {
        self.queue.nudge();
    }
}
