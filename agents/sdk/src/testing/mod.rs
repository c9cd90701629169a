//! Runs a route function and its junctions in a crate's own tests, with no WebAssembly and no daemon.
//!
//! ```
//! # use wvm::{Context, Result, Route, json, testing::Fleet};
//! #[wvm::junction(within = "role=web", needs = ["service.restart:nginx"])]
//! fn restart(ctx: &mut Context) -> Result<()> {
//!     ctx.service("nginx").restart()
//! }
//!
//! let fleet = Fleet::new().host("web-1", "role=web").answer("web-1", "service.restart:nginx", json!({}));
//! let run = fleet.run(|route| route.each("role=web", restart).run());
//! assert_eq!(run.trail, ["restart@web-1 ok"]);
//! ```
//!
//! It follows labels, ranges, batches, canaries, `max_failures`, `enough` and undo. It knows nothing of jackets, `needs`,
//! grants or locks, and takes every call for a change: `wvm test` runs the daemon's own code for those.

pub(crate) mod host;
mod walk;

use serde_json::{Value, json};

use self::walk::Walk;
use crate::{Error, Result, Route};

type Reply = Box<dyn FnMut(&Value) -> Result<Value>>;

/// Hosts, and what their adapters answer. A call that has no answer panics.
#[derive(Default)]
pub struct Fleet {
    hosts: Vec<Member>,
    answers: Vec<Answer>,
    /// By the name of each step, what its approval or its child gives.
    steps: Vec<(String, Result<Value, String>)>,
    event: Value,
}

struct Member {
    name: String,
    labels: Vec<(String, String)>,
    is_down: bool,
}

struct Answer {
    hosts: String,
    capability: String,
    reply: Reply,
}

/// What a route function did.
pub struct Run<T> {
    pub result: Result<T>,
    /// Each visit as `step@host outcome`, and each undo as `step@host undone` or `step@host undo-failed`.
    pub trail: Vec<String>,
    pub calls: Vec<Call>,
    pub logs: Vec<String>,
    /// The type and the data of each event that a junction raised.
    pub events: Vec<(String, Value)>,
}

/// One adapter call.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub host: String,
    pub capability: String,
    pub args: Value,
}

impl Member {
    /// `selector` is a name, `*`, or labels such as `role=web,zone=a`.
    fn matches(&self, selector: &str) -> bool {
        selector.trim() == "*"
            || selector == self.name
            || selector.contains('=') && labels(selector).iter().all(|label| self.labels.contains(label))
    }
}

fn labels(text: &str) -> Vec<(String, String)> {
    let pairs = text.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect()
}

impl Fleet {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a host with labels such as `role=web,zone=a`. The first is the run's origin.
    pub fn host(mut self, name: &str, its_labels: &str) -> Self {
        self.hosts.push(Member { name: name.into(), labels: labels(its_labels), is_down: false });
        self
    }

    /// Makes a host that has been added unreachable.
    pub fn down(mut self, name: &str) -> Self {
        let host = self.hosts.iter_mut().find(|host| host.name == name);
        host.unwrap_or_else(|| panic!("the fleet has no host {name}")).is_down = true;
        self
    }

    /// Answers a capability on the hosts that a name, labels or `*` select. The first answer that fits counts.
    pub fn answer(self, hosts: &str, capability: &str, answer: Value) -> Self {
        self.answer_with(hosts, capability, move |_| Ok(answer.clone()))
    }

    /// Has the call fail.
    pub fn fail(self, hosts: &str, capability: &str, message: &'static str) -> Self {
        self.answer_with(hosts, capability, move |_| Err(Error::new(message)))
    }

    /// Answers with a function of the call's arguments.
    pub fn answer_with(
        mut self,
        hosts: &str,
        capability: &str,
        reply: impl FnMut(&Value) -> Result<Value> + 'static,
    ) -> Self {
        self.answers.push(Answer { hosts: hosts.into(), capability: capability.into(), reply: Box::new(reply) });
        self
    }

    /// Approves the approval of this name, with these answers or `json!({})`.
    pub fn approve(mut self, name: &str, input: Value) -> Self {
        self.steps.push((name.into(), Ok(json!({"approved_by": ["test"], "input": input}))));
        self
    }

    /// Has the child of this name succeed with this output. The child itself is not run.
    pub fn child(mut self, name: &str, output: Value) -> Self {
        self.steps.push((name.into(), Ok(json!({"id": name, "state": {}, "output": output}))));
        self
    }

    /// Denies the approval of this name, or has the child of this name fail.
    pub fn refuse(mut self, name: &str, reason: &str) -> Self {
        self.steps.push((name.into(), Err(reason.into())));
        self
    }

    /// The event that the run is dispatched for.
    pub fn event(self, event: Value) -> Self {
        Self { event, ..self }
    }

    /// Runs a route function, as in `fleet.run(|route| failover(route, params))`, and undoes its changes if it fails.
    pub fn run<T>(self, function: impl FnOnce(&mut Route) -> Result<T>) -> Run<T> {
        let origin = &self.hosts.first().expect("the fleet has no host: add one with `host`").name;
        let route = json!({"run": "test", "origin": origin, "event": self.event, "dry_run": false});
        let mut route = serde_json::from_value(route).expect("it has the fields of a route");
        Walk::begin(self);
        let result = function(&mut route);
        if result.as_ref().is_err_and(|error| !error.keeps_changes) {
            walk::undo();
        }
        let Walk { trail, calls, logs, events, .. } = Walk::end();
        Run { result, trail, calls, logs, events }
    }
}
