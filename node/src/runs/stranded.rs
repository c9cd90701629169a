//! Notices the runs that no host is moving on, because their custodian is down or has lost them.
//!
//! The origin answers for each run that it launched. While the origin is down too, each host that passed the run on does.
//! They look whenever the members change, since a host that dies or is rebuilt changes its record.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, warn};
use wvm_gauges::RunState;
use wvm_store::Write;
use wvm_types::{Name, RunId, Time, limits};
use wvm_worklet::Rank;

use super::{NotTaken, RunManager};

/// How long a host that has just changed its record is given to take requests.
const SETTLE: Duration = Duration::from_secs(1);
/// How soon the runs are looked for again while a member is down or a run is stranded. Each look may ask every member about
/// each run, so the pause doubles for as long as the members do not change.
const LOOK_AGAIN: Duration = Duration::from_secs(15);
const LOOK_SELDOM: Duration = Duration::from_secs(600);
const AT_ONCE: usize = 16;

/// The stranded runs, each with how far it had come and what a rule is to make of it.
pub(super) type StrandedRuns = BTreeMap<RunId, (Rank, RunState)>;

impl RunManager {
    /// The runs that were stranded at the last look, and of which nothing later has been heard.
    pub(super) fn stranded_runs(&self) -> Result<Vec<RunId>> {
        let stranded = self.stranded.lock().clone();
        let mut still = Vec::new();
        for (id, (rank, _)) in stranded {
            if self.journal.read(|journal| journal.run_rank(id))?.is_some_and(|known| known <= rank) {
                still.push(id);
            }
        }
        Ok(still)
    }

    /// What has become of a run that was launched here.
    pub(crate) fn state_of(&self, id: RunId, now: Time) -> Result<RunState> {
        if !self.journal.read(|journal| journal.is_in_flight(id, now))? {
            return Ok(RunState::Ended);
        }
        let Some((rank, state)) = self.stranded.lock().get(&id).copied() else { return Ok(RunState::InFlight) };
        let has_gone_on = self.journal.read(|journal| journal.run_rank(id))? > Some(rank);
        Ok(if has_gone_on { RunState::InFlight } else { state })
    }

    pub(crate) async fn watch_for_stranded_runs(self: Arc<Self>) {
        let mut changes = self.members.table().changes();
        let mut pause = LOOK_AGAIN;
        loop {
            sleep(SETTLE).await;
            changes.mark_unchanged();
            let members = self.members.table().all().into_iter();
            let down: Vec<Name> = members.filter(|it| !it.alive).map(|it| it.identity.name.clone()).collect();
            let began = Instant::now();
            let looked = self.look_for_stranded_runs(down.clone()).await;
            if let Err(why) = &looked {
                error!("cannot look for stranded runs: {why:#}");
            }
            // In a fleet whose members change all the time, looking takes at most half of it.
            sleep(began.elapsed()).await;
            pause = if looked.is_ok() && down.is_empty() && self.stranded.lock().is_empty() {
                let _ = changes.changed().await;
                LOOK_AGAIN
            } else {
                timeout(pause, changes.changed()).await.map_or(LOOK_SELDOM.min(2 * pause), |_| LOOK_AGAIN)
            };
        }
    }

    async fn look_for_stranded_runs(&self, down: Vec<Name>) -> Result<()> {
        let me = self.name.clone();
        let now = self.env.now();
        let away =
            self.journal.scan(move |journal| journal.runs_away(&me, &down, now, limits::RUNS_LOOKED_FOR)).await?;
        let looks = stream::iter(away).map(|id| Box::pin(self.look_for(id))).buffer_unordered(AT_ONCE);
        let stranded: Vec<_> = looks.try_collect().await?;
        *self.stranded.lock() = stranded.into_iter().flatten().collect();
        Ok(())
    }

    /// Gives the run with its rank if it is stranded.
    async fn look_for(&self, id: RunId) -> Result<Option<(RunId, (Rank, RunState))>> {
        let Some(found) = self.find(id).await? else { return Ok(None) };
        if found.run.verdict().is_some() && found.run.origin == self.name {
            // The report may have come to an earlier incarnation, and is then not sent again.
            match self.receive_update(&found.run, &found.update().situation).await {
                Err(NotTaken::Fault(why)) => return Err(why),
                _ => return Ok(None),
            }
        } else if found.run.verdict().is_some() {
            // Only the origin is sent a run's report. Any other host keeps it now, so that it need not look again.
            self.journal.commit_unhurried(vec![Write::SaveUpdate(found.update())]).await?;
        }
        if found.is_stranded && !self.stranded.lock().contains_key(&id) {
            let awaited = found.update().situation.waiting_for.unwrap_or_default();
            warn!(run = %id, worklet = %found.run.plan.name, "it is in doubt, and waits for {awaited}");
        }
        // Witnesses go on with a run that its host has lost.
        let state = if found.is_lost && !found.run.is_witnessed() { RunState::Lost } else { RunState::InDoubt };
        Ok(found.is_stranded.then(|| (id, (found.rank(), state))))
    }
}
