//! From a schema's sequences, choices and groups to the particles that an automaton is made of.

use wvm_types::limits;

use super::{
    Strictness, Wildcard,
    compile::Compiler,
    content::{Particle, Term, too_large},
    documents::Source,
};

impl<'d> Compiler<'d> {
    pub fn particle(&mut self, it: Source<'d>) -> Result<Particle, String> {
        self.room = self.room.checked_sub(1).ok_or_else(|| it.wrong(too_large()))?;
        let count = |attribute: &str| match it.get(attribute).map_or("1", str::trim) {
            "unbounded" if attribute == "maxOccurs" => Ok(usize::MAX),
            text => text.parse().map_err(|_| it.wrong(format_args!("`{attribute}` is a count, and not {text:?}"))),
        };
        let (least, most) = (count("minOccurs")?, count("maxOccurs")?);
        if least > most {
            return Err(it.wrong("`minOccurs` is above `maxOccurs`, which is 1 unless it is given"));
        }
        let mut inner = || self.nested(it, |compiler| it.children().map(|inner| compiler.particle(inner)).collect());
        let term = match it.tag() {
            "sequence" => Term::Sequence(inner()?),
            "choice" => Term::Choice(inner()?),
            "all" => Term::All(inner()?),
            "any" => Term::Any(wildcard(it)?),
            "group" => {
                let (_, group) = self.referred("group", it, "ref")?;
                let body = group.children().next().ok_or_else(|| group.wrong("this group is empty"))?;
                self.particle(body)?.term
            }
            _ if it.get("ref").is_some() => {
                let (name, declaration) = self.referred("element", it, "ref")?;
                Term::Element(self.top_element(&name, declaration)?)
            }
            _ => Term::Element(self.local_element(it)?),
        };
        // No event has room for more elements than that.
        Ok(Particle { least, most: (most < limits::EVENT_BYTES / 2).then_some(most), term })
    }

    fn local_element(&mut self, it: Source<'d>) -> Result<usize, String> {
        let address = std::ptr::from_ref(it.element).addr();
        if !self.locals.contains_key(&address) {
            let element = self.element(it.local_name()?, it)?;
            self.locals.insert(address, element);
        }
        Ok(self.locals[&address])
    }
}

pub(super) fn wildcard(it: Source<'_>) -> Result<Wildcard, String> {
    let strictness = match it.one_of("processContents", &["strict", "lax", "skip"])? {
        "strict" => Strictness::Strict,
        "lax" => Strictness::Lax,
        _ => Strictness::Skip,
    };
    let (given, own) = (it.get("namespace").map_or("##any", str::trim), it.document.namespace.as_str());
    let namespaces = given.split_whitespace().flat_map(|word| match word {
        "##any" => vec![],
        "##other" => vec![own, ""],
        "##targetNamespace" => vec![own],
        "##local" => vec![""],
        uri => vec![uri],
    });
    let is_inverse = matches!(given, "##any" | "##other");
    Ok(Wildcard { namespaces: namespaces.map(str::to_owned).collect(), is_inverse, strictness })
}
