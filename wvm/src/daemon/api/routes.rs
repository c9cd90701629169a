//! Gives each route its handler. The router and the OpenAPI document are made from this one list.

use std::sync::Arc;

use axum::{Router, routing::post};
use serde_json::Value;
use wvm_fleet::{GOSSIP_PATH, MEMBER_RECORDS_PATH};
use wvm_protocol::{Audience, peer, routes};

use super::{events, fleet, gauges, modules, mount::Mounts, names, only, operation, residents, runs, schemas};
use crate::daemon::Node;

fn for_operators() -> Mounts {
    let mut all = Mounts::default();
    all.describe(routes::RUNS, runs::list, "A page of the fleet's runs");
    all.describe(routes::RUN, runs::status, "One run");
    all.describe(routes::LAUNCH, runs::launch, "Launch a charter");
    all.describe(routes::DECIDE, runs::decide, "Approve or deny");
    all.describe(routes::CANCEL, runs::cancel_everywhere, "Cancel a run");
    all.describe(routes::RESOLVE, runs::resolve, "Take a run over");
    all.describe(routes::AMEND, runs::amend, "Edit a route");

    all.describe(routes::RESIDENTS, residents::list, "The fleet's residents");
    all.describe(routes::RESIDENTS_HERE, residents::list_here, "This host's");
    all.describe(routes::ORDER_RESIDENT, residents::order, "Give a resident an order");
    all.describe(routes::CHECKPOINT, residents::checkpoint, "Save a resident");
    all.describe(routes::PLACE_RESIDENT, residents::order_placement, "Move, copy or restore one");
    all.describe(routes::DRAIN, residents::drain, "Drain this host, or stop that");
    all.describe(routes::SEND, residents::send, "Send a message");
    all.describe(routes::NAMES, names::list, "What a query finds in the tree");
    all.describe(routes::BIND, names::bind, "Bind names");

    all.describe(routes::GAUGES, gauges::list, "The gauges, and how they stand");
    all.describe(routes::APPLY, gauges::apply, "Apply, remove, silence or switch");
    all.describe(routes::GRAPH, gauges::graph, "Each host's operators");
    all.describe(routes::SAMPLE, gauges::sample, "Take a sample now");
    all.describe(routes::EVENTS, events::list, "The latest events and samples");
    all.describe(routes::EMIT, events::emit, "Raise an event");
    all.describe(routes::SUBSCRIBE, events::subscribe, "Follow events");
    all.describe(routes::COLLECT, events::collect, "What has come");
    all.describe(routes::SCHEMAS, schemas::list, "The bundles");
    all.describe(routes::PUBLISH_SCHEMA, gauges::apply, "Add or remove one");
    all.describe(routes::DEAD_LETTERS, schemas::dead_letters, "The dead letters");
    all.describe(routes::REPLAY, schemas::replay, "Feed them in again");

    all.describe(routes::HOSTS, fleet::hosts, "The members");
    all.describe(routes::HEALTH, operation::health, "How each host is");
    all.describe(routes::HEALTH_HERE, operation::health_here, "How this one is");
    all.describe(routes::AUDIT, operation::audit, "The changes made, the latest first");
    all.describe(routes::DIRECTIVES, operation::directives, "The freezes and revocations");
    all.describe(routes::ISSUE_DIRECTIVE, gauges::apply, "Freeze, thaw or revoke");
    all.describe(routes::INVITE, fleet::invite, "Make a token");
    all.describe(routes::JOIN, fleet::join, "Use one");
    all.describe(routes::RENEW, fleet::renew, "Renew one's own certificate");
    all.describe(routes::MODULES, modules::list, "The modules that hosts hold");
    all.describe(routes::TEND_MODULES, modules::tend, "Pin, unpin or prune");
    all.describe(routes::MODULE, modules::get_module, "One module");
    all.describe(routes::UPLOAD_MODULE, modules::put_module, "Upload one");
    all
}

fn add_for_hosts(all: &mut Mounts) {
    all.add(peer::DELIVER, runs::deliver);
    all.add(peer::UPDATE, runs::receive_update);
    all.add(peer::NEW_EPOCH, runs::receive_epoch);
    all.add(peer::RETURN_CLONE, runs::take_back);
    all.add(peer::RECALL, runs::recall);
    all.add(peer::CANCEL, runs::cancel_here);
    all.add(peer::DECIDE, runs::decide);
    all.add(peer::AMEND, runs::note_amendment);
    all.add(peer::AWAIT_ENDINGS, runs::note_awaited);
    all.add(peer::RUNS, runs::summaries);
    all.add(peer::RUN, runs::known);
    all.add(peer::LOAD, runs::load);

    all.add(peer::RESIDENTS, residents::list_here);
    all.add(peer::ORDER_RESIDENT, residents::order_here);
    all.add(peer::DELIVER_RESIDENT, residents::arrive);
    all.add(peer::OFFER_MESSAGE, residents::take_message);
    all.add(peer::PUSH_BINDINGS, names::learn);
    all.add(peer::COMPARE_BINDINGS, names::sync);
    all.add(peer::SWAP_TUPLES, names::swap);

    all.add(peer::GAUGES, gauges::list_here);
    all.add(peer::PUSH_GAUGE, gauges::learn);
    all.add(peer::COMPARE_GAUGES, gauges::sync);
    all.add(peer::GRAPH, gauges::graph_here);
    all.add(peer::SAMPLE, gauges::sample_here);
    all.add(peer::PARCEL, gauges::take_parcel);
    all.add(peer::CLAIM_ALERTS, gauges::claim);
    all.add(peer::CLAIM_EPISODES, gauges::claim_episodes);
    all.add(peer::TAP, events::tap);
    all.add(peer::EVENTS, events::list_here);
    all.add(peer::DEAD_LETTERS, schemas::dead_letters_here);
    all.add(peer::REPLAY, schemas::replay_here);

    all.add(peer::PREFETCH, modules::prefetch);
    all.add(peer::MODULES, modules::list_here);
    all.add(peer::TEND_MODULES, modules::tend_here);
    all.add(peer::HEALTH, operation::health_here);
    all.add(peer::AUDIT, operation::audit_here);
}

pub fn router() -> Router<Arc<Node>> {
    let mut all = for_operators();
    add_for_hosts(&mut all);
    let membership =
        Router::new().route(GOSSIP_PATH, post(fleet::gossip)).route(MEMBER_RECORDS_PATH, post(fleet::records));
    all.router.merge(only(Audience::Hosts, membership))
}

pub fn openapi() -> Value {
    for_operators().document()
}
