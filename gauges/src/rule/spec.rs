//! A gauge's `[[rule]]` as it is written, and its checks.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_incidents::lifecycle;
use wvm_jacket::{Expression, Template, Vocabulary};
use wvm_types::{Name, Object, Problems, Rate, Several, Short, Span, is_default, limits, text::hint};

use super::{
    Occasion, Rule,
    actions::{ActionsSpec, EmitSpec, Focus},
    notice::NotifySpec,
};
use crate::{
    Probe, Source,
    operators::{Alternative, Design, Recipe, Step},
    source::{Reach, Upstream},
    stage::Stage,
    stream::{about_an_event, settle},
};

const DEFAULT_BUDGET: Rate = Rate { count: 10, per: Span::minutes(60) };
/// A rule's breaker is this many budgets, unless it says.
const BUDGETS_IN_BREAKER: u32 = 10;
const DEFAULT_CHAIN: u8 = 4;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RuleSpec {
    pub id: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    from: Several<Source>,
    #[serde(skip_serializing_if = "is_default")]
    scope: Option<Reach>,
    #[serde(skip_serializing_if = "is_default")]
    when: Option<String>,
    #[serde(rename = "for", skip_serializing_if = "is_default")]
    hold: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    key: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    summary: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    count: Option<usize>,
    #[serde(skip_serializing_if = "is_default")]
    within: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    sequence: Vec<StepSpec>,
    #[serde(skip_serializing_if = "is_default")]
    missing: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    expect: Option<Several<String>>,
    #[serde(skip_serializing_if = "is_default")]
    late: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    cooldown: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    budget: Option<Rate>,
    #[serde(skip_serializing_if = "is_default")]
    breaker: Option<Rate>,
    #[serde(skip_serializing_if = "is_default")]
    max_chain: Option<u8>,
    #[serde(default, skip_serializing_if = "is_default")]
    shadow: bool,
    #[serde(skip_serializing_if = "is_default")]
    dispatch: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    params: Object,
    #[serde(skip_serializing_if = "is_default")]
    emit: Option<Short<EmitSpec>>,
    #[serde(skip_serializing_if = "is_default")]
    notify: Option<Short<NotifySpec>>,
    #[serde(skip_serializing_if = "is_default")]
    focus: Option<Focus>,
    #[serde(skip_serializing_if = "is_default")]
    on_recovery: Option<ActionsSpec>,
    #[serde(skip_serializing_if = "is_default")]
    on_exhausted: Option<ActionsSpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct StepSpec {
    #[serde(skip_serializing_if = "is_default")]
    from: Several<Source>,
    #[serde(skip_serializing_if = "is_default")]
    when: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    key: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    any: Vec<StepSpec>,
    #[serde(skip_serializing_if = "is_default")]
    absent: bool,
    #[serde(skip_serializing_if = "is_default")]
    within: Option<Span>,
}

fn expression(source: Option<&str>, known: &Vocabulary, path: String, problems: &mut Problems) -> Option<Expression> {
    problems.take(path, Expression::parse(source?, known))
}

/// A slip in the type of an event would leave a team without its notices, and nothing would show that.
fn check_lifecycle_types(when: &str) -> Result<(), String> {
    let texts = when.split(['\'', '"']).skip(1).step_by(2);
    let is_unknown = |text: &&str| {
        text.starts_with("wvm.")
            && !text.contains(['*', '(', '['])
            && !lifecycle::TYPES.iter().any(|it| it.starts_with(text))
    };
    match texts.into_iter().find(is_unknown) {
        Some(kind) => Err(format!("`lifecycle` has no event of type `{kind}`: {}", hint(kind, lifecycle::TYPES))),
        None => Ok(()),
    }
}

impl RuleSpec {
    pub fn compile(
        &self,
        (upstream, probes): (&Upstream<'_>, &[Probe]),
        path: String,
        problems: &mut Problems,
    ) -> Rule {
        let (at, known) = (|key: &str| format!("{path}/{key}"), about_an_event());
        self.mistakes().for_each(|(key, why)| problems.add(at(key), why));
        let (mut from, is_called) = (self.from.to_vec(), self.from[..] == [Source::Junctions]);
        let steps = self.steps(&mut from, &path, problems);
        upstream.resolve(&mut from);
        if from == [Source::Lifecycle] {
            problems.take(at("when"), check_lifecycle_types(self.when.as_deref().unwrap_or_default()));
        }
        let sourced = if is_called { Reach::Host } else { upstream.check(&from, &at("from"), problems) };
        let reach = settle(self.scope, sourced, &path, problems);
        let when = expression(self.when.as_deref(), &known, at("when"), problems);
        // What a name stands for is one thing, on whichever host.
        let name =
            from.iter().find(|it| matches!(it, Source::Named(_)) && self.missing.is_some() && self.key.is_none());
        let (name, literal) = (name.map(Source::to_string), name.map(|name| format!("'{name}'")));
        let key = expression(self.key.as_deref().or(literal.as_deref()), &known, at("key"), problems);
        let has_constant_key = key.as_ref().is_some_and(|key| !key.reads(&["event"]));
        let sifts_with = when.clone().filter(|_| self.sequence.is_empty());
        let expected = self.expect.as_ref().map(|keys| keys.to_vec()).or(key.as_ref().map(|_| Vec::from_iter(name)));
        let design = (self.missing.map(|period| Design::Heartbeat(period, expected)))
            .or(self.count.map(|count| Design::Burst(count, self.within.unwrap_or_default())))
            .or((!steps.is_empty()).then(|| Design::Sequence(steps.into())));
        // With a pattern, `when` and `key` are about the events that go into it.
        let (filter, pattern, when, key) = match design {
            None => (None, None, when, key),
            Some(design) => {
                let definition = (
                    &self.from,
                    &self.when,
                    &self.key,
                    self.count,
                    self.within,
                    &self.sequence,
                    self.missing,
                    &self.expect,
                    self.late,
                );
                let missing = expression(self.missing.map(|_| "event.data.missing"), &known, at("missing"), problems);
                (
                    when,
                    Some(Recipe::new(format!("pattern/{}", self.id), &definition, design, (key, self.late))),
                    missing,
                    None,
                )
            }
        };
        let matched: &[&str] = if self.count.is_some() || !self.sequence.is_empty() { &["events"] } else { &[] };
        let context = (&known.with(&["key"]).with(matched), (reach == Reach::Host).then_some(probes));
        let Self { dispatch, params, emit, notify, focus, .. } = self.clone();
        let actions = ActionsSpec { dispatch, params, emit, notify, focus }.compile(
            (&self.id, Occasion::Fired),
            context,
            &path,
            problems,
        );
        let summary = self.summary.as_deref().map(|summary| Template::parse(&summary.into(), context.0));
        let summary = summary.and_then(|parsed| problems.take(at("summary"), parsed));
        let on_recovery = self.on_recovery.clone().or_else(|| self.resolution(&from).filter(|_| pattern.is_none()));
        let mut also = |spec: &Option<ActionsSpec>, key: &str, occasion| {
            spec.as_ref().map(|spec| spec.compile((&self.id, occasion), context, &at(key), problems))
        };
        let budget = self.budget.unwrap_or(DEFAULT_BUDGET);
        let breaker = Rate { count: (budget.count * BUDGETS_IN_BREAKER).min(limits::RATE_COUNT), per: budget.per };
        Rule {
            id: self.id.clone(),
            on_recovery: also(&on_recovery, "on_recovery", Occasion::Recovered),
            on_exhausted: also(&self.on_exhausted, "on_exhausted", Occasion::Exhausted),
            filter: filter.map(|when| Arc::new(Stage::Filter(when))),
            hold: self.hold.unwrap_or_default(),
            cooldown: self.cooldown,
            breaker: self.breaker.unwrap_or(breaker),
            max_chain: self.max_chain.unwrap_or(DEFAULT_CHAIN).into(),
            is_shadow: self.shadow,
            condition: self.describe_condition(),
            summary,
            has_constant_key,
            sifts_with,
            from,
            reach,
            pattern,
            when,
            key,
            budget,
            actions,
        }
    }

    /// A notice of a lifecycle event that has a `format` is followed by its resolution, although the rule does not say so.
    fn resolution(&self, from: &[Source]) -> Option<ActionsSpec> {
        let Short(notify) = self.notify.clone().filter(|it| it.0.format.is_some() && from == [Source::Lifecycle])?;
        Some(ActionsSpec { notify: Some(Short(notify.without_text())), ..ActionsSpec::default() })
    }

    fn describe_condition(&self) -> Option<String> {
        let within = self.within.unwrap_or_default();
        match (self.missing, self.count, &self.when) {
            (Some(period), ..) => Some(format!("no event has come for {period}")),
            (_, Some(count), Some(when)) => Some(format!("`{when}` was true {count} times within {within}")),
            (_, Some(count), None) => Some(format!("{count} events came within {within}")),
            _ if !self.sequence.is_empty() => Some("the events of its sequence came in order".into()),
            (.., when) => when.as_ref().map(|when| format!("`{when}` is true")),
        }
    }

    /// Adds the steps' own sources to `from`.
    fn steps(&self, from: &mut Vec<Source>, path: &str, problems: &mut Problems) -> Vec<Step> {
        let mut steps = Vec::new();
        for (index, step) in self.sequence.iter().enumerate().take(limits::CAUSES) {
            let (path, mut any) = (format!("{path}/sequence/{index}"), Vec::new());
            let later = about_an_event().with(if index == 0 { &[] } else { &["events"] });
            let listed = step.any.iter().enumerate().map(|(place, way)| (format!("{path}/any/{place}"), way));
            for (path, way) in listed.chain(step.any.is_empty().then(|| (path.clone(), step))).take(limits::CAUSES) {
                let sources = [&way.from, &step.from, &self.from].into_iter().find(|sources| !sources.is_empty());
                let sources = problems.take(&path, sources.ok_or("say where its events come from, with `from`"));
                let port = |source: &Source| {
                    from.iter().position(|it| it == source).unwrap_or_else(|| (from.len(), from.push(source.clone())).0)
                };
                any.push(Alternative {
                    ports: sources.into_iter().flat_map(|it| it.iter()).map(port).collect(),
                    when: expression(way.when.as_deref(), &later, format!("{path}/when"), problems),
                    key: expression(
                        way.key.as_deref().or(step.key.as_deref()),
                        &about_an_event(),
                        format!("{path}/key"),
                        problems,
                    ),
                });
            }
            let within = step.within.or(self.within).filter(|within| *within > Span::ZERO);
            let mistakes = [
                (
                    index == 0 && (step.absent || step.within.is_some()),
                    "the first step starts the clock, so it takes no `within` or `absent`. For an event that never comes there is `missing`",
                ),
                (index > 0 && within.is_none(), "say how soon after the step before, with `within`"),
                (!step.any.is_empty() && step.when.is_some(), "give `when` or `any`, not both"),
                (
                    step.any.len() > limits::CAUSES,
                    &format!("it has over {} alternatives: join some with `||`", limits::CAUSES),
                ),
                (
                    step.any.iter().any(|way| way.absent || way.within.is_some() || !way.any.is_empty()),
                    "an alternative takes only `from`, `when` and `key`",
                ),
            ];
            mistakes.iter().filter(|(is_wrong, _)| *is_wrong).for_each(|(_, why)| problems.add(&path, why));
            steps.push(Step { any, is_absence: step.absent, within: within.unwrap_or_default() });
        }
        steps
    }

    /// The keys that are out of range, contradict each other or would have no effect.
    fn mistakes(&self) -> impl Iterator<Item = (&'static str, String)> {
        let is_momentary = self.count.is_some() || !self.sequence.is_empty();
        let patterns = usize::from(self.count.is_some())
            + usize::from(!self.sequence.is_empty())
            + usize::from(self.missing.is_some());
        let is_plain = patterns == 0 && self.hold.is_none() && self.on_recovery.is_none() && self.scope.is_none();
        let check = |is_wrong: bool, key: &'static str, why: &str| is_wrong.then(|| (key, why.to_owned()));
        let (most, steps, shortest) = (limits::BURST, limits::CAUSES, limits::SHORTEST_PERIOD);
        [
            check(patterns > 1, "id", "a rule has one of `count`, `sequence` and `missing`"),
            check(patterns > 0 && self.hold.is_some(), "for", "a pattern has its own time: remove `for`"),
            check(
                is_momentary && self.on_recovery.is_some(),
                "on_recovery",
                "a match is a moment, with nothing to recover from",
            ),
            check(
                self.count.is_some() && self.within.is_none_or(|it| it == Span::ZERO),
                "count",
                "say in how long, with `within`",
            ),
            check(
                self.count.is_some_and(|it| !(2..=most).contains(&it)),
                "count",
                &format!("`count` is from 2 to {most}. For more, use a stream's `window`"),
            ),
            check(
                !is_momentary && self.within.is_some(),
                "within",
                "`within` is for `count` and `sequence`, and there is none",
            ),
            check(
                self.sequence.len() == 1 || self.sequence.len() > steps,
                "sequence",
                &format!("a sequence has from 2 to {steps} steps"),
            ),
            check(
                self.missing.is_some_and(|it| it < shortest),
                "missing",
                &format!("`missing` is at least {shortest}"),
            ),
            check(
                self.missing.is_none() && self.expect.is_some(),
                "expect",
                "`expect` is for `missing`, and there is none",
            ),
            check(
                patterns == 0 && self.late.is_some(),
                "late",
                "`late` is for `count`, `sequence` and `missing`, and there is none",
            ),
            check(self.max_chain == Some(0), "max_chain", "with a `max_chain` of 0 it could never fire"),
            check(
                self.from[..] == [Source::Junctions] && !is_plain,
                "from",
                "a call is answered at once, so this rule takes no pattern, `for`, `scope` or `on_recovery`",
            ),
        ]
        .into_iter()
        .flatten()
    }
}
