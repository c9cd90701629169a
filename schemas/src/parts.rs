//! Finds the parts of a payload, and validates each against its own schema.

use std::sync::Arc;

use serde_json::Value;
use wvm_types::limits;

use crate::{
    Bundle, Claim, Language, Listing, Reason, Rejection, Shelf,
    bundle::Schema,
    shape::{Field, Node},
    xml::Element,
};

pub(crate) const SCHEMA_KEY: &str = "$schema";

/// Why a payload could not be taken apart.
pub(crate) enum Stop {
    Unknown(Claim, String),
    Unfetched(Arc<Listing>, String),
    Rejected(Rejection),
}

pub(crate) struct Part {
    pub bundle: Arc<Bundle>,
    pub place: String,
    pub node: Node,
    /// The place of the first part inside it, at any depth, or its own if there is none.
    pub first_inner: usize,
}

/// A walk through one payload. A part comes after those inside it.
pub(crate) struct Finder<'h, 'e, 'a> {
    pub host: &'h dyn Shelf,
    pub parts: Vec<Part>,
    /// One for each part, if the payload is XML.
    pub elements: Vec<&'e Element<'a>>,
    path: String,
    /// The different bundles that the walk has met.
    used: Vec<Arc<Listing>>,
}

/// What to make of an element that no bundle covers.
#[derive(Clone, Copy)]
pub(crate) enum Otherwise {
    Unknown,
    Untyped,
}

impl<'h, 'e, 'a> Finder<'h, 'e, 'a> {
    pub fn new(host: &'h dyn Shelf) -> Self {
        Self { host, parts: Vec::new(), elements: Vec::new(), path: String::with_capacity(128), used: Vec::new() }
    }

