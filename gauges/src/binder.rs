//! A stream's `bind`: each of its events points a name in the tree somewhere.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_jacket::Text;
use wvm_types::{Name, Path, Problems, Query, Several, Span, Time, is_default, limits, text::clip};

use crate::{Signal, stream::about_an_event};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table such as { name = \"/services/db/primary\", to = \"/hosts/${ event.host }\" }"
)]
pub(crate) struct BinderSpec {
    name: String,
    to: Several<String>,
    #[serde(skip_serializing_if = "is_default")]
    lasts: Option<Span>,
}

#[derive(Debug)]
pub struct Binder {
    /// The levels of its names that no event can change.
    pub stem: Path,
    name: Text,
    to: Vec<Text>,
    lasts: Option<Span>,
    pub(crate) label: String,
}

pub struct Alias {
    pub name: Path,
    pub to: Vec<Query>,
    pub lasts: Option<Span>,
}

impl BinderSpec {
    pub fn compile(&self, path: &str, problems: &mut Problems) -> Option<Binder> {
        let parse = |text: &String| {
            Text::parse(text, &about_an_event()).and_then(|it| it.outline("x").parse::<Query>().map(|_| it))
        };
        let fixed = self
            .name
            .split_once("${")
            .map_or(&*self.name, |(fixed, _)| &fixed[..fixed.rfind('/').map_or(0, |end| end + 1)]);
        let stem = fixed.parse::<Path>().and_then(|stem| stem.check_free().map(|()| stem));
        let to = match self.to.len() {
            1..=limits::ALIAS_TARGETS => self.to.iter().map(parse).collect(),
            _ => Err(format!("give from 1 to {} names", limits::ALIAS_TARGETS)),
        };
        if self.lasts.is_some_and(|lasts| lasts < Span::seconds(1)) {
            problems.add(format!("{path}/lasts"), "`lasts` is at least 1s");
        }
        let name = problems.take(format!("{path}/name"), parse(&self.name).and_then(|name| Ok((name, stem?))));
        let (to, (name, stem)) = (problems.take(format!("{path}/to"), to)?, name?);
        Some(Binder { stem, name, to, lasts: self.lasts, label: format!("bind {}", self.name) })
    }
}

impl Binder {
    /// A value fills a level, or part of one, so an event cannot make a wildcard.
    pub(crate) fn alias(&self, signal: &Signal, now: Time) -> Result<Alias, String> {
        let level = |value: String| {
            value
                .parse::<Name>()
                .map(|_| value.clone())
                .map_err(|_| format!("{:?} cannot be a level of a name", clip(&value, 80)))
        };
        let fill = |text: &Text| text.expand_with(&signal.scope(now), level);
        let to = self.to.iter().map(|text| fill(text)?.parse()).collect::<Result<_, _>>()?;
        Ok(Alias { name: fill(&self.name)?.parse()?, to, lasts: self.lasts })
    }
}
