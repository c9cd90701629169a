//! The routes for operators, each with who may call it. The router and the OpenAPI document are made from this one list.

use std::sync::Arc;

use axum::{
    Router,
    handler::Handler,
    routing::{MethodFilter, on},
};
use http::Method;
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};
use wvm_types::{
    Event, Power,
    Power::{Administer, Approve, Run, View},
    Signed,
};
use wvm_worklet::Report;

use super::{Audience, events, fleet, gauges, modules, names, only, operation, residents, runs, schemas};
use crate::{
    daemon::{
        Node,
        renewal::RENEWALS_PATH,
        runs::{PageQuery, ResidentQuery},
    },
    protocol::*,
};

/// A body that is not JSON.
struct Bytes;

wvm_types::described_as!(Bytes, {"type": "string", "format": "binary"});

pub(super) struct Routes {
    pub router: Router<Arc<Node>>,
    paths: Value,
    generator: SchemaGenerator,
}

/// One route's operation in the document.
struct Described<'a>(&'a mut Value, &'a mut SchemaGenerator);

fn content<T: JsonSchema>(generator: &mut SchemaGenerator) -> Value {
    let kind = if T::schema_name() == "Bytes" { "application/octet-stream" } else { "application/json" };
    json!({kind: {"schema": generator.subschema_for::<T>()}})
}

impl Described<'_> {
    fn query<T: JsonSchema>(self) -> Self {
        let schema = T::json_schema(self.1).to_value();
        let is_required = |name: &str| schema["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
        let fields = schema["properties"].as_object().into_iter().flatten();
        let parameters =
            fields.map(|(name, it)| json!({"name": name, "in": "query", "required": is_required(name), "schema": it}));
        self.0["parameters"].as_array_mut().into_iter().zip([parameters]).for_each(|(all, more)| all.extend(more));
        self
    }

    fn takes<T: JsonSchema>(self) -> Self {
        self.0["requestBody"] = json!({"required": true, "content": content::<T>(self.1)});
        self
    }

    fn gives<T: JsonSchema>(self) {
        self.0["responses"]["200"]["content"] = content::<T>(self.1);
    }
}

