//! The document as XPath sees it, and what a stylesheet makes.

use std::fmt::Write as _;

use uppsala::QName;

use crate::xml::{self, Child, Element, Escaped, SPACE};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Root,
    Element,
    Attribute,
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Axis {
    Ancestor,
    AncestorOrSelf,
    Attribute,
    Child,
    Descendant,
    DescendantOrSelf,
    Following,
    FollowingSibling,
    Parent,
    Preceding,
    PrecedingSibling,
    Itself,
}

#[derive(Clone, Default)]
pub(super) struct Name {
    pub namespace: String,
    pub prefix: String,
    pub local: String,
}

impl Name {
    fn of(name: &QName<'_>) -> Self {
        let prefix = name.prefix.as_deref().unwrap_or_default().into();
        Self { namespace: xml::namespace(name).into(), prefix, local: name.local_name.to_string() }
    }

    pub fn whole(&self) -> String {
        if self.prefix.is_empty() { self.local.clone() } else { format!("{}:{}", self.prefix, self.local) }
    }

    pub fn size(&self) -> usize {
        self.namespace.len() + self.prefix.len() + self.local.len()
    }
}

pub(super) struct Node {
    pub kind: Kind,
    pub name: Name,
    pub text: String,
    pub parent: Option<usize>,
    /// The place after all that is inside it.
    pub end: usize,
}

/// In the order of the document, where an element's attributes come straight after it.
pub(super) struct Tree(pub Vec<Node>);

impl Tree {
    pub fn new(root: &Element<'_>, strips_space: bool) -> Self {
        let mut tree = Self(Vec::new());
        tree.push((Kind::Root, Name::default(), ""), None);
        tree.add(root, 0, strips_space);
        tree.0[0].end = tree.0.len();
        tree
    }

    fn push(&mut self, (kind, name, text): (Kind, Name, &str), parent: Option<usize>) {
        self.0.push(Node { kind, name, text: text.into(), parent, end: self.0.len() + 1 });
    }

    fn add(&mut self, element: &Element<'_>, parent: usize, strips_space: bool) {
        let place = self.0.len();
        self.push((Kind::Element, Name::of(&element.name), ""), Some(parent));
        element
            .attributes
            .iter()
            .for_each(|it| self.push((Kind::Attribute, Name::of(&it.name), &it.value), Some(place)));
        for child in &element.children {
            match child {
                Child::Element(inner) => self.add(inner, place, strips_space),
                Child::Text(text) if strips_space && text.trim_matches(SPACE).is_empty() => {}
                Child::Text(text) => self.push((Kind::Text, Name::default(), text), Some(place)),
            }
        }
        self.0[place].end = self.0.len();
    }

    pub fn text(&self, node: usize) -> String {
        let inside = self.0[node + 1..self.0[node].end].iter().filter(|it| it.kind == Kind::Text);
        [&self.0[node]].into_iter().chain(inside).map(|it| it.text.as_str()).collect()
    }

    /// The nodes of an axis, the nearest first.
    pub fn along(&self, axis: Axis, node: usize) -> Vec<usize> {
        let (nodes, Node { parent, end, kind, .. }) = (&self.0, &self.0[node]);
        let is_content = |it: &usize| nodes[*it].kind != Kind::Attribute;
        let under = |parent: usize| {
            std::iter::successors(Some(parent + 1), |it| Some(nodes.get(*it)?.end))
                .take_while(move |it| *it < nodes[parent].end)
        };
        let siblings = || parent.filter(|_| *kind != Kind::Attribute).into_iter().flat_map(under).filter(is_content);
        let upward = |from| std::iter::successors(from, |it: &usize| nodes[*it].parent).collect();
        match axis {
            Axis::Itself => vec![node],
            Axis::Parent => Vec::from_iter(*parent),
            Axis::Ancestor => upward(*parent),
            Axis::AncestorOrSelf => upward(Some(node)),
            Axis::Attribute => under(node).take_while(|it| !is_content(it)).collect(),
            Axis::Child => under(node).filter(is_content).collect(),
            Axis::Descendant => (node + 1..*end).filter(is_content).collect(),
            Axis::DescendantOrSelf => [node].into_iter().chain((node + 1..*end).filter(is_content)).collect(),
            Axis::Following => (*end..nodes.len()).filter(is_content).collect(),
            Axis::Preceding => (0..node).rev().filter(|it| nodes[*it].end <= node).filter(is_content).collect(),
            Axis::FollowingSibling => siblings().filter(|it| *it > node).collect(),
            Axis::PrecedingSibling => {
                Vec::from_iter(siblings().take_while(|it| *it < node)).into_iter().rev().collect()
            }
        }
    }
}

#[derive(Clone)]
pub(super) enum Made {
    Element(Name, Vec<Made>),
    Attribute(Name, String),
    Text(String),
}

pub(super) fn text_of(made: &[Made]) -> String {
    let text = |it: &Made| match it {
        Made::Element(_, inner) => text_of(inner),
        Made::Attribute(..) => String::new(),
        Made::Text(text) => text.clone(),
    };
    made.iter().map(text).collect()
}

impl Made {
    /// Each name declares its own namespace, so no prefix can be mistaken.
    pub fn write(&self, out: &mut String) {
        let (name, inner) = match self {
            Self::Element(name, inner) => (name, inner),
            Self::Text(text) => {
                return out.push_str(&Escaped(text).to_string().replace("&#10;", "\n").replace("&#9;", "\t"));
            }
            Self::Attribute(..) => return,
        };
        let (tag, colon) = (name.whole(), if name.prefix.is_empty() { "" } else { ":" });
        let _ = write!(out, "<{tag} xmlns{colon}{}=\"{}\"", name.prefix, Escaped(&name.namespace));
        let mut attributes = std::collections::BTreeMap::new();
        for it in inner {
            if let Self::Attribute(name, value) = it {
                attributes.insert((name.namespace.as_str(), &name.local), value);
            }
        }
        for (number, ((namespace, local), value)) in attributes.into_iter().enumerate() {
            let _ = match namespace {
                "" => write!(out, " {local}"),
                xml::XML => write!(out, " xml:{local}"),
                _ => write!(out, " xmlns:_{number}=\"{}\" _{number}:{local}", Escaped(namespace)),
            };
            let _ = write!(out, "=\"{}\"", Escaped(value));
        }
        out.push('>');
        inner.iter().for_each(|it| it.write(out));
        let _ = write!(out, "</{tag}>");
    }
}
