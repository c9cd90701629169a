//! `store`: a host's named stores of tuples, which are kept in its journal.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::oneshot;
use wvm_types::{Effect, Fault, Name, Problems, Selector};

use super::tuples::{Batch, Delete, Put, Read, Search, TupleRequest, Written};
use crate::{
    Adapter, Operation, Resource, failed,
    operation::Call,
    work::{WRITE_SETTLES, Work},
};

pub fn adapter() -> Adapter {
    let operations = vec![
        Operation::read("read", perform::<Read>),
        Operation::read("query", perform::<Search>).included_in("read"),
        Operation::right("write", "call `put`, `delete` or `batch`"),
        Operation::change("put", perform::<Put>, |_| Written::deleted(0)).included_in("write"),
        Operation::change("delete", perform::<Delete>, |_| Written::deleted(0)).included_in("write"),
        Operation::change("batch", perform::<Batch>, |_| Written::deleted(0)).included_in("write"),
    ];
    Adapter::new("store", Resource::Name, operations)
        .configured_in("store", |spec| spec.store.0.keys().collect())
        .of_the_daemon()
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Stores(pub BTreeMap<Name, Store>);

#[derive(Clone, Deserialize, JsonSchema)]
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

fn perform<R: TupleRequest>(call: &Call<'_>, request: R) -> Result<Work<R::Answer>, Fault> {
    let effect = if call.adapters.may_change(call.capability) { Effect::Change } else { Effect::Read };
    let (sender, answer) = oneshot::channel();
    let transaction = call.caller.daemon.use_store(
        call.resource_name()?,
        effect,
        Box::new(move |storage, now| request.perform(storage, now).map(|answer| drop(sender.send(answer)))),
    );
    let work = Work::new(async move {
        transaction.await?;
        answer.await.map_err(failed)
    });
    Ok(work.unstoppable(WRITE_SETTLES))
}
