//! The routes for running a fleet: directives, health and the audit log. A directive is published as a gauge is.

use std::time::Duration;

use axum::{Json, body::Body};
use http::Uri;
use wvm_node::{Gathered, QUESTION};
use wvm_protocol::{Audit, AuditQuery, ByHost, Change, Directives, Health, peer};
use wvm_store::AuditEntry;
use wvm_types::limits;

use crate::{Result, Shared, check_host, query, read_json};
use wvm_node::Node;

/// A host may itself wait for others that do not answer.
const CHECK_UP: Duration = Duration::from_secs(10);

pub async fn directives(node: Shared) -> Json<Directives> {
    Json(Directives { directives: node.deployments().directives() })
}

pub async fn health_here(node: Shared) -> Json<Health> {
    Json(node.health().await)
}

pub async fn health(node: Shared) -> Json<ByHost<Health>> {
    let (here, Gathered { answers, unreachable }) =
        tokio::join!(node.health(), node.peers().gather(peer::HEALTH, CHECK_UP));
    Json(ByHost { hosts: [here].into_iter().chain(answers.into_values()).collect(), unreachable })
}

async fn changes_here(node: &Node, wanted: &AuditQuery) -> Result<Vec<Change>> {
    let (before, is_wanted) = (wanted.before, wanted.host.as_ref().is_none_or(|host| host == node.name()));
    let count = if is_wanted { wanted.count() } else { 0 };
    let entries = node.journal().scan(move |journal| journal.audit(before, count)).await?;
    let change = |AuditEntry { at, host, capability, run, worklet, step, undo, signer, rule, outcome }| Change {
        at,
        host,
        capability,
        run,
        worklet,
        step,
        undo,
        signer,
        rule,
        outcome,
    };
    Ok(entries.into_iter().map(change).collect())
}

pub async fn audit_here(node: Shared, body: Body) -> Result<Json<Vec<Change>>> {
    changes_here(&node, &read_json(body, "the question", limits::KIB).await?).await.map(Json)
}

pub async fn audit(node: Shared, uri: Uri) -> Result<Json<Audit>> {
    let wanted: AuditQuery = query(&uri)?;
    check_host(&node, wanted.host.as_ref())?;
    let Gathered { answers, unreachable } = node.peers().gather(peer::AUDIT.json(&wanted), QUESTION).await;
    let mut changes = changes_here(&node, &wanted).await?;
    changes.extend(answers.into_values().flatten());
    changes.sort_by_key(|it| std::cmp::Reverse(it.at));
    changes.truncate(wanted.count());
    Ok(Json(Audit { changes, unreachable }))
}
