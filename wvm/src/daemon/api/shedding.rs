//! Answers 503 past the limit of requests under way. Each kind has places of its own, so that operators who wait for
//! runs cannot keep out the hosts that bring them, and neither can keep out a cancellation.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse as _, Response},
};
use http::StatusCode;
use tokio::sync::Semaphore;
use wvm_fleet::GOSSIP_PATH;

use super::Error;
use crate::{
    daemon::{
        Node,
        gauges::GAUGES_PATH,
        runs::{CANCEL_PATH, EPOCHS_PATH},
    },
    protocol::URGENT,
};

/// Freezes and revocations spread as gauges do.
const URGENT_PATHS: [&str; 8] = [
    "/v1/ping",
    "/v1/cancellations",
    "/v1/decrees",
    "/v1/resolutions",
    CANCEL_PATH,
    EPOCHS_PATH,
    GAUGES_PATH,
    GOSSIP_PATH,
];

pub struct Places {
    node: Arc<Node>,
    hosts: Semaphore,
    urgent: Semaphore,
    others: Semaphore,
}

impl Places {
    pub fn new(node: Arc<Node>, count: usize) -> Arc<Self> {
        let [hosts, urgent, others] = [count, count / 8, count].map(Semaphore::new);
        Arc::new(Self { node, hosts, urgent, others })
    }
}

pub async fn shed(State(places): State<Arc<Places>>, request: Request, next: Next) -> Response {
    let uri = request.uri();
    let is_urgent =
        || URGENT_PATHS.contains(&uri.path()) || uri.query().is_some_and(|it| it.split('&').any(|it| it == URGENT));
    let usual = if uri.path().starts_with("/peer/") { &places.hosts } else { &places.others };
    let response = match usual.try_acquire().ok().or_else(|| is_urgent().then(|| places.urgent.try_acquire().ok())?) {
        Some(_place) => next.run(request).await,
        None => Error::busy("this host has its limit of requests under way: try again").into_response(),
    };
    if response.status() == StatusCode::SERVICE_UNAVAILABLE {
        places.node.metrics.count_shed();
    }
    response
}
