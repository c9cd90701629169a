//! What a graph asks of the host that it runs on.

use serde_json::Value;
use wvm_types::{Event, Identity, Name, Query, RunId, Time};
use wvm_worklet::Cause;

use crate::{Alias, Crossing, Launch};

pub trait Host {
    fn now(&self) -> Time;

    /// The rows that a part of a gauge had committed.
    fn recall(&self, gauge: &Name, part: &str) -> Vec<(String, Vec<u8>)>;

    fn is_in_flight(&self, run: RunId) -> bool;

    fn is_silenced(&self, gauge: &Name, rule: &Name, key: &str) -> bool;

    /// Refuses an operator who may not subscribe to events of this type here.
    fn may_read(&self, reader: &Identity, kind: &str) -> Result<(), String>;

    fn launch(&mut self, gauge: &Name, launch: &Launch, cause: Cause) -> Result<RunId, String>;

    /// Raises an event for a gauge. It has no `id` yet.
    fn raise(&mut self, gauge: &Name, event: Event) -> Result<(), String>;

    /// The gauge and the id of each probe and stream of this host that a query finds.
    fn find(&self, _query: &Query) -> Vec<(Name, Name)> {
        Vec::new()
    }

    fn bind(&mut self, _gauge: &Name, _alias: Alias) -> Result<(), String> {
        Err("there is no name tree here".into())
    }

    fn send(&mut self, to: &Name, crossing: Crossing);

    /// Gives an event to an operator who follows a stream through this host.
    fn show(&mut self, tap: &str, event: &Value);
}
