//! Looks into a component without compiling it.

use std::{borrow::Cow, io::Read as _};

use wasmparser::{Parser, Payload};
use wvm_types::{Digest, limits};

pub const NAMES_SECTION: &str = "wvm-junctions";
/// A component with these two sections is a script: it has no code of its own, and names its interpreter by digest.
pub const INTERPRETER_SECTION: &str = "wvm-interpreter";
pub const SCRIPT_SECTION: &str = "wvm-script";

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// The junctions that a component says it has. One made without the SDK may list none.
pub fn junctions(component: &[u8]) -> Result<Vec<String>, String> {
    let mut names = notes(component, NAMES_SECTION)?;
    names.sort();
    Ok(names)
}

/// The lines of a component's custom sections of this name.
pub fn notes(component: &[u8], name: &str) -> Result<Vec<String>, String> {
    let texts = Vec::from_iter(sections(component, name)?.into_iter().map(String::from_utf8_lossy));
    Ok(texts.iter().flat_map(|text| text.lines()).map(str::to_owned).collect())
}

fn sections<'a>(component: &'a [u8], name: &str) -> Result<Vec<&'a [u8]>, String> {
    limits::check_size("the module", component.len(), limits::MODULE_BYTES)?;
    if !Parser::is_component(component) {
        return Err("it is not a WebAssembly component: make it with `wvm build`".into());
    }
    let mut found = Vec::new();
    for payload in Parser::new(0).parse_all(component) {
        if let Payload::CustomSection(section) = payload.map_err(|error| format!("it is damaged: {error}"))?
            && section.name() == name
        {
            found.push(section.data());
        }
    }
    Ok(found)
}

/// The digest of the module that must run this one, if this is a script.
pub fn interpreter_of(component: &[u8]) -> Option<Digest> {
    notes(component, INTERPRETER_SECTION).ok()?.first()?.parse().ok()
}

/// The interpreter and the code of a script.
pub(crate) fn script(component: &[u8]) -> Option<(Digest, &[u8])> {
    Some((interpreter_of(component)?, sections(component, SCRIPT_SECTION).ok()?.pop()?))
}

/// The component in a module. A large one, such as an interpreter, travels compressed.
pub(crate) fn unpack(module: &[u8]) -> Result<Cow<'_, [u8]>, String> {
    if !module.starts_with(GZIP_MAGIC) {
        return Ok(module.into());
    }
    let mut component = Vec::new();
    let mut bounded = flate2::read::GzDecoder::new(module).take(limits::MODULE_BYTES as u64 + 1);
    bounded.read_to_end(&mut component).map_err(|error| format!("it is damaged: {error}"))?;
    Ok(component.into())
}
