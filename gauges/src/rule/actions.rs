//! What a rule does when it fires, when its trouble is over, and when its budget is spent.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_jacket::{Scope, Template, Vocabulary};
use wvm_types::{Event, Name, Object, Problems, RunId, Short, Span, Time, is_default, text::hint};
use wvm_worklet::{Cause, Citation};

use super::Firing;
use crate::{Probe, Signal};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ActionsSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub dispatch: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub params: Object,
    #[serde(skip_serializing_if = "is_default")]
    pub emit: Option<Short<EmitSpec>>,
    #[serde(skip_serializing_if = "is_default")]
    pub notify: Option<Short<NotifySpec>>,
    #[serde(skip_serializing_if = "is_default")]
    pub focus: Option<Focus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EmitSpec {
    #[serde(rename = "type")]
    kind: String,
    #[serde(skip_serializing_if = "is_default")]
    data: Option<Value>,
}

impl From<String> for EmitSpec {
    fn from(kind: String) -> Self {
        Self { kind, data: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NotifySpec {
    endpoint: String,
    #[serde(default, skip_serializing_if = "is_default")]
    path: String,
    #[serde(skip_serializing_if = "is_default")]
    json: Option<Value>,
}

impl From<String> for NotifySpec {
    fn from(endpoint: String) -> Self {
        Self { endpoint, path: String::new(), json: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { probe = \"fine\", for = \"5m\" }")]
pub(super) struct Focus {
    probe: Name,
    #[serde(rename = "for")]
    lasts: Span,
}

/// A worklet that a rule launches. A notification is one too, so that it is granted, retried and recorded like any change.
#[derive(Debug)]
pub struct Launch {
    pub rule: Name,
    /// Which of the rule's launches it is. It is empty for its own `dispatch`.
    pub action: String,
    /// Where its table stands in the file.
    pub path: String,
    /// A file as `dispatch` names it, or else a manifest.
    pub worklet: Result<String, Value>,
    /// The parameters that the operator signs, and those that are filled from the event.
    pub fixed: Object,
    open: Vec<(String, Option<Template>)>,
}

impl Launch {
    /// The name of its charter in the gauge's deployment.
    pub fn template(&self) -> String {
        format!("{}/{}", self.rule, self.action)
    }

    pub fn open(&self) -> Vec<String> {
        self.open.iter().map(|(name, _)| name.clone()).collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Actions {
    /// `fired`, `recovered` or `exhausted`.
    occasion: &'static str,
    pub launches: Vec<Launch>,
    emit: Option<(String, Option<Template>)>,
    focus: Option<Focus>,
}

impl Actions {
    pub fn dispatches(&self) -> bool {
        self.launches.iter().any(|launch| launch.worklet.is_ok())
    }
}

impl ActionsSpec {
    pub fn compile(
        &self,
        (rule, occasion): (&Name, &'static str),
        (known, probes): (&Vocabulary, Option<&[Probe]>),
        path: &str,
        problems: &mut Problems,
    ) -> Actions {
        let at = |key: &str| format!("{path}/{key}");
        if self.dispatch.is_none() && self.emit.is_none() && self.notify.is_none() && self.focus.is_none() {
            problems.add(path, "say what to do, with `dispatch`, `emit`, `notify` or `focus`");
        } else if self.dispatch.is_none() && !self.params.is_empty() {
            problems.add(at("params"), "`params` are for the worklet of `dispatch`, and there is none");
        }
        let (mut fixed, mut open) = (Object::new(), Vec::new());
        for (name, value) in &self.params {
            let at = at(&format!("params/{name}"));
            match problems.take(&at, Template::parse(value, known)) {
                Some(template) if template.reads_only(&[]) => {
                    fixed.extend(
                        problems
                            .take(&at, template.expand(&Scope::at(Time::default())))
                            .map(|value| (name.clone(), value)),
                    );
                }
                template => open.push((name.clone(), template)),
            }
        }
        let launch = |action: &str, worklet, fixed, open| {
            let action = if occasion == "fired" { action.to_owned() } else { format!("{occasion}:{action}") };
            Launch { rule: rule.clone(), action, path: path.to_owned(), worklet, fixed, open }
        };
        let mut launches = Vec::from_iter(self.dispatch.clone().map(|file| launch("", Ok(file), fixed, open)));
        if let Some(Short(notify)) = &self.notify {
            let is_named = notify.endpoint.parse::<Name>().is_ok().then_some(());
            problems.take(
                at("notify"),
                is_named.ok_or(
                    "name an endpoint under [adapters.http.endpoints] in the hosts' files, where its URL stays secret",
                ),
            );
            let body =
                notify.json.as_ref().and_then(|json| problems.take(at("notify/json"), Template::parse(json, known)));
            launches.extend(
                is_named.map(|()| launch("notify", Err(notify.manifest()), Object::new(), vec![(BODY.into(), body)])),
            );
        }
        let emit = self.emit.as_ref().map(|Short(EmitSpec { kind, data })| {
            problems.take(at("emit"), Event::check_foreign_type(kind));
            if kind.contains("${") {
                problems.add(at("emit"), "an event's type is fixed: put what varies in its `data`");
            }
            (kind.clone(), data.as_ref().and_then(|data| problems.take(at("emit/data"), Template::parse(data, known))))
        });
        problems.take(at("focus"), self.focus.iter().try_for_each(|focus| focus.check(probes)));
        Actions { occasion, launches, emit, focus: self.focus.clone() }
    }
}

const BODY: &str = "body";
const SHADOW: &str = "wvm.rule.shadow";

impl NotifySpec {
    fn manifest(&self) -> Value {
        let with = json!({"path": self.path.replace("${", "$${"), "body": "${ params.body }", "headers": {"content-type": "application/json"}});
        let jacket = json!({"retry": {"attempts": 30, "backoff": "10s"}, "idempotent": true});
        let step =
            json!({"id": "post", "call": format!("http.post:{}", self.endpoint), "with": with, "jacket": jacket});
        json!({"name": "notify", "params": {BODY: {"type": "string"}}, "step": [step]})
    }
}

impl Focus {
    /// There are no `probes` on the hub.
    fn check(&self, probes: Option<&[Probe]>) -> Result<(), String> {
        let probes = probes.ok_or("`focus` is for the probes of the rule's own host, and this rule runs on the hub")?;
        match probes.iter().find(|probe| probe.id == self.probe) {
            Some(probe) if probe.is_active => Err(format!("probe {} is always on: give it `active = false`", probe.id)),
            Some(_) => Ok(()),
            None => {
                Err(format!("there is no such probe: {}", hint(self.probe.as_str(), probes.iter().map(|it| &it.id))))
            }
        }
    }
}

impl Firing<'_> {
    /// Gives the run that `dispatch` launched. It fails only if it has done nothing; a later failure is noted.
    pub(super) fn perform(&mut self, actions: &Actions, signal: &Signal) -> Result<Option<RunId>, String> {
        let (now, key) = (self.host.now(), json!(self.name));
        let scope = signal.scope(now).with("key", &key);
        let (occasion, gauge, rule) = (actions.occasion, self.gauge, &self.rule.id);
        let text = format!("Rule {rule} of gauge {gauge} {occasion} for {} on {}", self.name, self.me);
        let usual =
            json!({"text": text, "gauge": gauge, "rule": rule, "occasion": occasion, "key": key, "host": self.me});
        let fill = |template: &Option<Template>| template.as_ref().map_or(Ok(usual.clone()), |it| it.expand(&scope));
        let (mut run, mut results, mut planned) = (None, Vec::new(), Vec::new());
        for launch in &actions.launches {
            let param = |(name, template): &(String, Option<Template>)| {
                fill(template)
                    .map(|value| (name.clone(), if launch.worklet.is_ok() { value } else { value.to_string().into() }))
            };
            let result = launch.open.iter().map(param).collect::<Result<Object, String>>().and_then(|params| {
                if self.rule.is_shadow {
                    let params: Object = launch.fixed.clone().into_iter().chain(params).collect();
                    planned.push(json!({"dispatch": launch.worklet.as_deref().unwrap_or("notify"), "params": params}));
                } else {
                    let launched = self.host.launch(gauge, launch, cause(self.name, signal, params)?)?;
                    *if launch.worklet.is_ok() { &mut run } else { &mut self.key.last_notice } = Some(launched);
                }
                Ok(())
            });
            results.push(if results.is_empty() { Ok(result?) } else { result });
        }
        if let Some((kind, data)) = &actions.emit {
            let result = fill(data).and_then(|data| {
                planned.push(json!({"emit": kind, "data": data}));
                if self.rule.is_shadow { Ok(()) } else { self.raise(kind, data, signal) }
            });
            results.push(if results.is_empty() { Ok(result?) } else { result });
        }
        match &actions.focus {
            Some(Focus { probe, .. }) if self.rule.is_shadow => planned.push(json!({"focus": probe})),
            Some(Focus { probe, lasts }) => drop(self.whole.focus.insert(probe.clone(), now + *lasts)),
            None => {}
        }
        if self.rule.is_shadow {
            self.announce(SHADOW, json!({"occasion": occasion, "actions": planned}), signal);
        }
        self.notes.problem = results.into_iter().find_map(Result::err);
        Ok(run)
    }

    fn raise(&mut self, kind: &str, data: Value, signal: &Signal) -> Result<(), String> {
        let source = self.rule.source(self.gauge);
        let event = Event::new(kind, source, String::new(), self.host.now(), self.me.clone(), data);
        self.host.raise(self.gauge, event.in_chain(signal.chain().saturating_add(1)))
    }

    /// Raises an event about the rule. One that led to another could go round for ever, so it does not.
    pub(super) fn announce(&mut self, kind: &str, mut data: Value, signal: &Signal) {
        if !signal.kind().starts_with("wvm.rule.") || kind == SHADOW && signal.kind() != SHADOW {
            (data["gauge"], data["rule"], data["key"]) = (json!(self.gauge), json!(self.rule.id), json!(self.name));
            self.notes.problem = self.raise(kind, data, signal).err().or(self.notes.problem.take());
        }
    }
}

fn cause(key: &str, signal: &Signal, params: Object) -> Result<Cause, String> {
    let matched = signal.matched.iter().filter_map(|matched| matched.as_array()).flatten();
    let events = matched.filter_map(|event| Citation::deserialize(event).ok()).collect();
    let event = Event::deserialize(&*signal.event).map_err(|why| why.to_string())?;
    Ok(Cause { key: key.to_owned(), event, events, params })
}
