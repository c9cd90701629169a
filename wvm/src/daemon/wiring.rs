//! Gives the runs what they need of the daemon's gauges, names and telemetry.

use std::sync::Arc;

use anyhow::Result;
use futures_util::{FutureExt as _, future::BoxFuture};
use serde_json::{Value, json};
use wvm_adapters::Prepared;
use wvm_gauges::Signal;
use wvm_node::runs::Host;
use wvm_types::{Attributes, Capability, Event, Fault};
use wvm_worklet::{Reason, Refusal, Run};

use super::{Node, calls::CallSource, names};

pub struct RestOfHost(pub Arc<Node>);

impl RestOfHost {
    fn call_source(&self, run: &Run) -> CallSource {
        CallSource {
            node: self.0.clone(),
            signer: run.signer.clone(),
            source: format!("/runs/{}", run.id),
            chain: run.chain_length(),
            worklet: Some(run.plan.name.clone()),
        }
    }
}

impl Host for RestOfHost {
    fn freeze(&self) -> Option<String> {
        self.0.freeze()
    }

    fn is_draining(&self) -> bool {
        self.0.is_draining()
    }

    fn check_template(&self, run: &Run) -> Result<(), Refusal> {
        self.0.gauges.check_template(run)
    }

    fn prepare(&self, run: &Run, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        self.call_source(run).prepare(call, args, None)
    }

    fn emit<'a>(&'a self, run: &Run, kind: &'a str, data: Value) -> BoxFuture<'a, Result<(), Fault>> {
        self.call_source(run).emit(kind, data).boxed()
    }

    fn ingest(&self, events: Vec<Event>) -> BoxFuture<'_, Result<()>> {
        self.0.ingest(events).boxed()
    }

    fn observe_message(&self, mut message: Event, attributes: Attributes) -> BoxFuture<'_, Result<()>> {
        let attributes = names::attributes(&self.0.settings().credentials.signer.identity, &attributes);
        message.attributes.insert("attributes".into(), json!(attributes));
        self.0.gauges.observe(Signal::arisen(message)).boxed()
    }

    fn see_to_export(&self, run: &Run, moves: u32) {
        self.0.see_to_export(run, moves);
    }

    fn review_exports(&self) {
        self.0.names.review_exports();
    }

    fn note_step(&self, run: &Run, place: usize) {
        self.0.note_step(run, place);
    }

    fn note_ending(&self, run: &Run) {
        self.0.note_ending(run);
    }

    fn note_change(&self, change: &Capability) {
        self.0.metrics.count_change(change.adapter());
    }

    fn note_refusal(&self, reason: Reason) {
        self.0.metrics.count_refusal(reason);
    }
}
