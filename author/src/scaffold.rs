//! `wvm new`, and the copy of the SDK that lets a crate build with nothing published.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use wvm_types::Name;

pub const SDK_DIR: &str = ".wvm/";

macro_rules! embed {
    ($folder:literal: $($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../", $folder, $path)))),*]
    };
}

const SDK: &[(&str, &str)] = embed!("":
    "wit/junction.wit",
    "agents/sdk/Cargo.toml",
    "agents/sdk/src/adapters.rs",
    "agents/sdk/src/answers.rs",
    "agents/sdk/src/context.rs",
    "agents/sdk/src/entry.rs",
    "agents/sdk/src/error.rs",
    "agents/sdk/src/lib.rs",
    "agents/sdk/src/route.rs",
    "agents/sdk/src/tuples.rs",
    "agents/sdk/macros/Cargo.toml",
    "agents/sdk/macros/src/lib.rs",
);

/// A name that would mean something to cargo or git where it is kept has `.in` after it.
const TEMPLATE: &[(&str, &str)] =
    embed!("agents/template/": "worklet.toml", "Cargo.toml.in", ".gitignore.in", "src/lib.rs", "tests/greets.toml");

/// Makes the folder of a new worklet, which is named after it.
pub fn scaffold(dir: &Path) -> Result<Name> {
    let name = std::path::absolute(dir)?
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .parse::<Name>()
        .map_err(anyhow::Error::msg)?;
    let files = TEMPLATE.iter().map(|(path, text)| (dir.join(path.trim_end_matches(".in")), text));
    for (path, _) in files.clone() {
        ensure!(!path.exists(), "{} exists already: choose another name", path.display());
    }
    let package = format!("worklet-{}", name.as_str().to_lowercase().replace(['.', '_'], "-"));
    for (path, text) in files {
        write(&path, &text.replace("WORKLET_NAME", name.as_str()).replace("PACKAGE_NAME", &package))?;
    }
    write_sdk(dir).map(|()| name)
}

pub fn write_sdk(dir: &Path) -> Result<()> {
    SDK.iter().try_for_each(|(path, text)| write(&dir.join(SDK_DIR).join(path), text))
}

/// A file that is right already keeps its date, or cargo would build it again.
fn write(path: &Path, text: &str) -> Result<()> {
    if std::fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
        return Ok(());
    }
    let written = std::fs::create_dir_all(crate::files::folder_of(path)).and_then(|()| std::fs::write(path, text));
    written.with_context(|| format!("cannot write {}", path.display()))
}
