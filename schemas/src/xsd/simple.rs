//! Simple types and their facets.

use std::{borrow::Cow, cmp::Ordering, sync::Arc};

use regex::Regex;
use wvm_types::{
    limits,
    text::{clip, join},
};

use super::{
    pattern,
    value::{Atom, Meaning, Primitive},
};
use crate::xml::SPACE;

#[derive(Clone)]
enum Variety {
    Atomic(Primitive),
    List(Arc<Simple>),
    Union(Vec<Arc<Simple>>),
}

#[derive(Clone, Copy, PartialEq)]
enum Space {
    Preserve,
    Replace,
    Collapse,
}

#[derive(Clone)]
enum Facet {
    Pattern(Arc<Regex>),
    OneOf(Arc<[Atom<'static>]>),
    /// How a length or a value may compare with this one.
    Length(&'static [Ordering], usize),
    Bound(&'static [Ordering], Atom<'static>),
    TotalDigits(usize),
    FractionDigits(usize),
}

#[derive(Clone)]
pub(super) struct Simple {
    variety: Variety,
    space: Space,
    /// Each with what a value that fails it is told, unless it is of the built-in type.
    facets: Vec<(Facet, Option<Arc<str>>)>,
    /// The built-in type that it comes from.
    pub name: &'static str,
    /// How many types a value may be tried against.
    tries: usize,
}

impl Simple {
    pub fn atomic(primitive: Primitive) -> Self {
        Self { variety: Variety::Atomic(primitive), space: Space::Preserve, facets: Vec::new(), name: "", tries: 1 }
    }

    pub fn list(item: Arc<Self>) -> Self {
        let tries = item.tries;
        Self { variety: Variety::List(item), space: Space::Collapse, facets: Vec::new(), name: "list", tries }
    }

    pub fn union(members: Vec<Arc<Self>>) -> Result<Self, String> {
        let tries = members.iter().map(|it| it.tries).sum();
        if !(1..=limits::LIST_ITEMS).contains(&tries) {
            return Err(format!("a union has from 1 to {} types", limits::LIST_ITEMS));
        }
        Ok(Self { variety: Variety::Union(members), space: Space::Preserve, facets: Vec::new(), name: "union", tries })
    }

    /// Makes it a built-in type, whose facets are no news to anyone.
    pub fn called(mut self, name: &'static str) -> Self {
        self.facets.iter_mut().for_each(|(_, told)| *told = None);
        Self { name, ..self }
    }

    pub fn restrict(&self, facets: &[(&str, &str)]) -> Result<Self, String> {
        use Ordering::{Equal, Greater, Less};
        let mut narrow = self.clone();
        let primitive = if let Variety::Atomic(it) = self.variety { Some(it) } else { None };
        let all = |tag: &str| -> Vec<&str> { facets.iter().filter(|it| it.0 == tag).map(|it| it.1).collect() };
        let mut add = |facet, told: String| narrow.facets.push((facet, Some(told.into())));
        for (tag, text) in facets.iter().copied().filter(|it| !matches!(it.0, "pattern" | "enumeration" | "whiteSpace"))
        {
            let count = || text.trim().parse::<usize>().map_err(|_| format!("xs:{tag} is a count, and not {text:?}"));
            let has_length = matches!(primitive, Some(Primitive::Text | Primitive::Hex | Primitive::Base64))
                || matches!(self.variety, Variety::List(_));
            let is_decimal = matches!(primitive, Some(Primitive::Decimal | Primitive::Integer));
            let is_ordered = is_decimal || matches!(primitive, Some(Primitive::Float | Primitive::Moment));
            let bound = |orders| {
                let meaning = primitive.and_then(|it| it.read(text.trim())).ok_or_else(|| self.is_not(text))?;
                Ok::<_, String>(Facet::Bound(orders, Atom { text: text.trim().to_owned().into(), meaning }))
            };
            let facet = match tag {
                "length" if has_length => Facet::Length(&[Equal], count()?),
                "minLength" if has_length => Facet::Length(&[Equal, Greater], count()?),
                "maxLength" if has_length => Facet::Length(&[Equal, Less], count()?),
                "minInclusive" if is_ordered => bound(&[Equal, Greater])?,
                "minExclusive" if is_ordered => bound(&[Greater])?,
                "maxInclusive" if is_ordered => bound(&[Equal, Less])?,
                "maxExclusive" if is_ordered => bound(&[Less])?,
                "totalDigits" if is_decimal => Facet::TotalDigits(count()?),
                "fractionDigits" if is_decimal => Facet::FractionDigits(count()?),
                _ => return Err(format!("xs:{tag} on a {} is not supported", self.name)),
            };
            add(facet, format!("breaks the {tag} of {text}"));
        }
        if let patterns @ [_, ..] = &all("pattern")[..] {
            add(
                Facet::Pattern(pattern::compile(patterns)?.into()),
                format!("does not match {}", join(patterns, " or ")),
            );
        }
        if let values @ [_, ..] = &all("enumeration")[..] {
            let atoms = values.iter().map(|it| self.read(it).map(Atom::into_owned)).collect::<Result<_, _>>()?;
            add(Facet::OneOf(atoms), format!("is not one of {}", clip(&join(values, ", "), 300)));
        }
        narrow.space = match all("whiteSpace").pop() {
            None => self.space,
            Some("preserve") => Space::Preserve,
            Some("replace") => Space::Replace,
            Some("collapse") => Space::Collapse,
            Some(other) => {
                return Err(format!("xs:whiteSpace is \"preserve\", \"replace\" or \"collapse\", not {other:?}"));
            }
        };
        Ok(narrow)
    }

    fn is_not(&self, text: &str) -> String {
        format!("{:?} is not a valid {}", clip(text, 80), self.name)
    }

    fn normalise<'t>(&self, text: &'t str) -> Cow<'t, str> {
        if self.space == Space::Preserve || text.bytes().all(|byte| byte > b' ') {
            return text.into();
        }
        let (text, odd) = (if self.space == Space::Collapse { text.trim_matches(SPACE) } else { text }, &SPACE[1..]);
        match self.space {
            Space::Replace if text.contains(odd) => text.replace(odd, " ").into(),
            Space::Collapse if text.contains(odd) || text.contains("  ") => {
                join(text.split(SPACE).filter(|word| !word.is_empty()), " ").into()
            }
            _ => text.into(),
        }
    }

    pub fn read<'t>(&self, text: &'t str) -> Result<Atom<'t>, String> {
        let atom = match &self.variety {
            Variety::Atomic(primitive) => {
                let text = self.normalise(text);
                Atom { meaning: primitive.read(&text).ok_or_else(|| self.is_not(&text))?, text }
            }
            Variety::List(item) => {
                let items = text.split(SPACE).filter(|word| !word.is_empty()).map(|word| item.read(word));
                Atom { meaning: Meaning::List(items.collect::<Result<_, _>>()?), text: self.normalise(text) }
            }
            Variety::Union(members) => members
                .iter()
                .find_map(|member| member.read(text).ok())
                .ok_or_else(|| format!("{:?} is of none of the types of its union", clip(text, 80)))?,
        };
        match self.facets.iter().find(|(facet, _)| !facet.holds(&atom)) {
            None => Ok(atom),
            Some((_, None)) => Err(self.is_not(&atom.text)),
            Some((_, Some(told))) => Err(format!("{:?} {told}", clip(&atom.text, 80))),
        }
    }
}

impl Facet {
    fn holds(&self, atom: &Atom<'_>) -> bool {
        match self {
            Self::Pattern(pattern) => pattern.is_match(&atom.text),
            Self::OneOf(values) => values.iter().any(|value| value == atom),
            Self::Length(orders, length) => orders.contains(&atom.length().cmp(length)),
            Self::Bound(orders, bound) => atom.order(bound).is_some_and(|order| orders.contains(&order)),
            Self::TotalDigits(most) => atom.digits().0 <= *most,
            Self::FractionDigits(most) => atom.digits().1 <= *most,
        }
    }
}
