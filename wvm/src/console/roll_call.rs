//! What only asking every host can tell. It is asked once for all the console's pages, and less often in a larger fleet.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use wvm_fleet::clock;
use wvm_protocol::{Gauges, PageQuery, Runs, routes};
use wvm_types::{Name, Time};

use super::Console;
use crate::operator::{Operator, Trouble};

const LEAST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_FOR_EACH_HOST: Duration = Duration::from_millis(30);
/// A host that hangs costs each of a list's two rounds of questions 3 s.
const PATIENCE: Duration = Duration::from_secs(15);
const LATEST_RUNS: usize = 25;
const UNFINISHED_RUNS: usize = 100;

/// The pause between two questions that go to every host of a fleet.
pub fn pause(hosts: usize) -> Duration {
    LEAST_PAUSE + PAUSE_FOR_EACH_HOST * hosts as u32
}

pub struct RollCall {
    pub taken: Time,
    pub gauges: Gauges,
    pub latest: Runs,
    pub unfinished: Runs,
    hosts: usize,
    began: Instant,
    ended: Instant,
}

impl RollCall {
    async fn take(operator: &Operator) -> Result<Self, Trouble> {
        let began = Instant::now();
        let taken = clock::now();
        let runs = |limit, unfinished| {
            operator.call(routes::RUNS.query(&PageQuery { limit: Some(limit), unfinished, ..PageQuery::default() }))
        };
        let (hosts, gauges, latest, unfinished) = tokio::try_join!(
            operator.hosts(),
            operator.call(routes::GAUGES),
            runs(LATEST_RUNS, false),
            runs(UNFINISHED_RUNS, true)
        )?;
        Ok(Self { taken, gauges, latest, unfinished, hosts: hosts.hosts.len(), began, ended: Instant::now() })
    }

    pub fn unreachable(&self) -> BTreeSet<&Name> {
        self.gauges.unreachable.iter().chain(&self.latest.unreachable).chain(&self.unfinished.unreachable).collect()
    }

    /// Whether the next one should have ended by now, as when no page has been open for a while.
    pub fn is_stale(&self) -> bool {
        self.ended.elapsed() > pause(self.hosts) + PATIENCE
    }
}

#[derive(Default)]
pub struct RollCalls {
    latest: Mutex<Option<Arc<RollCall>>>,
    /// When the operator last changed something.
    expired: Mutex<Option<Instant>>,
    /// Held while one is being taken.
    turn: tokio::sync::Mutex<()>,
}

impl RollCalls {
    pub fn expire(&self) {
        *self.expired.lock() = Some(Instant::now());
    }

    fn fresh(&self) -> Option<Arc<RollCall>> {
        let expired = *self.expired.lock();
        self.latest.lock().clone().filter(|it| it.ended.elapsed() < pause(it.hosts) && Some(it.began) > expired)
    }
}

impl Console {
    /// A roll call that is fresh, which may have to be taken first.
    pub(super) async fn roll_call(&self) -> Result<Arc<RollCall>, Trouble> {
        let _turn = self.roll_calls.turn.lock().await;
        if let Some(fresh) = self.roll_calls.fresh() {
            return Ok(fresh);
        }
        let taken = Arc::new(self.operator.within(PATIENCE, Box::pin(RollCall::take(&self.operator))).await?);
        *self.roll_calls.latest.lock() = Some(taken.clone());
        Ok(taken)
    }

    /// The latest roll call, however old. If another is due, this waits up to `patience` for it and then leaves it running.
    pub(super) async fn latest_roll_call(self: &Arc<Self>, patience: Duration) -> Option<Arc<RollCall>> {
        if self.roll_calls.fresh().is_none() && self.roll_calls.turn.try_lock().is_ok() {
            let console = self.clone();
            let taking = tokio::spawn(async move { console.roll_call().await });
            // A roll call that fails shows as one that is stale.
            drop(tokio::time::timeout(patience, taking).await);
        }
        self.roll_calls.latest.lock().clone()
    }
}
