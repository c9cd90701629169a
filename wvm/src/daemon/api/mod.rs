//! What all routes share. `routes` gives each its handler.

mod bodies;
mod error;
mod events;
mod fleet;
mod gauges;
mod ingest;
mod modules;
mod mount;
mod names;
mod operation;
mod residents;
mod routes;
mod runs;
mod schemas;
mod shedding;

use std::sync::Arc;

use axum::{
    Extension, Router,
    body::Body,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
    routing::get,
};
use http::StatusCode;
use serde::de::DeserializeOwned;
use wvm_protocol::{Audience, peer::ForOperator, routes::PING};
use wvm_types::{Identity, Kind, Name, limits};

use self::{
    bodies::{Buffer, read, read_json},
    error::{Error, Result},
    shedding::{Places, shed},
};
use super::{Node, listener::Caller};

pub use {ingest::ingest_router, routes::openapi};

type Shared = State<Arc<Node>>;

pub fn fleet_router(node: Arc<Node>) -> Router {
    routes::router()
        .layer(from_fn_with_state(node.clone(), check_not_revoked))
        .route(&PING.path, get(async || ()))
        .fallback(no_route)
        .layer(from_fn_with_state(Places::new(node.clone(), limits::REQUESTS), shed))
        .with_state(node)
}

fn only(audience: Audience, routes: Router<Arc<Node>>) -> Router<Arc<Node>> {
    routes.route_layer(from_fn_with_state(audience, admit))
}

fn forbid(why: impl ToString) -> Error {
    Error::new(StatusCode::FORBIDDEN, why)
}

/// A connection can outlive the certificate that opened it.
async fn check_not_revoked(
    node: Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response> {
    caller.identity.valid_at(node.env.now()).and(node.trust.revocations.check(&caller.identity)).map_err(forbid)?;
    Ok(next.run(request).await)
}

async fn admit(
    State(who): State<Audience>,
    Extension(caller): Extension<Caller>,
    request: Request,
    next: Next,
) -> Result<Response> {
    let it = &caller.identity;
    match who {
        Audience::Operators(power) if it.is(Kind::Operator) => it.may(power).map_err(forbid)?,
        Audience::Hosts if it.is(Kind::Host) => {}
        Audience::Members if !it.invitation => {}
        Audience::Invitations if it.invitation => {}
        _ => return Err(forbid(format!("this route is for {who}, and not for {it}"))),
    }
    Ok(next.run(request).await)
}

async fn no_route(request: Request) -> Error {
    Error::new(StatusCode::NOT_FOUND, format!("there is no route {}", wvm_types::text::clip(request.uri().path(), 200)))
}

/// A host's question, and the operator for whom it asks.
async fn read_for<T: DeserializeOwned>(node: &Node, body: Body) -> Result<(Arc<Identity>, T)> {
    let ForOperator(certificate, question) = read_json(body, "the question", limits::EVENT_BYTES).await?;
    Ok((node.trust.identify(&certificate).map_err(Error::bad)?, question))
}

fn check_host(node: &Node, host: Option<&Name>) -> Result<()> {
    let unknown = host.filter(|host| node.members.get(host).is_none());
    unknown.map_or(Ok(()), |host| Err(Error::bad(format!("the fleet has no host called {host}"))))
}

fn query<T: DeserializeOwned>(uri: &http::Uri) -> Result<T> {
    axum::extract::Query::try_from_uri(uri).map(|query| query.0).map_err(Error::bad)
}

/// Work that commits and then acts must not stop half way because its caller has gone.
async fn whole<T: Send + 'static, E: Into<Error> + Send + 'static>(
    node: &Node,
    work: impl Future<Output = Result<T, E>> + Send + 'static,
) -> Result<T> {
    node.env.spawn("a request", work).await.map_err(anyhow::Error::from)?.map_err(E::into)
}
