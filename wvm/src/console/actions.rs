//! What the page asks for. Reads pass through to a host, and orders are signed here.

use std::{path::PathBuf, sync::Arc};

use axum::{
    Json, Router,
    extract::{Path, State},
    response::IntoResponse,
    routing::{get, post},
};
use bytes::Bytes;
use http::{Method, Uri, header::CONTENT_TYPE};
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_fleet::clock;
use wvm_gauges::Switch;
use wvm_protocol::{Amended, Applied, Ordered, WaitQuery, new_run_id, routes};
use wvm_types::{Name, Object, Power, RunId, Span};
use wvm_worklet::{Amendment, Edit, Report};

use super::{Console, Problem, shelf};
use crate::operator::Answer;
use wvm_author::chart::chart;

type Shared = State<Arc<Console>>;
type Reply<T> = Result<Json<T>, Problem>;

pub fn router(console: Console) -> Router {
    Router::new()
        .route("/v1/{*route}", get(relay))
        .route("/v1/subscriptions", post(relay))
        .route("/me", get(me))
        .route("/worklets", get(worklets))
        .route("/runs", post(launch))
        .route("/runs/{id}", get(run))
        .route("/runs/{id}/decision", post(decide))
        .route("/runs/{id}/cancellation", post(cancel))
        .route("/runs/{id}/edit", post(reroute))
        .route("/silences", post(silence))
        .with_state(Arc::new(console))
}

async fn relay(console: Shared, method: Method, uri: Uri, body: Bytes) -> Result<impl IntoResponse, Problem> {
    let path = uri.path_and_query().map_or("/", |it| it.as_str());
    Ok(([(CONTENT_TYPE, "application/json")], console.operator.exchange(method, path, body).await?))
}

async fn me(console: Shared) -> Json<Value> {
    let me = &console.operator.signer().identity;
    let powers = [Power::Run, Power::Approve, Power::Administer].into_iter().filter(|power| me.may(*power).is_ok());
    Json(json!({"name": me.name, "roles": me.roles, "powers": Vec::from_iter(powers)}))
}

async fn worklets(State(console): Shared) -> Reply<Vec<Value>> {
    Ok(Json(tokio::task::spawn_blocking(move || shelf::list(&console.worklets)).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Launch {
    path: PathBuf,
    params: Object,
    dry_run: bool,
}

async fn launch(console: Shared, Json(Launch { path, params, dry_run }): Json<Launch>) -> Reply<Report> {
    let places = console.worklets.clone();
    let worklet = tokio::task::spawn_blocking(move || shelf::load(&places, &path)).await??;
    let (params, id) = (worklet.plan.bind(&params).map_err(anyhow::Error::msg)?, new_run_id());
    Ok(Json(console.operator.launch(&worklet, &params, (id, dry_run), None).await?))
}

/// The report, with what its signatures say besides: the route, who signed each entry, and what is asked of a person.
async fn run(console: Shared, Path(id): Path<RunId>) -> Reply<Value> {
    let (run, report) = console.operator.verified(id).await?;
    let (trust, mut shown) = (&console.operator.credentials.trust, run.visits().peekable());
    let entries = run
        .trail
        .iter()
        .zip(&run.envelope().trail)
        .filter(|(record, _)| shown.next_if(|it| std::ptr::eq(*it, record.as_ref())).is_some());
    let receipts = entries.map(|(_, signed)| json!({"digest": signed.digest(), "by": trust.identify(&signed.certificate).ok().map(|it| it.name.clone())}));
    Ok(Json(json!({
        "receipts": Vec::from_iter(receipts), "route": chart(&run.plan, &run.params), "approval": run.awaited_approval(),
        "reroute": run.plan.reroute, "report": Report { trail: run.visits().cloned().collect(), ..report },
    })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Decide {
    step: String,
    approve: bool,
    #[serde(default)]
    input: Object,
    reason: Option<String>,
}

async fn decide(console: Shared, Path(id): Path<RunId>, Json(it): Json<Decide>) -> Reply<()> {
    let answer = if it.approve { Answer::Approve(it.input) } else { Answer::Deny(it.reason) };
    Ok(Json(console.operator.decide(id, Some(it.step), answer).await.map(drop)?))
}

async fn cancel(console: Shared, Path(id): Path<RunId>) -> Reply<Ordered> {
    Ok(Json(console.operator.cancel(id).await?))
}

async fn reroute(console: Shared, Path(run): Path<RunId>, Json(edit): Json<Edit>) -> Reply<Amended> {
    let order = console.operator.signer().sign(&Amendment { run, edits: vec![edit], at: clock::now() });
    let query = WaitQuery { wait: Some(Span::seconds(5)) };
    Ok(Json(console.operator.call(routes::AMEND.query(&query).json(&order)).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Silence {
    gauge: Name,
    part: Option<Name>,
    host: Option<Name>,
    key: Option<String>,
    /// Nothing lifts it.
    lasts: Option<Span>,
}

async fn silence(console: Shared, Json(Silence { gauge, part, host, key, lasts }): Json<Silence>) -> Reply<Applied> {
    let until = Some(lasts.map(|lasts| clock::now() + lasts).unwrap_or_default());
    let word = Switch { gauge, part, host, key, until, active: None, reason: None }
        .issue(clock::now())
        .map_err(anyhow::Error::msg)?;
    Ok(Json(console.operator.publish(routes::APPLY, &word).await?))
}
