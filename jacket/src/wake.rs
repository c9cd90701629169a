//! A jacket's `wake`: what must happen before a round.

use serde_json::Value;
use wvm_types::{Name, Several, text::hint};

use crate::{Expression, Vocabulary};

/// The type of the event that says a run has ended starts with this, and ends with the worklet's name.
pub const ENDED: &str = "wvm.ended.";
/// The type of a message, as its resident reads it.
pub const MESSAGE: &str = "wvm.message";
/// That of a tuple starts with this, and ends with the name of its store.
pub const TUPLE: &str = "wvm.tuple/";
const KEYS: [&str; 6] = ["event", "worklet", "step", "message", "tuple", "if"];

#[derive(Clone, Debug, Default)]
pub struct Wake {
    /// Each round takes one event of any of these types.
    pub events: Vec<String>,
    pub filter: Option<Expression>,
    /// The steps whose residents must have ended.
    pub steps: Vec<String>,
}

impl Wake {
    pub fn takes_messages(&self) -> bool {
        self.events.iter().any(|kind| kind == MESSAGE)
    }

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
                match &names(table.get("tuple"))?[..] {
                    [] => {}
                    [store] if events.is_empty() => events.push(format!("{TUPLE}{}", store.parse::<Name>()?)),
                    _ => return Err("`tuple` names one store, and does not go with `event` or `worklet`".into()),
                }
                let filter = match table.get("if") {
                    Some(Value::String(source)) if !events.is_empty() => Some(Expression::parse(source, known)?),
                    Some(_) => {
                        return Err("`if` is a condition in quotes, on an `event`, a `worklet` or a `tuple`".into());
                    }
                    None => None,
                };
                match table.get("message") {
                    Some(Value::Bool(true)) => events.push(MESSAGE.into()),
                    Some(_) => return Err("write `message = true`, or leave it out".into()),
                    None => {}
                }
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
