use std::{fmt, str::FromStr};

use regex::{Regex, RegexBuilder};

use crate::limits;

/// A regular expression that must match the whole of a text.
#[derive(Clone, Debug)]
pub struct Pattern {
    source: String,
    whole: Regex,
}

impl Pattern {
    pub fn matches(&self, text: &str) -> bool {
        self.whole.is_match(text)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl FromStr for Pattern {
    type Err = regex::Error;

    fn from_str(source: &str) -> Result<Self, regex::Error> {
        let build = |pattern: &str| RegexBuilder::new(pattern).size_limit(limits::MIB).build();
        // Checked alone first, so that a stray `)` cannot break out of the anchors.
        build(source)?;
        Ok(Self { source: source.to_owned(), whole: build(&format!("^(?:{source})$"))? })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)
    }
}

crate::serde_as_text!(Pattern, "a regular expression");
