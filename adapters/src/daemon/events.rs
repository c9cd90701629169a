//! `events`: the types of event that take a grant to publish or to subscribe to. All others are open to every operator.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use wvm_types::{Capability, Name, Pattern};

use crate::{Adapter, Operation, Resource};

pub fn adapter() -> Adapter {
    let operations = vec![
        Operation::right("publish", "raise an event with `std#emit`"),
        Operation::right("subscribe", "wait for an event with `wake`"),
    ];
    Adapter::new("events", Resource::Name, operations)
        .configured_in("events.topics", |spec| spec.events.topics.keys().collect())
        .of_the_daemon()
}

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
