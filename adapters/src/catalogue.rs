//! Every adapter and operation, so that a file can be checked without a host. Nothing here does any I/O.

use std::sync::LazyLock;

use wvm_types::{Capability, CapabilityPattern, Effect, text::hint};

use crate::{Adapter, Operation, Resource, app, daemon, exec, files, host, http, process, service, tcp};

static ADAPTERS: LazyLock<Vec<Adapter>> = LazyLock::new(|| {
    vec![
        host::adapter(),
        files::adapter(),
        exec::adapter(),
        service::adapter(),
        process::adapter(),
        http::adapter(),
        tcp::adapter(),
        app::adapter(),
        daemon::events::adapter(),
        daemon::store::adapter(),
        daemon::tuples::adapter(),
        daemon::names::adapter(),
        daemon::messages::adapter(),
        daemon::own::resident_adapter(),
        daemon::own::route_adapter(),
        daemon::runs::adapter(),
        daemon::rules::adapter(),
    ]
});

pub fn adapters() -> &'static [Adapter] {
    &ADAPTERS
}

pub fn adapter(name: &str) -> Option<&'static Adapter> {
    ADAPTERS.iter().find(|adapter| adapter.name == name)
}

pub fn operation(capability: &Capability) -> Option<&'static Operation> {
    adapter(capability.adapter())?.operation(capability.operation())
}

/// The operation of a `call` as a file has it, whose resource may be a template.
pub fn operation_of(call: &str) -> Option<&'static Operation> {
    operation(&call.split(':').next()?.parse().ok()?)
}

/// Refuses the name of an argument that a call does not take.
pub fn check_argument(call: &Capability, name: &str) -> Result<(), String> {
    let schema = operation(call).map(Operation::arguments_schema).unwrap_or_default();
    if schema["additionalProperties"] != false || schema["properties"].get(name).is_some() {
        return Ok(());
    }
    let known = schema["properties"].as_object().into_iter().flat_map(|fields| fields.keys());
    Err(format!("`{}.{}` has no argument `{name}`: {}", call.adapter(), call.operation(), hint(name, known)))
}

/// What a capability does on every host. There is no answer if that is for a host's file to say.
pub fn effect(capability: &Capability) -> Option<Effect> {
    operation(capability)?.effect()
}

/// Whether a grant or a need allows a call, by naming its operation or the one that includes that.
pub fn allows(pattern: &CapabilityPattern, call: &Capability) -> bool {
    let wider = || Some(call.with_operation(operation(call)?.included_in?));
    pattern.covers(call) || wider().is_some_and(|wider| pattern.covers(&wider))
}

/// The descriptors of a capability, or why no host could serve it.
pub fn find(capability: &Capability) -> Result<(&'static Adapter, &'static Operation), String> {
    check(capability.as_pattern())?;
    let found = adapter(capability.adapter()).zip(operation(capability));
    found.ok_or_else(|| format!("there is no operation `{capability}`"))
}

/// Refuses a capability, or a pattern of them, that no host could serve.
pub fn check(pattern: &CapabilityPattern) -> Result<(), String> {
    let [Some(name), operation, resource] = pattern.named_parts() else { return Ok(()) };
    let Some(adapter) = adapter(name) else {
        return Err(format!("there is no adapter `{name}`: {}", hint(name, ADAPTERS.iter().map(|it| it.name))));
    };
    if let Some(operation) = operation.filter(|operation| adapter.operation(operation).is_none()) {
        let known = adapter.operations.iter().map(|it| it.name);
        return Err(format!("`{name}` has no operation `{operation}`: {}", hint(operation, known)));
    }
    match (adapter.resource, pattern.depth()) {
        (Resource::None, 1..) if resource.is_some() => {
            Err(format!("`{name}` has no resources: remove the `:` and what follows it from `{pattern}`"))
        }
        (Resource::Name | Resource::Path, 0) => Err(format!("`{pattern}` needs a resource: write `{pattern}:NAME`")),
        (Resource::Name, 2..) => Err(format!("the resource of `{pattern}` is a name, and has no `/`")),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_allowed(pattern: &str, call: &str) -> bool {
        allows(&pattern.parse().unwrap(), &call.parse().unwrap())
    }

    #[test]
    fn reading_files_includes_the_other_reads_and_no_change() {
        for operation in ["list", "tail", "follow", "stat", "certificate"] {
            assert!(is_allowed("files.read:logs", &format!("files.{operation}:logs/a")));
        }
        assert!(!is_allowed("files.read:logs", "files.remove:logs/a"));
        assert!(!is_allowed("files.tail:logs", "files.read:logs/a"));
        assert!(is_allowed("store.write:jobs", "store.batch:jobs") && !is_allowed("store.read:jobs", "store.put:jobs"));
    }

    /// Hosts of different releases work out from a trail which steps may have changed a host, and must agree.
    #[test]
    fn released_operations_keep_their_effects() {
        let reads = "host.facts host.metrics files.read files.list files.tail files.follow files.stat \
            files.certificate service.status process.list http.get http.head http.scrape tcp.check tcp.certificate \
            store.read store.query tuples.read tuples.query tuples.put tuples.delete tuples.batch names.list \
            resident.move route.edit runs.list";
        let changes = "files.write files.append files.remove service.start service.stop service.restart \
            service.reload process.signal http.post http.put http.patch http.delete tcp.request events.publish \
            events.subscribe store.write store.put store.delete store.batch names.bind messages.send messages.watch \
            runs.edit rules.launch";
        for (names, expected) in
            [(reads, Some(Effect::Read)), (changes, Some(Effect::Change)), ("exec.run app.anything", None)]
        {
            for name in names.split_whitespace() {
                assert_eq!(operation(&name.parse().unwrap()).map(Operation::effect), Some(expected), "{name}");
            }
        }
    }
}
