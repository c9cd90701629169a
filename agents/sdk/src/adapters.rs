//! Typed adapter calls. Each needs its capability in the step's `needs`, and a grant on the host.
//!
//! A field that an answer lacks takes its default, so a test need script only those that matter.

use std::collections::BTreeMap;

use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use crate::{Context, Error, Result};

macro_rules! answers {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        $item
    )*};
}

answers! {
    pub struct Facts {
        pub name: String,
        pub labels: BTreeMap<String, String>,
        pub hostname: String,
        pub os: String,
        pub kernel: String,
        pub arch: String,
        pub cpus: u32,
        pub memory_bytes: u64,
        pub uptime_seconds: u64,
    }

    pub struct Metrics {
        pub load1: f64,
        pub load5: f64,
        pub load15: f64,
        pub cpu_percent: f64,
        pub memory_available_bytes: u64,
        pub memory_used_percent: f64,
        /// By mount point.
        pub disks: BTreeMap<String, Disk>,
        /// The disk under each of the host's file roots.
        pub roots: BTreeMap<String, Disk>,
    }

    pub struct Disk {
        pub total_bytes: u64,
        pub free_bytes: u64,
        pub used_percent: f64,
        pub inodes_used_percent: f64,
    }

    pub struct Entry {
        pub name: String,
        /// `file`, `directory`, `link` or `other`.
        pub kind: String,
        pub size: u64,
        /// Seconds since the last change.
        pub age_seconds: u64,
    }

    pub struct Listing {
        /// By name.
        pub entries: Vec<Entry>,
        /// Whether more follow the last of these.
        pub truncated: bool,
    }

    pub struct Lines {
        pub lines: Vec<String>,
        /// Where [`Files::follow`] goes on from.
        pub cursor: Option<String>,
    }

    pub struct Output {
        /// Whether the exit code is among the command's `ok_codes`.
        pub ok: bool,
        /// Nothing if a signal ended it.
        pub code: Option<i32>,
        pub stdout: String,
        pub stderr: String,
        pub truncated: bool,
        pub error: Option<String>,
    }

    pub struct ServiceStatus {
        pub active: bool,
        pub state: String,
    }

    pub struct ProcessInfo {
        pub pid: i32,
        pub name: String,
        pub uid: u32,
        pub rss_bytes: u64,
    }

    /// The answer of an HTTP or TCP endpoint, or why there was none.
    pub struct Response {
        pub ok: bool,
        pub status: Option<u16>,
        pub body: String,
        pub truncated: bool,
        pub error: Option<String>,
        pub elapsed_ms: f64,
    }
}

impl Response {
    /// Whether it answered; for HTTP, with a status of 2xx.
    pub fn ok(&self) -> bool {
        self.ok
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(&self.body)?)
    }
}

impl Output {
    /// Turns an exit code outside `ok_codes` into an error.
    pub fn checked(self) -> Result<Self> {
        if self.ok {
            return Ok(self);
        }
        Err(Error::new(self.error.as_deref().unwrap_or("the command failed")).with_output(self))
    }
}

fn change(context: &Context, capability: &str, args: Value) -> Result<()> {
    context.call::<IgnoredAny>(capability, args).map(drop)
}

/// One field of an answer.
fn field<T: DeserializeOwned + Default>(mut answer: Value, name: &str) -> Result<T> {
    Ok(answer.get_mut(name).map(Value::take).map(serde_json::from_value).transpose()?.unwrap_or_default())
}

pub struct Host<'a>(pub(crate) &'a Context);

impl Host<'_> {
    pub fn facts(&self) -> Result<Facts> {
        self.0.call("host.facts", json!({}))
    }

    pub fn metrics(&self) -> Result<Metrics> {
        self.0.call("host.metrics", json!({}))
    }
}

/// Paths start with the name of one of the host's roots: `logs/error.log`.
pub struct Files<'a>(pub(crate) &'a Context);

