//! A gauge's `[[probe]]`, and the events that its output stands for.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_adapters::{Sampling, catalogue};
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
    /// How its `call` is sampled. One that runs a junction has none.
    pub sampling: Option<Sampling>,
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
        let sampling = self.call.as_deref().and_then(catalogue::operation_of).map(|operation| operation.sampling);
        if self.parse.is_some() && self.call.is_some() && sampling != Some(Sampling::Lines) {
            problems.add(at("parse"), "`parse` is for lines, as `files.follow` gives them");
        }
        if self.call.is_some() && !self.emits.is_empty() {
            problems.add(at("emits"), "a `call` raises no events but its samples: remove `emits`");
        }
        let key = self.key.as_deref().or((sampling == Some(Sampling::Series)).then_some("event.data.labels"));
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
            sampling,
            key,
        })
    }
}

impl Probe {
    pub fn follows_a_file(&self) -> bool {
        self.sampling == Some(Sampling::Lines)
    }

    /// Whether any of its events can be a sample.
    pub(crate) fn samples(&self) -> bool {
        self.key.is_some() || !self.follows_a_file()
    }

    /// A list is one occurrence for each item, or with a `key` one sample for each. `event` wraps an item. An item that
    /// no event can hold is left out, with its reason in `lost`.
    pub fn events(
        &self,
        output: Value,
        event: impl Fn(Value) -> Event,
        lost: &mut Vec<String>,
    ) -> Result<(Vec<Event>, Nature), String> {
        let is_sample = self.key.is_some() || !output.is_array() && !self.follows_a_file();
        let items = match output {
            Value::Array(items) => items,
            Value::Null => Vec::new(),
            item => vec![item],
        };
        if items.len() > limits::PROBE_EVENTS {
            return Err(format!("it gave more than the limit of {} events at once", limits::PROBE_EVENTS));
        }
        let events = self.keep_the_good(items.into_iter().map(|data| fit(event(data))), lost)?;
        Ok((events, if is_sample { Nature::Sample } else { Nature::Occurrence }))
    }

    /// An event whose key cannot be worked out is left out, with its reason in `lost`.
    pub fn signals(
        &self,
        (events, nature): (Vec<Event>, Nature),
        lost: &mut Vec<String>,
    ) -> Result<Vec<Signal>, String> {
        let signal = |event: Event| {
            let (time, signal) = (event.time, Signal::new(event, nature));
            let key = self.key.as_ref().map(|key| signal.key(Some(key), time).map(Arc::from)).transpose()?;
            Ok(Signal { key, ..signal })
        };
        self.keep_the_good(events.into_iter().map(signal), lost)
    }

    /// A sample with nothing good in it is unknown. A log must get past its bad lines, so those are only counted.
    fn keep_the_good<T>(
        &self,
        items: impl Iterator<Item = Result<T, String>>,
        lost: &mut Vec<String>,
    ) -> Result<Vec<T>, String> {
        let mut reasons = Vec::new();
        let good: Vec<T> = items.filter_map(|item| item.map_err(|why| reasons.push(why)).ok()).collect();
        if good.is_empty()
            && !self.follows_a_file()
            && let Some(why) = reasons.pop()
        {
            return Err(why);
        }
        lost.append(&mut reasons);
        Ok(good)
    }
}

/// Shortens the longest texts and lists of an event that is too large, and says so in `truncated`. A check of a long page
/// must not be blind for the sake of its body.
fn fit(mut event: Event) -> Result<Event, String> {
    while let Err(why) = event.check() {
        let excess = to_json(&event).len().saturating_sub(limits::EVENT_BYTES) + 64;
        let Some(fields) = event.data.as_object_mut() else { return Err(why) };
        match fields.values_mut().max_by_key(|field| to_json(field).len()) {
            Some(Value::String(text)) if text.len() > excess.min(limits::KIB) => {
                *text = clip(text, text.len().saturating_sub(excess).max(text.len() / 2));
            }
            Some(Value::Array(items)) if !items.is_empty() => {
                let mut freed = 0;
                while freed < excess
                    && let Some(item) = items.pop()
                {
                    freed += to_json(&item).len();
                }
            }
            _ => return Err(why),
        }
        fields.insert("truncated".into(), true.into());
    }
    Ok(event)
}
