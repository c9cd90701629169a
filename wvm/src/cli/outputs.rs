//! The outputs of one step, whole and by host. Hosts that gave the same answer are shown together.

use anstream::println;
use serde_json::Value;
use wvm_types::text::{join, printable};
use wvm_worklet::{CallResult, Record};

use super::paint;

/// Whether a field of an adapter's answer tells a person nothing, or would make equal answers differ.
pub fn is_noise(key: &str, value: &Value) -> bool {
    let usual =
        matches!((key, value), ("ok", Value::Bool(true)) | ("truncated", Value::Bool(false)) | ("elapsed_ms", _));
    usual || value.is_null() || value == "" || key == "code" && value == 0
}

fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.trim_end_matches('\n').to_owned(),
        other => format!("{other:#}"),
    }
}

fn labelled(label: &str, text: &str) -> String {
    if text.contains('\n') { format!("{label}:\n  {}", text.replace('\n', "\n  ")) } else { format!("{label}: {text}") }
}

fn describe(record: &Record) -> String {
    let is_answer = record.calls.iter().count() == 1;
    let mut parts = Vec::from_iter(record.error.iter().map(|error| labelled("error", error)));
    match &record.output {
        Value::Null => {}
        Value::Object(fields) => {
            let repeats_error = |key: &str| key == "error" && record.error.is_some();
            let fields =
                fields.iter().filter(|(key, value)| !(is_answer && (is_noise(key, value) || repeats_error(key))));
            match Vec::from_iter(fields).as_slice() {
                [(_, text @ Value::String(_))] if is_answer && parts.is_empty() => parts.push(text_of(text)),
                fields => parts.extend(fields.iter().map(|(key, value)| labelled(key, &text_of(value)))),
            }
        }
        other => parts.push(text_of(other)),
    }
    let withheld = record.calls.iter().filter(|call| call.result == CallResult::Withheld);
    parts.extend(withheld.map(|call| format!("would change: {}", call.capability)));
    parts.extend(record.notes.iter().map(|note| labelled("note", note)));
    parts.extend((!record.logs.is_empty()).then(|| labelled("log", &record.logs.join("\n"))));
    parts.join("\n")
}

/// Groups hosts by what they have in common, the largest group first.
pub fn fold<K: Ord>(answers: impl IntoIterator<Item = (String, K)>) -> Vec<(K, Vec<String>)> {
    let mut groups = std::collections::BTreeMap::<K, Vec<String>>::new();
    for (host, answer) in answers {
        groups.entry(answer).or_default().push(host);
    }
    let mut groups = Vec::from_iter(groups);
    groups.iter_mut().for_each(|(_, hosts)| hosts.sort());
    groups.sort_by(|(_, a), (_, b)| b.len().cmp(&a.len()).then(a.cmp(b)));
    groups
}

/// The names of a group, with their number if there are several.
pub fn heading(hosts: &[String]) -> String {
    let count = if hosts.len() > 1 { format!(" ({})", hosts.len()) } else { String::new() };
    format!("{}{count}", paint::bold(join(hosts, ", ")))
}

pub fn print(records: &[&Record]) {
    let answer = |record: &&Record| {
        let host = record.host.as_ref().map_or("-".into(), ToString::to_string);
        (host, (record.outcome.is_failure(), record.outcome.to_string(), describe(record)))
    };
    for ((has_failed, outcome, text), hosts) in fold(records.iter().map(answer)) {
        println!("{}  {}", heading(&hosts), paint::verdict(!has_failed, outcome));
        for line in text.lines() {
            // A tab lines columns up, and cannot steer a terminal.
            println!("  {}", join(line.split('\t').map(printable), "\t"));
        }
    }
}
