//! JSON records by key: the worklet's own, and those in a store of the host.

use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{Context, Error, Result};

/// With the name of the store, unless they are the worklet's own.
#[derive(Clone, Copy)]
pub struct Tuples<'a>(pub(crate) &'a Context, pub(crate) Option<&'a str>);

#[derive(Deserialize)]
pub struct Tuple<T> {
    pub key: String,
    pub value: T,
}

#[derive(Deserialize)]
struct Page<T> {
    tuples: Vec<Tuple<T>>,
    truncated: bool,
}

impl<'a> Tuples<'a> {
    fn call<T: DeserializeOwned>(&self, operation: &str, args: Value) -> Result<T> {
        self.0.call(&self.1.map_or(format!("tuples.{operation}"), |store| format!("store.{operation}:{store}")), args)
    }

    pub fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let mut answer: Value = self.call("read", json!({"key": key}))?;
        let value = (answer["found"] == true).then(|| serde_json::from_value(answer["value"].take()));
        value.transpose().map_err(|why| Error::new(format!("tuple {key}: {why}")))
    }

    pub fn put(&self, key: &str, value: impl Serialize) -> Result<()> {
        self.call::<Value>("put", json!({"key": key, "value": serde_json::to_value(value)?})).map(drop)
    }

    /// Says whether there was one.
    pub fn delete(&self, key: &str) -> Result<bool> {
        self.call("delete", json!({"key": key})).map(|answer: Value| answer["deleted"] == 1)
    }

    /// All whose keys start with `prefix` and whose values have these `fields`, in the order of their keys.
    pub fn query<T: DeserializeOwned>(&self, prefix: &str, fields: Value) -> Result<Vec<Tuple<T>>> {
        let mut all: Vec<Tuple<T>> = Vec::new();
        loop {
            let after = all.last().map(|it| &it.key);
            let page: Page<T> =
                self.call("query", json!({"prefix": prefix, "where": fields, "after": after, "limit": 1000}))?;
            all.extend(page.tuples);
            if !page.truncated {
                return Ok(all);
            }
        }
    }

    /// Changes that are made together or not at all.
    pub fn batch(&self) -> Batch<'a> {
        Batch { tuples: *self, expect: Vec::new(), put: Vec::new(), delete: Vec::new() }
    }
}

#[must_use = "call `apply`"]
pub struct Batch<'a> {
    tuples: Tuples<'a>,
    expect: Vec<Value>,
    put: Vec<Value>,
    delete: Vec<String>,
}

impl Batch<'_> {
    /// Only if the key has this value, or with `None` has none.
    pub fn expect(mut self, key: &str, value: Option<Value>) -> Self {
        self.expect.push(json!({"key": key, "value": value}));
        self
    }

    /// With a `ttl`, it expires after that.
    pub fn put(mut self, key: &str, value: Value, ttl: Option<Duration>) -> Self {
        self.put.push(json!({"key": key, "value": value, "ttl": ttl.map(|ttl| format!("{}ms", ttl.as_millis()))}));
        self
    }

    pub fn delete(mut self, key: &str) -> Self {
        self.delete.push(key.to_owned());
        self
    }

    /// Says whether all was as expected, and so whether the changes were made.
    pub fn apply(self) -> Result<bool> {
        let args = json!({"expect": self.expect, "put": self.put, "delete": self.delete});
        self.tuples.call("batch", args).map(|answer: Value| answer["ok"] == true)
    }
}
