//! The routes between hosts, and what all routes share. Those for operators are in `routes`.

mod bodies;
mod error;
mod events;
mod fleet;
mod gauges;
mod ingest;
mod modules;
mod names;
mod operation;
mod residents;
mod routes;
mod runs;
mod schemas;
mod shedding;

use std::{fmt, sync::Arc};

use axum::{
    Extension, Router,
    body::Body,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
    routing::{get, post},
};
use http::StatusCode;
use serde::de::DeserializeOwned;
use wvm_fleet::{GOSSIP_PATH, MEMBER_RECORDS_PATH, clock};
use wvm_types::{Blob, Identity, Kind, Name, Power, limits};

use self::{
    bodies::{Buffer, read, read_json},
    error::{Error, Result},
    routes::Routes,
    shedding::{Places, shed},
};
use super::{
    Node,
    gauges::{CLAIMS_PATH, EPISODE_CLAIMS_PATH, GAUGES_PATH, PARCELS_PATH, SYNC_PATH, TAPS_PATH},
    listener::Caller,
    modules::PREFETCH_PATH,
    names::{BINDINGS_PATH, NAMES_SYNC_PATH},
    runs::{
        AMENDMENTS_PATH, ARRIVALS_PATH, AWAITED_PATH, CANCEL_PATH, DECISIONS_PATH, ENVELOPES_PATH, EPOCHS_PATH,
        JOINS_PATH, LOAD_PATH, MESSAGES_PATH, RECALLS_PATH, RESIDENTS_PATH, RUNS_PATH, UPDATES_PATH,
    },
    stores::MIRRORS_PATH,
};

pub use {ingest::ingest_router, routes::openapi};

type Shared = State<Arc<Node>>;

pub fn fleet_router(node: Arc<Node>) -> Router {
    let hosts = Router::new()
        .route(ENVELOPES_PATH, post(runs::deliver))
        .route(DECISIONS_PATH, post(runs::decide))
        .route(AMENDMENTS_PATH, post(runs::note_amendment))
        .route(LOAD_PATH, get(async |node: Shared| axum::Json(node.load())))
        .route(EPOCHS_PATH, post(runs::receive_epoch))
        .route(JOINS_PATH, post(runs::take_back))
        .route(UPDATES_PATH, post(runs::receive_update))
        .route(RECALLS_PATH, post(runs::recall))
        .route(AWAITED_PATH, post(runs::note_awaited))
        .route(RESIDENTS_PATH, get(residents::list_here).post(residents::order_here))
        .route(ARRIVALS_PATH, post(residents::arrive))
        .route(MESSAGES_PATH, post(residents::take_message))
        .route(BINDINGS_PATH, post(names::learn))
        .route(NAMES_SYNC_PATH, post(names::sync))
        .route(MIRRORS_PATH, post(names::swap))
        .route(CANCEL_PATH, post(runs::cancel_here))
        .route(RUNS_PATH, get(runs::summaries))
        .route(&format!("{RUNS_PATH}/{{id}}"), get(runs::known))
        .route(PREFETCH_PATH, post(modules::prefetch))
        .route(modules::MODULES_PATH, get(modules::list_here).post(modules::tend_here))
        .route(schemas::DEAD_LETTERS_PATH, post(schemas::dead_letters_here))
        .route(schemas::REPLAYS_PATH, post(schemas::replay_here))
        .route(operation::HEALTH_PATH, get(operation::health_here))
        .route(operation::AUDIT_PATH, post(operation::audit_here))
        .route(GOSSIP_PATH, post(fleet::gossip))
        .route(MEMBER_RECORDS_PATH, post(fleet::records))
        .route(GAUGES_PATH, post(gauges::learn).get(gauges::list_here))
        .route(SYNC_PATH, post(gauges::sync))
        .route(gauges::GRAPH_PATH, get(gauges::graph_here))
        .route(gauges::SAMPLES_PATH, post(gauges::sample_here))
        .route(PARCELS_PATH, post(gauges::take_parcel))
        .route(CLAIMS_PATH, post(gauges::claim))
        .route(EPISODE_CLAIMS_PATH, post(gauges::claim_episodes))
        .route(TAPS_PATH, post(events::tap))
        .route(events::EVENTS_PATH, post(events::list_here));
    Routes::all()
        .router
        .merge(only(Audience::Hosts, hosts))
        .layer(from_fn_with_state(node.clone(), check_not_revoked))
        .route("/v1/ping", get(async || ()))
        .fallback(no_route)
        .layer(from_fn_with_state(Places::new(node.clone(), limits::REQUESTS), shed))
        .with_state(node)
}

#[derive(Clone, Copy)]
enum Audience {
    Operators(Power),
    Hosts,
    Members,
    Invitations,
}

impl fmt::Display for Audience {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operators(power) => write!(f, "operators who may {}", format!("{power:?}").to_lowercase()),
            Self::Hosts => f.write_str("hosts"),
            Self::Members => f.write_str("members"),
            Self::Invitations => f.write_str("invitations"),
        }
    }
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
    caller.identity.valid_at(clock::now()).and(node.trust.revocations.check(&caller.identity)).map_err(forbid)?;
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
    let (certificate, question): (Blob, T) = read_json(body, "the question", limits::EVENT_BYTES).await?;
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
    node.tasks.spawn("a request", work).await.map_err(anyhow::Error::from)?.map_err(E::into)
}
