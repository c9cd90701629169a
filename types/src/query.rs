//! Names in the fleet's tree, and the queries that find them.

use std::{collections::BTreeMap, fmt, str::FromStr};

use schemars::JsonSchema;

use crate::{
    Name, Selector, limits,
    selector::Term,
    text::{clip, join},
};

pub type Attributes = BTreeMap<Name, String>;

/// One name, such as `/services/db/primary`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path(pub Vec<Name>);

/// A name in which `*` stands for one level and `...` for any number. `(key=value)` after a level asks for attributes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Query(pub Vec<Level>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    /// Without a name it is `*`.
    One(Option<Name>, Vec<Term>),
    AnyDepth,
}

impl Path {
    /// The folders that the daemon fills.
    pub const RESERVED: [&str; 3] = ["hosts", "labels", "residents"];

    pub fn join(&self, name: &Name) -> Self {
        Self(self.0.iter().chain([name]).cloned().collect())
    }

    /// Refuses a name that cannot be bound or exported.
    pub fn check_free(&self) -> Result<(), String> {
        match self.0.first() {
            None => Err("`/` is the root: give a name beneath it, such as /services/db".into()),
            Some(first) if Self::RESERVED.contains(&first.as_str()) => {
                Err(format!("/{first} is filled by the daemon: choose a name elsewhere, such as /services/db"))
            }
            Some(_) => Ok(()),
        }
    }
}

impl Level {
    pub fn admits(terms: &[Term], attributes: &Attributes) -> bool {
        terms.iter().all(|term| term.holds(|key| attributes.get(key).map(String::as_str)))
    }
}

impl Query {
    /// Its levels up to the first that is a wildcard.
    pub fn stem(&self) -> Path {
        Path(
            self.0
                .iter()
                .map_while(|level| if let Level::One(name, _) = level { name.clone() } else { None })
                .collect(),
        )
    }

    /// The labels that are shorthand for it, if it is `/hosts/*(...)`.
    pub fn as_labels(&self) -> Option<Selector> {
        match &self.0[..] {
            [Level::One(Some(hosts), none), Level::One(None, terms)]
                if hosts.as_str() == "hosts" && none.is_empty() =>
            {
                Some(Selector::Labels(terms.clone()))
            }
            _ => None,
        }
    }

    /// Whether it finds this name with no alias on the way. Only the last level has these attributes.
    pub fn matches(&self, Path(names): &Path, attributes: &Attributes) -> bool {
        let (mut reached, none) = (vec![0], Attributes::new());
        for level in &self.0 {
            reached = match level {
                Level::AnyDepth => reached.first().map_or(Vec::new(), |first| (*first..=names.len()).collect()),
                Level::One(wanted, terms) => {
                    let fits = |at: &usize| {
                        names.get(*at).is_some_and(|name| wanted.as_ref().is_none_or(|wanted| wanted == name))
                            && Level::admits(terms, if at + 1 == names.len() { attributes } else { &none })
                    };
                    reached.into_iter().filter(fits).map(|at| at + 1).collect()
                }
            };
        }
        reached.contains(&names.len())
    }
}

impl From<Path> for Query {
    fn from(Path(names): Path) -> Self {
        Self(names.into_iter().map(|name| Level::One(Some(name), Vec::new())).collect())
    }
}

impl FromStr for Query {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        limits::check_size("the name", text.len(), limits::PATH_BYTES)?;
        let rest = text
            .trim()
            .strip_prefix('/')
            .ok_or_else(|| format!("{:?} is not in the tree: start it with `/`, as in /services/db", clip(text, 80)))?;
        let level = |level: &str| {
            let (name, terms) = match level.split_once('(') {
                Some((name, terms)) => (
                    name,
                    Term::parse_all(terms.strip_suffix(')').ok_or("a `(` lacks its `)`, which must end the level")?)?,
                ),
                None => (level, Vec::new()),
            };
            match name.trim() {
                "..." if terms.is_empty() => Ok(Level::AnyDepth),
                "..." => Err("`...` takes no attributes: write `.../*(key=value)`".into()),
                "*" => Ok(Level::One(None, terms)),
                name if name.contains('*') => {
                    Err(format!("`*` stands for a whole level, and not for part of `{}`", clip(name, 80)))
                }
                name => Ok(Level::One(Some(name.parse()?), terms)),
            }
        };
        let levels = rest.split_terminator('/').map(level).collect::<Result<Vec<_>, String>>()?;
        (levels.len() <= limits::PATH_LEVELS)
            .then_some(Self(levels))
            .ok_or(format!("a name has at most {} levels", limits::PATH_LEVELS))
    }
}

impl FromStr for Path {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let query: Query = text.parse()?;
        Some(query.stem())
            .filter(|path| Query::from(path.clone()) == query)
            .ok_or(format!("{query} is a query: give one name, with no `*`, `...` or attributes"))
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::One(name, terms) = self else { return f.write_str("...") };
        f.write_str(name.as_ref().map_or("*", Name::as_str))?;
        if terms.is_empty() { Ok(()) } else { write!(f, "({})", join(terms, ",")) }
    }
}

impl fmt::Display for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", join(&self.0, "/"))
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/{}", join(&self.0, "/"))
    }
}

crate::serde_as_text!(Path, "a name such as \"/services/db\"");
crate::serde_as_text!(Query, "a name or a query, such as \"/services/*(zone=a)\"");

/// A name that a host or a resident offers for as long as it is there.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Export {
    name: String,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    attributes: Attributes,
}

impl From<String> for Export {
    fn from(name: String) -> Self {
        Self { name, attributes: Attributes::new() }
    }
}

impl Export {
    pub fn parse(&self) -> Result<(Path, Attributes), String> {
        let path: Path = self.name.parse()?;
        limits::check_size("its attributes", crate::to_json(&self.attributes).len(), limits::PATH_BYTES)?;
        path.check_free().map(|()| (path, self.attributes.clone()))
    }
}
