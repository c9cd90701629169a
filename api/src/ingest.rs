//! The ingest listener's routes. Most senders retry a 5xx and drop their events on a 4xx, so overload is always 503.
//!
//! Grafana does not retry until its group's next flush. So alerts have room of their own, which other work cannot fill.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse as _, Response},
    routing::{get, post},
};
use bytes::Bytes;
use http::{HeaderMap, StatusCode, Uri, header};
use ring::hmac;
use serde_json::{Value, json};
use tracing::warn;
use wvm_adapters::daemon::runs::Glimpse;
use wvm_gauges::ingest;
use wvm_protocol::{Amended, Runs};
use wvm_types::{Digest, Event, limits};

use wvm_node::{Node, Verdicts};

use crate::{
    Buffer, Error, Places, Result, Shared, bodies::Room, no_route, query, read, read_json, runs,
    shedding::count_if_shed,
};

const ALERTS_PATH: &str = "/v1/alerts";

/// `token` gives the token that is in force, which a reload can change.
pub fn ingest_router(node: Arc<Node>, token: impl Fn() -> Option<String> + Send + Sync + 'static) -> Router {
    let buffer = || Buffer::new(limits::INGEST_BUFFER_BYTES);
    let door = Door { token: Box::new(token), alerts: buffer(), unverified: buffer(), others: buffer() };
    Router::new()
        .route("/v1/events", post(events))
        .route("/v1/runs", get(glimpses))
        .route("/v1/edits", post(edit))
        .fallback(no_route)
        .layer(from_fn_with_state(Arc::new(Places::new(node.clone(), limits::INGEST_REQUESTS)), shed))
        // An alert waits for its turn however many requests are under way. Its buffer bounds how many can.
        .route(ALERTS_PATH, post(alerts).put(alerts))
        .layer(from_fn_with_state(Arc::new(door), check_token))
        .layer(Extension(node))
}

async fn shed(State(places): State<Arc<Places>>, request: Request, next: Next) -> Response {
    places.admit(request, |request| next.run(request)).await
}

/// What a request meets before it has a place: the check of its token, and the buffer for its body.
struct Door {
    token: Box<dyn Fn() -> Option<String> + Send + Sync>,
    alerts: Buffer,
    /// For alerts whose signatures cannot be checked until they have arrived.
    unverified: Buffer,
    others: Buffer,
}

/// Takes in a whole body before its request has a place, so that slow senders cannot hold the places.
async fn gather(node: &Node, body: Body, buffer: &Buffer) -> Result<(Bytes, Room)> {
    let (body, room) = buffer.meter(body);
    let bytes = read(body, "the request", limits::INGEST_BYTES).await;
    Ok((bytes.inspect_err(|error| count_if_shed(node, error.status))?, room))
}

/// Grafana can sign its webhook with a secret instead of showing it.
async fn check_token(State(door): State<Arc<Door>>, node: Shared, request: Request, next: Next) -> Result<Response> {
    let secret = (door.token)();
    let [given, signature] = ["authorization", "x-grafana-alerting-signature"]
        .map(|name| request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned());
    let token = given
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, token)| token.trim());
    // Digests are compared, so the time that it takes says nothing of the token.
    if token
        .zip(secret.as_ref())
        .is_some_and(|(token, secret)| Digest::of(token.as_bytes()) == Digest::of(secret.as_bytes()))
    {
        let (head, body) = request.into_parts();
        let buffer = if head.uri.path() == ALERTS_PATH { &door.alerts } else { &door.others };
        let (body, _room) = gather(&node, body, buffer).await?;
        return Ok(next.run(Request::from_parts(head, body.into())).await);
    }
    if let (Some(secret), Ok(signature), ALERTS_PATH) = (secret, signature.parse::<Digest>(), request.uri().path()) {
        let (head, body) = request.into_parts();
        let (body, _room) = gather(&node, body, &door.unverified).await?;
        if hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), &body, signature.as_bytes()).is_ok() {
            return Ok(next.run(Request::from_parts(head, body.into())).await);
        }
    }
    let error = Error::new(
        StatusCode::UNAUTHORIZED,
        "send `Authorization: Bearer TOKEN`, with the token of [ingest] in the host's file",
    );
    Ok(([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response())
}

async fn alerts(node: Shared, body: Body) -> Result<Json<Value>> {
    let body = read(body, "the webhook", limits::INGEST_BYTES).await?;
    let stored = store(&node, ingest::alerts(&body, node.name(), node.env().now())).await;
    stored.inspect_err(|error| count_if_shed(&node, error.status))
}

async fn events(node: Shared, headers: HeaderMap, body: Body) -> Result<Json<Value>> {
    let body = read(body, "the request", limits::INGEST_BYTES).await?;
    let texts: Vec<_> = headers.iter().map(|(name, value)| (name.as_str(), header_text(value.as_bytes()))).collect();
    let headers: Vec<_> = texts.iter().map(|(name, value)| (*name, value.as_str())).collect();
    store(&node, ingest::cloud_events(&headers, &body, (node.name(), &node.env().new_id()), node.env().now())).await
}

/// Senders that do not percent-encode a header write it in UTF-8, or as Python does in Latin-1.
fn header_text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), str::to_owned)
}

async fn glimpses(node: Shared, uri: Uri) -> Result<Json<Runs<Glimpse>>> {
    Ok(Json(node.runs().glimpses(query(&uri)?, None).await?))
}

async fn edit(node: Shared, uri: Uri, body: Body) -> Result<Json<Amended>> {
    let signed = node.runs().sign_amendment(read_json(body, "the edits", limits::DECISION_BYTES / 2).await?, None);
    runs::spread(node, &uri, signed).await
}

async fn store(node: &Arc<Node>, events: Result<Vec<Event>, String>) -> Result<Json<Value>> {
    let events = events
        .inspect_err(|why| warn!("refused a request to ingest: {}", wvm_types::text::printable(why)))
        .map_err(Error::bad)?;
    let accepted = events.len();
    // An alert has no schema, whatever fields it comes with.
    let taken = match events.iter().any(|event| event.kind == ingest::ALERT) {
        true => node.events().ingest(events).await.map(|()| Default::default()),
        false => node.events().take_in(events.into_iter().map(Into::into).collect()).await,
    };
    let Verdicts { dead, last, .. } = taken.map_err(|why| Error::busy(format!("{why:#}")))?;
    Ok(Json(
        last.map_or(json!({"accepted": accepted}), |last| json!({"accepted": accepted, "dead": dead, "last": last})),
    ))
}
