//! Which elements may follow which: Glushkov's automaton, with one state for each place that an element can have.

use std::collections::HashMap;

use wvm_types::limits;

use super::{Declaration, Wildcard};

#[derive(Clone, Debug)]
pub(super) struct Particle {
    pub least: usize,
    pub most: Option<usize>,
    pub term: Term,
}

#[derive(Clone, Debug)]
pub(super) enum Term {
    Element(usize),
    Any(Wildcard),
    Sequence(Vec<Particle>),
    Choice(Vec<Particle>),
    All(Vec<Particle>),
}

impl Particle {
    pub fn once(term: Term) -> Self {
        Self { least: 1, most: Some(1), term }
    }

    pub fn is_empty(&self) -> bool {
        self.most == Some(0) || matches!(&self.term, Term::Sequence(inner) | Term::All(inner) if inner.is_empty())
    }

    /// Each name in it, with whether it can come more than once. A wildcard's name is empty.
    fn repeats<'a>(&self, elements: &'a [Declaration]) -> HashMap<&'a str, bool> {
        let mut names = HashMap::new();
        match &self.term {
            Term::Element(element) => _ = names.insert(&*elements[*element].name.local, false),
            Term::Any(_) => _ = names.insert("", false),
            Term::Sequence(inner) | Term::Choice(inner) | Term::All(inner) => {
                let adds_up = !matches!(self.term, Term::Choice(_));
                for (name, repeats) in inner.iter().flat_map(|it| it.repeats(elements)) {
                    names.entry(name).and_modify(|known| *known |= repeats || adds_up).or_insert(repeats);
                }
            }
        }
        names.values_mut().for_each(|repeats| *repeats |= self.most != Some(1));
        names
    }
}

pub(super) fn too_large() -> String {
    format!("the schema has over {} states: write a large `maxOccurs` as \"unbounded\"", limits::SCHEMA_STATES)
}

pub(super) struct State {
    /// An element or a wildcard, for all but the start.
    pub term: Term,
    pub is_list: bool,
    pub next: Vec<usize>,
    pub is_final: bool,
}

pub(super) struct Automaton {
    /// The first is the start.
    pub states: Vec<State>,
    /// For `xs:all`, where no state may come twice: those that must come, unless none does.
    pub each_once: Option<Vec<usize>>,
}

/// A piece of an automaton: the states that it can begin and end with.
struct Piece {
    first: Vec<usize>,
    last: Vec<usize>,
    may_be_empty: bool,
}

const NOTHING: Piece = Piece { first: Vec::new(), last: Vec::new(), may_be_empty: true };

struct Builder<'a> {
    states: Vec<State>,
    elements: &'a [Declaration],
    repeats: HashMap<&'a str, bool>,
    room: &'a mut usize,
}

impl Automaton {
    pub fn new(particle: &Particle, elements: &[Declaration], room: &mut usize) -> Result<Self, String> {
        let start = State { term: Term::Sequence(Vec::new()), is_list: false, next: Vec::new(), is_final: false };
        let mut builder = Builder { states: vec![start], elements, repeats: particle.repeats(elements), room };
        let (whole, each_once) = match &particle.term {
            Term::All(inner) => {
                if particle.most != Some(1) || inner.iter().any(|it| it.most.is_none_or(|most| most > 1)) {
                    return Err("xs:all and the elements in it come at most once".into());
                }
                let inner: Vec<&Particle> = inner.iter().filter(|it| !it.is_empty()).collect();
                let required: Vec<usize> =
                    (1..).zip(&inner).filter(|(_, it)| it.least > 0).map(|(state, _)| state).collect();
                let any = Term::Choice(inner.into_iter().map(|it| Particle::once(it.term.clone())).collect());
                let least = usize::from(particle.least > 0 && !required.is_empty());
                (builder.particle(&Particle { least, most: None, term: any })?, Some(required))
            }
            _ => (builder.particle(particle)?, None),
        };
        let mut states = builder.states;
        whole.last.iter().for_each(|state| states[*state].is_final = true);
        (states[0].next, states[0].is_final) = (whole.first, whole.may_be_empty);
        Ok(Self { states, each_once })
    }
}

impl Builder<'_> {
    fn spend(&mut self, count: usize) -> Result<(), String> {
        *self.room = self.room.checked_sub(count).ok_or_else(too_large)?;
        Ok(())
    }

    fn link(&mut self, from: &[usize], to: &[usize]) -> Result<(), String> {
        self.spend(from.len() * to.len() / 16)?;
        from.iter().for_each(|state| self.states[*state].next.extend(to));
        Ok(())
    }

    fn then(&mut self, mut a: Piece, mut b: Piece) -> Result<Piece, String> {
        self.link(&a.last, &b.first)?;
        a.first.extend(b.first.iter().filter(|_| a.may_be_empty));
        b.last.extend(a.last.iter().filter(|_| b.may_be_empty));
        Ok(Piece { first: a.first, last: b.last, may_be_empty: a.may_be_empty && b.may_be_empty })
    }

    /// A count is written out, from its end: `a{1,3}` is `a(a(a)?)?`.
    fn particle(&mut self, Particle { least, most, term }: &Particle) -> Result<Piece, String> {
        let (copies, mut rest) = (most.unwrap_or(1.max(*least)), NOTHING);
        for number in (0..copies).rev() {
            let one = self.term(term)?;
            if most.is_none() && number + 1 == copies {
                self.link(&one.last, &one.first)?;
            }
            rest = self.then(one, rest)?;
            rest.may_be_empty |= number >= *least;
        }
        Ok(rest)
    }

    fn term(&mut self, term: &Term) -> Result<Piece, String> {
        self.spend(1)?;
        let name = match term {
            Term::Element(element) => &*self.elements[*element].name.local,
            Term::Any(_) => "",
            Term::All(_) => return Err("xs:all is the whole of a type's content, or none of it".into()),
            Term::Sequence(inner) => {
                return inner.iter().try_fold(NOTHING, |before, it| {
                    let piece = self.particle(it)?;
                    self.then(before, piece)
                });
            }
            Term::Choice(inner) => {
                return inner.iter().try_fold(Piece { may_be_empty: false, ..NOTHING }, |mut all, it| {
                    let piece = self.particle(it)?;
                    all.first.extend(piece.first);
                    all.last.extend(piece.last);
                    Ok(Piece { may_be_empty: all.may_be_empty || piece.may_be_empty, ..all })
                });
            }
        };
        let state = vec![self.states.len()];
        self.states.push(State { term: term.clone(), is_list: self.repeats[name], next: Vec::new(), is_final: false });
        Ok(Piece { first: state.clone(), last: state, may_be_empty: false })
    }
}
