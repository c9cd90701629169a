//! Limits, tried at their edge and far past it, with a cap on the memory and the processor time of what meets them.

mod adapters;
mod files;
mod gauges;
mod hosts;
mod junctions;
mod names;
mod runs;
mod schemas;

use std::{
    cell::{Cell, RefCell},
    fs::{self, File},
    ops::Deref,
    process::Command,
};

use futures_util::{StreamExt as _, stream};
use serde_json::{Value, json};
use wvm::operator::Operator;
use wvm_fleet::clock;
use wvm_types::{
    Document,
    limits::{self, KIB, MIB},
};

use crate::harness::*;

/// Going over either ends the process, and so fails the test.
const CAPPED: &str = "prlimit --data=1073741824 --cpu=300";

/// What the product gave, or the words with which it refused or cut.
type Tried<T = Value> = Result<T, String>;

fn each(count: usize, between: &str, item: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..count).map(item)).join(between)
}

fn x(count: usize) -> String {
    "x".repeat(count)
}

/// For a limit that cuts or drops, and does not refuse.
fn all_of(given: usize, kept: usize) -> Tried<()> {
    if kept >= given { Ok(()) } else { Err(format!("kept {kept}.")) }
}

fn count(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

/// A fleet under the cap. It fails the test at the end if any limit was missed, so that one run shows them all.
struct Trial {
    fleet: TestFleet,
    misses: RefCell<Vec<String>>,
}

impl Deref for Trial {
    type Target = TestFleet;

    fn deref(&self) -> &TestFleet {
        &self.fleet
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        let misses = self.misses.take().join("\n");
        if std::thread::panicking() {
            return eprintln!("{misses}");
        }
        assert!(misses.is_empty(), "{misses}");
        self.fleet.fleet.hosts.first().inspect(|it| assert!(is_running(it.pid), "the daemon has died"));
    }
}

impl Trial {
    fn offline() -> Self {
        Self { fleet: TestFleet::empty(), misses: RefCell::default() }
    }

    fn of(hosts: &[&str], adapters: &str) -> Self {
        let mut trial = Self::offline();
        hosts.iter().for_each(|name| trial.fleet.add(name, "fleet=test", adapters));
        hosts.iter().for_each(|name| trial.fleet.start_under(name, CAPPED));
        trial
    }

    /// The size `limit` must be taken, and the size `far` refused in a few words that have `named` in them.
    fn both<T>(&self, named: &str, (limit, far): (usize, usize), attempt: impl Fn(usize) -> Tried<T>) {
        let miss = match (attempt(limit), attempt(far)) {
            (Err(why), _) => format!("{limit} was refused: {why}"),
            (_, Ok(_)) => format!("{far} was taken"),
            (_, Err(why)) if why.len() > 8 * KIB => format!("{far} was refused in {} bytes: {why}", why.len()),
            (_, Err(why)) if !why.replace(',', "").contains(named) => format!("{far} was refused with: {why}"),
            _ => return,
        };
        self.misses.borrow_mut().push(format!("{named}: {miss:.400}"));
    }

    /// The same for things that add up: each one up to `limit` must be taken, and none from there to `far`.
    fn fill<T>(&self, named: &str, (limit, far): (usize, usize), add: impl AsyncFn(usize) -> Tried<T>) {
        let next = Cell::new(0);
        self.both(named, (limit, far), |end| {
            let results = stream::iter(next.replace(end)..end).map(|it| add(it)).buffered(16);
            let results: Vec<_> = self.runtime.block_on(results.map(|it| it.map(drop)).collect());
            let telling = results.iter().find(|it| it.is_ok() == (end == far));
            telling.unwrap_or(&results[0]).clone()
        });
    }

    /// Writes a file that has a hole after its text.
    fn write_sized(&self, path: &str, text: &str, bytes: usize) {
        File::options().write(true).open(self.write(path, text)).unwrap().set_len(bytes as u64).unwrap();
    }

    fn capped(&self, args: &[&str]) -> Output {
        let mut command = Command::new("prlimit");
        command.args(CAPPED.split(' ').skip(1)).arg(WVM).args(args);
        wvm(command.env("WVM_HOME", self.fleet.fleet.home()).current_dir(&self.fleet.fleet.dir))
    }

    /// Runs a command, and gives what it printed if that is JSON.
    fn order(&self, args: &[&str]) -> Tried {
        let Output { status, stdout, stderr } = self.capped(args);
        let printed = serde_json::from_str::<Value>(&stdout);
        match status {
            Some(0) => Ok(printed.unwrap_or_default()),
            Some(1..=4) => {
                Err(printed.ok().and_then(|it| Some(it.get("error")?.to_string())).unwrap_or(stderr + &stdout))
            }
            _ => panic!("wvm {} ended with {status:?}: {stderr}", args[0]),
        }
    }

    /// Runs a worklet with this text after its name, and gives the report.
    fn try_run(&self, manifest: &str) -> Tried {
        self.write("worklet.toml", &format!("name = \"w\"\n{manifest}"));
        self.order(&["run", "worklet.toml", "--json"])
    }

    /// Makes one adapter call, and gives its answer.
    fn try_call(&self, capability: &str, with: &str) -> Tried {
        let step = format!("[[step]]\nid = \"s\"\ncall = \"{capability}\"\nwith = {{ {with} }}");
        self.try_run(&step).map(|mut run| run["trail"][0]["output"].take())
    }

    /// Posts to the ingest listener of `a`. A dead letter counts as a refusal.
    fn try_ingest(&self, kind: &str, body: &str) -> Tried<()> {
        let host = self.host("a");
        let headers = format!("Authorization: Bearer {}\r\nContent-Type: {kind}\r\n", host.ingest_token);
        let (status, answer) = http(&host.ingest, "POST /v1/events", &headers, body).unwrap();
        if status / 100 == 2 && !answer.contains("\"dead\"") { Ok(()) } else { Err(answer) }
    }

    /// Posts these events, each given as its number and the JSON of its data.
    fn try_events(&self, numbers: std::ops::Range<usize>, data: &str) -> Tried<()> {
        let event = |it| format!(r#"{{"specversion":"1.0","id":"{it}","source":"s","type":"t","data":{data}}}"#);
        let events = Vec::from_iter(numbers.map(event)).join(",");
        self.try_ingest("application/cloudevents-batch+json", &format!("[{events}]"))
    }

    /// For more requests than there is time to start commands for.
    fn client(&self) -> Client {
        Client(Operator::open(&self.fleet.fleet.home()).unwrap())
    }

    /// Puts the junctions of `agents/misbehave` in the fleet's folder.
    fn with_junctions(self) -> Option<Self> {
        fs::copy(build(&in_repository("agents/misbehave"))?, self.path("junctions.wasm")).unwrap();
        Some(self)
    }
}

/// The keys of a step or a probe that runs `swell`, which does one thing as often and as large as it is told.
fn swell(with: &str) -> String {
    format!("run = '#swell'\nwith = {{ {with} }}\n")
}

struct Client(Operator);

impl Client {
    async fn post(&self, path: &str, body: &impl serde::Serialize) -> Tried {
        let answer = self.0.exchange(http::Method::POST, path, wvm_types::to_json(body).into()).await;
        answer.map(|it| serde_json::from_slice(&it).unwrap_or_default()).map_err(|why| why.to_string())
    }

    async fn post_signed(&self, path: &str, document: &impl Document) -> Tried {
        self.post(path, &self.0.signer().sign(document)).await
    }
}
