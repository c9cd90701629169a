//! Slow chores: storing the members, asking again for the ends of worklets, and forgetting what is old.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use tracing::error;
use wvm_fleet::clock;

use super::Node;
use crate::journal::{audit, members, once, runs, topics, tuples};

const SAVE_PAUSE: Duration = Duration::from_millis(250);
const ASK_EVERY: Duration = Duration::from_secs(300);
const FORGET_EVERY: Duration = Duration::from_secs(60);
/// Few enough rows for one commit not to hold up a run.
const FORGET_AT_ONCE: u32 = 500;

pub async fn store_members(node: Arc<Node>) {
    let (mut changes, mut stored) = (node.members.changes(), HashMap::new());
    loop {
        let mut changed = node.members.all();
        changed.retain(|it| {
            let state = (it.record.signature.clone(), it.alive);
            stored.insert(it.identity.name.clone(), state.clone()) != Some(state)
        });
        if let Err(why) = node.journal.write_unhurried(move |db| members::save(db, &changed)).await {
            error!("{why:#}");
            stored.clear();
        }
        tokio::time::sleep(SAVE_PAUSE).await;
        let _ = changes.changed().await;
    }
}

pub async fn keep_asking(node: Arc<Node>) {
    loop {
        node.await_endings_again().await.unwrap_or_else(|why| error!("{why:#}"));
        tokio::time::sleep(ASK_EVERY).await;
    }
}

pub async fn forget_the_old(node: Arc<Node>) {
    loop {
        match forget_some(&node).await {
            Ok(1..) => continue,
            Ok(0) => {}
            Err(why) => error!("{why:#}"),
        }
        tokio::time::sleep(FORGET_EVERY).await;
    }
}

async fn forget_some(node: &Node) -> Result<usize> {
    let (now, limits) = (clock::now(), node.settings().limits);
    node.journal
        .write(move |db| {
            Ok(runs::forget(db, now - limits.history, now, FORGET_AT_ONCE)?
                + audit::forget(db, now - limits.audit, FORGET_AT_ONCE)?
                + once::forget(db, now, FORGET_AT_ONCE)?
                + topics::forget(db, now, FORGET_AT_ONCE)?
                + tuples::forget(db, now, FORGET_AT_ONCE)?)
        })
        .await
}

pub async fn close_abandoned_logs(node: Arc<Node>) {
    loop {
        tokio::time::sleep(Duration::from_secs(60)).await;
        node.settings().adapters.open_logs().close_abandoned();
    }
}
