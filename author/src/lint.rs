//! Holds a worklet or a gauge against the descriptors of its calls: their arguments, and the fields of their answers.
//!
//! Hosts accept the files that have these mistakes, so each is a warning.

use std::collections::HashMap;

use serde_json::Value;
use wvm_adapters::{Operation, Sampling, catalogue};
use wvm_jacket::{
    Text,
    shape::{self, Shape, Shapes},
};
use wvm_types::{Problems, text::hint};

/// The keys of a step whose values are expressions. Any other text is a template.
const STEP_EXPRESSIONS: [&str; 5] = ["if", "when", "until", "ensure", "permit"];
const GAUGE_EXPRESSIONS: [&str; 7] = ["when", "key", "time", "changes", "rise", "fall", "aggregate"];
/// The keys beneath which every text is a template, whatever its own key is.
const DATA: [&str; 5] = ["with", "params", "data", "json", "input"];

/// `manifest` is the file as JSON.
pub fn worklet(manifest: &Value) -> Problems {
    let mut lint = Lint::new(&STEP_EXPRESSIONS);
    let steps: Vec<(String, &Value)> = tables(manifest, "step").chain(tables(manifest, "spare")).collect();
    // A step that drops a resident off goes on without its answer.
    let outputs = steps.iter().map(|(_, step)| match operation(step) {
        Some(operation) if step["jacket"]["drop_off"] != true => Shape::of_schema(&operation.answer_schema()),
        _ => Shape::Unknown,
    });
    let outputs: Vec<Shape> = outputs.collect();
    let result = |output: &Shape| {
        let known = [("output", output.clone()), ("outputs", Shape::Map(output.clone().into()))];
        Shape::record(["outcome", "error", "host", "input"].map(|name| (name, Shape::Unknown)).into_iter().chain(known))
    };
    let ids = steps.iter().map(|(_, step)| step["id"].as_str().unwrap_or_default());
    let results = Shape::record(ids.zip(outputs.iter().map(result)));
    let host = Shape::of_schema(&wvm_adapters::host_variable_schema());
    for ((path, step), output) in steps.iter().zip(outputs) {
        lint.arguments(step, path);
        lint.arguments(&step["undo"], &format!("{path}/undo"));
        lint.walk(step, path, Kind::Table, &[("steps", results.clone()), ("host", host.clone()), ("output", output)]);
    }
    lint.problems
}

/// `gauge` is the file as JSON.
pub fn gauge(gauge: &Value) -> Problems {
    let mut lint = Lint::new(&GAUGE_EXPRESSIONS);
    let host = Shape::of_schema(&wvm_adapters::host_variable_schema());
    // The shape of `event.data` for each probe and stream.
    let mut sources = HashMap::new();
    let has_any = |table: &Value, keys: &[&str]| keys.iter().any(|key| !table[key].is_null());
    for (path, probe) in tables(gauge, "probe") {
        lint.arguments(probe, &path);
        let data = operation(probe).filter(|_| !has_any(probe, &["schema"])).map(|it| sample(it, probe));
        let data = data.unwrap_or_default();
        lint.walk(probe, &path, Kind::Table, &[("host", host.clone()), ("event", event(&data))]);
        sources.insert(probe["id"].as_str(), if has_any(probe, &["parse"]) { Shape::Unknown } else { data });
    }
    for (path, stream) in tables(gauge, "stream") {
        let input = if has_any(stream, &["parse"]) { Shape::Unknown } else { data_from(stream, &sources) };
        let mapped = if has_any(stream, &["data"]) { Shape::Unknown } else { input.clone() };
        let output =
            if has_any(stream, &["window", "changes", "rise", "run"]) { Shape::Unknown } else { mapped.clone() };
        lint.walk_keys(stream, &path, |key| match key {
            "when" | "time" | "data" => &input,
            "bind" => &output,
            _ => &mapped,
        });
        sources.insert(stream["id"].as_str(), output);
    }
    for (path, rule) in tables(gauge, "rule") {
        let input = data_from(rule, &sources);
        // The actions of a rule with a pattern see the pattern's own event.
        let has_a_pattern = has_any(rule, &["count", "sequence", "missing"]);
        let unknown = Shape::Unknown;
        lint.walk_keys(
            rule,
            &path,
            |key| if !has_a_pattern || matches!(key, "when" | "key") { &input } else { &unknown },
        );
        for (place, step) in tables(rule, "sequence") {
            let input = if has_any(step, &["from"]) { data_from(step, &sources) } else { input.clone() };
            lint.walk_keys(step, &format!("{path}/{place}"), |key| if key == "when" { &input } else { &unknown });
        }
    }
    lint.problems
}

/// The tables of an array, each with its path.
fn tables<'a>(parent: &'a Value, key: &'a str) -> impl Iterator<Item = (String, &'a Value)> {
    parent[key]
        .as_array()
        .into_iter()
        .flatten()
        .enumerate()
        .map(move |(index, table)| (format!("{key}/{index}"), table))
}

