//! An edit to a run in flight, as junctions, operators and applications ask for it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Name, Object, Several, is_default};

/// One change to the steps ahead, or to the state. It has one of the first five keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Edit {
    #[serde(skip_serializing_if = "is_default")]
    pub insert: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub remove: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub replace: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub redirect: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub set: Object,
    #[serde(skip_serializing_if = "is_default")]
    pub before: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub with: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub on: Several<Name>,
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { insert, remove, replace, redirect, set, before, with, on } = self;
        let lists = [("on", on.iter().map(Name::as_str).collect()), ("set", set.keys().map(String::as_str).collect())];
        let words = [
            ("insert", insert),
            ("remove", remove),
            ("replace", replace),
            ("redirect", redirect),
            ("before", before),
            ("with", with),
        ];
        let parts =
            words.into_iter().map(|(key, id)| (key, id.as_deref().into_iter().collect::<Vec<_>>())).chain(lists);
        let parts =
            parts.filter(|(_, values)| !values.is_empty()).map(|(key, values)| format!("{key} {}", values.join(", ")));
        f.write_str(&crate::text::join(parts, " "))
    }
}
