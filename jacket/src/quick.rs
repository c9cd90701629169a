//! The common shapes of an expression, evaluated on JSON as it stands.
//!
//! The library copies its variables and compiles its patterns for each evaluation, which is too slow for
//! a stream of events. This gives the same result or none, and then the library has its say.

use std::{borrow::Cow, cmp::Ordering};

use cel::{
    IdedExpr,
    common::ast::{Expr, LiteralValue, operators as op},
};
use regex::{Regex, RegexBuilder};
use serde_json::{Number, Value};
use wvm_types::limits;

use crate::Scope;

#[derive(Clone, Debug)]
pub(crate) enum Quick {
    Literal(Value),
    Variable(String),
    Field(Box<Quick>, String),
    Has(Box<Quick>, String),
    Not(Box<Quick>),
    /// `||` if the first decides it by being true, and `&&` if by being false.
    Unless(bool, Box<[Quick; 2]>),
    Compare(fn(Ordering) -> bool, Box<[Quick; 2]>),
    Text(fn(&str, &str) -> bool, Box<[Quick; 2]>),
    Matches(Box<Quick>, Regex),
    Int(Box<Quick>),
    Double(Box<Quick>),
}

impl Quick {
    pub fn of(node: &IdedExpr) -> Option<Self> {
        let boxed = |node: &IdedExpr| Self::of(node).map(Box::new);
        let call = match &node.expr {
            Expr::Literal(LiteralValue::String(text)) => return Some(Self::Literal(text.inner().into())),
            Expr::Literal(LiteralValue::Boolean(truth)) => return Some(Self::Literal((*truth.inner()).into())),
            Expr::Literal(LiteralValue::Int(number)) => return Some(Self::Literal((*number.inner()).into())),
            Expr::Literal(LiteralValue::Double(number)) => return float(*number.inner()).map(Self::Literal),
            Expr::Ident(name) if name != "now" => return Some(Self::Variable(name.clone())),
            Expr::Select(it) if it.test => return Some(Self::Has(boxed(&it.operand)?, it.field.clone())),
            Expr::Select(it) => return Some(Self::Field(boxed(&it.operand)?, it.field.clone())),
            Expr::Call(call) => call,
            _ => return None,
        };
        let operands: Vec<&IdedExpr> = call.target.as_deref().into_iter().chain(&call.args).collect();
        let both = || Some(Box::new([Self::of(operands[0])?, Self::of(operands[1])?]));
        Some(match (call.func_name.as_str(), call.target.is_some(), &operands[..]) {
            (op::LOGICAL_NOT, _, [only]) => Self::Not(boxed(only)?),
            ("int", false, [only]) => Self::Int(boxed(only)?),
            ("double", false, [only]) => Self::Double(boxed(only)?),
            (op::LOGICAL_OR, _, [_, _]) => Self::Unless(true, both()?),
            (op::LOGICAL_AND, _, [_, _]) => Self::Unless(false, both()?),
            (op::EQUALS, _, [_, _]) => Self::Compare(Ordering::is_eq, both()?),
            (op::NOT_EQUALS, _, [_, _]) => Self::Compare(Ordering::is_ne, both()?),
            (op::LESS, _, [_, _]) => Self::Compare(Ordering::is_lt, both()?),
            (op::LESS_EQUALS, _, [_, _]) => Self::Compare(Ordering::is_le, both()?),
            (op::GREATER, _, [_, _]) => Self::Compare(Ordering::is_gt, both()?),
            (op::GREATER_EQUALS, _, [_, _]) => Self::Compare(Ordering::is_ge, both()?),
            ("startsWith", true, [_, _]) => Self::Text(|text, part| text.starts_with(part), both()?),
            ("endsWith", true, [_, _]) => Self::Text(|text, part| text.ends_with(part), both()?),
            ("contains", true, [_, _]) => Self::Text(|text, part| text.contains(part), both()?),
            ("matches", true, [text, pattern]) => {
                Self::Matches(boxed(text)?, RegexBuilder::new(literal(pattern)?).size_limit(limits::MIB).build().ok()?)
            }
            _ => return None,
        })
    }

    pub fn evaluate<'a>(&'a self, scope: &Scope<'a>) -> Option<Cow<'a, Value>> {
        let truth = |node: &Self| node.evaluate(scope)?.as_bool();
        Some(Cow::Owned(match self {
            Self::Literal(value) => return Some(Cow::Borrowed(value)),
            Self::Variable(name) => return scope.value(name).map(Cow::Borrowed),
            Self::Field(of, name) => {
                let Cow::Borrowed(table) = of.evaluate(scope)? else { return None };
                return table.get(name).map(Cow::Borrowed);
            }
            Self::Has(of, name) => of.evaluate(scope)?.as_object()?.contains_key(name).into(),
            Self::Not(of) => (!truth(of)?).into(),
            Self::Unless(decisive, it) => if truth(&it[0])? == *decisive { *decisive } else { truth(&it[1])? }.into(),
            Self::Compare(holds, it) => holds(order(&*it[0].evaluate(scope)?, &*it[1].evaluate(scope)?)?).into(),
            Self::Text(holds, it) => holds(it[0].evaluate(scope)?.as_str()?, it[1].evaluate(scope)?.as_str()?).into(),
            Self::Matches(of, pattern) => pattern.is_match(of.evaluate(scope)?.as_str()?).into(),
            Self::Int(of) => {
                of.evaluate(scope).and_then(|it| it.as_i64().or_else(|| it.as_str()?.parse().ok()))?.into()
            }
            Self::Double(of) => {
                float(of.evaluate(scope).and_then(|it| it.as_f64().or_else(|| it.as_str()?.parse().ok()))?)?
            }
        }))
    }
}

pub(crate) fn literal(node: &IdedExpr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = &node.expr { Some(text.inner()) } else { None }
}

fn float(number: f64) -> Option<Value> {
    Number::from_f64(number).map(Value::Number)
}

fn order(a: &Value, b: &Value) -> Option<Ordering> {
    let exact = |number: &Number| number.as_f64().filter(|it| it.abs() < 2_f64.powi(53));
    match (a, b) {
        (Value::String(a), Value::String(b)) => Some(a.cmp(b)),
        (Value::Bool(a), Value::Bool(b)) => Some(a.cmp(b)),
        (Value::Number(a), Value::Number(b)) => exact(a)?.partial_cmp(&exact(b)?),
        _ => None,
    }
}
