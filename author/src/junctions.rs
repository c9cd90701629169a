//! Finds the modules that a file's actions name, and checks the actions against them.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use wvm_adapters::catalogue;
use wvm_node::builtin::STD;
use wvm_registry::oci;
use wvm_types::{Digest, Problems, Source, limits, text::hint};
use wvm_worklet::{Action, Modules, STD_MODULE, is_reference};

use crate::{Uploads, files};
use crate::{
    artifact,
    build::{BUILT_FILE, build, is_fresh},
};

/// What to do about a folder's own junctions if they are not built, or their sources have changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Own {
    Build,
    /// Leave their names unchecked, and the module out. The same goes for those in a registry.
    Skip,
}

/// Notes capabilities that no host has, and `std` junctions that do not exist.
pub fn check<'a>(actions: impl Iterator<Item = &'a Action>, problems: &mut Problems) {
    let known = wvm_sandbox::junctions(&STD).unwrap_or_default();
    for action in actions {
        for (path, need) in action.outlines() {
            if problems.take(path, catalogue::check(need.as_pattern())).is_some() {
                for name in action.call_arguments() {
                    problems.take(format!("{}/with/{name}", action.path), catalogue::check_argument(&need, name));
                }
            }
        }
        check_name(action, STD_MODULE, &known, problems);
    }
}

fn check_name(action: &Action, module: &str, known: &[String], problems: &mut Problems) {
    let name = &action.junction.name;
    if action.junction.module == module && !known.is_empty() && !known.contains(name) {
        problems.add(
            format!("{}/run", action.path),
            format!("there is no junction `{}`: {}", action.junction, hint(name, known)),
        );
    }
}

/// The modules that `actions` use, by name and by digest. `source` is their file, which is in `dir`.
pub fn modules(actions: &[&Action], (source, dir): (&Source, &Path), own: Own) -> Result<(Modules, Uploads)> {
    let (mut found, mut problems) = (Vec::new(), Problems::default());
    for module in actions.iter().map(|action| action.junction.module.as_str()).collect::<BTreeSet<_>>() {
        let (bytes, called) = match module {
            STD_MODULE => (Some(STD.clone()), module.to_owned()),
            _ if !is_reference(module) => {
                (own_module(dir, own)?.map(Bytes::from), dir.join(BUILT_FILE).display().to_string())
            }
            _ if own == Own::Skip => {
                (module.parse::<oci::Address>().map(|_| None).map_err(anyhow::Error::msg)?, module.to_owned())
            }
            _ => {
                let component = artifact::layer(&artifact::resolve(module)?, oci::WASM);
                (Some(component.with_context(|| format!("{module} has no component"))?), module.to_owned())
            }
        };
        let Some(bytes) = bytes else { continue };
        let known = wvm_sandbox::junctions(&bytes)
            .map_err(anyhow::Error::msg)
            .with_context(|| format!("{called} cannot be used"))?;
        actions.iter().for_each(|action| check_name(action, module, &known, &mut problems));
        found.push((module, bytes));
    }
    source.load(|_: serde::de::IgnoredAny| problems.finish(()))?;
    Ok(found
        .into_iter()
        .map(|(name, bytes)| (Digest::of(&bytes), name, bytes))
        .map(|(digest, name, bytes)| ((name.to_owned(), digest), (digest, bytes)))
        .unzip())
}

pub fn own_module(dir: &Path, own: Own) -> Result<Option<Vec<u8>>> {
    let (path, has_crate) = (dir.join(BUILT_FILE), dir.join("Cargo.toml").exists());
    ensure!(
        has_crate || path.exists(),
        "a junction written as `#name` belongs to this folder, but {} has no Cargo.toml and no {BUILT_FILE}",
        dir.display()
    );
    match path.exists().then(|| files::read(&path, limits::MODULE_BYTES)).transpose()? {
        Some(built) if !has_crate || is_fresh(dir, &built)? => Ok(Some(built)),
        _ => (own == Own::Build).then(|| build(dir)).transpose(),
    }
}
