//! The operators that remember nothing. Two that read alike are one, so gauges and subscribers can share them.

use std::{fmt, sync::Arc};

use regex::{Regex, RegexBuilder};
use serde_json::{Value, json};
use wvm_jacket::{Expression, Template};
use wvm_types::{Object, Time, limits, text::clip};

use crate::{Nature, Signal};

#[derive(Debug)]
pub(crate) enum Stage {
    /// Adds the fields of `event.data.line` to the data.
    Json,
    Regex(Regex),
    Filter(Expression),
    /// Replaces the data. The first is the template as written.
    Map(Value, Template),
    Retime(Expression),
}

impl Stage {
    /// The value of `parse`.
    pub fn parser(parse: &Value) -> Result<Self, String> {
        match (parse.as_object().filter(|table| table.len() == 1), parse["regex"].as_str()) {
            _ if parse == "json" => Ok(Self::Json),
            (Some(_), Some(pattern)) => {
                let regex =
                    RegexBuilder::new(pattern).size_limit(limits::MIB).build().map_err(|why| why.to_string())?;
                let has_names = regex.capture_names().flatten().next().is_some();
                has_names
                    .then_some(Self::Regex(regex))
                    .ok_or("name each field that it is to give: (?<status>\\d+)".into())
            }
            _ => Err("write \"json\", or { regex = '...' } with a named group for each field".into()),
        }
    }

    /// The only type of event that can pass, if there is one.
    pub fn only_type(&self) -> Option<&str> {
        if let Self::Filter(when) = self { when.demands(&["event", "type"]) } else { None }
    }

    pub fn apply(&self, signal: &Signal, now: Time) -> Result<Option<Signal>, String> {
        let line = || signal.event["data"]["line"].as_str().ok_or("`parse` reads `event.data.line`, and there is none");
        let with_fields = |fields: Object| {
            let mut data = signal.event["data"].clone();
            data.as_object_mut().into_iter().zip([fields]).for_each(|(data, fields)| data.extend(fields));
            ("data", data)
        };
        let (field, value) = match self {
            Self::Filter(when) => return Ok(when.holds(&signal.scope(now))?.then(|| signal.clone())),
            Self::Json => {
                let line = line()?;
                let fields = serde_json::from_str(line.trim_start_matches('\u{feff}'));
                with_fields(fields.map_err(|why| format!("{:?} is not a JSON object: {why}", clip(line, 120)))?)
            }
            Self::Regex(regex) => {
                let Some(found) = regex.captures(line()?) else { return Ok(None) };
                let field = |name: &str| (name.to_owned(), json!(found.name(name).map(|it| it.as_str())));
                with_fields(regex.capture_names().flatten().map(field).collect())
            }
            Self::Map(_, template) => ("data", template.expand(&signal.scope(now))?),
            Self::Retime(time) => {
                let scope = signal.scope(now);
                let value = time.value(&scope)?;
                let time = value.as_str().map_or_else(|| Time::of_log(&value.to_string()), Time::of_log)?;
                ("time", json!(time))
            }
        };
        let kept = signal.event.as_object().into_iter().flatten().filter(|(name, _)| *name != field);
        let event: Object =
            kept.map(|(name, value)| (name.clone(), value.clone())).chain([(field.into(), value)]).collect();
        let event = Value::Object(event);
        limits::check_json("the event", &event, limits::EVENT_BYTES)?;
        // An alert is known by its data, and is a sample of its key once that is replaced.
        let is_remade = matches!(self, Self::Map(..)) && signal.nature == Nature::Alert;
        let (key, nature) = match is_remade {
            true => (Some(signal.key(None, now)?.into()), Nature::Sample),
            false => (signal.key.clone(), signal.nature),
        };
        Ok(Some(Signal { event: Arc::new(event), key, nature, matched: None }))
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Json => f.write_str("parse json"),
            Self::Regex(regex) => write!(f, "parse regex {regex}"),
            Self::Filter(when) => write!(f, "when {when}"),
            Self::Map(written, _) => write!(f, "data {written}"),
            Self::Retime(time) => write!(f, "time {time}"),
        }
    }
}
