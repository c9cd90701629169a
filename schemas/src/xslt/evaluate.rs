//! The values of XPath expressions, and the matching of patterns.

use std::rc::Rc;

use super::{
    run::Run,
    tree::{Axis, Kind, Made, text_of},
    xpath::{Expr, Path, Start, Step, Test},
};
use crate::xml::SPACE;

pub(super) type Result<T> = std::result::Result<T, String>;

#[derive(Clone)]
pub(super) enum Value {
    /// In the order of the document, each once.
    Nodes(Rc<[usize]>),
    Text(Rc<str>),
    Number(f64),
    Truth(bool),
    /// What the body of a variable has made, and what making it cost.
    Fragment(Rc<[Made]>, usize),
}

#[derive(Clone, Copy)]
pub(super) struct Focus {
    pub node: usize,
    pub position: usize,
    pub size: usize,
    /// The node of the instruction, whatever the predicate.
    pub current: usize,
}

impl Focus {
    pub fn on(node: usize) -> Self {
        Self { node, position: 1, size: 1, current: node }
    }
}

impl Value {
    pub fn truth(&self) -> bool {
        match self {
            Self::Nodes(nodes) => !nodes.is_empty(),
            Self::Text(text) => !text.is_empty(),
            Self::Number(number) => *number != 0.0 && !number.is_nan(),
            Self::Truth(truth) => *truth,
            Self::Fragment(..) => true,
        }
    }

    pub fn nodes(self) -> Result<Rc<[usize]>> {
        if let Self::Nodes(nodes) = self { Ok(nodes) } else { Err("a value is used as nodes, and is none".into()) }
    }

    pub fn ordered(mut nodes: Vec<usize>) -> Self {
        nodes.sort_unstable();
        nodes.dedup();
        Self::Nodes(nodes.into())
    }
}

/// An exponent is taken too, as libxslt takes it.
pub(super) fn number_of(text: &str) -> f64 {
    let text = text.trim_matches(SPACE);
    let is_plain = text.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit() || c == '.');
    text.parse().ok().filter(|_| is_plain).unwrap_or(f64::NAN)
}

