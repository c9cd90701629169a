//! Where a stream, a rule or a subscriber gets its events.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Name, Problems, Query, text::hint};

use crate::Host;

const LIFECYCLE: &str = "lifecycle";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Alerts,
    Events,
    /// The fleet's own events, once for the fleet. It is written as a part is, and [`Upstream::resolve`] tells them apart.
    Lifecycle,
    /// Those that residents are sent.
    Messages,
    /// The probes and streams, of any host, that this finds in the name tree.
    Named(Query),
    /// The calls of `rules.launch`, for a rule.
    Junctions,
    /// A probe or a stream, of the same gauge unless one is named.
    Part(Option<Name>, Name),
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match (text.trim(), text.trim().split_once('/')) {
            ("alerts", _) => Self::Alerts,
            ("events", _) => Self::Events,
            ("messages", _) => Self::Messages,
            (name, Some(("", _))) => Self::Named(name.parse()?),
            ("junctions", _) => Self::Junctions,
            (_, Some((gauge, part))) => Self::Part(Some(gauge.parse()?), part.parse()?),
            (part, None) => Self::Part(None, part.parse()?),
        })
    }
}

impl Source {
    /// What it stands for on this host now.
    pub(crate) fn here(&self, host: &dyn Host) -> Vec<Self> {
        let Self::Named(query) = self else { return vec![self.clone()] };
        host.find(query).into_iter().map(|(gauge, id)| Self::Part(Some(gauge), id)).collect()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Alerts => f.write_str("alerts"),
            Self::Events => f.write_str("events"),
            Self::Lifecycle => f.write_str(LIFECYCLE),
            Self::Messages => f.write_str("messages"),
            Self::Named(query) => query.fmt(f),
            Self::Junctions => f.write_str("junctions"),
            Self::Part(Some(gauge), part) => write!(f, "{gauge}/{part}"),
            Self::Part(None, part) => write!(f, "{part}"),
        }
    }
}

wvm_types::serde_as_text!(Source, "a probe, a stream, \"GAUGE/STREAM\", \"alerts\", \"events\" or \"lifecycle\"");

/// Where a stream or a rule runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Reach {
    #[default]
    Host,
    /// On the gauge's hub, with the events of all its hosts.
    Fleet,
}

/// The probes and streams that may be named at one place in a gauge's file, and where the events of each are.
pub(crate) struct Upstream<'a> {
    pub gauge: &'a Name,
    pub parts: Vec<(Name, Reach)>,
}

impl Upstream<'_> {
    /// Makes `lifecycle` the built-in source, unless the gauge has a probe or a stream of that name.
    pub fn resolve(&self, sources: &mut [Source]) {
        let is_built_in = |id: &Name| id.as_str() == LIFECYCLE && self.parts.iter().all(|(part, _)| part != id);
        for source in sources {
            if matches!(source, Source::Part(None, id) if is_built_in(id)) {
                *source = Source::Lifecycle;
            }
        }
    }

    /// Gives [`Reach::Fleet`] if any of them is on the hub, or may be on any host.
    pub fn check(&self, sources: &[Source], path: &str, problems: &mut Problems) -> Reach {
        let mut reach = Reach::Host;
        for (index, source) in sources.iter().enumerate() {
            let why = match source {
                _ if sources[..index].contains(source) => format!("`{source}` is named twice"),
                Source::Junctions => "`junctions` is for a rule, and its only source".into(),
                Source::Part(Some(gauge), part) if gauge == self.gauge => format!("that is this gauge: write `{part}`"),
                Source::Part(None, id) => match self.parts.iter().find(|(part, _)| part == id) {
                    Some((_, its)) => {
                        reach = if *its == Reach::Fleet { *its } else { reach };
                        continue;
                    }
                    None => {
                        let known =
                            self.parts.iter().map(|(part, _)| part.as_str()).chain(["alerts", "events", LIFECYCLE]);
                        format!("there is no such source above: {}", hint(id.as_str(), known))
                    }
                },
                Source::Named(_) | Source::Lifecycle => {
                    reach = Reach::Fleet;
                    continue;
                }
                _ => continue,
            };
            problems.add(path, why);
        }
        if sources.is_empty() {
            problems.add(path, "say where the events come from, with `from`");
        }
        reach
    }
}
