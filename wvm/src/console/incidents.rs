//! Incidents, as the page shows them.

use axum::{
    Json,
    extract::{Path, Query},
};
use serde::{Deserialize, Serialize};
use wvm_incidents::{EntryKind, Incident, IncidentId};
use wvm_protocol::{IncidentCursor, IncidentQuery, IncidentSummary, Incidents, routes};
use wvm_types::{Name, Time};

use super::{Badge, Reply, Shared, Tone, typed};
use crate::cli::Since;

const PAGE: usize = 50;

/// One incident in a list.
#[derive(Serialize)]
pub struct IncidentLine {
    id: IncidentId,
    summary: String,
    badge: Badge,
    hosts: Vec<Name>,
    opened: Time,
    closed: Option<Time>,
    /// Why it needs a person, or else the latest decision that was made.
    note: Option<String>,
}

impl IncidentLine {
    pub fn of(incident: &Incident) -> Self {
        let tone = match incident.closed {
            _ if incident.needs_person => Tone::Bad,
            None => Tone::Warn,
            Some(_) if incident.repaired_alone => Tone::Good,
            Some(_) => Tone::Plain,
        };
        let is_notice = |kind| matches!(kind, EntryKind::Notified | EntryKind::Undelivered);
        let latest = incident.timeline.iter().rfind(|entry| !is_notice(entry.kind)).map(|entry| &entry.text);
        Self {
            id: incident.id,
            summary: incident.summary.clone(),
            badge: Badge::new(incident.state(), tone),
            hosts: incident.hosts.clone(),
            opened: incident.opened,
            closed: incident.closed,
            note: incident.needs.first().map(|need| &need.text).or(latest).cloned(),
        }
    }
}

/// The page's filters, as they were typed.
#[derive(Deserialize)]
pub struct Filters {
    show: Option<String>,
    host: Option<String>,
    since: Option<String>,
    before: Option<String>,
}

#[derive(Serialize)]
pub struct IncidentList {
    incidents: Vec<IncidentLine>,
    unreachable: Vec<Name>,
    unrecorded: Vec<Name>,
    next: Option<IncidentCursor>,
    summary: IncidentSummary,
}

pub async fn list(console: Shared, Query(filters): Query<Filters>) -> Reply<IncidentList> {
    let query = IncidentQuery {
        open: filters.show.as_deref() == Some("open"),
        needs_person: filters.show.as_deref() == Some("needs-person"),
        since: typed("Since", filters.since.as_deref())?.map(|Since(time)| time),
        host: typed("Host", filters.host.as_deref())?,
        before: typed("The link", filters.before.as_deref())?,
        limit: Some(PAGE),
        local: true,
    };
    let Incidents { incidents, unreachable, unrecorded, next, summary } =
        console.operator.call(routes::INCIDENTS.query(&query)).await?;
    let incidents = incidents.iter().map(IncidentLine::of).collect();
    Ok(Json(IncidentList { incidents, unreachable, unrecorded, next, summary }))
}

#[derive(Serialize)]
pub struct IncidentPage {
    badge: Badge,
    incident: Incident,
}

pub async fn show(console: Shared, Path(id): Path<String>) -> Reply<IncidentPage> {
    let id: IncidentId = id.parse().map_err(anyhow::Error::msg)?;
    let incident = console.operator.call(routes::INCIDENT.at(id)).await?;
    Ok(Json(IncidentPage { badge: IncidentLine::of(&incident).badge, incident }))
}
