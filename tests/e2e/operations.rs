//! What comes from the descriptors of operations: the checks of files, the schemas, and the SDK's typed calls.

use std::{collections::BTreeSet, process::Command};

use futures_util::FutureExt as _;
use serde_json::{Value, json};
use wvm_adapters::{Interruption, Prepared, catalogue};
use wvm_node::{
    Guests as _,
    attempt::{Surroundings, attempt},
};
use wvm_sandbox::Sandbox;
use wvm_types::{Capability, Digest, Effect, Fault, Span};
use wvm_worklet::custody::Job;

use crate::harness::*;

/// The warnings of `wvm check` for a file, which it must pass.
#[track_caller]
fn warnings(fleet: &TestFleet, name: &str, text: &str) -> Vec<String> {
    fleet.write(name, text);
    serde_json::from_value(fleet.wvm(&["check", name, "--json"]).code(0).json()["files"][0]["warnings"].take()).unwrap()
}

#[test]
fn check_names_the_field_or_argument_that_a_worklet_meant() {
    let manifest = r#"name = "w"
[[step]]
id = "list"
on = "*"
visit = "all"
call = "process.list:web"
jacket = { ensure = "output.processes.all(p, p.rss_byte < 9) && host.lod1 < 2.0 && host.labels.anything == ''" }
next = [{ if = "output.cuont == 0", goto = "note" }]
[[step]]
id = "note"
call = "store.batch:notes"
with = { put = [{ key = "${ steps.list.outputs['a'].processes[0].pdi }", valeu = "${ duration('1h30') }" }] }
undo = { call = "files.write:data/x" }
[[step]]
id = "own"
run = "std#echo"
with = { when = "output.not_an_expression", fine = "${ steps.list.output.count + size(steps.note.error) }" }
jacket = { ensure = "output.anything" }
"#;
    let found = warnings(&TestFleet::empty(), "worklet.toml", manifest);
    let expected = [
        ("worklet.toml:7:", "did you mean `rss_bytes`?"),
        ("worklet.toml:7:", "did you mean `load1`?"),
        ("worklet.toml:8:", "`output` has no field `cuont`: did you mean `count`?"),
        ("worklet.toml:12:", "did you mean `value`?"),
        ("worklet.toml:12:", "needs `value`"),
        ("worklet.toml:13:", "needs `text`"),
        ("worklet.toml:12:", "did you mean `pid`?"),
        ("worklet.toml:12:", "is not a duration"),
        ("w crosses hosts", "add `witnesses = 3`"),
    ];
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for (warning, (place, text)) in found.iter().zip(expected) {
        assert!(warning.starts_with(place) && warning.contains(text), "{found:#?}");
    }
}

#[test]
fn check_names_the_field_that_a_gauge_meant() {
    let gauge = r#"name = "g"
on = "*"
probe = [
    { id = "host", call = "host.metrics" },
    { id = "web", call = "http.get:web" },
    { id = "node", call = "http.scrape:node", with = { metrics = "node_load1" } },
    { id = "json", call = "files.follow:logs/a", parse = "json" },
]
stream = [
    { id = "busy", from = "host", when = "event.data.cpu_percent > 1.0" },
    { id = "mapped", from = "web", data = { ms = "${ event.data.elapsed }" }, window = "1m", aggregate = { x = "max(event.data.ms)" } },
]
rule = [
    { id = "disk", from = "busy", when = "event.data.disks['/'].used_percnt > 90", emit = "x" },
    { id = "load", from = "node", when = "event.data.node_lod1 > 8.0 && event.data.labels.any == ''", emit = "x" },
    { id = "both", from = ["host", "web"], when = "has(event.data.ok) || has(event.data.load1)", emit = "x" },
    { id = "open", from = ["json", "mapped"], when = "event.data.anything", emit = "x" },
    { id = "text", from = "web", emit = { type = "x", data = "${ event.data.stauts } on ${ event.host }" } },
]"#;
    let fleet = TestFleet::empty();
    let found = warnings(&fleet, "gauge.toml", gauge);
    let meant = Vec::from_iter(found.iter().map(|warning| warning.rsplit('`').nth(1).unwrap()));
    assert_eq!(meant, ["elapsed_ms", "used_percent", "node_load1", "status"], "{found:#?}");

    fleet.write("gauge.toml", &gauge.replace("metrics =", "metric ="));
    fleet.wvm(&["check", "gauge.toml"]).code(2).says("did you mean `metrics`?");
}

#[test]
fn no_example_has_a_warning_about_a_field() {
    for example in std::fs::read_dir(in_repository("agents/examples")).unwrap() {
        let checked = wvm(Command::new(WVM).arg("check").arg(example.unwrap().path()));
        assert!(!checked.code(0).stderr.contains(".toml:"), "{}", checked.stderr);
    }
}