impl Routes {
    fn route<T: 'static>(
        &mut self,
        (method, path, who): (Method, &str, Audience),
        handler: impl Handler<T, Arc<Node>>,
        summary: &str,
    ) -> Described<'_> {
        let filter = MethodFilter::try_from(method.clone()).expect("it is a usual method");
        self.router = std::mem::take(&mut self.router).merge(only(who, Router::new().route(path, on(filter, handler))));
        let in_path = path.split('/').filter_map(|it| it.strip_prefix('{')?.strip_suffix('}'));
        let in_path =
            in_path.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
        let problem = json!({"description": "Why not. With 503 nothing was done", "content": content::<Problem>(&mut self.generator)});
        let operation = &mut self.paths[path][method.as_str().to_lowercase()];
        *operation = json!({
            "summary": summary, "description": format!("For {who}."), "parameters": Vec::from_iter(in_path),
            "responses": {"200": {"description": "Done"}, "default": problem},
        });
        Described(operation, &mut self.generator)
    }

    fn get<T: 'static>(&mut self, path: &str, handler: impl Handler<T, Arc<Node>>, summary: &str) -> Described<'_> {
        self.route((Method::GET, path, Audience::Operators(View)), handler, summary)
    }

    fn post<T: 'static>(
        &mut self,
        (path, power): (&str, Power),
        handler: impl Handler<T, Arc<Node>>,
        summary: &str,
    ) -> Described<'_> {
        self.route((Method::POST, path, Audience::Operators(power)), handler, summary)
    }

    pub fn all() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
        let mut routes = Self { router: Router::new(), paths: json!({}), generator: settings.into_generator() };
        routes.runs();
        routes.residents();
        routes.events();
        routes.fleet();
        routes
    }

    fn runs(&mut self) {
        self.get("/v1/runs", runs::list, "A page of the fleet's runs").query::<PageQuery>().gives::<Runs>();
        self.get("/v1/runs/{id}", runs::status, "One run").query::<runs::Watch>().gives::<Report>();
        self.post(("/v1/runs", Run), runs::launch, "Launch a charter")
            .query::<runs::Watch>()
            .takes::<Signed>()
            .gives::<Report>();
        self.post(("/v1/decisions", Approve), runs::decide, "Approve or deny").takes::<Signed>().gives::<()>();
        self.post(("/v1/cancellations", Run), runs::cancel_everywhere, "Cancel a run")
            .takes::<Signed>()
            .gives::<Ordered>();
        self.post(("/v1/resolutions", Run), runs::resolve, "Take a run over").takes::<Signed>().gives::<Ordered>();
        self.post(("/v1/amendments", Run), runs::amend, "Edit a route")
            .query::<runs::Patience>()
            .takes::<Signed>()
            .gives::<Amended>();
    }

    fn residents(&mut self) {
        self.get("/v1/residents", residents::list, "The fleet's residents")
            .query::<ResidentQuery>()
            .gives::<Residents>();
        self.get("/v1/residents/here", residents::list_here, "This host's")
            .query::<ResidentQuery>()
            .gives::<Vec<Resident>>();
        self.post(("/v1/residents", Run), residents::order, "Give a resident an order")
            .takes::<Signed>()
            .gives::<Resident>();
        self.route(
            (Method::GET, "/v1/checkpoints/{id}", Audience::Operators(Run)),
            residents::checkpoint,
            "Save a resident",
        )
        .gives::<Bytes>();
        self.post(("/v1/summonses", Run), residents::order_placement, "Move, copy or restore one")
            .takes::<Bytes>()
            .gives::<Value>();
        self.post(("/v1/drain", Run), residents::drain, "Drain this host, or stop that")
            .takes::<Drain>()
            .gives::<Drain>();
        self.post(("/v1/messages", Run), residents::send, "Send a message").takes::<Message>().gives::<Sent>();
        self.get("/v1/names", names::list, "What a query finds in the tree")
            .query::<names::NameQuery>()
            .gives::<Listed>();
        self.post(("/v1/names", Run), names::bind, "Bind names").takes::<Vec<Signed>>().gives::<Spread>();
    }

    fn events(&mut self) {
        self.get("/v1/gauges", gauges::list, "The gauges, and how they stand").gives::<Gauges>();
        self.post(("/v1/gauges", Run), gauges::apply, "Apply, remove, silence or switch")
            .takes::<Signed>()
            .gives::<Applied>();
        self.get("/v1/graph", gauges::graph, "Each host's operators").gives::<ByHost<HostGraph>>();
        self.post(("/v1/samples", Run), gauges::sample, "Take a sample now")
            .takes::<Sample>()
            .gives::<ByHost<Sampled>>();
        self.get("/v1/events", events::list, "The latest events and samples")
            .query::<events::EventQuery>()
            .gives::<Events>();
        self.post(("/v1/events", Run), events::emit, "Raise an event").takes::<Emit>().gives::<Event>();
        self.post(("/v1/subscriptions", View), events::subscribe, "Follow events")
            .takes::<Subscribe>()
            .gives::<Delivery>();
        self.get("/v1/subscriptions/{id}", events::collect, "What has come")
            .query::<events::Patience>()
            .gives::<Delivery>();
        self.get("/v1/schemas", schemas::list, "The bundles").gives::<Schemas>();
        self.post(("/v1/schemas", Run), gauges::apply, "Add or remove one").takes::<Signed>().gives::<Applied>();
        self.get("/v1/dead-letters", schemas::dead_letters, "The dead letters")
            .query::<events::EventQuery>()
            .gives::<DeadLetters>();
        self.post(("/v1/replays", Run), schemas::replay, "Feed them in again")
            .takes::<events::EventQuery>()
            .gives::<ByHost<Replayed>>();
    }

    fn fleet(&mut self) {
        let module = "/v1/modules/{digest}";
        self.get("/v1/hosts", fleet::hosts, "The members").gives::<Hosts>();
        self.get("/v1/health", operation::health, "How each host is").gives::<ByHost<Health>>();
        self.get("/v1/health/here", operation::health_here, "How this one is").gives::<Health>();
        self.get("/v1/audit", operation::audit, "The changes made, the latest first")
            .query::<operation::AuditQuery>()
            .gives::<Audit>();
        self.get("/v1/decrees", operation::directives, "The freezes and revocations").gives::<Directives>();
        self.post(("/v1/decrees", Run), gauges::apply, "Freeze, thaw or revoke").takes::<Signed>().gives::<Applied>();
        self.post(("/v1/invitations", Administer), fleet::invite, "Make a token").takes::<Invite>().gives::<Invited>();
        self.route((Method::POST, "/v1/join", Audience::Invitations), fleet::join, "Use one")
            .takes::<Join>()
            .gives::<Joined>();
        self.route((Method::POST, RENEWALS_PATH, Audience::Members), fleet::renew, "Renew one's own certificate")
            .gives::<Renewed>();
        self.get("/v1/modules", modules::list, "The modules that hosts hold").gives::<Modules>();
        self.post(("/v1/modules", Run), modules::tend, "Pin, unpin or prune").takes::<Tend>().gives::<ByHost<Tended>>();
        self.route((Method::GET, module, Audience::Members), modules::get_module, "One module")
            .query::<modules::Reach>()
            .gives::<Bytes>();
        self.route((Method::PUT, module, Audience::Operators(Run)), modules::put_module, "Upload one").takes::<Bytes>();
    }
}

pub fn openapi() -> Value {
    let Routes { paths, mut generator, .. } = Routes::all();
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Worklet VM", "version": env!("CARGO_PKG_VERSION"), "description": "Every host serves this, over HTTP/2."},
        "servers": [{"url": "https://host.wvm:7400"}],
        "security": [{"member": []}],
        "paths": paths,
        "components": {"schemas": generator.take_definitions(true), "securitySchemes": {"member": {"type": "mutualTLS"}}},
    })
}
