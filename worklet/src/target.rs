//! A step's `on`: where it may run.

use std::borrow::Cow;

use serde_json::Value;
use wvm_jacket::{Scope, Template, Vocabulary};
use wvm_types::{
    Name, Query, Selector,
    text::{clip, hint},
};

#[derive(Clone, Debug)]
pub enum Target {
    /// The host that the worklet is on.
    Here,
    Origin,
    /// The hosts that an earlier step visited.
    Step(usize),
    Labels(Selector),
    /// The hosts that the parameter of this name selects. The step stays within that parameter's bound.
    Selected(String),
    /// The hosts of all that this finds in the name tree.
    Tree(Query),
    /// A template yields names and never a selector, so a value cannot widen a route.
    Names(Template),
}

/// The parameter that a text such as `${ params.host }` consists of.
fn lone_param(text: &str) -> Option<&str> {
    text.trim().strip_prefix("${")?.strip_suffix('}')?.trim().strip_prefix("params.")
}

impl Target {
    /// Its labels, or those that the parameters give it.
    pub fn selector(&self, params: &Value) -> Option<Cow<'_, Selector>> {
        match self {
            Self::Labels(selector) => Some(Cow::Borrowed(selector)),
            Self::Selected(param) => params[param].as_str()?.parse().ok().map(Cow::Owned),
            _ => None,
        }
    }

    /// Whether its hosts are looked up among the members or in the name tree.
    pub(crate) fn is_looked_up(&self) -> bool {
        matches!(self, Self::Labels(_) | Self::Selected(_) | Self::Tree(_))
    }

    /// The hosts that it names, if the parameters alone settle that.
    pub fn named(&self, params: &Value) -> Option<Result<Vec<Name>, String>> {
        let Self::Names(template) = self else { return None };
        template.reads_only(&["params"]).then(|| names(template, &Scope::at(Default::default()).with("params", params)))
    }

    /// Whether it depends on what earlier steps gave.
    pub(crate) fn reads_results(&self) -> bool {
        matches!(self, Self::Names(names) if ["steps", "state", "input"].iter().any(|it| names.reads(it)))
    }

    /// `selectors` has the names of the parameters of that type.
    pub(crate) fn parse(
        on: Option<&Value>,
        earlier: &[String],
        selectors: &[&str],
        known: &Vocabulary,
    ) -> Result<Self, String> {
        let Some(on) = on else { return Ok(Self::Here) };
        match on {
            Value::String(text) if text.trim() == "here" => Ok(Self::Here),
            Value::String(text) if text.trim() == "origin" => Ok(Self::Origin),
            Value::String(text) if let Some(param) = lone_param(text).filter(|it| selectors.contains(it)) => {
                Ok(Self::Selected(param.into()))
            }
            Value::String(text) if text.trim().starts_with('/') && text.contains("${") => {
                Err("a name in the tree takes no `${ }`, so that a value cannot widen a route".into())
            }
            Value::String(text) if text.trim().starts_with('/') => {
                text.parse().map(|query: Query| query.as_labels().map_or(Self::Tree(query), Self::Labels))
            }
            Value::String(text) if text.split("${").next().is_some_and(|literal| literal.contains(['=', '*'])) => {
                if text.contains("${") {
                    return Err(
                        "a templated `on` yields host names, never labels: use a parameter of type `host` or `selector`".into()
                    );
                }
                text.parse().map(Self::Labels)
            }
            Value::String(_) | Value::Array(_) => {
                let template = Template::parse(on, known)?;
                if let Some(param) = selectors.iter().find(|param| template.reads_path(&["params", param])) {
                    return Err(format!("a selector stands alone: write on = \"${{ params.{param} }}\""));
                }
                if template.reads_only(&[]) {
                    names(&template, &Scope::at(Default::default()))?;
                }
                Ok(Self::Names(template))
            }
            Value::Object(table) if let (1, Some(Value::String(id))) = (table.len(), table.get("step")) => {
                let index = earlier.iter().position(|earlier| earlier == id);
                index.map(Self::Step).ok_or_else(|| format!("no earlier step is called `{id}`: {}", hint(id, earlier)))
            }
            _ => {
                Err("`on` is a host, a list of hosts, labels, a /name, \"here\", \"origin\" or { step = \"id\" }"
                    .into())
            }
        }
    }
}

/// The hosts that a template names, each once, in its order.
pub(crate) fn names(template: &Template, scope: &Scope<'_>) -> Result<Vec<Name>, String> {
    let values = match template.expand(scope)? {
        Value::Array(values) => values,
        value => vec![value],
    };
    let mut seen = std::collections::HashSet::new();
    let name = |value: &Value| match value {
        Value::String(text) => Name::of_host(text.trim()),
        other => Err(format!("`on` gave {}, which is not a host's name", clip(&other.to_string(), 80))),
    };
    let mut names = values.iter().map(name).collect::<Result<Vec<_>, _>>()?;
    names.retain(|name| seen.insert(name.clone()));
    Ok(names)
}
