//! `wvm new`, and the copy of the SDK that lets a crate build, or an editor check a script, with nothing published.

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
    "agents/sdk/src/program/approval.rs",
    "agents/sdk/src/program/declare.rs",
    "agents/sdk/src/program/hosts.rs",
    "agents/sdk/src/program/mod.rs",
    "agents/sdk/src/program/steps.rs",
    "agents/sdk/src/program/visit.rs",
    "agents/sdk/src/route.rs",
    "agents/sdk/src/testing/host.rs",
    "agents/sdk/src/testing/mod.rs",
    "agents/sdk/src/testing/walk.rs",
    "agents/sdk/src/tuples.rs",
    "agents/sdk/macros/Cargo.toml",
    "agents/sdk/macros/src/keys.rs",
    "agents/sdk/macros/src/lib.rs",
);

const PYTHON_SDK: &[(&str, &str)] = embed!("":
    "agents/python/wvm/__init__.py",
    "agents/python/wvm/_host.py",
    "agents/python/wvm/adapters.py",
    "agents/python/wvm/context.py",
    "agents/python/wvm/declare.py",
    "agents/python/wvm/route.py",
);
const PYTHON_STUBS: &str = "agents/python/wvm/adapters.pyi";

/// What a new worklet is written as.
#[derive(Clone, Copy, PartialEq)]
pub enum Template {
    /// A manifest, with junctions in Rust.
    Manifest,
    Program,
    Python,
}

impl Template {
    /// A name that would mean something to cargo, git or an editor where it is kept has `.in` after it.
    fn files(self) -> Vec<(&'static str, &'static str)> {
        let ignore: &[_] = embed!("agents/template/": ".gitignore.in");
        let cargo: &[_] = embed!("agents/template/": "Cargo.toml.in");
        let manifest: &[_] = embed!("agents/template/": "worklet.toml", "src/lib.rs", "tests/greets.toml");
        let program: &[_] = embed!("agents/template/program/": "src/lib.rs");
        let program_test: &[_] = embed!("agents/template/program/": "tests/greets.toml");
        let python: &[_] = embed!("agents/template/python/": "worklet.py", "pyproject.toml.in");
        match self {
            Self::Manifest => [manifest, cargo, ignore].concat(),
            Self::Program => [program, program_test, cargo, ignore].concat(),
            Self::Python => [python, program_test, ignore].concat(),
        }
    }
}

/// Makes the folder of a new worklet, which is named after it.
pub fn scaffold(dir: &Path, template: Template) -> Result<Name> {
    let name = std::path::absolute(dir)?
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .parse::<Name>()
        .map_err(anyhow::Error::msg)?;
    let files = template.files().into_iter().map(|(path, text)| (dir.join(path.trim_end_matches(".in")), text));
    for (path, _) in files.clone() {
        ensure!(!path.exists(), "{} exists already: choose another name", path.display());
    }
    let package = format!("worklet-{}", name.as_str().to_lowercase().replace(['.', '_'], "-"));
    for (path, text) in files {
        write(&path, &text.replace("WORKLET_NAME", name.as_str()).replace("PACKAGE_NAME", &package))?;
    }
    if template == Template::Python { write_python_sdk(dir) } else { write_sdk(dir) }.map(|()| name)
}

pub fn write_sdk(dir: &Path) -> Result<()> {
    SDK.iter().try_for_each(|(path, text)| write(&dir.join(SDK_DIR).join(path), text))
}

pub fn write_python_sdk(dir: &Path) -> Result<()> {
    let stubs = crate::python::stubs();
    let files = PYTHON_SDK.iter().copied().chain([(PYTHON_STUBS, stubs.as_str())]);
    files.into_iter().try_for_each(|(path, text)| write(&dir.join(SDK_DIR).join(path), text))
}

/// A file that is right already keeps its date, or cargo would build it again.
fn write(path: &Path, text: &str) -> Result<()> {
    if std::fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
        return Ok(());
    }
    let written = std::fs::create_dir_all(crate::files::folder_of(path)).and_then(|()| std::fs::write(path, text));
    written.with_context(|| format!("cannot write {}", path.display()))
}