    pub fn named(&self, uri: &str) -> Result<&'h Arc<Listing>, Stop> {
        let claim = Claim::uri(uri);
        self.host.catalogue().get(&claim).ok_or_else(|| Stop::Unknown(claim, self.path.clone()))
    }

    pub fn bundle(&self, listing: &Arc<Listing>) -> Result<Arc<Bundle>, Stop> {
        self.host.compiled(listing).ok_or_else(|| Stop::Unfetched(listing.clone(), self.path.clone()))
    }

    pub fn within<T>(&mut self, name: &str, walk: impl FnOnce(&mut Self) -> T) -> T {
        let length = self.path.len();
        self.path.push('/');
        self.path.push_str(name);
        (walk(self), self.path.truncate(length)).0
    }

    fn part(
        &mut self,
        listing: &Arc<Listing>,
        validate: impl FnOnce(&mut Self, &Bundle) -> Result<Node, Stop>,
    ) -> Result<Node, Stop> {
        if !self.used.iter().any(|used| Arc::ptr_eq(used, listing)) {
            if self.used.len() >= limits::EVENT_BUNDLES {
                let why = format!("an event uses at most {} bundles", limits::EVENT_BUNDLES);
                return Err(Stop::Rejected(Reason::Invalid.at(&self.path, why)));
            }
            self.used.push(listing.clone());
        }
        let (bundle, first_inner) = (self.bundle(listing)?, self.parts.len());
        let node = validate(self, &bundle)?;
        if self.parts.len() >= limits::EVENT_PARTS {
            let why = format!("an event has at most {} parts", limits::EVENT_PARTS);
            return Err(Stop::Rejected(Reason::Invalid.at(&self.path, why)));
        }
        self.parts.push(Part { bundle, place: self.path.clone(), node, first_inner });
        Ok(Node::Part(self.parts.len() - 1))
    }

    pub fn invalid(&self, element: &Element<'_>, why: impl ToString) -> Stop {
        Stop::Rejected(Reason::Invalid.at(&self.place_of(element), why))
    }

    fn place_of(&self, element: &Element<'_>) -> String {
        format!("{} ({})", self.path, element.position())
    }

    pub fn xml_part(&mut self, listing: &Arc<Listing>, element: &'e Element<'a>) -> Result<Node, Stop> {
        let node = self.part(listing, |finder, bundle| match &bundle.schema {
            Some(Schema::Xsd(xsd)) => xsd.validate(element, finder),
            Some(Schema::Json(_)) => {
                Err(finder.invalid(element, format!("{listing} is a JSON Schema, and this is XML")))
            }
            None => finder.untyped(element),
        })?;
        self.elements.push(element);
        Ok(node)
    }

    /// An element that may hold anything. What no bundle covers in it stays as it is.
    pub fn untyped(&mut self, element: &'e Element<'a>) -> Result<Node, Stop> {
        Node::untyped(element, |inner| {
            self.within(inner.local(), |finder| match inner.namespace() {
                own if !own.is_empty() && own == element.namespace() => finder.declared(inner, |it| it.untyped(inner)),
                _ => finder.foreign(inner, Otherwise::Untyped),
            })
        })
    }

    /// An element that the schema around it describes. A bundle can only claim it by its path, and then both validate it.
    pub fn declared(
        &mut self,
        element: &'e Element<'a>,
        validate: impl FnOnce(&mut Self) -> Result<Node, Stop>,
    ) -> Result<Node, Stop> {
        let Some(listing) = self.host.catalogue().at_path(&self.path, Language::Xml) else { return validate(self) };
        let count = self.parts.len();
        validate(self)?;
        self.parts.truncate(count);
        self.elements.truncate(count);
        self.xml_part(listing, element)
    }

    /// An element that the schema around it leaves open, or the root.
    pub fn foreign(&mut self, element: &'e Element<'a>, otherwise: Otherwise) -> Result<Node, Stop> {
        let (catalogue, namespace) = (self.host.catalogue(), element.namespace());
        let claim = if namespace.is_empty() { Claim::Tag(element.local().into()) } else { Claim::uri(namespace) };
        let listing = (catalogue.at_path(&self.path, Language::Xml))
            .or_else(|| catalogue.get(&claim).filter(|_| !namespace.is_empty()))
            .or_else(|| catalogue.with_tag(element.local(), Language::Xml));
        match (listing, otherwise) {
            (Some(listing), _) => self.xml_part(listing, element),
            (None, Otherwise::Untyped) => self.untyped(element),
            (None, Otherwise::Unknown) => Err(Stop::Unknown(claim, self.place_of(element))),
        }
    }

    pub fn json_part(&mut self, listing: &Arc<Listing>, value: &Value) -> Result<Node, Stop> {
        self.part(listing, |finder, bundle| {
            let mut bare = value.clone();
            bare.as_object_mut().and_then(|fields| fields.remove(SCHEMA_KEY));
            let checked = match &bundle.schema {
                Some(Schema::Json(schema)) => schema.validate(&bare),
                Some(Schema::Xsd(_)) => Err((String::new(), format!("{listing} is an XSD, and this is JSON"))),
                None => Ok(()),
            };
            checked.map_err(|(at, why)| Stop::Rejected(Reason::Invalid.at(&(finder.path.clone() + &at), why)))?;
            finder.json_within(listing, &bare)
        })
    }

    fn json_within(&mut self, outer: &Arc<Listing>, value: &Value) -> Result<Node, Stop> {
        let Value::Object(fields) = value else {
            return self.json_items(value, |finder, item| finder.json_field(outer, None, item));
        };
        let field = |(key, value): (&String, &Value)| {
            let node = self.within(key, |finder| {
                let catalogue = finder.host.catalogue();
                let tagged = || catalogue.with_tag(key, Language::Json).filter(|it| it.name != outer.name);
                finder.json_field(outer, catalogue.at_path(&finder.path, Language::Json).or_else(tagged), value)
            });
            Ok(Field::new(key, node?))
        };
        fields.iter().map(field).collect::<Result<_, _>>().map(Node::Record)
    }

    /// Each item of a list is a part of its own, as a repeated element is.
    fn json_field(
        &mut self,
        outer: &Arc<Listing>,
        claimed: Option<&Arc<Listing>>,
        value: &Value,
    ) -> Result<Node, Stop> {
        match (value[SCHEMA_KEY].as_str(), claimed) {
            _ if value.is_array() => self.json_items(value, |finder, item| finder.json_field(outer, claimed, item)),
            (Some(uri), None) => self.json_part(self.named(uri)?, value),
            (_, Some(listing)) => self.json_part(listing, value),
            (None, None) => self.json_within(outer, value),
        }
    }

    fn json_items(
        &mut self,
        value: &Value,
        mut read: impl FnMut(&mut Self, &Value) -> Result<Node, Stop>,
    ) -> Result<Node, Stop> {
        let Value::Array(items) = value else { return Ok(Node::Value(value.clone())) };
        items.iter().map(|item| read(self, item)).collect::<Result<_, _>>().map(Node::List)
    }
}
