//! Tuples: JSON records by key. The operations are the same for a worklet's own and for a host's store.

mod own;

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_types::{Object, Span, Time, is_default, limits, text::clip, to_json};

pub use own::{Changes, Load, Own, Pages};

const DEFAULT_PAGE: usize = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Tuple {
    pub value: Value,
    #[serde(default, skip_serializing_if = "is_default")]
    pub expires: Option<Time>,
}

impl Tuple {
    pub fn is_live(&self, now: Time) -> bool {
        self.expires.is_none_or(|expires| now < expires)
    }
}

/// Where tuples are kept. It may give those that have expired.
pub trait Shelf {
    fn get(&mut self, key: &str) -> Result<Option<Tuple>, String>;

    /// After an error, none of the operation's changes may be kept.
    fn set(&mut self, key: &str, tuple: Option<Tuple>) -> Result<(), String>;

    /// Visits the keys from this one on, in order, until `visit` gives false.
    fn scan(&mut self, from: &str, visit: &mut dyn FnMut(&str, &Tuple) -> bool) -> Result<(), String>;
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Operation {
    Read { key: String },
    Query(Search),
    Put(Put),
    Delete { key: String },
    Batch(Batch),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Search {
    prefix: String,
    /// The fields that a value must have.
    #[serde(rename = "where")]
    fields: Object,
    after: Option<String>,
    limit: Option<NonZeroUsize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Put {
    key: String,
    value: Value,
    ttl: Option<Span>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Batch {
    expect: Vec<Expectation>,
    put: Vec<Put>,
    delete: Vec<String>,
}

/// Without `value`, that the key has no tuple.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expectation {
    key: String,
    value: Option<Value>,
}

impl Operation {
    pub fn parse(name: &str, args: Value) -> Result<Self, String> {
        serde_json::from_value(Object::from_iter([(name.to_owned(), args)]).into())
            .map_err(|why| format!("the arguments of `{name}` are wrong: {why}"))
    }

    pub fn perform(self, shelf: &mut dyn Shelf, now: Time) -> Result<Value, String> {
        match self {
            Self::Read { key } => {
                let tuple = shelf.get(&key)?.filter(|it| it.is_live(now));
                Ok(
                    json!({"found": tuple.is_some(), "expires": tuple.as_ref().and_then(|it| it.expires), "value": tuple.map(|it| it.value)}),
                )
            }
            Self::Query(search) => search.perform(shelf, now),
            Self::Put(put) => Batch { put: vec![put], ..Batch::default() }.perform(shelf, now),
            Self::Delete { key } => Batch { delete: vec![key], ..Batch::default() }.perform(shelf, now),
            Self::Batch(batch) => batch.perform(shelf, now),
        }
    }
}

impl Search {
    fn perform(self, shelf: &mut dyn Shelf, now: Time) -> Result<Value, String> {
        let (mut found, mut bytes, mut truncated) = (Vec::new(), 0, false);
        let most = self.limit.map_or(DEFAULT_PAGE, NonZeroUsize::get).min(limits::PAGE);
        let fits =
            |tuple: &Tuple| tuple.is_live(now) && self.fields.iter().all(|(name, value)| tuple.value[name] == *value);
        shelf.scan(self.after.as_deref().unwrap_or_default().max(&self.prefix), &mut |key, tuple| {
            if key.starts_with(&self.prefix) && self.after.as_deref() != Some(key) && fits(tuple) {
                bytes += key.len() + to_json(tuple).len();
                truncated = found.len() == most || bytes > limits::FILE_READ_BYTES;
                found.extend((!truncated).then(|| json!({"key": key, "value": tuple.value, "expires": tuple.expires})));
            }
            key.starts_with(&self.prefix) && !truncated
        })?;
        Ok(json!({"tuples": found, "truncated": truncated}))
    }
}

impl Batch {
    fn perform(self, shelf: &mut dyn Shelf, now: Time) -> Result<Value, String> {
        for Put { key, value, .. } in &self.put {
            if !(1..=limits::KEY_BYTES).contains(&key.len()) {
                return Err(format!("{:?} is no key: one has from 1 to {} bytes", clip(key, 80), limits::KEY_BYTES));
            }
            // It will be read inside an answer or an event.
            limits::check_json("a tuple", &json!([[[value]]]), limits::TUPLE_BYTES)?;
        }
        for Expectation { key, value } in self.expect {
            if shelf.get(&key)?.filter(|it| it.is_live(now)).map(|it| it.value).filter(|it| !it.is_null()) != value {
                return Ok(
                    json!({"ok": false, "error": format!("{:?} is not as expected, so nothing was changed", clip(&key, 80))}),
                );
            }
        }
        let mut deleted = 0;
        for key in self.delete {
            if let Some(tuple) = shelf.get(&key)? {
                deleted += usize::from(tuple.is_live(now));
                shelf.set(&key, None)?;
            }
        }
        for Put { key, value, ttl } in self.put {
            shelf.set(&key, Some(Tuple { value, expires: ttl.map(|ttl| now + ttl) }))?;
        }
        Ok(json!({"ok": true, "deleted": deleted}))
    }
}
