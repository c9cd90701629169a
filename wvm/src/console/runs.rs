//! Runs, as the page shows them.

use axum::{
    Json,
    extract::{Path, Query},
};
use serde::{Deserialize, Serialize};
use wvm_protocol::{Host, PageQuery, Runs};
use wvm_types::{Digest, Name, Object, Power, RunId, Time, text::clip};
use wvm_worklet::{Editor, OpenEdits, Report, Run, Status};

use super::{
    Badge, Console, Reply, Shared, Tone,
    forms::{self, Field},
    route::{self, RouteBox},
    typed,
};
use crate::cli::Since;

const PAGE: usize = 50;
const NOTE_BYTES: usize = 240;
/// How many of a run's latest hosts the map walks it over.
const STOPS_SHOWN: usize = 12;

pub fn status_badge(status: Status) -> Badge {
    let tone = match status {
        Status::Succeeded => Tone::Good,
        Status::Running => Tone::Busy,
        Status::Waiting | Status::RolledBack => Tone::Warn,
        Status::Cancelled => Tone::Plain,
        Status::InDoubt | Status::Failed | Status::UndoFailed | Status::Expired => Tone::Bad,
    };
    Badge::new(status.to_string().replace('-', " "), tone)
}

/// One run in a list.
#[derive(Serialize)]
pub struct RunLine {
    id: RunId,
    name: Name,
    badge: Badge,
    dry_run: bool,
    launched: Time,
    ended: Option<Time>,
    /// Who launched it, and why it failed or what it is at.
    note: String,
    /// How many times it has come to another host, and the latest of those hosts.
    stop_count: usize,
    stops: Vec<Name>,
}

impl RunLine {
    pub fn of(run: &Report) -> Self {
        let by = match &run.cause {
            Some(cause) => format!("by rule {}/{}", cause.gauge, cause.rule),
            None => format!("by {}", run.signer),
        };
        let waiting = run.waiting_for.as_ref().map(|awaited| format!("waits for {awaited}"));
        let at = run.step.as_ref().zip(run.custodian.as_ref()).map(|(step, host)| format!("at {step} on {host}"));
        let last = run.trail.iter().rev().find_map(|entry| entry.host.as_ref()).map(|host| format!("last on {host}"));
        let state = run.error.clone().or(waiting).or(at).or(last);

        let visited = run.trail.iter().filter_map(|entry| entry.host.as_ref());
        let mut stops = Vec::from_iter([&run.origin].into_iter().chain(visited).chain(&run.custodian));
        stops.dedup();
        Self {
            id: run.id,
            name: run.name.clone(),
            badge: status_badge(run.status),
            dry_run: run.dry_run,
            launched: run.launched,
            ended: run.ended,
            note: state.map_or(by.clone(), |state| format!("{by} · {}", clip(&state, NOTE_BYTES))),
            stop_count: stops.len(),
            stops: stops[stops.len().saturating_sub(STOPS_SHOWN)..].iter().copied().cloned().collect(),
        }
    }
}

/// The page's filters, as they were typed.
#[derive(Deserialize)]
pub struct Filters {
    name: Option<String>,
    /// `unfinished`, or statuses.
    show: Option<String>,
    host: Option<String>,
    since: Option<String>,
    before: Option<String>,
}

pub async fn list(console: Shared, Query(filters): Query<Filters>) -> Reply<Runs<RunLine>> {
    let show = filters.show.as_deref().filter(|show| *show != "all");
    let query = PageQuery {
        name: None,
        name_part: typed("Worklet", filters.name.as_deref())?,
        unfinished: show == Some("unfinished"),
        status: typed("Status", show.filter(|show| *show != "unfinished"))?,
        host: typed("Host", filters.host.as_deref())?,
        since: typed("Since", filters.since.as_deref())?.map(|Since(time)| time),
        before: typed("The link", filters.before.as_deref())?,
        limit: Some(PAGE),
    };
    let Runs { runs, unreachable, next } = console.operator.find_runs(&query).await?;
    Ok(Json(Runs { runs: runs.iter().map(RunLine::of).collect(), unreachable, next }))
}

/// The report, with what its signatures say besides.
#[derive(Serialize)]
pub struct RunPage {
    report: Report,
    badge: Badge,
    /// One for each entry of the report's trail.
    entries: Vec<Entry>,
    route: Vec<RouteBox>,
    question: Option<Question>,
    reroute: Option<Reroute>,
    /// The steps of its manifest, which a rerun may be asked to begin at.
    steps: Vec<String>,
}

#[derive(Serialize)]
struct Entry {
    digest: Digest,
    signer: Option<Name>,
    edits: Vec<String>,
}

/// What a run asks of a person.
#[derive(Serialize)]
struct Question {
    point: Digest,
    /// Where the step will run.
    on: String,
    fields: Vec<Field>,
    /// Why this operator may not decide it.
    refusal: Option<String>,
}

#[derive(Serialize)]
struct Reroute {
    #[serde(flatten)]
    open: OpenEdits,
    /// The hosts that an edit may name.
    targets: Vec<Name>,
}

fn entries(console: &Console, run: &Run) -> Vec<Entry> {
    let mut shown = run.visits().peekable();
    let signed = run.trail.iter().zip(&run.envelope().trail);
    let signed = signed.filter(|(record, _)| shown.next_if(|it| std::ptr::eq(*it, record.as_ref())).is_some());
    let trust = &console.operator.credentials.trust;
    let entries = signed.map(|(record, signed)| Entry {
        digest: signed.digest(),
        signer: trust.identify(&signed.certificate).ok().map(|it| it.name.clone()),
        edits: record.edits.iter().map(ToString::to_string).collect(),
    });
    entries.collect()
}

pub async fn show(console: Shared, Path(id): Path<String>) -> Reply<RunPage> {
    let (run, report) = console.operator.verified(id.parse().map_err(anyhow::Error::msg)?).await?;
    let me = &console.operator.signer().identity;
    let open = run.edits_open_to(Editor::Operator(me)).filter(|_| me.may(Power::Run).is_ok());
    let hosts = match open.is_some() || run.awaited_approval().is_some() {
        true => console.operator.hosts().await?.hosts,
        false => Vec::new(),
    };
    let question = run.awaited_approval().map(|approval| Question {
        point: run.point(),
        on: route::due_target(&run),
        fields: forms::fields(&approval.input, &Object::new(), &hosts),
        refusal: me.may(Power::Approve).map_err(|why| why.to_string()).and(approval.check_role(me)).err(),
    });
    let reroute = open.map(|open| {
        let is_within = |host: &&Host| open.hosts.as_ref().is_some_and(|it| it.fits(&host.name, &host.labels));
        Reroute { targets: hosts.iter().filter(is_within).map(|host| host.name.clone()).collect(), open }
    });
    Ok(Json(RunPage {
        badge: status_badge(report.status),
        entries: entries(&console, &run),
        route: route::boxes(&run, &report),
        steps: run.plan.beginnings().into_iter().map(str::to_owned).collect(),
        report: Report { trail: run.visits().cloned().collect(), receipt: None, ..report },
        question,
        reroute,
    }))
}
