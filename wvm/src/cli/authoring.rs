//! `new`, `build`, `check` and `test`.

use std::path::{Path, PathBuf};

use anstream::println;
use anyhow::{Context as _, Result, ensure};
use clap::{Args, ValueEnum};
use serde_json::json;
use wvm_types::{
    Digest,
    text::{join, printable},
};

use super::{Exit, Output, paint, render};
use crate::{
    config::{FRAGMENTS_DIR, HostFile},
    daemon,
    file_kind::FileKind,
    folder,
    pack::{self, PACK_FILE},
    policy::PolicyFile,
};
use wvm_author::{
    BUILT_FILE, BundleFiles, MANIFEST_FILE, Own, SCRIPT_FILE, Template, Worklet, build, check_script, files,
    find_program, run_tests, scaffold,
};

#[derive(Args)]
pub struct New {
    /// The folder to make, which also names the worklet
    name: PathBuf,
    /// Write the whole worklet as one program, with no manifest; a Python worklet always starts so
    #[arg(long)]
    program: bool,
    #[arg(long, value_enum, default_value = "rust")]
    lang: Language,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Language {
    Rust,
    Python,
}

impl New {
    pub(super) fn main(self) -> Result<Exit> {
        let dir = self.name.display();
        let (template, edit) = match self.lang {
            Language::Python => (Template::Python, format!("{dir}/{SCRIPT_FILE}")),
            Language::Rust if self.program => (Template::Program, format!("{dir}/src/lib.rs")),
            Language::Rust => (Template::Manifest, format!("{dir}/{MANIFEST_FILE} and {dir}/src/lib.rs")),
        };
        let name = scaffold(&self.name, template)?;
        self.output.show(&json!({"name": name, "path": self.name}), |_| {
            println!("Made the worklet {name}. Edit {edit}, then:\n\n  wvm test {dir}\n  wvm run {dir}");
        })
    }
}

#[derive(Args)]
pub struct Build {
    #[arg(default_value = ".")]
    dir: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl Build {
    pub(super) fn main(self) -> Result<Exit> {
        let has_manifest = self.dir.join(MANIFEST_FILE).exists();
        if has_manifest && !self.dir.join("Cargo.toml").exists() && !self.dir.join(SCRIPT_FILE).exists() {
            Worklet::load(&self.dir, Own::Skip)?;
            return self.output.show(&json!({"path": null, "junctions": []}), |_| {
                println!("The worklet has no crate, so there is nothing to build.")
            });
        }
        let (module, path) = (build(&self.dir)?, self.dir.join(BUILT_FILE));
        let (digest, junctions) = (Digest::of(&module), wvm_sandbox::junctions(&module).map_err(anyhow::Error::msg)?);
        if has_manifest || find_program(&self.dir).is_some() {
            Worklet::load(&self.dir, Own::Skip)?;
        }
        self.output.show(
            &json!({"path": path, "digest": digest, "bytes": module.len(), "junctions": junctions}),
            |_| {
                println!(
                    "Built {} ({} KiB, {}): {}",
                    path.display(),
                    module.len().div_ceil(1024),
                    digest.short(),
                    join(&junctions, ", ")
                );
            },
        )
    }
}

#[derive(Args)]
pub struct Check {
    /// A file; a folder with a program, worklet.py, worklet.toml, gauge.toml, schema.toml, policy.toml or wvm.toml; or a folder of such folders
    #[arg(default_value = ".")]
    path: PathBuf,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
struct Checked {
    path: PathBuf,
    kind: &'static str,
    /// Nothing for a script that has no program, or for a host's file that leaves it to `wvm join`.
    name: Option<wvm_types::Name>,
    warnings: Vec<String>,
}

impl Check {
    pub(super) fn main(mut self) -> Result<Exit> {
        if self.path.ends_with(folder::FOLDER_FILE) {
            self.path = files::folder_of(&self.path).to_owned();
        }
        if self.path.join(PACK_FILE).exists() {
            self.path.push(PACK_FILE);
        }
        let mut paths = vec![self.path.clone()];
        if self.path.is_dir() {
            paths =
                FileKind::USUAL_NAMES.iter().map(|(name, _)| self.path.join(name)).filter(|it| it.exists()).collect();
            paths.extend(folder::code_to_check(&self.path));
            if paths.is_empty() || self.path.join(folder::FOLDER_FILE).exists() {
                folder::Folder::load(&self.path, Own::Skip)?;
                let found = folder::find_files(&self.path)?.into_iter();
                paths = found
                    .filter(|(_, kind)| kind.is_some_and(|it| it != FileKind::Host))
                    .map(|(path, _)| path)
                    .collect();
            }
            let names = join(FileKind::USUAL_NAMES.map(|(name, _)| name), ", ");
            ensure!(!paths.is_empty(), "{} has no file to check, such as {names}", self.path.display());
        }
        let files = paths.iter().map(|path| check(path)).collect::<Result<Vec<_>>>()?;
        self.output.show(&json!({"files": files}), |_| {
            for Checked { path, kind, name, warnings } in &files {
                warnings.iter().for_each(paint::warn);
                let unnamed = if *kind == "host" { " with no name" } else { "" };
                let name = name.as_ref().map_or(unnamed.into(), |name| format!(" {name}"));
                println!("{} {}: {kind}{name}", paint::verdict(true, "ok"), path.display());
            }
        })
    }
}

fn check(path: &Path) -> Result<Checked> {
    let dir = files::folder_of(path);
    if dir.ends_with(FRAGMENTS_DIR) {
        return check(&dir.with_file_name("wvm.toml"));
    }
    let unknown =
        || format!("{} has no `[[step]]` of a worklet, `on` of a gauge or `listen` of a host", path.display());
    let (kind, name, warnings) = match FileKind::of(path)?.with_context(unknown)? {
        FileKind::Script => ("script", check_script(dir).map(|()| None)?, Vec::new()),
        FileKind::Worklet => {
            let worklet = Worklet::load(path, Own::Skip)?;
            let unbuilt = "the names of its own junctions are checked once `wvm build` has built them, and those in a registry at launch";
            let unbuilt = worklet.lacks_a_module().then(|| unbuilt.to_owned());
            let warnings = unbuilt.into_iter().chain(worklet.warnings()).chain(worklet.advice()).collect();
            ("worklet", Some(worklet.plan.name), warnings)
        }
        FileKind::Gauge | FileKind::Pack => {
            let files = folder::load_gauge(path, Own::Skip)?;
            ("gauge", Some(files.gauge.name.clone()), [files.warnings(), files.advice()].concat())
        }
        FileKind::Schema => {
            ("schema", Some(BundleFiles::load(path, Own::Skip)?.bundle.listing.name.clone()), Vec::new())
        }
        FileKind::Policy => ("policy", Some(PolicyFile::load(path)?.name), Vec::new()),
        FileKind::Host => {
            let file = HostFile::load(path)?;
            let warnings = daemon::check(&file)?.into_iter().chain(file.warnings()).collect();
            ("host", file.name, warnings)
        }
    };
    Ok(Checked { path: path.to_owned(), kind, name, warnings })
}

#[derive(Args)]
pub struct Test {
    #[arg(default_value = ".")]
    dir: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl Test {
    pub(super) async fn main(self) -> Result<Exit> {
        let tests = match self.dir.join(PACK_FILE).exists() {
            true => Box::pin(pack::test(&self.dir)).await?,
            false => run_tests(&self.dir).await?,
        };
        let failed = tests.iter().filter(|test| !test.failures.is_empty()).count();
        self.output.show(&json!({"passed": tests.len() - failed, "failed": failed, "tests": tests}), |_| {
            for test in &tests {
                let passed = test.failures.is_empty();
                println!("{} {}", paint::verdict(passed, if passed { "ok" } else { "FAILED" }), test.file.display());
                test.failures.iter().for_each(|failure| println!("  {}", printable(failure)));
                if !passed {
                    test.run.iter().for_each(render::report);
                    test.replay
                        .as_object()
                        .into_iter()
                        .flatten()
                        .flat_map(|(what, all)| all.as_array().into_iter().flatten().take(50).map(move |it| (what, it)))
                        .for_each(|(what, it)| println!("  {what}: {}", printable(&it.to_string())));
                }
            }
            println!("{} passed, {failed} failed", tests.len() - failed);
        })?;
        Ok(Exit::failed_if(failed > 0))
    }
}
