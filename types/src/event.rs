use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Name, Time, limits};

/// A CloudEvent in its JSON form, plus the host it arose on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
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

    /// The attribute that counts how many rules in a row have led to an event.
    pub const CHAIN: &str = "wvmchain";

    pub fn chain(&self) -> u64 {
        self.attributes.get(Self::CHAIN).and_then(Value::as_u64).unwrap_or_default()
    }

    pub fn in_chain(mut self, length: u64) -> Self {
        self.attributes.extend((length > 0).then(|| (Self::CHAIN.into(), length.into())));
        self
    }

    /// A copy without its data.
    pub fn envelope(&self) -> Self {
        let bare =
            Self::new(&self.kind, self.source.clone(), self.id.clone(), self.time, self.host.clone(), Value::Null);
        Self { attributes: self.attributes.clone(), ..bare }
    }

    /// The event as conditions see it.
    pub fn to_value(&self) -> Value {
        self.clone().into_value()
    }

    pub fn into_value(self) -> Value {
        let Self { specversion, id, source, kind, time, host, data, attributes } = self;
        let texts = [
            ("specversion", specversion),
            ("id", id),
            ("source", source),
            ("type", kind),
            ("time", time.to_string()),
            ("host", host.to_string()),
        ];
        let mut fields = crate::Object::new();
        fields.extend(
            attributes
                .into_iter()
                .chain(texts.map(|(name, text)| (name.into(), text.into())))
                .chain([("data".into(), data)]),
        );
        fields.into()
    }

    /// Refuses an event that is incomplete or over a limit.
    pub fn check(&self) -> Result<(), String> {
        for (name, value) in [("id", &self.id), ("source", &self.source), ("type", &self.kind)] {
            if value.is_empty() {
                return Err(format!("the event's `{name}` is empty"));
            }
        }
        let texts = self.specversion.len() + self.id.len() + self.source.len() + self.kind.len();
        let fields = self.attributes.iter().map(|(name, value)| (name.len() + 1, value)).chain([(texts, &self.data)]);
        let most = fields.map(|(name, value)| Some(6 * name + limits::most_bytes(value, limits::JSON_DEPTH - 1)?));
        match most.sum::<Option<usize>>() {
            Some(bytes) if bytes + limits::KIB <= limits::EVENT_BYTES => Ok(()),
            _ => limits::check_json("the event", &self.to_value(), limits::EVENT_BYTES),
        }
    }

    /// The same, for an event from anyone but the daemon, who may not pass it off as the daemon's.
    pub fn check_foreign(&self) -> Result<(), String> {
        Self::check_foreign_type(&self.kind)?;
        self.check()
    }

    pub fn check_foreign_type(kind: &str) -> Result<(), String> {
        match kind {
            "" => Err("the event's `type` is empty".into()),
            _ if kind.starts_with("wvm.") => Err("types that start with `wvm.` are for the daemon's own events".into()),
            _ => Ok(()),
        }
    }
}
