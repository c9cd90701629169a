//! `wvm build`: from a Rust crate to a component that knows which sources it came from, or from a script to its module.

use std::{
    collections::BTreeSet,
    io::Write as _,
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};
use wasm_encoder::{ComponentSection as _, CustomSection};
use wvm_types::{Digest, limits};

use crate::{
    files,
    program::{self, PROGRAM_SECTION},
    python::{self, SCRIPT_FILE},
    scaffold::{SDK_DIR, write_python_sdk, write_sdk},
};

pub const BUILT_FILE: &str = "junctions.wasm";
const TARGET: &str = "wasm32-unknown-unknown";
const SOURCES_SECTION: &str = "wvm-sources";

/// Builds the crate or the script in `dir` into its [`BUILT_FILE`], and gives that file's bytes.
pub fn build(dir: &Path) -> Result<Vec<u8>> {
    let module = if dir.join(SCRIPT_FILE).exists() && !dir.join("Cargo.toml").exists() {
        write_python_sdk(dir)?;
        python::build(dir)?
    } else {
        build_crate(dir)?
    };
    limits::check_size("the module", module.len(), limits::MODULE_BYTES).map_err(anyhow::Error::msg)?;
    let mut draft = tempfile::Builder::new().permissions(std::fs::Permissions::from_mode(0o644)).tempfile_in(dir)?;
    draft.write_all(&module)?;
    draft.persist(dir.join(BUILT_FILE))?;
    Ok(module)
}

pub fn add_section(component: &mut Vec<u8>, name: &str, data: &[u8]) {
    CustomSection { name: name.into(), data: data.into() }.append_to_component(component);
}

fn build_crate(dir: &Path) -> Result<Vec<u8>> {
    let manifest = dir.join("Cargo.toml");
    ensure!(manifest.exists(), "{} has no Cargo.toml or {SCRIPT_FILE}: `wvm new NAME` makes one", dir.display());
    if files::text(&manifest, limits::FILE_BYTES)?.contains(SDK_DIR) {
        write_sdk(dir)?;
    }
    let sysroot = PathBuf::from(output(tool("rustc", dir).args(["--print", "sysroot"]))?.trim());
    ensure!(
        sysroot.join("lib/rustlib").join(TARGET).exists(),
        "Rust lacks the WebAssembly target: run `rustup target add {TARGET}`"
    );
    let sources = fingerprint(dir)?;
    let mut cargo = tool("cargo", dir);
    cargo.args([
        "build",
        "--lib",
        "--release",
        "--target",
        TARGET,
        "--message-format=json-render-diagnostics",
        "--config",
    ]);
    cargo.arg(format!("target.{TARGET}.rustflags={}", json!(anonymous_paths(dir, &sysroot)?)));
    let messages = output(&mut cargo)?;
    let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let files =
        artifacts.filter_map(|message| serde_json::from_value::<Vec<PathBuf>>(message["filenames"].clone()).ok());
    let core = files.flatten().rfind(|file| file.extension().is_some_and(|it| it == "wasm"));
    let core = core.context("cargo built no module: put `crate-type = [\"cdylib\"]` under [lib] in Cargo.toml")?;

    let encoder = wit_component::ComponentEncoder::default().validate(true).module(&std::fs::read(core)?);
    let mut component =
        encoder.and_then(|mut encoder| encoder.encode()).context("the module cannot be made a component")?;
    if let Some(description) = program::describe(&component)? {
        add_section(&mut component, PROGRAM_SECTION, description.as_bytes());
    }
    add_section(&mut component, SOURCES_SECTION, sources.to_string().as_bytes());
    Ok(component)
}

/// Whether a component was built from the sources that are in `dir` now. One built by other means is taken as it is.
pub fn is_fresh(dir: &Path, component: &[u8]) -> Result<bool> {
    let noted = wvm_sandbox::notes(component, SOURCES_SECTION).unwrap_or_else(|_| vec![String::new()]);
    Ok(noted.is_empty() || noted == [fingerprint(dir)?.to_string()])
}

/// A Rust tool, from the folder `WVM_RUST` if that is set.
fn tool(name: &str, dir: &Path) -> Command {
    let mut command = Command::new(name);
    if let Some(mut path) = std::env::var_os("WVM_RUST").filter(|path| !path.is_empty()) {
        path.extend([":".into(), std::env::var_os("PATH").unwrap_or_default()]);
        command.env("PATH", path).env_remove("RUSTC");
    }
    command.current_dir(dir).stdin(Stdio::null()).stderr(Stdio::inherit());
    command
}

fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command
        .output()
        .with_context(|| format!("cannot run `{name}`: building junctions takes Rust 1.95 or later"))?;
    ensure!(output.status.success(), "`{name}` failed: its messages are above");
    Ok(String::from_utf8(output.stdout)?)
}

/// Flags that keep this machine's paths out of a module, which is shared and named by its digest.
fn anonymous_paths(dir: &Path, sysroot: &Path) -> Result<Vec<String>> {
    let metadata: Value = serde_json::from_str(&output(tool("cargo", dir).args([
        "metadata",
        "--format-version=1",
        "--filter-platform",
        TARGET,
    ]))?)?;
    let downloaded =
        metadata["packages"].as_array().into_iter().flatten().filter(|package| package["source"].is_string());
    let stores: BTreeSet<&Path> =
        downloaded.filter_map(|it| Path::new(it["manifest_path"].as_str()?).ancestors().nth(2)).collect();
    let remapped = stores.into_iter().map(|store| (store, "crates")).chain([(sysroot, "rust")]);
    Ok(remapped.map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())).collect())
}

/// A digest of a crate's own sources and those of the crates that it names by path.
fn fingerprint(dir: &Path) -> Result<Digest> {
    let (mut crates, mut seen, mut parts) = (vec![dir.to_owned()], BTreeSet::new(), Vec::new());
    while let Some(root) = crates.pop() {
        if !seen.insert(root.canonicalize().with_context(|| format!("cannot find the crate {}", root.display()))?) {
            continue;
        }
        let manifest = files::source(&root.join("Cargo.toml"))?.load(Ok::<toml::Table, _>)?;
        let dependencies =
            manifest.get("dependencies").and_then(toml::Value::as_table).into_iter().flat_map(toml::Table::values);
        // A module built with an earlier SDK stays good, so the copy that wvm keeps beside a crate does not count.
        crates.extend(
            dependencies
                .filter_map(|it| it.get("path")?.as_str())
                .filter(|path| !path.contains(SDK_DIR))
                .map(|path| root.join(path)),
        );
        let mut paths = Vec::from(["Cargo.toml", "build.rs", "src"].map(PathBuf::from));
        while let Some(path) = paths.pop() {
            match std::fs::read_dir(root.join(&path)) {
                Ok(entries) => {
                    paths.extend(entries.flatten().map(|entry| path.join(entry.file_name())).collect::<BTreeSet<_>>())
                }
                Err(_) => parts.extend(
                    std::fs::read(root.join(&path))
                        .map(|bytes| Digest::of_parts(&[path.as_os_str().as_encoded_bytes(), &bytes])),
                ),
            }
        }
    }
    Ok(Digest::of_parts(&parts.iter().map(|part| &part.as_bytes()[..]).collect::<Vec<_>>()))
}
