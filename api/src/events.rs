//! The routes that raise, list and follow events.

use axum::{Extension, Json, body::Body, extract::Path};
use http::{StatusCode, Uri};
use wvm_node::QUESTION;
use wvm_protocol::{
    Delivery, Emit, EventQuery, Events, WaitQuery,
    peer::{self, ForOperator, Tapped},
};
use wvm_types::{Event, Fault, Identity, limits};

use crate::{Caller, Error, Result, Shared, check_host, query, read_for, read_json, whole};
use wvm_node::Node;

pub async fn emit(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Event>> {
    let Emit { kind, data, schema, content_type } = read_json(body, "the event", limits::EVENT_BYTES).await?;
    let event =
        node.events().event_for((&caller.identity, format!("/operators/{}", caller.identity.name), 0), &kind, data);
    let mut event = event.map_err(|why| {
        if let Fault::Denied(why) = why { Error::new(StatusCode::FORBIDDEN, why) } else { Error::bad(why) }
    })?;
    let named = [("dataschema", schema), ("datacontenttype", content_type)];
    event.attributes.extend(named.into_iter().filter_map(|(name, text)| Some((name.into(), text?.into()))));
    event.check().map_err(Error::bad)?;
    match node.events().take_in(vec![event.clone().into()]).await?.last {
        Some(why) => Err(Error::bad(format!("event {} is a dead letter on {}: {why}", event.id, node.name()))),
        None => Ok(Json(event)),
    }
}

/// The latest of these events that the query has room for, the oldest first.
fn latest(mut events: Vec<Event>, wanted: &EventQuery) -> Vec<Event> {
    events.sort_by_key(|event| event.time);
    events.split_off(events.len().saturating_sub(wanted.count()))
}

async fn events_here(node: &Node, reader: &Identity, wanted: &EventQuery) -> Result<Vec<Event>> {
    if !wanted.is_for(node.name()) {
        return Ok(Vec::new());
    }
    Ok(latest(node.gauges().latest_events(reader, wanted.kind.clone(), wanted.count()).await?, wanted))
}

pub async fn list_here(node: Shared, body: Body) -> Result<Json<Vec<Event>>> {
    let (reader, wanted) = read_for(&node, body).await?;
    events_here(&node, &reader, &wanted).await.map(Json)
}

pub async fn list(node: Shared, Extension(caller): Extension<Caller>, uri: Uri) -> Result<Json<Events>> {
    let wanted: EventQuery = query(&uri)?;
    check_host(&node, wanted.host.as_ref())?;
    let mut events = events_here(&node, &caller.identity, &wanted).await?;
    let question = peer::EVENTS.json(&ForOperator::new(&caller.identity, &wanted));
    let others = node.peers().gather_from(|member| wanted.is_for(&member.identity.name), question, QUESTION).await;
    events.extend(others.answers.into_values().flatten());
    Ok(Json(Events { events: latest(events, &wanted), unreachable: others.unreachable }))
}

pub async fn subscribe(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Delivery>> {
    whole(
        &node,
        node.subscribers()
            .clone()
            .subscribe(caller.identity, read_json(body, "the subscription", limits::DECISION_BYTES).await?),
    )
    .await
    .map(Json)
}

pub async fn collect(
    node: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<Json<Delivery>> {
    let delivery = node
        .subscribers()
        .collect(&id, &caller.identity.name, query::<WaitQuery>(&uri)?.wait.unwrap_or_default().duration())
        .await;
    delivery
        .map(Json)
        .ok_or_else(|| Error::new(StatusCode::NOT_FOUND, "the subscription has lapsed, or was made on another host"))
}

pub async fn tap(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Tapped>> {
    let (reader, tapping) = read_for(&node, body).await?;
    Ok(Json(node.subscribers().tap(reader, tapping, caller.identity.name.clone()).await?))
}
