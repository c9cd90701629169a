//! Why an event is a dead letter.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{limits, text::clip};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    /// It cannot be read at all, whatever the schemas.
    Malformed,
    /// No bundle covers one of its parts.
    Unknown,
    /// One does, and this host could not get it.
    Unavailable,
    Invalid,
    Processor,
    /// The signer of a bundle may not handle events of its type.
    Denied,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rejection {
    pub reason: Reason,
    /// A path in the payload, and for XML a line and a column.
    pub place: String,
    pub error: String,
}

impl Reason {
    pub fn at(self, place: &str, error: impl ToString) -> Rejection {
        let place = clip(if place.is_empty() { "/" } else { place }, limits::PATH_BYTES);
        Rejection { reason: self, place, error: clip(&error.to_string(), limits::ERROR_BYTES) }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}: {}", self.reason, self.place, self.error)
    }
}
