//! The files of a schema, and a refusal of all in them that would not be enforced.

use std::collections::HashMap;

use wvm_types::text::hint;

use super::{Name, Preset, Ways, XS};
use crate::{
    Files,
    bundle::beside,
    xml::{self, Element},
};

const FACETS: &str = "length minLength maxLength pattern enumeration whiteSpace maxInclusive maxExclusive minInclusive \
    minExclusive totalDigits fractionDigits";
const BODY: &str = "group all choice sequence attribute attributeGroup anyAttribute";
const PARTICLES: &str = "element group choice sequence any";

/// The attributes and the children that each element may have, besides `id` and `annotation`.
const GRAMMAR: [(&str, &str, &[&str]); 19] = [
    (
        "schema",
        "targetNamespace version elementFormDefault attributeFormDefault blockDefault finalDefault",
        &["include import element attribute simpleType complexType group attributeGroup"],
    ),
    ("include", "schemaLocation", &[]),
    ("import", "schemaLocation namespace", &[]),
    (
        "element",
        "name ref type substitutionGroup minOccurs maxOccurs default fixed nillable abstract final block form",
        &["simpleType complexType"],
    ),
    ("attribute", "name ref type use default fixed form", &["simpleType"]),
    ("complexType", "name mixed abstract final block", &["simpleContent complexContent", BODY]),
    ("simpleContent", "", &["extension restriction"]),
    ("complexContent", "mixed", &["extension restriction"]),
    ("extension", "base", &[BODY]),
    ("restriction", "base", &["simpleType", FACETS, BODY]),
    ("simpleType", "name final", &["restriction list union"]),
    ("list", "itemType", &["simpleType"]),
    ("union", "memberTypes", &["simpleType"]),
    ("group", "name ref minOccurs maxOccurs", &["all choice sequence"]),
    ("attributeGroup", "name ref", &["attribute attributeGroup anyAttribute"]),
    ("all", "minOccurs maxOccurs", &["element"]),
    ("choice sequence", "minOccurs maxOccurs", &[PARTICLES]),
    ("any anyAttribute", "namespace processContents minOccurs maxOccurs", &[]),
    (FACETS, "value fixed", &[]),
];

/// One file. It may be there twice, if it has no namespace and is included in two.
pub(super) struct Document {
    pub path: String,
    pub text: String,
    pub namespace: String,
}

/// The main file and all that it includes and imports.
pub(super) fn gather(main: &str, files: &dyn Files) -> Result<Vec<Document>, String> {
    let (mut documents, mut wanted) = (Vec::<Document>::new(), vec![(main.to_owned(), None::<String>)]);
    while let Some((path, included_in)) = wanted.pop() {
        let text = files.text(&path)?;
        let root = xml::parse(&text).map_err(|why| format!("{path}: {why}"))?;
        check(&root, &["schema"]).map_err(|(at, why)| format!("{path}:{at}: {why}"))?;
        let namespace = root.attribute("targetNamespace").map(str::to_owned).or(included_in).unwrap_or_default();
        if documents.iter().any(|it| it.path == path && it.namespace == namespace) {
            continue;
        }
        for (it, location) in root.elements().filter_map(|it| Some((it, it.attribute("schemaLocation")?))) {
            wanted.push((beside(&path, location), (it.local() == "include").then(|| namespace.clone())));
        }
        drop(root);
        documents.push(Document { path, text, namespace });
    }
    Ok(documents)
}

fn check(element: &Element<'_>, allowed: &[&str]) -> Result<(), (String, String)> {
    let (name, fail) = (element.local(), |why: String| Err((element.position(), why)));
    let has = |words: &str, word: &str| words.split(' ').any(|it| it == word);
    let rule = GRAMMAR.iter().find(|(names, ..)| has(names, name));
    let (attributes, children) = match rule {
        _ if element.namespace() != XS => {
            return fail(format!("`{name}` is not of XML Schema, whose namespace is {XS}"));
        }
        None if name == "annotation" => return Ok(()),
        None => return fail(format!("xs:{name} is not supported: remove it, and check that in a processor")),
        Some(_) if !allowed.iter().any(|words| has(words, name)) => {
            return fail(format!("xs:{name} cannot stand here"));
        }
        Some((_, attributes, children)) => (attributes, children),
    };
    for it in element.attributes.iter().filter(|it| it.name.namespace_uri.is_none()) {
        let key = &*it.name.local_name;
        if key != "id" && !has(attributes, key) {
            return fail(format!("xs:{name} has no `{key}`: {}", hint(key, attributes.split_whitespace())));
        }
    }
    element.elements().try_for_each(|inner| check(inner, children))
}

