//! A rule's `notify`: the worklet that posts a notice, and the notice's body for each kind of receiver.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_incidents::IncidentId;
use wvm_jacket::{Scope, Template, Vocabulary};
use wvm_types::{
    Digest, Name, Problems, Span, Time, is_default,
    text::{clip, join},
    to_json,
};

use super::{Case, Occasion};
use crate::Host;

/// The one parameter of the worklet.
pub(super) const BODY: &str = "body";
/// PagerDuty takes a summary of up to 1,024 characters. The other receivers take more.
const TEXT_BYTES: usize = 1000;
/// Alertmanager resolves an alert that is not sent again after its `resolve_timeout`, unless the alert has an end of its own.
const ALERT_LASTS: Span = Span::days(30);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NotifySpec {
    endpoint: String,
    #[serde(default, skip_serializing_if = "is_default")]
    path: String,
    #[serde(skip_serializing_if = "is_default")]
    json: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub format: Option<Format>,
    #[serde(skip_serializing_if = "is_default")]
    text: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    severity: Option<Severity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Format {
    Slack,
    PagerDuty,
    Alertmanager,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Severity {
    #[default]
    Critical,
    Error,
    Warning,
    Info,
}

impl From<String> for NotifySpec {
    fn from(endpoint: String) -> Self {
        Self { endpoint, ..Self::default() }
    }
}

/// How the body of a notice is made.
#[derive(Debug)]
pub(super) struct Notice {
    json: Option<Template>,
    format: Option<Format>,
    text: Option<Template>,
    severity: Severity,
}

impl NotifySpec {
    pub fn without_text(self) -> Self {
        Self { text: None, ..self }
    }

    /// Gives the manifest of the worklet too.
    pub fn compile(&self, known: &Vocabulary, path: &str, problems: &mut Problems) -> Option<(Value, Notice)> {
        let at = |key: &str| format!("{path}/{key}");
        let has_severity = matches!(self.format, Some(Format::PagerDuty | Format::Alertmanager));
        problems.add_if([
            (
                self.json.is_some() && (self.format.is_some() || self.text.is_some()),
                at("json"),
                "`json` is the whole body, so it takes no `format` or `text`",
            ),
            (
                self.severity.is_some() && !has_severity,
                at("severity"),
                "`severity` is for the formats \"pagerduty\" and \"alertmanager\"",
            ),
        ]);
        let mut template = |key: &str, value: Option<Value>| problems.take(at(key), Template::parse(&value?, known));
        let notice = Notice {
            json: template("json", self.json.clone()),
            text: template("text", self.text.clone().map(Value::from)),
            format: self.format,
            severity: self.severity.unwrap_or_default(),
        };
        let fix = "name an endpoint under [adapters.http.endpoints] in the hosts' files, where its URL stays secret";
        problems.take(path, self.endpoint.parse::<Name>().map_err(|_| fix))?;
        Some((self.manifest(), notice))
    }

    fn manifest(&self) -> Value {
        let headers = json!({"content-type": "application/json"});
        let with = json!({"path": self.path.replace("${", "$${"), "body": "${ params.body }", "headers": headers});
        let retry = match self.format {
            None => json!({"attempts": 30, "backoff": "10s"}),
            // These receivers refuse a request for good with any other 4xx, and may throttle a sender for minutes.
            Some(_) => {
                let may_pass = "output.status == null || output.status in [408, 429] || output.status >= 500";
                json!({"attempts": 200, "backoff": "10s", "if": may_pass})
            }
        };
        let jacket = json!({"retry": retry, "idempotent": true});
        let step =
            json!({"id": "post", "call": format!("http.post:{}", self.endpoint), "with": with, "jacket": jacket});
        json!({"name": "notify", "params": {BODY: {"type": "string"}}, "step": [step]})
    }
}

/// What a notice is sent for.
pub(super) struct Circumstances<'a> {
    pub case: Case<'a>,
    pub occasion: Occasion,
    pub incident: Option<IncidentId>,
    pub scope: &'a Scope<'a>,
    /// The body of a notice that has no `json` and no `format`.
    pub usual: &'a Value,
}

/// What every format is made from.
struct Message {
    text: String,
    command: Option<String>,
    hosts: Vec<Name>,
    /// It is the same for a notice, any repeat of it and its resolution.
    dedup_key: String,
    is_resolved: bool,
    /// Whether a resolution is to follow.
    will_resolve: bool,
    time: Time,
}

impl Notice {
    pub fn body(&self, circumstances: &Circumstances<'_>, host: &dyn Host) -> Result<Value, String> {
        if let Some(json) = &self.json {
            return json.expand(circumstances.scope);
        }
        let mut body = circumstances.usual.clone();
        if self.format.is_none() && self.text.is_none() && !circumstances.case.signal.is_lifecycle() {
            return Ok(body);
        }
        let mut message = circumstances.message(host);
        if let Some(text) = &self.text {
            let text = text.expand(circumstances.scope)?;
            message.text = text.as_str().map_or_else(|| text.to_string(), str::to_owned);
        }
        Ok(match self.format {
            Some(Format::Slack) => message.for_slack(),
            Some(Format::PagerDuty) => message.for_pagerduty(circumstances, self.severity),
            Some(Format::Alertmanager) => message.for_alertmanager(circumstances, self.severity),
            None => {
                body["text"] = message.with_command().into();
                body["command"] = json!(message.command);
                body["dedup_key"] = message.dedup_key.into();
                body["type"] = circumstances.case.signal.kind().into();
                body["incident"] = circumstances
                    .incident
                    .map_or_else(|| circumstances.case.data()["incident"].clone(), |id| json!(id));
                body["hosts"] = json!(message.hosts);
                body
            }
        })
    }
}

impl Circumstances<'_> {
    fn message(&self, host: &dyn Host) -> Message {
        let Case { gauge, rule, signal, .. } = self.case;
        let is_recovery = self.occasion == Occasion::Recovered;
        let will_resolve = self.occasion == Occasion::Fired && rule.notifies_of_recovery();
        if signal.is_lifecycle() {
            let data = self.case.data();
            let state = signal.begins().or(signal.ends()).unwrap_or(signal.id());
            let is_resolved = signal.ends().is_some();
            return Message {
                text: data["text"].as_str().unwrap_or(signal.kind()).into(),
                command: data["command"].as_str().filter(|_| !is_resolved).map(str::to_owned),
                hosts: Deserialize::deserialize(&data["hosts"]).unwrap_or_default(),
                dedup_key: format!("wvm/{state}"),
                is_resolved,
                will_resolve: will_resolve && signal.begins().is_some(),
                time: host.now(),
            };
        }
        let heading = self.case.heading(host);
        let is_escalation = self.occasion == Occasion::Exhausted;
        let key = Digest::of(&to_json(&(self.case.host, self.case.key, is_escalation)));
        Message {
            text: match self.occasion {
                Occasion::Fired => heading.summary,
                Occasion::Recovered => format!("Recovered: {}", heading.summary),
                Occasion::Exhausted => format!("Out of budget: {}", heading.summary),
            },
            command: self.incident.filter(|_| !is_recovery).map(|id| format!("wvm incidents show {id}")),
            hosts: heading.hosts,
            dedup_key: format!("wvm/{gauge}/{}/{}", rule.id, key.short()),
            is_resolved: is_recovery,
            will_resolve,
            time: host.now(),
        }
    }
}

