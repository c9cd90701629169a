//! The adapters that act on the daemon and not on the host, and what they ask of it.

pub mod messages;
pub mod runs;
pub mod tuples;

pub(crate) mod events;
pub(crate) mod names;
pub(crate) mod own;
pub(crate) mod rules;
pub mod store;

use futures_util::future::BoxFuture;
use serde_json::Value;
use wvm_types::{Edit, Effect, Fault, Found, Name, Query, RunId, Time};

use self::{
    messages::{Message, Sent},
    runs::{Amended, Edits, RunPage},
    tuples::TupleStorage,
};

/// Work that has not begun, and begins when it is awaited.
pub type Pending<T> = BoxFuture<'static, Result<T, Fault>>;

/// Something to do to a store's tuples, in one transaction.
pub type Transaction = Box<dyn FnOnce(&mut dyn TupleStorage, Time) -> Result<(), String> + Send>;

/// The daemon, as one step or probe may use it. The grants have been checked before any of these is called.
pub trait Daemon {
    fn now(&self) -> Time;

    fn list_names(&self, query: &Query) -> Result<Vec<Found>, String>;

    fn send_message(&self, message: Message) -> Pending<Sent>;

    /// Gives the run that the rule dispatched, if it dispatches, or else why it did not fire.
    fn launch_rule(
        &self,
        gauge: Name,
        rule: Name,
        data: Value,
    ) -> Result<Pending<Result<Option<RunId>, String>>, Fault>;

    fn use_store(&self, store: Name, effect: Effect, transaction: Transaction) -> Pending<()>;

    fn list_runs(&self, worklet: Name, before: Option<&str>) -> Result<Pending<RunPage>, Fault>;

    fn edit_run(&self, worklet: Name, edits: Edits) -> Result<Pending<Amended>, Fault>;
}

/// What a junction may do to its own attempt. All of it is kept only if the attempt succeeds.
pub trait Attempt {
    fn now(&self) -> Time;

    fn tuples(&mut self) -> &mut dyn TupleStorage;

    fn move_to(&mut self, host: Name) -> Result<(), Fault>;

    fn edit_route(&mut self, edit: Edit) -> Result<(), Fault>;
}
