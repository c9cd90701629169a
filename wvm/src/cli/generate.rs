//! `generate`: what other programs need to know of this one.

use anstream::println;
use anyhow::Result;
use clap::{CommandFactory as _, Subcommand};
use clap_complete::Shell;
use schemars::{JsonSchema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::Value;

use super::{Cli, Exit};

#[derive(Subcommand)]
pub enum Generate {
    /// Completions for a shell
    Completions { shell: Shell },
    /// The OpenAPI document of the routes for operators
    Openapi,
    /// The JSON Schema of worklet.toml
    WorkletSchema,
    /// That of gauge.toml
    GaugeSchema,
    /// That of wvm.toml
    HostSchema,
    /// That of schema.toml
    BundleSchema,
}

/// Editors of TOML know draft 7.
fn schema<T: JsonSchema>() -> Value {
    // TOML has no null, and an editor would offer it as a default.
    let tidy = RecursiveTransform(|schema: &mut schemars::Schema| {
        if schema.get("default").is_some_and(Value::is_null) {
            schema.remove("default");
        }
    });
    SchemaSettings::draft07().with_transform(tidy).into_generator().into_root_schema_for::<T>().to_value()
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
            Self::Openapi => crate::daemon::openapi(),
            Self::WorkletSchema => schema::<wvm_worklet::Manifest>(),
            Self::GaugeSchema => schema::<wvm_gauges::GaugeSpec>(),
            Self::HostSchema => schema::<crate::config::HostFile>(),
            Self::BundleSchema => schema::<wvm_schemas::BundleSpec>(),
        };
        println!("{document:#}");
        Ok(Exit::Succeeded)
    }
}
