//! What a rule tells its host of each decision, for the incident of that key.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use wvm_incidents::{Heading, Subject};
use wvm_types::{
    Name, RunId, Time,
    text::{clip, join},
};

use super::Rule;
use crate::{Host, Nature, Signal, source::Reach};

/// The labels and fields that may name a host by an address or with its domain. Any other must have the host's very name.
const HOST_FIELDS: [&str; 5] = ["host", "hostname", "instance", "node", "nodename"];
/// The fields of an event's data that say in words what is wrong.
const DETAILS: [&str; 4] = ["error", "line", "message", "text"];
const DETAIL_BYTES: usize = 120;
const HOSTS_NAMED: usize = 4;

/// One event of one key, before a rule.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub gauge: &'a Name,
    pub rule: &'a Rule,
    /// The host, if the rule runs on each for itself.
    pub host: Option<&'a Name>,
    pub key: &'a str,
    pub signal: &'a Signal,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// The trouble goes on, and the rule has nothing to add.
    Ongoing,
    Held(Hold),
    Acted(Act),
    Recovered,
}

/// Why a rule did not fire. A time is when that reason ends.
#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    For(Time),
    Cooldown(Time),
    /// The key's last run has not ended.
    Run(RunId),
    Silence,
    Budget(Time),
    Breaker(Time),
    Refused(String),
    /// It has fired for this episode, and has no cooldown after which it would fire again.
    Fired,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Act {
    pub occasion: Occasion,
    pub run: Option<RunId>,
    pub notice: Option<RunId>,
    /// Its other actions in words, or in shadow all that it would have done.
    pub others: Vec<String>,
    /// Whether it will fire again if the trouble goes on.
    pub will_retry: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Occasion {
    #[default]
    Fired,
    Recovered,
    Exhausted,
}

impl Occasion {
    pub fn word(self) -> &'static str {
        match self {
            Self::Fired => "fired",
            Self::Recovered => "recovered",
            Self::Exhausted => "exhausted",
        }
    }
}

impl Case<'_> {
    pub fn subject(&self) -> Subject {
        let (gauge, rule) = (self.gauge.clone(), self.rule.id.clone());
        Subject::Rule { gauge, rule, host: self.host.cloned(), key: Some(self.key.into()) }
    }

    /// Whether the trouble lasts until an event says that it is over.
    pub fn is_lasting(&self) -> bool {
        match self.signal.nature {
            Nature::Sample => true,
            Nature::Alert => self.data()["status"] != "resolved",
            Nature::Occurrence => self.rule.is_episodic(),
        }
    }

    pub fn data(&self) -> &Value {
        &self.signal.event["data"]
    }

    /// What the rule saw, in words.
    pub fn condition(&self) -> String {
        self.rule.condition.clone().unwrap_or_else(|| format!("an event of type {} came", self.signal.kind()))
    }

    pub fn heading(&self, host: &dyn Host) -> Heading {
        let hosts = self.hosts(host);
        let began = self.data()["startsAt"].as_str().filter(|_| self.signal.nature == Nature::Alert);
        let began = began.or(self.signal.event["time"].as_str()).and_then(|time| time.parse::<Time>().ok());
        Heading {
            subject: self.subject(),
            summary: self.own_summary(host.now()).unwrap_or_else(|| self.summary(&hosts)),
            hosts,
            opened: host.now(),
            // Go writes the year 1 for a time that it was not given.
            began: began.filter(|time| *time > Time::default()),
        }
    }

    /// The hosts that the key, the labels or the data name, or else the host that the event arose on.
    fn hosts(&self, host: &dyn Host) -> Vec<Name> {
        let tables = [&self.data()["labels"], self.data()].into_iter().filter_map(Value::as_object).flatten();
        let fields = Vec::from_iter(tables.filter_map(|(field, value)| Some((field.as_str(), value.as_str()?))));
        let keys = [Some(self.key), self.signal.key.as_deref()].into_iter().flatten().flat_map(|key| key.split('/'));
        let by_field = fields.iter().filter(|(field, _)| HOST_FIELDS.contains(field));
        let mut hosts = BTreeSet::from_iter(by_field.filter_map(|(_, text)| host.find_host(text, true)));
        if hosts.is_empty() {
            hosts.extend(
                keys.chain(fields.iter().map(|(_, text)| *text)).filter_map(|text| host.find_host(text, false)),
            );
        }
        // An alert arises on whichever host it is sent to, and a figure of the whole fleet on the hub.
        let is_made_on_hub = self.rule.reach == Reach::Fleet && self.signal.is_derived();
        if hosts.is_empty() && self.signal.nature != Nature::Alert && !is_made_on_hub {
            hosts.extend(self.signal.host().parse::<Name>().ok());
        }
        hosts.into_iter().collect()
    }

    fn own_summary(&self, now: Time) -> Option<String> {
        let key = json!(self.key);
        let summary = self.rule.summary.as_ref()?.expand(&self.signal.scope(now).with("key", &key)).ok()?;
        Some(summary.as_str().map_or_else(|| summary.to_string(), str::to_owned))
    }

    fn summary(&self, hosts: &[Name]) -> String {
        let (data, rule) = (self.data(), format!("{}/{}", self.gauge, self.rule.id));
        let mut place = match hosts.len() {
            0 => String::new(),
            1..=HOSTS_NAMED => format!(" on {}", join(hosts, ", ")),
            count => format!(" on {count} hosts"),
        };
        place.extend(self.describe_key(hosts).map(|key| format!(" for {key}")));
        if self.signal.nature == Nature::Alert {
            let name = data["labels"]["alertname"].as_str().unwrap_or("An alert");
            let instance = data["labels"]["instance"].as_str().filter(|_| place.is_empty());
            place.extend(instance.map(|instance| format!(" on {instance}")));
            let detail = ["summary", "description"].iter().find_map(|field| data["annotations"][field].as_str());
            let detail = detail.map(|text| format!(": {}", clip(text, DETAIL_BYTES))).unwrap_or_default();
            return format!("{name} is firing{place}{detail} (rule {rule})");
        }
        let detail = DETAILS.iter().find_map(|field| data[field].as_str().filter(|text| !text.is_empty()));
        let detail = detail.map_or_else(
            || self.condition(),
            |text| format!("{} says: {}", self.signal.kind(), clip(text, DETAIL_BYTES)),
        );
        format!("Rule {rule} tripped{place}: {detail}")
    }

    /// The key, unless it would tell a reader nothing: a host's name, a fingerprint, a constant or no labels.
    fn describe_key(&self, hosts: &[Name]) -> Option<String> {
        let own = hosts.iter().find_map(|host| self.key.strip_prefix(host.as_str())?.strip_prefix('/'));
        let key = own.unwrap_or(self.key);
        let text = match serde_json::from_str(key) {
            Ok(Value::Object(labels)) => {
                let label = |(name, value): (&String, &Value)| format!("{name}={}", value.as_str().unwrap_or_default());
                join(labels.iter().map(label), ", ")
            }
            _ => key.to_owned(),
        };
        let is_constant = self.rule.has_constant_key || key == "fleet";
        let is_known = self.data()["fingerprint"] == key || hosts.iter().any(|host| host.as_str() == key);
        (!text.is_empty() && !is_constant && !is_known).then(|| clip(&text, DETAIL_BYTES))
    }
}
