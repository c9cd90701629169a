//! The text of a host's file and of its fragments, as it was when it was read.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use wvm_author::files;
use wvm_types::{Problems, Source, limits};

use super::HostFile;

pub const FRAGMENTS_DIR: &str = "wvm.d";

/// A change of policy makes new settings from this text, and so takes up no edit that has not been reloaded.
pub struct HostSources {
    path: PathBuf,
    /// The file itself, and then the fragments in the order of their names.
    sources: Vec<Source>,
}

/// Whether a table defines one thing, such as a command. Two files cannot each give half of that.
fn is_definition(path: &[&str]) -> bool {
    matches!(path, ["secrets", _] | ["adapters", "store" | "app", _] | ["adapters", _, _, _] | ["policy"])
}

fn fragments(dir: &Path) -> std::io::Result<Vec<PathBuf>> {
    let entries = match std::fs::read_dir(dir) {
        Err(why) if why.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    // Editors and package managers leave hidden files, and copies with other endings.
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(".toml") && !name.starts_with('.')
    });
    paths.sort();
    Ok(paths)
}

impl HostSources {
    pub fn read(path: &Path) -> Result<Self> {
        let dir = path.with_file_name(FRAGMENTS_DIR);
        let paths = fragments(&dir).with_context(|| format!("cannot read {}", dir.display()))?;
        ensure!(paths.len() <= limits::FRAGMENTS, "{} has over {} files", dir.display(), limits::FRAGMENTS);
        let all = [path].into_iter().chain(paths.iter().map(PathBuf::as_path));
        let sources = all.map(files::source).collect::<Result<Vec<_>>>()?;
        let bytes = sources.iter().map(|source| source.text.len()).sum();
        limits::check_size("the host's file with its fragments", bytes, limits::FILE_BYTES)
            .map_err(anyhow::Error::msg)?;
        Ok(Self { path: std::path::absolute(path)?, sources })
    }

    /// The folder that relative paths start from, in the fragments too.
    pub fn base(&self) -> &Path {
        files::folder_of(&self.path)
    }

    pub fn own_paths(&self) -> [PathBuf; 2] {
        [self.path.clone(), self.path.with_file_name(FRAGMENTS_DIR)]
    }

    /// The host's settings, with the adapters and the grants of these policies.
    pub fn load(&self, policies: &[Source]) -> Result<HostFile> {
        Ok(Source::load_merged(&[&self.sources, policies].concat(), is_definition, |mut file: HostFile| {
            let mut problems = Problems::default();
            file.check(self.base(), &mut problems);
            problems.finish(file)
        })?)
    }
}
