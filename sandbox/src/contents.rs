//! Looks into a component without compiling it.

use wasmparser::{Parser, Payload};
use wvm_types::limits;

const NAMES_SECTION: &str = "wvm-junctions";

/// The junctions that a component says it has. One made without the SDK may list none.
pub fn junctions(component: &[u8]) -> Result<Vec<String>, String> {
    let mut names = notes(component, NAMES_SECTION)?;
    names.sort();
    Ok(names)
}

/// The lines of a component's custom sections of this name.
pub fn notes(component: &[u8], name: &str) -> Result<Vec<String>, String> {
    limits::check_size("the module", component.len(), limits::MODULE_BYTES)?;
    if !Parser::is_component(component) {
        return Err("it is not a WebAssembly component: make it with `wvm build`".into());
    }
    let mut lines = Vec::new();
    for payload in Parser::new(0).parse_all(component) {
        if let Payload::CustomSection(section) = payload.map_err(|error| format!("it is damaged: {error}"))?
            && section.name() == name
        {
            lines.extend(String::from_utf8_lossy(section.data()).lines().map(str::to_owned));
        }
    }
    Ok(lines)
}
