//! A host's slow, repeated work: following the clock, and forgetting what is old.

use std::{sync::Arc, time::Duration};

use tracing::{error, warn};
use wvm_store::Write;
use wvm_types::ClockStep;

use crate::{CurrentSettings, Env, Journal, Names, retry_forever};

const FORGET_EVERY: Duration = Duration::from_secs(60);
/// Few enough rows for one commit not to hold up a run.
const FORGET_AT_ONCE: u32 = 500;

/// After a step of the wall clock, wakes every run, so that each moves the times that it reckoned from lengths.
/// `known` is the sum of the steps that the journal has.
pub async fn follow_clock(env: Arc<Env>, journal: Arc<Journal>, names: Arc<Names>, mut known: ClockStep) {
    let mut steps = env.clock().steps();
    while let Ok(total) = steps.wait_for(|total| *total != known).await.map(|total| *total) {
        let seconds = (total - known).as_millis() as f64 / 1000.0;
        warn!("the clock was set by {seconds:+.1}s. Lengths of time go on as they were, and dates follow the clock");
        retry_forever(|| journal.commit(vec![Write::SetClockSteps(total), Write::WakeAll])).await;
        names.review_exports();
        known = total;
    }
}

pub async fn forget_the_old(env: Arc<Env>, journal: Arc<Journal>, settings: CurrentSettings) {
    loop {
        let now = env.now();
        let limits = settings.get().limits;
        let forget = Write::Forget {
            runs_before: now - limits.history,
            audit_before: now - limits.audit,
            count: FORGET_AT_ONCE,
        };
        match journal.commit(vec![forget]).await {
            Ok(changes) if changes.forgotten > 0 => continue,
            Ok(_) => {}
            Err(why) => error!("{why:#}"),
        }
        tokio::time::sleep(FORGET_EVERY).await;
    }
}
