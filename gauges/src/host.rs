//! What a graph asks of the host that it runs on.

use serde_json::Value;
use wvm_incidents::IncidentId;
use wvm_types::{Event, Identity, Name, Query, RunId, Span, Time};
use wvm_worklet::Cause;

use crate::{Alias, Case, Crossing, Decision, KeyId, KeyRecord, KeyRecords, Launch, Occasion, Progress, Row};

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

    /// The incident that a run launched on this occasion belongs to. It is opened if the trouble has none yet.
    fn incident(&mut self, _case: Case<'_>, _occasion: Occasion) -> Option<IncidentId> {
        None
    }

    /// Records a decision in the case's incident. The same one may be made for every event.
    fn decide(&mut self, _case: Case<'_>, _decision: Decision) {}

    /// What the rule has done about a lifecycle event on any host, as its firing or as its recovery.
    fn progress(&self, _case: Case<'_>, _is_recovery: bool) -> Progress {
        Progress::Nothing
    }

    /// The member that has this name. If `is_address`, the text may also have a domain or a port, or be its address.
    fn find_host(&self, _text: &str, _is_address: bool) -> Option<Name> {
        None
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
