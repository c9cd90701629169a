//! Makes up a worklet from the lines of `features.txt`.

use rand::{Rng, RngExt as _, seq::IndexedRandom as _};
use serde_json::{Value, json};
use wvm_worklet::Plan;

use crate::program;

/// Each with its kind.
pub fn features() -> impl Iterator<Item = (&'static str, &'static str)> {
    include_str!("../features.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once(' '))
}

pub fn plan(manifest: &Value) -> Option<Plan> {
    let manifest = if manifest["program"] == true { program::declarations(manifest) } else { manifest.clone() };
    Plan::new(serde_json::from_value(manifest).ok()?).ok()
}

fn step(id: &str) -> Value {
    let undo = json!({"run": "#undo", "needs": [format!("exec.run:undo-{id}")], "with": {"undo": true}});
    json!({"id": id, "run": "#work", "needs": [format!("exec.run:{id}")], "undo": undo})
}

/// `false` takes a key away.
fn merge(into: &mut Value, patch: Value) {
    let (Some(fields), Value::Object(patch)) = (into.as_object_mut(), patch.clone()) else { return *into = patch };
    for (key, value) in patch {
        match value {
            Value::Bool(false) => drop(fields.remove(&key)),
            value => merge(fields.entry(key).or_insert(Value::Null), value),
        }
    }
}

/// A valid manifest, and the features that it has. For a program it says what the route function is to do.
pub fn compose(dice: &mut impl Rng, hosts: usize, is_program: bool) -> (Value, Vec<&'static str>) {
    let (count, mut child) = (dice.random_range(2..=4), [step("c0"), step("c1")]);
    (child[0]["on"], child[1]["on"]) = (json!("role=web"), json!("h0"));
    let mut manifest = json!({
        "name": "w", "expires": "2m", "undo_grace": "2m",
        "params": {"host": {"type": "host"}, "never": {"type": "bool", "default": false}},
        "step": Vec::from_iter((0..count).map(|index| step(&format!("s{index}")))),
    });
    if is_program {
        manifest["program"] = json!(true);
    }
    let kinds = [("place", 0.9), ("flow", 0.5), ("jacket", 0.5), ("resident", 0.15), ("caller", 0.4)];
    let flags = (0..count).flat_map(|index| kinds.map(|it| (index, it)));
    let first = [(0, ("witnesses", 0.5)), (0, ("worklet", 0.7)), (0, ("worklet", 0.3))];
    let (mut used, last) = (Vec::new(), [(0, ("lifetime", 0.1))]);
    for (index, (kind, chance)) in first.into_iter().chain(flags).chain(last) {
        let choices =
            Vec::from_iter(features().filter(|(its, it)| *its == kind && (!is_program || program::can_have(it))));
        let Some((_, feature)) = choices.choose(dice).filter(|_| dice.random_bool(chance)) else { continue };
        let (earlier, later) = (dice.random_range(0..index.max(1)), dice.random_range(index + 1..count.max(index + 2)));
        let text = [("$earlier", earlier), ("$later", later), ("$this", index)]
            .iter()
            .fold(feature.replace("$host", &format!("h{}", dice.random_range(0..hosts))), |text, (word, index)| {
                text.replace(word, &format!("s{index}"))
            });
        let mut patch = toml::from_str::<Value>(&format!("it = {{ {text} }}")).expect("a feature is TOML")["it"].take();
        let mut trial = manifest.clone();
        if text.contains("reroute") {
            trial["spare"] = json!([step("spare")]);
        }
        if text.contains("\"child\"") {
            trial["bundled"] = json!({"child": {"name": "child", "step": child}});
            merge(&mut patch, json!({"run": null, "needs": [], "undo": null}));
        }
        merge(
            if matches!(kind, "witnesses" | "worklet" | "lifetime") { &mut trial } else { &mut trial["step"][index] },
            patch,
        );
        if plan(&trial).is_some() {
            manifest = trial;
            used.push(*feature);
        }
    }
    (manifest, used)
}
