//! Topic records: what a host keeps for the runs that are on it or may come. A new one wakes whoever waits on its topic.
//!
//! | Topic | Keys |
//! | --- | --- |
//! | [`run`] | `cancel`, `epoch/N`, `decision/POINT/OPERATOR`, `join/WAVE/HOST`, `recall/WAVE/SENDER`, `amendment/TIME/DIGEST`, `child/ID/EPOCH`, `revoked/ID/EPOCH`, `account`, `disowned/EPOCH` |
//! | [`resident`] | `order/TIME`, `woken`, `dismissed`, `end`, `message/NUMBER/receipt/DIGEST`, `receipt/DIGEST`, `tuples/PAGE`, `placement_order`, `checkpoint`, `leaving`, `moved/MOVES`, `restart/EPOCH` |
//! | [`kept_by`] | Each run that has been here and has a lock from that keeper |
//! | [`slots`] | Each slot of that lock which this host has granted, as one of several keepers |
//! | [`awaited`] | Each host that is to be told when a run of that worklet ends |

use wvm_types::{Digest, Name, RunId, Span, Time};

/// How long after a run's last moment its deliveries, its visits and its children's reports are still recognised.
pub const REMEMBER: Span = Span::days(30);

pub const CANCEL: &str = "cancel";
pub const AMENDMENTS: &str = "amendment/";
pub const EPOCHS: &str = "epoch/";
/// How far a witnessed run's latest marked stop on this host got.
pub const ACCOUNT: &str = "account";
/// The hosts whose children an epoch of a witnessed run has given up, or `null` for all.
pub const DISOWNED: &str = "disowned/";
/// Touched when a host's file is read again.
pub const MAINTENANCE: &str = "maintenance";
/// Touched when the name tree changes, and when the host is to be drained.
pub const NAMES: &str = "names";
pub const DRAIN: &str = "drain";
pub const ORDERS: &str = "order/";
pub const WOKEN: &str = "woken";
pub const DISMISSED: &str = "dismissed";
pub const END: &str = "end";
pub const MESSAGES: &str = "message/";
pub const RECEIPTS: &str = "receipt/";
pub const TUPLES: &str = "tuples/";
/// An operator's order to move or to be restored, and what to be restored from.
pub const PLACEMENT_ORDER: &str = "summons";
pub const CHECKPOINT: &str = "checkpoint";
/// From when a resident sets out until it stays or comes back. Meanwhile it takes nothing, which would be left behind.
pub const LEAVING: &str = "leaving";
pub const MOVED: &str = "moved/";
/// The promises with which witnesses have started a resident again.
pub const RESTARTS: &str = "restart/";
/// The starts of the keys that go where a resident goes, and into its checkpoints.
pub const MOVING_PREFIXES: [&str; 6] = [DISMISSED, MESSAGES, ORDERS, RECEIPTS, TUPLES, WOKEN];
/// Those of them that a restoration puts back. What its run has told it stands.
pub const SAVED: [&str; 4] = [MESSAGES, ORDERS, RECEIPTS, TUPLES];
/// The start of the topics that [`event`] makes.
pub const EVENT: &str = "event/";

/// The first topic record of a topic and key stands.
#[derive(Clone, Debug)]
pub struct TopicRecord {
    pub topic: String,
    pub key: String,
    pub body: Vec<u8>,
    pub keep_until: Time,
}

impl TopicRecord {
    pub(crate) fn is_saved(&self) -> bool {
        SAVED.iter().any(|start| self.key.starts_with(start))
    }
}

/// A change to the topic records that shares a commit with a custody.
#[derive(Clone, Debug)]
pub enum RecordChange {
    /// In the place of any with its topic and key.
    Put(TopicRecord),
    /// Those of a topic whose keys start so.
    Remove(String, String),
}

/// Whether witnesses keep a resident's record of this key. They keep its last one too, since its host may be lost before
/// its run has come for that.
pub fn is_witnessed(key: &str) -> bool {
    key == END || MOVING_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

/// Where a resident went from the host that it had come to by its move of this number.
pub fn moved(moves: u32) -> String {
    format!("{MOVED}{moves:010}")
}

pub fn run(id: RunId) -> String {
    format!("run/{id}")
}

pub fn resident(id: RunId) -> String {
    format!("resident/{id}")
}

/// Touched by each event of this type.
pub fn event(kind: &str) -> String {
    format!("{EVENT}{kind}")
}

pub fn awaited(worklet: &Name) -> String {
    format!("awaited/{worklet}")
}

pub fn kept_by(keeper: &Name) -> String {
    format!("kept-by/{keeper}")
}

pub fn slots(lock: &Name) -> String {
    format!("slots/{lock}")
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

/// That a child has been sent to undo what it did in this epoch.
pub(crate) fn revoked(child: RunId, epoch: i64) -> String {
    format!("revoked/{child}/{epoch}/")
}
