//! A condition that is awaited, with all that it reads of its run filled in. So it can be looked at without the run.

use serde_json::{Value, json};
use wvm_jacket::{Expression, Scope, Vocabulary};
use wvm_types::{Object, Time};

use crate::{Site, Which, topics};

const VARIABLES: [&str; 10] = ["params", "state", "steps", "input", "output", "event", "events", "host", "now", "run"];

#[derive(Clone, Debug)]
pub struct Watch {
    condition: Expression,
    values: Object,
    /// Earlier events do not count.
    since: Time,
}

impl Watch {
    /// The start of the topics that [`Watch::topic`] makes.
    pub const TOPIC: &str = "watch/";

    pub(crate) fn new(condition: &Expression, scope: &Scope<'_>, since: Time) -> Self {
        let since = if condition.reads(&["events"]) { since } else { Time::default() };
        Self { values: condition.extract(scope), condition: condition.clone(), since }
    }

    pub fn holds(&self, site: &dyn Site) -> Result<bool, String> {
        let host = if self.condition.reads(&["host"]) { site.facts() } else { Value::Null };
        let latest = |kind: &String| Some((kind.clone(), site.event(kind, self.since, Which::Latest)?.1));
        let events = Value::Object(self.condition.keys("events").filter_map(latest).collect());
        let scope = self.values.iter().fold(Scope::at(site.now()), |scope, (name, value)| scope.with(name, value));
        self.condition.holds(&scope.with("host", &host).with("events", &events))
    }

    /// Whether it can change with no event to say so.
    pub fn drifts(&self) -> bool {
        self.condition.reads(&["host"]) || self.condition.reads(&["now"])
    }

    pub(crate) fn event_topics(&self) -> impl Iterator<Item = String> {
        self.condition.keys("events").map(|kind| topics::event(kind))
    }

    /// The whole watch as a topic, which runs that wait for the same thing share.
    pub fn topic(&self) -> String {
        format!("{}{}", Self::TOPIC, json!([self.condition.to_string(), self.values, self.since]))
    }

    pub fn of_topic(topic: &str) -> Option<Self> {
        let (source, values, since): (String, _, _) = serde_json::from_str(topic.strip_prefix(Self::TOPIC)?).ok()?;
        Some(Self {
            condition: Expression::parse(&source, &Vocabulary::default().with(&VARIABLES)).ok()?,
            values,
            since,
        })
    }
}
