//! What a lookup in the name tree finds.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Attributes, Name, Path, RunId, is_default};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Sort {
    #[default]
    Directory,
    Host,
    Stream,
    Service,
    Resident,
    /// One that leads to nothing.
    Alias,
}

/// One thing that has a name. Several may share one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    pub kind: Sort,
    pub host: Option<Name>,
    /// Whether that is believed to be down.
    #[serde(default, skip_serializing_if = "is_default")]
    pub down: bool,
    pub attributes: Arc<Attributes>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resident: Option<RunId>,
    /// Why an alias leads to nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Found {
    pub name: Path,
    /// Its own name, if an alias led to it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub target: Option<Path>,
    #[serde(flatten)]
    pub entry: Entry,
}

impl Found {
    /// Whether it is an export that has gone with its host.
    pub fn is_gone(&self) -> bool {
        self.entry.down && self.entry.kind != Sort::Host
    }

    pub fn own_name(&self) -> &Path {
        self.target.as_ref().unwrap_or(&self.name)
    }
}
