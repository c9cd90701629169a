//! Which bundle covers what. Every host has all the listings, and fetches a bundle when it first needs it.

use std::{collections::HashMap, fmt, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{Digest, Name, is_default};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Json,
    Xml,
}

/// A way for a part to name its schema.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Claim {
    /// A `dataschema`, a `$schema` or a namespace. It is only ever compared.
    Uri(String),
    Path(String),
    Tag(String),
}

impl Claim {
    pub fn uri(text: &str) -> Self {
        Self::Uri(text.trim().trim_end_matches('#').to_owned())
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uri(uri) => f.write_str(uri),
            Self::Path(path) => write!(f, "the path {path}"),
            Self::Tag(tag) => write!(f, "the tag {tag}"),
        }
    }
}

/// What an operator signs about a bundle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    pub name: Name,
    pub revision: u32,
    pub digest: Digest,
    /// Nothing if it has no schema, and so takes both.
    pub language: Option<Language>,
    pub covers: Vec<Claim>,
    /// The component of its junctions.
    #[serde(default, skip_serializing_if = "is_default")]
    pub module: Option<Digest>,
}

impl Listing {
    /// Its name among all that operators sign for the fleet, which no gauge can have.
    pub fn key(&self) -> Name {
        let key = format!("wvm.schema.{:.32}", Digest::of(self.to_string().as_bytes()).to_string());
        key.parse().expect("it is a name")
    }

    pub(crate) fn reads(&self, language: Language) -> bool {
        self.language.is_none_or(|its| its == language)
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.name, self.revision)
    }
}

#[derive(Default)]
pub struct Catalogue {
    uris: HashMap<String, Arc<Listing>>,
    paths: HashMap<String, Arc<Listing>>,
    tags: HashMap<String, Arc<Listing>>,
}

impl Catalogue {
    /// Of the revisions of one bundle the highest stands, and of two bundles the first by name.
    pub fn new(mut listings: Vec<Arc<Listing>>) -> Self {
        listings.sort_by(|a, b| b.name.cmp(&a.name).then(a.revision.cmp(&b.revision)));
        let mut all = Self::default();
        for listing in listings {
            let own = [format!("wvm:schema/{}", listing.name), format!("wvm:schema/{listing}")].map(Claim::Uri);
            for claim in listing.covers.iter().cloned().chain(own) {
                match claim {
                    Claim::Uri(uri) => all.uris.insert(uri, listing.clone()),
                    Claim::Path(path) => all.paths.insert(path, listing.clone()),
                    Claim::Tag(tag) => all.tags.insert(tag, listing.clone()),
                };
            }
        }
        all
    }

    pub fn get(&self, claim: &Claim) -> Option<&Arc<Listing>> {
        match claim {
            Claim::Uri(uri) => self.uris.get(uri),
            Claim::Path(path) => self.paths.get(path),
            Claim::Tag(tag) => self.tags.get(tag),
        }
    }

    pub(crate) fn at_path(&self, path: &str, language: Language) -> Option<&Arc<Listing>> {
        self.paths.get(path).filter(|it| it.reads(language))
    }

    pub(crate) fn with_tag(&self, tag: &str, language: Language) -> Option<&Arc<Listing>> {
        self.tags.get(tag).filter(|it| it.reads(language))
    }
}
