//! `tuples`: JSON records by key. The requests are the same for a worklet's own tuples and for a host's store.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_types::{Fault, Object, Span, Time, is_default, limits, text::clip, to_json};

use super::Attempt;
use crate::{
    Adapter, Operation, Resource,
    operation::{Arguments, Output},
};

const DEFAULT_PAGE: usize = 100;

pub(crate) fn adapter() -> Adapter {
    let operations = [
        Operation::on_attempt("read", apply::<Read>),
        Operation::on_attempt("query", apply::<Search>),
        Operation::on_attempt("put", apply::<Put>),
        Operation::on_attempt("delete", apply::<Delete>),
        Operation::on_attempt("batch", apply::<Batch>),
    ];
    // A junction's tuples are its own, as its state is.
    Adapter::new("tuples", Resource::None, operations.map(Operation::without_a_need).into()).of_the_daemon()
}

fn apply<R: TupleRequest>(attempt: &mut dyn Attempt, request: R) -> Result<R::Answer, Fault> {
    let now = attempt.now();
    request.perform(attempt.tuples(), now).map_err(Fault::Failed)
}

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
pub trait TupleStorage {
    fn get(&mut self, key: &str) -> Result<Option<Tuple>, String>;

    /// After an error, none of the operation's changes may be kept.
    fn set(&mut self, key: &str, tuple: Option<Tuple>) -> Result<(), String>;

    /// Visits the keys from this one on, in order, until `visit` gives false.
    fn scan(&mut self, from: &str, visit: &mut dyn FnMut(&str, &Tuple) -> bool) -> Result<(), String>;
}

pub(super) trait TupleRequest: Arguments + Send {
    type Answer: Output;

    fn perform(self, storage: &mut dyn TupleStorage, now: Time) -> Result<Self::Answer, String>;
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Read {
    key: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Lookup {
    found: bool,
    value: Value,
    expires: Option<Time>,
}

impl TupleRequest for Read {
    type Answer = Lookup;

    fn perform(self, storage: &mut dyn TupleStorage, now: Time) -> Result<Lookup, String> {
        Ok(match storage.get(&self.key)?.filter(|it| it.is_live(now)) {
            Some(Tuple { value, expires }) => Lookup { found: true, value, expires },
            None => Lookup { found: false, value: Value::Null, expires: None },
        })
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Search {
    prefix: String,
    /// The fields that a value must have.
    #[serde(rename = "where")]
    fields: Object,
    after: Option<String>,
    limit: Option<NonZeroUsize>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Page {
    tuples: Vec<KeyedTuple>,
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct KeyedTuple {
    key: String,
    value: Value,
    expires: Option<Time>,
}

impl TupleRequest for Search {
    type Answer = Page;

    fn perform(self, storage: &mut dyn TupleStorage, now: Time) -> Result<Page, String> {
        let mut page = Page { tuples: Vec::new(), truncated: false };
        let mut bytes = 0;
        let most = self.limit.map_or(DEFAULT_PAGE, NonZeroUsize::get).min(limits::PAGE);
        let fits =
            |tuple: &Tuple| tuple.is_live(now) && self.fields.iter().all(|(name, value)| tuple.value[name] == *value);
        storage.scan(self.after.as_deref().unwrap_or_default().max(&self.prefix), &mut |key, tuple| {
            if key.starts_with(&self.prefix) && self.after.as_deref() != Some(key) && fits(tuple) {
                bytes += key.len() + to_json(tuple).len();
                page.truncated = page.tuples.len() == most || bytes > limits::FILE_READ_BYTES;
                if !page.truncated {
                    page.tuples.push(KeyedTuple {
                        key: key.into(),
                        value: tuple.value.clone(),
                        expires: tuple.expires,
                    });
                }
            }
            key.starts_with(&self.prefix) && !page.truncated
        })?;
        Ok(page)
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Written {
    ok: bool,
    deleted: usize,
    /// Which expectation was not met.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Written {
    pub(super) fn deleted(deleted: usize) -> Self {
        Self { ok: true, deleted, error: None }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Put {
    key: String,
    value: Value,
    ttl: Option<Span>,
}

impl TupleRequest for Put {
    type Answer = Written;

    fn perform(self, storage: &mut dyn TupleStorage, now: Time) -> Result<Written, String> {
        Batch { put: vec![self], ..Batch::default() }.perform(storage, now)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Delete {
    key: String,
}

impl TupleRequest for Delete {
    type Answer = Written;

    fn perform(self, storage: &mut dyn TupleStorage, now: Time) -> Result<Written, String> {
        Batch { delete: vec![self.key], ..Batch::default() }.perform(storage, now)
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Batch {
    expect: Vec<Expectation>,
    put: Vec<Put>,
    delete: Vec<String>,
}

/// Without `value`, it expects that the key has no tuple.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Expectation {
    key: String,
    value: Option<Value>,
}

impl TupleRequest for Batch {
    type Answer = Written;

    fn perform(self, storage: &mut dyn TupleStorage, now: Time) -> Result<Written, String> {
        for Put { key, value, .. } in &self.put {
            if !(1..=limits::KEY_BYTES).contains(&key.len()) {
                return Err(format!("{:?} is no key: one has from 1 to {} bytes", clip(key, 80), limits::KEY_BYTES));
            }
            // It will be read inside an answer or an event.
            limits::check_json("a tuple", &json!([[[value]]]), limits::TUPLE_BYTES)?;
        }
        for Expectation { key, value } in self.expect {
            if storage.get(&key)?.filter(|it| it.is_live(now)).map(|it| it.value).filter(|it| !it.is_null()) != value {
                let error = format!("{:?} is not as expected, so nothing was changed", clip(&key, 80));
                return Ok(Written { ok: false, deleted: 0, error: Some(error) });
            }
        }
        let mut deleted = 0;
        for key in self.delete {
            if let Some(tuple) = storage.get(&key)? {
                deleted += usize::from(tuple.is_live(now));
                storage.set(&key, None)?;
            }
        }
        for Put { key, value, ttl } in self.put {
            storage.set(&key, Some(Tuple { value, expires: ttl.map(|ttl| now + ttl) }))?;
        }
        Ok(Written::deleted(deleted))
    }
}
