//! What a host is handed in place of globals: its wall clock, its randomness and its tasks.
//!
//! The monotonic clock is the async runtime's, through `tokio::time`.

use std::sync::Arc;

use parking_lot::Mutex;
use rand::{RngExt as _, rngs::StdRng};
use tokio::{sync::watch, task::JoinHandle};
use wvm_types::{ClockStep, Digest, RunId, Span, Time};

use crate::supervisor::Supervisor;

/// A wall clock that knows when it has been set.
pub trait Clock: Send + Sync {
    fn read(&self) -> Reading;

    /// Makes the sum of the steps go on from that of the host's last run. It is called before any time is reckoned.
    fn resume(&self, steps: ClockStep);

    /// Is told the new sum after each step, once a reading has noticed it.
    fn steps(&self) -> watch::Receiver<ClockStep>;
}

/// The wall clock, with the sum of all the steps that it had taken by then.
#[derive(Clone, Copy)]
pub struct Reading {
    pub now: Time,
    pub steps: ClockStep,
}

pub struct Env {
    clock: Arc<dyn Clock>,
    rng: Mutex<StdRng>,
    supervisor: Supervisor,
}

impl Env {
    pub fn new(clock: Arc<dyn Clock>, rng: StdRng) -> Arc<Self> {
        Arc::new(Self { clock, rng: Mutex::new(rng), supervisor: Supervisor::default() })
    }

    pub fn clock(&self) -> &dyn Clock {
        &*self.clock
    }

    pub fn now(&self) -> Time {
        self.clock.read().now
    }

    /// A time that no step moves. It is for measuring lengths in memory, and is not to be shown or stored.
    pub fn steady(&self) -> Time {
        let Reading { now, steps } = self.clock.read();
        now - steps
    }

    /// Sleeps until the wall clock says `time`. A caller whose time was reckoned from a length must also heed the steps.
    pub async fn sleep_until(&self, time: Time) {
        while let now = self.now()
            && now < time
        {
            tokio::time::sleep(time.since(now).min(Span::minutes(1)).duration()).await;
        }
    }

    pub fn with_rng<T>(&self, draw: impl FnOnce(&mut StdRng) -> T) -> T {
        draw(&mut self.rng.lock())
    }

    /// An id for an event, a subscription or a message.
    pub fn new_id(&self) -> String {
        format!("{:032x}", self.with_rng(|rng| rng.random::<u128>()))
    }

    pub(crate) fn new_run_id(&self) -> RunId {
        Digest::of(self.new_id().as_bytes()).into()
    }

    /// Starts a task that may end, but must not panic. `what` says what it is for, in the log.
    pub fn spawn<T: Send + 'static>(
        &self,
        what: &'static str,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.supervisor.spawn(what, task)
    }

    /// Starts a task that must run for as long as the host does.
    pub fn spawn_service(&self, what: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.supervisor.spawn_service(what, task);
    }

    /// What became of the first task that died, if one has.
    pub fn task_failure(&self) -> Option<String> {
        self.supervisor.failure()
    }

    /// Ends when a task has died, and says which.
    pub async fn task_failed(&self) -> String {
        self.supervisor.failed().await
    }
}
