//! The fields that a value is known to have, and the mistakes that this shows in an expression.
//!
//! A host runs whatever was signed, so these mistakes are warnings for an author and never stop a file from loading.

use std::{collections::BTreeMap, sync::Arc};

use cel::{
    IdedExpr,
    common::ast::{EntryExpr, Expr, operators},
};
use serde_json::Value;
use wvm_types::{limits, text::hint};

use crate::{expression::parse_tree, quick::literal, values::duration_text};

#[derive(Clone, Default)]
pub enum Shape {
    #[default]
    Unknown,
    /// A text, a number or a truth.
    Scalar,
    List(Arc<Shape>),
    /// It has these fields and no others.
    Record(Arc<BTreeMap<String, Shape>>),
    /// Its keys are only known at run time.
    Map(Arc<Shape>),
}

impl Shape {
    pub fn record(fields: impl IntoIterator<Item = (impl Into<String>, Self)>) -> Self {
        Self::Record(Arc::new(fields.into_iter().map(|(name, shape)| (name.into(), shape)).collect()))
    }

    /// The shape that a JSON Schema without references describes. An object with `properties` is taken to have no
    /// others, unless the schema says that it may.
    pub fn of_schema(schema: &Value) -> Self {
        let is = |kind: &str| {
            schema["type"] == kind || schema["type"].as_array().is_some_and(|it| it.contains(&kind.into()))
        };
        let rest = schema.get("additionalProperties").filter(|rest| **rest != false);
        match (schema["properties"].as_object(), rest) {
            (Some(fields), None) => Self::record(fields.iter().map(|(name, field)| (name, Self::of_schema(field)))),
            (None, Some(rest)) => Self::Map(Self::of_schema(rest).into()),
            _ if is("array") => Self::List(Self::of_schema(&schema["items"]).into()),
            _ if ["string", "number", "integer", "boolean"].into_iter().any(is) => Self::Scalar,
            _ => Self::Unknown,
        }
    }

    /// The shape of a value that may be either.
    pub fn or(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Record(one), Self::Record(other)) => {
                Self::record(one.iter().chain(other.iter()).map(|(name, shape)| {
                    (name, one.get(name).zip(other.get(name)).map_or_else(|| shape.clone(), |(a, b)| a.or(b)))
                }))
            }
            (Self::List(one), Self::List(other)) => Self::List(one.or(other).into()),
            (Self::Map(one), Self::Map(other)) => Self::Map(one.or(other).into()),
            (Self::Scalar, Self::Scalar) => Self::Scalar,
            _ => Self::Unknown,
        }
    }

    fn field(&self, name: &str) -> Result<Self, String> {
        match self {
            Self::Record(fields) => fields.get(name).cloned().ok_or_else(|| hint(name, fields.keys())),
            Self::Map(value) => Ok(Self::clone(value)),
            Self::Scalar => Err("that is not a table".into()),
            Self::List(_) => Err("that is a list, so choose an item, as with `[0]` or `exists`".into()),
            Self::Unknown => Ok(Self::Unknown),
        }
    }
}

/// The variables whose shapes are known at one place in a file.
pub type Shapes<'a> = [(&'a str, Shape)];

/// What would fail, or never hold, each time that an expression is evaluated. A source that cannot be parsed has nothing.
pub fn mistakes(source: &str, variables: &Shapes<'_>) -> Vec<String> {
    let mut found = Vec::new();
    if let Some(tree) =
        Some(source).filter(|it| it.len() <= limits::EXPRESSION_BYTES).and_then(|it| parse_tree(it).ok())
    {
        infer(&tree, variables, &mut found);
    }
    found.dedup();
    found
}

/// The shape of a node's value, and how a message spells the node.
fn infer(node: &IdedExpr, variables: &Shapes<'_>, found: &mut Vec<String>) -> (Shape, String) {
    let select = |operand: &IdedExpr, name: &str, spelt: String, found: &mut Vec<String>| {
        let (shape, text) = infer(operand, variables, found);
        let field = shape.field(name).map_err(|hint| found.push(format!("`{text}` has no field `{name}`: {hint}")));
        (field.unwrap_or_default(), text + &spelt)
    };
    let children: Vec<&IdedExpr> = match &node.expr {
        Expr::Ident(name) => {
            let known = variables.iter().rfind(|(variable, _)| variable == name);
            return (known.map(|(_, shape)| shape.clone()).unwrap_or_default(), name.clone());
        }
        Expr::Select(it) => return select(&it.operand, &it.field, format!(".{}", it.field), found),
        Expr::Call(call) if let (operators::INDEX, [operand, index]) = (call.func_name.as_str(), &call.args[..]) => {
            if let Some(key) = literal(index) {
                return select(operand, key, format!("['{key}']"), found);
            }
            infer(index, variables, found);
            return match infer(operand, variables, found) {
                (Shape::List(item) | Shape::Map(item), text) => (Shape::clone(&item), text + "[…]"),
                (_, text) => (Shape::Unknown, text + "[…]"),
            };
        }
        Expr::Call(call) => {
            let constant = call.args.first().filter(|_| call.func_name == "duration").and_then(literal);
            found.extend(constant.and_then(|text| duration_text(text).err()));
            call.target.as_deref().into_iter().chain(&call.args).collect()
        }
        Expr::Comprehension(each) => {
            let item = match infer(&each.iter_range, variables, found) {
                (Shape::List(item), _) => Shape::clone(&item),
                _ => Shape::Unknown,
            };
            infer(&each.loop_step, &[variables, &[(&each.iter_var, item)]].concat(), found);
            Vec::new()
        }
        Expr::List(list) => list.elements.iter().collect(),
        Expr::Map(map) => {
            let entries = map.entries.iter().flat_map(|entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
                EntryExpr::StructField(field) => vec![&field.value],
            });
            entries.collect()
        }
        _ => Vec::new(),
    };
    for child in children {
        infer(child, variables, found);
    }
    (Shape::Unknown, String::new())
}
