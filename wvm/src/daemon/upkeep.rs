//! The daemon's slow, repeated work: storing the members, following the clock, and forgetting what is old.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tracing::{error, warn};
use wvm_node::retry_forever;
use wvm_store::{MemberRow, Write};

use super::Node;

const SAVE_PAUSE: Duration = Duration::from_millis(250);
const FORGET_EVERY: Duration = Duration::from_secs(60);
/// Few enough rows for one commit not to hold up a run.
const FORGET_AT_ONCE: u32 = 500;

pub async fn store_members(node: Arc<Node>) {
    let mut changes = node.members.changes();
    let mut stored = HashMap::new();
    loop {
        let mut changed = Vec::new();
        for member in node.members.all() {
            let name = member.identity.name.clone();
            let state = (member.record.signature.clone(), member.alive);
            if stored.insert(name.clone(), state.clone()) != Some(state) {
                changed.push(MemberRow { name, record: member.record, alive: member.alive });
            }
        }
        if let Err(why) = node.journal.commit_unhurried(vec![Write::SaveMembers(changed)]).await {
            error!("{why:#}");
            stored.clear();
        }
        tokio::time::sleep(SAVE_PAUSE).await;
        let _ = changes.changed().await;
    }
}

/// After a step of the wall clock, wakes every run, so that each moves the times that it reckoned from lengths.
pub async fn follow_clock(node: Arc<Node>) {
    let mut steps = node.env.clock().steps();
    let mut known = node.initial_clock_steps;
    while let Ok(total) = steps.wait_for(|total| *total != known).await.map(|total| *total) {
        let seconds = (total - known).as_millis() as f64 / 1000.0;
        warn!("the clock was set by {seconds:+.1}s. Lengths of time go on as they were, and dates follow the clock");
        retry_forever(|| node.journal.commit(vec![Write::SetClockSteps(total), Write::WakeAll])).await;
        node.names.review_exports();
        known = total;
    }
}

pub async fn forget_the_old(node: Arc<Node>) {
    loop {
        let now = node.env.now();
        let limits = node.settings().limits;
        let forget = Write::Forget {
            runs_before: now - limits.history,
            audit_before: now - limits.audit,
            count: FORGET_AT_ONCE,
        };
        match node.journal.commit(vec![forget]).await {
            Ok(changes) if changes.forgotten > 0 => continue,
            Ok(_) => {}
            Err(why) => error!("{why:#}"),
        }
        tokio::time::sleep(FORGET_EVERY).await;
    }
}

pub async fn close_abandoned_logs(node: Arc<Node>) {
    loop {
        tokio::time::sleep(Duration::from_secs(60)).await;
        node.settings().adapters.open_logs().close_abandoned();
    }
}
