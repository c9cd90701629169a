//! A whole worklet as one function.

mod approval;
pub(crate) mod declare;
mod hosts;
mod steps;
mod visit;

use std::fmt::Display;

use serde::Deserialize;
use serde_json::Value;

use crate::{Error, Result, host};

pub use approval::Approval;
pub use declare::{Param, Params};
pub use hosts::{Host, Hosts, Selector};
pub use steps::{Child, ChildRun, Step, child};
pub use visit::{All, Any, Each, On, Several, Visit};

/// The one call that a route function can make.
pub(crate) const STEP: &str = "program.step";

/// What a route function sends its junctions to hosts with.
///
/// ```no_run
/// use wvm::{Context, Result, Route};
///
/// #[wvm::junction(within = "role=web", needs = ["service.restart:nginx"])]
/// fn restart(ctx: &mut Context) -> Result<()> {
///     ctx.service("nginx").restart()
/// }
///
/// #[wvm::worklet(expires = "15m")]
/// fn rolling_restart(route: &Route) -> Result<usize> {
///     Ok(route.all("role=web", restart).canary(1).batch("25%").run()?.len())
/// }
/// ```
///
/// Each host runs the function from its beginning to check the step that it is handed. So the function must come to the
/// same steps from the same parameters and outputs. It has no adapters, and its clock stands at the launch.
#[derive(Deserialize)]
pub struct Route {
    run: String,
    origin: Host,
    event: Value,
    dry_run: bool,
}

impl Route {
    pub fn run_id(&self) -> &str {
        &self.run
    }

    /// The host that launched the run.
    pub fn origin(&self) -> &Host {
        &self.origin
    }

    /// The event for which a rule dispatched the run, or `null`.
    pub fn event(&self) -> &Value {
        &self.event
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }

    /// Adds a line to the run's report.
    pub fn log(&self, line: impl Display) {
        host::log(&line.to_string());
    }

    /// Runs a junction on the host of this name.
    pub fn on<M, S: Step<M>>(&self, host: impl AsRef<str>, step: S) -> Visit<On, S::Args, S::Output> {
        Visit::new("one", [host].into(), &step)
    }

    /// Runs a junction on one of these hosts, and one that is up if there is any.
    pub fn any<M, S: Step<M>>(&self, hosts: impl Into<Hosts>, step: S) -> Visit<Any, S::Args, S::Output> {
        Visit::new("one", hosts.into(), &step)
    }

    /// Runs a junction on each of these hosts in turn.
    pub fn each<M, S: Step<M>>(&self, hosts: impl Into<Hosts>, step: S) -> Visit<Each, S::Args, S::Output> {
        Visit::new("each", hosts.into(), &step)
    }

    /// Runs a junction on all of these hosts at once.
    pub fn all<M, S: Step<M>>(&self, hosts: impl Into<Hosts>, step: S) -> Visit<All, S::Args, S::Output> {
        Visit::new("all", hosts.into(), &step)
    }

    /// Waits for someone with this role to decide. `name` is what reports and tests call the step.
    pub fn approval(&self, name: &str, role: &str) -> Approval {
        Approval::new(name, role)
    }
}

/// How a step ended.
#[derive(Default, Deserialize)]
struct Answer {
    visits: Vec<Visited>,
    /// The visit that failed the step as a whole, if one did.
    failure: Option<Visited>,
    unvisited: Vec<Host>,
}

#[derive(Deserialize)]
struct Visited {
    host: Option<Host>,
    outcome: String,
    output: Value,
    error: Option<String>,
}

/// Asks for a step, and returns once it has ended, which may be on another host and on another day.
fn ask(instruction: &Value) -> Result<Answer> {
    Ok(serde_json::from_str(&host::call(STEP, &instruction.to_string()).map_err(Error::from_fault)?)?)
}

impl Visited {
    fn into_error(self, step: &str) -> Error {
        use crate::ErrorKind::{Denied, Failed, Interrupted, Lost, Skipped, Timeout, TooSlow, Unreachable};
        let kind = match self.outcome.as_str() {
            "denied" => Denied,
            "timeout" => Timeout,
            "unreachable" => Unreachable,
            "interrupted" => Interrupted,
            "lost" => Lost,
            "too_slow" => TooSlow,
            "skipped" => Skipped,
            _ => Failed,
        };
        let on = self.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let message = format!("step `{step}`{on}: {}", self.error.unwrap_or(self.outcome));
        Error::of_visit(kind, self.host, message).with_output(self.output)
    }

    fn into_result<T: serde::de::DeserializeOwned>(self, step: &str) -> Result<T> {
        if self.outcome != "ok" {
            return Err(self.into_error(step));
        }
        T::deserialize(&self.output).map_err(|why| {
            Self { error: Some(format!("its output does not fit its type: {why}")), ..self }.into_error(step)
        })
    }
}

impl Answer {
    /// The visit of a step that makes only one.
    fn into_only_visit(mut self, step: &str) -> Result<Visited> {
        match self.failure {
            Some(failure) => Err(failure.into_error(step)),
            None => self.visits.pop().ok_or_else(|| Error::new(format!("step `{step}` made no visit"))),
        }
    }
}
