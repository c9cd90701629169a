//! The machine under a host: its adapters, behind its grants. A test puts scripted answers in its place.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use wvm_adapters::{Adapters, Caller, Prepared, Store};
use wvm_types::{Capability, Fault, Identity, Name, Query};

pub trait Machine: Send + Sync {
    /// Checks a call against the grants, and then its arguments. Nothing is done until the call is performed.
    fn prepare(&self, caller: Caller<'_>, call: &Capability, args: Value) -> Result<Prepared, Fault>;

    /// Whether `signer` could make a call with some arguments or other.
    fn permits(&self, signer: &Identity, call: &Capability) -> Result<(), Fault>;

    /// Refuses an operator who may not `publish` or `subscribe` to events of this type.
    fn guard(&self, operator: &Identity, operation: &str, kind: &str) -> Result<(), Fault>;

    /// Whether a call that this right covers would be a change.
    fn may_change(&self, need: &Capability) -> bool;

    fn stores(&self) -> &BTreeMap<Name, Store>;

    /// The value of `host` in conditions.
    fn facts(&self) -> Value;

    /// Replaces each of the host's secrets in a value by the secret's name.
    fn blank_secrets(&self, _value: &mut Value) {}

    /// All that the host grants to an operator.
    fn granted_to(&self, _operator: &Identity) -> BTreeSet<String> {
        BTreeSet::new()
    }

    /// The names in each of the tables of its adapters.
    fn defined(&self) -> BTreeMap<String, Vec<Name>> {
        BTreeMap::new()
    }

    /// The hosts that a step's name leads to, if a test has scripted that. Otherwise the name tree says.
    fn locate(&self, _query: &Query) -> Option<Result<Vec<Name>, String>> {
        None
    }
}

impl Machine for Adapters {
    fn prepare(&self, caller: Caller<'_>, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        Adapters::prepare(self, caller, call, args)
    }

    fn permits(&self, signer: &Identity, call: &Capability) -> Result<(), Fault> {
        Adapters::permits(self, signer, call)
    }

    fn guard(&self, operator: &Identity, operation: &str, kind: &str) -> Result<(), Fault> {
        Adapters::guard(self, operator, operation, kind)
    }

    fn may_change(&self, need: &Capability) -> bool {
        Adapters::may_change(self, need)
    }

    fn stores(&self) -> &BTreeMap<Name, Store> {
        Adapters::stores(self)
    }

    fn blank_secrets(&self, value: &mut Value) {
        Adapters::blank_secrets(self, value);
    }

    fn granted_to(&self, operator: &Identity) -> BTreeSet<String> {
        Adapters::granted_to(self, operator)
    }

    fn defined(&self) -> BTreeMap<String, Vec<Name>> {
        Adapters::defined(self)
    }

    fn facts(&self) -> Value {
        self.host_variable()
    }
}
