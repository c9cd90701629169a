//! XSLT 1.0, with a budget of work that bounds its time and its memory.
//!
//! The XML library has an engine. It has no such budget, passes over `sort` and modes, and takes `@absent != 1` as true.

mod compile;
mod evaluate;
mod functions;
mod grammar;
mod run;
mod tree;
mod xpath;

use serde_json::Value;

use self::xpath::{Expr, Path};
use crate::{
    shape::{Done, Node},
    xml::{self, SPACE},
};

const XSLT: &str = "http://www.w3.org/1999/XSL/Transform";

#[derive(Default)]
pub(crate) struct Stylesheet {
    templates: Vec<Template>,
    /// The one to prefer comes first.
    rules: Vec<Rule>,
    globals: Vec<Variable>,
    keys: Vec<Key>,
    gives_text: bool,
    strips_space: bool,
}

struct Template {
    name: Option<String>,
    body: Vec<Instruction>,
}

struct Rule {
    pattern: Path,
    mode: String,
    priority: f64,
    template: usize,
}

struct Key {
    name: String,
    patterns: Vec<Path>,
    value: Expr,
}

struct Variable {
    name: String,
    is_parameter: bool,
    select: Option<Expr>,
    body: Vec<Instruction>,
}

struct Sort {
    select: Expr,
    is_numeric: bool,
    is_descending: bool,
}

/// The name of an element or an attribute to be made.
struct Naming {
    name: Expr,
    namespace: Option<Expr>,
    /// Those in scope in the stylesheet, the innermost first.
    prefixes: Vec<(String, String)>,
}

enum Instruction {
    Text(Expr),
    Element(Naming, Vec<Instruction>),
    Attribute(Naming, Vec<Instruction>),
    Copy(Vec<Instruction>),
    CopyOf(Expr),
    Variable(Variable),
    /// The first whose test holds.
    Choose(Vec<(Expr, Vec<Instruction>)>),
    ForEach(Expr, Vec<Sort>, Vec<Instruction>),
    Apply {
        select: Expr,
        mode: String,
        sorts: Vec<Sort>,
        with: Vec<Variable>,
    },
    Call(String, Vec<Variable>),
}

impl Stylesheet {
    /// The data that it makes of a document, and that as XML. Nothing if it gives nothing. The table's entries are its parameters.
    pub fn transform(&self, document: &str, table: &Value) -> Result<Option<(Done, String)>, String> {
        let source = tree::Tree::new(&xml::parse(document)?, self.strips_space);
        let made = run::Run::new(self, &source, table).all()?;
        if self.gives_text {
            let text = tree::text_of(&made);
            let xml = xml::Escaped(&text).to_string();
            return Ok((!text.trim_matches(SPACE).is_empty()).then(|| (Done { name: None, data: text.into() }, xml)));
        }
        let mut text = String::new();
        made.iter().for_each(|it| it.write(&mut text));
        if made.iter().all(|it| matches!(it, tree::Made::Text(text) if text.trim_matches(SPACE).is_empty())) {
            return Ok(None);
        }
        let count = made.iter().filter(|it| matches!(it, tree::Made::Element(..))).count();
        if count != 1 {
            return Err(format!("the stylesheet gave {count} elements: put one around all that it gives"));
        }
        let text = text.trim_matches(SPACE);
        let root = xml::parse(text).map_err(|why| format!("the stylesheet did not give one element: {why}"))?;
        let data = Node::plain(&root).fill(&mut []).map(|it| it.data).unwrap_or_default();
        Ok(Some((Done { name: Some(root.local().into()), data }, text.into())))
    }
}
