//! Notices the members that call this host and cannot be called back, as one behind NAT does.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use wvm_types::Name;

/// How long after its latest call a member is still reported.
const REPORTED: Duration = Duration::from_secs(120);

/// What has happened since a member was last reached.
#[derive(Default)]
struct Unreached {
    latest_call: Option<Instant>,
    /// Its latest call that came between two failures. Any other may be from a host that was stopping or starting.
    call_between_failures: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct OneWayMembers(Mutex<BTreeMap<Name, Unreached>>);

impl OneWayMembers {
    pub fn note_connection(&self, host: &Name, has_connected: bool) {
        let mut hosts = self.0.lock();
        if has_connected {
            hosts.remove(host);
        } else {
            let unreached = hosts.entry(host.clone()).or_default();
            unreached.call_between_failures = unreached.latest_call;
        }
    }

    pub fn note_call(&self, host: &Name) {
        if let Some(unreached) = self.0.lock().get_mut(host) {
            unreached.latest_call = Some(Instant::now());
        }
    }

    /// `listens` says whether a host is still a member that ought to be reached.
    pub fn list(&self, listens: impl Fn(&Name) -> bool) -> Vec<Name> {
        let mut hosts = self.0.lock();
        hosts.retain(|host, _| listens(host));
        let is_recent = |it: &Unreached| it.call_between_failures.is_some_and(|call| call.elapsed() < REPORTED);
        hosts.iter().filter(|(_, it)| is_recent(it)).map(|(host, _)| host.clone()).collect()
    }
}
