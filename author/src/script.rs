//! `wvm test`: the files in a worklet's `tests` folder, and whether a rehearsal met them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_adapters::catalogue;
use wvm_types::{Capability, Effect, Labels, Name, Object, Problems, Several, Span, Time, text::clip};
use wvm_worklet::{Report, Status};

use crate::files;
use crate::{GAUGE_FILE, Own, Worklet, local, rehearsal::rehearse, replay::replay};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Script {
    version: Option<u32>,
    #[serde(default)]
    pub params: Object,
    /// The fleet, with each host's labels.
    #[serde(default)]
    pub hosts: BTreeMap<Name, Labels>,
    pub origin: Option<Name>,
    #[serde(default)]
    pub down: Vec<Name>,
    /// The worklets that each host wants to see.
    #[serde(default)]
    pub interest: BTreeMap<Name, Several<Name>>,
    /// The hosts that each name or query finds.
    #[serde(default)]
    pub names: BTreeMap<String, Several<Name>>,
    /// The value of `host` in conditions, besides the name and the labels.
    #[serde(default)]
    pub facts: Object,
    #[serde(default)]
    pub answer: Vec<Answer>,
    /// The time of the launch, if not the present.
    pub start: Option<Time>,
    #[serde(default)]
    pub event: Vec<Cue>,
    /// What people say to each step that waits for them. Nobody answers one that is not here.
    #[serde(default)]
    pub approval: BTreeMap<String, Reply>,
    expect: Expect,
}

/// The first that fits a call, and is not used up, answers it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    pub call: Capability,
    pub host: Option<Name>,
    pub with: Option<Value>,
    pub times: Option<u32>,
    pub effect: Option<Effect>,
    pub gives: Option<Value>,
    pub fails: Option<String>,
    pub denies: Option<String>,
}

