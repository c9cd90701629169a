//! Starts the daemon's tasks, and notices one that dies.
//!
//! A task may hold a run or own the graph, so the daemon cannot go on without it. It stops instead, and its next start
//! resumes all that was committed.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt as _;
use tokio::{sync::watch, task::JoinHandle};

#[derive(Default)]
pub struct Supervisor {
    /// What became of the first task that died.
    failure: Arc<watch::Sender<Option<String>>>,
}

impl Supervisor {
    pub fn spawn<T: Send + 'static>(
        &self,
        what: &'static str,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let failure = self.failure.clone();
        #[expect(clippy::disallowed_methods, reason = "this is the supervisor")]
        tokio::spawn(AssertUnwindSafe(task).catch_unwind().map(move |ended| {
            ended.unwrap_or_else(|panic| {
                report(&failure, format!("the task for {what} panicked"));
                std::panic::resume_unwind(panic)
            })
        }))
    }

    pub fn spawn_service(&self, what: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let failure = self.failure.clone();
        self.spawn(what, task.map(move |()| report(&failure, format!("the task for {what} ended"))));
    }

    pub fn failure(&self) -> Option<String> {
        self.failure.borrow().clone()
    }

    pub async fn failed(&self) -> String {
        let _ = self.failure.subscribe().wait_for(Option::is_some).await;
        self.failure().unwrap_or_default()
    }
}

fn report(failure: &watch::Sender<Option<String>>, why: String) {
    failure.send_modify(|first| *first = first.take().or(Some(why)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_ends_or_is_aborted_is_no_failure_and_one_that_panics_is() {
        let tasks = Supervisor::default();
        assert_eq!(tasks.spawn("a sum", async { 1 + 1 }).await.unwrap(), 2);
        let waiting = tasks.spawn("a probe", std::future::pending::<()>());
        waiting.abort();
        assert!(waiting.await.unwrap_err().is_cancelled());
        assert_eq!(tasks.failure(), None);

        tasks.spawn("a run", async { panic!("a bug") });
        assert_eq!(tasks.failed().await, "the task for a run panicked");
    }

    #[tokio::test]
    async fn a_service_that_ends_is_a_failure() {
        let tasks = Supervisor::default();
        tasks.spawn_service("the graph", async {});
        assert_eq!(tasks.failed().await, "the task for the graph ended");
    }
}
