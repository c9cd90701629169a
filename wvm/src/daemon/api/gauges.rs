//! The routes for gauges and events.

use std::collections::BTreeMap;

use axum::{Extension, Json, body::Body};
use http::Uri;
use serde::Deserialize;
use wvm_types::{Event, Name, Signed, limits};

use super::{Caller, Error, Result, Shared, query, read_json, whole};
use crate::{
    daemon::gauges::{GAUGES_PATH, Versions},
    protocol::{Applied, Emit, Events, GaugeStatus, Gauges},
};

pub const EVENTS_PATH: &str = "/peer/v1/events";
const DEFAULT_EVENTS: usize = 100;

pub async fn apply(node: Shared, body: Body) -> Result<Json<Applied>> {
    whole(node.0.apply(read_json(body, "the gauge", limits::DEPLOYMENT_BYTES).await?)).await.map(Json)
}

pub async fn learn(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<()> {
    whole(
        node.0.learn_gauge(read_json(body, "the gauge", limits::DEPLOYMENT_BYTES).await?, caller.identity.name.clone()),
    )
    .await
}

pub async fn sync(node: Shared, body: Body) -> Result<Json<Vec<Signed>>> {
    Ok(Json(node.gauges_after(&read_json::<Versions>(body, "the list of gauges", limits::MIB).await?)))
}

pub async fn list_here(node: Shared) -> Result<Json<Vec<GaugeStatus>>> {
    Ok(Json(node.gauges.status().await?))
}

pub async fn list(node: Shared) -> Result<Json<Gauges>> {
    let (others, unreachable) = node.gather::<Vec<GaugeStatus>>(GAUGES_PATH).await;
    let mut gauges = BTreeMap::<Name, GaugeStatus>::new();
    for mut gauge in node.gauges.status().await?.into_iter().chain(others.into_iter().flat_map(|(_, gauges)| gauges)) {
        if let Some(mut other) = gauges.remove(&gauge.name) {
            if other.applied >= gauge.applied {
                std::mem::swap(&mut other, &mut gauge);
            }
            gauge.hosts.append(&mut other.hosts);
        }
        gauges.insert(gauge.name.clone(), gauge);
    }
    gauges.values_mut().for_each(|gauge| gauge.hosts.sort_by(|a, b| a.host.cmp(&b.host)));
    Ok(Json(Gauges { gauges: gauges.into_values().collect(), unreachable }))
}

pub async fn emit(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Event>> {
    let Emit { kind, data } = read_json(body, "the event", limits::EVENT_BYTES).await?;
    let event = node.event_for(&kind, format!("/operators/{}", caller.identity.name), data).map_err(Error::bad)?;
    node.gauges.ingest(vec![event.clone()]).await?;
    Ok(Json(event))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EventQuery {
    #[serde(rename = "type")]
    kind: Option<String>,
    host: Option<Name>,
    limit: Option<usize>,
}

impl EventQuery {
    fn count(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_EVENTS).min(limits::INGEST_EVENTS)
    }

    /// The latest of these, the oldest first.
    fn latest(&self, mut events: Vec<Event>) -> Vec<Event> {
        events.sort_by_key(|event| event.time);
        events.split_off(events.len().saturating_sub(self.count()))
    }
}

pub async fn events_here(node: Shared, uri: Uri) -> Result<Json<Vec<Event>>> {
    let wanted: EventQuery = query(&uri)?;
    if wanted.host.as_ref().is_some_and(|host| *host != node.name) {
        return Ok(Json(Vec::new()));
    }
    Ok(Json(wanted.latest(node.latest_events(wanted.kind.clone(), wanted.count()).await?)))
}

pub async fn events(node: Shared, uri: Uri) -> Result<Json<Events>> {
    if let Some(host) = query::<EventQuery>(&uri)?.host.filter(|host| node.members.get(host).is_none()) {
        return Err(Error::bad(format!("the fleet has no host called {host}")));
    }
    let Json(mut events) = events_here(node.clone(), uri.clone()).await?;
    let (others, unreachable) =
        node.gather::<Vec<Event>>(&format!("{EVENTS_PATH}?{}", uri.query().unwrap_or_default())).await;
    events.extend(others.into_iter().flat_map(|(_, events)| events));
    Ok(Json(Events { events: query::<EventQuery>(&uri)?.latest(events), unreachable }))
}
