//! `apply` and `gauges`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anstream::println;
use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use wvm_gauges::{Deployment, Summary};
use wvm_protocol::{Applied, GaugeStatus, Gauges, ProbeStatus, routes};
use wvm_types::{
    Name,
    text::{clip, hint, join},
};

use super::{Exit, Remote, paint};
use crate::operator::Operator;
use wvm_author::{GaugeFiles, Own};

const FIRST_SAMPLES: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct Apply {
    /// A gauge's file, or a folder with gauge.toml
    path: PathBuf,
    #[command(flatten)]
    remote: Remote,
}

impl Apply {
    pub(super) async fn main(self) -> Result<Exit> {
        let files = GaugeFiles::load(&self.path, Own::Build)?;
        files.warnings().iter().for_each(paint::warn);
        let operator = self.remote.operator().await?;
        let applied: Applied =
            operator.call_with(routes::APPLY.json(&files.sign(operator.signer())?), &files.uploads).await?;
        if !files.gauge.probes.is_empty() {
            warn_unknown_probes(&operator, &applied).await;
        }
        self.remote.output.show(&applied, |applied| {
            warn_pending(applied);
            match applied.hosts.as_slice() {
                [] => println!(
                    "Applied {}. It runs nowhere yet, and will on any host that matches `{}`.",
                    applied.name, files.gauge.on
                ),
                hosts => println!("Applied {}. It runs on {}.", applied.name, join(hosts, ", ")),
            }
        })
    }
}

/// Waits a moment for the first samples, since a probe that is denied would otherwise be blind in silence.
async fn warn_unknown_probes(operator: &Operator, applied: &Applied) {
    let start = Instant::now();
    while let Ok(listed) = operator.call(routes::GAUGES).await {
        let hosts = listed.gauges.iter().filter(|gauge| gauge.name == applied.name).flat_map(|gauge| &gauge.hosts);
        let probes = hosts.flat_map(|here| here.probes.iter().map(|(id, probe)| (&here.host, id, probe)));
        if start.elapsed() > FIRST_SAMPLES
            || probes.clone().all(|(.., probe)| !probe.active || probe.sampled.is_some() || probe.unknown.is_some())
        {
            let unknown = probes.filter_map(|(host, id, probe)| {
                Some(format!("probe {id} cannot run on {host}: {}", probe.unknown.as_ref()?))
            });
            return unknown.take(10).for_each(paint::warn);
        }
        tokio::time::sleep(FIRST_SAMPLES / 30).await;
    }
}

pub(super) fn warn_pending(applied: &Applied) {
    applied
        .pending
        .iter()
        .for_each(|(host, why)| paint::warn(format_args!("{host} will hear of this when it can: {why}")));
}

#[derive(Args)]
pub struct List {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Subcommand)]
enum Action {
    /// Take a gauge off every host; runs that it has launched go on
    Remove { name: Name },
}

impl List {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let listed: Gauges = operator.call(routes::GAUGES).await?;
        let Some(Action::Remove { name }) = self.action else {
            return self.remote.output.show(&listed, |listed| {
                paint::warn_unreachable(&listed.unreachable);
                match listed.gauges.as_slice() {
                    [] => println!("No gauges."),
                    gauges => paint::table(["GAUGE", "HOST", "PART", "STATE"], gauges.iter().flat_map(rows)),
                }
            });
        };
        let names = || listed.gauges.iter().map(|gauge| &gauge.name);
        ensure!(names().any(|known| *known == name), "there is no gauge {name}: {}", hint(name.as_str(), names()));
        let removed = operator.publish(routes::APPLY, &Deployment::removal(name, wvm_fleet::clock::now())).await?;
        self.remote.output.show(&removed, |removed| {
            warn_pending(removed);
            println!("Removed {}.", removed.name);
        })
    }
}

fn rows(gauge: &GaugeStatus) -> Vec<[String; 4]> {
    let mut rows = Vec::new();
    let mut add =
        |host: &str, part: String, state: String| rows.push([gauge.name.to_string(), host.to_owned(), part, state]);
    if gauge.hosts.is_empty() {
        add("-", "-".into(), format!("no host that answers matches `{}`", gauge.on));
    }
    if gauge.expires < wvm_fleet::clock::now() + wvm_types::Span::days(30) {
        add("-", "-".into(), format!("signed until {}: apply it again to renew it", gauge.expires));
    }
    for it in &gauge.silences {
        let key = it.key.as_ref().map(|key| format!(" for {key}")).unwrap_or_default();
        let rule = it.part.as_ref().map_or("every rule".into(), |rule| format!("rule {rule}"));
        add(it.host.as_ref().map_or("-", Name::as_str), rule, format!("silenced{key} until {}", join(it.until, "")));
    }
    for here in &gauge.hosts {
        if here.hub {
            add(here.host.as_str(), "hub".into(), "gathers the events of all its hosts".into());
        }
        here.probes
            .iter()
            .for_each(|(id, probe)| add(here.host.as_str(), format!("probe {id}"), describe_probe(probe)));
        here.problems.iter().for_each(|why| add(here.host.as_str(), "-".into(), clip(why, 400)));
        here.rules.iter().for_each(|(id, rule)| add(here.host.as_str(), format!("rule {id}"), describe(rule)));
    }
    rows
}

pub(super) fn describe_probe(probe: &ProbeStatus) -> String {
    let state = match (&probe.unknown, probe.sampled) {
        _ if !probe.active => "off".into(),
        (Some(why), _) => format!("unknown: {}", clip(why, 300)),
        (None, Some(time)) => format!("sampled {}", paint::ago(time)),
        (None, None) => "starting".into(),
    };
    let not_numbers = (probe.unknown_values > 0).then(|| format!("values left out as NaN: {}", probe.unknown_values));
    let parts = [Some(state), probe.describe_lag(), probe.describe_losses(), probe.describe_skipped(), not_numbers];
    join(parts.into_iter().flatten(), "; ")
}

fn describe(rule: &Summary) -> String {
    let more =
        if rule.tripped > rule.tripped_keys.len() { format!(", of {} in all", rule.tripped) } else { String::new() };
    let parts = [
        Some(if rule.tripped == 0 {
            "clear".into()
        } else {
            format!("tripped for {}{more}", clip(&join(&rule.tripped_keys, ", "), 120))
        }),
        rule.shadow.then(|| "in shadow".into()),
        (rule.dispatched > 0).then(|| {
            format!("fired {}{}", rule.dispatched, join(rule.last_run.map(|run| format!(", last run {run}")), ""))
        }),
        (rule.silenced > 0).then(|| format!("held back by a silence {} times", rule.silenced)),
        (rule.exhausted > 0).then(|| format!("keys that have spent their budget: {}", rule.exhausted)),
        rule.breaker_open.then(|| "breaker open".into()),
        rule.error.as_ref().map(|error| format!("last error: {}", clip(error, 300))),
    ];
    join(parts.into_iter().flatten(), "; ")
}