/// An event that arises `after` the launch, on one host or on all.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cue {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub data: Value,
    pub host: Option<Name>,
    #[serde(default)]
    pub after: Span,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reply {
    pub denies: Option<String>,
    pub input: Object,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expect {
    status: Status,
    /// Part of the run's error.
    error: Option<String>,
    state: Option<Value>,
    /// What a program returns.
    output: Option<Value>,
    trail: Option<Value>,
    remains_changed: Option<Value>,
    events: Option<Value>,
}

#[derive(Serialize)]
pub struct Verdict {
    pub file: PathBuf,
    /// Empty if it passed.
    pub failures: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Report>,
    /// What a gauge did.
    #[serde(skip_serializing_if = "Value::is_null")]
    pub replay: Value,
}

impl Script {
    fn check(mut self, worklet: &Worklet) -> Result<Self, Problems> {
        let mut problems = Problems::default();
        problems.check_version(self.version);
        self.params = problems.take("params", worklet.plan.bind(&self.params)).unwrap_or_default();
        if self.hosts.is_empty() {
            self.hosts.extend("host-1".parse().map(|name| (name, Labels::new())));
        }
        let mut named: Vec<(String, &Name)> = self.origin.iter().map(|host| ("origin".into(), host)).collect();
        named.extend(self.down.iter().map(|host| ("down".into(), host)));
        named.extend(self.interest.keys().map(|host| (format!("interest/{host}"), host)));
        named.extend(
            self.event
                .iter()
                .enumerate()
                .filter_map(|(index, it)| Some((format!("event/{index}/host"), it.host.as_ref()?))),
        );
        for (index, answer) in self.answer.iter().enumerate() {
            problems.take(format!("answer/{index}/call"), catalogue::check(answer.call.as_pattern()));
            named.extend(answer.host.iter().map(|host| (format!("answer/{index}/host"), host)));
            if [answer.gives.is_some(), answer.fails.is_some(), answer.denies.is_some()]
                .iter()
                .filter(|it| **it)
                .count()
                > 1
            {
                problems.add(format!("answer/{index}/call"), "give only one of `gives`, `fails` and `denies`");
            }
        }
        let steps = worklet.plan.family_steps();
        let children = steps.iter().flat_map(|step| &step.children);
        let has_a_program = worklet.plan.is_program() || children.into_iter().any(|child| child.plan.is_program());
        for (id, reply) in &self.approval {
            match steps.iter().filter(|step| step.id == *id).find_map(|step| step.approval.as_ref()) {
                // Only running a route function shows which approvals it asks for.
                None if has_a_program => {}
                None => problems.add(format!("approval/{id}"), format!("no step called `{id}` waits for approval")),
                Some(asked) if reply.denies.is_none() => {
                    drop(problems.take(format!("approval/{id}/input"), asked.input.bind(&reply.input, &[])))
                }
                Some(_) => {}
            }
        }
        for (path, host) in named.into_iter().filter(|(_, host)| !self.hosts.contains_key(*host)) {
            problems.add(path, format!("{host} is not under [hosts]"));
        }
        problems.finish(self)
    }
}

pub async fn run_tests(path: &Path) -> Result<Vec<Verdict>> {
    let one = path.is_file() && std::path::absolute(files::folder_of(path))?.ends_with("tests");
    let subject = if one { files::folder_of(path).join("..") } else { path.to_owned() };
    ensure!(subject.exists(), "there is no {}", subject.display());
    let dir = if subject.is_dir() { &subject } else { files::folder_of(&subject) }.join("tests");
    let mut scripts: Vec<PathBuf> =
        std::fs::read_dir(&dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    scripts.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    scripts.sort();
    if one {
        scripts = vec![path.to_owned()];
    }
    ensure!(!scripts.is_empty(), "{} has no .toml file: `wvm new` makes an example of one", dir.display());
    let sandbox = local::sandbox()?;
    let mut verdicts = Vec::new();
    let mut loaded = None;
    for file in scripts {
        if files::source(&file)?.load(|table: toml::Table| Ok(table.contains_key("replay")))? {
            verdicts.push(Box::pin(replay(file, &sandbox)).await?);
            continue;
        }
        let worklet = match &mut loaded {
            Some(worklet) => worklet,
            none => none.insert(Worklet::load(
                if subject.ends_with(GAUGE_FILE) { files::folder_of(&subject) } else { &subject },
                Own::Build,
            )?),
        };
        let script = Arc::new(files::source(&file)?.load(|script: Script| script.check(worklet))?);
        let rehearsal =
            rehearse(worklet, script.clone(), &sandbox).await.map_err(|why| why.context(file.display().to_string()))?;
        let (run, expect, mut failures) = (rehearsal.report, &script.expect, rehearsal.surprises);
        for (path, expected, found) in [
            ("status", &Some(json!(expect.status)), json!(run.status)),
            ("state", &expect.state, run.state.clone()),
            ("output", &expect.output, run.output.clone()),
            ("trail", &expect.trail, json!(run.trail)),
            ("remains_changed", &expect.remains_changed, json!(run.remains_changed)),
            ("events", &expect.events, json!(rehearsal.events)),
        ] {
            failures.extend(expected.as_ref().and_then(|expected| mismatch(path, expected, &found)));
        }
        if let Some(part) =
            expect.error.as_ref().filter(|part| !run.error.as_ref().is_some_and(|error| error.contains(*part)))
        {
            failures.push(format!("error: expected it to contain {part:?}, found {}", json!(run.error)));
        }
        verdicts.push(Verdict { file, failures, run: Some(run), replay: Value::Null });
    }
    Ok(verdicts)
}

/// The first place where `found` is not as `expected`. A table need only have the keys that are expected of it.
pub fn mismatch(path: &str, expected: &Value, found: &Value) -> Option<String> {
    match (expected, found) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().find_map(|(key, field)| mismatch(&format!("{path}.{key}"), field, &found[key]))
        }
        (Value::Array(items), Value::Array(others)) if items.len() != others.len() => {
            Some(format!("{path}: expected {} items, found {}", items.len(), others.len()))
        }
        (Value::Array(items), Value::Array(others)) => items
            .iter()
            .zip(others)
            .enumerate()
            .find_map(|(index, (item, other))| mismatch(&format!("{path}[{index}]"), item, other)),
        (Value::String(a), Value::String(b))
            if path.ends_with(".at") && a.parse::<Span>().is_ok_and(|a| b.parse() == Ok(a)) =>
        {
            None
        }
        _ if expected == found || expected.is_number() && expected.as_f64() == found.as_f64() => None,
        _ => Some(format!("{path}: expected {expected}, found {}", clip(&found.to_string(), 400))),
    }
}
