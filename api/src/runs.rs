//! The routes for runs.

use axum::{Extension, Json, body::Body, extract::Path};
use bytes::Bytes;
use http::{StatusCode, Uri};
use tokio::time::Instant;
use wvm_node::runs::frame;
use wvm_protocol::{
    Amended, Ordered, PageQuery, RunQuery, Runs, WaitQuery,
    peer::{Addressee, ListedRun},
};
use wvm_types::{Kind, RunId, Signed, Span, limits};
use wvm_worklet::{Reason, Report};

use crate::{Caller, Error, Result, Shared, query, read, read_json, whole};
use wvm_node::Node;

const LONGEST_WAIT: Span = Span::minutes(5);

/// The report of a run, once the query's wait is over.
async fn report(node: &Node, id: RunId, query: &RunQuery) -> Result<Json<Report>> {
    let until = Instant::now() + query.wait.unwrap_or_default().min(LONGEST_WAIT).duration();
    Ok(Json(node.runs().watch(id, query.after, until).await?.ok_or_else(|| unknown(id))?.report(true)))
}

fn unknown(id: RunId) -> Error {
    Error::new(StatusCode::NOT_FOUND, format!("no host that answers knows of a run {id}: `wvm runs` lists them"))
}

pub async fn launch(node: Shared, uri: Uri, body: Body) -> Result<Json<Report>> {
    let watch: RunQuery = query(&uri)?;
    let id =
        whole(&node, node.runs().clone().launch(read_json(body, "the charter", limits::CHARTER_BYTES).await?)).await?;
    if watch.wait.is_none()
        && let Some(found) = node.runs().known(id)?
    {
        return Ok(Json(found.report(true)));
    }
    report(&node, id, &watch).await
}

pub async fn status(node: Shared, Path(id): Path<String>, uri: Uri) -> Result<Json<Report>> {
    report(&node, id.parse().map_err(Error::bad)?, &query(&uri)?).await
}

pub async fn list(node: Shared, uri: Uri) -> Result<Json<Runs>> {
    let wanted: PageQuery = query(&uri)?;
    Ok(Json(node.runs().page(&wanted, |found| Some(found.report(false)).filter(|run| wanted.matches(run))).await?))
}

pub async fn cancel_everywhere(node: Shared, body: Body) -> Result<Json<Ordered>> {
    let signed: Signed = read_json(body, "the cancellation", 16 * limits::KIB).await?;
    whole(&node, node.runs().clone().cancel_everywhere(signed)).await.map(Json)
}

pub async fn amend(node: Shared, uri: Uri, body: Body) -> Result<Json<Amended>> {
    spread(node, &uri, read_json(body, "the amendment", limits::DECISION_BYTES).await?).await
}

pub async fn spread(node: Shared, uri: &Uri, amendment: Signed) -> Result<Json<Amended>> {
    let wait = query::<WaitQuery>(uri)?.wait.map(|wait| wait.min(LONGEST_WAIT).duration());
    whole(&node, node.runs().clone().amend(amendment, None, wait)).await.map(Json)
}

pub async fn resolve(node: Shared, body: Body) -> Result<Json<Ordered>> {
    whole(&node, node.runs().clone().resolve(read_json(body, "the resolution", limits::DECISION_BYTES).await?))
        .await
        .map(Json)
}

pub async fn decide(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<Json<()>> {
    let (signed, relay) =
        (read_json(body, "the decision", limits::DECISION_BYTES).await?, caller.identity.is(Kind::Operator));
    whole(&node, node.runs().clone().decide(signed, relay)).await.map(Json)
}

/// Turns away a hand-over that is meant for an earlier incarnation of this host.
pub fn check_addressee(node: &Node, uri: &Uri) -> Result<()> {
    match query::<Addressee>(uri)?.incarnation {
        Some(meant) if meant != node.members().incarnation() => {
            Err(Error::busy(format!("{} has been rebuilt or restored since it was sent there", node.name())))
        }
        _ => Ok(()),
    }
}

pub async fn deliver(node: Shared, Extension(caller): Extension<Caller>, uri: Uri, body: Body) -> Result<()> {
    check_addressee(&node, &uri)?;
    let envelope = read(body, "the envelope", limits::ENVELOPE_BYTES).await.map_err(|error| match error.status {
        StatusCode::PAYLOAD_TOO_LARGE => {
            node.runs().refuse(Reason::TooLarge.because(error.problem.error), &caller.identity.name).into()
        }
        _ => error,
    })?;
    whole(&node.0.clone(), async move { node.runs().clone().receive(&envelope, &caller.identity.name).await }).await
}

pub async fn receive_update(node: Shared, body: Body) -> Result<Json<Option<Signed>>> {
    let (run, situation) =
        node.runs().open_update(&read(body, "the news", limits::ENVELOPE_BYTES + limits::MIB).await?)?;
    whole(&node.0.clone(), async move { node.runs().receive_update(&run, &situation).await }).await.map(Json)
}

pub async fn take_back(node: Shared, body: Body) -> Result<()> {
    let clone = node.runs().verifier().open(&read(body, "the clone", limits::ENVELOPE_BYTES).await?)?;
    whole(&node.0.clone(), async move { node.runs().take_back(&clone).await }).await
}

pub async fn recall(node: Shared, Extension(caller): Extension<Caller>, body: Body) -> Result<()> {
    let recall = read_json(body, "the recall", limits::KIB).await?;
    whole(&node.0.clone(), async move { node.runs().recall(recall, &caller.identity.name).await }).await
}

pub async fn known(node: Shared, Path(id): Path<String>) -> Result<Bytes> {
    let id = id.parse().map_err(Error::bad)?;
    Ok(frame(&node.runs().known(id)?.ok_or_else(|| unknown(id))?.update()))
}

pub async fn witnessed(node: Shared, Path(id): Path<String>) -> Result<Bytes> {
    let id = id.parse().map_err(Error::bad)?;
    Ok(frame(&node.runs().known_as_witness(id)?.ok_or_else(|| unknown(id))?.update()))
}

pub async fn is_resolving(node: Shared, Path(id): Path<String>) -> Result<Json<bool>> {
    Ok(Json(node.runs().is_resolving(id.parse().map_err(Error::bad)?)))
}

pub async fn summaries(node: Shared, uri: Uri) -> Result<Json<Vec<ListedRun>>> {
    Ok(Json(node.runs().summaries(&query::<PageQuery>(&uri)?).await?))
}

pub async fn load(node: Shared) -> Json<f64> {
    Json(node.runs().load())
}
