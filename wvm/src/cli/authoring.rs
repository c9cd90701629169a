//! `new`, `build`, `check` and `test`.

use std::path::{Path, PathBuf};

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use wvm_types::{
    Digest,
    text::{join, printable},
};

use super::{Exit, Output, paint, render};
use crate::config::HostFile;
use wvm_author::files;
use wvm_author::{
    BUILT_FILE, BundleFiles, GAUGE_FILE, GaugeFiles, MANIFEST_FILE, Own, SCHEMA_FILE, Worklet, build, run_tests,
    scaffold,
};

#[derive(Args)]
pub struct New {
    /// The folder to make, which also names the worklet
    name: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl New {
    pub(super) fn main(self) -> Result<Exit> {
        let (name, dir) = (scaffold(&self.name)?, self.name.display());
        self.output.show(&json!({"name": name, "path": self.name}), |_| {
            println!("Made the worklet {name}. Edit {dir}/{MANIFEST_FILE} and {dir}/src/lib.rs, then:\n\n  wvm test {dir}\n  wvm run {dir}");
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
        if has_manifest && !self.dir.join("Cargo.toml").exists() {
            Worklet::load(&self.dir, Own::Skip)?;
            return self.output.show(&json!({"path": null, "junctions": []}), |_| {
                println!("The worklet has no crate, so there is nothing to build.")
            });
        }
        let (module, path) = (build(&self.dir)?, self.dir.join(BUILT_FILE));
        let (digest, junctions) = (Digest::of(&module), wvm_sandbox::junctions(&module).map_err(anyhow::Error::msg)?);
        if has_manifest {
            Worklet::load(&self.dir, Own::Skip)?;
        }
        self.output.show(
            &json!({"path": path, "digest": digest, "bytes": module.len(), "junctions": junctions}),
            |_| {
                println!(
                    "Built {} ({} KiB, {}): {}",
                    path.display(),
                    module.len() / 1024,
                    digest.short(),
                    join(&junctions, ", ")
                );
            },
        )
    }
}

#[derive(Args)]
pub struct Check {
    /// A file, or a folder with worklet.toml, gauge.toml, schema.toml or wvm.toml
    #[arg(default_value = ".")]
    path: PathBuf,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
struct Checked {
    path: PathBuf,
    kind: &'static str,
    name: wvm_types::Name,
    warnings: Vec<String>,
}

impl Check {
    pub(super) fn main(self) -> Result<Exit> {
        let mut paths = vec![self.path.clone()];
        if self.path.is_dir() {
            paths = [MANIFEST_FILE, GAUGE_FILE, SCHEMA_FILE, "wvm.toml"]
                .iter()
                .map(|name| self.path.join(name))
                .filter(|path| path.exists())
                .collect();
            ensure!(
                !paths.is_empty(),
                "{} has no {MANIFEST_FILE}, {GAUGE_FILE}, {SCHEMA_FILE} or wvm.toml",
                self.path.display()
            );
        }
        let files = paths.iter().map(|path| check(path)).collect::<Result<Vec<_>>>()?;
        self.output.show(&json!({"files": files}), |_| {
            for Checked { path, kind, name, warnings } in &files {
                warnings.iter().for_each(paint::warn);
                println!("{} {}: {kind} {name}", paint::verdict(true, "ok"), path.display());
            }
        })
    }
}

fn check(path: &Path) -> Result<Checked> {
    let table = files::source(path)?.load(Ok::<toml::Table, _>)?;
    let has = |keys: &[&str]| keys.iter().any(|key| table.contains_key(*key));
    let is_called = |name: &str| path.file_name().is_some_and(|it| it == name);
    let (kind, name, warnings) = if is_called(MANIFEST_FILE) || has(&["step", "steps"]) {
        let worklet = Worklet::load(path, Own::Skip)?;
        let unbuilt = worklet
            .lacks_a_module()
            .then(|| "the names of its own junctions are checked once `wvm build` has built them, and those in a registry at launch".to_owned());
        (
            "worklet",
            worklet.plan.name.clone(),
            unbuilt.into_iter().chain(worklet.warnings()).chain(worklet.advice()).collect(),
        )
    } else if is_called(GAUGE_FILE) || has(&["on", "probe", "stream", "rule"]) {
        let files = GaugeFiles::load(path, Own::Skip)?;
        ("gauge", files.gauge.name.clone(), [files.warnings(), files.advice()].concat())
    } else if is_called(SCHEMA_FILE) || has(&["schema", "uris", "paths", "tags"]) {
        ("schema", BundleFiles::load(path, Own::Skip)?.bundle.listing.name.clone(), Vec::new())
    } else {
        let is_host = is_called("wvm.toml")
            || has(&["listen", "peers", "labels", "adapters", "grant", "ingest", "listener", "state_dir"]);
        ensure!(is_host, "{} has no `[[step]]` of a worklet, `on` of a gauge or `listen` of a host", path.display());
        let file = HostFile::load(path)?;
        ("host", file.name, file.adapters.idle_grants(&file.grant))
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
        let tests = run_tests(&self.dir).await?;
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
        Ok(if failed == 0 { Exit::Succeeded } else { Exit::Failed })
    }
}
