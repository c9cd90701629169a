//! One step of a route function, while it is put together.

use std::{borrow::Borrow, marker::PhantomData};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Answer, Host, Hosts, Step, Visited, ask};
use crate::{Error, Result};

/// A step on the hosts of kind `K` that still needs arguments `A`, and gives `T` on each host. It runs once `A` is `()`.
#[must_use = "a step does nothing until it is run"]
pub struct Visit<K, A, T> {
    instruction: Result<Value>,
    types: PhantomData<(K, A, T)>,
}

/// The kinds of step that [`Route`](super::Route) makes with its methods of these names.
pub struct On;
pub struct Any;
pub struct Each;
pub struct All;

/// The kinds of step that visit several hosts.
pub trait Several {}
impl Several for Each {}
impl Several for All {}

impl<K, A, T> Visit<K, A, T> {
    pub(super) fn new<M>(visit: &str, Hosts(on): Hosts, step: &impl Step<M>) -> Self {
        Self { instruction: step.instruction(), types: PhantomData }.set::<A>("visit", visit).set("on", on)
    }

    fn edit<B>(self, edit: impl FnOnce(&mut Value) -> Result<()>) -> Visit<K, B, T> {
        let instruction = self.instruction.and_then(|mut instruction| edit(&mut instruction).map(|()| instruction));
        Visit { instruction, types: PhantomData }
    }

    fn set<B>(self, key: &str, value: impl Serialize) -> Visit<K, B, T> {
        self.edit(|instruction| {
            instruction[key] = serde_json::to_value(value)?;
            Ok(())
        })
    }

    /// Gives the junction its arguments.
    pub fn with(self, args: impl Borrow<A>) -> Visit<K, (), T>
    where
        A: Serialize,
    {
        self.set("with", args.borrow())
    }

    /// Runs this junction on each host that the step has changed, if the run fails. `args` is `()` if it takes none.
    pub fn undo<M, U: Step<M>>(self, junction: U, args: impl Borrow<U::Args>) -> Self {
        self.edit(|instruction| {
            instruction["undo"] = junction.instruction()?;
            if U::TAKES_ARGS {
                instruction["undo"]["with"] = serde_json::to_value(args.borrow())?;
            }
            Ok(())
        })
    }
}

impl<K, T: DeserializeOwned> Visit<K, (), T> {
    /// Makes the step, and gives its name with how it ended. A step for a list of no hosts is not made.
    fn ask(self) -> Result<(String, Answer)> {
        let instruction = self.instruction?;
        let is_empty = instruction["visit"] != "one" && instruction["on"] == json!([]);
        let answer = if is_empty { Answer::default() } else { ask(&json!({"visit": instruction}))? };
        Ok((instruction["step"].as_str().unwrap_or_default().to_owned(), answer))
    }
}

impl<T: DeserializeOwned> Visit<On, (), T> {
    pub fn run(self) -> Result<T> {
        let (step, answer) = self.ask()?;
        answer.into_only_visit(&step)?.into_result(&step)
    }
}

impl<A, T> Visit<Any, A, T> {
    /// Prefers the host with the lowest load.
    pub fn least_loaded(self) -> Self {
        self.set("prefer", "least-loaded")
    }

    /// Prefers a host that shares these labels with the one that has the run, the first of them above all.
    pub fn near(self, labels: &[&str]) -> Self {
        self.set("prefer", json!({"near": labels}))
    }
}

impl<T: DeserializeOwned> Visit<Any, (), T> {
    /// Gives the host that was chosen, with its output.
    pub fn run(self) -> Result<(Host, T)> {
        let (step, answer) = self.ask()?;
        let visit = answer.into_only_visit(&step)?;
        let host = visit.host.clone();
        let output = visit.into_result(&step)?;
        Ok((host.ok_or_else(|| Error::new(format!("step `{step}` had no host")))?, output))
    }
}

/// A number of hosts is given as a count, or as a percentage such as `"25%"`.
impl<A, T> Visit<All, A, T> {
    /// Visits this many hosts at a time.
    pub fn batch(self, hosts: impl Serialize) -> Self {
        self.set("batch", hosts)
    }

    /// Visits this many hosts first, and fails the step if any of them fails.
    pub fn canary(self, hosts: impl Serialize) -> Self {
        self.set("canary", hosts)
    }

    /// Goes on once this many visits have succeeded, or `"quorum"`, and fails the step if too few can.
    pub fn enough(self, hosts: impl Serialize) -> Self {
        self.edit(|instruction| {
            instruction["join"]["need"] = serde_json::to_value(hosts)?;
            Ok(())
        })
    }

    /// Gives up the visits of a batch that are not back after this long, such as `"30s"`.
    pub fn wait_at_most(self, duration: &str) -> Self {
        self.edit(|instruction| {
            instruction["join"]["within"] = duration.into();
            Ok(())
        })
    }
}

impl<K: Several, A, T> Visit<K, A, T> {
    /// Lets this many visits fail, as a count or a percentage such as `"25%"`, before the step does.
    pub fn max_failures(self, hosts: impl Serialize) -> Self {
        self.set("max_failures", hosts)
    }
}

/// The hosts come in the order in which their visits ended.
impl<K: Several, T: DeserializeOwned> Visit<K, (), T> {
    /// Gives the output of each visit that succeeded. It stops and fails at the first failure beyond `max_failures`.
    pub fn run(self) -> Result<Vec<(Host, T)>> {
        let (step, answer) = self.ask()?;
        if let Some(failure) = answer.failure {
            return Err(failure.into_error(&step));
        }
        let succeeded = answer.visits.into_iter().filter(|visit| visit.outcome == "ok");
        let outputs = succeeded.filter_map(|visit| Some((visit.host.clone()?, visit)));
        outputs.map(|(host, visit)| Ok((host, visit.into_result(&step)?))).collect()
    }

    /// The same, but it goes on whichever visits fail, unless `canary`, `max_failures` or `enough` says otherwise.
    pub fn answered(self) -> Result<Vec<(Host, T)>> {
        self.tolerant().run()
    }

    /// Goes on as [`Visit::answered`] does, and gives the result for every host. It fails only if no host matched.
    pub fn results(self) -> Result<Vec<(Host, Result<T>)>> {
        let (step, Answer { visits, failure, unvisited }) = self.tolerant().ask()?;
        if let Some(failure) = failure.filter(|_| visits.iter().all(|visit| visit.host.is_none())) {
            return Err(failure.into_error(&step));
        }
        let skipped = |host: Host| Visited {
            host: Some(host),
            outcome: "skipped".into(),
            output: Value::Null,
            error: Some("the step ended before it came to this host".into()),
        };
        let visits = visits.into_iter().chain(unvisited.into_iter().map(skipped));
        Ok(visits.filter_map(|visit| Some((visit.host.clone()?, visit.into_result(&step)))).collect())
    }

    fn tolerant(self) -> Self {
        self.edit(|instruction| {
            if instruction["max_failures"].is_null() && instruction["join"]["need"].is_null() {
                instruction["max_failures"] = "100%".into();
            }
            Ok(())
        })
    }
}
