use std::{
    collections::BTreeMap,
    fmt::Display,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::{
    Error, Result,
    adapters::{Exec, Files, Host, Http, Launched, Names, Process, Runs, Service, Tcp},
    host,
    route::Route,
    tuples::Tuples,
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
    resident: Option<String>,
    arrival: Option<Arrival>,
    #[serde(default)]
    undone_output: Value,
}

/// What has happened to a resident between two rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Arrival {
    Moved,
    Copied,
    Restored,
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

    /// If this is an undo in a program, the output of the visit that it undoes. A visit that failed may have had none.
    pub fn undone_output<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Option::deserialize(&self.about.undone_output).map_err(|why| Error::new(format!("the undone output: {why}")))
    }

    /// Its own id, if it is a resident.
    pub fn resident_id(&self) -> Option<&str> {
        self.about.resident.as_deref()
    }

    /// What has happened to this resident since its last round that succeeded.
    pub fn arrival(&self) -> Option<Arrival> {
        self.about.arrival
    }

    /// Moves this resident once the round has succeeded. It needs `resident.move`.
    pub fn move_to(&self, host: &str) -> Result<()> {
        self.call::<Value>("resident.move", json!({"to": host})).map(drop)
    }

    /// Sends a message to one resident of a name, and gives its reply. It needs `messages.send:NAME`.
    pub fn send<T: DeserializeOwned>(&self, name: &str, data: impl Serialize) -> Result<T> {
        let capability = format!("messages.send:{}", name.trim_start_matches('/'));
        let mut answer: Value = self.call(&capability, json!({"data": serde_json::to_value(data)?}))?;
        match answer["error"].as_str() {
            Some(why) => Err(Error::new(format!("{name}: {why}"))),
            None => Ok(serde_json::from_value(answer["output"].take())?),
        }
    }

    /// The worklet's own. Like those to the state, changes are kept only if the junction succeeds.
    pub fn tuples(&self) -> Tuples<'_> {
        Tuples(self, None)
    }

    /// A store of the host. It needs `store.read:NAME` or `store.write:NAME`.
    pub fn store<'a>(&'a self, name: &'a str) -> Tuples<'a> {
        Tuples(self, Some(name))
    }

    /// Calls an operation of an application. It needs `app.OPERATION:NAME`.
    pub fn app<T: DeserializeOwned>(&self, name: &str, operation: &str, args: impl Serialize) -> Result<T> {
        let answer: Value = self.call(&format!("app.{operation}:{name}"), args)?;
        match answer["error"].as_str().filter(|_| answer["ok"] == false) {
            Some(why) => Err(Error::new(format!("{operation} of {name}: {why}"))),
            None => Ok(serde_json::from_value(answer)?),
        }
    }

    /// What a name finds, or a query beneath it. It needs `names.list:NAME`.
    pub fn names(&self, name: &str, query: Option<&str>) -> Result<Names> {
        self.call(&format!("names.list:{}", name.trim_start_matches('/')), json!({"query": query}))
    }

    /// Fires a rule of this host that has `from = "junctions"`. It needs `rules.launch:GAUGE/RULE`.
    pub fn launch(&self, gauge: &str, rule: &str, data: impl Serialize) -> Result<Launched> {
        self.call(&format!("rules.launch:{gauge}/{rule}"), json!({"data": serde_json::to_value(data)?}))
    }

    /// It needs `runs.list:WORKLET` or `runs.edit:WORKLET`.
    pub fn runs<'a>(&'a self, worklet: &'a str) -> Runs<'a> {
        Runs(self, worklet)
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
