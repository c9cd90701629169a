//! What a host knows when it takes a decision.

use std::sync::Arc;

use serde_json::Value;
use wvm_types::{Capability, Identity, Incarnation, Name, Query, RunId, Selector, Signed, Signer, Time};

use crate::{Entry, Run, Verifier};

pub trait World {
    fn now(&self) -> Time;

    /// This host.
    fn signer(&self) -> &Signer;

    /// Signs an entry of a trail.
    fn sign_entry(&self, entry: &Entry) -> Signed {
        self.signer().sign(entry)
    }

    /// The value of `host` in conditions. Only asked for when one reads it.
    fn facts(&self) -> Value;

    /// The known members that match, this host included, in the order of their names.
    fn members(&self, selector: &Selector) -> Vec<Candidate>;

    /// The hosts of all that a query finds in the name tree, or why there are none.
    fn locate(&self, query: &Query) -> Result<Vec<Name>, String>;

    fn incarnation_of(&self, host: &Name) -> Option<Incarnation> {
        self.members(&Selector::Host(host.clone())).pop()?.incarnation
    }

    /// Whether a host is a member that matches.
    fn has(&self, host: &Name, selector: &Selector) -> bool {
        self.members(&Selector::Host(host.clone())).iter().any(|member| selector.matches(&member.identity))
    }
}

pub struct Candidate {
    pub dials_out: bool,
    pub identity: Arc<Identity>,
    /// Whether it is up, and not being drained.
    pub is_available: bool,
    pub is_up: bool,
    /// The worklets that it wants to see.
    pub interest: Arc<[Name]>,
    /// A host of release 0.1 has none.
    pub incarnation: Option<Incarnation>,
}

/// What else a host must know to hold a run.
pub trait Site: World {
    fn verifier(&self) -> &Verifier;

    /// When the daemon started.
    fn started(&self) -> Time;

    /// Whether a run could be sent to `host` at once. A wrong answer costs time, and never safety.
    fn is_linked(&self, host: &Name) -> bool;

    /// The keys and bodies of a topic's [topic records](crate::topics) whose keys start with `prefix`, in the order of the keys.
    fn topic_records(&self, topic: &str, prefix: &str) -> Vec<(String, Vec<u8>)>;

    /// Those of them that were put after `position`, each with its own position and in that order.
    fn topic_records_after(&self, topic: &str, prefix: &str, position: i64) -> Vec<(i64, String, Vec<u8>)>;

    /// The first of those in the order of the keys.
    fn first_topic_record(&self, topic: &str, prefix: &str) -> Option<(String, Vec<u8>)> {
        self.topic_records(topic, prefix).into_iter().next()
    }

    /// Whether a resident is in this host's custody.
    fn has_resident(&self, _id: RunId) -> bool {
        true
    }

    /// One of the events of a type that have come to this host since a time, with its position among all events.
    fn event(&self, kind: &str, since: Time, which: Which) -> Option<(i64, Value)>;

    /// Refuses an operator whom this host does not grant this.
    fn permits(&self, _operator: &Identity, _right: &Capability) -> Result<(), String> {
        Ok(())
    }

    /// Refuses an operator who may not subscribe to events of this type here.
    fn may_read(&self, reader: &Identity, kind: &str) -> Result<(), String>;

    /// Why this host lets no junction with these rights start until further notice, if that is so.
    fn freeze(&self, _needs: &[Capability]) -> Option<String> {
        None
    }

    /// Whether the operator who signed a run, or the host that launched it from a template, has been revoked.
    fn is_revoked(&self, _run: &Run) -> bool {
        false
    }

    /// The first moment from now on at which this host lets a junction with these rights start, if there is one.
    fn opening(&self, needs: &[Capability]) -> Option<Time>;
}

#[derive(Clone, Copy)]
pub enum Which {
    Latest,
    FirstAfter(i64),
}
