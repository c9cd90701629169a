//! The parts of a host, for the routes and the daemon.

use std::sync::Arc;

use wvm_types::{Name, Trust};

use crate::{
    AuditCopies, Deployments, Env, Events, Gauges, HubCopies, Incidents, Journal, Members, Modules, Names, Node,
    Outbox, Peers, ReplicatedMap, Schemas, Settings, Subscribers, Telemetry, TupleStores, runs::RunManager,
};

impl Node {
    pub fn settings(&self) -> Arc<Settings> {
        self.basics.settings.get()
    }

    pub fn telemetry(&self) -> &dyn Telemetry {
        &*self.basics.telemetry
    }

    pub fn name(&self) -> &Name {
        &self.basics.name
    }

    pub fn trust(&self) -> &Arc<Trust> {
        &self.basics.trust
    }

    pub fn env(&self) -> &Arc<Env> {
        &self.basics.env
    }

    pub fn journal(&self) -> &Journal {
        &self.basics.journal
    }

    pub fn hub_copies(&self) -> &HubCopies {
        &self.hub_copies
    }

    pub fn incidents(&self) -> &Arc<Incidents> {
        &self.incidents
    }

    pub fn audit_copies(&self) -> &Arc<AuditCopies> {
        &self.audit_copies
    }

    pub fn peers(&self) -> &Peers {
        &self.basics.peers
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    pub fn tokens(&self) -> &crate::Tokens {
        &self.tokens
    }

    pub fn reconfigurer(&self) -> &crate::Reconfigurer {
        &self.basics.reconfigurer
    }

    pub fn modules(&self) -> &Modules {
        &self.modules
    }

    pub fn tuple_stores(&self) -> &TupleStores {
        &self.tuple_stores
    }

    pub fn deployments(&self) -> &Arc<Deployments> {
        &self.deployments
    }

    pub fn names(&self) -> &Arc<Names> {
        &self.names
    }

    pub fn schemas(&self) -> &Arc<Schemas> {
        &self.schemas
    }

    pub fn events(&self) -> &Events {
        &self.events
    }

    pub fn runs(&self) -> &Arc<RunManager> {
        &self.runs
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub fn subscribers(&self) -> &Arc<Subscribers> {
        &self.subscribers
    }

    pub fn gauges(&self) -> &Gauges {
        &self.gauges
    }

    pub fn replicated_map(&self) -> &ReplicatedMap {
        &self.replicated_map
    }
}
