//! A run from a backup, or from a journal that has gone backwards. It may have gone on since, so it is in doubt until the fleet or an operator says.

use std::time::Duration;

use tracing::{info, warn};
use wvm_store::{RunUpdate, Write};
use wvm_worklet::Situation;

use super::HeldRun;

const LOOK_AGAIN: Duration = Duration::from_secs(2);
const LOOK_SELDOM: Duration = Duration::from_secs(60);

impl HeldRun {
    /// Whether it is to go on from here. A resolution ends the task of any but a resident, which the new epoch comes back to.
    pub(super) async fn await_resolution(&self) -> bool {
        let (manager, run, mut pause) = (&self.manager, self.run(), LOOK_AGAIN);
        if run.verdict().is_some() {
            return true;
        }
        if run.has_had_witnesses() && run.resident().is_some() {
            warn!(run = %run.id, "dropped a restored resident: its witnesses start it again, or its run reports it lost");
            return false;
        }
        warn!(run = %run.id, "it was restored from a backup or an earlier journal, and waits for `wvm resolve`");
        let waiting_for = Some(
            "`wvm resolve`, since it was restored from a backup or an earlier journal, and may have gone on after that"
                .into(),
        );
        self.show(RunUpdate::of(run, &Situation { in_doubt: true, waiting_for, ..self.custody.situation().clone() }));
        while self.manager.env.now() < run.last_moment() {
            let later = manager.known_elsewhere(run).await.map(|found| found.run);
            if later.is_some_and(|it| it.verdict().is_some() || run.is_whole() && it.trail.len() > run.trail.len()) {
                info!(run = %run.id, "dropped the restored copy, since the run has gone on");
                return false;
            }
            if tokio::time::timeout(pause, self.handle.outgrown(run.epoch())).await.is_ok() {
                break;
            }
            pause = LOOK_SELDOM.min(2 * pause);
        }
        // Past its last moment it can only report that it has expired. With witnesses, that is for one of them to say.
        if run.is_witnessed() {
            return false;
        }
        self.retry_forever(|| manager.journal.commit(vec![Write::ClearRestored(self.custody_key())])).await;
        true
    }
}
