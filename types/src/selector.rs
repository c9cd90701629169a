use std::{collections::BTreeMap, fmt, str::FromStr};

use crate::{Identity, Name, text};

pub type Labels = BTreeMap<Name, Name>;

/// Which hosts: one by name, or all whose labels meet every term of `role=web,zone!=a`. `*` has no terms.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    Host(Name),
    Labels(Vec<Term>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    key: Name,
    equal: bool,
    value: Name,
}

impl Selector {
    pub fn matches(&self, host: &Identity) -> bool {
        self.fits(&host.name, &host.labels)
    }

    /// The same for a host that is only known by hearsay, which is no ground for a permission.
    pub fn fits(&self, host: &Name, labels: &Labels) -> bool {
        match self {
            Self::Host(name) => name == host,
            Self::Labels(terms) => terms.iter().all(|term| term.holds(|key| labels.get(key).map(Name::as_str))),
        }
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim() == "*" {
            return Ok(Self::Labels(Vec::new()));
        }
        if !text.contains('=') && text.contains(['*', ',']) {
            return Err("write one host's name, labels such as `role=web,zone=a`, or `*` alone for all hosts".into());
        }
        if !text.contains('=') {
            return Name::of_host(text.trim()).map(Self::Host);
        }
        Term::parse_all(text).map(Self::Labels)
    }
}

impl Term {
    pub(crate) fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        let term = |term: &str| {
            let (key, value) = term.split_once('=').ok_or("write each label as `key=value`, with commas between")?;
            let (key, equal) = key.strip_suffix('!').map_or((key, true), |key| (key, false));
            Ok(Self { key: key.trim().parse()?, equal, value: value.trim().parse()? })
        };
        text.split(',').map(term).collect()
    }

    pub(crate) fn holds<'a>(&self, value_of: impl FnOnce(&Name) -> Option<&'a str>) -> bool {
        (value_of(&self.key) == Some(self.value.as_str())) == self.equal
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.key, if self.equal { "=" } else { "!=" }, self.value)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(name) => write!(f, "{name}"),
            Self::Labels(terms) if terms.is_empty() => f.write_str("*"),
            Self::Labels(terms) => f.write_str(&text::join(terms, ",")),
        }
    }
}

crate::serde_as_text!(Selector, "a host's name, or labels such as \"role=web\"");
