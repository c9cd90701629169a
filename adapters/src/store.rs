//! `store`: the settings of a host's stores of tuples. They are in its journal, so the daemon serves the calls.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use wvm_types::{Capability, Fault, Name, Problems, Selector};

use crate::{Adapter, Prepared, failed};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Stores(pub BTreeMap<Name, Store>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Store {
    /// The hosts that may mirror it.
    pub mirrors: Option<Selector>,
    /// The host whose store of this name it is a mirror of.
    pub owner: Option<Name>,
}

impl Stores {
    pub(crate) fn check(&self, problems: &mut Problems) {
        for (name, _) in self.0.iter().filter(|(_, it)| it.mirrors.is_some() && it.owner.is_some()) {
            problems.add(format!("adapters/store/{name}/mirrors"), "a mirror has no mirrors: give those its `owner`");
        }
    }
}

impl Adapter for Stores {
    fn prepare(&self, call: &Capability, _: Value) -> Result<Prepared, Fault> {
        Err(failed(format!("`{call}` is served by a daemon")))
    }

    fn resources(&self) -> Vec<&Name> {
        self.0.keys().collect()
    }
}
