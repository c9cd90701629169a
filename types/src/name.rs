use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use crate::{limits, text::clip};

/// The name of a host, an operator, a role, a worklet or a gauge. Safe in a path, a URL and a log.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Parses a host's name, which may not be one that a route reserves.
    pub fn of_host(text: &str) -> Result<Self, String> {
        if matches!(text, "here" | "origin") {
            return Err(format!("`{text}` is reserved for routes and cannot name a host"));
        }
        text.parse()
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let valid = text.len() <= limits::NAME_BYTES
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'));
        if !valid {
            return Err(format!(
                "{:?} is not a name: use up to {} letters, digits, `-`, `_` and `.`, starting with a letter or digit",
                clip(text, 80),
                limits::NAME_BYTES
            ));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

crate::serde_as_text!(Name, "a name in quotes");
