//! Mounts typed routes, and describes them in the OpenAPI document. A handler must give its route's answer to compile.

use std::any::TypeId;

use axum::{
    Extension, Json, Router,
    extract::Request,
    handler::Handler,
    response::IntoResponse as _,
    routing::{MethodFilter, on},
};
use bytes::Bytes;
use http::Method;
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};
use wvm_protocol::{Audience, Binary, Empty, Problem, Route};

use crate::{Caller, Result, check_audience};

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

#[derive(Default)]
pub struct Mounts {
    pub router: Router,
    /// There is none in a daemon, which would only throw it away.
    pub document: Option<Document>,
}

pub struct Document {
    paths: Value,
    generator: SchemaGenerator,
}

impl Default for Document {
    fn default() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
        Self { paths: json!({}), generator: settings.into_generator() }
    }
}

fn is<T: 'static, Other: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<Other>()
}

impl Mounts {
    pub fn add<Q, B, A, T: 'static, Arguments>(
        &mut self,
        route: Route<Q, B, A>,
        handler: impl Handler<T, ()> + Answers<Arguments, A>,
    ) {
        self.add_untyped(route.method, &route.path, route.audience, handler);
    }

    pub fn add_untyped<T: 'static>(
        &mut self,
        method: Method,
        path: &str,
        audience: Audience,
        handler: impl Handler<T, ()>,
    ) {
        let guarded = move |Extension(caller): Extension<Caller>, request: Request| async move {
            match check_audience(audience, &caller.identity) {
                Ok(()) => handler.call(request, ()).await,
                Err(refusal) => refusal.into_response(),
            }
        };
        let filter = MethodFilter::try_from(method).expect("it is a usual method");
        self.router = std::mem::take(&mut self.router).route(path, on(filter, guarded));
    }

    /// Adds a route that the document has too.
    pub fn describe<Q: JsonSchema, B: JsonSchema + 'static, A: JsonSchema + 'static, T: 'static, Arguments>(
        &mut self,
        route: Route<Q, B, A>,
        handler: impl Handler<T, ()> + Answers<Arguments, A>,
        summary: &str,
    ) {
        if let Some(document) = &mut self.document {
            document.add(&route, summary);
        }
        self.add(route, handler);
    }
}

impl Document {
    fn add<Q: JsonSchema, B: JsonSchema + 'static, A: JsonSchema + 'static>(
        &mut self,
        route: &Route<Q, B, A>,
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

    pub fn into_json(mut self) -> Value {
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
