//! `wvm test` for a gauge: a file of events goes through the real graph of each host, on a clock that jumps.

use std::sync::Arc;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::PathBuf,
};

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use wvm_fleet::{Authority, Enrolment, clock, new_key};
use wvm_gauges::{Alias, Audience, Crossing, Gauge, Graph, Host, Launch, Placed, RunState, Signal};
use wvm_node::{Guests as _, Limits, sealed::Sealed};
use wvm_sandbox::Sandbox;
use wvm_types::{Digest, Event, Identity, Name, Object, Problems, RunId, Span, Time, limits, text::hint};
use wvm_worklet::Cause;

use crate::files;
use crate::{GAUGE_FILE, GaugeFiles, Own, Verdict, script::mismatch};

/// Enough for a day of a window that is reported ten times a second.
const WAKES: u32 = 1_000_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Script {
    version: Option<u32>,
    replay: PathBuf,
    gauge: Option<PathBuf>,
    /// Those that send no event, besides.
    #[serde(default)]
    hosts: Vec<Name>,
    /// From the start. The clock stops there, or at the last event.
    #[serde(default)]
    until: Span,
    #[serde(default)]
    run_time: Span,
    expect: Expect,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expect {
    #[serde(default)]
    dispatches: Vec<Value>,
    events: Option<Value>,
    bindings: Option<Value>,
    /// How many events may be set aside.
    #[serde(default)]
    set_aside: u64,
}

#[derive(Deserialize)]
struct Line {
    at: Option<Span>,
    time: Option<Time>,
    host: Option<Name>,
    #[serde(rename = "type")]
    kind: String,
    id: Option<String>,
    source: Option<String>,
    #[serde(default)]
    data: Value,
    #[serde(flatten)]
    attributes: BTreeMap<String, Value>,
}

/// The hosts' side of it.
struct Outside<'a> {
    files: &'a GaugeFiles,
    start: Time,
    now: Time,
    run_time: Span,
    runs: BTreeMap<RunId, Time>,
    raised: VecDeque<Event>,
    crossings: VecDeque<(Name, Crossing)>,
    dispatches: Vec<Value>,
    events: Vec<Value>,
    bindings: Vec<Value>,
}

impl Host for Outside<'_> {
    fn now(&self) -> Time {
        self.now
    }

    fn recall(&self, _: &Name, _: &str) -> Vec<(String, Vec<u8>)> {
        Vec::new()
    }

    fn run_state(&self, run: RunId) -> RunState {
        if self.runs.get(&run).is_some_and(|ends| self.now < *ends) { RunState::InFlight } else { RunState::Ended }
    }

    fn is_silenced(&self, _: &Name, _: &Name, _: &str) -> bool {
        false
    }

    fn may_read(&self, _: &Identity, _: &str) -> Result<(), String> {
        Ok(())
    }

    fn launch(&mut self, _: &Name, launch: &Launch, cause: Cause) -> Result<RunId, String> {
        let (worklet, fixed) = &self.files.worklets[&launch.template()];
        let params = worklet.plan.bind(&fixed.clone().into_iter().chain(cause.params).collect::<Object>())?;
        let (at, run) = (self.now.since(self.start), Digest::of(&self.runs.len().to_le_bytes()).into());
        self.dispatches.push(
            json!({"at": at, "rule": launch.rule, "key": cause.key, "worklet": worklet.plan.name, "params": params}),
        );
        self.runs.insert(run, self.now + self.run_time);
        Ok(run)
    }

    fn raise(&mut self, _: &Name, event: Event) -> Result<(), String> {
        self.events.push(
            json!({"at": self.now.since(self.start), "type": event.kind, "host": event.host, "data": event.data}),
        );
        self.raised.push_back(Event { id: format!("raised-{}", self.events.len()), ..event });
        Ok(())
    }

    fn bind(&mut self, _: &Name, Alias { name, to, .. }: Alias) -> Result<(), String> {
        let last = self.bindings.iter().rfind(|it| it["name"] == json!(name));
        if last.is_none_or(|it| it["to"] != json!(to)) {
            self.bindings.push(json!({"at": self.now.since(self.start), "name": name, "to": to}));
        }
        Ok(())
    }

    fn send(&mut self, to: &Name, crossing: Crossing) {
        self.crossings.push_back((to.clone(), crossing));
    }

    fn show(&mut self, _: &str, _: &Value) {}
}

