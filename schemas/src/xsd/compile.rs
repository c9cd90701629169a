//! From a schema's declarations to its tables: elements and types.

use std::{collections::HashMap, sync::Arc};

use wvm_types::{limits, text::hint};

use super::{
    ANY_TYPE, Content, Declaration, Name, Type, XS, Xsd, builtin,
    content::{Automaton, Particle, Term},
    documents::{self, Source, Tops},
    simple::Simple,
};
use crate::{Files, xml};

pub(super) struct Compiler<'d> {
    pub xsd: Xsd,
    pub tops: Tops<'d>,
    /// The declaration of each type that has its place and is yet to be built.
    unbuilt: HashMap<usize, Source<'d>>,
    /// Those that are being built, each for the sake of the one before.
    building: Vec<usize>,
    /// The content of each complex type, for those that extend it.
    particles: HashMap<usize, Particle>,
    /// The place of each local element, so that a group that is used twice declares it once.
    pub locals: HashMap<usize, usize>,
    depth: u32,
    /// How much more the automata may grow.
    pub room: usize,
}

impl Xsd {
    pub fn compile(main: &str, files: &dyn Files) -> Result<Self, String> {
        let documents = documents::gather(main, files)?;
        let roots = documents.iter().map(|it| xml::parse(&it.text)).collect::<Result<Vec<_>, _>>()?;
        let namespace = Some(documents[0].namespace.clone()).filter(|it| !it.is_empty());
        let (unbuilt, building, particles, locals) = Default::default();
        let (xsd, tops) = (Self { namespace, ..Self::default() }, documents::tops(&documents, &roots)?);
        let mut compiler =
            Compiler { xsd, tops, unbuilt, building, particles, locals, depth: 0, room: limits::SCHEMA_STATES };
        compiler.all().map(|()| compiler.xsd)
    }
}

impl<'d> Compiler<'d> {
    fn all(&mut self) -> Result<(), String> {
        self.xsd.types.push(Type { is_complex: true, ..Type::default() });
        self.xsd.top_types.insert(Name::new((XS, "anyType")), ANY_TYPE);
        for (name, base, simple) in builtin::all() {
            let base = self.xsd.top_types[&Name::new((XS, base))];
            self.xsd.top_types.insert(Name::new((XS, name)), self.xsd.types.len());
            self.xsd.types.push(Type { base, content: Content::Simple(simple.clone()), ..Type::default() });
        }
        let mut tops: Vec<_> = self.tops.iter().map(|((sort, name), it)| (*sort, name.clone(), *it)).collect();
        tops.sort_by_key(|(sort, name, _)| (*sort != "type", name.namespace.clone(), name.local.clone()));
        for (sort, name, it) in &tops {
            match *sort {
                "type" => {
                    let kind = self.reserve(*it);
                    self.xsd.top_types.insert(name.clone(), kind);
                }
                "element" => drop(self.top_element(name, *it)?),
                "attribute" => {
                    let attribute = self.attribute(name.clone(), *it)?;
                    self.xsd.top_attributes.insert(name.clone(), attribute);
                }
                _ => {}
            }
        }
        // Building one type may reserve more.
        let mut kind = 0;
        while kind < self.xsd.types.len() {
            self.build(kind)?;
            kind += 1;
        }
        tops.iter().filter(|(sort, ..)| *sort == "element").try_for_each(|(_, name, it)| self.substitute(name, *it))
    }

    /// Guards the way from one declaration to another that it names.
    pub fn nested<T>(
        &mut self,
        at: Source<'d>,
        work: impl FnOnce(&mut Self) -> Result<T, String>,
    ) -> Result<T, String> {
        if self.depth >= limits::SCHEMA_DEPTH {
            return Err(at.wrong(format_args!("this refers to itself, or goes over {} deep", limits::SCHEMA_DEPTH)));
        }
        self.depth += 1;
        (work(self), self.depth -= 1).0
    }

    /// The declaration that an attribute of `at` names.
    pub fn referred(&self, sort: &'static str, at: Source<'d>, attribute: &str) -> Result<(Name, Source<'d>), String> {
        let name = at.resolve(at.required(attribute)?)?;
        let known = || self.tops.keys().filter(|(its, _)| *its == sort).map(|(_, name)| &name.local);
        let found = self.tops.get(&(sort, name.clone())).copied();
        found.map(|it| (name.clone(), it)).ok_or_else(|| at.wrong(missing(sort, &name, known())))
    }

