//! The worklets that the console offers for launching.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use axum::{Json, extract::State};
use serde_json::{Value, json};
use wvm_author::{MANIFEST_FILE, Own, Worklet, find_program};
use wvm_protocol::Host;
use wvm_types::limits;

use super::{Reply, Shared, forms};
use crate::profile;

fn paths(places: &[PathBuf]) -> Vec<PathBuf> {
    let has_one = |dir: &Path| dir.join(MANIFEST_FILE).is_file() || find_program(dir).is_some();
    let of_place = |place: &PathBuf| {
        let inside = std::fs::read_dir(place).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut found: Vec<PathBuf> = inside.filter(|dir| has_one(dir)).collect();
        found.extend((!place.is_dir() || has_one(place)).then(|| place.clone()));
        found.sort();
        found
    };
    places.iter().flat_map(of_place).take(limits::PAGE).collect()
}

fn describe(path: &Path, home: &Path, hosts: &[Host]) -> Result<Value> {
    let Worklet { plan, .. } = Worklet::load(path, Own::Skip)?;
    let manifest: Value = serde_json::from_str(plan.manifest.get())?;
    let fields = forms::fields(&plan.params, &profile::params(home, &plan)?, hosts);
    let description = &manifest["description"];
    let steps = (!plan.is_program()).then_some(plan.main);
    Ok(json!({"path": path, "name": plan.name, "description": description, "fields": fields, "steps": steps}))
}

/// Each is read afresh, so an edit shows without a restart.
pub async fn list(State(console): Shared) -> Reply<Vec<Value>> {
    let hosts = console.operator.hosts().await?.hosts;
    let read_all = move || {
        let offer = |path: &PathBuf| {
            describe(path, console.operator.home(), &hosts)
                .unwrap_or_else(|why| json!({"path": path, "error": format!("{why:#}")}))
        };
        paths(&console.worklets).iter().map(offer).collect()
    };
    Ok(Json(tokio::task::spawn_blocking(read_all).await?))
}

pub fn load(places: &[PathBuf], path: &Path) -> Result<Worklet> {
    Worklet::load(
        paths(places).iter().find(|it| *it == path).context("the console was not started with that worklet")?,
        Own::Build,
    )
}
