//! How a route function names hosts.

use std::{fmt, ops::Deref};

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The name of a host. As a parameter, it can be bounded with `within`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Host(String);

impl From<&str> for Host {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl From<&Host> for Value {
    fn from(host: &Host) -> Self {
        host.0.as_str().into()
    }
}

impl Deref for Host {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<str> for Host {
    fn as_ref(&self) -> &str {
        self
    }
}

impl PartialEq<&str> for Host {
    fn eq(&self, name: &&str) -> bool {
        self.0 == *name
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

/// Labels such as `role=web,zone=a`. As a parameter, it must be bounded with `within`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Selector(String);

impl From<&str> for Selector {
    fn from(labels: &str) -> Self {
        Self(labels.into())
    }
}

/// The hosts of a step: labels or a `/name` as text, a [`Selector`], or a list of names.
pub struct Hosts(pub(super) Value);

impl From<&str> for Hosts {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<&Selector> for Hosts {
    fn from(selector: &Selector) -> Self {
        selector.0.as_str().into()
    }
}

impl<H: AsRef<str>> From<&[H]> for Hosts {
    fn from(names: &[H]) -> Self {
        Self(names.iter().map(AsRef::as_ref).collect())
    }
}

impl<H: AsRef<str>> From<&Vec<H>> for Hosts {
    fn from(names: &Vec<H>) -> Self {
        names.as_slice().into()
    }
}

impl<H: AsRef<str>> From<Vec<H>> for Hosts {
    fn from(names: Vec<H>) -> Self {
        names.as_slice().into()
    }
}

impl<H: AsRef<str>, const N: usize> From<[H; N]> for Hosts {
    fn from(names: [H; N]) -> Self {
        names.as_slice().into()
    }
}