    fn reserve(&mut self, declaration: Source<'d>) -> usize {
        self.unbuilt.insert(self.xsd.types.len(), declaration);
        self.xsd.types.push(Type::default());
        self.xsd.types.len() - 1
    }

    fn named_type(&self, at: Source<'d>, name: &str) -> Result<usize, String> {
        let (name, known) = (at.resolve(name)?, &self.xsd.top_types);
        known.get(&name).copied().ok_or_else(|| at.wrong(missing("type", &name, known.keys().map(|it| &it.local))))
    }

    /// The type that `at` names with this attribute or declares inside it. It may be yet to be built.
    fn type_of(&mut self, at: Source<'d>, attribute: &str) -> Result<Option<usize>, String> {
        match (at.get(attribute), at.child(&["simpleType", "complexType"])) {
            (Some(name), None) => self.named_type(at, name).map(Some),
            (None, inner) => Ok(inner.map(|it| self.reserve(it))),
            _ => Err(at.wrong(format_args!("give `{attribute}` or a type inside, not both"))),
        }
    }

    pub fn simple_type_of(&mut self, at: Source<'d>, attribute: &str) -> Result<Option<Arc<Simple>>, String> {
        self.type_of(at, attribute)?.map(|kind| self.simple(at, kind)).transpose()
    }

    fn simple(&mut self, at: Source<'d>, kind: usize) -> Result<Arc<Simple>, String> {
        match self.base(at, kind)? {
            Type { content: Content::Simple(simple), is_complex: false, .. } => Ok(simple),
            _ => Err(at.wrong("this takes a simple type")),
        }
    }

    /// A type that `at` is made from.
    fn base(&mut self, at: Source<'d>, kind: usize) -> Result<Type, String> {
        if self.building.contains(&kind) {
            return Err(at.wrong("this type is made from itself"));
        }
        self.nested(at, |it| it.build(kind)).map(|()| self.xsd.types[kind].clone())
    }

    fn build(&mut self, kind: usize) -> Result<(), String> {
        let Some(it) = self.unbuilt.remove(&kind) else { return Ok(()) };
        self.building.push(kind);
        self.xsd.types[kind] =
            if it.tag() == "simpleType" { self.build_simple(it)? } else { self.build_complex(it, kind)? };
        self.building.pop();
        Ok(())
    }

    fn build_simple(&mut self, declaration: Source<'d>) -> Result<Type, String> {
        let it = declaration.children().next().ok_or_else(|| declaration.wrong("this type is empty"))?;
        let lacks = || it.wrong(format_args!("xs:{} names no type", it.tag()));
        let mut base = self.xsd.top_types[&Name::new((XS, "anySimpleType"))];
        let simple = match it.tag() {
            "list" => Simple::list(self.simple_type_of(it, "itemType")?.ok_or_else(lacks)?),
            "union" => {
                let named = it.get("memberTypes").unwrap_or_default().split_whitespace();
                let mut members = named.map(|name| self.named_type(it, name)).collect::<Result<Vec<_>, _>>()?;
                members.extend(it.children().map(|inner| self.reserve(inner)));
                let members = members.into_iter().map(|kind| self.simple(it, kind)).collect::<Result<_, _>>()?;
                Simple::union(members).map_err(|why| it.wrong(why))?
            }
            _ => {
                base = self.type_of(it, "base")?.ok_or_else(lacks)?;
                restrict(&*self.simple(it, base)?, it)?
            }
        };
        Ok(Type { base, content: Content::Simple(Arc::new(simple)), ..Type::default() })
    }

