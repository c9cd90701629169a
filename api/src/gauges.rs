//! The routes for gauges, their probes and their graph.

use std::{collections::BTreeMap, time::Duration};

use axum::{Extension, Json, body::Body};
use wvm_node::{Gathered, PARCEL_BYTES, QUESTION};
use wvm_protocol::{
    Applied, ByHost, GaugeStatus, Gauges, HostGraph, Sample, Sampled,
    peer::{self, ForOperator},
};
use wvm_types::{Digest, Name, limits};

use crate::{Caller, Error, Result, Shared, read, read_for, read_json, whole};

const SAMPLE_TIME: Duration = Duration::from_secs(25);

pub async fn apply(node: Shared, body: Body) -> Result<Json<Applied>> {
    whole(&node, node.deployments().clone().apply(read_json(body, "the gauge", limits::DEPLOYMENT_BYTES).await?))
        .await
        .map(Json)
}

pub async fn list_here(node: Shared) -> Result<Json<Vec<GaugeStatus>>> {
    Ok(Json(node.gauges().status().await?))
}

pub async fn list(node: Shared) -> Result<Json<Gauges>> {
    let Gathered { answers, unreachable } = node.peers().gather(peer::GAUGES, QUESTION).await;
    let mut gauges = BTreeMap::<Name, GaugeStatus>::new();
    for mut gauge in node.gauges().status().await?.into_iter().chain(answers.into_values().flatten()) {
        if let Some(mut other) = gauges.remove(&gauge.name) {
            if other.applied >= gauge.applied {
                std::mem::swap(&mut other, &mut gauge);
            }
            gauge.hosts.append(&mut other.hosts);
        }
        gauges.insert(gauge.name.clone(), gauge);
    }
    for gauge in gauges.values_mut() {
        gauge.hosts.sort_by(|a, b| a.host.cmp(&b.host));
        gauge.spec = node.deployments().spec(&gauge.name);
    }
    Ok(Json(Gauges { gauges: gauges.into_values().collect(), unreachable }))
}

pub async fn graph_here(node: Shared) -> Result<Json<HostGraph>> {
    Ok(Json(node.gauges().graph().await?))
}

pub async fn graph(node: Shared) -> Result<Json<ByHost<HostGraph>>> {
    let Gathered { answers, unreachable } = node.peers().gather(peer::GRAPH, QUESTION).await;
    let mut hosts: Vec<HostGraph> = answers.into_values().chain([node.gauges().graph().await?]).collect();
    hosts.sort_by(|a, b| a.host.cmp(&b.host));
    Ok(Json(ByHost { hosts, unreachable }))
}

pub async fn sample_here(node: Shared, body: Body) -> Result<Json<Option<Sampled>>> {
    let (reader, sample) = read_for(&node, body).await?;
    Ok(Json(node.gauges().sample(&reader, sample).await?))
}

pub async fn sample(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<ByHost<Sampled>>> {
    let sample: Sample = read_json(body, "the request", limits::KIB).await?;
    let (here, Gathered { answers, unreachable }) = tokio::join!(
        node.gauges().sample(&caller.identity, sample.clone()),
        node.peers().gather(peer::SAMPLE.json(&ForOperator::new(&caller.identity, &sample)), SAMPLE_TIME),
    );
    let mut hosts: Vec<Sampled> = answers.into_values().chain([here?]).flatten().collect();
    hosts.sort_by(|a, b| a.host.cmp(&b.host));
    Ok(Json(ByHost { hosts, unreachable }))
}

pub async fn take_parcel(node: Shared, body: Body) -> Result<Json<i64>> {
    let (parcel, sender) =
        node.outbox().open_parcel(&read(body, "the parcel", 2 * PARCEL_BYTES).await?).map_err(Error::bad)?;
    Ok(Json(node.outbox().take_parcel(parcel, sender).await?))
}

pub async fn claim(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Vec<Name>>> {
    let peer::Claims { gauge, claims } = read_json(body, "the claims", 2 * limits::MIB).await?;
    Ok(Json(
        node.events()
            .alert_claims()
            .arbitrate(node.deployments().compiled(&gauge).as_deref(), claims, caller.identity.name.clone())
            .await?,
    ))
}

pub async fn claim_episodes(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<Vec<Name>>> {
    let episodes: Vec<Digest> = read_json(body, "the claims", limits::MIB).await?;
    Ok(Json(
        node.events()
            .alert_claims()
            .settle_claims(episodes.into_iter().map(|it| (it, caller.identity.name.clone())).collect())
            .await?,
    ))
}
