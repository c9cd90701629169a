//! From a stylesheet's elements to its templates and instructions.

use std::sync::LazyLock;

use regex::Regex;

use super::{
    Instruction, Key, Naming, Rule, Sort, Stylesheet, Template, Variable, XSLT,
    evaluate::Result,
    grammar,
    tree::Axis,
    xpath::{self, Expr, Path, Setting, Start, Step, Test},
};
use crate::{
    Files,
    bundle::beside,
    xml::{self, Child, Element, SPACE},
};

struct Compiler<'a> {
    root: &'a Element<'a>,
    /// Those in scope.
    variables: Vec<String>,
}

fn named<'a>(element: &'a Element<'a>, names: &'a [&str]) -> impl Iterator<Item = &'a Element<'a>> {
    element.elements().filter(|it| it.namespace() == XSLT && names.contains(&it.local()))
}

fn wrong(element: &Element<'_>, why: impl std::fmt::Display) -> String {
    format!("{}: {why}", element.position())
}

fn required<'a>(element: &'a Element<'a>, attribute: &str) -> Result<&'a str> {
    element
        .attribute(attribute)
        .ok_or_else(|| wrong(element, format_args!("xsl:{} needs `{attribute}`", element.local())))
}

fn mode(element: &Element<'_>) -> String {
    element.attribute("mode").unwrap_or_default().trim().into()
}

impl Stylesheet {
    pub fn compile(file: &str, files: &dyn Files) -> Result<Self> {
        let source = files.text(&beside("", file))?;
        let root = xml::parse(&source).map_err(|why| format!("{file}: {why}"))?;
        let globals = named(&root, &["variable", "param"]).filter_map(|it| it.attribute("name"));
        let mut compiler = Compiler { root: &root, variables: globals.map(str::to_owned).collect() };
        grammar::check(&root, "/").and_then(|()| compiler.all()).map_err(|why| format!("{file}:{why}"))
    }
}

impl<'a> Compiler<'a> {
    fn all(&mut self) -> Result<Stylesheet> {
        let mut sheet = Stylesheet::default();
        for it in self.root.elements().filter(|it| it.namespace() == XSLT) {
            match it.local() {
                "output" => sheet.gives_text |= it.attribute("method") == Some("text"),
                "strip-space" => sheet.strips_space = true,
                "key" => {
                    let (patterns, value) = (self.patterns(it)?, self.expr(it, "use")?);
                    sheet.keys.push(Key { name: required(it, "name")?.into(), patterns, value });
                }
                "template" => {
                    sheet.rules.extend(self.rules(it, sheet.templates.len())?);
                    sheet
                        .templates
                        .push(Template { name: it.attribute("name").map(str::to_owned), body: self.body(it)? });
                }
                _ => sheet.globals.push(self.variable(it)?),
            }
        }
        sheet.rules.sort_by(|a, b| b.priority.total_cmp(&a.priority).then(b.template.cmp(&a.template)));
        Ok(sheet)
    }

    fn parse(&self, element: &'a Element<'a>, text: &str) -> Result<Expr> {
        xpath::parse(text, Setting { element, variables: &self.variables }).map_err(|why| wrong(element, why))
    }

    fn expr(&self, element: &'a Element<'a>, attribute: &str) -> Result<Expr> {
        self.parse(element, required(element, attribute)?)
    }

