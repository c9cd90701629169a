//! The commit that makes a run this host's. It waits a moment for the run's next commit, so that the two are one.
//!
//! A junction that only computes has no effect, so it may start before its host has custody. Nothing else may: no answer to the
//! sender, no call of an adapter, no event, no message, and no later commit. Each of those first awaits the arrival's commit. If
//! that fails, the run's task is dropped with its guest. So a step that calls nothing commits its arrival with its departure, and
//! a step that changes something commits its arrival with its mark.

use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use wvm_store::{Conflict, Write};
use wvm_worklet::custody::Phase;

use super::HeldRun;

/// How long the sender's answer waits for a junction that has neither ended nor called anything.
const LONGEST_WAIT: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq)]
enum Committed {
    Alone,
    WithTheNext,
}

/// The run's side of an arrival that may not be committed yet.
pub(super) struct Arrival {
    /// It takes the writes of the run's next commit, until the arrival goes ahead without them.
    next_writes: Mutex<Option<oneshot::Sender<Vec<Write>>>>,
    /// It is closed without a value if the run is not taken.
    committed: watch::Receiver<Option<Committed>>,
}

impl Arrival {
    /// Has the arrival committed now, and says whether these writes shared its commit. It never ends if the run is not taken.
    async fn commit_with(&self, writes: impl FnOnce() -> Vec<Write>) -> bool {
        let sender = self.next_writes.lock().take();
        let is_offered = sender.is_some_and(|sender| sender.send(writes()).is_ok());
        let committed = self.committed.clone().wait_for(Option::is_some).await.map(|it| *it);
        match committed {
            Ok(how) => is_offered && how == Some(Committed::WithTheNext),
            Err(_) => std::future::pending().await,
        }
    }
}

impl HeldRun {
    /// Commits the writes that make the run this host's, and moves the run on unless they fail.
    pub(super) async fn arrive(mut self, mut writes: Vec<Write>) -> Result<Result<(), Conflict>> {
        let manager = self.manager.clone();
        let run = self.run();
        // Witnesses must hear of a run before its junction starts, and a resident's name is bound as it starts.
        if !matches!(self.custody.phase(), Phase::Working(_)) || run.is_witnessed() || run.resident().is_some() {
            return Ok(manager.journal.try_commit(writes).await?.map(|_| self.start()));
        }
        let (handle, update) = (manager.active.handle(run.id), run.is_whole().then(|| self.update()));
        let (sender, mut next_writes) = oneshot::channel();
        let (committed, watched) = watch::channel(None);
        self.arrival = Some(Arrival { next_writes: Mutex::new(Some(sender)), committed: watched });
        self.start();

        let offered = tokio::time::timeout(LONGEST_WAIT, &mut next_writes).await.ok().and_then(Result::ok);
        drop(next_writes);
        let next = offered.unwrap_or_default();
        let how = if next.is_empty() { Committed::Alone } else { Committed::WithTheNext };
        if how == Committed::WithTheNext {
            writes.retain(|write| !matches!(write, Write::SaveCustody(_)));
            writes.extend(next);
        }
        if let Err(conflict) = manager.journal.try_commit(writes).await? {
            return Ok(Err(conflict));
        }
        if let Some(update) = update {
            handle.show(update);
        }
        committed.send_replace(Some(how));
        Ok(Ok(()))
    }

    pub(super) fn is_arriving(&self) -> bool {
        self.arrival.as_ref().is_some_and(|arrival| arrival.committed.borrow().is_none())
    }

    /// Ends once the run is this host's. It never ends if the run is not taken.
    pub(super) async fn await_arrival(&self) {
        self.commit_with_arrival(Vec::new).await;
    }

    /// The same, and says whether these writes were committed with the arrival. They must save the custody, and have no
    /// conflict of their own, which would be taken for the arrival's.
    pub(super) async fn commit_with_arrival(&self, writes: impl FnOnce() -> Vec<Write>) -> bool {
        match &self.arrival {
            Some(arrival) => arrival.commit_with(writes).await,
            None => false,
        }
    }

    /// A future that ends if the run turns out not to be this host's.
    pub(super) fn not_taken(&self) -> impl Future<Output = ()> + use<> {
        let committed = self.arrival.as_ref().map(|arrival| arrival.committed.clone());
        async {
            if let Some(mut committed) = committed
                && committed.wait_for(Option::is_some).await.is_err()
            {
                return;
            }
            std::future::pending().await
        }
    }
}
