//! `adapters.pyi`: the arguments and answers of every adapter call as Python types, for editors and type checkers.

use serde_json::Value;
use wvm_adapters::{Adapter, Operation, Resource, catalogue};

const HEADER: &str = "\
# wvm writes this file from its catalogue of adapters.
from typing import Any, Callable, Literal, Mapping, NotRequired, Sequence, TypedDict
";

/// An argument with one of these names is written with `_` after it.
const KEYWORDS: [&str; 8] = ["as", "class", "for", "from", "if", "in", "is", "with"];

/// The types of one schema.
struct Types<'a> {
    root: &'a Value,
    /// Arguments may be of any type that JSON is made from. An answer is of the types that it is read into.
    are_arguments: bool,
    /// The `TypedDict`s that they name are added to this.
    definitions: &'a mut Vec<String>,
}

fn capitalised(name: &str) -> String {
    let capitalise = |word: &str| word.get(..1).map(|first| first.to_uppercase() + &word[1..]);
    name.split(|c: char| !c.is_ascii_alphanumeric()).filter_map(capitalise).collect()
}

fn union(mut types: Vec<String>) -> String {
    types.dedup();
    if types.iter().any(|it| it == "Any") { "Any".into() } else { types.join(" | ") }
}

/// The name, the schema and whether it is required, for each field of an object.
fn fields(schema: &Value) -> impl Iterator<Item = (&String, &Value, bool)> {
    let is_required = |name: &str| schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
    schema["properties"].as_object().into_iter().flatten().map(move |(name, field)| (name, field, is_required(name)))
}

impl Types<'_> {
    fn of(&mut self, schema: &Value, name: &str) -> String {
        if let Some(target) = schema["$ref"].as_str().and_then(|it| self.root.pointer(it.trim_start_matches('#'))) {
            return self.of(target, name);
        }
        if let Some(choices) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
            return union(
                choices.iter().zip(1..).map(|(it, number)| self.of(it, &format!("{name}{number}"))).collect(),
            );
        }
        if let Some(words) = schema["enum"].as_array() {
            let literal = |word: &Value| if word.is_null() { "None".into() } else { format!("Literal[{word}]") };
            return union(words.iter().map(literal).collect());
        }
        match &schema["type"] {
            Value::Array(kinds) => union(kinds.iter().map(|kind| self.of_kind(kind, schema, name)).collect()),
            kind => self.of_kind(kind, schema, name),
        }
    }

    fn of_kind(&mut self, kind: &Value, schema: &Value, name: &str) -> String {
        let [list, map] = if self.are_arguments { ["Sequence", "Mapping"] } else { ["list", "dict"] };
        match kind.as_str().unwrap_or_default() {
            "null" => "None".into(),
            "boolean" => "bool".into(),
            "integer" => "int".into(),
            "number" => "float".into(),
            "string" => "str".into(),
            "array" => format!("{list}[{}]", self.of(&schema["items"], &format!("{name}Item"))),
            "object" if schema["properties"].is_object() => self.define(schema, name),
            "object" => format!("{map}[str, {}]", self.of(&schema["additionalProperties"], &format!("{name}Value"))),
            _ => "Any".into(),
        }
    }

    fn define(&mut self, schema: &Value, name: &str) -> String {
        let mut definition = format!("{name} = TypedDict(\"{name}\", {{\n");
        for (key, field, is_required) in fields(schema) {
            let kind = self.of(field, &format!("{name}{}", capitalised(key)));
            let kind = if is_required { kind } else { format!("NotRequired[{kind}]") };
            definition += &format!("    \"{key}\": {kind},\n");
        }
        self.definitions.push(definition + "})\n");
        name.into()
    }
}

fn method(adapter: &Adapter, operation: &Operation, definitions: &mut Vec<String>) -> String {
    if !operation.name.chars().all(|c| c.is_ascii_lowercase() || c == '_') {
        // The host's file names these operations.
        return "    def __getattr__(self, operation: str) -> Callable[..., Any]: ...\n".into();
    }
    let name = capitalised(adapter.name) + &capitalised(operation.name);
    let arguments = operation.arguments_schema();
    let mut types = Types { root: &arguments, are_arguments: true, definitions };
    let mut parameters = String::new();
    for (key, field, is_required) in fields(&arguments) {
        let kind = types.of(field, &format!("{name}With{}", capitalised(key)));
        let escape = if KEYWORDS.contains(&key.as_str()) { "_" } else { "" };
        let lead = if parameters.is_empty() { ", *" } else { "" };
        parameters += &format!("{lead}, {key}{escape}: {kind}{}", if is_required { "" } else { " = ..." });
    }
    let answer = operation.answer_schema();
    let answer = Types { root: &answer, are_arguments: false, definitions }.of(&answer, &name);
    format!("    def {}(self{parameters}) -> {answer}: ...\n", operation.name)
}

pub fn stubs() -> String {
    let mut definitions = vec![HEADER.to_owned()];
    let mut context = "class Adapters:\n".to_owned();
    for adapter in catalogue::adapters() {
        let callable = adapter.operations.iter().filter(|operation| operation.is_callable());
        let methods: String = callable.map(|operation| method(adapter, operation, &mut definitions)).collect();
        let resource = match adapter.resource {
            Resource::None => "",
            Resource::Name => ", name: str, /",
            Resource::Path => ", path: str, /",
        };
        if !methods.is_empty() {
            let class = capitalised(adapter.name) + "Adapter";
            definitions.push(format!("class {class}:\n{methods}"));
            context += &format!("    def {}(self{resource}) -> {class}: ...\n", adapter.name);
        }
    }
    definitions.push(context);
    definitions.join("\n")
}
