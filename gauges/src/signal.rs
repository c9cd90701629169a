//! An event on its way through the graph.

use std::{borrow::Cow, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_incidents::{IncidentId, lifecycle};
use wvm_jacket::{Expression, Scope};
use wvm_types::{Digest, Event, Name, Time, limits, text::clip};

/// What an event says about time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Nature {
    /// How things stand now. Another will follow.
    Sample,
    /// Trouble that lasts until it is resolved, and may be told of many times.
    Alert,
    /// Something that happened once.
    Occurrence,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Signal {
    /// As expressions see it.
    pub event: Arc<Value>,
    pub nature: Nature,
    /// What it is about, if the operator that made it goes by key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) key: Option<Arc<str>>,
    /// The events that made up a pattern.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) matched: Option<Arc<Value>>,
}

impl Signal {
    pub fn new(event: Event, nature: Nature) -> Self {
        Self { event: Arc::new(event.into_value()), nature, key: None, matched: None }
    }

    /// An event from outside any gauge.
    pub fn arisen(event: Event) -> Self {
        let nature = if event.kind == crate::ingest::ALERT { Nature::Alert } else { Nature::Occurrence };
        Self::new(event, nature)
    }

    /// An event of the source `lifecycle`. Its key is its `subject`.
    pub(crate) fn of_lifecycle(event: Event) -> Self {
        let key = event.attributes.get("subject").and_then(Value::as_str).map(Arc::from);
        Self { key, ..Self::new(event, Nature::Occurrence) }
    }

    pub fn is_lifecycle(&self) -> bool {
        lifecycle::is_lifecycle(self.kind(), self.event["source"].as_str().unwrap_or_default())
    }

    fn lifecycle_attribute(&self, name: &str) -> Option<&str> {
        self.event.get(name)?.as_str().filter(|_| self.is_lifecycle())
    }

    /// The incident that a lifecycle event tells of.
    pub fn incident(&self) -> Option<IncidentId> {
        self.lifecycle_attribute(lifecycle::INCIDENT)?.parse().ok()
    }

    /// The state that a lifecycle event begins.
    pub fn begins(&self) -> Option<&str> {
        self.lifecycle_attribute(lifecycle::BEGINS)
    }

    /// The state that a lifecycle event ends.
    pub fn ends(&self) -> Option<&str> {
        self.lifecycle_attribute(lifecycle::ENDS)
    }

    /// Whether a window, a pattern or the like has made it of other events.
    pub(crate) fn is_derived(&self) -> bool {
        let source = self.event["source"].as_str().unwrap_or_default();
        self.key.is_some() && matches!(source.split('/').nth(3), Some("streams" | "rules"))
    }

    pub fn id(&self) -> &str {
        self.event["id"].as_str().unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.event["type"].as_str().unwrap_or_default()
    }

    pub fn host(&self) -> &str {
        self.event["host"].as_str().unwrap_or_default()
    }

    pub(crate) fn chain(&self) -> u64 {
        self.event[Event::CHAIN].as_u64().unwrap_or_default()
    }

    pub(crate) fn scope(&self, now: Time) -> Scope<'_> {
        let scope = Scope::at(now).with("event", &self.event);
        self.matched.iter().fold(scope, |scope, matched| scope.with("events", matched))
    }

    /// The value of `key`, or without one what the event is about.
    pub(crate) fn key<'a>(&'a self, key: Option<&'a Expression>, now: Time) -> Result<Cow<'a, str>, String> {
        let text = match (key.map(|key| key.value(&self.scope(now))).transpose()?, &self.key) {
            (Some(Cow::Borrowed(Value::String(text))), _) => text.into(),
            (Some(Cow::Owned(Value::String(text))), _) => text.into(),
            // 2.0 is the same key as 2.
            (Some(number), _) if let Some(number) = number.as_f64().filter(|_| number.is_f64()) => {
                number.to_string().into()
            }
            (Some(other), _) => other.to_string().into(),
            (None, Some(key)) => Cow::Borrowed(&**key),
            (None, None) if self.nature == Nature::Alert => {
                self.event["data"]["fingerprint"].as_str().unwrap_or_default().into()
            }
            (None, None) => self.host().into(),
        };
        if text.len() <= limits::KEY_BYTES {
            return Ok(text);
        }
        Ok(format!("{}{}", clip(&text, limits::KEY_BYTES - 64), Digest::of(text.as_bytes())).into())
    }
}

/// Makes the events of one part of a gauge.
#[derive(Clone)]
pub(crate) struct Maker {
    pub kind: String,
    pub source: String,
    pub host: Name,
}

impl Maker {
    pub fn make(&self, key: &str, (time, chain): (Time, u64), nature: Nature, data: Value) -> Signal {
        let id = format!("{}/{}/{key}", self.host, time.as_millis());
        let event = Event::new(&self.kind, self.source.clone(), id, time, self.host.clone(), data).in_chain(chain);
        Signal { key: Some(key.into()), ..Signal::new(event, nature) }
    }
}
