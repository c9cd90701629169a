//! `app`: operations that a program on the host offers over HTTP. Each is a POST of the arguments to its name.

use std::{collections::BTreeMap, path::Path};

use reqwest::Method;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_types::{
    Capability, Effect, Fault, Name, Problems, Short, limits,
    text::{clip, hint},
};

use crate::{
    Adapter, AdaptersSpec, Operation, Resource, Secrets, failed,
    http::{Endpoint, Outgoing, Reply, Request},
    operation::{Call, NAMED_BY_HOST},
    work::{Answer, Work},
};

pub fn adapter() -> Adapter {
    let any = Operation::configured(NAMED_BY_HOST, effect, post, |_| json!({"ok": true}));
    Adapter::new("app", Resource::Name, vec![any]).configured_in("app", |spec| spec.app.0.keys().collect())
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Apps(BTreeMap<Name, App>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct App {
    endpoint: Short<Endpoint>,
    operations: BTreeMap<String, Effect>,
}

impl Apps {
    pub fn check(&mut self, base: &Path, secrets: &Secrets, problems: &mut Problems) {
        for (name, App { endpoint: Short(endpoint), operations }) in &mut self.0 {
            problems.take(format!("adapters/app/{name}/endpoint"), endpoint.check(base, secrets));
            for operation in operations.keys() {
                problems.take(
                    format!("adapters/app/{name}/operations/{operation}"),
                    format!("app.{operation}:{name}").parse::<Capability>(),
                );
            }
        }
    }
}

fn effect(spec: &AdaptersSpec, capability: &Capability) -> Option<Effect> {
    spec.app.0.get(capability.resource().0)?.operations.get(capability.operation()).copied()
}

fn post(call: &Call<'_>, args: Value) -> Result<Work<Value>, Fault> {
    let App { endpoint: Short(endpoint), operations } = call.resource(&call.spec().app.0)?;
    let capability = call.capability.clone();
    let operation = capability.operation();
    if !operations.contains_key(operation) {
        let hint = hint(operation, operations.keys());
        return Err(Fault::Denied(format!("`{capability}`: the application has no such operation: {hint}")));
    }
    let request = Request { path: operation.into(), json: Some(args), ..Request::default() };
    let outgoing = Outgoing::new(call, endpoint, Method::POST, request)?;
    Ok(Work::detailed(async move {
        let Reply { body, error, settled, .. } = outgoing.send(limits::OUTPUT_BYTES).await?;
        let value = match error {
            Some(why) if body.is_empty() => json!({"ok": false, "error": why}),
            Some(why) => {
                let said = clip(String::from_utf8_lossy(&body).trim(), 500);
                json!({"ok": false, "error": format!("{why}: {said}")})
            }
            None if body.is_empty() => json!({"ok": true}),
            None => {
                let what = format!("the answer of `{capability}`");
                limits::check_size(&what, body.len(), limits::OUTPUT_BYTES).map_err(failed)?;
                serde_json::from_slice(&body).map_err(|why| failed(format!("{what} is not JSON: {why}")))?
            }
        };
        Ok(Answer { settled, ..value.into() })
    }))
}
