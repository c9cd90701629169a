//! How two documents differ, value by value.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;

#[derive(Debug, PartialEq, Serialize)]
pub struct Difference {
    /// Such as `rule.down.cooldown`.
    pub key: String,
    pub before: Option<Value>,
    pub after: Option<Value>,
}

/// The values of a document by their dotted keys. A table in a list goes by its `id`, and the list's own key has the order.
fn flatten(key: String, value: &Value, values: &mut BTreeMap<String, Value>) {
    let below = |part: &str| if key.is_empty() { part.to_owned() } else { format!("{key}.{part}") };
    match value {
        Value::Null => {}
        Value::Object(fields) => fields.iter().for_each(|(name, field)| flatten(below(name), field, values)),
        Value::Array(items) if items.iter().all(Value::is_object) => {
            let ids: Option<Vec<&str>> = items.iter().map(|item| item["id"].as_str()).collect();
            for (index, item) in items.iter().enumerate() {
                flatten(below(&ids.as_ref().map_or((index + 1).to_string(), |ids| ids[index].into())), item, values);
            }
            values.extend(ids.filter(|ids| !ids.is_empty()).map(|ids| (key.clone(), ids.into())));
        }
        value => drop(values.insert(key.clone(), value.clone())),
    }
}

pub fn differences(before: &Value, after: &Value) -> Vec<Difference> {
    let [before, after] = [before, after].map(|document| {
        let mut values = BTreeMap::new();
        flatten(String::new(), document, &mut values);
        values
    });
    let keys = BTreeSet::from_iter(before.keys().chain(after.keys()));
    let all = keys.into_iter().map(|key| Difference {
        key: key.clone(),
        before: before.get(key).cloned(),
        after: after.get(key).cloned(),
    });
    all.filter(|it| it.before != it.after).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_step_that_moves_is_one_difference_and_a_value_that_changes_is_another() {
        let before = json!({"step": [{"id": "a", "call": "x"}, {"id": "b", "call": "y"}]});
        let after = json!({"step": [{"id": "b", "call": "z"}, {"id": "a", "call": "x"}]});
        let keys = Vec::from_iter(differences(&before, &after).into_iter().map(|it| it.key));
        assert_eq!(keys, ["step", "step.b.call"]);
    }
}
