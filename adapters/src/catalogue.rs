//! Which adapters and operations exist, so that a file can be checked without a host.

use wvm_types::{Capability, CapabilityPattern, text::hint};

#[derive(Clone, Copy, PartialEq)]
enum Resource {
    None,
    Name,
    Path,
}

const ADAPTERS: [(&str, Resource, &[&str]); 17] = [
    ("host", Resource::None, &["facts", "metrics"]),
    ("files", Resource::Path, &["read", "list", "tail", "follow", "stat", "certificate", "write", "append", "remove"]),
    ("exec", Resource::Name, &["run"]),
    ("service", Resource::Name, &["status", "start", "stop", "restart", "reload"]),
    ("process", Resource::Name, &["list", "signal"]),
    ("http", Resource::Name, &["get", "head", "scrape", "post", "put", "patch", "delete"]),
    ("tcp", Resource::Name, &["check", "certificate", "request"]),
    ("events", Resource::Name, &["publish", "subscribe"]),
    // Its operations are for the host's file to name.
    ("app", Resource::Name, &[]),
    // These act on the daemon and not on the host, so it serves them.
    ("store", Resource::Name, &["read", "query", "write", "put", "delete", "batch"]),
    ("tuples", Resource::None, &["read", "query", "put", "delete", "batch"]),
    ("names", Resource::Path, &["list", "bind"]),
    ("messages", Resource::Path, &["send", "watch"]),
    ("resident", Resource::None, &["move"]),
    ("route", Resource::None, &["edit"]),
    ("runs", Resource::Name, &["list", "edit"]),
    ("rules", Resource::Path, &["launch"]),
];

/// Refuses a capability, or a pattern of them, that no host could serve.
pub fn check(pattern: &CapabilityPattern) -> Result<(), String> {
    let [Some(adapter), operation, _] = pattern.named_parts() else { return Ok(()) };
    let Some((_, resource, operations)) = ADAPTERS.iter().find(|(name, ..)| *name == adapter) else {
        return Err(format!("there is no adapter `{adapter}`: {}", hint(adapter, ADAPTERS.map(|(name, ..)| name))));
    };
    if let Some(operation) = operation.filter(|operation| adapter != "app" && !operations.contains(operation)) {
        return Err(format!("`{adapter}` has no operation `{operation}`: {}", hint(operation, *operations)));
    }
    match (resource, pattern.depth()) {
        (Resource::None, 1..) if pattern.named_parts()[2].is_some() => {
            Err(format!("`{adapter}` has no resources: remove the `:` and what follows it from `{pattern}`"))
        }
        (Resource::Name | Resource::Path, 0) => Err(format!("`{pattern}` needs a resource: write `{pattern}:NAME`")),
        (Resource::Name, 2..) => Err(format!("the resource of `{pattern}` is a name, and has no `/`")),
        _ => Ok(()),
    }
}

/// Refuses the name of an argument that a call does not take.
pub fn check_argument(call: &Capability, name: &str) -> Result<(), String> {
    let known: &[&str] = match (call.adapter(), call.operation()) {
        ("app", _) => return Ok(()),
        ("store" | "tuples", "read" | "delete") => &["key"],
        ("store" | "tuples", "query") => &["prefix", "where", "after", "limit"],
        ("store" | "tuples", "put") => &["key", "value", "ttl"],
        ("store" | "tuples", "batch") => &["expect", "put", "delete"],
        ("names", "list") => &["query"],
        ("messages", "send") => &["to", "data", "all", "id", "reply", "timeout"],
        ("resident", _) => &["to"],
        ("files", "list") => &["after"],
        ("files", "tail") => &["lines"],
        ("files", "follow") => &["cursor"],
        ("files", "write" | "append") => &["text"],
        ("exec", _) => &["args", "stdin"],
        ("process", "signal") => &["signal"],
        ("http", "scrape") => &["metrics", "path", "query", "headers", "timeout"],
        ("tcp", "certificate") => &["name", "timeout"],
        ("rules", _) => &["data"],
        ("http", _) => &["path", "query", "headers", "body", "json", "timeout"],
        ("tcp", _) => &["send", "until", "timeout"],
        ("route", _) => &["insert", "remove", "replace", "redirect", "before", "with", "on"],
        ("runs", "list") => &["before"],
        ("runs", "edit") => &["run", "edits"],
        _ => &[],
    };
    if known.contains(&name) {
        Ok(())
    } else {
        Err(format!("`{}.{}` has no argument `{name}`: {}", call.adapter(), call.operation(), hint(name, known)))
    }
}