fn operation(action: &Value) -> Option<&'static Operation> {
    catalogue::operation_of(action["call"].as_str()?)
}

/// A text, or the texts of a list.
fn texts(value: &Value) -> Vec<&str> {
    value.as_str().into_iter().chain(value.as_array().into_iter().flatten().filter_map(Value::as_str)).collect()
}

/// The data of the events that a probe makes of an operation's answer.
fn sample(operation: &Operation, probe: &Value) -> Shape {
    let with = &probe["with"];
    match operation.sampling {
        Sampling::Whole => {
            let answer = Shape::of_schema(&operation.answer_schema());
            answer.or(&Shape::record([("truncated", Shape::Scalar)]))
        }
        Sampling::Lines => {
            let file = with.get("pattern").map(|_| "file");
            Shape::record(["line", "truncated"].into_iter().chain(file).map(|name| (name, Shape::Scalar)))
        }
        Sampling::Series if with["metrics"].to_string().contains("${") => Shape::Unknown,
        Sampling::Series => {
            let metrics = texts(&with["metrics"]).into_iter().map(|name| (name, Shape::Scalar));
            Shape::record(metrics.chain([("labels", Shape::Map(Shape::Scalar.into()))]))
        }
    }
}

fn data_from(part: &Value, sources: &HashMap<Option<&str>, Shape>) -> Shape {
    let shapes = texts(&part["from"]).into_iter().map(|id| sources.get(&Some(id.trim())).cloned().unwrap_or_default());
    shapes.reduce(|one, other| one.or(&other)).unwrap_or_default()
}

/// The event of a probe, which has no other attributes. Nothing is known of an event whose data is unknown.
fn event(data: &Shape) -> Shape {
    if matches!(data, Shape::Unknown) {
        return Shape::Unknown;
    }
    let attributes = ["specversion", "id", "source", "type", "time", "host"].map(|name| (name, Shape::Scalar));
    Shape::record(attributes.into_iter().chain([("data", data.clone())]))
}

/// What the texts in a value are.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Each key says.
    Table,
    Expressions,
    Templates,
}

struct Lint {
    expression_keys: &'static [&'static str],
    problems: Problems,
}

impl Lint {
    fn new(expression_keys: &'static [&'static str]) -> Self {
        Self { expression_keys, problems: Problems::default() }
    }

    fn kind_of(&self, key: &str) -> Kind {
        match key {
            _ if self.expression_keys.contains(&key) => Kind::Expressions,
            _ if DATA.contains(&key) => Kind::Templates,
            _ => Kind::Table,
        }
    }

    /// Walks a part of a gauge, whose keys may each see other data in `event`.
    fn walk_keys<'a>(&mut self, table: &Value, path: &str, data: impl Fn(&str) -> &'a Shape) {
        for (key, value) in table.as_object().into_iter().flatten() {
            self.walk(value, &format!("{path}/{key}"), self.kind_of(key), &[("event", event(data(key)))]);
        }
    }

    fn walk(&mut self, value: &Value, path: &str, kind: Kind, variables: &Shapes<'_>) {
        match value {
            Value::String(text) => {
                let sources =
                    if kind == Kind::Expressions { vec![text.as_str()] } else { Text::sources(text).collect() };
                for mistake in sources.into_iter().flat_map(|source| shape::mistakes(source, variables)) {
                    self.problems.add(path, mistake);
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.walk(item, &format!("{path}/{index}"), kind, variables);
                }
            }
            Value::Object(fields) => {
                for (key, field) in fields {
                    let kind = if kind == Kind::Table { self.kind_of(key) } else { kind };
                    self.walk(field, &format!("{path}/{key}"), kind, variables);
                }
            }
            _ => {}
        }
    }

    /// An unknown argument is an error, which is found elsewhere. This finds missing ones, and keys within them.
    fn arguments(&mut self, action: &Value, path: &str) {
        let Some(operation) = operation(action) else { return };
        let call = action["call"].as_str().unwrap_or_default();
        if !operation.is_callable() {
            self.problems
                .add(format!("{path}/call"), format!("`{call}` is for `needs` and grants, and cannot be called"));
        }
        let none = Value::Object(Default::default());
        self.keys(action.get("with").unwrap_or(&none), &operation.arguments_schema(), &format!("{path}/with"), call);
    }

    fn keys(&mut self, value: &Value, schema: &Value, path: &str, call: &str) {
        for (index, item) in value.as_array().into_iter().flatten().enumerate() {
            self.keys(item, &schema["items"], &format!("{path}/{index}"), call);
        }
        let Some((given, known)) = value.as_object().zip(schema["properties"].as_object()) else { return };
        for (key, field) in given {
            let path = format!("{path}/{key}");
            match known.get(key) {
                Some(schema) => self.keys(field, schema, &path, call),
                None => self.problems.add(path, format!("`{call}` takes no `{key}` here: {}", hint(key, known.keys()))),
            }
        }
        for key in texts(&schema["required"]).into_iter().filter(|key| !given.contains_key(*key)) {
            self.problems.add(path, format!("`{call}` needs `{key}`"));
        }
    }
}
