//! `probes` and `silence`: an operator's word on parts of a gauge that is applied.

use std::str::FromStr;

use anstream::println;
use anyhow::{Context as _, Result};
use clap::{Args, Subcommand};
use serde_json::json;
use wvm_gauges::Switch;
use wvm_protocol::{Applied, ByHost, Events, Gauges, Sample, Sampled, routes};
use wvm_types::{Name, Span, text::join};

use super::{Exit, Remote, events, gauges::describe_probe, paint};
use crate::operator::{self, OrderResult};

#[derive(Clone)]
struct Part(Name, Option<Name>);

impl FromStr for Part {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (gauge, part) = text.split_once('/').map_or((text, None), |(gauge, part)| (gauge, Some(part)));
        Ok(Self(gauge.parse()?, part.map(str::parse).transpose()?))
    }
}

fn show(remote: &Remote, switch: &Switch, applied: &Applied, result: &OrderResult) -> Result<Exit> {
    remote.output.show(&json!({"switch": switch, "pending": applied.pending, "warnings": result.warnings}), |_| {
        paint::order_result(result, "")
    })
}

#[derive(Args)]
pub struct Silence {
    /// A whole gauge, or one of its rules
    #[arg(value_name = "GAUGE[/RULE]")]
    rules: Part,
    /// For how long
    #[arg(long = "for", value_name = "DURATION", default_value = "1h")]
    lasts: Span,
    /// Only for this key
    #[arg(long)]
    key: Option<String>,
    /// Only the rules that run on this host
    #[arg(long)]
    host: Option<Name>,
    /// Why, for the incidents that it holds back
    #[arg(long, conflicts_with = "lift")]
    reason: Option<String>,
    /// End the silence that has the same rule, key and host
    #[arg(long, conflicts_with = "lasts")]
    lift: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Silence {
    pub(super) async fn main(self) -> Result<Exit> {
        let Self { rules: Part(gauge, rule), lasts, key, host, reason, lift, remote } = self;
        let silence = operator::Silence { gauge, rule, host, key, reason, lasts: (!lift).then_some(lasts) };
        let (switch, applied, result) = remote.operator().await?.silence(silence).await?;
        show(&remote, &switch, &applied, &result)
    }
}

#[derive(Args)]
pub struct Probes {
    #[command(subcommand)]
    order: Option<Order>,
    /// Only on this host
    #[arg(long, global = true)]
    host: Option<Name>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Args)]
struct Probe {
    #[arg(value_name = "GAUGE/PROBE")]
    name: Part,
}

#[derive(Subcommand)]
enum Order {
    /// Turn a probe on, until it is turned off
    Activate(Probe),
    /// Turn a probe off; its rules then neither trip nor clear
    Deactivate(Probe),
    /// Take a sample now, which its rules see too
    Sample(Probe),
}

impl Probes {
    pub(super) async fn main(self) -> Result<Exit> {
        let operator = self.remote.operator().await?;
        let (Probe { name }, active) = match &self.order {
            Some(Order::Activate(probe)) => (probe, Some(true)),
            Some(Order::Deactivate(probe)) => (probe, Some(false)),
            Some(Order::Sample(probe)) => (probe, None),
            None => return self.list(operator.call(routes::GAUGES).await?),
        };
        let (gauge, probe) = (name.0.clone(), name.1.clone().context("name the probe as GAUGE/PROBE")?);
        let host = self.host.as_ref();
        operator.checked_gauge(&gauge, Some(&probe), host, "probe", |here| here.probes.keys().collect()).await?;
        if let Some(is_on) = active {
            let done = format!("Turned {gauge}/{probe} {}", if is_on { "on" } else { "off" });
            let switch =
                Switch { gauge, part: Some(probe), host: self.host, key: None, until: None, active, reason: None };
            let (applied, result) = operator.issue_switch(&switch, &done).await?;
            return show(&self.remote, &switch, &applied, &result);
        }
        let taken: ByHost<Sampled> =
            operator.call(routes::SAMPLE.json(&Sample { gauge, probe, host: self.host })).await?;
        let unknown =
            || taken.hosts.iter().filter_map(|it| Some(format!("unknown on {}: {}", it.host, it.unknown.as_ref()?)));
        self.remote.output.show(&taken, |taken| {
            unknown().for_each(paint::warn);
            events::list(&Events {
                events: taken.hosts.iter().flat_map(|it| it.events.clone()).collect(),
                unreachable: taken.unreachable.clone(),
            });
        })?;
        Ok(if unknown().next().is_some() || taken.hosts.is_empty() { Exit::Failed } else { Exit::Succeeded })
    }

    fn list(&self, listed: Gauges) -> Result<Exit> {
        let hosts = listed.gauges.iter().flat_map(|gauge| gauge.hosts.iter().map(|here| (&gauge.name, here)));
        let hosts = hosts.filter(|(_, here)| self.host.as_ref().is_none_or(|host| *host == here.host));
        let probes: Vec<_> = hosts
            .flat_map(|(gauge, here)| here.probes.iter().map(move |(id, it)| (format!("{gauge}/{id}"), &here.host, it)))
            .collect();
        let rows = probes.iter().map(|(name, host, it)| json!({"probe": name, "host": host, "active": it.active, "types": it.types, "sampled": it.sampled, "unknown": it.unknown}));
        self.remote.output.show(&json!({"probes": rows.collect::<Vec<_>>(), "unreachable": listed.unreachable}), |_| {
            paint::warn_unreachable(&listed.unreachable);
            let rows = probes
                .iter()
                .map(|(name, host, it)| [name.clone(), host.to_string(), join(&it.types, ", "), describe_probe(it)]);
            if probes.is_empty() {
                println!("No probes.")
            } else {
                paint::table(["PROBE", "HOST", "EVENT TYPES", "STATE"], rows)
            }
        })
    }
}
