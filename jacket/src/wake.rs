//! A jacket's `wake`: what must happen before a round.

use serde_json::Value;
use wvm_types::{Name, Several, text::hint};

use crate::{Expression, Vocabulary};

/// The type of the event that says a run has ended starts with this, and ends with the worklet's name.
pub const ENDED: &str = "wvm.ended.";
const KEYS: [&str; 4] = ["event", "worklet", "step", "if"];

#[derive(Debug, Default)]
pub struct Wake {
    /// Each round takes one event of any of these types.
    pub events: Vec<String>,
    pub filter: Option<Expression>,
    /// The steps whose residents must have ended.
    pub steps: Vec<String>,
}

impl Wake {
    pub(crate) fn parse(wake: &Value, known: &Vocabulary) -> Result<Self, String> {
        let names = |value: Option<&Value>| {
            let names = value.map_or(Ok(Several::default()), serde::Deserialize::deserialize);
            names.map(|names: Several<String>| names.to_vec()).map_err(|why| why.to_string())
        };
        let parsed = match wake {
            Value::Object(table) => {
                if let Some(key) = table.keys().find(|key| !KEYS.contains(&key.as_str())) {
                    return Err(format!("unknown key `{key}`: {}", hint(key, KEYS)));
                }
                let mut events = names(table.get("event"))?;
                for worklet in names(table.get("worklet"))? {
                    events.push(format!("{ENDED}{}", worklet.parse::<Name>()?));
                }
                let filter = match table.get("if") {
                    Some(Value::String(source)) if !events.is_empty() => Some(Expression::parse(source, known)?),
                    Some(_) => return Err("`if` is a condition in quotes, on an `event` or a `worklet`".into()),
                    None => None,
                };
                Self { events, filter, steps: names(table.get("step"))? }
            }
            _ => Self { events: names(Some(wake))?, ..Self::default() },
        };
        if parsed.events.is_empty() && parsed.steps.is_empty() || parsed.events.iter().any(String::is_empty) {
            return Err("name what to wake on: an event's type, { worklet = \"name\" } or { step = \"id\" }".into());
        }
        Ok(parsed)
    }
}