impl Run<'_> {
    pub fn text_of_node(&mut self, node: usize) -> Result<Rc<str>> {
        let text = self.tree.text(node);
        self.spend(self.tree.0[node].end - node + text.len() / 8).map(|()| text.into())
    }

    pub fn text(&mut self, value: &Value) -> Result<Rc<str>> {
        let text: Rc<str> = match value {
            Value::Nodes(nodes) => return nodes.first().map_or(Ok("".into()), |node| self.text_of_node(*node)),
            Value::Text(text) => text.clone(),
            Value::Number(number) if number.is_infinite() => {
                if *number > 0.0 { "Infinity" } else { "-Infinity" }.into()
            }
            Value::Number(number) => (number + 0.0).to_string().into(),
            Value::Truth(truth) => truth.to_string().into(),
            Value::Fragment(made, cost) => (self.spend(*cost)?, text_of(made)).1.into(),
        };
        self.spend(text.len() / 8).map(|()| text)
    }

    pub fn number(&mut self, value: &Value) -> Result<f64> {
        Ok(match value {
            Value::Number(number) => *number,
            Value::Truth(truth) => u8::from(*truth).into(),
            _ => number_of(&self.text(value)?),
        })
    }

    pub fn string(&mut self, expr: &Expr, focus: Focus) -> Result<Rc<str>> {
        let value = self.evaluate(expr, focus)?;
        self.text(&value)
    }

    pub fn evaluate(&mut self, expr: &Expr, focus: Focus) -> Result<Value> {
        self.deeper(|run| match expr {
            Expr::Text(text) => run.spend(text.len() / 8).map(|()| Value::Text(text.as_str().into())),
            Expr::Number(number) => Ok(Value::Number(*number)),
            Expr::Variable(name) => run.variable(name),
            Expr::Call(name, arguments) => run.call(name, arguments, focus),
            Expr::Chain(first, rest) => run.chain(first, rest, focus),
            Expr::Union(all) => run.union(all, focus),
            Expr::Filter(primary, predicates) => {
                let nodes = run.evaluate(primary, focus)?.nodes()?.to_vec();
                run.filter(nodes, predicates, focus).map(Value::ordered)
            }
            Expr::Path(path) => run.walk(path, focus),
        })
    }

    fn union(&mut self, all: &[Expr], focus: Focus) -> Result<Value> {
        let mut nodes = Vec::new();
        for expr in all {
            nodes.extend(self.evaluate(expr, focus)?.nodes()?.iter());
            self.spend(nodes.len())?;
        }
        Ok(Value::ordered(nodes))
    }

    fn chain(&mut self, first: &Expr, rest: &[(&str, Expr)], focus: Focus) -> Result<Value> {
        let mut left = self.evaluate(first, focus)?;
        for (operator, right) in rest {
            if matches!((*operator, left.truth()), ("or", true) | ("and", false)) {
                return Ok(Value::Truth(left.truth()));
            }
            let right = self.evaluate(right, focus)?;
            left = match *operator {
                "or" | "and" => Value::Truth(right.truth()),
                "+" => Value::Number(self.number(&left)? + self.number(&right)?),
                "-" => Value::Number(self.number(&left)? - self.number(&right)?),
                "*" => Value::Number(self.number(&left)? * self.number(&right)?),
                "div" => Value::Number(self.number(&left)? / self.number(&right)?),
                "mod" => Value::Number(self.number(&left)? % self.number(&right)?),
                _ => Value::Truth(self.compare(&left, operator, &right)?),
            };
        }
        Ok(left)
    }

    /// The plain values that one side stands for. It holds for nodes if it holds for any.
    fn members(&mut self, side: &Value, other: &Value) -> Result<Vec<Value>> {
        match (side, other) {
            (Value::Nodes(_) | Value::Fragment(..), Value::Truth(_)) => Ok(vec![Value::Truth(side.truth())]),
            (Value::Nodes(nodes), _) => nodes.iter().map(|node| self.text_of_node(*node).map(Value::Text)).collect(),
            _ => Ok(vec![side.clone()]),
        }
    }

    fn compare(&mut self, left: &Value, operator: &str, right: &Value) -> Result<bool> {
        let (lefts, rights) = (self.members(left, right)?, self.members(right, left)?);
        for (a, b) in lefts.iter().flat_map(|a| rights.iter().map(move |b| (a, b))) {
            self.spend(1)?;
            let holds = match (operator, a, b) {
                ("<", ..) => self.number(a)? < self.number(b)?,
                ("<=", ..) => self.number(a)? <= self.number(b)?,
                (">", ..) => self.number(a)? > self.number(b)?,
                (">=", ..) => self.number(a)? >= self.number(b)?,
                (_, Value::Truth(_), _) | (_, _, Value::Truth(_)) => (a.truth() == b.truth()) == (operator == "="),
                (_, Value::Number(_), _) | (_, _, Value::Number(_)) => {
                    (self.number(a)? == self.number(b)?) == (operator == "=")
                }
                _ => (self.text(a)? == self.text(b)?) == (operator == "="),
            };
            if holds {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn walk(&mut self, path: &Path, focus: Focus) -> Result<Value> {
        let mut nodes = match &path.start {
            Start::Root => Value::ordered(vec![0]),
            Start::Here => Value::ordered(vec![focus.node]),
            Start::Nodes(expr) => self.evaluate(expr, focus)?,
        };
        for step in &path.steps {
            let mut reached = Vec::new();
            for node in nodes.nodes()?.iter() {
                reached.extend(self.step(step, *node, focus)?);
            }
            nodes = Value::ordered(reached);
        }
        Ok(nodes)
    }

    fn step(&mut self, step: &Step, from: usize, focus: Focus) -> Result<Vec<usize>> {
        let mut nodes = self.tree.along(step.axis, from);
        let is_sideways = matches!(step.axis, Axis::FollowingSibling | Axis::PrecedingSibling);
        self.spend(1 + nodes.len() + if is_sideways { from / 16 } else { 0 })?;
        nodes.retain(|node| self.passes(step, *node));
        self.filter(nodes, &step.predicates, focus)
    }

    fn passes(&self, step: &Step, node: usize) -> bool {
        let node = &self.tree.0[node];
        match &step.test {
            Test::Node => true,
            Test::Text => node.kind == Kind::Text,
            Test::Nothing => false,
            Test::Name(namespace, local) => {
                node.kind == if step.axis == Axis::Attribute { Kind::Attribute } else { Kind::Element }
                    && local.as_ref().is_none_or(|it| *it == node.name.local)
                    && namespace.as_ref().is_none_or(|it| *it == node.name.namespace)
            }
        }
    }

    fn filter(&mut self, mut nodes: Vec<usize>, predicates: &[Expr], focus: Focus) -> Result<Vec<usize>> {
        for predicate in predicates {
            let size = nodes.len();
            for (position, node) in (1..).zip(std::mem::take(&mut nodes)) {
                let holds = match self.evaluate(predicate, Focus { node, position, size, ..focus })? {
                    Value::Number(number) => number == position as f64,
                    other => other.truth(),
                };
                nodes.extend(holds.then_some(node));
            }
        }
        Ok(nodes)
    }

    /// Whether the first `count` steps of a pattern end at a node.
    pub fn matches(&mut self, pattern: &Path, count: usize, node: usize) -> Result<bool> {
        let Some(step) = pattern.steps[..count].last() else {
            return Ok(node == 0 || matches!(pattern.start, Start::Here));
        };
        self.deeper(|run| {
            if step.axis == Axis::DescendantOrSelf {
                let mut above = run.tree.along(Axis::AncestorOrSelf, node).into_iter();
                return above.try_fold(false, |found, it| Ok(found || run.matches(pattern, count - 1, it)?));
            }
            let is_attribute = run.tree.0[node].kind == Kind::Attribute;
            let parent = run.tree.0[node].parent.filter(|_| is_attribute == (step.axis == Axis::Attribute));
            let Some(parent) = parent.filter(|_| run.passes(step, node)) else { return Ok(false) };
            Ok(run.matches(pattern, count - 1, parent)? && run.is_chosen(step, (parent, node))?)
        })
    }

    /// What the predicates choose among a parent's children is worked out once.
    fn is_chosen(&mut self, step: &Step, (parent, node): (usize, usize)) -> Result<bool> {
        let key = (std::ptr::from_ref(step).addr(), parent);
        if !step.predicates.is_empty() && !self.chosen.contains_key(&key) {
            let nodes = self.step(step, parent, Focus::on(node))?;
            self.chosen.insert(key, nodes);
        }
        Ok(step.predicates.is_empty() || self.chosen[&key].binary_search(&node).is_ok())
    }
}
