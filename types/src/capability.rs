use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{limits, text::clip};

/// Whether an adapter operation only looks, or alters something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Read,
    Change,
}

/// Why an adapter call gave no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The charter or the host does not allow it. Nothing was done.
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Failed(String),
    /// It was cut short, so its end is unknown.
    #[error("{0}")]
    Timeout(String),
}

/// One right: `adapter.operation:resource`. Its resource never climbs and has no wildcard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capability(CapabilityPattern);

impl Capability {
    pub fn adapter(&self) -> &str {
        &self.0.adapter
    }

    pub fn operation(&self) -> &str {
        &self.0.operation
    }

    /// The configured thing that it names, and the path beneath that.
    pub fn resource(&self) -> (&str, &[String]) {
        self.0.resource.split_first().map_or(("", &[]), |(name, path)| (name, path))
    }

    /// The same resource under another operation of its adapter.
    pub fn with_operation(&self, operation: &str) -> Self {
        Self(CapabilityPattern { operation: operation.into(), ..self.0.clone() })
    }

    /// `action`, such as `names.bind`, on a name and all beneath it.
    pub fn on_name(action: (&str, &str), name: &crate::Path) -> Self {
        let resource = name.0.iter().map(ToString::to_string).collect();
        Self(CapabilityPattern { adapter: action.0.into(), operation: action.1.into(), resource })
    }

    /// Its resource, as a name in the tree.
    pub fn name(&self) -> Result<crate::Path, String> {
        self.0.resource.iter().map(|level| level.parse()).collect::<Result<_, _>>().map(crate::Path)
    }

    pub fn as_pattern(&self) -> &CapabilityPattern {
        &self.0
    }
}

impl FromStr for Capability {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern: CapabilityPattern = text.parse()?;
        if [&pattern.adapter, &pattern.operation].into_iter().chain(&pattern.resource).any(|part| part == ANY) {
            return Err(format!("`{pattern}` has a `*`, which is for grants alone: name the resource"));
        }
        Ok(Self(pattern))
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::serde_as_text!(Capability, "a capability such as \"service.restart:nginx\"");

const ANY: &str = "*";

/// What a grant allows: a capability in which `*` may stand for a whole part, or `*` alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CapabilityPattern {
    adapter: String,
    operation: String,
    resource: Vec<String>,
}

impl CapabilityPattern {
    /// The adapter, the operation and the first segment of the resource, where they are spelt out.
    pub fn named_parts(&self) -> [Option<&str>; 3] {
        [Some(&self.adapter), Some(&self.operation), self.resource.first()]
            .map(|part| part.map(String::as_str).filter(|part| *part != ANY))
    }

    /// How many segments its resource has.
    pub fn depth(&self) -> usize {
        self.resource.len()
    }

    /// Whether it covers every call that another pattern does.
    pub fn includes(&self, other: &Self) -> bool {
        // A `*` of the other is then a part like any, which only a `*` fits.
        self.covers(&Capability(other.clone())) && (other.resource != [ANY] || self.resource == [ANY])
    }

    /// Whether it names this operation, on this resource or on one above it.
    pub fn covers(&self, call: &Capability) -> bool {
        let call = &call.0;
        let fits = |pattern: &str, part: &str| pattern == ANY || pattern == part;
        let fits_segment = |(i, segment): (usize, &String)| fits(segment, call.resource.get(i).map_or("", |s| s));
        // A bare `exec.run` must not stand for every command.
        let fits_resource = match self.resource.as_slice() {
            [] => call.resource.is_empty(),
            [any] if any == ANY => true,
            segments => segments.len() <= call.resource.len() && segments.iter().enumerate().all(fits_segment),
        };
        fits(&self.adapter, &call.adapter) && fits(&self.operation, &call.operation) && fits_resource
    }
}

impl FromStr for CapabilityPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        limits::check_size("the capability", text.len(), limits::CAPABILITY_BYTES)?;
        let text = if text == ANY { "*.*:*" } else { text };
        let shown = clip(text, 120);
        let (action, resource) = text.split_once(':').map_or((text, None), |(action, rest)| (action, Some(rest)));
        let is_word = |word: &str| {
            word == ANY || !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
        };
        let Some((adapter, operation)) = action.split_once('.').filter(|(a, o)| is_word(a) && is_word(o)) else {
            return Err(format!(
                "{shown:?} is not a capability: write `adapter.operation:resource`, as in `service.restart:nginx`"
            ));
        };
        let segments = resource.into_iter().flat_map(|path| path.strip_suffix('/').unwrap_or(path).split('/'));
        let resource = segments.map(|segment| match segment {
            ".." => Err(format!("{shown:?} leads out of its root: a resource may not contain `..`")),
            "" | "." => Err(format!("{shown:?} has an empty segment: write the resource as `name` or `name/path`")),
            _ if segment.contains(char::is_control) => Err(format!("{shown:?} contains a control character")),
            _ if segment != ANY && segment.contains('*') => {
                Err(format!("{shown:?} has a `*` inside a segment: it can only stand for a whole one, in a grant"))
            }
            _ => Ok(segment.to_owned()),
        });
        Ok(Self { adapter: adapter.into(), operation: operation.into(), resource: resource.collect::<Result<_, _>>()? })
    }
}

impl fmt::Display for CapabilityPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let colon = if self.resource.is_empty() { "" } else { ":" };
        write!(f, "{}.{}{colon}{}", self.adapter, self.operation, self.resource.join("/"))
    }
}

crate::serde_as_text!(CapabilityPattern, "a capability such as \"service.restart:nginx\"");

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(pattern: &str, call: &str) -> bool {
        pattern.parse::<CapabilityPattern>().unwrap().covers(&call.parse().unwrap())
    }

    #[test]
    fn a_resource_covers_what_is_beneath_it_by_whole_segments() {
        assert!(covers("files.read:logs", "files.read:logs/nginx/error.log"));
        assert!(covers("files.read:logs/*/error.log", "files.read:logs/nginx/error.log"));
        assert!(!covers("files.read:logs", "files.read:logs-private"));
        assert!(!covers("files.read:logs/nginx", "files.read:logs"));
        assert!(!covers("exec.run", "exec.run:reboot"));
    }

    #[test]
    fn wildcards_are_for_grants() {
        assert!(covers("*", "host.facts") && covers("*", "exec.run:x") && covers("service.*:web", "service.stop:web"));
        for text in ["exec.run:*", "files.read:logs/*.log", "files.read:logs/../x", "files.read:/etc", "files"] {
            assert!(text.parse::<Capability>().is_err(), "{text}");
        }
    }
}
