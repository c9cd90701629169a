//! Answers 503 past the limit of requests under way. Each kind has places and bytes of its own, so that operators who
//! wait for runs cannot keep out the hosts that bring them, and neither can keep out a cancellation.

use std::sync::Arc;

use axum::{
    extract::Request,
    response::{IntoResponse as _, Response},
};
use http::StatusCode;
use tokio::sync::Semaphore;
use wvm_fleet::GOSSIP_PATH;
use wvm_protocol::{URGENT, peer, routes, witness};
use wvm_types::limits;

use crate::{Buffer, Error};
use wvm_node::Node;

/// Freezes and revocations spread as gauges do.
fn is_always_urgent(path: &str) -> bool {
    let of_operators = [routes::PING.path, routes::CANCEL.path, routes::ISSUE_DIRECTIVE.path, routes::RESOLVE.path];
    let of_hosts =
        [peer::CANCEL.path, peer::NEW_EPOCH.path, peer::PUSH_GAUGE.path, peer::NUDGE.path, GOSSIP_PATH.into()];
    // A busy host must not pass for one that is lost.
    let of_watchers = [witness::CUSTODY.path, witness::PROMISE.path, peer::RELAYED.path];
    of_operators.iter().chain(&of_hosts).chain(&of_watchers).any(|urgent| urgent == path)
}

/// What one kind of request may have under way.
struct Share {
    places: Semaphore,
    buffer: Buffer,
}

pub struct Places {
    node: Arc<Node>,
    hosts: Share,
    urgent: Share,
    others: Share,
}

impl Places {
    pub fn new(node: Arc<Node>, count: usize) -> Self {
        let share = |count| Share { places: Semaphore::new(count), buffer: Buffer::new(limits::BUFFER_BYTES) };
        let [hosts, urgent, others] = [count, count / 8, count].map(share);
        Self { node, hosts, urgent, others }
    }

    /// Has `answer` answer a request, if there is a place for it.
    pub async fn admit<F: Future<Output = Response>>(
        &self,
        request: Request,
        answer: impl FnOnce(Request) -> F,
    ) -> Response {
        let (head, body) = request.into_parts();
        let is_urgent = is_always_urgent(head.uri.path())
            || head.uri.query().is_some_and(|it| it.split('&').any(|it| it == URGENT));
        let usual = if head.uri.path().starts_with("/peer/") { &self.hosts } else { &self.others };
        let share = if is_urgent { &self.urgent } else { usual };
        let response = match usual.places.try_acquire().or_else(|_| share.places.try_acquire()) {
            Ok(_place) => {
                let (body, _room) = share.buffer.meter(body);
                answer(Request::from_parts(head, body)).await
            }
            Err(_) => Error::busy("this host has its limit of requests under way: try again").into_response(),
        };
        count_if_shed(&self.node, response.status());
        response
    }
}

pub fn count_if_shed(node: &Node, status: StatusCode) {
    if status == StatusCode::SERVICE_UNAVAILABLE {
        node.telemetry().note_shed();
    }
}
