//! Edits to the steps ahead. They need `route.edit` in the step's `needs` and `by = "junction"` under
//! `[reroute]`. They are judged and made when the step succeeds.

use serde::{Serialize, Serializer, de::IgnoredAny};
use serde_json::{Value, json};

use crate::{Context, Result};

pub struct Route<'a>(pub(crate) &'a Context);

impl<'a> Route<'a> {
    /// Runs a spare step after this one.
    pub fn insert(&self, spare: &str) -> Edit<'a> {
        Edit(self.0, json!({"insert": spare}))
    }

    /// Runs a spare step in place of a later one.
    pub fn replace(&self, step: &str, spare: &str) -> Edit<'a> {
        Edit(self.0, json!({"replace": step, "with": spare}))
    }

    pub fn remove(&self, step: &str) -> Edit<'a> {
        Edit(self.0, json!({"remove": step}))
    }

    /// Sets keys of the state of another worklet's run, through [`crate::adapters::Runs::edit`].
    pub fn set(&self, state: Value) -> Edit<'a> {
        Edit(self.0, json!({"set": state}))
    }

    /// Sends a later step to the hosts given to [`Edit::on`].
    pub fn redirect(&self, step: &str) -> Edit<'a> {
        Edit(self.0, json!({"redirect": step}))
    }
}

#[must_use = "call `apply`"]
pub struct Edit<'a>(&'a Context, Value);

impl Serialize for Edit<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.1.serialize(serializer)
    }
}

impl Edit<'_> {
    /// Where the step runs, in place of its own `on`.
    pub fn on(mut self, hosts: impl IntoIterator<Item = impl ToString>) -> Self {
        self.1["on"] = hosts.into_iter().map(|host| host.to_string()).collect();
        self
    }

    /// Inserts it before this step instead, or at the `"end"`.
    pub fn before(mut self, step: &str) -> Self {
        self.1["before"] = step.into();
        self
    }

    pub fn apply(self) -> Result<()> {
        self.0.call::<IgnoredAny>("route.edit", self.1).map(drop)
    }
}
