//! A gauge's file: as written, and checked and compiled.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use wvm_jacket::{Expression, Template, Vocabulary};
use wvm_types::{Name, Object, Problems, Rate, Selector, Span, is_default, limits, text::hint};
use wvm_worklet::{Action, ActionSpec};

use crate::Rule;

const DEFAULT_LIFETIME: Span = Span::days(365);
const DEFAULT_PERIOD: Span = Span::seconds(10);
const DEFAULT_TIMEOUT: Span = Span::minutes(1);
const DEFAULT_BUDGET: Rate = Rate { count: 10, per: Span::minutes(60) };
/// A rule's breaker is this many budgets, unless it says.
const BUDGETS_IN_BREAKER: u32 = 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GaugeSpec {
    #[serde(skip_serializing_if = "is_default")]
    version: Option<u32>,
    name: Name,
    #[serde(skip_serializing_if = "is_default")]
    description: Option<String>,
    on: Selector,
    #[serde(skip_serializing_if = "is_default")]
    expires: Option<Span>,
    #[serde(default)]
    probe: Vec<ProbeSpec>,
    #[serde(default)]
    rule: Vec<RuleSpec>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ProbeSpec {
    id: Name,
    #[serde(skip_serializing_if = "is_default")]
    call: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    run: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    needs: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    with: Object,
    #[serde(skip_serializing_if = "is_default")]
    every: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    timeout: Option<Span>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleSpec {
    id: Name,
    from: String,
    #[serde(skip_serializing_if = "is_default")]
    when: Option<String>,
    #[serde(rename = "for", skip_serializing_if = "is_default")]
    hold: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    key: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    cooldown: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    budget: Option<Rate>,
    #[serde(skip_serializing_if = "is_default")]
    breaker: Option<Rate>,
    dispatch: String,
    #[serde(default, skip_serializing_if = "is_default")]
    params: Object,
}

#[derive(Debug)]
pub struct Gauge {
    pub name: Name,
    pub on: Selector,
    /// How long its templates may be launched.
    pub lifetime: Span,
    pub probes: Vec<Probe>,
    pub rules: Vec<Rule>,
}

#[derive(Debug)]
pub struct Probe {
    pub id: Name,
    pub action: Action,
    pub every: Span,
    pub timeout: Span,
}

/// Where a rule's events come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Probe(Name),
    Alerts,
    Events,
}

impl Gauge {
    /// Compiles what it can and notes each mistake. The gauge is only sound if none was noted.
    pub fn compile(spec: &GaugeSpec, problems: &mut Problems) -> Self {
        problems.check_version(spec.version);
        if !(1..=limits::PROBES_AND_RULES).contains(&(spec.probe.len() + spec.rule.len())) {
            problems.add(
                "name",
                format!("a gauge has from 1 to {} `[[probe]]` and `[[rule]]` tables", limits::PROBES_AND_RULES),
            );
        }
        if spec.expires == Some(Span::ZERO) {
            problems.add("expires", "a gauge that expires at once could never dispatch");
        }
        check_unique("probe", spec.probe.iter().map(|probe| &probe.id), problems);
        check_unique("rule", spec.rule.iter().map(|rule| &rule.id), problems);
        let probes = spec.probe.iter().enumerate().take(limits::PROBES_AND_RULES);
        let probes = probes.filter_map(|(index, probe)| probe.compile(&format!("probe/{index}"), problems)).collect();
        let rules = spec.rule.iter().enumerate().take(limits::PROBES_AND_RULES);
        let rules = rules.filter_map(|(index, rule)| rule.compile(spec, format!("rule/{index}"), problems)).collect();
        let lifetime = spec.expires.unwrap_or(DEFAULT_LIFETIME);
        Self { name: spec.name.clone(), on: spec.on.clone(), lifetime, probes, rules }
    }
}

fn check_unique<'a>(table: &str, ids: impl Iterator<Item = &'a Name>, problems: &mut Problems) {
    let mut seen = HashSet::new();
    for (index, id) in ids.enumerate().filter(|(_, id)| !seen.insert(*id)) {
        problems.add(format!("{table}/{index}/id"), format!("an earlier {table} is also called `{id}`: rename one"));
    }
}

impl ProbeSpec {
    fn compile(&self, path: &str, problems: &mut Problems) -> Option<Probe> {
        if matches!(self.id.as_str(), "alerts" | "events") {
            problems.add(
                format!("{path}/id"),
                format!("`{}` is a built-in source: call the probe something else", self.id),
            );
        }
        for (key, span) in [("every", self.every), ("timeout", self.timeout)] {
            if span.is_some_and(|span| span < limits::SHORTEST_PERIOD) {
                problems.add(format!("{path}/{key}"), format!("`{key}` is at least {}", limits::SHORTEST_PERIOD));
            }
        }
        let (call, run, needs, with) = (self.call.clone(), self.run.clone(), self.needs.clone(), self.with.clone());
        let known = (&Vocabulary::default(), &Vocabulary::default().with(&["host", "now"]));
        Some(Probe {
            id: self.id.clone(),
            action: ActionSpec { call, run, needs, with }.compile("probe", known, path, problems)?,
            every: self.every.unwrap_or(DEFAULT_PERIOD),
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
        })
    }
}

impl RuleSpec {
    fn compile(&self, gauge: &GaugeSpec, path: String, problems: &mut Problems) -> Option<Rule> {
        let probes = || gauge.probe.iter().map(|probe| &probe.id);
        let from = match self.from.as_str() {
            "alerts" => Ok(Origin::Alerts),
            "events" => Ok(Origin::Events),
            other => probes().find(|id| id.as_str() == other).cloned().map(Origin::Probe).ok_or_else(|| {
                format!(
                    "there is no such source: {}",
                    hint(other, probes().map(Name::as_str).chain(["alerts", "events"]))
                )
            }),
        };
        let default_key = if from == Ok(Origin::Alerts) { "event.data.fingerprint" } else { "event.host" };
        let known = Vocabulary::default().with(&["event", "now"]);
        let mut expression =
            |key: &str, source: &str| problems.take(format!("{path}/{key}"), Expression::parse(source, &known));
        let when = expression("when", self.when.as_deref().unwrap_or("true"));
        let key = expression("key", self.key.as_deref().unwrap_or(default_key));
        let (mut fixed, mut open) = (Object::new(), Vec::new());
        for (name, value) in &self.params {
            let at = format!("{path}/params/{name}");
            match problems.take(&at, Template::parse(value, &known)) {
                Some(template) if template.reads_only(&[]) => {
                    let value = problems.take(&at, template.expand(&wvm_jacket::Scope::at(Default::default())));
                    fixed.extend(value.map(|value| (name.clone(), value)));
                }
                template => open.extend(template.map(|template| (name.clone(), template))),
            }
        }
        let budget = self.budget.unwrap_or(DEFAULT_BUDGET);
        let breaker = Rate { count: (budget.count * BUDGETS_IN_BREAKER).min(limits::RATE_COUNT), per: budget.per };
        Some(Rule {
            id: self.id.clone(),
            from: problems.take(format!("{path}/from"), from)?,
            when: when?,
            key: key?,
            hold: self.hold.unwrap_or_default(),
            cooldown: self.cooldown,
            budget,
            breaker: self.breaker.unwrap_or(breaker),
            dispatch: self.dispatch.clone(),
            fixed,
            open,
            path,
        })
    }
}
