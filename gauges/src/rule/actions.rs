//! What a rule does when it fires, when its trouble is over, and when its budget is spent.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_incidents::{IncidentId, lifecycle};
use wvm_jacket::{Scope, Template, Vocabulary};
use wvm_types::{Event, Name, Object, Problems, Short, Span, Time, is_default, text::hint};
use wvm_worklet::{Cause, Citation};

use super::{
    Act, Firing, Occasion,
    notice::{BODY, Circumstances, Notice, NotifySpec},
};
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
    notice: Option<Notice>,
}

impl Launch {
    /// The occasion of the notice that a run with this `action` in its bounds posts. It is `None` for any other run.
    pub fn notice_for(action: &str) -> Option<Occasion> {
        let is_it = |occasion: &Occasion| action.strip_prefix(occasion.word()).is_some();
        let occasion = [Occasion::Recovered, Occasion::Exhausted].into_iter().find(is_it).unwrap_or_default();
        action.ends_with(NOTIFY).then_some(occasion)
    }

    /// The name of its charter in the gauge's deployment.
    pub fn template(&self) -> String {
        format!("{}/{}", self.rule, self.action)
    }

    pub fn open(&self) -> Vec<String> {
        self.open.iter().map(|(name, _)| name.clone()).collect()
    }

    /// Whether this parameter is filled from the host that the event came from.
    pub fn reads_event_host(&self, param: &str) -> bool {
        let mut templates = self.open.iter().filter(|(name, _)| name == param).flat_map(|(_, template)| template);
        templates.any(|template| template.reads_path(&["event", "host"]))
    }
}

#[derive(Debug, Default)]
pub(super) struct Actions {
    pub occasion: Occasion,
    pub launches: Vec<Launch>,
    emit: Option<(String, Option<Template>)>,
    focus: Option<Focus>,
}

impl Actions {
    pub fn notifies(&self) -> bool {
        self.launches.iter().any(|launch| launch.notice.is_some())
    }

    pub fn dispatches(&self) -> bool {
        self.launches.iter().any(|launch| launch.worklet.is_ok())
    }
}

impl ActionsSpec {
    pub fn compile(
        &self,
        (rule, occasion): (&Name, Occasion),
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
            let action =
                if occasion == Occasion::Fired { action.to_owned() } else { format!("{}:{action}", occasion.word()) };
            Launch { rule: rule.clone(), action, path: path.to_owned(), worklet, fixed, open, notice: None }
        };
        let mut launches = Vec::from_iter(self.dispatch.clone().map(|file| launch("", Ok(file), fixed, open)));
        let notice = self.notify.as_ref().and_then(|Short(notify)| notify.compile(known, &at("notify"), problems));
        launches.extend(notice.map(|(manifest, notice)| Launch {
            notice: Some(notice),
            ..launch(NOTIFY, Err(manifest), Object::new(), vec![(BODY.into(), None)])
        }));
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

const NOTIFY: &str = "notify";
const SHADOW: &str = "wvm.rule.shadow";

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
    /// It fails only if it has done nothing. A later failure is noted.
    pub(super) fn perform(&mut self, actions: &Actions, signal: &Signal) -> Result<Act, String> {
        let mut act = Act { occasion: actions.occasion, ..Act::default() };
        let mut results = Vec::new();
        let mut planned = Vec::new();
        for launch in &actions.launches {
            let result = self.launch(launch, signal, &mut act).map(|plan| planned.push(plan));
            results.push(if results.is_empty() { Ok(result?) } else { result });
        }
        if let Some((kind, data)) = &actions.emit {
            let key = json!(self.name);
            let data = match data {
                Some(data) => data.expand(&signal.scope(self.host.now()).with("key", &key)),
                None => Ok(self.usual_body(actions.occasion)),
            };
            let result = data.and_then(|data| {
                planned.push(json!({"emit": kind, "data": data}));
                if self.rule.is_shadow { Ok(()) } else { self.raise(kind, data, signal) }
            });
            act.others.extend(result.is_ok().then(|| format!("raised the event {kind}")));
            results.push(if results.is_empty() { Ok(result?) } else { result });
        }
        if let Some(Focus { probe, lasts }) = &actions.focus {
            planned.push(json!({"focus": probe}));
            act.others.push(format!("turned the probe {probe} on for {lasts}"));
            if !self.rule.is_shadow {
                self.whole.focus.insert(probe.clone(), self.host.now() + *lasts);
            }
        }
        if self.rule.is_shadow {
            self.announce(SHADOW, json!({"occasion": actions.occasion.word(), "actions": planned}), signal);
        }
        self.notes.problem = results.into_iter().find_map(Result::err);
        act.others.extend(self.notes.problem.iter().map(|why| format!("could not do the rest: {why}")));
        Ok(act)
    }

