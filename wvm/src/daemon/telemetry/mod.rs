//! What a host tells monitoring: metrics, health and traces.

mod metrics;
mod traces;

use std::sync::Arc;

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use wvm_worklet::Run;

pub use self::{metrics::Metrics, traces::SPANS_WAITING};
use super::Node;

pub fn router(node: Arc<Node>) -> Router {
    let metrics = async |State(node): State<Arc<Node>>| {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], node.exposition().await)
    };
    let ready = async |State(node): State<Arc<Node>>| match node.unready() {
        None => (StatusCode::OK, "ready\n".to_owned()),
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .with_state(node)
}

impl Node {
    /// For an entry of a trail that this host has signed.
    pub fn note_step(&self, run: &Run, place: usize) {
        self.metrics.count_step(&run.trail[place]);
        self.trace(|| traces::of_step(run, place));
    }

    /// For each piece of news that is new here. Only a run's origin counts it.
    pub fn note_ending(&self, run: &Run) {
        let Some(verdict) = run.verdict() else { return };
        tracing::info!(run = %run.id, worklet = %run.plan.name, "the run ended: {verdict}");
        if run.origin == self.name {
            self.metrics.add(&metrics::RUNS, &[&verdict.to_string()], 1.0);
            self.trace(|| traces::of_run(run));
        }
    }
}