impl Message {
    /// The text is cut before the command is.
    fn with_command(&self) -> String {
        let command = self.command.as_ref().map(|command| format!(". Run: {command}")).unwrap_or_default();
        let text = if command.is_empty() { &self.text } else { self.text.trim_end_matches(['.', '?', '!']) };
        clip(text, TEXT_BYTES.saturating_sub(command.len())) + &command
    }

    /// Slack reads `&`, `<` and `>` as the start of a mention or a link, even where `mrkdwn` is off.
    fn for_slack(&self) -> Value {
        let text = self.with_command().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false})
    }

    /// The host's endpoint adds the `routing_key`, which is a secret.
    fn for_pagerduty(&self, Circumstances { case, incident, .. }: &Circumstances<'_>, severity: Severity) -> Value {
        if self.is_resolved {
            return json!({"event_action": "resolve", "dedup_key": self.dedup_key});
        }
        let payload = json!({
            "summary": self.with_command(),
            "source": self.hosts.first().unwrap_or(case.gauge),
            "severity": severity,
            "timestamp": self.time,
            "custom_details": {"command": self.command, "hosts": self.hosts, "incident": incident},
        });
        json!({"event_action": "trigger", "dedup_key": self.dedup_key, "client": "wvm", "payload": payload})
    }

    /// The labels are the alert's identity, so they have nothing that could change before it is resolved.
    fn for_alertmanager(&self, Circumstances { case, incident, .. }: &Circumstances<'_>, severity: Severity) -> Value {
        let alertname = format!("{}/{}", case.gauge, case.rule.id);
        let mut alert = json!({
            "labels": {"alertname": alertname, "severity": severity, "wvm_key": self.dedup_key},
            "annotations": {
                "summary": clip(&self.text, TEXT_BYTES),
                "command": self.command.as_deref().unwrap_or_default(),
                "hosts": join(&self.hosts, ", "),
                "incident": join(incident, ""),
            },
        });
        if self.is_resolved {
            alert["endsAt"] = json!(self.time);
        } else if self.will_resolve {
            alert["startsAt"] = json!(self.time);
            alert["endsAt"] = json!(self.time + ALERT_LASTS);
        }
        json!([alert])
    }
}