    fn build_complex(&mut self, declaration: Source<'d>, kind: usize) -> Result<Type, String> {
        let wrapper = declaration.child(&["simpleContent", "complexContent"]);
        let body = wrapper.map_or(Some(declaration), |it| it.children().next());
        let body = body.ok_or_else(|| declaration.wrong("its content needs xs:extension or xs:restriction"))?;
        let base = if wrapper.is_some() { self.named_type(body, body.required("base")?)? } else { ANY_TYPE };
        let (from, is_extension) = (self.base(body, base)?, body.tag() == "extension");
        let content = match (wrapper.map(|it| it.tag()), &from.content) {
            (Some("simpleContent"), Content::Simple(_)) if is_extension => from.content.clone(),
            (Some("simpleContent"), Content::Simple(simple)) => {
                let narrowed = self.simple_type_of(body, "")?;
                Content::Simple(Arc::new(restrict(narrowed.as_ref().unwrap_or(simple), body)?))
            }
            (Some("simpleContent"), _) => return Err(body.wrong("the base of simple content must have simple content")),
            (_, Content::Simple(_)) => return Err(body.wrong("the base has simple content: use xs:simpleContent")),
            (_, Content::Any) if is_extension => return Err(body.wrong("extending xs:anyType is not supported")),
            (_, inherited) => {
                let own =
                    body.child(&["group", "all", "choice", "sequence"]).map(|it| self.particle(it)).transpose()?;
                let mixer = wrapper.filter(|it| it.get("mixed").is_some()).unwrap_or(declaration);
                let is_mixed = mixer.flag("mixed")?
                    || is_extension && own.is_none() && matches!(inherited, Content::Elements { is_mixed: true, .. });
                let both = self.particles.get(&base).filter(|_| is_extension).cloned().into_iter().chain(own);
                let mut both: Vec<Particle> = both.filter(|it| !it.is_empty()).collect();
                let particle = if both.len() == 1 { both.remove(0) } else { Particle::once(Term::Sequence(both)) };
                let automaton =
                    Automaton::new(&particle, &self.xsd.elements, &mut self.room).map_err(|why| body.wrong(why))?;
                self.particles.insert(kind, particle);
                Content::Elements { automaton: Arc::new(automaton), is_mixed }
            }
        };
        let other_attributes = if is_extension { from.other_attributes } else { Vec::new() };
        let (is_abstract, blocks, attributes) = (declaration.flag("abstract")?, declaration.blocks(), from.attributes);
        let mut built =
            Type { base, is_extension, is_complex: true, is_abstract, blocks, attributes, other_attributes, content };
        self.add_attributes(body, &mut built)?;
        Ok(built)
    }

    pub fn top_element(&mut self, name: &Name, it: Source<'d>) -> Result<usize, String> {
        if let Some(known) = self.xsd.top_elements.get(name) {
            return Ok(*known);
        }
        let element = self.element(name.clone(), it)?;
        self.xsd.top_elements.insert(name.clone(), element);
        Ok(element)
    }

    fn head(&mut self, it: Source<'d>) -> Result<Option<(usize, Source<'d>)>, String> {
        let Some(_) = it.get("substitutionGroup") else { return Ok(None) };
        let (name, head) = self.referred("element", it, "substitutionGroup")?;
        self.nested(it, |compiler| Ok(Some((compiler.top_element(&name, head)?, head))))
    }

    pub fn element(&mut self, name: Name, it: Source<'d>) -> Result<usize, String> {
        let inherited = self.head(it)?.map(|(head, _)| self.xsd.elements[head].kind);
        let kind = self.type_of(it, "type")?.or(inherited).unwrap_or(ANY_TYPE);
        let (is_nillable, is_abstract) = (it.flag("nillable")?, it.flag("abstract")?);
        let (preset, blocks, substitutes) = (it.preset(), it.blocks(), Vec::new());
        self.xsd.elements.push(Declaration { name, kind, preset, is_nillable, is_abstract, blocks, substitutes });
        Ok(self.xsd.elements.len() - 1)
    }

    /// Lets an element stand in for the head of its group, and for the heads above that.
    fn substitute(&mut self, name: &Name, mut it: Source<'d>) -> Result<(), String> {
        let member = self.xsd.top_elements[name];
        while let Some((head, above)) = self.head(it)? {
            let Declaration { kind, blocks, .. } = self.xsd.elements[head];
            if !blocks.substitution && self.xsd.derives(self.xsd.elements[member].kind, kind, blocks) {
                self.xsd.elements[head].substitutes.push(member);
            }
            it = above;
        }
        Ok(())
    }
}

fn missing<'a>(sort: &str, name: &Name, known: impl Iterator<Item = &'a String>) -> String {
    let known: std::collections::BTreeSet<_> = known.collect();
    match known.contains(&name.local) {
        true => format!("there is no {sort} {name}, but there is one in another namespace: check the prefix"),
        false => format!("there is no {sort} {name}: {}", hint(&name.local, known)),
    }
}

fn restrict(base: &Simple, restriction: Source<'_>) -> Result<Simple, String> {
    let facets = restriction.children().filter(Source::is_facet).map(|it| Ok((it.tag(), it.required("value")?)));
    base.restrict(&facets.collect::<Result<Vec<_>, String>>()?).map_err(|why| restriction.wrong(why))
}
