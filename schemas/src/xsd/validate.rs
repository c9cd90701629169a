//! Validates one part, and gives its data.

use std::collections::HashSet;

use serde_json::Value;
use wvm_types::text::{clip, join};

use super::{
    Content, Declaration, Name, Preset, Strictness, Type, XSI, Xsd,
    content::{Automaton, Term},
    simple::Simple,
};
use crate::{
    parts::{Finder, Otherwise, Stop},
    shape::{Field, Node, TEXT},
    xml::{self, Element},
};

struct Validator<'x> {
    xsd: &'x Xsd,
    ids: HashSet<String>,
    /// Lists of states that are no longer in use.
    spare: Vec<[Vec<usize>; 2]>,
}

impl Xsd {
    pub fn validate<'e, 'a>(&self, root: &'e Element<'a>, finder: &mut Finder<'_, 'e, 'a>) -> Result<Node, Stop> {
        let declaration = self.top(root).ok_or_else(|| {
            let (name, known) = (xml::label(root.namespace(), root.local()), clip(&join(self.tags(), ", "), 200));
            let namespace = self.namespace.as_deref().unwrap_or("no namespace");
            finder.invalid(root, format!("its schema has no element {name} at the top, but {known} in {namespace}"))
        })?;
        Validator { xsd: self, ids: HashSet::new(), spare: Vec::new() }.element(declaration, root, finder)
    }

    fn top(&self, element: &Element<'_>) -> Option<&Declaration> {
        self.top_elements.get(&Name::new((element.namespace(), element.local()))).map(|it| &self.elements[*it])
    }

    /// That of the element itself or of one that may stand in for it.
    fn matching(&self, declared: usize, element: &Element<'_>) -> Option<&Declaration> {
        let substitutes = self.elements[declared].substitutes.iter();
        [&declared].into_iter().chain(substitutes).map(|it| &self.elements[*it]).find(|it| it.name.is(&element.name))
    }

    fn takes(&self, term: &Term, element: &Element<'_>) -> bool {
        match term {
            Term::Element(declared) => self.matching(*declared, element).is_some(),
            Term::Any(wildcard) => wildcard.takes(element.namespace()),
            _ => false,
        }
    }

    /// What may come as one of these states.
    fn expected(&self, automaton: &Automaton, states: impl Iterator<Item = usize>, around: &Element<'_>) -> String {
        let mut names: Vec<String> = Vec::new();
        for state in states {
            let name = match automaton.states[state].term {
                Term::Element(it) if self.elements[it].name.namespace == around.namespace() => {
                    format!("`{}`", self.elements[it].name.local)
                }
                Term::Element(it) if self.elements[it].name.namespace.is_empty() => {
                    format!("{} of no namespace", self.elements[it].name)
                }
                Term::Element(it) => self.elements[it].name.to_string(),
                _ => "a part".into(),
            };
            names.extend((names.len() < 12 && !names.contains(&name)).then_some(name));
        }
        if names.is_empty() { "nothing more".into() } else { join(names, " or ") }
    }
}

