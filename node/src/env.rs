//! What a host is handed in place of globals: its wall clock, its randomness and its tasks.
//!
//! The monotonic clock and the timers are the async runtime's, through `tokio::time`. The simulator controls them by pausing
//! the runtime's clock, so all of its hosts share one monotonic clock.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use futures_util::{
    FutureExt as _,
    future::{AbortHandle, BoxFuture, abortable},
};
use parking_lot::Mutex;
use rand::{RngExt as _, rngs::StdRng};
use tokio::sync::{oneshot, watch};
use wvm_types::{ClockStep, Digest, RunId, Span, Time};

use crate::{Bug, supervisor::Supervisor};

/// What runs a host's tasks.
pub trait Tasks: Send + Sync {
    fn spawn(&self, task: BoxFuture<'static, ()>);
}

/// A task that is stopped when this is dropped.
pub(crate) struct OwnedTask(AbortHandle);

impl Drop for OwnedTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}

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
    planted: Option<Bug>,
}

impl Env {
    pub fn new(clock: Arc<dyn Clock>, rng: StdRng, tasks: Arc<dyn Tasks>) -> Self {
        Self { clock, rng: Mutex::new(rng), supervisor: Supervisor::new(tasks), planted: None }
    }

    #[cfg(feature = "planted-bugs")]
    pub fn with_bug(self, planted: Option<Bug>) -> Self {
        Self { planted, ..self }
    }

    /// Whether the simulator has planted this mistake.
    pub(crate) fn has(&self, bug: Bug) -> bool {
        cfg!(feature = "planted-bugs") && self.planted == Some(bug)
    }

    pub fn clock(&self) -> &dyn Clock {
        &*self.clock
    }

    pub fn now(&self) -> Time {
        self.clock.read().now
    }

    /// The wall clock less the steps that it has noticed. It is for measuring lengths in memory, and is not to be shown or
    /// stored. A step that is too small to notice still moves it, so an exact deadline is a `tokio::time::Instant`.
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
    pub fn spawn(&self, what: &'static str, task: impl Future<Output: Send> + Send + 'static) {
        self.supervisor.spawn(what, task);
    }

    pub(crate) fn spawn_owned(&self, what: &'static str, task: impl Future<Output = ()> + Send + 'static) -> OwnedTask {
        let (task, handle) = abortable(task);
        self.spawn(what, task);
        OwnedTask(handle)
    }

    /// Gives the result of work that goes on to its end even if its caller has gone.
    pub fn run_apart<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        what: &'static str,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (reply, answer) = oneshot::channel();
        self.spawn(what, work.map(|result| drop(reply.send(result))));
        async move { answer.await.with_context(|| format!("the task for {what} has died")) }
    }

    /// Starts a task that must run for as long as the host does.
    pub fn spawn_service(&self, what: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.supervisor.spawn_service(what, task);
    }

    /// Has the host stop with this error, as it does when a task dies.
    pub(crate) fn fail(&self, why: String) {
        self.supervisor.fail(why);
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
