//! XML as a tree of elements and text. Comments, processing instructions, CDATA marks and entities are gone from it.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt::{self, Write as _},
    sync::{Arc, LazyLock},
};

use encoding_rs::Encoding;
use uppsala::{Attribute, PullEvent, PullParser, QName};
use wvm_types::{limits, text::clip};

pub(crate) const XML: &str = "http://www.w3.org/XML/1998/namespace";
pub(crate) const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// Whether a media type is one of XML's.
pub fn is_xml(content_type: &str) -> bool {
    let kind = content_type.split(';').next().unwrap_or_default().trim().to_lowercase();
    kind.ends_with("/xml") || kind.ends_with("+xml")
}

/// The text of a document. As RFC 7303 has it, a BOM goes before the media type's `charset`, and that before the declaration.
pub fn decode(bytes: &[u8], content_type: &str) -> Result<String, String> {
    static LABEL: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
        regex::bytes::Regex::new(r#"(?i-u)(?:;\s*charset|^<\?xml\s[^>]*encoding)\s*=\s*["']?([\w.:-]+)"#)
            .expect("it is a pattern")
    });
    let labelled = [content_type.as_bytes(), &bytes[..bytes.iter().take(200).take_while(|it| **it != b'>').count()]];
    let label =
        labelled.into_iter().find_map(|text| LABEL.captures(text)?.get(1)).map_or(&b"utf-8"[..], |it| it.as_bytes());
    let encoding = Encoding::for_label(label)
        .ok_or_else(|| format!("there is no encoding {:?}: send UTF-8", String::from_utf8_lossy(label)))?;
    // A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    let encoding = if bytes.starts_with(b"<?") { encoding.output_encoding() } else { encoding };
    match encoding.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        (_, used, _) => Err(format!("the XML is not in {}: declare its encoding, or send UTF-8", used.name())),
    }
}

#[derive(Debug)]
struct Scope<'a> {
    declared: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    outer: Option<Arc<Scope<'a>>>,
}

#[derive(Debug)]
pub(crate) struct Element<'a> {
    pub name: QName<'a>,
    pub attributes: Vec<Attribute<'a>>,
    pub children: Vec<Child<'a>>,
    scope: Option<Arc<Scope<'a>>>,
    declares: bool,
    /// The document up to its `<`.
    before: &'a str,
}