    /// Takes only the `notify` of these actions.
    pub(super) fn notify_again(&mut self, actions: &Actions, signal: &Signal) -> Result<Act, String> {
        let mut act = Act { occasion: actions.occasion, ..Act::default() };
        for launch in actions.launches.iter().filter(|launch| launch.notice.is_some()) {
            self.launch(launch, signal, &mut act)?;
        }
        Ok(act)
    }

    /// The data of an `emit` and the body of a `notify`, unless the rule gives its own.
    fn usual_body(&self, occasion: Occasion) -> Value {
        let (occasion, gauge, rule) = (occasion.word(), self.gauge, &self.rule.id);
        let text = format!("Rule {rule} of gauge {gauge} {occasion} for {} on {}", self.name, self.me);
        json!({"text": text, "gauge": gauge, "rule": rule, "occasion": occasion, "key": self.name, "host": self.me})
    }

    /// Launches a worklet and adds that to `act`. It gives what a rule in shadow says in its place.
    fn launch(&mut self, launch: &Launch, signal: &Signal, act: &mut Act) -> Result<Value, String> {
        let case = self.case(signal);
        let incident = self.host.incident(case, act.occasion);
        let key = json!(self.name);
        let scope = signal.scope(self.host.now()).with("key", &key);
        let mut params = Object::new();
        if let Some(notice) = &launch.notice {
            let usual = &self.usual_body(act.occasion);
            let circumstances = Circumstances { case, occasion: act.occasion, incident, scope: &scope, usual };
            params.insert(BODY.into(), notice.body(&circumstances, self.host)?.to_string().into());
        }
        for (name, template) in launch.open.iter().filter_map(|(name, template)| Some((name, template.as_ref()?))) {
            params.insert(name.clone(), template.expand(&scope)?);
        }

        let worklet = launch.worklet.as_deref().unwrap_or(NOTIFY);
        if self.rule.is_shadow {
            let params: Object = launch.fixed.clone().into_iter().chain(params).collect();
            act.others.push(match launch.notice {
                Some(_) => "sent a notice".into(),
                None => format!("dispatched {worklet} with {}", json!(params)),
            });
            return Ok(json!({"dispatch": worklet, "params": params}));
        }
        let run = self.host.launch(self.gauge, launch, cause(self.name, signal, params, incident)?)?;
        if launch.notice.is_some() {
            act.notice = Some(run);
            self.key.last_notice = Some(run);
        } else {
            act.run = Some(run);
        }
        Ok(Value::Null)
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

fn cause(key: &str, signal: &Signal, params: Object, incident: Option<IncidentId>) -> Result<Cause, String> {
    let matched = signal.matched.iter().filter_map(|matched| matched.as_array()).flatten();
    let events = matched.filter_map(|event| Citation::deserialize(event).ok()).collect();
    let mut event = Event::deserialize(&*signal.event).map_err(|why| why.to_string())?;
    // Whichever host ends the run learns from this where to say so. A sender must not choose that.
    event.attributes.remove(lifecycle::INCIDENT);
    event.attributes.extend(incident.map(|id| (lifecycle::INCIDENT.into(), json!(id))));
    Ok(Cause { key: key.to_owned(), event, events, params })
}
