//! The fleet's condition. It is read from the incidents, which the host that the console talks to has by itself, and from
//! the latest roll call.

use std::{collections::BTreeSet, time::Duration};

use axum::{Json, extract::State};
use http::StatusCode;
use serde::Serialize;
use wvm_gauges::Directive;
use wvm_protocol::{Directives, Host, IncidentQuery, IncidentSummary, Incidents, routes};
use wvm_types::{Labels, Name, Time, text::some_of};
use wvm_worklet::Status;

use super::{
    Badge, Reply, Shared, Tone, gauges,
    incidents::IncidentLine,
    roll_call::{self, RollCall},
    runs::RunLine,
};
use crate::{
    doctor::Findings,
    operator::{Operator, Trouble},
};

/// The host asks no other for these answers, so one that takes longer is hanging or out of reach.
const PATIENCE: Duration = Duration::from_secs(2);
const WAIT_FOR_ROLL_CALL: Duration = Duration::from_millis(300);
const LISTED: usize = 8;

#[derive(Serialize)]
pub struct Overview {
    headline: Badge,
    open_count: usize,
    /// How many things need a person, and the latest of them. A run is in doubt for a while before it is an incident.
    need_count: usize,
    needs: Vec<IncidentLine>,
    runs_in_doubt: Vec<RunLine>,
    /// The same for the open incidents that need nobody.
    broken_count: usize,
    broken: Vec<IncidentLine>,
    /// Why the rest may be incomplete.
    doubts: Vec<String>,
    /// What the fleet has been told not to do, or cannot see.
    gap_count: usize,
    gaps: Vec<Gap>,
    hosts: Vec<HostLine>,
    activity: Option<Activity>,
    /// How long a page is to pause between questions that go to every host.
    pause_ms: u128,
}

#[derive(Serialize)]
struct Gap {
    gauge: Option<String>,
    text: String,
}

#[derive(Serialize)]
struct HostLine {
    name: Name,
    labels: Labels,
    state: Badge,
    answers: bool,
}

/// What the latest roll call found.
#[derive(Serialize)]
struct Activity {
    as_of: Time,
    gauges: usize,
    latest: Vec<RunLine>,
    unfinished: Vec<RunLine>,
    has_more_unfinished: bool,
}

/// What one host knows without asking another.
struct Known {
    hosts: Vec<Host>,
    directives: Directives,
    /// A host of release 0.1 has no incidents to give.
    incidents: Option<OpenIncidents>,
}

struct OpenIncidents {
    all: Incidents,
    in_need: Incidents,
}

impl Known {
    async fn ask(operator: &Operator) -> Result<Self, Trouble> {
        let page = |needs_person, limit| {
            let query =
                IncidentQuery { open: true, needs_person, limit: Some(limit), local: true, ..IncidentQuery::default() };
            operator.call(routes::INCIDENTS.query(&query))
        };
        let incidents = async {
            match tokio::try_join!(page(false, 4 * LISTED), page(true, LISTED)) {
                Ok((all, in_need)) => Ok(Some(OpenIncidents { all, in_need })),
                Err(Trouble::Refused(StatusCode::NOT_FOUND, _)) => Ok(None),
                Err(why) => Err(why),
            }
        };
        let (hosts, directives, incidents) =
            tokio::try_join!(operator.hosts(), operator.call(routes::DIRECTIVES), incidents)?;
        Ok(Self { hosts: hosts.hosts, directives, incidents })
    }
}

fn host_lines(known: &Known, roll_call: Option<&RollCall>) -> Vec<HostLine> {
    let silent = roll_call.map(RollCall::unreachable).unwrap_or_default();
    let line = |host: &Host| {
        let is_among = |page: &Incidents| page.summary.hosts.contains(&host.name);
        let answers = host.alive && !host.suspect && !silent.contains(&host.name);
        let state = match &known.incidents {
            _ if !host.alive => Badge::new("down", Tone::Bad),
            _ if !answers => Badge::new("not answering", Tone::Warn),
            Some(open) if is_among(&open.in_need) => Badge::new("needs a person", Tone::Bad),
            Some(open) if is_among(&open.all) => Badge::new("in trouble", Tone::Warn),
            _ if host.draining => Badge::new("draining", Tone::Plain),
            _ => Badge::new("up", Tone::Good),
        };
        HostLine { name: host.name.clone(), labels: host.labels.clone(), state, answers }
    };
    known.hosts.iter().map(line).collect()
}

