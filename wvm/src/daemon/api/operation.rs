//! The routes for running a fleet: directives, health and the audit log. A directive is published as a gauge is.

use std::time::Duration;

use axum::{Json, body::Body};
use http::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_store::AuditEntry;
use wvm_types::{Name, Time, limits, to_json};

use super::{Result, Shared, check_host, query, read_json};
use crate::{
    daemon::{Node, peers::QUESTION},
    protocol::{Audit, ByHost, Change, Directives, Health},
};

pub const HEALTH_PATH: &str = "/peer/v1/health";
pub const AUDIT_PATH: &str = "/peer/v1/audit";
/// A host may itself wait for others that do not answer.
const CHECK_UP: Duration = Duration::from_secs(10);
const DEFAULT_CHANGES: usize = 100;

pub async fn directives(node: Shared) -> Json<Directives> {
    Json(Directives { directives: node.directives() })
}

pub async fn health_here(node: Shared) -> Json<Health> {
    Json(node.health().await)
}

pub async fn health(node: Shared) -> Json<ByHost<Health>> {
    let (here, (others, unreachable)) = tokio::join!(node.health(), node.gather_with(HEALTH_PATH, None, CHECK_UP));
    Json(ByHost {
        hosts: [here].into_iter().chain(others.into_iter().map(|(_, health)| health)).collect(),
        unreachable,
    })
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AuditQuery {
    host: Option<Name>,
    before: Option<Time>,
    limit: Option<usize>,
}

impl AuditQuery {
    fn count(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_CHANGES).min(limits::PAGE)
    }

    async fn here(&self, node: &Node) -> Result<Vec<Change>> {
        let (before, is_wanted) = (self.before, self.host.as_ref().is_none_or(|host| *host == node.name));
        let count = if is_wanted { self.count() } else { 0 };
        let entries = node.store.scan(move |journal| journal.audit(before, count)).await?;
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
}

pub async fn audit_here(node: Shared, body: Body) -> Result<Json<Vec<Change>>> {
    read_json::<AuditQuery>(body, "the question", limits::KIB).await?.here(&node).await.map(Json)
}

pub async fn audit(node: Shared, uri: Uri) -> Result<Json<Audit>> {
    let wanted: AuditQuery = query(&uri)?;
    check_host(&node, wanted.host.as_ref())?;
    let (others, unreachable) =
        node.gather_with::<Vec<Change>>(AUDIT_PATH, Some(to_json(&wanted).into()), QUESTION).await;
    let mut changes = wanted.here(&node).await?;
    changes.extend(others.into_iter().flat_map(|(_, changes)| changes));
    changes.sort_by_key(|it| std::cmp::Reverse(it.at));
    changes.truncate(wanted.count());
    Ok(Json(Audit { changes, unreachable }))
}
