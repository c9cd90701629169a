//! What a host tells monitoring: metrics, health and traces.

mod metrics;
mod traces;

use std::sync::Arc;

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::mpsc;
use wvm_node::{Env, Telemetry};
use wvm_protocol::Health;
use wvm_types::{Capability, Name};
use wvm_worklet::{Reason, Run};

use self::metrics::Metrics;
use super::{Daemon, lines::DropCounts, settings::Current};

pub struct Monitoring {
    /// This host.
    name: Name,
    settings: Current,
    metrics: Metrics,
    spans: mpsc::Sender<Value>,
    /// Why the last reload was refused, if it was.
    refused_reload: RwLock<Option<String>>,
    pub dropped_datagrams: DropCounts,
}

pub fn router(daemon: Arc<Daemon>) -> Router {
    let metrics = async |State(daemon): State<Arc<Daemon>>| {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], daemon.telemetry.exposition(&daemon.node).await)
    };
    let ready = async |State(daemon): State<Arc<Daemon>>| match daemon.node.unready() {
        None => (StatusCode::OK, "ready\n".to_owned()),
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, why + "\n"),
    };
    Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .with_state(daemon)
}

impl Monitoring {
    pub fn start(env: &Env, settings: Current) -> Arc<Self> {
        let (spans, unsent) = mpsc::channel(traces::SPANS_WAITING);
        let name = settings.read().node.signer.identity.name.clone();
        let monitoring = Arc::new(Self {
            name,
            settings,
            spans,
            metrics: Metrics::default(),
            refused_reload: RwLock::default(),
            dropped_datagrams: DropCounts::default(),
        });
        env.spawn_service("exporting spans", monitoring.clone().export_spans(unsent));
        monitoring
    }

    pub fn note_reload(&self, refusal: Option<&str>) {
        *self.refused_reload.write() = refusal.and_then(|why| why.lines().next()).map(str::to_owned);
    }
}

impl Telemetry for Monitoring {
    fn note_change(&self, change: &Capability) {
        self.metrics.count_change(change.adapter());
    }

    fn note_step(&self, run: &Run, place: usize) {
        self.metrics.count_step(&run.trail[place]);
        self.trace(|| traces::of_step(run, place));
    }

    /// Only a run's origin counts it.
    fn note_update(&self, run: &Run) {
        let Some(verdict) = run.verdict() else { return };
        tracing::info!(run = %run.id, worklet = %run.plan.name, "the run ended: {verdict}");
        if run.origin == self.name {
            self.metrics.add(&metrics::RUNS, &[&verdict.to_string()], 1.0);
            self.trace(|| traces::of_run(run));
        }
    }

    fn note_refusal(&self, reason: Reason) {
        self.metrics.count_refusal(reason);
    }

    fn note_events(&self, events: usize, dead_letters: usize) {
        self.metrics.count_events(events, dead_letters);
    }

    fn note_shed(&self) {
        self.metrics.count_shed();
    }

    fn complete_health(&self, health: &mut Health) {
        let settings = self.settings.read().clone();
        let disk = rustix::fs::statvfs(&settings.fixed.state_dir).ok();
        health.free_bytes = disk.map(|it| it.f_bavail * it.f_frsize);
        health.idle_grants.clone_from(&settings.idle_grants);
        health.refused_reload = self.refused_reload.read().clone();
        health.dropped_datagrams = self.dropped_datagrams.read(health.now);
    }
}
