//! From a schema's attributes and their groups to those of a type.

use super::{
    Attribute, Name, Type, builtin, compile::Compiler, content::too_large, documents::Source, particles::wildcard,
};
use crate::xml::XML;

impl<'d> Compiler<'d> {
    pub fn attribute(&mut self, name: Name, it: Source<'d>) -> Result<Attribute, String> {
        let kind = self.simple_type_of(it, "type")?.unwrap_or_else(builtin::any);
        let preset = it.preset();
        preset.iter().try_for_each(|preset| kind.read(&preset.text).map(drop)).map_err(|why| it.wrong(why))?;
        Ok(Attribute { name, kind: Some(kind), is_required: false, preset })
    }

    /// Adds those of `body` to those that a type has inherited, or replaces them.
    pub fn add_attributes(&mut self, body: Source<'d>, to: &mut Type) -> Result<(), String> {
        let inherited = to.other_attributes.len();
        self.gather_attributes(body, to)?;
        match to.other_attributes.len() - inherited {
            0 | 1 => Ok(()),
            _ => Err(body.wrong("more than one xs:anyAttribute in a type and its groups is not supported")),
        }
    }

    fn gather_attributes(&mut self, body: Source<'d>, to: &mut Type) -> Result<(), String> {
        for it in body.children() {
            self.room = self.room.checked_sub(1).ok_or_else(|| it.wrong(too_large()))?;
            match it.tag() {
                "anyAttribute" => to.other_attributes.push(wildcard(it)?),
                "attributeGroup" => {
                    let (_, group) = self.referred("attributeGroup", it, "ref")?;
                    self.nested(it, |compiler| compiler.gather_attributes(group, to))?;
                }
                "attribute" => {
                    let used = self.attribute_use(it)?;
                    to.attributes.retain(|known| known.name != used.name);
                    to.attributes.push(used);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn attribute_use(&mut self, it: Source<'d>) -> Result<Attribute, String> {
        let declared = match it.get("ref").map(|name| it.resolve(name)).transpose()? {
            None => self.attribute(it.local_name()?, it)?,
            // `xml:lang` and its like need no file of their own.
            Some(name) if name.namespace == XML && !self.tops.contains_key(&("attribute", name.clone())) => {
                self.attribute(name, it)?
            }
            Some(_) => {
                let (name, declaration) = self.referred("attribute", it, "ref")?;
                self.attribute(name, declaration)?
            }
        };
        let usage = it.one_of("use", &["optional", "required", "prohibited"])?;
        Ok(Attribute {
            name: declared.name,
            kind: declared.kind.filter(|_| usage != "prohibited"),
            is_required: usage == "required",
            preset: it.preset().or(declared.preset),
        })
    }
}
