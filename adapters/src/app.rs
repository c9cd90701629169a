//! `app`: operations that a program on the host offers over HTTP. Each is a POST of the arguments to its name.

use std::{collections::BTreeMap, path::Path};

use reqwest::{Method, header::CONTENT_TYPE};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_types::{
    Capability, Effect, Fault, Name, Problems, Short, limits,
    text::{clip, hint},
};

use crate::{
    Adapter, Answer, Prepared, failed,
    http::{Endpoint, Reply, fetch},
    resource,
};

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
    pub fn check(&mut self, (base, secrets): (&Path, &crate::Secrets), problems: &mut Problems) {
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

    pub fn effect(&self, call: &Capability) -> Option<Effect> {
        self.0.get(call.resource().0)?.operations.get(call.operation()).copied()
    }
}

impl Adapter for Apps {
    fn prepare(&self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let App { endpoint: Short(endpoint), operations } = resource(&self.0, call, "app")?;
        let effect = self.effect(call).ok_or_else(|| {
            Fault::Denied(format!(
                "`{call}`: the application has no such operation: {}",
                hint(call.operation(), operations.keys())
            ))
        })?;
        let (url, timeout, call) =
            (endpoint.url(call.operation(), &BTreeMap::new())?, endpoint.timeout(), call.clone());
        let client = endpoint.client(&url)?.clone();
        let request =
            client.request(Method::POST, url).timeout(timeout.duration()).header(CONTENT_TYPE, "application/json");
        let request = endpoint.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let request = request.body(args.to_string()).build().map_err(failed)?;
        Ok(Prepared::new(effect, json!({"ok": true}), async move {
            let Reply { body, error, settled, .. } = fetch(&client, request, timeout, limits::OUTPUT_BYTES).await;
            let value = match error {
                Some(why) if body.is_empty() => json!({"ok": false, "error": why}),
                Some(why) => {
                    json!({"ok": false, "error": format!("{why}: {}", clip(String::from_utf8_lossy(&body).trim(), 500))})
                }
                None if body.is_empty() => json!({"ok": true}),
                None => {
                    limits::check_size(&format!("the answer of `{call}`"), body.len(), limits::OUTPUT_BYTES)
                        .map_err(failed)?;
                    serde_json::from_slice(&body)
                        .map_err(|why| failed(format!("the answer of `{call}` is not JSON: {why}")))?
                }
            };
            Ok(Answer { value, settled })
        }))
    }

    fn resources(&self) -> Vec<&Name> {
        self.0.keys().collect()
    }
}
