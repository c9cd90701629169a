//! Between an author's folders and the artifacts of a registry.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use wvm_registry::oci::{self, Address, Artifact, Layer};
use wvm_types::limits;

use crate::{BUILT_FILE, SCRIPT_FILE, files, python};

/// What a reference stands for now. It says so, since a tag may stand for another tomorrow.
pub fn resolve(reference: &str) -> Result<Artifact> {
    let address: Address = reference.parse().map_err(anyhow::Error::msg)?;
    let pull = || tokio::runtime::Handle::current().block_on(oci::pull(&address));
    let (artifact, exact) = tokio::task::block_in_place(pull)?;
    if exact != address {
        let dim = anstyle::Style::new().dimmed();
        anstream::eprintln!("{dim}{reference} is {exact}{dim:#}");
    }
    Ok(artifact)
}

/// The first layer of a type.
pub fn layer(artifact: &Artifact, media_type: &str) -> Option<Bytes> {
    artifact.layers.iter().find(|it| it.media_type == media_type).map(|it| it.bytes.clone())
}

/// One of these files, of which the first is its entry. They are named from the folder that has them all.
pub fn pack(paths: &[PathBuf]) -> Result<Artifact> {
    let mut paths = paths
        .iter()
        .map(|path| Ok(fs::canonicalize(files::folder_of(path))?.join(path.file_name().unwrap_or_default())))
        .collect::<Result<Vec<_>>>()?;
    let entry = paths.first().context("there is nothing to push")?.clone();
    let root = entry
        .ancestors()
        .skip(1)
        .find(|root| paths.iter().all(|path| path.starts_with(root)))
        .unwrap_or(Path::new("/"));
    let name = |path: &Path| path.strip_prefix(root).ok()?.to_str().map(str::to_owned);
    paths.sort_by_key(|path| (path.parent() != entry.parent(), path.clone()));
    paths.dedup();
    let layer = |path: &PathBuf| {
        let media_type = if path.ends_with(BUILT_FILE) { oci::WASM } else { oci::FILE }.into();
        let bytes = match files::folder_of(path) {
            dir if path.ends_with(BUILT_FILE) && paths.contains(&dir.join(SCRIPT_FILE)) => python::build(dir)?,
            _ => files::read(path, limits::MODULE_BYTES)?,
        };
        Ok(Layer { name: name(path), media_type, bytes: bytes.into() })
    };
    Ok(Artifact { entry: name(&entry), layers: paths.iter().map(layer).collect::<Result<_>>()? })
}

/// Writes its files into an empty folder, and gives the path of its entry.
pub fn unpack(artifact: &Artifact, dir: &Path) -> Result<PathBuf> {
    let place = |name: &str| {
        let is_inside = Path::new(name).components().all(|step| matches!(step, Component::Normal(_)));
        // Loading a worklet builds the crate beside it, which would run a stranger's code outside the sandbox.
        ensure!(
            is_inside && !Path::new(name).ends_with("Cargo.toml"),
            "the artifact has a file {name:?}, which is refused"
        );
        Ok(dir.join(name))
    };
    let named = artifact.layers.iter().filter_map(|it| match &it.name {
        _ if artifact.entry.is_none() => (it.media_type == oci::WASM).then_some((BUILT_FILE, &it.bytes)),
        name => Some((name.as_deref()?, &it.bytes)),
    });
    let files = named.map(|(name, bytes)| Ok((place(name)?, bytes))).collect::<Result<Vec<_>>>()?;
    let entry = place(artifact.entry.as_deref().unwrap_or(BUILT_FILE))?;
    for (path, bytes) in files {
        let written = fs::create_dir_all(files::folder_of(&path)).and_then(|()| fs::write(&path, bytes));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(entry)
}