    /// A text with expressions in braces.
    fn braced(&self, element: &'a Element<'a>, text: &str) -> Result<Expr> {
        static PIECE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"\{\{|\}\}|\{(?:'[^']*'|"[^"]*"|[^}'"])*\}|[^{}]+|[{}]"#).expect("it is a pattern")
        });
        let piece = |piece: &str| match piece {
            "{{" | "}}" => Ok(Expr::Text(piece[..1].into())),
            "{" | "}" => {
                Err(wrong(element, format_args!("a brace in {text:?} has no partner: write it twice for itself")))
            }
            _ if piece.starts_with('{') => self.parse(element, &piece[1..piece.len() - 1]),
            _ => Ok(Expr::Text(piece.into())),
        };
        let pieces =
            [Ok(Expr::Text(String::new()))].into_iter().chain(PIECE.find_iter(text).map(|it| piece(it.as_str())));
        Ok(Expr::Call("concat", pieces.collect::<Result<_>>()?))
    }

    fn patterns(&self, element: &'a Element<'a>) -> Result<Vec<Path>> {
        let is_downward = |step: &Step| match step.axis {
            Axis::DescendantOrSelf => matches!(step.test, Test::Node) && step.predicates.is_empty(),
            axis => matches!(axis, Axis::Child | Axis::Attribute),
        };
        let pattern = |expr: Expr| match expr {
            Expr::Path(path) if !matches!(path.start, Start::Nodes(_)) && path.steps.iter().all(is_downward) => {
                Ok(path)
            }
            _ => Err(wrong(element, "a pattern is paths of children and attributes, with `|` between")),
        };
        if required(element, "match")?.contains("current()") {
            return Err(wrong(element, "a pattern cannot use current()"));
        }
        match self.expr(element, "match")? {
            Expr::Union(all) => all.into_iter().map(pattern).collect(),
            one => Ok(vec![pattern(one)?]),
        }
    }

    fn rules(&self, element: &'a Element<'a>, template: usize) -> Result<Vec<Rule>> {
        if element.attribute("match").is_none() {
            return required(element, "name").map(|_| Vec::new());
        }
        let given = element.attribute("priority").map(|it| it.trim().parse::<f64>()).transpose();
        let given = given.map_err(|_| wrong(element, "`priority` is a number"))?;
        let rule = |pattern: Path| {
            let usual = match (&pattern.start, &pattern.steps[..]) {
                (Start::Here, [Step { test, predicates, .. }]) if predicates.is_empty() => match test {
                    Test::Name(_, Some(_)) => 0.0,
                    Test::Name(Some(_), None) => -0.25,
                    _ => -0.5,
                },
                _ => 0.5,
            };
            Rule { pattern, mode: mode(element), priority: given.unwrap_or(usual) + 0.0, template }
        };
        Ok(self.patterns(element)?.into_iter().map(rule).collect())
    }

    fn variable(&mut self, it: &'a Element<'a>) -> Result<Variable> {
        let select = it.attribute("select").map(|text| self.parse(it, text)).transpose()?;
        Ok(Variable {
            name: required(it, "name")?.into(),
            is_parameter: it.local() == "param",
            select,
            body: self.body(it)?,
        })
    }

    fn body(&mut self, element: &'a Element<'a>) -> Result<Vec<Instruction>> {
        let (count, mut body) = (self.variables.len(), Vec::new());
        for child in &element.children {
            match child {
                Child::Text(text) if text.trim_matches(SPACE).is_empty() => {}
                Child::Text(text) => body.push(Instruction::Text(Expr::Text(text.to_string()))),
                Child::Element(it) if it.namespace() != XSLT => body.push(self.literal(it)?),
                Child::Element(it) if it.local() == "sort" => {}
                Child::Element(it) => body.push(self.instruction(it)?),
            }
        }
        self.variables.truncate(count);
        Ok(body)
    }

    fn literal(&mut self, element: &'a Element<'a>) -> Result<Instruction> {
        let naming = |name: &uppsala::QName<'_>| Naming {
            name: Expr::Text(name.prefixed_name().into()),
            namespace: Some(Expr::Text(xml::namespace(name).into())),
            prefixes: Vec::new(),
        };
        let attribute = |it: &uppsala::Attribute<'_>| {
            Ok(Instruction::Attribute(naming(&it.name), vec![Instruction::Text(self.braced(element, &it.value)?)]))
        };
        let mut inner = element.attributes.iter().map(attribute).collect::<Result<Vec<_>>>()?;
        inner.extend(self.body(element)?);
        Ok(Instruction::Element(naming(&element.name), inner))
    }

    fn naming(&self, it: &'a Element<'a>) -> Result<Naming> {
        let namespace = it.attribute("namespace").map(|text| self.braced(it, text)).transpose()?;
        let prefixes =
            it.prefixes().chain([("xml", xml::XML)]).map(|(prefix, uri)| (prefix.into(), uri.into())).collect();
        Ok(Naming { name: self.braced(it, required(it, "name")?)?, namespace, prefixes })
    }

    fn sorts(&self, element: &'a Element<'a>) -> Result<Vec<Sort>> {
        let sort = |it: &'a Element<'a>| {
            let is = |attribute: &str, value: &str| it.attribute(attribute).is_some_and(|given| given.trim() == value);
            let select = self.parse(it, it.attribute("select").unwrap_or("."))?;
            Ok(Sort { select, is_numeric: is("data-type", "number"), is_descending: is("order", "descending") })
        };
        named(element, &["sort"]).map(sort).collect()
    }

    fn arguments(&mut self, element: &'a Element<'a>) -> Result<Vec<Variable>> {
        named(element, &["with-param"]).map(|it| self.variable(it)).collect()
    }

    fn branch(&mut self, it: &'a Element<'a>) -> Result<(Expr, Vec<Instruction>)> {
        Ok((if it.local() == "otherwise" { Expr::Number(1.0) } else { self.expr(it, "test")? }, self.body(it)?))
    }

    fn instruction(&mut self, it: &'a Element<'a>) -> Result<Instruction> {
        Ok(match it.local() {
            "text" => Instruction::Text(Expr::Text(it.text().into())),
            "value-of" => Instruction::Text(self.expr(it, "select")?),
            "element" => Instruction::Element(self.naming(it)?, self.body(it)?),
            "attribute" => Instruction::Attribute(self.naming(it)?, self.body(it)?),
            "copy" => Instruction::Copy(self.body(it)?),
            "copy-of" => Instruction::CopyOf(self.expr(it, "select")?),
            "if" => Instruction::Choose(vec![self.branch(it)?]),
            "choose" => Instruction::Choose(it.elements().map(|branch| self.branch(branch)).collect::<Result<_>>()?),
            "for-each" => Instruction::ForEach(self.expr(it, "select")?, self.sorts(it)?, self.body(it)?),
            "apply-templates" => {
                let select = self.parse(it, it.attribute("select").unwrap_or("node()"))?;
                Instruction::Apply { select, mode: mode(it), sorts: self.sorts(it)?, with: self.arguments(it)? }
            }
            "call-template" => {
                let name = required(it, "name")?;
                if named(self.root, &["template"]).all(|template| template.attribute("name") != Some(name)) {
                    return Err(wrong(it, format_args!("there is no template `{name}`")));
                }
                Instruction::Call(name.into(), self.arguments(it)?)
            }
            _ => {
                let variable = self.variable(it)?;
                self.variables.push(variable.name.clone());
                Instruction::Variable(variable)
            }
        })
    }
}
