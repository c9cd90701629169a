//! `generate`: what other programs need to know of this one.

use anstream::println;
use anyhow::Result;
use clap::{CommandFactory as _, Subcommand};
use clap_complete::Shell;
use schemars::{JsonSchema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::{Value, json};
use wvm_adapters::{Adapter, Operation, catalogue};

use super::{Cli, Exit};

#[derive(Subcommand)]
pub enum Generate {
    /// Completions for a shell
    Completions { shell: Shell },
    /// The OpenAPI document of the routes for operators
    Openapi,
    /// Every operation of the adapters, with its effect and the JSON Schemas of its arguments and its answer
    Operations,
    /// The JSON Schema of worklet.toml
    WorkletSchema,
    /// That of gauge.toml
    GaugeSchema,
    /// That of wvm.toml
    HostSchema,
    /// That of schema.toml
    BundleSchema,
    /// That of policy.toml
    PolicySchema,
}

/// Editors of TOML know draft 7.
fn schema<T: JsonSchema>() -> Value {
    // TOML has no null, and an editor would offer it as a default.
    let tidy = RecursiveTransform(|schema: &mut schemars::Schema| {
        if schema.get("default").is_some_and(Value::is_null) {
            schema.remove("default");
        }
        if ["call", "with"].iter().all(|key| schema.get("properties").is_some_and(|keys| keys.get(key).is_some())) {
            schema.insert("allOf".into(), operations().filter_map(arguments_rule).collect());
        }
    });
    SchemaSettings::draft07().with_transform(tidy).into_generator().into_root_schema_for::<T>().to_value()
}

fn operations() -> impl Iterator<Item = (&'static Adapter, &'static Operation)> {
    catalogue::adapters().iter().flat_map(|adapter| adapter.operations.iter().map(move |it| (adapter, it)))
}

/// The keys that `with` may have beside this `call`. Their values may be templates, so those are only described.
fn arguments_rule((adapter, operation): (&Adapter, &Operation)) -> Option<Value> {
    let arguments = Some(operation.arguments_schema()).filter(|schema| schema["additionalProperties"] == false)?;
    let described = arguments["properties"].as_object().into_iter().flatten().map(|(name, argument)| {
        (name, Value::from_iter(argument.get("description").map(|text| ("description", text.clone()))))
    });
    let call = json!({"pattern": format!("^{}\\.{}(:|$)", adapter.name, operation.name)});
    Some(json!({
        "if": {"required": ["call"], "properties": {"call": call}},
        "then": {"properties": {"with": {"properties": Value::from_iter(described), "additionalProperties": false}}},
    }))
}

fn describe((adapter, operation): (&Adapter, &Operation)) -> Value {
    json!({
        "name": format!("{}.{}", adapter.name, operation.name),
        "resource": adapter.resource,
        "effect": operation.effect(),
        "takes_a_grant": operation.takes_a_grant(),
        "included_in": operation.included_in.map(|wider| format!("{}.{wider}", adapter.name)),
        "arguments": operation.is_callable().then(|| operation.arguments_schema()),
        "answer": operation.is_callable().then(|| operation.answer_schema()),
    })
}

impl Generate {
    pub(super) fn main(self) -> Result<Exit> {
        let document = match self {
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "wvm", &mut script);
                println!("{}", String::from_utf8(script)?);
                return Ok(Exit::Succeeded);
            }
            Self::Openapi => wvm_api::openapi(),
            Self::Operations => json!({"operations": Value::from_iter(operations().map(describe))}),
            Self::WorkletSchema => schema::<wvm_worklet::Manifest>(),
            Self::GaugeSchema => schema::<wvm_gauges::GaugeSpec>(),
            Self::HostSchema => schema::<crate::config::HostFile>(),
            Self::PolicySchema => schema::<crate::policy::PolicySpec>(),
            Self::BundleSchema => schema::<wvm_schemas::BundleSpec>(),
        };
        println!("{document:#}");
        Ok(Exit::Succeeded)
    }
}