impl<'x> Validator<'x> {
    fn element<'e, 'a>(
        &mut self,
        declared: &'x Declaration,
        element: &'e Element<'a>,
        finder: &mut Finder<'_, 'e, 'a>,
    ) -> Result<Node, Stop> {
        let (kind, is_nil) = self.kind(declared, element).map_err(|why| finder.invalid(element, why))?;
        let is_fixed =
            |preset: &Preset| preset.is_fixed && !element.children.is_empty() && preset.text != element.text();
        if !matches!(kind.content, Content::Simple(_)) && declared.preset.as_ref().is_some_and(is_fixed) {
            return Err(finder.invalid(element, "it has not its fixed value"));
        }
        if matches!(kind.content, Content::Any) && !is_nil {
            return finder.untyped(element);
        }
        let mut fields = self.attributes(kind, element).map_err(|why| finder.invalid(element, why))?;
        let text = match &kind.content {
            Content::Elements { automaton, is_mixed } if !is_nil => {
                let is_empty = automaton.states.len() == 1;
                if !is_mixed && (element.has_words() || is_empty && !element.text().is_empty()) {
                    return Err(finder.invalid(element, "it may have no text"));
                }
                self.children(automaton, element, &mut fields, finder)?;
                fields.extend(element.has_words().then(|| Field::new(TEXT, Node::Value(element.text().into()))));
                return Ok(Node::Record(fields));
            }
            Content::Simple(simple) if !is_nil => {
                let (text, preset) = (element.text(), declared.preset.as_ref());
                let value = match element.elements().next() {
                    Some(inner) => Err(format!("it has a value, and may have no element such as `{}`", inner.local())),
                    None => self.value(
                        simple,
                        preset.filter(|_| text.is_empty()).map_or(&text, |it| &it.text),
                        preset,
                        element,
                    ),
                };
                value.map_err(|why| finder.invalid(element, why))?
            }
            _ => Value::Null,
        };
        if fields.is_empty() && (is_nil || kind.attributes.is_empty() && kind.other_attributes.is_empty()) {
            return Ok(Node::Value(text));
        }
        fields.push(Field::new(TEXT, Node::Value(text)));
        Ok(Node::Record(fields))
    }

    /// The type that an element has, and whether it is nil.
    fn kind(&self, declared: &Declaration, element: &Element<'_>) -> Result<(&'x Type, bool), String> {
        let mut kind = declared.kind;
        if let Some(name) = element.attribute_in(XSI, "type") {
            let named = self.xsd.top_types.get(&Name::new(element.resolve(name)?));
            kind = *named.ok_or_else(|| format!("its schema has no type `{name}`"))?;
            if !self.xsd.derives(kind, declared.kind, declared.blocks) {
                return Err(format!("`{name}` cannot stand in for the type that it is declared with"));
            }
        }
        let kind = &self.xsd.types[kind];
        match element.attribute_in(XSI, "nil").map(str::trim) {
            _ if declared.is_abstract => Err("it is abstract: send an element that stands in for it".into()),
            _ if kind.is_abstract => Err("its type is abstract: name another with xsi:type".into()),
            Some(_) if !declared.is_nillable => Err("it is not nillable".into()),
            None | Some("false" | "0") => Ok((kind, false)),
            Some("true" | "1")
                if element.children.is_empty() && !declared.preset.as_ref().is_some_and(|it| it.is_fixed) =>
            {
                Ok((kind, true))
            }
            Some("true" | "1") => Err("it is nil, and yet has content".into()),
            Some(_) => Err("xsi:nil is \"true\" or \"false\"".into()),
        }
    }

    fn value(&mut self, kind: &Simple, text: &str, preset: Option<&Preset>, at: &Element<'_>) -> Result<Value, String> {
        let atom = kind.read(text)?;
        if let Some(fixed) = preset.filter(|it| it.is_fixed && !kind.read(&it.text).is_ok_and(|fixed| fixed == atom)) {
            return Err(format!("{:?} is not the fixed value {:?}", clip(text, 80), fixed.text));
        }
        match kind.name {
            "QName" => drop(at.resolve(&atom.text)?),
            "ID" if !self.ids.insert(atom.text.to_string()) => {
                return Err(format!("the ID {:?} is used twice", atom.text));
            }
            _ => {}
        }
        Ok(atom.into_json())
    }

