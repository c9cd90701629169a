//! `profile.toml` in an operator's home: their usual parameters.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use serde::Deserialize;
use wvm_types::{Name, Object, Problems};
use wvm_worklet::Plan;

use wvm_author::files;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Profile {
    version: Option<u32>,
    /// For any worklet that has a parameter of that name.
    params: Object,
    worklet: BTreeMap<Name, Object>,
}

/// A worklet's parameters, checked and typed: those that are given, or else the profile's, or else the defaults.
pub fn bind(home: &Path, plan: &Plan, given: Object) -> Result<Object> {
    let mut values = params(home, plan)?;
    values.extend(given);
    plan.bind(&values).map_err(anyhow::Error::msg)
}

pub fn params(home: &Path, plan: &Plan) -> Result<Object> {
    let path = home.join("profile.toml");
    if !path.exists() {
        return Ok(Object::new());
    }
    Ok(files::source(&path)?.load(|Profile { version, mut params, mut worklet }| {
        let mut problems = Problems::default();
        problems.check_version(version);
        params.retain(|name, _| plan.params.names().any(|known| known == name));
        let own = worklet.remove(&plan.name).unwrap_or_default();
        for (table, values) in [("params".to_owned(), &params), (format!("worklet/{}", plan.name), &own)] {
            let others: Vec<String> = plan.params.names().filter(|name| !values.contains_key(*name)).cloned().collect();
            problems.take(table, plan.params.bind(values, &others));
        }
        params.extend(own);
        problems.finish(params)
    })?)
}
