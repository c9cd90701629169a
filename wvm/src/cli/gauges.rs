//! `apply`, `gauges`, `emit` and `events`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anstream::println;
use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use wvm_gauges::Summary;
use wvm_types::{
    Event, Name, limits,
    text::{clip, hint, join},
};

use super::{Exit, Remote, paint};
use crate::{
    author::{GaugeFiles, Own, removal},
    operator::{Operator, Uploads},
    protocol::{self, Applied, GaugeStatus, Gauges},
};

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
        let applied: Applied = operator.post("/v1/gauges", &files.sign(operator.signer())?, &files.uploads).await?;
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
    while let Ok(listed) = operator.get::<Gauges>("/v1/gauges").await {
        let hosts = listed.gauges.iter().filter(|gauge| gauge.name == applied.name).flat_map(|gauge| &gauge.hosts);
        let probes = hosts.flat_map(|here| here.probes.iter().map(|(id, probe)| (&here.host, id, probe)));
        if start.elapsed() > FIRST_SAMPLES
            || probes.clone().all(|(.., probe)| probe.sampled.is_some() || probe.unknown.is_some())
        {
            let unknown = probes.filter_map(|(host, id, probe)| {
                Some(format!("probe {id} cannot run on {host}: {}", probe.unknown.as_ref()?))
            });
            return unknown.take(10).for_each(paint::warn);
        }
        tokio::time::sleep(FIRST_SAMPLES / 30).await;
    }
}

fn warn_pending(applied: &Applied) {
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
        let listed: Gauges = operator.get("/v1/gauges").await?;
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
        let removed: Applied = operator.post("/v1/gauges", &removal(name, operator.signer()), &Uploads::new()).await?;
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
    for here in &gauge.hosts {
        for (id, probe) in &here.probes {
            let sampled = probe.sampled.map_or("starting".to_owned(), |time| format!("sampled {}", paint::ago(time)));
            add(
                here.host.as_str(),
                format!("probe {id}"),
                probe.unknown.as_ref().map_or(sampled, |why| format!("unknown: {}", clip(why, 300))),
            );
        }
        here.rules.iter().for_each(|(id, rule)| add(here.host.as_str(), format!("rule {id}"), describe(rule)));
    }
    rows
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
        rule.last_run.map(|run| format!("dispatched {}, last {run}", rule.dispatched)),
        (rule.exhausted > 0).then(|| format!("keys that have spent their budget: {}", rule.exhausted)),
        rule.breaker_open.then(|| "breaker open".into()),
        rule.error.as_ref().map(|error| format!("last error: {}", clip(error, 300))),
    ];
    join(parts.into_iter().flatten(), "; ")
}

#[derive(Args)]
pub struct Emit {
    /// The event's type
    #[arg(value_name = "TYPE")]
    kind: String,
    /// The event's data
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    data: Value,
    /// The host whose rules are to see it [default: the first that answers]
    #[arg(long, conflicts_with = "via")]
    host: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

impl Emit {
    pub(super) async fn main(mut self) -> Result<Exit> {
        self.remote.via = self.remote.via.or(self.host);
        let request = protocol::Emit { kind: self.kind, data: self.data };
        let event: Event = self.remote.operator().await?.post("/v1/events", &request, &Uploads::new()).await?;
        self.remote.output.show(&event, |event| println!("Raised event {} on {}.", event.id, event.host))
    }
}

#[derive(Args)]
pub struct Events {
    /// Only events of this type; a probe's is GAUGE.PROBE
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// Only the events of this host
    #[arg(long)]
    host: Option<Name>,
    /// The most to show
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=limits::INGEST_EVENTS as i64))]
    limit: u16,
    #[command(flatten)]
    remote: Remote,
}

impl Events {
    pub(super) async fn main(self) -> Result<Exit> {
        let mut path = format!("/v1/events?limit={}", self.limit);
        path.extend(self.kind.map(|kind| format!("&type={}", utf8_percent_encode(&kind, NON_ALPHANUMERIC))));
        path.extend(self.host.map(|host| format!("&host={host}")));
        self.remote.output.show(&self.remote.operator().await?.get::<protocol::Events>(&path).await?, |listed| {
            paint::warn_unreachable(&listed.unreachable);
            let row = |it: &Event| {
                [it.time.to_string(), it.host.to_string(), clip(&it.kind, 60), clip(&it.data.to_string(), 160)]
            };
            match listed.events.as_slice() {
                [] => println!("No events."),
                events => paint::table(["TIME", "HOST", "TYPE", "DATA"], events.iter().map(row)),
            }
        })
    }
}
