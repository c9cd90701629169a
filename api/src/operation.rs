//! The routes for running a fleet: directives, health and the audit log. A directive is published as a gauge is.

use std::{cmp::Reverse, time::Duration};

use axum::{Extension, Json, body::Body};
use bytes::Bytes;
use http::Uri;
use wvm_node::{Gathered, QUESTION};
use wvm_protocol::{Audit, AuditQuery, ByHost, Change, Directives, Health, peer};
use wvm_store::AuditEntry;
use wvm_types::limits;

use crate::{Caller, Result, Shared, check_host, query, read, read_json};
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
    let (host, before, count) = (wanted.host.clone(), wanted.before, wanted.count());
    let entries = node.journal().scan(move |journal| journal.audit(host.as_ref(), before, count)).await?;
    let change = |entry| {
        let AuditEntry { id, at, host, capability, args, run, worklet, step, undo, signer, rule, outcome } = entry;
        Change { id, at, host, capability, args, run, worklet, step, undo, signer, rule, outcome }
    };
    Ok(entries.into_iter().map(change).collect())
}

pub async fn audit_here(node: Shared, body: Body) -> Result<Json<Vec<Change>>> {
    changes_here(&node, &read_json(body, "the question", limits::KIB).await?).await.map(Json)
}

pub async fn copy_audit(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Bytes> {
    let entries = read(body, "the entries", limits::PAGE_BYTES).await?;
    Ok(node.audit_copies().keep(&entries, &caller.identity.name).await?)
}

pub async fn audit(node: Shared, uri: Uri) -> Result<Json<Audit>> {
    let wanted: AuditQuery = query(&uri)?;
    let Gathered { answers, unreachable } = node.peers().gather(peer::AUDIT.json(&wanted), QUESTION).await;
    let mut changes = changes_here(&node, &wanted).await?;
    changes.extend(answers.into_values().flatten());
    // A host that has been revoked is no member, and its entries are still here.
    if changes.is_empty() {
        check_host(&node, wanted.host.as_ref())?;
    }
    // Of the copies of one entry, one that has its outcome stays.
    changes.sort_by_cached_key(|it| (Reverse((it.at, it.id.clone())), it.outcome.is_none()));
    changes.dedup_by(|later, earlier| !later.id.is_empty() && later.id == earlier.id);
    changes.truncate(wanted.count());
    Ok(Json(Audit { changes, unreachable }))
}
