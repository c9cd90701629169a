//! What `wvm generate` prints, held against real files and real answers.

use std::process::Command;

use serde_json::{Value, json};
use wvm::operator::Operator;

use crate::harness::*;

fn generate(what: &str) -> Output {
    wvm(Command::new(WVM).arg("generate").args(what.split(' ')))
}

#[track_caller]
fn check(schema: &Value, instance: &Value, what: &str) {
    let validator = jsonschema::validator_for(schema).unwrap();
    let errors: Vec<String> =
        validator.iter_errors(instance).map(|it| format!("{}: {it}", it.instance_path())).collect();
    assert!(errors.is_empty(), "{what}: {errors:#?}");
}

#[test]
fn the_schemas_for_editors_take_every_example_and_no_misspelt_key() {
    let mut fleet = TestFleet::empty();
    fleet.add("a", "fleet=test", GATE);
    let examples = std::fs::read_dir(in_repository("agents/examples")).unwrap().map(|it| it.unwrap().path());
    let dirs: Vec<_> = examples.chain([fleet.path("a")]).flat_map(|dir| [dir.join("call"), dir]).collect();
    for (kind, file) in [("worklet", "worklet"), ("gauge", "gauge"), ("host", "wvm"), ("bundle", "schema")] {
        let schema = generate(&format!("{kind}-schema")).code(0).json();
        let files: Vec<_> = dirs.iter().map(|dir| dir.join(format!("{file}.toml"))).filter(|it| it.exists()).collect();
        assert!(!files.is_empty(), "{kind}");
        for path in files {
            let mut instance: Value = toml::from_str(&std::fs::read_to_string(&path).unwrap()).unwrap();
            check(&schema, &instance, &path.display().to_string());
            instance["nmae"] = json!("x");
            assert!(!jsonschema::is_valid(&schema, &instance), "{kind}");
        }
    }
}

#[test]
fn a_fleets_answers_are_as_the_openapi_document_says() {
    let (fleet, document) = (TestFleet::of(&["a", "b"], ""), generate("openapi").code(0).json());
    let rule = "rule = [{ id = \"r\", from = \"p\", dispatch = \"note\", params = { text = \"x\" } }]";
    fleet.apply(&format!(
        "name = \"g\"\non = \"a\"\nprobe = [{{ id = \"p\", call = \"host.facts\", every = \"1h\" }}]\n{rule}"
    ));
    let id = fleet.first_run()["id"].as_str().unwrap().to_owned();
    fleet.launch(&listener("echo", "b", "run = \"std#echo\""));
    fleet.await_resident(|_| true);
    fleet.wvm(&["freeze", "a"]).code(0);
    let (operator, mut asked) = (Operator::open(&fleet.fleet.home()).unwrap(), 0);
    for (path, operations) in document["paths"].as_object().unwrap() {
        let Some(schema) = operations.pointer("/get/responses/200/content/application~1json/schema") else { continue };
        let path = path.replace("runs/{id}", &format!("runs/{id}")).replace("/names", "/names?query=/hosts/*");
        if !path.contains('{') {
            let body = fleet.runtime.block_on(operator.exchange(http::Method::GET, &path, Default::default())).unwrap();
            let answer: Value = serde_json::from_slice(&body).unwrap();
            check(&json!({"allOf": [schema], "components": document["components"]}), &answer, &path);
            asked += 1;
        }
    }
    assert!(asked > 12, "{asked}");
}

#[test]
fn bash_completes_a_command_and_its_flags() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("wvm"), &generate("completions bash").code(0).stdout).unwrap();
    let script =
        "source ./wvm; COMP_WORDS=(wvm freeze --l); COMP_CWORD=2; _wvm wvm --l freeze; echo \"${COMPREPLY[*]}\"";
    assert_eq!(wvm(Command::new("bash").args(["-c", script]).current_dir(&dir)).code(0).stdout, "--lift\n");
}