struct Fleet<'a> {
    graphs: BTreeMap<Name, Graph>,
    outside: Outside<'a>,
    identity: &'a Identity,
    sandbox: &'a Arc<Sandbox>,
    wakes: u32,
}

impl Fleet<'_> {
    fn take(&mut self, event: Event) -> Result<(), String> {
        let (gauge, outside) = (&self.outside.files.gauge, &mut self.outside);
        let Some(graph) = self.graphs.get_mut(&event.host) else { return Ok(()) };
        match gauge.probes.iter().find(|probe| event.kind == format!("{}.{}", gauge.name, probe.id)) {
            Some(probe) => {
                let mut lost = Vec::new();
                let events = probe.events(event.data.clone(), |data| Event { data, ..event.clone() }, &mut lost)?;
                let signals = probe.signals(events, &mut lost)?;
                lost.pop().map_or(Ok(()), Err)?;
                graph.sample((&gauge.name, &probe.id), signals, outside);
            }
            None => graph.take(Signal::arisen(event), Audience::AllBut(&[]), outside),
        }
        Ok(())
    }

    /// Does all that is left to do, and then all that falls due until `time`.
    async fn advance(&mut self, time: Time) -> Result<()> {
        let files = self.outside.files;
        let memory_bytes = Limits::default().junction_bytes();
        loop {
            if let Some(event) = self.outside.raised.pop_front() {
                self.take(event).map_err(anyhow::Error::msg)?;
            } else if let Some((to, crossing)) = self.outside.crossings.pop_front() {
                self.graphs.get_mut(&to).context("the hub is gone")?.receive(crossing, &mut self.outside);
            } else if let Some((graph, tasks)) = self
                .graphs
                .values_mut()
                .find_map(|graph| Some(graph.tasks()).filter(|it| !it.is_empty()).map(|it| (graph, it)))
            {
                for task in tasks {
                    let load = |digest| self.sandbox.clone().load(digest, &files.uploads);
                    let ticket = task.ticket;
                    let sealed = Sealed { host: self.identity, now: self.outside.now, memory_bytes };
                    let result = sealed.operate(task, &files.modules, load).await;
                    graph.finish(ticket, result, &mut self.outside);
                }
            } else if let Some(due) = self.graphs.values().filter_map(Graph::due).min().filter(|due| *due <= time) {
                (self.outside.now, self.wakes) = (due.max(self.outside.now), self.wakes + 1);
                ensure!(self.wakes <= WAKES, "the gauge has woken {WAKES} times: replay a shorter stretch");
                for graph in self.graphs.values_mut() {
                    graph.wake(&mut self.outside);
                    graph.changes();
                }
            } else {
                self.outside.now = time.max(self.outside.now);
                return Ok(());
            }
        }
    }
}

/// A slip must not make a test pass. A line with a `source` is a whole CloudEvent, which may have any type and attributes.
fn check_line(gauge: &Gauge, (kind, has_source): (&str, bool), attributes: &BTreeMap<String, Value>) -> Result<()> {
    if let Some(key) = attributes.keys().next().filter(|_| !has_source) {
        bail!("unknown key `{key}`: {}", hint(key, ["at", "time", "host", "type", "data", "id", "source"]));
    }
    let (id, ids) =
        (kind.strip_prefix(&format!("{}.", gauge.name)), || gauge.probes.iter().map(|probe| probe.id.as_str()));
    if let Some(id) = id.filter(|id| !has_source && !gauge.probes.is_empty() && ids().all(|it| it != *id)) {
        bail!("the gauge has no probe `{id}`: {}. For another event of that type, give a \"source\"", hint(id, ids()));
    }
    Ok(())
}

