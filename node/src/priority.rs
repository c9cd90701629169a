//! A queue in the order of rank, and the semaphore on it that bounds how many steps run at once.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;
use wvm_types::Time;

use crate::Env;

/// A waiter's rank, and then the order of its coming.
type Place = (Time, u64);

#[derive(Default)]
pub struct PriorityQueue(Mutex<Waiters>);

#[derive(Default)]
struct Waiters {
    by_place: BTreeMap<Place, Arc<Notify>>,
    arrivals: u64,
}

/// A place in the queue, until this is dropped.
struct Ticket<'a> {
    queue: &'a PriorityQueue,
    place: Place,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.queue.0.lock().by_place.remove(&self.place);
        self.queue.notify_first();
    }
}

impl PriorityQueue {
    /// Waits until this is the first in the queue and `take` succeeds. A failure may give a time at which to try again.
    pub async fn wait<T>(&self, env: &Env, rank: Time, mut take: impl FnMut() -> Result<T, Option<Time>>) -> T {
        let notified = Arc::<Notify>::default();
        let ticket = {
            let mut waiters = self.0.lock();
            waiters.arrivals += 1;
            let place = (rank, waiters.arrivals);
            waiters.by_place.insert(place, notified.clone());
            Ticket { queue: self, place }
        };
        loop {
            let is_first = self.0.lock().by_place.keys().next() == Some(&ticket.place);
            let again = match is_first.then(&mut take) {
                Some(Ok(taken)) => return taken,
                Some(Err(again)) => again,
                None => None,
            };
            tokio::select! {
                biased;
                () = notified.notified() => {}
                () = env.sleep_until(again.unwrap_or_default()), if again.is_some() => {}
            }
        }
    }

    /// Has the first waiter try again.
    pub fn notify_first(&self) {
        if let Some(first) = self.0.lock().by_place.values().next() {
            first.notify_one();
        }
    }
}

pub struct PrioritySemaphore {
    env: Arc<Env>,
    queue: PriorityQueue,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    taken: usize,
    limit: usize,
}

pub struct Permit<'a>(&'a PrioritySemaphore);

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.counts.lock().taken -= 1;
        self.0.queue.notify_first();
    }
}

impl PrioritySemaphore {
    /// It gives no permit until it has a limit.
    pub fn new(env: Arc<Env>) -> Self {
        Self { env, queue: PriorityQueue::default(), counts: Mutex::default() }
    }

    pub fn set_limit(&self, limit: usize) {
        self.counts.lock().limit = limit;
        self.queue.notify_first();
    }

    /// Waits for a permit. The earliest rank is served first.
    pub async fn acquire(&self, rank: Time) -> Permit<'_> {
        let take = || {
            let mut counts = self.counts.lock();
            if counts.taken >= counts.limit {
                return Err(None);
            }
            counts.taken += 1;
            Ok(Permit(self))
        };
        self.queue.wait(&self.env, rank, take).await
    }

    pub fn taken(&self) -> usize {
        self.counts.lock().taken
    }
}
