//! Letters: what a host keeps for the runs that are on it or may come. A new one wakes whoever waits on its topic.
//!
//! | Topic | Keys |
//! | --- | --- |
//! | [`run`] | `cancel`, `epoch/N`, `decision/POINT/OPERATOR`, `join/WAVE/HOST`, `recall/WAVE/SENDER`, `amendment/TIME/DIGEST`, `child/ID/EPOCH` |
//! | [`resident`] | `order/TIME`, `woken`, `dismissed`, `end` |
//! | [`awaited`] | Each host that is to be told when a run of that worklet ends |

use wvm_types::{Digest, Name, RunId, Time};

pub const CANCEL: &str = "cancel";
pub const AMENDMENTS: &str = "amendment/";
pub const EPOCHS: &str = "epoch/";
/// Stirred when a host's file is read again.
pub const MAINTENANCE: &str = "maintenance";
/// The start of the topics that [`event`] makes.
pub const EVENT: &str = "event/";

/// The first letter of a topic and key stands.
#[derive(Clone, Debug)]
pub struct Letter {
    pub topic: String,
    pub key: String,
    pub body: Vec<u8>,
    pub keep_until: Time,
}

pub fn run(id: RunId) -> String {
    format!("run/{id}")
}

pub fn resident(id: RunId) -> String {
    format!("resident/{id}")
}

/// Stirred by each event of this type.
pub fn event(kind: &str) -> String {
    format!("{EVENT}{kind}")
}

pub fn awaited(worklet: &Name) -> String {
    format!("awaited/{worklet}")
}

pub fn decisions(point: Digest) -> String {
    format!("decision/{point}/")
}

pub fn joins(wave: Digest) -> String {
    format!("join/{wave}/")
}

/// A clone heeds only the host that it left.
pub fn recall(wave: Digest, sender: &Name) -> String {
    format!("recall/{wave}/{sender}/")
}

pub(crate) fn child(id: RunId) -> String {
    format!("child/{id}/")
}