pub async fn replay(file: PathBuf, sandbox: &Arc<Sandbox>) -> Result<Verdict> {
    let script = files::source(&file)?.load(|script: Script| {
        let mut problems = Problems::default();
        problems.check_version(script.version);
        problems.finish(script)
    })?;
    let (dir, default_host) = (files::folder_of(&file), "host-1".parse::<Name>().map_err(anyhow::Error::msg)?);
    let (files, path) = (
        GaugeFiles::load(&dir.join(script.gauge.unwrap_or(PathBuf::from("..").join(GAUGE_FILE))), Own::Build)?,
        dir.join(&script.replay),
    );
    ensure!(!files.gauge.reads_names(), "a replay has no name tree, so it cannot feed a gauge that reads from a /name");
    let (text, place) =
        (files::text(&path, limits::REPLAY_BYTES)?, |index: usize| format!("{}:{}", path.display(), index + 1));
    // They are read twice, since all of them together would take many times the file's size.
    let lines = || {
        let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
        lines
            .map(|(index, line)| anyhow::Ok((index, serde_json::from_str::<Line>(line).with_context(|| place(index))?)))
    };
    // With `at`, it starts at midnight, so that windows line up with it.
    let start = lines()
        .next()
        .transpose()?
        .and_then(|(_, first)| first.time.filter(|_| first.at.is_none()))
        .unwrap_or(Time::from_millis(1_893_456_000_000));
    let mut hosts = BTreeSet::from_iter(script.hosts);
    for line in lines() {
        hosts.insert(line?.1.host.unwrap_or(default_host.clone()));
    }
    let mut hosts = Vec::from_iter(hosts);
    hosts.extend(hosts.is_empty().then(|| default_host.clone()));
    let signer = Authority::new(clock::now())?
        .enrol(&Enrolment::host(default_host.clone(), Default::default()), new_key(), clock::now())?
        .signer;
    let (runs, raised, crossings, dispatches, events, bindings) = Default::default();
    let mut outside = Outside {
        files: &files,
        start,
        now: start,
        run_time: script.run_time,
        runs,
        raised,
        crossings,
        dispatches,
        events,
        bindings,
    };
    let placed = [Placed {
        gauge: files.gauge.clone(),
        signer: signer.identity.clone(),
        issued: start,
        runs_here: true,
        hub: hosts.first().cloned(),
        hosts: hosts.clone(),
    }];
    let mut graphs: BTreeMap<Name, Graph> = hosts.into_iter().map(|host| (host.clone(), Graph::new(host))).collect();
    graphs.values_mut().for_each(|graph| graph.rebuild(&placed, &[], &mut outside));
    let mut fleet = Fleet { graphs, outside, identity: &signer.identity, sandbox, wakes: 0 };
    for line in lines() {
        let (index, Line { at, time, host, kind, id, source, data, mut attributes }) = line?;
        let arrival = at
            .map(|at| start + at)
            .or(time)
            .with_context(|| format!("{}: say when it comes, with \"at\" or \"time\"", place(index)))?;
        ensure!(
            at.is_none() || arrival >= fleet.outside.now,
            "{}: its \"at\" is before that of the line above",
            place(index)
        );
        fleet.advance(arrival).await?;
        attributes.remove("specversion");
        check_line(&files.gauge, (&kind, source.is_some()), &attributes).with_context(|| place(index))?;
        let (id, source) = (id.unwrap_or((index + 1).to_string()), source.unwrap_or("/replay".into()));
        let event = Event::new(&kind, source, id, time.unwrap_or(arrival), host.unwrap_or(default_host.clone()), data);
        fleet.take(Event { attributes, ..event }).map_err(anyhow::Error::msg).with_context(|| place(index))?;
    }
    fleet.advance(fleet.outside.now.max(start + script.until)).await?;
    let Fleet { mut graphs, outside, .. } = fleet;
    let nodes: Vec<_> =
        graphs.values_mut().flat_map(|graph| graph.status(outside.now)).filter(|node| node.set_aside > 0).collect();
    let (replay, expect) = (
        json!({"dispatches": outside.dispatches, "events": outside.events, "bindings": outside.bindings}),
        script.expect,
    );
    let mut failures = Vec::from_iter(mismatch("dispatches", &expect.dispatches.into(), &replay["dispatches"]));
    failures.extend(expect.events.and_then(|events| mismatch("events", &events, &replay["events"])));
    failures.extend(expect.bindings.and_then(|bindings| mismatch("bindings", &bindings, &replay["bindings"])));
    if nodes.iter().map(|node| node.set_aside).sum::<u64>() != expect.set_aside {
        failures.push(format!("set_aside: expected {} events", expect.set_aside));
        failures.extend(
            nodes
                .into_iter()
                .map(|it| format!("`{}` set {} aside: {}", it.operator, it.set_aside, it.error.unwrap_or_default())),
        );
    }
    Ok(Verdict { file, failures, run: None, replay })
}
