//! Reads XPath 1.0.

use std::sync::LazyLock;

use regex::Regex;
use wvm_types::{limits, text::clip};

use super::{functions, tree::Axis};
use crate::xml::Element;

/// From the loosest to the tightest.
const OPERATORS: [&[&str]; 6] =
    [&["or"], &["and"], &["=", "!="], &["<", "<=", ">", ">="], &["+", "-"], &["*", "div", "mod"]];

pub(super) enum Expr {
    Text(String),
    Number(f64),
    Variable(String),
    Call(&'static str, Vec<Expr>),
    /// The first operand, and each further one after its operator.
    Chain(Box<Expr>, Vec<(&'static str, Expr)>),
    Union(Vec<Expr>),
    Filter(Box<Expr>, Vec<Expr>),
    Path(Path),
}

pub(super) struct Path {
    pub start: Start,
    pub steps: Vec<Step>,
}

pub(super) enum Start {
    Root,
    Here,
    Nodes(Box<Expr>),
}

pub(super) struct Step {
    pub axis: Axis,
    pub test: Test,
    pub predicates: Vec<Expr>,
}

pub(super) enum Test {
    Node,
    Text,
    /// A comment or a processing instruction, of which no document has any left.
    Nothing,
    /// Its namespace and its local part. What is left out may be anything.
    Name(Option<String>, Option<String>),
}

impl Step {
    fn any(axis: Axis) -> Self {
        Self { axis, test: Test::Node, predicates: Vec::new() }
    }
}

/// Where an expression stands: the element that gives its prefixes, and the variables that it can see.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub element: &'a Element<'a>,
    pub variables: &'a [String],
}

struct Parser<'a> {
    /// Those still to be read, the next last.
    tokens: Vec<&'a str>,
    setting: Setting<'a>,
    depth: u16,
}

pub(super) fn parse(text: &str, setting: Setting<'_>) -> Result<Expr, String> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        let name = r"[\p{L}_][\w.-]*";
        Regex::new(&format!(
            r#"'[^']*'|"[^"]*"|[0-9]+\.?[0-9]*|\.[0-9]+|\$?{name}(?::(?:\*|{name}))?|\.\.|::|//|[!<>]=|\S"#
        ))
        .expect("it is a pattern")
    });
    let mut tokens: Vec<&str> = TOKEN.find_iter(text).map(|it| it.as_str()).collect();
    tokens.reverse();
    let mut parser = Parser { tokens, setting, depth: 0 };
    let whole = parser.expression().and_then(|expr| parser.expect("").map(|()| expr));
    whole.map_err(|why| format!("{why}, in the XPath {:?}", clip(text, 200)))
}

fn is_name(token: &str) -> bool {
    token.starts_with(|c: char| c.is_alphabetic() || c == '_')
}

