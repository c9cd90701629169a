use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Name, Time, limits};

/// A CloudEvent in its JSON form, plus the host it arose on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub specversion: String,
    pub id: String,
    pub source: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub time: Time,
    pub host: Name,
    #[serde(default)]
    pub data: Value,
    /// Optional and extension attributes, such as `subject`.
    #[serde(flatten)]
    pub attributes: BTreeMap<String, Value>,
}

impl Event {
    pub fn new(kind: &str, source: String, id: String, time: Time, host: Name, data: Value) -> Self {
        Self { specversion: "1.0".into(), id, source, kind: kind.into(), time, host, data, attributes: BTreeMap::new() }
    }

    /// The event as conditions see it.
    pub fn to_value(&self) -> Value {
        serde_json::json!(self)
    }

    /// Refuses an event that is incomplete or over a limit.
    pub fn check(&self) -> Result<(), String> {
        for (name, value) in [("id", &self.id), ("source", &self.source), ("type", &self.kind)] {
            if value.is_empty() {
                return Err(format!("the event's `{name}` is empty"));
            }
        }
        limits::check_json("the event", &self.to_value(), limits::EVENT_BYTES)
    }

    /// The same, for an event from anyone but the daemon, who may not pass it off as the daemon's.
    pub fn check_foreign(&self) -> Result<(), String> {
        if self.kind.starts_with("wvm.") {
            return Err("types that start with `wvm.` are for the daemon's own events".into());
        }
        self.check()
    }
}
