//! The operators that remember nothing. Two that read alike are one, so gauges and subscribers can share them.

use std::{fmt, sync::Arc};

use serde_json::{Value, json};
use wvm_jacket::{Expression, Template};
use wvm_types::{Time, limits, text::clip, to_json};

use crate::{Nature, Packager, Signal};

#[derive(Debug)]
pub(crate) enum Stage {
    /// Adds the fields of `event.data.line` to the data.
    Parse(Packager),
    Filter(Expression),
    /// Replaces the data. The first is the template as written.
    Map(Value, Template),
    Retime(Expression),
}

impl Stage {
    /// The value of `parse`.
    pub fn parser(parse: &Value) -> Result<Self, String> {
        match Packager::new(parse)? {
            Packager::Xml => {
                Err("XML is read where it comes in: give `parse = \"xml\"` to the probe or the listener".into())
            }
            packager => Ok(Self::Parse(packager)),
        }
    }

    /// The only type of event that can pass, if there is one.
    pub fn only_type(&self) -> Option<&str> {
        if let Self::Filter(when) = self { when.demands(&["event", "type"]) } else { None }
    }

    pub fn apply(&self, signal: Signal, now: Time) -> Result<Option<Signal>, String> {
        // An alert is known by its data, and is a sample of its key once that is replaced.
        let is_remade = matches!(self, Self::Map(..)) && signal.nature == Nature::Alert;
        let (key, nature) = match is_remade {
            true => (Some(signal.key(None, now)?.into()), Nature::Sample),
            false => (signal.key.clone(), signal.nature),
        };
        // The event is copied only if another part has it too.
        let mut event = match self {
            Self::Filter(when) => return Ok(when.holds(&signal.scope(now))?.then_some(signal)),
            Self::Parse(packager) => {
                let line = signal.event["data"]["line"].as_str();
                let line = line.ok_or("`parse` reads `event.data.line`, and there is none")?;
                let Some(fields) = packager.fields(line)? else { return Ok(None) };
                let mut event = Arc::unwrap_or_clone(signal.event);
                if let Some(data) = event["data"].as_object_mut() {
                    data.extend(fields);
                }
                event
            }
            Self::Map(_, template) => {
                let data = template.expand(&signal.scope(now))?;
                with_field(signal, "data", data)
            }
            Self::Retime(time) => {
                let scope = signal.scope(now);
                let value = time.value(&scope)?;
                let time = value.as_str().map_or_else(|| Time::of_log(&value.to_string()), Time::of_log)?;
                with_field(signal, "time", json!(time))
            }
        };
        if let Err(why) = limits::check_json("the event", &event, limits::EVENT_BYTES) {
            // The fields say all that the line does, so the line makes room for them.
            let excess = to_json(&event).len().saturating_sub(limits::EVENT_BYTES);
            let line = event.pointer_mut("/data/line").filter(|_| matches!(self, Self::Parse(_)));
            let Some(Value::String(line)) = line else { return Err(why) };
            *line = clip(line, line.len().saturating_sub(excess));
            limits::check_json("the event", &event, limits::EVENT_BYTES)?;
        }
        Ok(Some(Signal { event: Arc::new(event), key, nature, matched: None }))
    }
}

/// A signal's event, with one field replaced.
fn with_field(signal: Signal, field: &str, value: Value) -> Value {
    let mut event = Arc::unwrap_or_clone(signal.event);
    if let Some(fields) = event.as_object_mut() {
        fields.insert(field.into(), value);
    }
    event
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Parse(packager) => write!(f, "parse {packager}"),
            Self::Filter(when) => write!(f, "when {when}"),
            Self::Map(written, _) => write!(f, "data {written}"),
            Self::Retime(time) => write!(f, "time {time}"),
        }
    }
}
