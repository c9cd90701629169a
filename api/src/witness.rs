//! The routes for witnesses, and for the keepers of locks.

use axum::{Extension, Json, body::Body};
use bytes::Bytes;
use wvm_node::runs::Broadcast;
use wvm_protocol::witness::{CustodyAnswer, SlotAnswer};
use wvm_types::{RunId, limits};

use crate::{Caller, Result, Shared, read, read_json, whole};

/// A header has promises at most, each with the marks of one wave.
const WITH_SUBJECT: usize = limits::SNAPSHOT_BYTES + limits::MIB;
const WITH_ENVELOPE: usize = limits::ENVELOPE_BYTES + limits::MIB;

pub async fn accept(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<()> {
    let body = read(body, "the offer", WITH_SUBJECT).await?;
    whole(&node, node.runs().clone().accept(body, caller.identity)).await
}

pub async fn promise(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Bytes> {
    let body = read(body, "the ballot", WITH_SUBJECT).await?;
    whole(&node, node.runs().clone().promise(body, caller.identity)).await
}

pub async fn custody(node: Shared, body: Body) -> Result<Json<CustodyAnswer>> {
    Ok(Json(node.runs().answer_for_custody(read_json(body, "the question", limits::KIB).await?)?))
}

pub async fn restart(node: Shared, body: Body) -> Result<()> {
    let body = read(body, "the resident", WITH_SUBJECT).await?;
    whole(&node, node.runs().clone().receive_restart(body)).await
}

pub async fn restarted(node: Shared, body: Body) -> Result<()> {
    let broadcast = Broadcast::Restart(read(body, "the notice", WITH_ENVELOPE).await?.to_vec().into());
    whole(&node.0.clone(), async move { node.runs().take_broadcast(&broadcast).await }).await
}

pub async fn grant_slot(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<SlotAnswer>> {
    let body = read(body, "the envelope", WITH_ENVELOPE).await?;
    whole(&node, node.runs().clone().grant_slot(body, caller.identity.name.clone())).await.map(Json)
}

pub async fn take_slot_back(node: Shared, body: Body) -> Result<()> {
    let ticket = read_json(body, "the ticket", limits::KIB).await?;
    whole(&node.0.clone(), async move { node.runs().take_slot_back(ticket).await }).await
}

pub async fn locked_runs(node: Shared, Extension(caller): Extension<Caller>) -> Result<Json<Vec<RunId>>> {
    Ok(Json(node.runs().locked_runs(&caller.identity.name).await?))
}
