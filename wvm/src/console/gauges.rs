//! Gauges, as the page shows them: each summed up over its hosts.

use std::collections::BTreeMap;

use axum::{Json, extract::Path};
use http::StatusCode;
use serde::Serialize;
use serde_json::Value;
use wvm_gauges::{Summary, Switch};
use wvm_incidents::Incident;
use wvm_protocol::{GaugeStatus, IncidentQuery, routes};
use wvm_types::{
    Name, Rate, RunId, Selector, Time,
    text::{hint, join},
};

use super::{Badge, Reply, Shared, Tone, incidents::IncidentLine};
use crate::{
    doctor::Findings,
    operator::{Trouble, is_by_host},
};

/// How many of the fleet's open incidents are looked through for a gauge's.
const INCIDENTS_READ: usize = 200;
const LISTED: usize = 8;
const KEYS_OFFERED: usize = 200;

#[derive(Serialize)]
struct GaugeLine {
    name: Name,
    on: Selector,
    host_count: usize,
    badges: Vec<Badge>,
    fired: u64,
    signer: Name,
    applied: Time,
    /// The probes that run on any host.
    active_probes: Vec<Name>,
}

impl GaugeLine {
    fn of(gauge: &GaugeStatus, unreachable: &[Name]) -> Self {
        let rules = || gauge.hosts.iter().flat_map(|here| here.rules.values());
        let probes = || gauge.hosts.iter().flat_map(|here| &here.probes);
        let states = [
            (rules().any(|rule| rule.tripped > 0), "tripped", Tone::Bad),
            (rules().any(|rule| rule.exhausted > 0), "budget spent", Tone::Bad),
            (rules().any(|rule| rule.breaker_open), "breaker open", Tone::Bad),
            (probes().any(|(_, probe)| probe.unknown.is_some()), "cannot see", Tone::Warn),
            (probes().any(|(_, probe)| probe.switched_off), "probe off", Tone::Warn),
            (gauge.hosts.iter().any(|here| !here.problems.is_empty()), "loses events", Tone::Warn),
            (!gauge.silences.is_empty(), "silenced", Tone::Warn),
            (gauge.hosts.is_empty(), "on no host", Tone::Warn),
        ];
        let mut badges = Vec::from_iter(states.iter().filter(|it| it.0).map(|(_, text, tone)| Badge::new(text, *tone)));
        if badges.is_empty() {
            badges.push(clear(unreachable));
        }
        let mut active_probes = Vec::from_iter(probes().filter(|(_, probe)| probe.active).map(|(id, _)| id.clone()));
        active_probes.sort();
        active_probes.dedup();
        Self {
            name: gauge.name.clone(),
            on: gauge.on.clone(),
            host_count: gauge.hosts.len(),
            fired: rules().map(|rule| rule.dispatched).sum(),
            signer: gauge.signer.clone(),
            applied: gauge.applied,
            badges,
            active_probes,
        }
    }
}

fn clear(unreachable: &[Name]) -> Badge {
    if unreachable.is_empty() { Badge::new("clear", Tone::Good) } else { Badge::new("clear where known", Tone::Plain) }
}

#[derive(Serialize)]
pub struct GaugeList {
    gauges: Vec<GaugeLine>,
    unreachable: Vec<Name>,
}

pub async fn list(console: Shared) -> Reply<GaugeList> {
    let listed = &console.roll_call().await?.gauges;
    let gauges = listed.gauges.iter().map(|gauge| GaugeLine::of(gauge, &listed.unreachable)).collect();
    Ok(Json(GaugeList { gauges, unreachable: listed.unreachable.clone() }))
}

#[derive(Serialize)]
struct RuleLine {
    /// Its table in the gauge's file.
    spec: Value,
    badges: Vec<Badge>,
    budget: Option<Rate>,
    /// The most that one key has spent, and that as a share of the budget.
    spent: u32,
    share: f64,
    last_run: Option<RunId>,
    error: Option<String>,
    /// What a silence can be narrowed to: a host if this is true, and these keys, each with what it stands for.
    is_by_host: bool,
    keys: BTreeMap<String, String>,
}