    fn attributes(&mut self, kind: &Type, element: &Element<'_>) -> Result<Vec<Field>, String> {
        let (mut fields, mut found) = (Vec::with_capacity(element.attributes.len() + element.elements().count()), 0);
        for given in &element.attributes {
            let (namespace, name) = (xml::namespace(&given.name), &*given.name.local_name);
            if namespace == XSI && matches!(name, "type" | "nil" | "schemaLocation" | "noNamespaceSchemaLocation") {
                continue;
            }
            let refuse = || format!("the attribute {} is not allowed", xml::label(namespace, name));
            let declared = match kind.attributes.iter().find(|it| it.name.is(&given.name) && it.kind.is_some()) {
                Some(declared) => (found += 1, Some(declared)).1,
                None => {
                    let wildcard = kind.other_attributes.iter().rfind(|it| it.takes(namespace)).ok_or_else(refuse)?;
                    let top = self.xsd.top_attributes.get(&Name::new((namespace, name)));
                    match wildcard.strictness {
                        Strictness::Strict => Some(top.ok_or_else(refuse)?),
                        Strictness::Lax => top,
                        Strictness::Skip => None,
                    }
                }
            };
            let value = match declared.and_then(|it| Some((it.kind.as_ref()?, it.preset.as_ref()))) {
                Some((simple, preset)) => self.value(simple, &given.value, preset, element),
                None => Ok((*given.value).into()),
            };
            fields.push(Field::attribute(name, value.map_err(|why| format!("the attribute `{name}`: {why}"))?));
        }
        let is_given =
            |name: &Name| found == kind.attributes.len() || element.attributes.iter().any(|it| name.is(&it.name));
        for absent in kind.attributes.iter().filter(|it| !is_given(&it.name)) {
            if absent.is_required {
                return Err(format!("the attribute {} is missing", absent.name));
            }
            if let Some((simple, preset)) = absent.kind.as_ref().zip(absent.preset.as_ref()) {
                fields.push(Field::attribute(&absent.name.local, simple.read(&preset.text)?.into_json()));
            }
        }
        Ok(fields)
    }

    fn children<'e, 'a>(
        &mut self,
        automaton: &'x Automaton,
        element: &'e Element<'a>,
        fields: &mut Vec<Field>,
        finder: &mut Finder<'_, 'e, 'a>,
    ) -> Result<(), Stop> {
        let (xsd, states) = (self.xsd, &automaton.states);
        // There is more than one only inside counts that are nested.
        let ([mut current, mut next], mut used) = (self.spare.pop().unwrap_or_default(), Vec::new());
        current.clear();
        current.push(0);
        let onward = |current: &[usize], used: &[usize]| {
            let all = current.iter().flat_map(|it| states[*it].next.iter().copied());
            xsd.expected(automaton, all.filter(|it| !used.contains(it)), element)
        };
        for child in element.elements() {
            let reached = current.iter().flat_map(|it| &states[*it].next).copied();
            next.clear();
            next.extend(reached.filter(|it| xsd.takes(&states[*it].term, child) && !used.contains(it)));
            next.sort_unstable();
            next.dedup();
            let node = finder.within(child.local(), |finder| match next.first().map(|it| &states[*it].term) {
                Some(Term::Element(it)) if let Some(declared) = xsd.matching(*it, child) => {
                    finder.declared(child, |finder| self.element(declared, child, finder))
                }
                Some(Term::Any(wildcard)) => match xsd.top(child) {
                    Some(_) if wildcard.strictness == Strictness::Skip => Ok(Node::plain(child)),
                    Some(declared) => finder.declared(child, |finder| self.element(declared, child, finder)),
                    None => finder.foreign(child, Otherwise::Unknown),
                },
                _ => {
                    let name = xml::label(child.namespace(), child.local());
                    Err(finder.invalid(child, format!("{name} is not expected here, but {}", onward(&current, &used))))
                }
            })?;
            fields.push(Field { name: child.local().into(), is_list: states[next[0]].is_list, node });
            used.extend(next.first().filter(|_| automaton.each_once.is_some()));
            std::mem::swap(&mut current, &mut next);
        }
        let required = automaton.each_once.iter().flatten().copied();
        let mut lacking = required.filter(|it| !used.is_empty() && !used.contains(it)).peekable();
        match (lacking.peek(), current.iter().any(|it| states[*it].is_final)) {
            (Some(_), _) => {
                Err(finder.invalid(element, format!("it lacks {}", xsd.expected(automaton, lacking, element))))
            }
            (None, false) => Err(finder.invalid(element, format!("it lacks {}", onward(&current, &used)))),
            (None, true) => (self.spare.push([current, next]), Ok(())).1,
        }
    }
}
