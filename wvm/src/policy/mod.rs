//! Policies: adapters and grants that operators sign, for the hosts that delegate to them.

mod delegation;
mod judging;

use std::path::Path;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use wvm_adapters::{AdaptersSpec, Grant, Secrets};
use wvm_author::files;
use wvm_types::{Name, Problems, Selector, limits, to_json};

pub use self::{delegation::Delegation, judging::judge};

pub const POLICY_FILE: &str = "policy.toml";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicySpec {
    version: Option<u32>,
    name: Name,
    #[expect(dead_code, reason = "it is for the file's readers, and is signed with the rest")]
    description: Option<String>,
    /// The hosts that it is for.
    on: Selector,
    #[serde(default)]
    adapters: AdaptersSpec,
    #[serde(default)]
    grant: Vec<Grant>,
}

/// A policy as its author has it.
pub struct PolicyFile {
    pub name: Name,
    pub on: Selector,
    /// What is signed.
    pub json: Value,
}

impl PolicyFile {
    /// Finds the mistakes that every host would find. Whether it is within a host's bounds is for that host to say.
    pub fn load(path: &Path) -> Result<Self> {
        let source = files::source(path)?;
        let json: Value = source.load(Ok)?;
        Ok(source.load(|PolicySpec { version, name, on, mut adapters, grant, .. }| {
            let mut problems = Problems::default();
            problems.check_version(version);
            problems.take("name", limits::check_size("the policy", to_json(&json).len(), limits::POLICY_BYTES));
            for (path, demand) in delegation::demands(&json) {
                problems.take(path, demand);
            }
            adapters.check(Path::new("/"), Secrets::stand_ins(&json.to_string()), &mut problems);
            for (index, grant) in grant.iter().enumerate() {
                grant.check(&format!("grant/{index}"), &mut problems);
            }
            problems.finish(Self { name, on, json })
        })?)
    }
}
