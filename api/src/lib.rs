//! A host's routes. Each reads a request and calls one part of the node, and `routes` gives each its handler.
//!
//! No socket is opened here. The daemon hands [`Server`] the requests of its connections, and the simulator its own.

mod bodies;
mod enrolment;
mod error;
mod events;
mod fleet;
mod gauges;
mod grants;
mod incidents;
mod ingest;
mod modules;
mod mount;
mod names;
mod operation;
mod replication;
mod residents;
mod routes;
mod runs;
mod schemas;
mod shedding;
mod witness;

use std::{net::SocketAddr, sync::Arc};

use axum::{
    Extension,
    body::Body,
    extract::Request,
    response::{IntoResponse as _, Response},
};
use http::StatusCode;
use hyper::service::Service as _;
use serde::de::DeserializeOwned;
use wvm_node::Node;
use wvm_protocol::{Audience, peer::ForOperator, routes::PING};
use wvm_types::{Identity, Kind, Name, limits};

use self::{
    bodies::{Buffer, read, read_json},
    error::{Error, Result},
    shedding::Places,
};

pub use {ingest::ingest_router, routes::openapi};

type Shared = Extension<Arc<Node>>;

/// Who is at the other end of a connection.
#[derive(Clone)]
pub struct Caller {
    pub identity: Arc<Identity>,
    pub address: SocketAddr,
}

/// Answers the requests of the fleet's members for one host.
pub struct Server {
    node: Arc<Node>,
    places: Places,
}

impl Server {
    pub fn new(node: Arc<Node>) -> Self {
        Self { places: Places::new(node.clone(), limits::REQUESTS), node }
    }

    pub async fn answer(&self, caller: Caller, request: Request) -> Response {
        self.places.admit(request, |request| self.route(caller, request)).await
    }

    async fn route(&self, caller: Caller, mut request: Request) -> Response {
        if request.uri().path() == PING.path && request.method() == PING.method {
            return ().into_response();
        }
        // A connection can outlive the certificate that opened it.
        let identity = &caller.identity;
        if let Err(why) = identity.valid_at(self.node.env().now()).and(self.node.trust().revocations.check(identity)) {
            return forbid(why).into_response();
        }
        request.extensions_mut().insert(self.node.clone());
        request.extensions_mut().insert(caller);
        let Ok(response) = routes::ROUTER.call(request).await;
        response
    }
}

fn forbid(why: impl ToString) -> Error {
    Error::new(StatusCode::FORBIDDEN, why)
}

/// Refuses a caller for whom a route is not meant.
fn check_audience(who: Audience, caller: &Identity) -> Result<()> {
    match who {
        Audience::Operators(power) if caller.is(Kind::Operator) => caller.may(power).map_err(forbid),
        Audience::Hosts if caller.is(Kind::Host) => Ok(()),
        Audience::Members if !caller.invitation => Ok(()),
        Audience::Invitations if caller.invitation => Ok(()),
        _ => Err(forbid(format!("this route is for {who}, and not for {caller}"))),
    }
}

async fn no_route(request: Request) -> Error {
    Error::new(StatusCode::NOT_FOUND, format!("there is no route {}", wvm_types::text::clip(request.uri().path(), 200)))
}

/// A host's question, and the operator for whom it asks.
async fn read_for<T: DeserializeOwned>(node: &Node, body: Body) -> Result<(Arc<Identity>, T)> {
    let ForOperator(certificate, question) = read_json(body, "the question", limits::EVENT_BYTES).await?;
    Ok((node.trust().identify(&certificate).map_err(Error::bad)?, question))
}

fn check_host(node: &Node, host: Option<&Name>) -> Result<()> {
    let unknown = host.filter(|host| node.members().table().get(host).is_none());
    unknown.map_or(Ok(()), |host| Err(Error::bad(format!("the fleet has no host called {host}"))))
}

fn query<T: DeserializeOwned>(uri: &http::Uri) -> Result<T> {
    axum::extract::Query::try_from_uri(uri).map(|query| query.0).map_err(|rejection| {
        // The rejection itself begins with words about its parser. Its source names the key and the mistake.
        let mistake = std::error::Error::source(&rejection).map_or(rejection.to_string(), ToString::to_string);
        Error::bad(format!("the query is wrong at {mistake}"))
    })
}

/// Work that commits and then acts must not stop half way because its caller has gone.
async fn whole<T: Send + 'static, E: Into<Error> + Send + 'static>(
    node: &Node,
    work: impl Future<Output = Result<T, E>> + Send + 'static,
) -> Result<T> {
    node.env().run_apart("a request", work).await?.map_err(E::into)
}
