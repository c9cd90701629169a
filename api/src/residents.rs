//! The routes for residents and their messages.

use axum::{Extension, Json, body::Body, extract::Path};
use bytes::Bytes;
use http::{StatusCode, Uri};
use wvm_protocol::{Drain, Placed, Resident, ResidentQuery, Residents, Sent, peer::Taken};
use wvm_types::limits;
use wvm_worklet::Reason;

use crate::{Caller, Error, Result, Shared, query, read, read_for, read_json, whole};

pub async fn list(node: Shared, uri: Uri) -> Result<Json<Residents>> {
    Ok(Json(node.runs().residents(&query(&uri)?).await?))
}

pub async fn list_here(node: Shared, uri: Uri) -> Result<Json<Vec<Resident>>> {
    Ok(Json(node.runs().residents_here(&query::<ResidentQuery>(&uri)?).await?))
}

pub async fn order(node: Shared, body: Body) -> Result<Json<Resident>> {
    whole(&node, node.runs().clone().order(read_json(body, "the order", limits::DECISION_BYTES).await?)).await.map(Json)
}

pub async fn order_here(node: Shared, body: Body) -> Result<Json<Option<Resident>>> {
    let signed = read_json(body, "the order", limits::DECISION_BYTES).await?;
    whole(&node.0.clone(), async move { node.runs().order_here(&signed).await }).await.map(Json)
}

pub async fn checkpoint(node: Shared, Path(id): Path<String>) -> Result<Bytes> {
    let saved = node.runs().checkpoint(id.parse().map_err(Error::bad)?).await?;
    saved
        .map(Bytes::from)
        .ok_or_else(|| Error::new(StatusCode::NOT_FOUND, format!("{} does not have that resident", node.name())))
}

/// The body is the signed placement order as a line of JSON, and then any checkpoint.
pub async fn order_placement(node: Shared, body: Body) -> Result<Json<Placed>> {
    let mut line = read(body, "the summons", limits::SNAPSHOT_BYTES + limits::MIB).await?;
    let checkpoint = line.split_off(line.iter().position(|byte| *byte == b'\n').map_or(line.len(), |end| end + 1));
    let signed = serde_json::from_slice(&line).map_err(Error::bad)?;
    Ok(Json(Placed { resident: whole(&node, node.runs().clone().order_placement(signed, checkpoint)).await? }))
}

pub async fn arrive(node: Shared, Extension(caller): Extension<Caller>, uri: Uri, body: Body) -> Result<()> {
    crate::runs::check_addressee(&node, &uri)?;
    let snapshot = read(body, "the resident", limits::SNAPSHOT_BYTES).await.map_err(|error| match error.status {
        StatusCode::PAYLOAD_TOO_LARGE => Reason::TooLarge.because(error.problem.error).into(),
        _ => error,
    })?;
    whole(&node, node.runs().clone().receive_resident(snapshot, caller.identity)).await
}

pub async fn drain(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Drain>> {
    let Drain { draining } = read_json(body, "the request", limits::KIB).await?;
    tracing::info!(by = %caller.identity.name, "{}", if draining { "draining this host" } else { "this host is back in service" });
    whole(&node.0.clone(), async move { node.drain(draining).await }).await.map(|()| Json(Drain { draining }))
}

pub async fn send(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Sent>> {
    let (message, source) =
        (read_json(body, "the message", limits::EVENT_BYTES).await?, format!("/operators/{}", caller.identity.name));
    node.runs().clone().send((caller.identity, source, 0), message).await.map(Json).map_err(Error::bad)
}

pub async fn take_message(node: Shared, body: Body) -> Result<Json<Taken>> {
    let (sender, offer) = read_for(&node, body).await?;
    whole(&node, node.runs().clone().take_message(sender, offer)).await.map(Json)
}
