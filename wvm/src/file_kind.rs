//! Tells what a file is, by its name or else by its keys.

use std::path::Path;

use anyhow::Result;
use wvm_author::{GAUGE_FILE, MANIFEST_FILE, SCHEMA_FILE, SCRIPT_FILE, files, find_program};

use crate::{pack::PACK_FILE, policy::POLICY_FILE};

#[derive(Clone, Copy, PartialEq)]
pub enum FileKind {
    /// A manifest or a program.
    Worklet,
    /// Junctions in Python that are not a program.
    Script,
    Gauge,
    Pack,
    Schema,
    Policy,
    Host,
}

impl FileKind {
    pub const USUAL_NAMES: [(&str, Self); 5] = [
        (MANIFEST_FILE, Self::Worklet),
        (GAUGE_FILE, Self::Gauge),
        (SCHEMA_FILE, Self::Schema),
        (POLICY_FILE, Self::Policy),
        ("wvm.toml", Self::Host),
    ];

    /// Nothing if it is some other program's.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        if path.ends_with(SCRIPT_FILE) && path.exists() && find_program(files::folder_of(path)).is_none() {
            return Ok(Some(Self::Script));
        }
        if path.ends_with("Cargo.toml") || path.extension().is_some_and(|it| it == "py" || it == "wasm") {
            return Ok(Some(Self::Worklet));
        }
        if path.ends_with(PACK_FILE) {
            return Ok(Some(Self::Pack));
        }
        let table = files::source(path)?.load(Ok::<toml::Table, _>)?;
        let has = |keys: &[&str]| keys.iter().any(|key| table.contains_key(*key));
        let by_name = Self::USUAL_NAMES.iter().find(|(name, _)| path.file_name().is_some_and(|it| it == *name));
        let of_host =
            ["listen", "dial_out", "peers", "labels", "adapters", "grant", "policy", "ingest", "listener", "state_dir"];
        Ok(match by_name {
            _ if has(&["step", "steps"]) => Some(Self::Worklet),
            Some((_, kind)) => Some(*kind),
            None if has(&["on"]) && has(&["adapters", "grant"]) => Some(Self::Policy),
            None if has(&["on", "probe", "stream", "rule"]) => Some(Self::Gauge),
            None if has(&["schema", "uris", "paths", "tags"]) => Some(Self::Schema),
            None => has(&of_host).then_some(Self::Host),
        })
    }
}
