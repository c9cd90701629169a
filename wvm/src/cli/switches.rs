//! `probes` and `silence`: an operator's word on parts of a gauge that is applied.

use std::{collections::BTreeSet, str::FromStr};

use anstream::println;
use anyhow::{Context as _, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::json;
use wvm_fleet::clock;
use wvm_gauges::Switch;
use wvm_protocol::{ByHost, Events, GaugeOnHost, GaugeStatus, Gauges, Sample, Sampled, routes};
use wvm_types::{
    Name, Span, limits,
    text::{clip, hint, join},
};

use super::{
    Exit, Remote, events,
    gauges::{describe_probe, warn_pending},
    paint,
};
use crate::operator::Operator;

#[derive(Clone)]
struct Part(Name, Option<Name>);

impl FromStr for Part {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (gauge, part) = text.split_once('/').map_or((text, None), |(gauge, part)| (gauge, Some(part)));
        Ok(Self(gauge.parse()?, part.map(str::parse).transpose()?))
    }
}

impl Part {
    /// A slip of the pen must not pass for a silence. `ids` gives the rules or the probes that a host has.
    async fn check(
        &self,
        operator: &Operator,
        host: Option<&Name>,
        what: &str,
        ids: fn(&GaugeOnHost) -> Vec<&Name>,
    ) -> Result<GaugeStatus> {
        let (Self(name, part), mut listed) = (self, operator.call(routes::GAUGES).await?);
        let gauge = listed.gauges.extract_if(.., |gauge| gauge.name == *name).next();
        let gauge = gauge.with_context(|| {
            format!("there is no gauge {name}: {}", hint(name.as_str(), listed.gauges.iter().map(|it| &it.name)))
        })?;
        let known: BTreeSet<&Name> = gauge.hosts.iter().flat_map(ids).collect();
        if let Some(part) = part.as_ref().filter(|part| !known.contains(part) && !gauge.hosts.is_empty()) {
            anyhow::bail!("gauge {name} has no such {what}: {}", hint(part.as_str(), known));
        }
        let hosts = || gauge.hosts.iter().map(|it| &it.host).chain(&listed.unreachable);
        if let Some(host) = host {
            ensure!(
                hosts().any(|it| it == host),
                "gauge {name} does not run on {host}: {}",
                hint(host.as_str(), hosts())
            );
        }
        Ok(gauge)
    }
}

/// Why a silence may hold nothing back, if that is so.
fn unmatched(switch: &Switch, gauge: &GaugeStatus) -> Option<String> {
    let hosts = gauge.hosts.iter().filter(|here| switch.host.as_ref().is_none_or(|host| *host == here.host));
    let rules =
        hosts.flat_map(|here| &here.rules).filter(|(id, _)| switch.part.as_ref().is_none_or(|part| part == *id));
    let rules = Vec::from_iter(rules.map(|(_, rule)| rule));
    if rules.is_empty() {
        return Some("this silence matches nothing, since no such rule runs on those of its hosts that answer".into());
    }
    let key = switch.key.as_ref()?;
    let known = BTreeSet::from_iter(rules.iter().flat_map(|rule| rule.keys.iter().chain(&rule.tripped_keys)));
    let others = if known.is_empty() { "it has seen none yet".into() } else { hint(key, &known) };
    (!known.contains(key))
        .then(|| format!("this silence matches nothing now, since the rule shows no key `{key}`: {others}"))
}

async fn issue(remote: &Remote, operator: &Operator, switch: Switch, done: String) -> Result<Exit> {
    let applied =
        operator.publish(routes::APPLY, &switch.clone().issue(clock::now()).map_err(anyhow::Error::msg)?).await?;
    remote.output.show(&json!({"switch": switch, "pending": applied.pending}), |_| {
        warn_pending(&applied);
        println!("{done}{}.", join(switch.host.iter().map(|host| format!(", on {host}")), ""));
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
        ensure!(
            self.lasts <= limits::LONGEST_SILENCE,
            "a silence lasts at most {}: for longer, give the rule `shadow = true`",
            limits::LONGEST_SILENCE
        );
        let reason = self.reason.map(|reason| clip(&reason, limits::INCIDENT_TEXT_BYTES));
        let operator = self.remote.operator().await?;
        let status =
            self.rules.check(&operator, self.host.as_ref(), "rule", |here| here.rules.keys().collect()).await?;
        let (Part(gauge, part), until) =
            (self.rules, if self.lift { Default::default() } else { clock::now() + self.lasts });
        let switch = Switch { gauge, part, host: self.host, key: self.key, until: Some(until), active: None, reason };
        if self.lift {
            ensure!(
                status.silences.iter().any(|it| it.name() == switch.name()),
                "there is no such silence: `wvm gauges` lists them"
            );
        } else if let Some(why) = unmatched(&switch, &status) {
            paint::warn(why);
        }
        issue(
            &self.remote,
            &operator,
            switch,
            if self.lift { "Lifted the silence".into() } else { format!("Silenced until {until}") },
        )
        .await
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
        name.check(&operator, self.host.as_ref(), "probe", |here| here.probes.keys().collect()).await?;
        if let Some(is_on) = active {
            let done = format!("Turned {gauge}/{probe} {}", if is_on { "on" } else { "off" });
            return issue(
                &self.remote,
                &operator,
                Switch { gauge, part: Some(probe), host: self.host, key: None, until: None, active, reason: None },
                done,
            )
            .await;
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
