//! The variables of an expression: which it may name, and their values.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use serde_json::Value;
use wvm_types::{Time, text::hint};

/// The variables that may be named at one place in a file, and their fields where those are known.
#[derive(Clone, Default)]
pub struct Vocabulary(BTreeMap<&'static str, Option<Fields>>);

/// A shared list, of which only the first so many may be named.
type Fields = (Arc<[String]>, usize);

impl Vocabulary {
    /// Adds variables whose fields are only known at run time.
    pub fn with(mut self, names: &[&'static str]) -> Self {
        self.0.extend(names.iter().map(|name| (*name, None)));
        self
    }

    /// Adds a variable that has exactly these fields.
    pub fn with_fields(self, name: &'static str, fields: impl IntoIterator<Item = impl ToString>) -> Self {
        let fields: Arc<[String]> = fields.into_iter().map(|field| field.to_string()).collect();
        self.with_first(name, &fields, fields.len())
    }

    /// Adds a variable that has the first `count` of these fields.
    pub fn with_first(mut self, name: &'static str, fields: &Arc<[String]>, count: usize) -> Self {
        self.0.insert(name, Some((fields.clone(), count.min(fields.len()))));
        self
    }

    pub(crate) fn check(&self, path: &[String]) -> Result<(), String> {
        let Some((root, rest)) = path.split_first() else { return Ok(()) };
        match (self.0.get(root.as_str()), rest.first()) {
            (None, _) => Err(format!("`{root}` is not known here: {}", hint(root, self.0.keys()))),
            (Some(Some((fields, count))), Some(field)) if !fields[..*count].contains(field) => {
                Err(format!("`{root}.{field}` is not known here: {}", hint(field, &fields[..*count])))
            }
            _ => Ok(()),
        }
    }
}

/// The values of the variables for one evaluation.
#[derive(Clone)]
pub struct Scope<'a> {
    now: Time,
    values: Vec<(&'a str, &'a Value)>,
}

impl<'a> Scope<'a> {
    pub fn at(now: Time) -> Self {
        Self { now, values: Vec::new() }
    }

    /// Sets a variable, over any earlier value.
    pub fn with(mut self, name: &'a str, value: &'a Value) -> Self {
        self.values.push((name, value));
        self
    }

    pub(crate) fn value(&self, name: &str) -> Option<&'a Value> {
        self.values.iter().rfind(|(known, _)| *known == name).map(|(_, value)| *value)
    }

    /// The variable `root` for CEL. With `fields`, only those are converted: the rest may be large.
    pub(crate) fn get(&self, root: &str, fields: Option<&[&str]>) -> Option<cel::Value> {
        if root == "now" {
            let now = chrono::DateTime::from_timestamp_millis(self.now.as_millis())?;
            return Some(cel::Value::Timestamp(now.fixed_offset()));
        }
        let value = self.value(root)?;
        Some(match (value, fields) {
            (Value::Object(all), Some(fields)) => map(fields.iter().filter_map(|field| all.get_key_value(*field))),
            _ => to_cel(value),
        })
    }
}

fn map<'a>(fields: impl Iterator<Item = (&'a String, &'a Value)>) -> cel::Value {
    fields.map(|(key, value)| (key.clone(), to_cel(value))).collect::<HashMap<_, _>>().into()
}

/// The library's own conversion makes positive numbers unsigned, so that `count + 1` fails.
fn to_cel(value: &Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(truth) => cel::Value::Bool(*truth),
        Value::Number(number) => (number.as_i64().map(cel::Value::Int))
            .or(number.as_u64().map(cel::Value::UInt))
            .unwrap_or(cel::Value::Float(number.as_f64().unwrap_or(f64::NAN))),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(to_cel).collect::<Vec<_>>().into(),
        Value::Object(fields) => map(fields.iter()),
    }
}
