//! The worklets that the console offers for launching.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde_json::{Value, json};
use wvm_types::limits;

use wvm_author::{MANIFEST_FILE, Own, Worklet};

fn paths(places: &[PathBuf]) -> Vec<PathBuf> {
    let has_one = |dir: &Path| dir.join(MANIFEST_FILE).is_file();
    let of_place = |place: &PathBuf| {
        let inside = std::fs::read_dir(place).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut found: Vec<PathBuf> = inside.filter(|dir| has_one(dir)).collect();
        found.extend((!place.is_dir() || has_one(place)).then(|| place.clone()));
        found.sort();
        found
    };
    places.iter().flat_map(of_place).take(limits::PAGE).collect()
}

/// Each is read afresh, so an edit shows without a restart.
pub fn list(places: &[PathBuf]) -> Vec<Value> {
    let describe = |path: PathBuf| match Worklet::load(&path, Own::Skip) {
        Ok(Worklet { plan, .. }) => {
            let manifest: Value = serde_json::from_str(plan.manifest.get()).unwrap_or_default();
            json!({"path": path, "name": plan.name, "description": manifest["description"], "params": plan.params, "steps": plan.main})
        }
        Err(why) => json!({"path": path, "error": format!("{why:#}")}),
    };
    paths(places).into_iter().map(describe).collect()
}

pub fn load(places: &[PathBuf], path: &Path) -> Result<Worklet> {
    Worklet::load(
        paths(places).iter().find(|it| *it == path).context("the console was not started with that worklet")?,
        Own::Build,
    )
}