/// An element of a schema, with the file that it is in.
#[derive(Clone, Copy)]
pub(super) struct Source<'d> {
    pub element: &'d Element<'d>,
    pub root: &'d Element<'d>,
    pub document: &'d Document,
}

/// What is declared at the top of all the files, by its sort and name. Simple and complex types are one sort.
pub(super) type Tops<'d> = HashMap<(&'static str, Name), Source<'d>>;

pub(super) fn tops<'d>(documents: &'d [Document], roots: &'d [Element<'d>]) -> Result<Tops<'d>, String> {
    let mut tops = Tops::new();
    for (document, root) in documents.iter().zip(roots) {
        for it in (Source { element: root, root, document }).children() {
            let sorts = ["element", "attribute", "group", "attributeGroup"];
            let sort = match sorts.into_iter().find(|sort| *sort == it.tag()) {
                None if it.tag().ends_with("Type") => "type",
                None => continue,
                Some(sort) => sort,
            };
            let name = Name::new((&document.namespace, it.required("name")?));
            if tops.insert((sort, name.clone()), it).is_some() {
                return Err(it.wrong(format_args!("the {sort} {name} is declared twice")));
            }
        }
    }
    Ok(tops)
}

impl<'d> Source<'d> {
    pub fn tag(&self) -> &'d str {
        self.element.local()
    }

    pub fn get(&self, attribute: &str) -> Option<&'d str> {
        self.element.attribute(attribute)
    }

    pub fn required(&self, attribute: &str) -> Result<&'d str, String> {
        self.get(attribute).ok_or_else(|| self.wrong(format_args!("xs:{} needs `{attribute}`", self.tag())))
    }

    /// The value of an attribute, which is the first of `words` if it is left out.
    pub fn one_of(&self, attribute: &str, words: &[&'static str]) -> Result<&'static str, String> {
        let given = self.get(attribute).map_or(words[0], str::trim);
        let word = words.iter().find(|word| **word == given);
        word.copied().ok_or_else(|| self.wrong(format_args!("`{attribute}` is not {given:?}: {}", hint(given, words))))
    }

    pub fn flag(&self, attribute: &str) -> Result<bool, String> {
        Ok(matches!(self.one_of(attribute, &["false", "true", "0", "1"])?, "true" | "1"))
    }

    pub fn children(self) -> impl Iterator<Item = Self> {
        self.element.elements().filter(|it| it.local() != "annotation").map(move |element| Self { element, ..self })
    }

    pub fn child(self, tags: &[&str]) -> Option<Self> {
        self.children().find(|it| tags.contains(&it.tag()))
    }

    pub fn wrong(&self, why: impl std::fmt::Display) -> String {
        format!("{}:{}: {why}", self.document.path, self.element.position())
    }

    pub fn resolve(&self, name: &str) -> Result<Name, String> {
        Ok(match self.element.resolve(name).map_err(|why| self.wrong(why))? {
            ("", local) if self.root.attribute("targetNamespace").is_none() => {
                Name::new((&self.document.namespace, local))
            }
            name => Name::new(name),
        })
    }

    /// The name that a local element or attribute declares.
    pub fn local_name(&self) -> Result<Name, String> {
        let forms = ["unqualified", "qualified"];
        let form = match self.get("form") {
            Some(_) => self.one_of("form", &forms)?,
            None => Self { element: self.root, ..*self }.one_of(&format!("{}FormDefault", self.tag()), &forms)?,
        };
        Ok(Name::new((if form == "qualified" { &self.document.namespace } else { "" }, self.required("name")?)))
    }

    pub fn preset(&self) -> Option<Preset> {
        let text = self.get("fixed").or(self.get("default"))?.into();
        Some(Preset { text, is_fixed: self.get("fixed").is_some() })
    }

    pub fn blocks(&self) -> Ways {
        let words = self.get("block").or(self.root.attribute("blockDefault")).unwrap_or_default();
        let has = |way: &str| words.split_whitespace().any(|word| word == way || word == "#all");
        Ways { extension: has("extension"), restriction: has("restriction"), substitution: has("substitution") }
    }

    pub fn is_facet(&self) -> bool {
        FACETS.split(' ').any(|it| it == self.tag())
    }
}
