use std::{fmt, str::FromStr};

use crate::{Name, Pattern};

/// The names of hosts, with `*` for any run of characters, as in `web-*`.
#[derive(Clone)]
pub struct NamePattern {
    text: String,
    whole: Pattern,
}

impl NamePattern {
    pub fn matches(&self, name: &Name) -> bool {
        self.whole.matches(name.as_str())
    }
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let mistake = || format!("{text:?} is no pattern of hosts' names: write one such as \"web-*\"");
        Name::of_host(&text.replace('*', "a")).map_err(|_| mistake())?;
        let whole = regex::escape(text).replace(r"\*", ".*").parse().map_err(|_| mistake())?;
        Ok(Self { text: text.into(), whole })
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

crate::serde_as_text!(NamePattern, "a pattern of hosts' names, such as \"web-*\"");
