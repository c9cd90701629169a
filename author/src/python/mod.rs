//! From a Python script to a module: a small component with no code of its own, which names its interpreter.

mod stubs;

use std::{path::Path, sync::LazyLock};

use anyhow::{Result, anyhow};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;
use wasm_encoder::Component;
use wvm_sandbox::{INTERPRETER_SECTION, NAMES_SECTION, SCRIPT_SECTION};
use wvm_types::{Digest, limits};

use crate::{Uploads, build::add_section, files, local, program::PROGRAM_SECTION};

pub use stubs::stubs;

pub const SCRIPT_FILE: &str = "worklet.py";

/// CPython, with the SDK. `xtask/python` builds it.
static INTERPRETER: Bytes = Bytes::from_static(include_bytes!("../../../agents/python/interpreter.wasm.gz"));
static INTERPRETER_DIGEST: LazyLock<Digest> = LazyLock::new(|| Digest::of(&INTERPRETER));

/// What the interpreter makes of a script.
#[derive(Deserialize)]
struct Built {
    /// The source and its bytecode, in Base64.
    script: String,
    names: Vec<String>,
    program: Option<Value>,
}

/// The bytes of an interpreter, if it is the one that comes with this release.
pub fn interpreter(digest: Digest) -> Option<Bytes> {
    (digest == *INTERPRETER_DIGEST).then(|| INTERPRETER.clone())
}

/// Refuses the script in `dir` if it does not compile, or if its top level fails.
pub fn check_script(dir: &Path) -> Result<()> {
    build(dir).map(drop)
}

/// The module of the script in `dir`. This is quick, so it is made afresh each time that it is needed.
pub fn build(dir: &Path) -> Result<Vec<u8>> {
    let path = dir.join(SCRIPT_FILE);
    // Checking a script out with other line endings must not change its digest.
    let source = files::text(&path, limits::SCRIPT_BYTES)?.replace("\r\n", "\n");
    let interpreter = *INTERPRETER_DIGEST;
    let is_on_disk = local::disk_cache().is_some_and(|cache| cache.has(interpreter));
    if !is_on_disk && !local::sandbox()?.is_compiled(&interpreter) {
        let dim = anstyle::Style::new().dimmed();
        anstream::eprintln!("{dim}Compiling the Python interpreter for this machine, which can take a minute.{dim:#}");
    }
    let uploads = Uploads::from([(interpreter, INTERPRETER.clone())]);
    let built = local::ask(&uploads, interpreter, "(build)", &source.into()).map_err(|why| {
        let why = why.to_string().replace(&format!("\n{SCRIPT_FILE}:"), &format!("\n{}:", path.display()));
        anyhow!("{}{}", path.display(), why.strip_prefix(SCRIPT_FILE).map_or(format!(": {why}"), Into::into))
    })?;
    let Built { script, names, program } = serde_json::from_value(built)?;

    let mut module = Component::new().finish();
    add_section(&mut module, INTERPRETER_SECTION, interpreter.to_string().as_bytes());
    add_section(&mut module, NAMES_SECTION, names.join("\n").as_bytes());
    add_section(&mut module, SCRIPT_SECTION, &BASE64_STANDARD.decode(script)?);
    if let Some(program) = program {
        add_section(&mut module, PROGRAM_SECTION, program.to_string().as_bytes());
    }
    Ok(module)
}