#[derive(Debug)]
pub(crate) enum Child<'a> {
    Element(Element<'a>),
    Text(Cow<'a, str>),
}

/// The root element. Nothing outside the text is ever read.
pub(crate) fn parse(text: &str) -> Result<Element<'_>, String> {
    let parser = PullParser::new(text).with_max_depth(limits::XML_DEPTH).with_max_entity_expansion(limits::EVENT_BYTES);
    let (mut open, mut root) = (Vec::<Element<'_>>::new(), None);
    for event in parser {
        match event.map_err(|why| why.to_string())? {
            PullEvent::Doctype(doctype) => check_doctype(&doctype)?,
            PullEvent::StartElement { name, attributes, namespace_declarations: declared, byte_start, .. } => {
                let (outer, declares) = (open.last().and_then(|it| it.scope.clone()), !declared.is_empty());
                let scope = if declares { Some(Arc::new(Scope { declared, outer })) } else { outer };
                let before = text.get(..byte_start).unwrap_or_default();
                open.push(Element { name, attributes, children: Vec::with_capacity(1), scope, declares, before });
            }
            PullEvent::EndElement { .. } => match (open.pop(), open.last_mut()) {
                (Some(ended), Some(parent)) => parent.children.push(Child::Element(ended)),
                (ended, _) => root = ended,
            },
            PullEvent::Text { content, .. } | PullEvent::CData { content, .. } => {
                let Some(parent) = open.last_mut().filter(|_| !content.is_empty()) else { continue };
                match parent.children.last_mut() {
                    Some(Child::Text(earlier)) => earlier.to_mut().push_str(&content),
                    _ => parent.children.push(Child::Text(content)),
                }
            }
            _ => {}
        }
    }
    root.ok_or_else(|| "the XML has no element".into())
}

/// The parser would read these as empty, absent or plain text. And entities made of empty ones would take it for ever.
fn check_doctype(doctype: &str) -> Result<(), String> {
    static BEYOND: LazyLock<regex::Regex> = LazyLock::new(|| {
        regex::Regex::new(r#"<!ATTLIST|<!ENTITY\s+(?:%|\S+\s+(?:SYSTEM|PUBLIC|"[^"]*(?:[<%]|&[^#]|&#0*38;|&#x0*26;)|'[^']*(?:[<%]|&[^#]|&#0*38;|&#x0*26;)))"#)
            .expect("it is a pattern")
    });
    BEYOND.find(doctype).map_or(Ok(()), |found| {
        Err(format!(
            "its DOCTYPE has {:?}: only entities of plain text are read: none may name another, and external ones are never loaded",
            clip(found.as_str(), 80)
        ))
    })
}

pub(crate) fn namespace<'a>(name: &'a QName<'_>) -> &'a str {
    name.namespace_uri.as_deref().unwrap_or_default()
}

pub(crate) fn is_called(name: &QName<'_>, uri: &str, local: &str) -> bool {
    // Comparing two empty strings reads from a dangling address under a mask, which stalls some processors.
    name.local_name == local && if uri.is_empty() { namespace(name).is_empty() } else { namespace(name) == uri }
}

/// A name for a message.
pub(crate) fn label(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { format!("`{name}`") } else { format!("`{name}` of {namespace}") }
}

impl<'a> Element<'a> {
    pub fn local(&self) -> &str {
        &self.name.local_name
    }

    pub fn namespace(&self) -> &str {
        namespace(&self.name)
    }

    /// One that has no namespace.
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attribute_in("", name)
    }

    pub fn attribute_in(&self, uri: &str, name: &str) -> Option<&str> {
        self.attributes.iter().find(|it| is_called(&it.name, uri, name)).map(|it| &*it.value)
    }

    pub fn elements(&self) -> impl Iterator<Item = &Self> {
        self.children.iter().filter_map(|child| if let Child::Element(it) = child { Some(it) } else { None })
    }

    /// Its own, without that of the elements in it.
    pub fn text(&self) -> Cow<'_, str> {
        match &self.children[..] {
            [Child::Text(only)] => Cow::Borrowed(only),
            all => all.iter().filter_map(|it| if let Child::Text(text) = it { Some(&**text) } else { None }).collect(),
        }
    }

    pub fn has_words(&self) -> bool {
        self.children.iter().any(|it| matches!(it, Child::Text(text) if text.bytes().any(|byte| byte > b' ')))
    }

    /// The prefixes in scope with their namespaces, the innermost first.
    pub fn prefixes(&self) -> impl Iterator<Item = (&str, &str)> {
        let scopes = std::iter::successors(self.scope.as_deref(), |scope| scope.outer.as_deref());
        scopes.flat_map(|scope| &scope.declared).map(|(prefix, uri)| (&**prefix, &**uri))
    }

    /// The namespace and the local part of a name that is written in it.
    pub fn resolve<'n>(&self, name: &'n str) -> Result<(&str, &'n str), String> {
        let name = name.trim_matches(SPACE);
        let (prefix, local) = name.split_once(':').unwrap_or(("", name));
        let found = self.prefixes().chain([("", ""), ("xml", XML)]).find(|(known, _)| *known == prefix);
        Ok((found.ok_or_else(|| format!("the prefix of `{name}` is not declared"))?.1, local))
    }

    /// Its line and column.
    pub fn position(&self) -> String {
        let column = self.before.chars().rev().take_while(|c| *c != '\n').count();
        format!("{}:{}", self.before.matches('\n').count() + 1, column + 1)
    }

    /// Writes it as a document. `other` may write an element in it some other way, and says whether it did.
    pub fn write(&self, out: &mut String, other: &mut impl FnMut(&Self, &mut String) -> bool) {
        let mut inherited = BTreeMap::new();
        self.prefixes().chain([("", "")]).for_each(|(prefix, uri)| _ = inherited.entry(prefix).or_insert(uri));
        self.write_with(inherited.into_iter(), out, other);
    }

    fn write_with<'p>(
        &self,
        prefixes: impl Iterator<Item = (&'p str, &'p str)>,
        out: &mut String,
        other: &mut impl FnMut(&Self, &mut String) -> bool,
    ) {
        let _ = write!(out, "<{}", self.name.prefixed_name());
        for (prefix, uri) in prefixes {
            let _ = write!(out, " xmlns{}{prefix}=\"{}\"", if prefix.is_empty() { "" } else { ":" }, Escaped(uri));
        }
        for it in &self.attributes {
            let _ = write!(out, " {}=\"{}\"", it.name.prefixed_name(), Escaped(&it.value));
        }
        out.push('>');
        for child in &self.children {
            match child {
                Child::Text(text) => _ = write!(out, "{}", Escaped(text)),
                Child::Element(inner) if other(inner, out) => {}
                Child::Element(inner) => {
                    let own = inner.scope.as_ref().filter(|_| inner.declares).map_or(0, |it| it.declared.len());
                    inner.write_with(inner.prefixes().take(own), out, other);
                }
            }
        }
        let _ = write!(out, "</{}>", self.name.prefixed_name());
    }
}

/// Text that reads back the same, in an element or in an attribute.
pub(crate) struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '<' | '>' | '&' | '"' | '\t' | '\r' | '\n' => write!(f, "&#{};", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}
