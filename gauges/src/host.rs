//! What a graph asks of the host that it runs on.

use serde_json::Value;
use wvm_types::{Event, Identity, Name, Query, RunId, Span, Time};
use wvm_worklet::Cause;

use crate::{Alias, Crossing, KeyId, KeyRecord, KeyRecords, Launch, Row};

/// What has become of a run that a rule launched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunState {
    InFlight,
    /// The host that had it does not answer, and may go on with it.
    InDoubt,
    /// The host that had it has lost it, so it will not go on by itself.
    Lost,
    Ended,
}

impl RunState {
    pub(crate) fn is_in_flight(self) -> bool {
        matches!(self, Self::InFlight | Self::InDoubt)
    }
}

pub trait Host {
    fn now(&self) -> Time;

    /// The rows that a part of a gauge had committed.
    fn recall(&self, gauge: &Name, part: &str) -> Vec<(String, Vec<u8>)>;

    fn run_state(&self, run: RunId) -> RunState;

    /// The fleet's records of a rule's key, if it keeps any.
    fn key_records(&self, _key: KeyId<'_>) -> Option<KeyRecords> {
        None
    }

    /// Has this host's record of a key committed and passed on. A firing counts for nothing after `rest`.
    fn share_key(&mut self, _key: KeyId<'_>, _record: KeyRecord, _rest: Span) {}

    /// The rows of a recent copy of what another hub had of a gauge, if there is one.
    fn hub_copy(&self, _gauge: &Name) -> Vec<Row> {
        Vec::new()
    }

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