impl RuleLine {
    fn of(spec: &Value, gauge: &GaugeStatus, incidents: &[Incident], unreachable: &[Name]) -> Option<Self> {
        let id: Name = spec["id"].as_str()?.parse().ok()?;
        let all: Vec<&Summary> = gauge.hosts.iter().filter_map(|here| here.rules.get(&id)).collect();
        let states = [
            (all.iter().any(|it| it.tripped > 0), "tripped"),
            (all.iter().any(|it| it.exhausted > 0), "budget spent"),
            (all.iter().any(|it| it.breaker_open), "breaker open"),
        ];
        let mut badges = Vec::from_iter(states.iter().filter(|it| it.0).map(|(_, text)| Badge::new(text, Tone::Bad)));
        if badges.is_empty() {
            badges.push(if all.is_empty() { Badge::new("not running", Tone::Warn) } else { clear(unreachable) });
        }
        badges.extend(all.iter().any(|it| it.shadow).then(|| Badge::new("shadow", Tone::Plain)));

        let seen = all.iter().flat_map(|it| it.tripped_keys.iter().chain(&it.keys));
        let mut keys = BTreeMap::from_iter(seen.take(KEYS_OFFERED).map(|key| (key.clone(), String::new())));
        let own = incidents.iter().filter(|it| it.rule.as_ref() == Some(&id));
        keys.extend(own.filter_map(|it| Some((it.key.clone()?, it.summary.clone()))));

        let budget = all.first().map(|it| it.budget);
        let spent = all.iter().map(|it| it.spent).max().unwrap_or(0);
        let with_runs = all.iter().filter(|it| it.last_run.is_some());
        Some(Self {
            spec: spec.clone(),
            share: budget.map_or(0.0, |budget| f64::from(spent) / f64::from(budget.count.max(1))),
            last_run: with_runs.max_by_key(|it| it.last_run_at).and_then(|it| it.last_run),
            error: all.iter().find_map(|it| it.error.clone()),
            is_by_host: is_by_host(gauge, Some(&id)),
            badges,
            budget,
            spent,
            keys,
        })
    }
}

#[derive(Serialize)]
struct SilenceLine {
    text: String,
    switch: Switch,
}

pub fn describe_silence(Switch { part, host, key, until, reason, .. }: &Switch) -> String {
    let parts = [
        Some(part.as_ref().map_or("Every rule is silenced".into(), |rule| format!("Rule {rule} is silenced"))),
        key.as_ref().map(|key| format!(" for `{key}`")),
        host.as_ref().map(|host| format!(" on {host}")),
        until.map(|until| format!(" until {until}")),
        reason.as_ref().map(|reason| format!(": {reason}")),
    ];
    join(parts.into_iter().flatten(), "")
}

#[derive(Serialize)]
pub struct GaugePage {
    #[serde(flatten)]
    line: GaugeLine,
    spec: Value,
    hosts: Vec<Name>,
    rules: Vec<RuleLine>,
    silences: Vec<SilenceLine>,
    problem_count: usize,
    problems: Vec<String>,
    incident_count: usize,
    incidents: Vec<IncidentLine>,
    unreachable: Vec<Name>,
}

pub async fn show(console: Shared, Path(name): Path<String>) -> Reply<GaugePage> {
    let listed = &console.roll_call().await?.gauges;
    let Some(gauge) = listed.gauges.iter().find(|gauge| gauge.name.as_str() == name) else {
        let known = hint(&name, listed.gauges.iter().map(|gauge| &gauge.name));
        return Err(Trouble::Refused(StatusCode::NOT_FOUND, format!("there is no gauge {name}: {known}")).into());
    };
    let query = IncidentQuery { open: true, local: true, limit: Some(INCIDENTS_READ), ..IncidentQuery::default() };
    let mut incidents = match console.operator.call(routes::INCIDENTS.query(&query)).await {
        // The overview says that a host of release 0.1 has no incidents.
        Err(Trouble::Refused(StatusCode::NOT_FOUND, _)) => Vec::new(),
        page => page?.incidents,
    };
    incidents.retain(|incident| incident.gauge.as_ref() == Some(&gauge.name));
    let mut findings = Findings::default();
    findings.gauge(gauge);

    let spec = gauge.spec.clone().unwrap_or_default();
    let rules = spec["rule"].as_array().into_iter().flatten();
    let silence = |switch: &Switch| SilenceLine { text: describe_silence(switch), switch: switch.clone() };
    Ok(Json(GaugePage {
        line: GaugeLine::of(gauge, &listed.unreachable),
        hosts: gauge.hosts.iter().map(|here| here.host.clone()).collect(),
        rules: rules.filter_map(|rule| RuleLine::of(rule, gauge, &incidents, &listed.unreachable)).collect(),
        silences: gauge.silences.iter().map(silence).collect(),
        problem_count: findings.0.len(),
        problems: findings.0.into_iter().take(LISTED).map(|it| it.problem).collect(),
        incident_count: incidents.len(),
        incidents: incidents.iter().take(LISTED).map(IncidentLine::of).collect(),
        unreachable: listed.unreachable.clone(),
        spec,
    }))
}
