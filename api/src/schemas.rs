//! The routes for schemas and dead letters. A schema is published as a gauge is.

use std::{sync::Arc, time::Duration};

use axum::{Extension, Json, body::Body};
use http::Uri;
use wvm_node::{Gathered, QUESTION};
use wvm_protocol::{
    ByHost, DeadLetter, DeadLetters, EventQuery, Replayed, Schemas,
    peer::{self, ForOperator},
};
use wvm_types::{Identity, limits};

use crate::{Caller, Result, Shared, check_host, query, read_for, read_json, whole};
use wvm_node::Node;

const REPLAY_TIME: Duration = Duration::from_secs(110);

pub async fn list(node: Shared) -> Json<Schemas> {
    let mut schemas = node.deployments().schemas();
    schemas.sort_by_key(|it| (it.listing.name.clone(), it.listing.revision));
    Json(Schemas { schemas })
}

async fn letters(node: &Node, reader: &Identity, wanted: &EventQuery) -> Result<Vec<DeadLetter>> {
    Ok(if wanted.is_for(node.name()) {
        node.schemas().dead_letters(reader, wanted.kind.clone(), wanted.count()).await?
    } else {
        Vec::new()
    })
}

pub async fn dead_letters_here(node: Shared, body: Body) -> Result<Json<Vec<DeadLetter>>> {
    let (reader, wanted) = read_for(&node, body).await?;
    letters(&node, &reader, &wanted).await.map(Json)
}

pub async fn dead_letters(node: Shared, Extension(caller): Extension<Caller>, uri: Uri) -> Result<Json<DeadLetters>> {
    let wanted: EventQuery = query(&uri)?;
    check_host(&node, wanted.host.as_ref())?;
    let Gathered { answers, unreachable } =
        node.peers().gather(peer::DEAD_LETTERS.json(&ForOperator::new(&caller.identity, &wanted)), QUESTION).await;
    let mut all = letters(&node, &caller.identity, &wanted).await?;
    all.extend(answers.into_values().flatten());
    all.sort_by_key(|it| it.event.time);
    Ok(Json(DeadLetters { letters: all.split_off(all.len().saturating_sub(wanted.count())), unreachable }))
}

async fn replay_if_wanted(node: &Arc<Node>, operator: Arc<Identity>, wanted: &EventQuery) -> Result<Option<Replayed>> {
    match wanted.is_for(node.name()) {
        true => whole(node, node.schemas().clone().replay(operator, wanted.kind.clone())).await.map(Some),
        false => Ok(None),
    }
}

pub async fn replay_here(node: Shared, body: Body) -> Result<Json<Option<Replayed>>> {
    let (operator, wanted) = read_for(&node, body).await?;
    replay_if_wanted(&node, operator, &wanted).await.map(Json)
}

pub async fn replay(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<ByHost<Replayed>>> {
    let wanted: EventQuery = read_json(body, "the request", limits::DECISION_BYTES).await?;
    check_host(&node, wanted.host.as_ref())?;
    let (here, Gathered { answers, unreachable }) = tokio::join!(
        replay_if_wanted(&node, caller.identity.clone(), &wanted),
        node.peers().gather(peer::REPLAY.json(&ForOperator::new(&caller.identity, &wanted)), REPLAY_TIME),
    );
    let mut hosts: Vec<Replayed> = answers.into_values().chain([here?]).flatten().collect();
    hosts.sort_by(|a, b| a.host.cmp(&b.host));
    Ok(Json(ByHost { hosts, unreachable }))
}
