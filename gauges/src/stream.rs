//! A gauge's `[[stream]]`: some stages that remember nothing, and then at most one operator that does.

use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_jacket::{Expression, Template, Vocabulary};
use wvm_types::{Name, Object, Problems, Several, Span, is_default};
use wvm_worklet::{Action, ActionSpec};

use crate::{
    Source,
    binder::{Binder, BinderSpec},
    operators::{Design, Recipe, Windowing},
    source::{Reach, Upstream},
    stage::Stage,
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct StreamSpec {
    pub id: Name,
    from: Several<Source>,
    #[serde(skip_serializing_if = "is_default")]
    parse: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    when: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    time: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    data: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    scope: Option<Reach>,
    #[serde(skip_serializing_if = "is_default")]
    key: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    late: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    window: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    every: Option<Span>,
    #[serde(default, skip_serializing_if = "is_default")]
    aggregate: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    changes: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    rise: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    fall: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    run: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    with: Object,
    #[serde(skip_serializing_if = "is_default")]
    bind: Option<BinderSpec>,
}

#[derive(Debug)]
pub struct Stream {
    pub id: Name,
    pub(crate) from: Vec<Source>,
    pub(crate) stages: Vec<Arc<Stage>>,
    /// Where its events are in the end.
    pub(crate) reach: Reach,
    pub(crate) operator: Option<Recipe>,
    pub binder: Option<Arc<Binder>>,
}

impl Stream {
    /// The junction of a custom operator.
    pub fn action(&self) -> Option<&Action> {
        if let Design::Custom(action) = &self.operator.as_ref()?.design { Some(action) } else { None }
    }
}

pub(crate) fn about_an_event() -> Vocabulary {
    Vocabulary::default().with(&["event", "now"])
}

/// Where a part runs, given its `scope` and where its sources are.
pub(crate) fn settle(scope: Option<Reach>, upstream: Reach, path: &str, problems: &mut Problems) -> Reach {
    if (scope, upstream) == (Some(Reach::Host), Reach::Fleet) {
        problems.add(
            format!("{path}/scope"),
            "one of its sources is on the hub, is `lifecycle` or is a /name, so it runs on the hub: remove `scope`",
        );
    }
    scope.unwrap_or(upstream)
}

impl StreamSpec {
    pub fn compile(&self, upstream: &Upstream<'_>, path: &str, problems: &mut Problems) -> Stream {
        let (at, known) = (|key: &str| format!("{path}/{key}"), about_an_event());
        let mut from = self.from.to_vec();
        upstream.resolve(&mut from);
        let reach = settle(self.scope, upstream.check(&from, &at("from"), problems), path, problems);
        let mut expression =
            |key: &str, source: Option<&str>| problems.take(at(key), Expression::parse(source?, &known));
        let whole_fleet = (self.scope == Some(Reach::Fleet) && self.window.is_some()).then_some("'fleet'");
        let key = expression("key", self.key.as_deref().or(whole_fleet));
        let [when, time, changes, rise, fall] = [
            ("when", &self.when),
            ("time", &self.time),
            ("changes", &self.changes),
            ("rise", &self.rise),
            ("fall", &self.fall),
        ]
        .map(|(key, source)| expression(key, source.as_deref()));
        let parser = self.parse.as_ref().and_then(|parse| problems.take(at("parse"), Stage::parser(parse)));
        let map = self
            .data
            .as_ref()
            .and_then(|data| Some(Stage::Map(data.clone(), problems.take(at("data"), Template::parse(data, &known))?)));
        let custom = self.run.as_ref().and_then(|run| {
            let spec = ActionSpec { call: None, run: Some(run.clone()), needs: Vec::new(), with: self.with.clone() };
            spec.compile("", (&Vocabulary::default(), &Vocabulary::default()), path, problems)
        });
        let designs = [
            self.window.map(|length| {
                Design::Window(Arc::new(Windowing::compile((length, self.every), &self.aggregate, path, problems)))
            }),
            changes.map(Design::Changes),
            rise.zip(fall).map(|(rise, fall)| Design::Hysteresis(Box::new([rise, fall]))),
            custom.map(|action| Design::Custom(Box::new(action))),
        ];
        problems.add_if(self.mistakes().map(|(is_wrong, key, why)| (is_wrong, at(key), why)));
        let recipe = |design| Recipe::new(format!("stream/{}", self.id), self, design, (key, self.late));
        Stream {
            id: self.id.clone(),
            binder: self.bind.as_ref().and_then(|bind| bind.compile(&at("bind"), problems)).map(Arc::new),
            from,
            stages: [parser, when.map(Stage::Filter), time.map(Stage::Retime), map]
                .into_iter()
                .flatten()
                .map(Arc::new)
                .collect(),
            operator: designs.into_iter().flatten().next().map(recipe),
            reach,
        }
    }

    /// The keys that contradict each other or would have no effect.
    fn mistakes(&self) -> impl Iterator<Item = (bool, &'static str, &'static str)> {
        let by_key =
            [self.window.is_some(), self.changes.is_some(), self.rise.is_some()].into_iter().filter(|it| *it).count();
        [
            (
                by_key + usize::from(self.run.is_some()) > 1,
                "id",
                "a stream has one of `window`, `changes`, `rise` and `run`: make it two streams",
            ),
            (
                by_key > 0 && self.time.is_some() && self.late.is_none(),
                "time",
                "without `late` the stream goes by when its events arrive: add that",
            ),
            (self.rise.is_some() != self.fall.is_some(), "id", "`rise` and `fall` go together"),
            (
                self.window.is_none() && self.every.is_some(),
                "every",
                "`every` is how often a `window` is reported, and there is none",
            ),
            (self.window.is_none() && !self.aggregate.is_empty(), "aggregate", "say over how long, with `window`"),
            (
                by_key == 0 && self.key.is_some(),
                "key",
                "`key` is for `window`, `changes` and `rise`, and there is none",
            ),
            (
                by_key == 0 && self.late.is_some(),
                "late",
                "`late` is for `window`, `changes` and `rise`, and there is none",
            ),
            (
                self.run.is_none() && !self.with.is_empty(),
                "with",
                "`with` is for the junction of `run`, and there is none",
            ),
            (
                self.with.contains_key("events"),
                "with/events",
                "the junction is given its events under that name: choose another",
            ),
        ]
        .into_iter()
    }
}
