//! Starts the daemon's tasks, and notices one that dies.
//!
//! A task may hold a run or own the graph, so the daemon cannot go on without it. It stops instead, and its next start
//! resumes all that was committed.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt as _;
use tokio::sync::watch;

use crate::Tasks;

pub struct Supervisor {
    tasks: Arc<dyn Tasks>,
    /// Why the host cannot go on, such as what became of the first task that died.
    failure: Arc<watch::Sender<Option<String>>>,
}

impl Supervisor {
    pub fn new(tasks: Arc<dyn Tasks>) -> Self {
        Self { tasks, failure: Arc::default() }
    }

    pub fn spawn(&self, what: &'static str, task: impl Future<Output: Send> + Send + 'static) {
        let failure = self.failure.clone();
        self.tasks.spawn(Box::pin(AssertUnwindSafe(task).catch_unwind().map(move |ended| {
            if ended.is_err() {
                report(&failure, format!("the task for {what} panicked"));
            }
        })));
    }

    pub fn spawn_service(&self, what: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let failure = self.failure.clone();
        self.spawn(what, task.map(move |()| report(&failure, format!("the task for {what} ended"))));
    }

    pub fn fail(&self, why: String) {
        report(&self.failure, why);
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
    use crate::tests::AtOnce;

    #[test]
    fn a_task_that_ends_or_is_dropped_is_no_failure_and_one_that_panics_is() {
        let tasks = Supervisor::new(Arc::new(AtOnce));
        tasks.spawn("a sum", async { 1 + 1 });
        tasks.spawn("a probe", std::future::pending::<()>());
        assert_eq!(tasks.failure(), None);

        tasks.spawn("a run", async { panic!("a bug") }.map(|()| ()));
        assert_eq!(tasks.failure().unwrap(), "the task for a run panicked");
    }

    #[test]
    fn a_service_that_ends_is_a_failure() {
        let tasks = Supervisor::new(Arc::new(AtOnce));
        tasks.spawn_service("the graph", async {});
        assert_eq!(tasks.failure().unwrap(), "the task for the graph ended");
    }
}
