//! `gauges`.

use std::collections::{BTreeMap, BTreeSet};

use anstream::println;
use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use wvm_gauges::{Deployment, Summary};
use wvm_protocol::{Applied, GaugeOnHost, GaugeStatus, Gauges, ProbeStatus, routes};
use wvm_types::{
    Name,
    text::{clip, hint, join},
};

use super::{Exit, Remote, paint};

/// A gauge with more hosts than this shows only the parts that are not well, each on this many hosts at most.
const HOSTS_SHOWN: usize = 5;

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
    /// Show every part on every host, also where a gauge has many hosts and they are well
    #[arg(long)]
    all: bool,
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
                    gauges => paint::table(
                        ["GAUGE", "HOST", "PART", "STATE"],
                        gauges.iter().flat_map(|it| rows(it, self.all)),
                    ),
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

fn rows(gauge: &GaugeStatus, shows_all: bool) -> Vec<[String; 4]> {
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
        let reason = it.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let state = format!("silenced{key} until {}{reason}", join(it.until, ""));
        add(it.host.as_ref().map_or("-", Name::as_str), rule, state);
    }
    let is_folded = !shows_all && gauge.hosts.len() > HOSTS_SHOWN;
    let mut well = BTreeSet::new();
    let mut unwell = BTreeMap::<String, usize>::new();
    for here in &gauge.hosts {
        if here.hub {
            add(here.host.as_str(), "hub".into(), "gathers the events of all its hosts".into());
        }
        let parts = parts_of(here);
        well.extend(parts.iter().all(|part| part.is_well).then_some(&here.host));
        for PartState { name, state, .. } in parts.into_iter().filter(|part| !is_folded || !part.is_well) {
            let count = unwell.entry(name.clone()).or_default();
            *count += 1;
            if !is_folded || *count <= HOSTS_SHOWN {
                add(here.host.as_str(), name, state);
            }
        }
    }
    if is_folded {
        for (part, count) in unwell.into_iter().filter(|(_, count)| *count > HOSTS_SHOWN) {
            add(&format!("{} more", count - HOSTS_SHOWN), part, "not well either: add --all to see them".into());
        }
        if !well.is_empty() {
            add(&format!("{} of {}", well.len(), gauge.hosts.len()), "all".into(), "well".into());
        }
    }
    rows
}

/// One probe, rule or problem of a gauge on one host.
struct PartState {
    name: String,
    state: String,
    is_well: bool,
}

fn parts_of(here: &GaugeOnHost) -> Vec<PartState> {
    let probes = here.probes.iter().map(|(id, probe)| {
        let is_blind = probe.unknown.is_some() || probe.switched_off || probe.active && probe.sampled.is_none();
        let has_gaps = probe.lag_bytes > 0 || probe.lost.count > 0 || probe.skipped_files > 0;
        PartState { name: format!("probe {id}"), state: describe_probe(probe), is_well: !is_blind && !has_gaps }
    });
    let problems =
        here.problems.iter().map(|why| PartState { name: "-".into(), state: clip(why, 400), is_well: false });
    let rules = here.rules.iter().map(|(id, rule)| {
        let is_well = rule.tripped == 0 && rule.exhausted == 0 && !rule.breaker_open && rule.error.is_none();
        PartState { name: format!("rule {id}"), state: describe(rule), is_well }
    });
    probes.chain(problems).chain(rules).collect()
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn two_hundred_hosts_fit_a_screen_and_none_that_is_unwell_goes_uncounted() {
        let now = wvm_fleet::clock::now();
        let host = |number: usize| {
            let probe =
                json!({"active": true, "types": [], "sampled": now, "unknown": (number < 30).then_some("denied")});
            json!({"host": format!("web-{number}"), "probes": {"health": probe}, "rules": {}, "hub": false, "problems": []})
        };
        let gauge = json!({
            "name": "g", "on": "*", "signer": "sam", "applied": now, "expires": now + wvm_types::Span::days(99),
            "hosts": Vec::from_iter((0..200).map(host)), "silences": [],
        });
        let gauge = serde_json::from_value(gauge).expect("it is a status");
        let hosts = Vec::from_iter(rows(&gauge, false).into_iter().map(|[_, host, ..]| host));
        assert_eq!(hosts, ["web-0", "web-1", "web-2", "web-3", "web-4", "25 more", "170 of 200"]);
        assert_eq!(rows(&gauge, true).len(), 200);
    }
}
