//! One OpenTelemetry trace for each run. All its ids follow from the run's, so hosts need tell each other nothing.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::sync::mpsc;
use tracing::warn;
use wvm_types::{Digest, RunId, Time, text};
use wvm_worklet::{Run, Status};

use super::Monitoring;

pub const SPANS_WAITING: usize = 2048;
const GATHER: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(10);

fn span_id(run: RunId, part: &str) -> String {
    format!("{:.16}", Digest::of(format!("{run}/{part}").as_bytes()).to_string())
}

fn attributes(pairs: &[(&str, String)]) -> Value {
    pairs
        .iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(key, text)| json!({"key": key, "value": {"stringValue": text}}))
        .collect()
}

/// A child's spans are in the trace of the run that it descends from.
fn span(
    run: &Run,
    (id, parent): (String, String),
    name: String,
    (start, end): (Time, Time),
    error: Option<String>,
) -> Value {
    let nanoseconds = |time: Time| (i128::from(time.as_millis()) * 1_000_000).to_string();
    json!({
        "traceId": format!("{:0>32}", run.root().id), "spanId": id, "parentSpanId": parent, "name": name, "kind": 1,
        "startTimeUnixNano": nanoseconds(start), "endTimeUnixNano": nanoseconds(end),
        "status": error.map_or(json!({}), |message| json!({"code": 2, "message": message})),
    })
}

pub(super) fn of_step(run: &Run, place: usize) -> Value {
    let it = &run.trail[place];
    let host = it.host.as_ref().map(ToString::to_string).unwrap_or_default();
    let ids = (span_id(run.id, &format!("{place}/{host}/{}", it.ended)), span_id(run.id, ""));
    let name = format!("{}{}", if it.undo { "undo " } else { "" }, it.step);
    let mut span = span(run, ids, name, (it.started, it.ended), it.error.clone());
    span["attributes"] = attributes(&[
        ("wvm.run", run.id.to_string()),
        ("wvm.host", host),
        ("wvm.outcome", it.outcome.to_string()),
        ("wvm.calls", text::join(it.calls.iter().map(|call| &call.capability), ", ")),
    ]);
    span
}

pub(super) fn of_run(run: &Run) -> Value {
    let ids = (span_id(run.id, ""), run.parent().map(|parent| span_id(parent, "")).unwrap_or_default());
    let error = run.verdict().filter(|status| *status != Status::Succeeded).map(|status| status.to_string());
    let mut span =
        span(run, ids, run.plan.name.to_string(), (run.launched, run.ended().unwrap_or(run.launched)), error);
    span["attributes"] = attributes(&[
        ("wvm.run", run.id.to_string()),
        ("wvm.signer", run.signer.name.to_string()),
        ("wvm.rule", run.bounds().map(|it| format!("{}/{}", it.gauge, it.rule)).unwrap_or_default()),
    ]);
    span
}

impl Monitoring {
    /// Tracing never holds a run up.
    pub(super) fn trace(&self, span: impl FnOnce() -> Value) {
        if self.settings.read().traces.is_some() && self.spans.try_send(span()).is_err() {
            self.metrics.count_dropped_spans(1);
        }
    }

    pub async fn export_spans(self: Arc<Self>, mut waiting: mpsc::Receiver<Value>) {
        let (mut client, mut was_failing) = (None, false);
        while let Some(first) = waiting.recv().await {
            tokio::time::sleep(GATHER).await;
            let spans = Vec::from_iter(
                [first].into_iter().chain(std::iter::from_fn(|| waiting.try_recv().ok()).take(SPANS_WAITING)),
            );
            let sent = Box::pin(self.post_spans(&mut client, &spans)).await;
            if let Err(why) = &sent {
                self.metrics.count_dropped_spans(spans.len());
                if !was_failing {
                    warn!("spans are being dropped: {}", text::cause(why));
                }
            }
            was_failing = sent.is_err();
        }
    }

    async fn post_spans(&self, client: &mut Option<(String, reqwest::Client)>, spans: &[Value]) -> reqwest::Result<()> {
        let Some(url) = self.settings.read().traces.clone() else { return Ok(()) };
        let (url, client) = match client.take().filter(|(known, _)| *known == url) {
            Some(known) => client.insert(known),
            None => {
                let builder =
                    reqwest::Client::builder().no_proxy().timeout(PATIENCE).redirect(reqwest::redirect::Policy::none());
                client.insert((
                    url.clone(),
                    if url.starts_with("https") { builder } else { builder.tls_certs_only([]) }.build()?,
                ))
            }
        };
        let resource =
            json!({"attributes": attributes(&[("service.name", "wvm".into()), ("host.name", self.name.to_string())])});
        let body = json!({"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {"name": "wvm"}, "spans": spans}]}]});
        let request = client.post(&*url).header(http::header::CONTENT_TYPE, "application/json").body(body.to_string());
        request
            .send()
            .await
            .and_then(reqwest::Response::error_for_status)
            .map(drop)
            .map_err(reqwest::Error::without_url)
    }
}
