//! The orders that the page gives. Each takes the path that its command takes, and answers with what came of it.

use std::path::PathBuf;

use axum::{Json, extract::Path};
use serde::{Deserialize, Serialize};
use wvm_incidents::IncidentId;
use wvm_protocol::{Acknowledgement, Fate, RunQuery, routes};
use wvm_types::{Digest, Name, Object, RunId, Span};
use wvm_worklet::Edit;

use super::{Console, Reply, Shared, shelf, typed};
use crate::{
    operator::{Answer, Launched, OrderResult, RerunChoices, Resolving, Silence},
    profile,
};

/// How long an order waits to see what the run makes of it.
const PATIENCE: Span = Span::seconds(5);

impl Console {
    /// Answers an order, after which the latest roll call is out of date.
    fn ordered<T>(&self, result: T) -> Reply<T> {
        self.roll_calls.expire();
        Ok(Json(result))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launch {
    path: PathBuf,
    /// Those that the person has changed, as text.
    params: Object,
    dry_run: bool,
    /// The same for each press of one form's button, so that a lost answer launches nothing twice.
    key: Option<String>,
}

#[derive(Serialize)]
pub struct NewRun {
    id: RunId,
    warning: Option<String>,
}

impl From<Launched> for NewRun {
    fn from(Launched { run, warning }: Launched) -> Self {
        Self { id: run.id, warning }
    }
}

pub async fn launch(console: Shared, Json(Launch { path, params, dry_run, key }): Json<Launch>) -> Reply<NewRun> {
    let places = console.worklets.clone();
    let worklet = tokio::task::spawn_blocking(move || shelf::load(&places, &path)).await??;
    let params = profile::bind(console.operator.home(), &worklet.plan, params)?;
    console.ordered(console.operator.launch_once(&worklet, &params, key.as_deref(), dry_run).await?.into())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rerun {
    from: Option<String>,
    dry_run: Option<bool>,
    key: String,
}

pub async fn rerun(console: Shared, Path(id): Path<RunId>, Json(rerun): Json<Rerun>) -> Reply<NewRun> {
    let choices = RerunChoices { from: rerun.from, dry_run: rerun.dry_run, key: Some(rerun.key) };
    console.ordered(console.operator.rerun(id, choices).await?.into())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Decide {
    /// Where the run stood on the page.
    point: Digest,
    approve: bool,
    #[serde(default)]
    input: Object,
    reason: Option<String>,
}

pub async fn decide(console: Shared, Path(id): Path<RunId>, Json(decide): Json<Decide>) -> Reply<OrderResult> {
    let answer = if decide.approve { Answer::Approve(decide.input) } else { Answer::Deny(decide.reason) };
    console.ordered(console.operator.decide(id, None, Some(decide.point), answer).await?.result)
}

pub async fn cancel(console: Shared, Path(id): Path<RunId>) -> Reply<OrderResult> {
    let cancelling = console.operator.cancel(id).await?;
    let query = RunQuery { wait: Some(PATIENCE), ..RunQuery::default() };
    console.ordered(cancelling.result(&console.operator.call(routes::RUN.at(id).query(&query)).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resolve {
    retry: bool,
}

pub async fn resolve(
    console: Shared,
    Path(id): Path<RunId>,
    Json(Resolve { retry }): Json<Resolve>,
) -> Reply<OrderResult> {
    let (_, result) = console.operator.resolve(id, Resolving { retry, force: false }).await?;
    console.ordered(result)
}

pub async fn reroute(console: Shared, Path(id): Path<RunId>, Json(edit): Json<Edit>) -> Reply<OrderResult> {
    let (_, result) = console.operator.reroute(id, vec![edit], PATIENCE).await?;
    console.ordered(result)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SilenceForm {
    gauge: Name,
    rule: Option<Name>,
    host: Option<Name>,
    key: Option<String>,
    reason: Option<String>,
    /// As it was typed. Without it, the silence is lifted.
    lasts: Option<String>,
}

pub async fn silence(console: Shared, Json(form): Json<SilenceForm>) -> Reply<OrderResult> {
    let SilenceForm { gauge, rule, host, key, reason, lasts } = form;
    let lasts = match lasts {
        Some(text) => Some(typed("For", Some(&text))?.ok_or(anyhow::anyhow!("For: say how long, as in 30m"))?),
        None => None,
    };
    let (_, _, result) = console.operator.silence(Silence { gauge, rule, host, key, reason, lasts }).await?;
    console.ordered(result)
}

pub async fn acknowledge(
    console: Shared,
    Path(id): Path<IncidentId>,
    Json(acknowledgement): Json<Acknowledgement>,
) -> Reply<OrderResult> {
    let incident = console.operator.call(routes::ACKNOWLEDGE.at(id).json(&acknowledgement)).await?;
    let fate = if incident.needs_person { Fate::Pending } else { Fate::Made };
    console.ordered(OrderResult::new(fate, format!("The incident is now {}.", incident.state())))
}
