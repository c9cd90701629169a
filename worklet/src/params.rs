//! Typed parameters and their bounds.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{
    Name, Object, Pattern, Problems, Selector, is_default, limits,
    text::{clip, hint, join},
};

use crate::plan::check_identifier;

/// In the order in which they are declared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Params(#[schemars(with = "BTreeMap<String, Param>")] IndexMap<String, Param>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { type = \"string\", default = \"nginx\" }")]
pub struct Param {
    #[serde(rename = "type")]
    pub kind: ParamType,
    #[serde(skip_serializing_if = "is_default")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub default: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub one_of: Option<Vec<Value>>,
    #[serde(skip_serializing_if = "is_default")]
    pub pattern: Option<Pattern>,
    #[serde(skip_serializing_if = "is_default")]
    pub min: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub max: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub within: Option<Selector>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Type")]
pub enum ParamType {
    String,
    #[serde(alias = "integer")]
    Int,
    #[serde(alias = "number")]
    Float,
    #[serde(alias = "boolean")]
    Bool,
    Host,
    Selector,
}

impl Param {
    /// The value in this parameter's type. Text is converted, since command lines and alert labels are text.
    fn accept(&self, given: &Value) -> Result<Value, String> {
        let value = match (self.kind, given) {
            (ParamType::Int | ParamType::Float | ParamType::Bool, Value::String(text)) => {
                text.parse().unwrap_or_else(|_| given.clone())
            }
            (ParamType::String, Value::Number(_) | Value::Bool(_)) => given.to_string().into(),
            _ => given.clone(),
        };
        let shown = clip(&given.to_string(), 80);
        let value = match (self.kind, &value) {
            (ParamType::Float, Value::Number(number)) => number.as_f64().into(),
            (ParamType::Int, Value::Number(number)) if number.is_i64() => value,
            (ParamType::String, Value::String(_)) | (ParamType::Bool, Value::Bool(_)) => value,
            (ParamType::Host, Value::String(text)) => Name::of_host(text)?.as_str().into(),
            (ParamType::Selector, Value::String(text)) => text.parse::<Selector>()?.to_string().into(),
            (ParamType::Int, _) => return Err(format!("{shown} is not a whole number")),
            (ParamType::Float, _) => return Err(format!("{shown} is not a number")),
            (ParamType::Bool, _) => return Err(format!("{shown} is neither true nor false")),
            (ParamType::String | ParamType::Host | ParamType::Selector, _) => {
                return Err(format!("{shown} is not a string"));
            }
        };
        let same = |choice: &Value| *choice == value || choice.is_number() && choice.as_f64() == value.as_f64();
        if let Some(choices) = self.one_of.as_ref().filter(|choices| !choices.iter().any(same)) {
            return Err(format!("{shown} is not one of {}", join(choices, ", ")));
        }
        if let (Some(pattern), Some(text)) = (&self.pattern, value.as_str())
            && !pattern.matches(text)
        {
            return Err(format!("{shown} does not match the pattern `{pattern}`"));
        }
        match (value.as_f64(), self.min, self.max) {
            (Some(number), Some(min), _) if number < min => Err(format!("{shown} is below the minimum of {min}")),
            (Some(number), _, Some(max)) if number > max => Err(format!("{shown} is above the maximum of {max}")),
            _ => Ok(value),
        }
    }
}

impl FromIterator<(String, Param)> for Params {
    fn from_iter<I: IntoIterator<Item = (String, Param)>>(params: I) -> Self {
        Self(params.into_iter().collect())
    }
}

impl Params {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Param)> {
        self.0.iter()
    }

    pub(crate) fn check_declarations(&self, table: &str, problems: &mut Problems) {
        for (name, param) in &self.0 {
            let path = format!("{table}/{name}");
            problems.take(&path, check_identifier(name));
            let (textual, numeric) = (
                matches!(param.kind, ParamType::String | ParamType::Host),
                matches!(param.kind, ParamType::Int | ParamType::Float),
            );
            let names_hosts = matches!(param.kind, ParamType::Host | ParamType::Selector);
            if param.kind == ParamType::Selector && param.within.is_none() {
                problems
                    .add(&path, "bound a `selector` with `within`, as in \"role=web\", or \"*\" for the whole fleet");
            }
            for (key, misplaced, types) in [
                ("pattern", param.pattern.is_some() && !textual, "`string` and `host`"),
                ("min", param.min.is_some() && !numeric, "`int` and `float`"),
                ("max", param.max.is_some() && !numeric, "`int` and `float`"),
                ("within", param.within.is_some() && !names_hosts, "`host` and `selector`"),
            ] {
                if misplaced {
                    problems.add(format!("{path}/{key}"), format!("`{key}` only bounds parameters of type {types}"));
                }
            }
            let choices = param.one_of.iter().flatten().map(|choice| ("one_of", choice));
            for (key, value) in choices.chain(param.default.iter().map(|default| ("default", default))) {
                problems.take(format!("{path}/{key}"), param.accept(value));
            }
        }
    }

    /// Every parameter but the `open` ones, from `given` or from its default, checked and typed.
    pub fn bind(&self, given: &Object, open: &[String]) -> Result<Object, String> {
        if let Some(unknown) = given.keys().chain(open).find(|name| !self.0.contains_key(*name)) {
            return Err(format!("there is no parameter `{}`: {}", clip(unknown, 80), hint(unknown, self.names())));
        }
        let mut bound = Object::new();
        for (name, param) in self.0.iter().filter(|(name, _)| !open.contains(name)) {
            let about = || param.description.as_ref().map(|text| format!(" ({text})")).unwrap_or_default();
            let value = (given.get(name).or(param.default.as_ref()))
                .ok_or_else(|| format!("the parameter `{name}`{} has no default: give it a value", about()))?;
            bound.insert(name.clone(), param.accept(value).map_err(|why| format!("parameter `{name}`: {why}"))?);
        }
        limits::check_size("the list of parameters", wvm_types::to_json(&bound).len(), limits::PARAMS_BYTES)?;
        Ok(bound)
    }

    /// The hosts that bound `values` name, each with the selector that it must be within.
    pub(crate) fn bounded_hosts<'a>(
        &'a self,
        values: &'a Object,
    ) -> impl Iterator<Item = (&'a str, Name, &'a Selector)> {
        self.0.iter().filter(|(_, param)| param.kind == ParamType::Host).filter_map(|(name, param)| {
            Some((name.as_str(), values.get(name)?.as_str()?.parse().ok()?, param.within.as_ref()?))
        })
    }

    /// The parameters of type `selector`, each with its bound.
    pub(crate) fn selectors(&self) -> BTreeMap<String, Option<Selector>> {
        let selectors = self.0.iter().filter(|(_, param)| param.kind == ParamType::Selector);
        selectors.map(|(name, param)| (name.clone(), param.within.clone())).collect()
    }

    pub(crate) fn has_within(&self) -> bool {
        self.0.values().any(|param| param.within.is_some())
    }

    /// Whether this parameter takes any text at all.
    pub fn is_unbounded(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|param| {
            matches!(param.kind, ParamType::String | ParamType::Host)
                && (param.one_of.is_none() && param.pattern.is_none() && param.within.is_none())
        })
    }
}
