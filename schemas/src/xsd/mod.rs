//! XML Schema 1.0, compiled to tables. One pass validates an element, types its values and finds the parts in it.
//!
//! The XML library has a validator. It passes unions, fixed attributes and counted choices that `xmllint` refuses.

mod attributes;
mod builtin;
mod compile;
mod content;
mod documents;
mod particles;
mod pattern;
mod simple;
mod validate;
mod value;

use std::{collections::HashMap, sync::Arc};

use self::{content::Automaton, simple::Simple};

const XS: &str = "http://www.w3.org/2001/XMLSchema";
const XSI: &str = "http://www.w3.org/2001/XMLSchema-instance";
/// The place of `anyType` among a schema's types.
const ANY_TYPE: usize = 0;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Name {
    namespace: String,
    local: String,
}

impl Name {
    fn new((namespace, local): (&str, &str)) -> Self {
        Self { namespace: namespace.into(), local: local.into() }
    }

    fn is(&self, name: &uppsala::QName<'_>) -> bool {
        crate::xml::is_called(name, &self.namespace, &self.local)
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&crate::xml::label(&self.namespace, &self.local))
    }
}

/// Elements and types refer to each other by their places in these lists.
#[derive(Default)]
pub(crate) struct Xsd {
    pub namespace: Option<String>,
    elements: Vec<Declaration>,
    types: Vec<Type>,
    top_elements: HashMap<Name, usize>,
    top_types: HashMap<Name, usize>,
    top_attributes: HashMap<Name, Attribute>,
}

/// Ways in which one type or element stands in for another.
#[derive(Clone, Copy, Default)]
struct Ways {
    extension: bool,
    restriction: bool,
    substitution: bool,
}

/// A `default`, or a `fixed` value.
#[derive(Clone)]
struct Preset {
    text: String,
    is_fixed: bool,
}

struct Declaration {
    name: Name,
    kind: usize,
    preset: Option<Preset>,
    is_nillable: bool,
    is_abstract: bool,
    blocks: Ways,
    /// The elements that may stand in its place.
    substitutes: Vec<usize>,
}

#[derive(Clone, Default)]
struct Type {
    base: usize,
    is_extension: bool,
    is_complex: bool,
    is_abstract: bool,
    blocks: Ways,
    attributes: Vec<Attribute>,
    other_attributes: Vec<Wildcard>,
    content: Content,
}

#[derive(Clone, Default)]
enum Content {
    #[default]
    Any,
    Simple(Arc<Simple>),
    Elements {
        automaton: Arc<Automaton>,
        is_mixed: bool,
    },
}

#[derive(Clone)]
struct Attribute {
    name: Name,
    /// Nothing if it is prohibited.
    kind: Option<Arc<Simple>>,
    is_required: bool,
    preset: Option<Preset>,
}

#[derive(Clone, Debug)]
struct Wildcard {
    namespaces: Vec<String>,
    /// Whether it takes all but those.
    is_inverse: bool,
    strictness: Strictness,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Strictness {
    Strict,
    Lax,
    Skip,
}

impl Wildcard {
    fn takes(&self, namespace: &str) -> bool {
        self.namespaces.iter().any(|it| it == namespace) != self.is_inverse
    }
}

impl Xsd {
    /// The elements that can be the root of a part.
    pub fn tags(&self) -> Vec<String> {
        let own = |name: &&Name| name.namespace == self.namespace.as_deref().unwrap_or_default();
        let mut tags: Vec<String> = self.top_elements.keys().filter(own).map(|name| name.local.clone()).collect();
        tags.sort();
        tags
    }

    /// Whether a type is `ancestor`, or comes from it in ways that are not blocked.
    fn derives(&self, mut kind: usize, ancestor: usize, blocks: Ways) -> bool {
        let also = self.types[ancestor].blocks;
        while kind != ancestor {
            let is_blocked = match self.types[kind].is_extension {
                true => blocks.extension || also.extension,
                false => blocks.restriction || also.restriction,
            };
            if kind == ANY_TYPE || is_blocked {
                return false;
            }
            kind = self.types[kind].base;
        }
        true
    }
}
