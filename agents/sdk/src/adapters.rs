//! Typed adapter calls. Each needs its capability in the step's `needs`, and a grant on the host.

use std::collections::BTreeMap;

use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use crate::{Context, Result};

pub use crate::answers::*;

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

    /// The same for the files in a folder that match a pattern, or for records of several lines.
    pub fn follow_with(&self, path: &str, cursor: Option<&str>, options: &Follow) -> Result<Lines> {
        let mut args = serde_json::to_value(options)?;
        args["cursor"] = json!(cursor);
        self.0.call(&format!("files.follow:{path}"), args)
    }

    pub fn stat(&self, path: &str) -> Result<Stat> {
        self.0.call(&format!("files.stat:{path}"), json!({}))
    }

    /// The first certificate in a PEM file.
    pub fn certificate(&self, path: &str) -> Result<Certificate> {
        self.0.call(&format!("files.certificate:{path}"), json!({}))
    }

    /// Replaces the file's contents, in one step wherever that is possible.
    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        self.replace(path, text).map(drop)
    }

    /// The same, and says whether it was in one step.
    pub fn replace(&self, path: &str, text: &str) -> Result<Written> {
        self.0.call(&format!("files.write:{path}"), json!({"text": text}))
    }

    pub fn append(&self, path: &str, text: &str) -> Result<()> {
        change(self.0, &format!("files.append:{path}"), json!({"text": text}))
    }

    /// Removes a file or an empty folder. It is no error if there is none.
    pub fn remove(&self, path: &str) -> Result<()> {
        change(self.0, &format!("files.remove:{path}"), json!({}))
    }

    /// Removes an entry that [`Files::list`] gave for a folder, whatever it is called. Says whether it was still there.
    pub fn remove_entry(&self, folder: &str, entry: &Entry) -> Result<bool> {
        let folder = folder.trim_end_matches('/');
        let answer: Value = match &entry.escaped_name {
            Some(name) => self.0.call(&format!("files.remove:{folder}"), json!({"escaped_name": name}))?,
            None => self.0.call(&format!("files.remove:{folder}/{}", entry.name), json!({}))?,
        };
        Ok(answer["removed"] != false)
    }
}

/// What [`Files::follow_with`] follows.
#[derive(Default, Serialize)]
pub struct Follow {
    #[serde(skip_serializing_if = "Option::is_none")]
    pattern: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    record_start: Option<String>,
}

impl Follow {
    /// The files to follow in the folder, such as `app-*.log`.
    pub fn pattern(self, pattern: &str) -> Self {
        Self { pattern: Some(pattern.into()), ..self }
    }

    /// A regular expression for the first line of a record.
    pub fn record_start(self, regex: &str) -> Self {
        Self { record_start: Some(regex.into()), ..self }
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

    pub fn head(&self, path: &str) -> Result<Response> {
        self.request("head", path, None)
    }

    pub fn put(&self, path: &str, body: &str) -> Result<Response> {
        self.request("put", path, Some(body))
    }

    pub fn patch(&self, path: &str, body: &str) -> Result<Response> {
        self.request("patch", path, Some(body))
    }

    pub fn delete(&self, path: &str) -> Result<Response> {
        self.request("delete", path, None)
    }

    /// The series of these metrics that have these labels, from Prometheus's text format.
    pub fn scrape(&self, path: &str, metrics: &[&str], labels: &[(&str, &str)]) -> Result<Scrape> {
        let mut args = json!({"path": path, "headers": self.headers, "metrics": metrics});
        if !labels.is_empty() {
            args["labels"] = labels.iter().copied().collect();
        }
        self.context.call(&format!("http.scrape:{}", self.endpoint), args)
    }

    /// `method` is `get`, `head`, `post`, `put`, `patch` or `delete`.
    pub fn request(&self, method: &str, path: &str, body: Option<&str>) -> Result<Response> {
        let args = json!({"path": path, "headers": self.headers, "body": body});
        self.context.call(&format!("http.{method}:{}", self.endpoint), args)
    }
}

pub struct Tcp<'a>(pub(crate) &'a Context, pub(crate) &'a str);

impl Tcp<'_> {
    /// Whether it accepts a connection, and answers what the host's file expects of it.
    pub fn check(&self) -> Result<Response> {
        self.0.call(&format!("tcp.check:{}", self.1), json!({}))
    }

    /// Sends `text`, and reads until the other side closes or the answer contains `until`.
    pub fn request(&self, text: &str, until: Option<&str>) -> Result<Response> {
        self.0.call(&format!("tcp.request:{}", self.1), json!({"send": text, "until": until}))
    }

    /// The certificate that it shows for a server name, which is not verified.
    pub fn certificate(&self, name: Option<&str>) -> Result<Certificate> {
        self.0.call(&format!("tcp.certificate:{}", self.1), json!({"name": name}))
    }
}

/// The runs of another worklet, as far as its `[reroute]` lets this one see and edit them.
pub struct Runs<'a>(pub(crate) &'a Context, pub(crate) &'a str);

impl Runs<'_> {
    /// One page of those in flight. `before` is the `next` of the page before.
    pub fn list(&self, before: Option<&str>) -> Result<RunPage> {
        self.0.call(&format!("runs.list:{}", self.1), json!({"before": before}))
    }

    /// Sends edits that [`Context::route`] has made and that have not been applied.
    pub fn edit(&self, run: &str, edits: &[crate::route::Edit<'_>]) -> Result<Amended> {
        self.0.call(&format!("runs.edit:{}", self.1), json!({"run": run, "edits": edits}))
    }
}
