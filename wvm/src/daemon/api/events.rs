//! The routes that raise, list and follow events.

use axum::{Extension, Json, body::Body, extract::Path};
use http::{StatusCode, Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Event, Fault, Identity, Name, Span, limits};

use super::{Caller, Error, Result, Shared, check_host, query, read_for, read_json, whole};
use crate::{
    daemon::{Node, gauges::Tapped, peers::QUESTION},
    protocol::{Delivery, Emit, Events},
};

pub const EVENTS_PATH: &str = "/peer/v1/events";
const DEFAULT_EVENTS: usize = 100;

pub async fn emit(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Event>> {
    let Emit { kind, data, schema, content_type } = read_json(body, "the event", limits::EVENT_BYTES).await?;
    let event = node.event_for((&caller.identity, format!("/operators/{}", caller.identity.name), 0), &kind, data);
    let mut event = event.map_err(|why| {
        if let Fault::Denied(why) = why { Error::new(StatusCode::FORBIDDEN, why) } else { Error::bad(why) }
    })?;
    let named = [("dataschema", schema), ("datacontenttype", content_type)];
    event.attributes.extend(named.into_iter().filter_map(|(name, text)| Some((name.into(), text?.into()))));
    event.check().map_err(Error::bad)?;
    match node.take_in_events(vec![event.clone().into()]).await?.last {
        Some(why) => Err(Error::bad(format!("event {} is a dead letter on {}: {why}", event.id, node.name))),
        None => Ok(Json(event)),
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EventQuery {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    host: Option<Name>,
    limit: Option<usize>,
}

impl EventQuery {
    pub fn checked(self, node: &Node) -> Result<Self> {
        check_host(node, self.host.as_ref()).map(|()| self)
    }

    pub fn is_for(&self, node: &Node) -> bool {
        self.host.as_ref().is_none_or(|host| *host == node.name)
    }

    pub fn count(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_EVENTS).min(limits::INGEST_EVENTS)
    }

    /// The latest of these, the oldest first.
    fn latest(&self, mut events: Vec<Event>) -> Vec<Event> {
        events.sort_by_key(|event| event.time);
        events.split_off(events.len().saturating_sub(self.count()))
    }

    async fn here(&self, node: &Node, reader: &Identity) -> Result<Vec<Event>> {
        if !self.is_for(node) {
            return Ok(Vec::new());
        }
        Ok(self.latest(node.latest_events(reader, self.kind.clone(), self.count()).await?))
    }
}

pub async fn list_here(node: Shared, body: Body) -> Result<Json<Vec<Event>>> {
    let (reader, wanted): (_, EventQuery) = read_for(&node, body).await?;
    wanted.here(&node, &reader).await.map(Json)
}

pub async fn list(node: Shared, Extension(caller): Extension<Caller>, uri: Uri) -> Result<Json<Events>> {
    let wanted = query::<EventQuery>(&uri)?.checked(&node)?;
    let mut events = wanted.here(&node, &caller.identity).await?;
    let (others, unreachable) = node.gather_for::<Vec<Event>>((&caller.identity, &wanted), EVENTS_PATH, QUESTION).await;
    events.extend(others.into_iter().flatten());
    Ok(Json(Events { events: wanted.latest(events), unreachable }))
}

pub async fn subscribe(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Delivery>> {
    whole(
        &node,
        node.0.clone().subscribe(caller.identity, read_json(body, "the subscription", limits::DECISION_BYTES).await?),
    )
    .await
    .map(Json)
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Patience {
    #[serde(default)]
    wait: Span,
}

pub async fn collect(
    node: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<Json<Delivery>> {
    let delivery =
        node.gauges.subscribers.collect(&id, &caller.identity.name, query::<Patience>(&uri)?.wait.duration()).await;
    delivery
        .map(Json)
        .ok_or_else(|| Error::new(StatusCode::NOT_FOUND, "the subscription has lapsed, or was made on another host"))
}

pub async fn tap(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Tapped>> {
    let (reader, tapping) = read_for(&node, body).await?;
    Ok(Json(node.tap(reader, tapping, caller.identity.name.clone()).await?))
}