impl Files<'_> {
    pub fn read(&self, path: &str) -> Result<String> {
        field(self.0.call(&format!("files.read:{path}"), json!({}))?, "text")
    }

    /// Every entry of a folder, by name.
    pub fn list(&self, path: &str) -> Result<Vec<Entry>> {
        let mut entries = Vec::<Entry>::new();
        loop {
            let page = self.list_after(path, entries.last().map(|entry| entry.name.as_str()))?;
            entries.extend(page.entries);
            if !page.truncated {
                return Ok(entries);
            }
        }
    }

    /// One page of a folder.
    pub fn list_after(&self, path: &str, name: Option<&str>) -> Result<Listing> {
        self.0.call(&format!("files.list:{path}"), json!({"after": name}))
    }

    pub fn tail(&self, path: &str, lines: usize) -> Result<Vec<String>> {
        field(self.0.call(&format!("files.tail:{path}"), json!({"lines": lines}))?, "lines")
    }

    /// The whole lines after `cursor`. Without one it finds the end, and gives a cursor there.
    pub fn follow(&self, path: &str, cursor: Option<&str>) -> Result<Lines> {
        self.0.call(&format!("files.follow:{path}"), json!({"cursor": cursor}))
    }

    /// Replaces the file in one step.
    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        change(self.0, &format!("files.write:{path}"), json!({"text": text}))
    }

    pub fn append(&self, path: &str, text: &str) -> Result<()> {
        change(self.0, &format!("files.append:{path}"), json!({"text": text}))
    }

    /// Removes a file or an empty folder. It is no error if there is none.
    pub fn remove(&self, path: &str) -> Result<()> {
        change(self.0, &format!("files.remove:{path}"), json!({}))
    }
}

/// One of the host's named commands.
#[must_use = "call `run`"]
pub struct Exec<'a> {
    context: &'a Context,
    command: &'a str,
    args: Vec<String>,
    stdin: Option<String>,
}

impl<'a> Exec<'a> {
    pub(crate) fn new(context: &'a Context, command: &'a str) -> Self {
        Self { context, command, args: Vec::new(), stdin: None }
    }

    pub fn arg(mut self, arg: impl ToString) -> Self {
        self.args.push(arg.to_string());
        self
    }

    pub fn stdin(self, text: impl ToString) -> Self {
        Self { stdin: Some(text.to_string()), ..self }
    }

    /// Runs it. An exit code is never an error here: see [`Output::checked`].
    pub fn run(self) -> Result<Output> {
        self.context.call(&format!("exec.run:{}", self.command), json!({"args": self.args, "stdin": self.stdin}))
    }
}

pub struct Service<'a>(pub(crate) &'a Context, pub(crate) &'a str);

impl Service<'_> {
    pub fn status(&self) -> Result<ServiceStatus> {
        self.0.call(&format!("service.status:{}", self.1), json!({}))
    }

    pub fn start(&self) -> Result<()> {
        self.act("start")
    }

    pub fn stop(&self) -> Result<()> {
        self.act("stop")
    }

    pub fn restart(&self) -> Result<()> {
        self.act("restart")
    }

    pub fn reload(&self) -> Result<()> {
        self.act("reload")
    }

    fn act(&self, operation: &str) -> Result<()> {
        change(self.0, &format!("service.{operation}:{}", self.1), json!({}))
    }
}

pub struct Process<'a>(pub(crate) &'a Context, pub(crate) &'a str);

impl Process<'_> {
    pub fn list(&self) -> Result<Vec<ProcessInfo>> {
        field(self.0.call(&format!("process.list:{}", self.1), json!({}))?, "processes")
    }

    /// Sends a signal such as `"TERM"` to every match, and gives their ids.
    pub fn signal(&self, signal: &str) -> Result<Vec<i32>> {
        field(self.0.call(&format!("process.signal:{}", self.1), json!({"signal": signal}))?, "pids")
    }
}

/// One of the host's named endpoints. A refusal or a timeout is a [`Response`] that is not `ok`.
pub struct Http<'a> {
    context: &'a Context,
    endpoint: &'a str,
    headers: BTreeMap<&'a str, &'a str>,
}

impl<'a> Http<'a> {
    pub(crate) fn new(context: &'a Context, endpoint: &'a str) -> Self {
        Self { context, endpoint, headers: BTreeMap::new() }
    }

    pub fn header(mut self, name: &'a str, value: &'a str) -> Self {
        self.headers.insert(name, value);
        self
    }

    pub fn get(&self, path: &str) -> Result<Response> {
        self.request("get", path, None)
    }

    pub fn post(&self, path: &str, body: &str) -> Result<Response> {
        self.request("post", path, Some(body))
    }

    /// `method` is `get`, `head`, `post`, `put`, `patch` or `delete`.
    pub fn request(&self, method: &str, path: &str, body: Option<&str>) -> Result<Response> {
        let args = json!({"path": path, "headers": self.headers, "body": body});
        self.context.call(&format!("http.{method}:{}", self.endpoint), args)
    }
}

pub struct Tcp<'a>(pub(crate) &'a Context, pub(crate) &'a str);

impl Tcp<'_> {
    /// Whether it accepts a connection.
    pub fn check(&self) -> Result<Response> {
        self.0.call(&format!("tcp.check:{}", self.1), json!({}))
    }

    /// Sends `text`, and reads until the other side closes or the answer contains `until`.
    pub fn request(&self, text: &str, until: Option<&str>) -> Result<Response> {
        self.0.call(&format!("tcp.request:{}", self.1), json!({"send": text, "until": until}))
    }
}