impl<'a> Parser<'a> {
    /// Empty at the end.
    fn peek(&self, ahead: usize) -> &'a str {
        self.tokens.iter().nth_back(ahead).copied().unwrap_or_default()
    }

    fn take(&mut self, token: &str) -> bool {
        self.peek(0) == token && (self.tokens.pop(), true).1
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        if self.take(token) { Ok(()) } else { Err(self.surprise()) }
    }

    fn surprise(&self) -> String {
        if self.tokens.is_empty() { "it ends too soon".into() } else { format!("`{}` is out of place", self.peek(0)) }
    }

    fn expression(&mut self) -> Result<Expr, String> {
        if self.depth >= limits::EXPRESSION_DEPTH / 2 {
            return Err(format!("it is nested over {} deep", limits::EXPRESSION_DEPTH / 2));
        }
        self.depth += 1;
        (self.chain(0), self.depth -= 1).0
    }

    fn chain(&mut self, level: usize) -> Result<Expr, String> {
        let Some(operators) = OPERATORS.get(level) else { return self.unary() };
        let (first, mut rest) = (self.chain(level + 1)?, Vec::new());
        while let Some(operator) = operators.iter().find(|it| self.take(it)) {
            rest.push((*operator, self.chain(level + 1)?));
        }
        Ok(if rest.is_empty() { first } else { Expr::Chain(first.into(), rest) })
    }

    fn unary(&mut self) -> Result<Expr, String> {
        let minuses = std::iter::from_fn(|| self.take("-").then_some(())).count();
        let mut paths = vec![self.path()?];
        while self.take("|") {
            paths.push(self.path()?);
        }
        let operand = if paths.len() == 1 { paths.remove(0) } else { Expr::Union(paths) };
        let sign = Expr::Number(if minuses % 2 == 1 { -1.0 } else { 1.0 });
        Ok(if minuses == 0 { operand } else { Expr::Chain(sign.into(), vec![("*", operand)]) })
    }

    fn path(&mut self) -> Result<Expr, String> {
        let starts_a_step = |token: &str| is_name(token) || matches!(token, "*" | "@" | "." | "..");
        let (mut steps, primary) = (Vec::new(), self.primary()?);
        let start = match (primary, self.peek(0)) {
            (Some(primary), "/" | "//") => Start::Nodes(primary.into()),
            (Some(primary), _) => return Ok(primary),
            (None, "/") if !starts_a_step(self.peek(1)) => (self.take("/"), Start::Root).1,
            (None, "/" | "//") => Start::Root,
            (None, _) => (steps.push(self.step()?), Start::Here).1,
        };
        while let Some(slashes) = self.tokens.pop_if(|it| matches!(*it, "/" | "//")) {
            steps.extend((slashes == "//").then(|| Step::any(Axis::DescendantOrSelf)));
            steps.push(self.step()?);
        }
        Ok(Expr::Path(Path { start, steps }))
    }

    /// With its predicates. Nothing if a step comes next.
    fn primary(&mut self) -> Result<Option<Expr>, String> {
        let token = self.peek(0);
        let is_call = is_name(token) && self.peek(1) == "(" && node_test(token).is_none();
        let number = token.parse().ok().filter(|_| !is_name(token));
        let is_quoted = token.len() > 1 && token.starts_with(['\'', '"']);
        if !(is_call || is_quoted || number.is_some() || token.starts_with(['$', '('])) {
            return Ok(None);
        }
        self.tokens.pop();
        let primary = match (number, token.strip_prefix('$')) {
            (Some(number), _) => Expr::Number(number),
            (_, Some(name)) if self.setting.variables.iter().any(|it| it == name) => Expr::Variable(name.into()),
            (_, Some(_)) => return Err(format!("there is no variable `{token}` here")),
            _ if is_quoted => Expr::Text(token[1..token.len() - 1].into()),
            _ if is_call => self.call(token)?,
            _ => (self.expression()?, self.expect(")")?).0,
        };
        let predicates = self.predicates()?;
        Ok(Some(if predicates.is_empty() { primary } else { Expr::Filter(primary.into(), predicates) }))
    }

    fn call(&mut self, name: &str) -> Result<Expr, String> {
        let mut arguments = (self.expect("(")?, Vec::new()).1;
        while !self.take(")") {
            if !arguments.is_empty() {
                self.expect(",")?;
            }
            arguments.push(self.expression()?);
        }
        Ok(Expr::Call(functions::check(name, arguments.len())?, arguments))
    }

    fn predicates(&mut self) -> Result<Vec<Expr>, String> {
        let mut predicates = Vec::new();
        while self.take("[") {
            predicates.push((self.expression()?, self.expect("]")?).0);
        }
        Ok(predicates)
    }

    fn step(&mut self) -> Result<Step, String> {
        if let Some(dots) = self.tokens.pop_if(|it| matches!(*it, "." | "..")) {
            return Ok(Step::any(if dots == "." { Axis::Itself } else { Axis::Parent }));
        }
        let axis = match (self.peek(0), self.peek(1)) {
            (name, "::") => (axis(name)?, self.take(name), self.take("::")).0,
            _ if self.take("@") => Axis::Attribute,
            _ => Axis::Child,
        };
        let name = self.tokens.pop_if(|it| *it == "*" || is_name(it)).ok_or_else(|| self.surprise())?;
        let test = match node_test(name).filter(|_| self.peek(0) == "(") {
            Some(test) => (test, self.expect("(")?, self.expect(")")?).0,
            None if name == "*" => Test::Name(None, None),
            None if !name.contains(':') => Test::Name(Some(String::new()), Some(name.into())),
            None => {
                let (namespace, local) = self.setting.element.resolve(name)?;
                Test::Name(Some(namespace.into()), (local != "*").then(|| local.into()))
            }
        };
        Ok(Step { axis, test, predicates: self.predicates()? })
    }
}

fn node_test(name: &str) -> Option<Test> {
    match name {
        "node" => Some(Test::Node),
        "text" => Some(Test::Text),
        "comment" | "processing-instruction" => Some(Test::Nothing),
        _ => None,
    }
}

fn axis(name: &str) -> Result<Axis, String> {
    Ok(match name {
        "ancestor" => Axis::Ancestor,
        "ancestor-or-self" => Axis::AncestorOrSelf,
        "attribute" => Axis::Attribute,
        "child" => Axis::Child,
        "descendant" => Axis::Descendant,
        "descendant-or-self" => Axis::DescendantOrSelf,
        "following" => Axis::Following,
        "following-sibling" => Axis::FollowingSibling,
        "parent" => Axis::Parent,
        "preceding" => Axis::Preceding,
        "preceding-sibling" => Axis::PrecedingSibling,
        "self" => Axis::Itself,
        _ => return Err(format!("the axis `{name}` is not supported")),
    })
}
