//! A refusal of all in a stylesheet that would not be run.

use super::XSLT;
use crate::xml::{self, Element};

/// Each element with the attributes that it may have, and where it may stand if not among a template's instructions.
const SUPPORTED: [(&str, &str, &str); 23] = [
    ("stylesheet", "version id exclude-result-prefixes", "/"),
    ("transform", "version id exclude-result-prefixes", "/"),
    ("output", "method indent encoding omit-xml-declaration version media-type standalone", "top"),
    ("strip-space", "elements", "top"),
    ("template", "match name priority mode", "top"),
    ("param", "name select", "top template"),
    ("variable", "name select", "top body"),
    ("apply-templates", "select mode", "body"),
    ("sort", "select data-type order", "apply-templates for-each"),
    ("key", "name match use", "top"),
    ("call-template", "name", "body"),
    ("with-param", "name select", "apply-templates call-template"),
    ("value-of", "select", "body"),
    ("copy-of", "select", "body"),
    ("copy", "", "body"),
    ("text", "", "body"),
    ("if", "test", "body"),
    ("choose", "", "body"),
    ("when", "test", "choose"),
    ("otherwise", "", "choose"),
    ("for-each", "select", "body"),
    ("element", "name namespace", "body"),
    ("attribute", "name namespace", "body"),
];
const CLOSED: &str =
    "stylesheet transform output strip-space key sort apply-templates call-template value-of copy-of text choose";

fn has(words: &str, word: &str) -> bool {
    words.split(' ').any(|it| it == word)
}

fn unsupported(what: impl std::fmt::Display) -> String {
    format!("{what} is not supported: do that with a mapping or a junction")
}

/// `within` is `/`, `top`, or the name of the XSLT element around it, which is empty for a literal one.
pub(super) fn check(element: &Element<'_>, within: &str) -> Result<(), String> {
    check_one(element, within).map_err(|why| format!("{}: {why}", element.position()))?;
    let name = match (within, element.namespace() == XSLT) {
        ("/", _) => "top",
        ("top", false) => return Ok(()),
        (_, true) => element.local(),
        (_, false) => "",
    };
    element.elements().try_for_each(|inner| check(inner, name))
}

fn check_one(element: &Element<'_>, within: &str) -> Result<(), String> {
    let (name, is_xslt) = (element.local(), element.namespace() == XSLT);
    let is_body = !has(CLOSED, within) && !matches!(within, "/" | "top");
    let Some((_, attributes, places)) = SUPPORTED.iter().find(|(known, ..)| is_xslt && *known == name) else {
        return match (is_xslt, within) {
            (true, _) => Err(unsupported(format_args!("xsl:{name}"))),
            (false, "/") => Err("a stylesheet's root is xsl:stylesheet".into()),
            (false, "top") => Ok(()),
            _ if !is_body => Err(format!("`{name}` cannot stand in xsl:{within}")),
            _ => element.attributes.iter().try_for_each(|it| match (xml::namespace(&it.name), &*it.name.local_name) {
                (XSLT, _) | (xml::XML, "space") => Err(unsupported(format_args!("`{}`", it.name.prefixed_name()))),
                _ => Ok(()),
            }),
        };
    };
    if !(has(places, within) || is_body && has(places, "body")) {
        return Err(format!("xsl:{name} cannot stand here"));
    }
    element.attributes.iter().try_for_each(|it| {
        let (key, value) = (&*it.name.prefixed_name(), it.value.trim());
        let values = match (name, key) {
            _ if !has(attributes, key) => return Err(unsupported(format_args!("`{key}` on xsl:{name}"))),
            ("stylesheet" | "transform", "version") => "1.0",
            ("output", "method") => "xml text",
            ("strip-space", _) => "*",
            ("sort", "data-type") => "text number",
            ("sort", "order") => "ascending descending",
            _ => return Ok(()),
        };
        if has(values, value) {
            Ok(())
        } else {
            Err(format!("{key}={value:?} on xsl:{name} is not supported: write {}", values.replace(' ', " or ")))
        }
    })
}
