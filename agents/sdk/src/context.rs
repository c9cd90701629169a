use std::{
    collections::BTreeMap,
    fmt::Display,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{
    Error, Result,
    adapters::{Exec, Files, Host, Http, Process, Service, Tcp},
    bindings::wvm::junction::host,
    route::Route,
};

/// A junction's view of its run and its host.
pub struct Context {
    about: About,
    state: Map<String, Value>,
    state_changed: bool,
}

#[derive(Deserialize)]
struct About {
    run: String,
    step: String,
    attempt: u32,
    host: String,
    labels: BTreeMap<String, String>,
    dry_run: bool,
}

impl Context {
    pub(crate) fn new(about: &str, state: &str) -> Result<Self> {
        Ok(Self { about: serde_json::from_str(about)?, state: serde_json::from_str(state)?, state_changed: false })
    }

    pub(crate) fn changed_state(&self) -> Result<Option<String>> {
        Ok(self.state_changed.then(|| serde_json::to_string(&self.state)).transpose()?)
    }

    pub fn run_id(&self) -> &str {
        &self.about.run
    }

    pub fn step(&self) -> &str {
        &self.about.step
    }

    /// Counted from 1.
    pub fn attempt(&self) -> u32 {
        self.about.attempt
    }

    pub fn host_name(&self) -> &str {
        &self.about.host
    }

    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.about.labels
    }

    /// In a dry run, a call that would change the host does nothing and answers as if it had succeeded.
    pub fn is_dry_run(&self) -> bool {
        self.about.dry_run
    }

    /// The object that the worklet carries from host to host.
    pub fn state(&self) -> &Map<String, Value> {
        &self.state
    }

    /// Changes to the state are kept only if the junction succeeds.
    pub fn state_mut(&mut self) -> &mut Map<String, Value> {
        self.state_changed = true;
        &mut self.state
    }

    /// One key of the state, if it is there.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = |value: &Value| T::deserialize(value).map_err(|why| Error::new(format!("state.{key}: {why}")));
        self.state.get(key).map(read).transpose()
    }

    pub fn set(&mut self, key: &str, value: impl Serialize) -> Result<()> {
        self.state_mut().insert(key.to_owned(), serde_json::to_value(value)?);
        Ok(())
    }

    /// Adds a line to the step's entry in the trail.
    pub fn log(&self, line: impl Display) {
        host::log(&line.to_string());
    }

    /// Raises an event on this host, for its gauges' rules. A dry run raises none.
    pub fn emit(&self, event_type: &str, data: impl Serialize) -> Result<()> {
        host::emit(event_type, &serde_json::to_string(&data)?).map_err(Error::from_fault)
    }

    /// Use this and [`Context::now`]: the standard library has no clock in the sandbox.
    pub fn sleep(&self, duration: Duration) {
        host::sleep(duration.as_millis().try_into().unwrap_or(u64::MAX));
    }

    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(host::now().unsigned_abs())
    }

    /// Calls any adapter by its capability. The typed methods below are built on this.
    pub fn call<T: DeserializeOwned>(&self, capability: &str, args: impl Serialize) -> Result<T> {
        let answer = host::call(capability, &serde_json::to_string(&args)?).map_err(Error::from_fault)?;
        serde_json::from_str(&answer).map_err(|why| Error::new(format!("the answer of `{capability}`: {why}")))
    }

    pub fn host(&self) -> Host<'_> {
        Host(self)
    }

    pub fn route(&self) -> Route<'_> {
        Route(self)
    }

    pub fn files(&self) -> Files<'_> {
        Files(self)
    }

    pub fn exec<'a>(&'a self, command: &'a str) -> Exec<'a> {
        Exec::new(self, command)
    }

    pub fn service<'a>(&'a self, unit: &'a str) -> Service<'a> {
        Service(self, unit)
    }

    pub fn process<'a>(&'a self, matcher: &'a str) -> Process<'a> {
        Process(self, matcher)
    }

    pub fn http<'a>(&'a self, endpoint: &'a str) -> Http<'a> {
        Http::new(self, endpoint)
    }

    pub fn tcp<'a>(&'a self, endpoint: &'a str) -> Tcp<'a> {
        Tcp(self, endpoint)
    }
}
