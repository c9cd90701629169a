//! `events`: the types of event that take a grant to publish or to subscribe to. All others are open to every operator.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use wvm_types::{Capability, Fault, Name, Pattern};

use crate::{Adapter, Prepared, failed};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Topics {
    topics: BTreeMap<Name, Pattern>,
}

impl Topics {
    /// The capabilities that `publish` or `subscribe` takes for a type.
    pub fn needs(&self, operation: &str, kind: &str) -> impl Iterator<Item = Capability> {
        let matching = self.topics.iter().filter(move |(_, types)| types.matches(kind));
        matching.filter_map(move |(name, _)| format!("events.{operation}:{name}").parse().ok())
    }
}

impl Adapter for Topics {
    fn prepare(&self, call: &Capability, _: Value) -> Result<Prepared, Fault> {
        Err(failed(format!("`{call}` is for grants: raise an event with `std#emit`, or wait for one with `wake`")))
    }

    fn resources(&self) -> Vec<&Name> {
        self.topics.keys().collect()
    }
}
