//! How XML becomes JSON and back, and a part's data while the parts inside it are still to be processed.

use std::fmt::Write as _;

use serde_json::{Value, map::Entry};
use wvm_types::Object;

use crate::xml::{Element, Escaped};

pub(crate) const TEXT: &str = "#text";

pub(crate) enum Node {
    Value(Value),
    Record(Vec<Field>),
    List(Vec<Node>),
    /// By its place among the event's parts.
    Part(usize),
}

pub(crate) struct Field {
    pub name: String,
    /// Whether it is a list even when there is only one.
    pub is_list: bool,
    pub node: Node,
}

impl Field {
    pub fn new(name: impl Into<String>, node: Node) -> Self {
        Self { name: name.into(), is_list: false, node }
    }

    pub fn attribute(name: &str, value: Value) -> Self {
        let mut key = String::with_capacity(1 + name.len());
        key.push('@');
        Self::new(key + name, Node::Value(value))
    }
}

/// What has become of a part.
pub(crate) struct Done {
    /// Only a stylesheet gives it another.
    pub name: Option<String>,
    pub data: Value,
}

impl Node {
    /// An element that no schema describes. `inner` reads each element in it.
    pub fn untyped<'e, 'a, E>(
        element: &'e Element<'a>,
        mut inner: impl FnMut(&'e Element<'a>) -> Result<Self, E>,
    ) -> Result<Self, E> {
        let mut fields: Vec<Field> =
            element.attributes.iter().map(|it| Field::attribute(&it.name.local_name, (*it.value).into())).collect();
        for child in element.elements() {
            fields.push(Field::new(child.local(), inner(child)?));
        }
        let text = || Self::Value(element.text().into());
        if fields.is_empty() {
            return Ok(text());
        }
        fields.extend(element.has_words().then(|| Field::new(TEXT, text())));
        Ok(Self::Record(fields))
    }

    pub fn plain(element: &Element<'_>) -> Self {
        let Ok(node) = Self::untyped(element, |inner| Ok::<_, std::convert::Infallible>(Self::plain(inner)));
        node
    }

    /// The JSON, with its parts as they have become. Nothing if it is a part that was dropped.
    pub fn fill(self, done: &mut [Option<Done>]) -> Option<Done> {
        let data = match self {
            Self::Part(index) => return done[index].take(),
            Self::Value(value) => value,
            Self::List(items) => items.into_iter().filter_map(|item| Some(item.fill(done)?.data)).collect(),
            Self::Record(fields) => {
                let (mut record, mut lists) = (Object::new(), std::collections::BTreeMap::<_, Vec<Value>>::new());
                for Field { name, is_list, node } in fields {
                    let Some(Done { name: new_name, data }) = node.fill(done) else { continue };
                    let name = new_name.unwrap_or(name);
                    if is_list || lists.contains_key(&name) {
                        lists.entry(name).or_default().push(data);
                        continue;
                    }
                    match record.entry(name) {
                        Entry::Vacant(place) => _ = place.insert(data),
                        Entry::Occupied(first) => _ = lists.insert(first.key().clone(), vec![first.remove(), data]),
                    }
                }
                for (name, mut items) in lists {
                    items.splice(..0, record.remove(&name));
                    record.insert(name, items.into());
                }
                record.into()
            }
        };
        Some(Done { name: None, data })
    }
}

/// Writes JSON as the elements that would be read as it.
pub(crate) fn write(name: &str, value: &Value, out: &mut String) -> Result<(), String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let check = |name: &str| match name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) {
        true => Ok(()),
        false => Err(format!("a stylesheet is to read the key {name:?}, which is no name in XML")),
    };
    check(name)?;
    match value {
        Value::Null => {}
        Value::Array(items) => items.iter().try_for_each(|item| write(name, item, out))?,
        Value::Object(fields) => {
            let _ = write!(out, "<{name} xmlns=\"\"");
            for (key, value) in fields.iter().filter_map(|(key, value)| Some((key.strip_prefix('@')?, value))) {
                check(key)?;
                let _ = write!(out, " {key}=\"{}\"", Escaped(&text(value)));
            }
            let _ = write!(out, ">{}", Escaped(&fields.get(TEXT).map(text).unwrap_or_default()));
            for (key, value) in fields.iter().filter(|(key, _)| *key != TEXT && !key.starts_with('@')) {
                write(key, value, out)?;
            }
            let _ = write!(out, "</{name}>");
        }
        _ => _ = write!(out, "<{name} xmlns=\"\">{}</{name}>", Escaped(&text(value))),
    }
    Ok(())
}
