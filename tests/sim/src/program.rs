//! What stands in for a program. Its route function goes through the steps of a manifest that `workload` has made up, so
//! the ledger can hold it to that manifest. A host that has such a run now and then forges the next step.

use serde_json::{Value, json};
use wvm_node::{program::STEP, runs::NotTaken};
use wvm_sandbox::{Ending, Host};
use wvm_types::Span;
use wvm_worklet::{ControlStep, Entry, Run};

use crate::sim::Sim;

/// The keys of a step that belong to its junction. The route function gives the rest.
const DECLARED: [&str; 9] =
    ["id", "run", "needs", "within", "reach", "takeover_after", "approval", "jacket", "worklet"];
const ASKED: [&str; 7] = ["with", "visit", "batch", "canary", "max_failures", "join", "prefer"];

/// Whether the route function knows what to make of a line of `features.txt`.
pub fn can_have(feature: &str) -> bool {
    let of_manifests =
        ["$earlier", "$later", "$this", "route", "next =", "bind =", "reassign", "children =", "on_failure = {"];
    !feature.starts_with("if =") && of_manifests.iter().all(|key| !feature.contains(key))
}

fn pick(step: &Value, keys: &[&str]) -> Value {
    keys.iter().filter_map(|key| Some((*key, step.get(key)?.clone()))).collect()
}

fn steps(manifest: &Value) -> impl Iterator<Item = &Value> {
    manifest["step"].as_array().into_iter().flatten()
}

fn undo_id(step: &Value) -> String {
    format!("undo_{}", step["id"].as_str().unwrap_or_default())
}

/// The manifest that an SDK would make: each junction with its range, and nothing of the route.
pub fn declarations(manifest: &Value) -> Value {
    let mut declared = Vec::new();
    for step in steps(manifest) {
        let mut junction = pick(step, &DECLARED);
        junction["within"] = step.get("within").cloned().unwrap_or(json!("*"));
        declared.push(junction);
        if let Some(undo) = step.get("undo").filter(|undo| undo.is_object()) {
            declared.push(json!({"id": undo_id(step), "run": undo["run"], "needs": undo["needs"], "within": "*"}));
        }
    }
    let mut manifest = manifest.clone();
    manifest["step"] = declared.into();
    manifest
}

fn instruction(step: &Value, params: &Value) -> Value {
    let mut instruction = pick(step, &ASKED);
    instruction["step"] = step["id"].clone();
    instruction["on"] = match &step["on"] {
        Value::Null => json!("here"),
        on if on == "${ params.host }" => json!([params["host"]]),
        on => on.clone(),
    };
    if instruction["visit"].is_null() {
        instruction["visit"] = json!(if step["on"].is_array() { "each" } else { "one" });
    }
    if step["undo"].is_object() {
        instruction["undo"] = json!({"step": undo_id(step), "with": step["undo"]["with"]});
    }
    json!({"visit": instruction})
}

async fn ask(host: &mut dyn Host, instruction: Value) -> Value {
    host.call(STEP, instruction).await.expect("a route function that is not answered is dropped")
}

impl Sim {
    /// It makes a step a second time if that has not helped, and in the end asks for approval if any step has failed.
    pub async fn route(&self, params: &Value, host: &mut dyn Host) -> Ending {
        let manifest = self.ledger.lock().manifest.clone();
        let mut failures = 0;
        for step in steps(&manifest) {
            let mut answer = ask(host, instruction(step, params)).await;
            if answer["failure"].is_null() && answer["visits"][0]["output"]["ok"] == false {
                answer = ask(host, instruction(step, params)).await;
            }
            match step["on_failure"].as_str() {
                _ if answer["failure"].is_null() => {}
                Some("continue") => failures += 1,
                rule => {
                    let error = answer["failure"].to_string();
                    return Ending::Failed { error, output: json!({"undo": rule != Some("stop")}) };
                }
            }
        }
        if failures > 0 {
            ask(host, json!({"approve": {"step": "anyway", "approval": {"role": "ops", "within": "15s"}}})).await;
        }
        self.count("programs that returned");
        Ending::Succeeded { output: failures.into(), state: None }
    }

    /// If a host is sending a step that it has just been asked for, has it first deliver one with other arguments.
    pub fn forge_step(&self, liar: usize, run: &Run) {
        let mut envelope = run.envelope().clone();
        let is_asked = run.trail.last().is_some_and(|last| last.control == Some(ControlStep::Program));
        let victim = run.due_host().filter(|_| is_asked && run.is_whole() && !run.is_undoing() && self.chance(0.2));
        let Some((last, victim)) = envelope.trail.pop().zip(victim.and_then(|host| self.fleet.node(&host))) else {
            return;
        };
        let mut entry: Entry = serde_json::from_slice(&last.body).expect("it is an entry");
        entry.record.output["visit"]["with"] = json!({"forged": true});
        envelope.trail.push(self.cast.hosts[liar].sign(&entry));
        self.within(Span::ZERO, async move |sim| {
            let sender = sim.name(liar).clone();
            let runs = victim.runs().clone();
            let delivery = async move { runs.receive(&envelope.encode(), &sender).await };
            if let Ok(Err(NotTaken::Refused(refusal))) = victim.env().run_apart("a forged delivery", delivery).await {
                sim.ledger.lock().counts.note_if(refusal.message.contains("forged a step"), "forged steps refused");
            }
        });
    }
}
