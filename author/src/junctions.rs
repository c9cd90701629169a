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
    python::{self, SCRIPT_FILE},
};

/// What to do about a folder's own crate if it is not built, or its sources have changed. A program is always built.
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
    Ok(gather(found))
}

/// A module, and then its interpreter if it is a script. This release has the bytes of its own interpreter alone.
pub fn with_interpreter(module: Bytes) -> impl Iterator<Item = (Digest, Option<Bytes>)> {
    let interpreter = wvm_sandbox::interpreter_of(&module).map(|digest| (digest, python::interpreter(digest)));
    [(Digest::of(&module), Some(module))].into_iter().chain(interpreter)
}

/// These modules by name and by digest. A script's interpreter is named beside it, so that hosts fetch and keep that too.
pub fn gather<'a>(found: impl IntoIterator<Item = (&'a str, Bytes)>) -> (Modules, Uploads) {
    let (mut modules, mut uploads) = (Modules::new(), Uploads::new());
    for (name, module) in found {
        for ((digest, bytes), name) in with_interpreter(module).zip([name.to_owned(), format!("{name} interpreter")]) {
            modules.insert(name, digest);
            uploads.extend(bytes.map(|bytes| (digest, bytes)));
        }
    }
    (modules, uploads)
}

pub fn own_module(dir: &Path, own: Own) -> Result<Option<Vec<u8>>> {
    let (path, has_crate) = (dir.join(BUILT_FILE), dir.join("Cargo.toml").exists());
    if dir.join(SCRIPT_FILE).exists() {
        ensure!(!has_crate, "{} has both Cargo.toml and {SCRIPT_FILE}: keep one language to a folder", dir.display());
        return python::build(dir).map(Some);
    }
    ensure!(
        has_crate || path.exists(),
        "a junction written as `#name` belongs to this folder, but {} has no Cargo.toml, {SCRIPT_FILE} or {BUILT_FILE}",
        dir.display()
    );
    match path.exists().then(|| files::read(&path, limits::MODULE_BYTES)).transpose()? {
        Some(built) if !has_crate || is_fresh(dir, &built)? => Ok(Some(built)),
        _ => (own == Own::Build).then(|| build(dir)).transpose(),
    }
}