fn doubts(known: &Known, hosts: &[HostLine], roll_call: Option<&RollCall>) -> Vec<String> {
    let silent = Vec::from_iter(hosts.iter().filter(|host| !host.answers).map(|host| &host.name));
    let unrecorded = match &known.incidents {
        Some(open) if open.all.unrecorded.is_empty() => None,
        Some(open) => Some(format!("Incidents are missing from {}", some_of(&open.all.unrecorded))),
        None => Some("The host that the console talks to knows no incidents".into()),
    };
    let doubts = [
        (!silent.is_empty()).then(|| format!("No answer from {}, so there may be more to know.", some_of(&silent))),
        unrecorded.map(|what| format!("{what}, since wvm 0.1 records none. Finish the upgrade.")),
        roll_call.is_none().then(|| "The hosts are being asked for their gauges and runs.".into()),
    ];
    doubts.into_iter().flatten().collect()
}

fn gaps(known: &Known, roll_call: Option<&RollCall>) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for issued in &known.directives.directives {
        if let Directive::Freeze { host, reason } = &issued.directive {
            let what = host.as_ref().map_or("The fleet", Name::as_str);
            let why = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            let text =
                format!("{what} is frozen until someone lifts that. {} froze it at {}{why}", issued.by, issued.at);
            gaps.push(Gap { gauge: None, text });
        }
    }
    let Some(RollCall { gauges: listed, .. }) = roll_call else { return gaps };
    for silence in listed.gauges.iter().flat_map(|gauge| &gauge.silences) {
        gaps.push(Gap { gauge: Some(silence.gauge.to_string()), text: gauges::describe_silence(silence) });
    }
    for gauge in &listed.gauges {
        let mut findings = Findings::default();
        findings.gauge(gauge);
        gaps.extend(findings.0.into_iter().map(|it| Gap { gauge: Some(gauge.name.to_string()), text: it.problem }));
    }
    gaps
}

impl Overview {
    fn new(known: &Known, roll_call: Option<&RollCall>) -> Self {
        let hosts = host_lines(known, roll_call);
        let mut gaps = gaps(known, roll_call);
        let gap_count = gaps.len();
        gaps.truncate(LISTED);

        let open = known.incidents.as_ref();
        let all = open.into_iter().flat_map(|open| &open.all.incidents);
        let in_need = open.into_iter().flat_map(|open| &open.in_need.incidents);
        let count = |pick: fn(&IncidentSummary) -> usize| open.map_or(0, |open| pick(&open.all.summary));
        let has_incident =
            BTreeSet::from_iter(all.clone().chain(in_need.clone()).flat_map(|it| &it.needs).flat_map(|it| it.run));
        let unfinished = roll_call.into_iter().flat_map(|it| &it.unfinished.runs);
        let in_doubt = unfinished.filter(|run| run.status == Status::InDoubt && !has_incident.contains(&run.id));

        let mut overview = Self {
            headline: Badge::new("", Tone::Plain),
            open_count: count(|summary| summary.open),
            need_count: count(|summary| summary.needing_person) + in_doubt.clone().count(),
            needs: in_need.map(IncidentLine::of).collect(),
            runs_in_doubt: in_doubt.take(LISTED).map(RunLine::of).collect(),
            broken_count: count(|summary| summary.open - summary.needing_person),
            broken: all.filter(|it| !it.needs_person).take(LISTED).map(IncidentLine::of).collect(),
            doubts: doubts(known, &hosts, roll_call),
            activity: roll_call.map(|it| Activity {
                as_of: it.taken,
                gauges: it.gauges.gauges.len(),
                latest: it.latest.runs.iter().map(RunLine::of).collect(),
                unfinished: it.unfinished.runs.iter().map(RunLine::of).collect(),
                has_more_unfinished: it.unfinished.next.is_some(),
            }),
            pause_ms: roll_call::pause(hosts.len()).as_millis(),
            gap_count,
            gaps,
            hosts,
        };
        overview.headline = overview.judge(known);
        overview
    }

    fn judge(&self, known: &Known) -> Badge {
        let is_watched = self.activity.as_ref().is_some_and(|activity| activity.gauges > 0);
        match self.need_count {
            1 => Badge::new("1 thing needs you", Tone::Bad),
            count @ 2.. => Badge::new(format!("{count} things need you"), Tone::Bad),
            0 if self.broken_count > 0 || known.hosts.iter().any(|host| !host.alive) => {
                Badge::new("Something is broken", Tone::Warn)
            }
            0 if !self.doubts.is_empty() => Badge::new("Not all is known", Tone::Warn),
            0 if self.gap_count > 0 => Badge::new("Not all is looked after", Tone::Warn),
            0 if !is_watched => Badge::new("No gauge is watching yet", Tone::Plain),
            0 => Badge::new("All is well", Tone::Good),
        }
    }
}

pub async fn show(State(console): Shared) -> Reply<Overview> {
    let known = console.operator.within(PATIENCE, Box::pin(Known::ask(&console.operator))).await?;
    let roll_call = console.latest_roll_call(WAIT_FOR_ROLL_CALL).await.filter(|it| !it.is_stale());
    Ok(Json(Overview::new(&known, roll_call.as_deref())))
}
