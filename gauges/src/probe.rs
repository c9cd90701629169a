//! A gauge's `[[probe]]`, and the events that its output stands for.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_jacket::{Expression, Vocabulary};
use wvm_types::{Digest, Event, Name, Object, Problems, Several, Span, is_default, limits, text::clip, to_json};
use wvm_worklet::{Action, ActionSpec};

use crate::{Nature, Packager, Signal, stage::Stage};

const DEFAULT_PERIOD: Span = Span::seconds(10);
const DEFAULT_TIMEOUT: Span = Span::minutes(1);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ProbeSpec {
    pub id: Name,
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
    #[serde(skip_serializing_if = "is_default")]
    active: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    parse: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    schema: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    key: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    emits: Several<String>,
}

#[derive(Debug)]
pub struct Probe {
    pub id: Name,
    /// The name of its state, which changes with what it calls or runs.
    pub part: String,
    pub action: Action,
    pub every: Span,
    pub timeout: Span,
    /// Whether it runs unless it is told otherwise.
    pub is_active: bool,
    /// The types of the events that it may raise, besides its samples.
    pub emits: Vec<String>,
    pub follows_a_file: bool,
    pub(crate) parser: Option<Arc<Stage>>,
    /// The `dataschema` of its events, and what makes their payloads of lines.
    pub schema: Option<String>,
    pub packager: Option<Packager>,
    key: Option<Expression>,
}

impl ProbeSpec {
    pub fn compile(&self, path: &str, problems: &mut Problems) -> Option<Probe> {
        let at = |key: &str| format!("{path}/{key}");
        for (key, span) in [("every", self.every), ("timeout", self.timeout)] {
            if span.is_some_and(|span| span < limits::SHORTEST_PERIOD) {
                problems.add(at(key), format!("`{key}` is at least {}", limits::SHORTEST_PERIOD));
            }
        }
        let calls = |operation: &str| self.call.as_ref().is_some_and(|call| call.starts_with(operation));
        if self.parse.is_some() && self.call.is_some() && !calls("files.follow:") {
            problems.add(at("parse"), "`parse` is for lines, as `files.follow` gives them");
        }
        if self.call.is_some() && !self.emits.is_empty() {
            problems.add(at("emits"), "a `call` raises no events but its samples: remove `emits`");
        }
        let key = self.key.as_deref().or(calls("http.scrape:").then_some("event.data.labels"));
        let key = key
            .and_then(|key| problems.take(at("key"), Expression::parse(key, &Vocabulary::default().with(&["event"]))));
        let (call, run, needs, with) = (self.call.clone(), self.run.clone(), self.needs.clone(), self.with.clone());
        let known = (&Vocabulary::default(), &Vocabulary::default().with(&["host", "now"]));
        let (for_schema, for_graph) = match &self.parse {
            Some(parse) if self.schema.is_some() || parse == "xml" => (Some(parse), None),
            parse => (None, parse.as_ref()),
        };
        Some(Probe {
            id: self.id.clone(),
            part: format!("probe/{}/{}", self.id, Digest::of(&to_json(&(&call, &run, &needs))).short()),
            parser: for_graph.and_then(|parse| problems.take(at("parse"), Stage::parser(parse))).map(Arc::new),
            packager: for_schema.and_then(|parse| problems.take(at("parse"), Packager::new(parse))),
            schema: self.schema.clone(),
            action: ActionSpec { call, run, needs, with }.compile("probe", known, path, problems)?,
            every: self.every.unwrap_or(DEFAULT_PERIOD),
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            is_active: self.active.unwrap_or(true),
            emits: self.emits.to_vec(),
            follows_a_file: calls("files.follow:"),
            key,
        })
    }
}

impl Probe {
    /// Whether any of its events can be a sample.
    pub(crate) fn samples(&self) -> bool {
        self.key.is_some() || !self.follows_a_file
    }

    /// A list is one occurrence for each item, or with a `key` one sample for each. `event` wraps an item.
    pub fn events(&self, output: Value, event: impl Fn(Value) -> Event) -> Result<(Vec<Event>, Nature), String> {
        let is_sample = self.key.is_some() || !output.is_array() && !self.follows_a_file;
        let items = match output {
            Value::Array(items) => items,
            Value::Null => Vec::new(),
            item => vec![item],
        };
        if items.len() > limits::PROBE_EVENTS {
            return Err(format!("it gave more than the limit of {} events at once", limits::PROBE_EVENTS));
        }
        let events = items.into_iter().map(|data| fit(event(data))).collect::<Result<_, _>>()?;
        Ok((events, if is_sample { Nature::Sample } else { Nature::Occurrence }))
    }

    pub fn signals(&self, (events, nature): (Vec<Event>, Nature)) -> Result<Vec<Signal>, String> {
        let signal = |event: Event| {
            let (time, signal) = (event.time, Signal::new(event, nature));
            let key = self.key.as_ref().map(|key| signal.key(Some(key), time).map(Arc::from)).transpose()?;
            Ok(Signal { key, ..signal })
        };
        events.into_iter().map(signal).collect()
    }
}

/// A check of a long page must not be blind for the sake of its body.
fn fit(mut event: Event) -> Result<Event, String> {
    if event.check().is_err() {
        for field in event.data.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()) {
            *field = field.as_str().map(|text| clip(text, limits::LINE_BYTES).into()).unwrap_or_else(|| field.take());
        }
        event.check()?;
    }
    Ok(event)
}
