//! Gives each route its handler. The router and the OpenAPI document are made from this one list.

use std::sync::LazyLock;

use axum::Router;
use http::Method;
use hyper_util::service::TowerToHyperService;
use serde_json::Value;
use wvm_fleet::{GOSSIP_PATH, MEMBER_RECORDS_PATH};
use wvm_protocol::{Audience, peer, routes, witness as witnessing};

use crate::{
    enrolment, events, fleet, gauges, grants, incidents, modules,
    mount::{Document, Mounts},
    names, no_route, operation, replication, residents, runs, schemas, witness,
};

/// A request brings its host along, so all the hosts of a process share one router.
pub static ROUTER: LazyLock<TowerToHyperService<Router>> = LazyLock::new(|| {
    let mut all = Mounts::default();
    add_for_operators(&mut all);
    add_for_hosts(&mut all);
    // Giving it its state makes each handler a service now, instead of at every request.
    TowerToHyperService::new(all.router.fallback(no_route).with_state(()))
});

fn add_for_operators(all: &mut Mounts) {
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

    all.describe(routes::INCIDENTS, incidents::list, "A page of the fleet's incidents");
    all.describe(routes::INCIDENT, incidents::show, "One incident");
    all.describe(routes::ACKNOWLEDGE, incidents::acknowledge, "Take on what it needs");

    all.describe(routes::HOSTS, fleet::hosts, "The members");
    all.describe(routes::HEALTH, operation::health, "How each host is");
    all.describe(routes::HEALTH_HERE, operation::health_here, "How this one is");
    all.describe(routes::AUDIT, operation::audit, "The changes made, the latest first");
    all.describe(routes::DIRECTIVES, operation::directives, "The freezes and revocations");
    all.describe(routes::ISSUE_DIRECTIVE, gauges::apply, "Freeze, thaw or revoke");
    all.describe(routes::INVITE, enrolment::invite, "Make a token");
    all.describe(routes::INVITE_MANY, enrolment::invite_many, "Make a token for many hosts");
    all.describe(routes::TOKENS, enrolment::tokens, "Those that this host has made");
    all.describe(routes::WITHDRAW_TOKEN, enrolment::withdraw, "Withdraw one of them");
    all.describe(routes::RELABEL, enrolment::relabel, "Change a host's labels");
    all.describe(routes::GRANTS, grants::list, "What each host allows an operator");
    all.describe(routes::APPLIED, grants::applied, "The signed gauges, schemas and policies");
    all.describe(routes::JOIN, enrolment::join, "Use a token");
    all.describe(routes::RENEW, enrolment::renew, "Renew one's own certificate");
    all.describe(routes::MODULES, modules::list, "The modules that hosts hold");
    all.describe(routes::TEND_MODULES, modules::tend, "Pin, unpin or prune");
    all.describe(routes::MODULE, modules::get_module, "One module");
    all.describe(routes::UPLOAD_MODULE, modules::put_module, "Upload one");
}

fn add_for_hosts(all: &mut Mounts) {
    all.add(peer::DELIVER, runs::deliver);
    all.add(peer::UPDATE, runs::receive_update);
    all.add(peer::RETURN_CLONE, runs::take_back);
    all.add(peer::RECALL, runs::recall);
    all.add(peer::DECIDE, runs::decide);
    all.add(peer::RUNS, runs::summaries);
    all.add(peer::RUN, runs::known);
    all.add(peer::IS_RESOLVING, runs::is_resolving);
    all.add(peer::FIND_COPY, fleet::find_copy);
    all.add(peer::RELAYED, fleet::relayed);
    all.add(peer::RELAYED_NEWS, fleet::take_relayed_news);
    all.add(peer::NEW_CERTIFICATE, enrolment::take_certificate);
    all.add(peer::GRANTS, grants::here);
    all.add(peer::LOAD, runs::load);

    all.add(witnessing::ACCEPT, witness::accept);
    all.add(witnessing::PROMISE, witness::promise);
    all.add(witnessing::CUSTODY, witness::custody);
    all.add(witnessing::COPY, runs::witnessed);
    all.add(witnessing::RESTART, witness::restart);
    all.add(witnessing::RESTARTED, witness::restarted);
    all.add(witnessing::ASK_FOR_SLOT, witness::grant_slot);
    all.add(witnessing::GIVE_SLOT_BACK, witness::take_slot_back);
    all.add(witnessing::LOCKED_RUNS, witness::locked_runs);
    all.add(peer::RESIDENTS, residents::list_here);
    all.add(peer::ORDER_RESIDENT, residents::order_here);
    all.add(peer::DELIVER_RESIDENT, residents::arrive);
    all.add(peer::OFFER_MESSAGE, residents::take_message);
    all.add(peer::SWAP_TUPLES, names::swap);

    all.add(peer::GAUGES, gauges::list_here);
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
    all.add(peer::COPY_AUDIT, operation::copy_audit);

    all.add(peer::PUSH_GAUGE, replication::take_deployment);
    all.add(peer::PUSH_BINDINGS, replication::take_bindings);
    all.add(peer::CANCEL, replication::take_cancellation);
    all.add(peer::NEW_EPOCH, replication::take_epoch);
    all.add(peer::AMEND, replication::take_amendment);
    all.add(peer::AWAIT_ENDINGS, replication::take_asking);
    all.add(peer::PUSH_HOST_RECORDS, replication::take_host_records);
    all.add(peer::HUB_COPY, replication::take_hub_copy);
    all.add(peer::SUMMARIES, replication::summaries);
    all.add(peer::MISSING, replication::missing);
    all.add(peer::NUDGE, replication::nudge);
    all.add(peer::COMPARE_GAUGES, replication::missing_gauges);
    all.add(peer::COMPARE_BINDINGS, replication::missing_bindings);

    all.add_untyped(Method::POST, GOSSIP_PATH, Audience::Hosts, fleet::gossip);
    all.add_untyped(Method::POST, MEMBER_RECORDS_PATH, Audience::Hosts, fleet::records);
}

pub fn openapi() -> Value {
    let mut all = Mounts { document: Some(Document::default()), ..Mounts::default() };
    add_for_operators(&mut all);
    all.document.unwrap_or_default().into_json()
}
