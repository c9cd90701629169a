use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How one visit of a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Skipped,
    Failed,
    Denied,
    Timeout,
    Interrupted,
    Unreachable,
    Undone,
    /// Its host went away, and the run went on through its witnesses.
    Lost,
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Ok | Self::Skipped | Self::Undone)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
