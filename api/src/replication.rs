//! The routes of the replicated map: those that documents are pushed to, and those by which hosts compare.

use std::collections::BTreeMap;

use axum::{Extension, Json, body::Body};
use serde_json::value::RawValue;
use wvm_node::runs::Broadcast;
use wvm_protocol::peer::Replica;
use wvm_types::{Digest, limits};

use crate::{Caller, Error, Result, Shared, read, read_json, whole};

type Documents = Vec<Box<RawValue>>;

pub async fn take_deployment(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<()> {
    let signed = read_json(body, "the gauge", limits::DEPLOYMENT_BYTES).await?;
    whole(&node, node.deployments().clone().learn(signed, caller.identity.name.clone())).await
}

pub async fn take_bindings(node: Shared, body: Body) -> Result<Json<Option<String>>> {
    let signed = read_json(body, "the bindings", limits::PAGE_BYTES).await?;
    let names = node.names().clone();
    whole(&node, async move { names.learn(signed).await }).await.map(Json)
}

async fn take_broadcast(node: Shared, broadcast: Broadcast) -> Result<()> {
    let runs = node.runs().clone();
    whole(&node, async move { runs.take_broadcast(&broadcast).await }).await
}

pub async fn take_cancellation(node: Shared, body: Body) -> Result<()> {
    take_broadcast(node, Broadcast::Cancellation(read_json(body, "the cancellation", 16 * limits::KIB).await?)).await
}

pub async fn take_epoch(node: Shared, body: Body) -> Result<()> {
    let update = read(body, "the update", limits::ENVELOPE_BYTES + limits::MIB).await?;
    take_broadcast(node, Broadcast::Epoch(update.to_vec().into())).await
}

pub async fn take_amendment(node: Shared, body: Body) -> Result<()> {
    take_broadcast(node, Broadcast::Amendment(read_json(body, "the amendment", limits::DECISION_BYTES).await?)).await
}

pub async fn take_asking(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<()> {
    let worklet = read_json(body, "the name", limits::KIB).await?;
    take_broadcast(node, Broadcast::Awaited { worklet, by: caller.identity.name.clone() }).await
}

pub async fn summaries(node: Shared) -> Result<Json<BTreeMap<String, Digest>>> {
    Ok(Json(node.replicated_map().summaries()?))
}

pub async fn missing(node: Shared, body: Body) -> Result<Json<Vec<Replica>>> {
    let holdings = read_json(body, "the list of versions", 2 * limits::PAGE_BYTES).await?;
    Ok(Json(node.replicated_map().missing(&holdings)?))
}

/// It is answered once this host has caught up with its caller.
pub async fn nudge(node: Shared, Extension(caller): Extension<Caller>) -> Result<()> {
    whole(&node.0.clone(), async move {
        let compared = Box::pin(node.replicated_map().compare_with(&caller.identity.name)).await;
        compared.map_err(|why| Error::new(http::StatusCode::BAD_GATEWAY, format!("{why:#}")))
    })
    .await
}

pub async fn missing_gauges(node: Shared, body: Body) -> Result<Json<Documents>> {
    let versions = read_json(body, "the list of gauges", limits::DEPLOYMENT_BYTES).await?;
    Ok(Json(node.replicated_map().missing_gauges(&versions)?))
}

pub async fn missing_bindings(node: Shared, body: Body) -> Result<Json<Option<Documents>>> {
    let comparison = read_json(body, "the list of bindings", limits::PAGE_BYTES).await?;
    Ok(Json(node.replicated_map().missing_bindings(comparison)?))
}

pub async fn take_host_records(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<()> {
    let records = read_json(body, "the records", 2 * limits::PAGE_BYTES).await?;
    let host_records = node.replicated_map().host_records().clone();
    whole(&node, async move { host_records.receive(records, &caller.identity.name).await }).await
}

pub async fn take_hub_copy(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<()> {
    let copy = read_json(body, "the copy", limits::HUB_COPY_BYTES).await?;
    let is_kept = node.hub_copies().keep(copy, &caller.identity).await?;
    is_kept.then_some(()).ok_or_else(|| crate::forbid("this host has no such gauge, or the sender cannot be its hub"))
}
