//! The routes for incidents.

use axum::{Extension, Json, body::Body, extract::Path};
use http::{StatusCode, Uri};
use wvm_incidents::{Incident, IncidentId};
use wvm_protocol::{Acknowledgement, Incidents};
use wvm_types::limits;

use crate::{Caller, Error, Result, Shared, query, read_json};

fn known(id: IncidentId, incident: Option<Incident>) -> Result<Json<Incident>> {
    let unknown = || format!("this host knows of no incident {id}: `wvm incidents` lists them");
    incident.map(Json).ok_or_else(|| Error::new(StatusCode::NOT_FOUND, unknown()))
}

pub async fn list(node: Shared, uri: Uri) -> Result<Json<Incidents>> {
    Ok(Json(node.incidents().page(query(&uri)?).await?))
}

pub async fn show(node: Shared, Path(id): Path<String>) -> Result<Json<Incident>> {
    let id = id.parse().map_err(Error::bad)?;
    known(id, node.incidents().get(id)?)
}

pub async fn acknowledge(
    node: Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    body: Body,
) -> Result<Json<Incident>> {
    let id = id.parse().map_err(Error::bad)?;
    let Acknowledgement { note } = read_json(body, "the acknowledgement", limits::DECISION_BYTES).await?;
    known(id, node.incidents().acknowledge(id, &caller.identity.name, note).await?)
}