#[test]
fn the_schema_for_editors_knows_the_arguments_of_each_call() {
    let generate = |what: &str| wvm(Command::new(WVM).args(["generate", what])).code(0).json();
    let is_valid = |with: Value| {
        let manifest = json!({"name": "w", "step": [{"id": "s", "call": "files.tail:logs/a", "with": with}]});
        jsonschema::is_valid(&generate("worklet-schema"), &manifest)
    };
    assert!(is_valid(json!({"lines": "${ params.count }"})) && !is_valid(json!({"line": 3})));
    let operations = generate("operations")["operations"].take();
    let write = operations.as_array().unwrap().iter().find(|it| it["name"] == "files.write").unwrap();
    assert_eq!(json!([write["effect"], write["arguments"]["required"]]), json!(["change", ["text"]]));
}

/// A value that has every field of a schema.
fn example(schema: &Value) -> Value {
    let schema = schema["anyOf"].get(0).or(schema["oneOf"].get(0)).unwrap_or(schema);
    let kind = schema["type"].as_str().or(schema["type"][0].as_str());
    match kind {
        Some("object") => {
            schema["properties"].as_object().into_iter().flatten().map(|(name, it)| (name, example(it))).collect()
        }
        Some("array") => json!([example(&schema["items"])]),
        Some("string") => json!("text"),
        Some("boolean") => json!(true),
        Some("number") => json!(1.5),
        _ => json!(1),
    }
}

/// Answers each call with an example of its answer, once its arguments have met their schema.
#[derive(Default)]
struct Examples {
    called: BTreeSet<String>,
}

impl Surroundings for Examples {
    fn now(&self) -> wvm_types::Time {
        wvm_fleet::clock::now()
    }

    fn prepare(&mut self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let (adapter, operation) = catalogue::find(call).unwrap();
        assert!(jsonschema::is_valid(&operation.arguments_schema(), &args), "{call} with {args}");
        self.called.insert(format!("{}.{}", adapter.name, operation.name));
        let mut answer = example(&operation.answer_schema());
        match (adapter.name, operation.name) {
            ("messages", _) => answer["error"] = Value::Null,
            ("store", "query") => answer["truncated"] = json!(false),
            _ => {}
        }
        Ok(Prepared {
            effect: Effect::Read,
            dry_run_answer: Value::Null,
            interruption: Interruption::Stops,
            has_own_timeout: false,
            perform: std::future::ready(Ok(answer.into())).boxed(),
        })
    }

    async fn mark(&mut self, _: &Capability) -> Result<(), Fault> {
        Ok(())
    }

    async fn emit(&mut self, _: &str, _: Value) -> Result<(), Fault> {
        Ok(())
    }
}

#[test]
fn the_sdk_has_a_typed_call_for_every_operation() {
    let Some(module) = build(&in_repository("agents/every-call")) else { return };
    let module = std::fs::read(module).unwrap();
    let digest = Digest::of(&module);
    let operations =
        catalogue::adapters().iter().flat_map(|adapter| adapter.operations.iter().map(move |it| (adapter, it)));
    let callable = Vec::from_iter(operations.filter(|(_, operation)| operation.is_callable()));
    let need = |(adapter, operation): &(&wvm_adapters::Adapter, &wvm_adapters::Operation)| {
        let resource = if adapter.resource == wvm_adapters::Resource::None { "" } else { ":x" };
        format!("{}.{}{resource}", adapter.name, operation.name.replace('*', "anything")).parse().unwrap()
    };
    let context = json!({"run": "r", "step": "s", "attempt": 1, "host": "h", "labels": {}, "dry_run": true});
    let job = Job::new((digest, "every_call".into()), (json!({}), json!({})), context, Span::minutes(5));
    let job = Job { needs: callable.iter().map(need).collect(), dry_run: true, ..job };
    let (sandbox, mut examples) = (Sandbox::new(usize::MAX).unwrap(), Examples::default());
    let uploads = wvm_author::Uploads::from([(digest, module.into())]);
    let load = std::sync::Arc::new(sandbox).load(digest, &uploads);
    let run = attempt(load, 64 << 20, &job, &mut examples, std::future::pending());
    let ended = TestFleet::empty().runtime.block_on(run);

    let answers = ended.result.unwrap().output;

    // The operations on the attempt itself do not reach its surroundings. Those of `tuples` share their code with `store`.
    assert!(ended.move_to.is_some() && ended.edits.len() == 1);
    let own = Vec::from_iter(callable.iter().filter(|(_, it)| !it.takes_a_grant()).map(|(adapter, _)| adapter.name));
    assert_eq!(own, ["tuples", "tuples", "tuples", "tuples", "tuples", "resident", "route"]);
    let granted = callable.iter().filter(|(_, it)| it.takes_a_grant());
    let names = BTreeSet::from_iter(granted.map(|(adapter, it)| format!("{}.{}", adapter.name, it.name)));
    assert_eq!(examples.called, names);

    for (name, read) in answers.as_object().unwrap() {
        let mut given = example(&catalogue::operation_of(name).unwrap().answer_schema());
        // These say no more by `ok` than by their other fields.
        if ["names.list", "runs.edit"].contains(&name.as_str()) {
            given.as_object_mut().unwrap().remove("ok");
        }
        assert_eq!(*read, given, "the SDK's answer of {name}");
    }
}
