//! The steps of a route function in a test: where each goes, and when it has failed.

use std::cell::RefCell;

use serde_json::{Map, Value, json};

use super::{Call, Fleet};
use crate::{bindings::exports::wvm::junction::guest::Input, entry, program::declare::keys_of};

thread_local! {
    static WALK: RefCell<Option<Walk>> = const { RefCell::new(None) };
}

/// The run of the test that is on this thread.
#[derive(Default)]
pub(super) struct Walk {
    pub fleet: Fleet,
    /// The place in the fleet of the host whose junction is running.
    pub here: usize,
    /// The clock starts at the beginning of 1970, and only sleeping moves it.
    pub now: i64,
    state: Option<String>,
    changes: Vec<Change>,
    pub trail: Vec<String>,
    pub calls: Vec<Call>,
    pub logs: Vec<String>,
    pub events: Vec<(String, Value)>,
}

/// A visit that made a call, and whose step has an undo.
struct Change {
    instruction: Value,
    host: usize,
    output: Value,
}

impl Walk {
    pub fn begin(fleet: Fleet) {
        WALK.set(Some(Self { fleet, ..Self::default() }));
    }

    pub fn end() -> Self {
        WALK.take().expect("the run has begun")
    }

    pub fn with<T>(act: impl FnOnce(&mut Self) -> T) -> T {
        WALK.with_borrow_mut(|walk| act(walk.as_mut().expect("outside a sandbox, this takes `wvm::testing::Fleet`")))
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A count or a percentage of `total`, if it is given.
fn portion(given: &Value, total: usize) -> Option<usize> {
    let percent = text(given).strip_suffix('%').and_then(|percent| percent.trim().parse::<usize>().ok());
    given.as_u64().map(|count| count as usize).or(percent.map(|percent| total * percent / 100))
}

/// Notes a visit, and gives it as a route function is told of it.
fn note(step: &str, host: Option<&str>, outcome: &str, ended: Result<Value, String>) -> Value {
    let outcome = if ended.is_ok() { "ok" } else { outcome };
    Walk::with(|walk| walk.trail.push(format!("{step}@{} {outcome}", host.unwrap_or("-"))));
    json!({"host": host, "outcome": outcome, "output": ended.as_ref().ok(), "error": ended.as_ref().err()})
}

/// What the test says of an approval or a child.
fn scripted(step: &str) -> Result<Value, String> {
    let found = Walk::with(|walk| walk.fleet.steps.iter().find(|(name, _)| name == step).cloned());
    found.unwrap_or_else(|| panic!("the test does not say how `{step}` ends: use `approve`, `child` or `refuse`")).1
}

/// Makes a step, and gives how it ended.
pub(super) fn step(instruction: &Value) -> Value {
    let Some(instruction) = instruction.get("visit") else {
        let step = text(&instruction["approve"]["step"]);
        let decided = note(step, None, "denied", scripted(step));
        return json!({"visits": [decided], "failure": (decided["outcome"] != "ok").then_some(&decided), "unvisited": []});
    };
    let mut hosts = choose(instruction);
    if hosts.is_empty() {
        let failure = note(text(&instruction["step"]), None, "unreachable", Err("no host matches".into()));
        return json!({"visits": [failure], "failure": failure, "unvisited": []});
    }
    let total = hosts.len();
    let enough = match &instruction["join"]["need"] {
        need if need == "any" => Some(1),
        need if need == "quorum" => Some(total / 2 + 1),
        need => portion(need, total),
    };
    let spare = enough.map(|enough| total.saturating_sub(enough));
    let spare = spare.or(portion(&instruction["max_failures"], total)).unwrap_or(0);
    let batch = if instruction["visit"] == "all" { portion(&instruction["batch"], total).unwrap_or(total) } else { 1 };
    let mut canary = portion(&instruction["canary"], total);
    let (mut visits, mut failure) = (Vec::<Value>::new(), None);
    while !hosts.is_empty() && failure.is_none() {
        let allowed = if canary.is_some() { 0 } else { spare };
        let size = canary.take().unwrap_or(batch).clamp(1, hosts.len());
        visits.extend(hosts.drain(..size).map(|host| visit(instruction, &host)));
        failure = visits.iter().filter(|visit| visit["outcome"] != "ok").nth(allowed).cloned();
        if enough.is_some_and(|enough| visits.iter().filter(|visit| visit["outcome"] == "ok").count() >= enough) {
            break;
        }
    }
    json!({"visits": visits, "failure": failure, "unvisited": hosts})
}

fn is_within(step: &Value, host: &super::Member) -> bool {
    keys_of(text(&step["step"])).is_none_or(|keys| host.matches(keys["within"].as_str().unwrap_or("*")))
}

/// The hosts of a step, in the order of their list or else of the fleet.
fn choose(instruction: &Value) -> Vec<String> {
    Walk::with(|walk| {
        let mut hosts = match &instruction["on"] {
            Value::Array(names) => Vec::from_iter(names.iter().map(|name| text(name).to_owned())),
            labels => {
                let found = walk.fleet.hosts.iter().filter(|it| it.matches(text(labels)) && is_within(instruction, it));
                found.map(|host| host.name.clone()).collect()
            }
        };
        if instruction["visit"] == "one" {
            hosts.sort_by_key(|name| walk.fleet.hosts.iter().all(|host| host.name != *name || host.is_down));
            hosts.truncate(1);
        }
        hosts
    })
}

fn visit(instruction: &Value, host: &str) -> Value {
    let step = text(&instruction["step"]);
    let place = Walk::with(|walk| walk.fleet.hosts.iter().position(|it| it.name == host && !it.is_down));
    let Some(place) = place else { return note(step, Some(host), "unreachable", Err("it cannot be reached".into())) };
    if !Walk::with(|walk| [instruction, &instruction["undo"]].iter().all(|it| is_within(it, &walk.fleet.hosts[place])))
    {
        return note(step, Some(host), "denied", Err("the host is not within the junction's range".into()));
    }
    if keys_of(step).is_none() {
        return note(step, Some(host), "failed", scripted(step));
    }
    let calls = Walk::with(|walk| walk.calls.len());
    let ended = run_junction(instruction, place, &Value::Null);
    let output = ended.as_ref().map_or_else(|error| error.output().clone(), Value::clone);
    Walk::with(|walk| {
        if walk.calls.len() > calls && instruction.get("undo").is_some() {
            walk.changes.push(Change { instruction: instruction.clone(), host: place, output: output.clone() });
        }
    });
    let mut visit = note(step, Some(host), "failed", ended.map_err(|error| error.to_string()));
    visit["output"] = output;
    visit
}

fn run_junction(instruction: &Value, host: usize, undone_output: &Value) -> crate::Result<Value> {
    let input = Walk::with(|walk| {
        walk.here = host;
        let host = &walk.fleet.hosts[host];
        let labels = Map::from_iter(host.labels.iter().map(|(key, value)| (key.clone(), value.as_str().into())));
        let context = json!({
            "run": "test", "step": instruction["step"], "attempt": 1, "host": host.name, "labels": labels,
            "dry_run": false, "undone_output": undone_output,
        });
        Input {
            junction: text(&instruction["step"]).into(),
            args: instruction.get("with").map_or("{}".into(), Value::to_string),
            state: walk.state.clone().unwrap_or("{}".into()),
            context: context.to_string(),
        }
    });
    let success = entry::run(&input)?;
    Walk::with(|walk| walk.state = success.state.or(walk.state.take()));
    Ok(serde_json::from_str(&success.output)?)
}

/// Undoes the changes, the latest first.
pub(super) fn undo() {
    while let Some(Change { instruction, host, output }) = Walk::with(|walk| walk.changes.pop()) {
        let outcome = if run_junction(&instruction["undo"], host, &output).is_ok() { "undone" } else { "undo-failed" };
        Walk::with(|walk| {
            walk.trail.push(format!("{}@{} {outcome}", text(&instruction["step"]), walk.fleet.hosts[host].name));
        });
    }
}
