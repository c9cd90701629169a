//! Mounts typed routes, and describes them in the OpenAPI document. A handler must give its route's answer to compile.

use std::{any::TypeId, sync::Arc};

use axum::{
    Json, Router,
    handler::Handler,
    routing::{MethodFilter, on},
};
use bytes::Bytes;
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};
use wvm_protocol::{Binary, Empty, Problem, Route};

use super::{Result, only};
use crate::daemon::Node;

/// What a handler may return for a route whose answer is `A`.
pub trait Encodes<A> {}

impl<A> Encodes<A> for Json<A> {}
impl Encodes<Empty> for () {}
impl Encodes<Binary> for Bytes {}
impl<A, T: Encodes<A>> Encodes<A> for Result<T> {}

/// A function of these arguments that returns such a thing.
pub trait Answers<Arguments, A> {}

macro_rules! answers_with_arguments {
    ($($argument:ident),*) => {
        impl<F, R, A, $($argument),*> Answers<($($argument,)*), A> for F
        where
            F: Fn($($argument),*) -> R,
            R: Future<Output: Encodes<A>>,
        {
        }
    };
}

answers_with_arguments!(T1);
answers_with_arguments!(T1, T2);
answers_with_arguments!(T1, T2, T3);
answers_with_arguments!(T1, T2, T3, T4);

pub struct Mounts {
    pub router: Router<Arc<Node>>,
    paths: Value,
    generator: SchemaGenerator,
}

impl Default for Mounts {
    fn default() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
        Self { router: Router::new(), paths: json!({}), generator: settings.into_generator() }
    }
}

fn is<T: 'static, Other: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<Other>()
}

impl Mounts {
    pub fn add<Q, B, A, T: 'static, Arguments>(
        &mut self,
        route: Route<Q, B, A>,
        handler: impl Handler<T, Arc<Node>> + Answers<Arguments, A>,
    ) {
        let filter = MethodFilter::try_from(route.method).expect("it is a usual method");
        let router = only(route.audience, Router::new().route(&route.path, on(filter, handler)));
        self.router = std::mem::take(&mut self.router).merge(router);
    }

    /// Adds a route that the document has too.
    pub fn describe<Q: JsonSchema, B: JsonSchema + 'static, A: JsonSchema + 'static, T: 'static, Arguments>(
        &mut self,
        route: Route<Q, B, A>,
        handler: impl Handler<T, Arc<Node>> + Answers<Arguments, A>,
        summary: &str,
    ) {
        let problem =
            json!({"description": "Why not. With 503 nothing was done", "content": self.content::<Problem>()});
        let mut operation = json!({
            "summary": summary,
            "description": format!("For {}.", route.audience),
            "parameters": self.parameters::<Q>(&route.path),
            "responses": {"200": {"description": "Done"}, "default": problem},
        });
        if !is::<B, ()>() {
            operation["requestBody"] = json!({"required": true, "content": self.content::<B>()});
        }
        if !is::<A, Empty>() {
            operation["responses"]["200"]["content"] = self.content::<A>();
        }
        self.paths[&*route.path][route.method.as_str().to_lowercase()] = operation;
        self.add(route, handler);
    }

    fn content<T: JsonSchema + 'static>(&mut self) -> Value {
        let kind = if is::<T, Binary>() { "application/octet-stream" } else { "application/json" };
        json!({kind: {"schema": self.generator.subschema_for::<T>()}})
    }

    fn parameters<Q: JsonSchema>(&mut self, path: &str) -> Vec<Value> {
        let in_path = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let in_path =
            in_path.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
        let query = Q::json_schema(&mut self.generator).to_value();
        let is_required = |name: &str| query["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
        let fields = query["properties"].as_object().into_iter().flatten();
        let in_query = fields.map(
            |(name, schema)| json!({"name": name, "in": "query", "required": is_required(name), "schema": schema}),
        );
        in_path.chain(in_query).collect()
    }

    pub fn document(mut self) -> Value {
        json!({
            "openapi": "3.1.0",
            "info": {"title": "Worklet VM", "version": env!("CARGO_PKG_VERSION"), "description": "Every host serves this, over HTTP/2."},
            "servers": [{"url": "https://host.wvm:7400"}],
            "security": [{"member": []}],
            "paths": self.paths,
            "components": {"schemas": self.generator.take_definitions(true), "securitySchemes": {"member": {"type": "mutualTLS"}}},
        })
    }
}
