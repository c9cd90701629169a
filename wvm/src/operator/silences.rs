//! Silences and probes' switches, checked against the gauge as it runs. The command line and the console both come through
//! here.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use wvm_fleet::clock;
use wvm_gauges::Switch;
use wvm_protocol::{Applied, Fate, GaugeOnHost, GaugeStatus, routes};
use wvm_types::{
    Name, Several, Span, limits,
    text::{clip, hint, join},
};

use super::{Operator, OrderResult};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Silence {
    pub gauge: Name,
    pub rule: Option<Name>,
    pub host: Option<Name>,
    pub key: Option<String>,
    pub reason: Option<String>,
    /// Without it, the silence is lifted.
    pub lasts: Option<Span>,
}

/// Whether a rule, or else each rule of the gauge, judges only the host that it runs on. Only then does a silence on a
/// host stop the repairs of that host.
pub fn is_by_host(gauge: &GaugeStatus, rule: Option<&Name>) -> bool {
    let parts = |table: &str| gauge.spec.as_ref().and_then(|spec| spec[table].as_array()).into_iter().flatten();
    let is_probe = |id: &String| parts("probe").any(|probe| probe["id"] == **id);
    let reads_only_probes = |rule: &Value| {
        Several::<String>::deserialize(&rule["from"]).is_ok_and(|from| !from.is_empty() && from.iter().all(is_probe))
    };
    let runs_everywhere = |rule: &Value| {
        let id = rule["id"].as_str();
        gauge.hosts.iter().all(|here| here.probes.is_empty() || here.rules.keys().any(|it| Some(it.as_str()) == id))
    };
    let mut rules = parts("rule").filter(|it| rule.is_none_or(|rule| it["id"] == rule.as_str()));
    rules.all(|rule| reads_only_probes(rule) && runs_everywhere(rule))
}

/// The keys that the rules which a silence is for have shown. It gives `None` if no such rule runs.
fn known_keys<'a>(switch: &Switch, gauge: &'a GaugeStatus) -> Option<BTreeSet<&'a String>> {
    let hosts = gauge.hosts.iter().filter(|here| switch.host.as_ref().is_none_or(|host| *host == here.host));
    let rules =
        hosts.flat_map(|here| &here.rules).filter(|(id, _)| switch.part.as_ref().is_none_or(|part| part == *id));
    let rules = Vec::from_iter(rules.map(|(_, rule)| rule));
    (!rules.is_empty()).then(|| rules.iter().flat_map(|rule| rule.keys.iter().chain(&rule.tripped_keys)).collect())
}

/// Why a silence may hold nothing back, if that is so.
fn unmatched(switch: &Switch, gauge: &GaugeStatus) -> Option<String> {
    let Some(known) = known_keys(switch, gauge) else {
        return Some("this silence matches nothing, since no such rule runs on those of its hosts that answer".into());
    };
    let key = switch.key.as_ref()?;
    let others = if known.is_empty() { "it has seen none yet".into() } else { hint(key, &known) };
    (!known.contains(key))
        .then(|| format!("this silence matches nothing now, since the rule shows no key `{key}`: {others}"))
}

/// The host that a silence's key must mean, since it names one and the rules have no key that could be such a name.
fn host_meant(switch: &Switch, gauge: &GaugeStatus) -> Option<Name> {
    let key = switch.key.as_ref().filter(|_| switch.host.is_none())?;
    let host = gauge.hosts.iter().map(|here| &here.host).find(|host| host.as_str() == key)?;
    let rules = gauge.spec.as_ref()?["rule"].as_array()?.iter();
    let mut rules = rules.filter(|it| switch.part.as_ref().is_none_or(|rule| it["id"] == rule.as_str()));
    let is_key = rules.any(|rule| !rule["key"].is_null())
        || known_keys(switch, gauge)?.contains(key)
        || gauge.silences.iter().any(|it| it.name() == switch.name());
    (!is_key && is_by_host(gauge, switch.part.as_ref())).then(|| host.clone())
}

impl Operator {
    /// A gauge as it runs, once a part and a host of it are known to exist. A slip of the pen must not pass for a silence.
    /// `ids` gives the parts of one kind that a host has, and `kind` is the word for those.
    pub async fn checked_gauge(
        &self,
        name: &Name,
        part: Option<&Name>,
        host: Option<&Name>,
        kind: &str,
        ids: fn(&GaugeOnHost) -> Vec<&Name>,
    ) -> Result<GaugeStatus> {
        let mut listed = self.call(routes::GAUGES).await?;
        let gauge = listed.gauges.extract_if(.., |gauge| gauge.name == *name).next();
        let gauge = gauge.with_context(|| {
            format!("there is no gauge {name}: {}", hint(name.as_str(), listed.gauges.iter().map(|it| &it.name)))
        })?;
        let known: BTreeSet<&Name> = gauge.hosts.iter().flat_map(ids).collect();
        if let Some(part) = part.filter(|part| !known.contains(part) && !gauge.hosts.is_empty()) {
            bail!("gauge {name} has no such {kind}: {}", hint(part.as_str(), known));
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

    /// `done` says what the switch does.
    pub async fn issue_switch(&self, switch: &Switch, done: &str) -> Result<(Applied, OrderResult)> {
        let deployment = switch.clone().issue(clock::now()).map_err(anyhow::Error::msg)?;
        let applied = self.publish(routes::APPLY, &deployment).await?;
        let place = switch.host.as_ref().map(|host| format!(", on {host}")).unwrap_or_default();
        let mut result = OrderResult::new(Fate::Made, format!("{done}{place}."));
        let untold = applied.pending.iter().map(|(host, why)| format!("{host} will hear of this when it can: {why}"));
        result.warnings.extend(untold);
        Ok((applied, result))
    }

    pub async fn silence(&self, silence: Silence) -> Result<(Switch, Applied, OrderResult)> {
        let Silence { gauge, rule, host, key, reason, lasts } = silence;
        ensure!(
            lasts.is_none_or(|lasts| lasts <= limits::LONGEST_SILENCE),
            "a silence lasts at most {}: for longer, give the rule `shadow = true`",
            limits::LONGEST_SILENCE
        );
        let status = self
            .checked_gauge(&gauge, rule.as_ref(), host.as_ref(), "rule", |here| here.rules.keys().collect())
            .await?;
        let until = lasts.map(|lasts| clock::now() + lasts);
        let reason = reason.map(|reason| clip(&reason, limits::INCIDENT_TEXT_BYTES));
        let mut switch =
            Switch { gauge, part: rule, host, key, until: Some(until.unwrap_or_default()), active: None, reason };
        if let Some(host) = host_meant(&switch, &status) {
            switch.host = Some(host);
            switch.key = None;
        }
        let (done, warning) = match until {
            Some(until) => {
                let key = join(switch.key.iter().map(|key| format!(", for the key `{key}`")), "");
                (format!("Silenced until {until}{key}"), unmatched(&switch, &status))
            }
            None => {
                let exists = status.silences.iter().any(|it| it.name() == switch.name());
                ensure!(exists, "there is no such silence: `wvm gauges` lists them");
                ("Lifted the silence".into(), None)
            }
        };
        let (applied, result) = self.issue_switch(&switch, &done).await?;
        Ok((switch, applied, result.warning(warning)))
    }
}
