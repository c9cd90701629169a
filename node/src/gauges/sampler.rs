//! Runs one probe on its schedule, and commits each sample together with the probe's state.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use futures_util::{FutureExt as _, TryFutureExt as _};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    time::MissedTickBehavior,
};
use tracing::{info, warn};
use wvm_adapters::{Answer, Coverage, Operation, Prepared, Sampling, catalogue};
use wvm_gauges::{Nature, Probe, Row, Signal};
use wvm_incidents::{Change, EntryKind, Heading, IncidentId, Note, Subject, Trouble};
use wvm_jacket::Scope;
use wvm_protocol::Lost;
use wvm_schemas::names_a_schema;
use wvm_store::RESTORED_ROW;
use wvm_types::{Capability, Effect, Event, Fault, Name, Span, Time, limits, text::printable, to_json};
use wvm_worklet::custody::{Job, Success};

use super::{
    Engine, EngineParts,
    probe::{Ask, Readings},
};
use crate::{
    ReadState, Unread,
    attempt::{Surroundings, attempt, overran},
    deployments::Deployed,
    runs::CallSource,
};

/// The names of a probe's rows in the journal.
const STATE_ROW: &str = "";
const LOST_ROW: &str = "lost";
/// The share of its `timeout` for which a probe's `call` waits for a service. The rest is for saying that it did not answer.
const PATIENCE: f64 = 0.8;
const SKIPPED_SHOWN: usize = 10;

pub(super) struct Sampler<'a> {
    parts: &'a Arc<EngineParts>,
    deployed: &'a Arc<Deployed>,
    gauge: &'a Name,
    probe: &'a Probe,
    readings: &'a Mutex<Readings>,
    /// The probe's stored state, once it has been read from the journal.
    stored: Option<Stored>,
    /// What the calls of the sample under way have not seen.
    coverage: Arc<Mutex<Coverage>>,
}

/// What the journal has of a probe.
struct Stored {
    state: Value,
    lost: Lost,
}

/// What came of giving events to the graph.
struct Given {
    /// The last of them. The graph need not copy an event that nothing else has.
    signals: Vec<Signal>,
    /// Why some events were left out, with how many each reason stands for.
    left_out: Vec<(usize, String)>,
}

impl<'a> Sampler<'a> {
    pub fn new(
        parts: &'a Arc<EngineParts>,
        deployed: &'a Arc<Deployed>,
        gauge: &'a Name,
        probe: &'a Probe,
        readings: &'a Mutex<Readings>,
    ) -> Self {
        Self { parts, deployed, gauge, probe, readings, stored: None, coverage: Arc::default() }
    }

    pub async fn run(mut self, mut on_until: watch::Receiver<Time>, mut asks: mpsc::Receiver<Ask>) {
        let mut ticks = tokio::time::interval(self.probe.every.duration());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let until = *on_until.borrow_and_update();
            let ask = tokio::select! {
                biased;
                _ = on_until.changed() => continue,
                Some(ask) = asks.recv() => Some(ask),
                _ = ticks.tick(), if self.parts.env.now() < until => None,
            };
            if ask.is_none() && self.parts.env.now() >= until {
                continue;
            }
            let shown = if ask.is_some() { usize::MAX } else { limits::SAMPLES_KEPT };
            let result = self.sample(shown).await.map_err(|why| format!("{why:#}"));
            if self.probe.follows_a_file() && result.is_ok() && self.readings.lock().status.lag_bytes > 0 {
                ticks.reset_immediately();
            }
            self.note(result.as_ref().err()).await;
            if let Some(ask) = ask {
                drop(ask.send(result));
            }
        }
    }

    async fn note(&self, unknown: Option<&String>) {
        let is_first;
        let was_unknown = {
            let status = &mut self.readings.lock().status;
            is_first = status.sampled.is_none() && status.unknown.is_none();
            status.sampled = unknown.is_none().then(|| self.parts.env.now()).or(status.sampled);
            std::mem::replace(&mut status.unknown, unknown.cloned()).is_some()
        };
        let (gauge, probe) = (self.gauge, &self.probe.id);
        match unknown {
            Some(why) if !was_unknown => {
                warn!(%gauge, %probe, "unknown: {}", printable(why));
                let event = self.parts.events.new_event(
                    "wvm.probe.unknown",
                    self.source(),
                    json!({"gauge": gauge, "probe": probe, "error": why}),
                );
                // A failed commit is logged where it fails, and the status above says that the probe is unknown.
                drop(self.give((Vec::new(), Nature::Sample), Vec::new(), 0).await);
                drop(self.parts.events.ingest(vec![event]).await);
            }
            None if was_unknown => info!(%gauge, %probe, "sampling again"),
            _ => {}
        }
        // The first sample also ends an incident that was opened before the daemon or the probe last started.
        if was_unknown != unknown.is_some() || is_first {
            drop(self.note_incident(unknown, was_unknown).await.inspect_err(|why| warn!(%gauge, %probe, "{why:#}")));
        }
    }

    async fn note_incident(&self, unknown: Option<&String>, was_unknown: bool) -> Result<()> {
        let EngineParts { env, name: host, journal, inbox, .. } = &**self.parts;
        let (gauge, probe, now) = (self.gauge, &self.probe.id, env.now());
        let subject = Subject::Probe { gauge: gauge.clone(), probe: probe.clone(), host: host.clone() };
        // A probe that comes and goes has one incident for each day.
        let today = IncidentId::of(&(&subject, now.as_millis() / Span::days(1).as_millis()));
        let open = journal.read(|journal| journal.open_incidents_of(&subject))?.pop().map(|record| record.id());
        let note = match unknown {
            Some(why) => {
                let summary = format!("Probe {gauge}/{probe} cannot see on {host}: {why}");
                let changes =
                    [Change::Trouble(Trouble::Lasting { lapses: None }), Change::entry(EntryKind::Blind, why)];
                Note::opening(open.unwrap_or(today), Heading::new(subject, summary, vec![host.clone()], now), changes)
            }
            None if open.is_none() && !was_unknown => return Ok(()),
            None => Note::ending(open.unwrap_or(today), now, EntryKind::Recovered, "the probe is sampling again"),
        };
        journal.commit_sparing_reserve(Vec::from_iter(inbox.write([note]))).await.map(drop)
    }

    async fn load(&self) -> Result<Stored> {
        // The last sample of a probe that this one replaces may be on its way to the journal.
        self.parts.graph.act(|_| ()).await?;
        let mut stored = Stored { state: json!({}), lost: Lost::default() };
        let mut is_restored = false;
        for (row, json) in self.parts.journal.read(|journal| journal.gauge_state(self.gauge, &self.probe.part))? {
            match row.as_str() {
                LOST_ROW => stored.lost = serde_json::from_slice(&json)?,
                RESTORED_ROW => is_restored = true,
                _ => stored.state = serde_json::from_slice(&json)?,
            }
        }
        if is_restored && self.probe.sampling == Some(Sampling::Lines) {
            // Rules may have acted on the lines after its cursor already, so it starts again at the end of each file.
            let reason = "the journal was restored or went backwards, so the lines since then are not read again";
            stored.state = json!({});
            stored.lost.add(1, 0, reason.into(), self.parts.env.now());
            let rows = [
                self.row(STATE_ROW, to_json(&stored.state)),
                self.row(LOST_ROW, to_json(&stored.lost)),
                Row { json: None, ..self.row(RESTORED_ROW, Vec::new()) },
            ];
            self.parts.graph.act(|engine| engine.host.rows.extend(rows)).await?;
        }
        let lost = &mut self.readings.lock().status.lost;
        if lost.count < stored.lost.count {
            *lost = stored.lost.clone();
        }
        Ok(stored)
    }

    /// Gives the last `shown` of the sample's events.
    async fn sample(&mut self, shown: usize) -> Result<Vec<Signal>> {
        let stored = match self.stored.take() {
            Some(stored) => stored,
            None => self.load().await?,
        };
        let job = self.job(stored.state).map_err(anyhow::Error::msg)?;
        self.coverage = Arc::default();
        let Success { output, state } = self.perform(&job).await.map_err(anyhow::Error::msg)?;
        let coverage = std::mem::take(&mut *self.coverage.lock());
        let kind = format!("{}.{}", self.gauge, self.probe.id);
        let source = self.source();
        let mut unfit = Vec::new();
        let events =
            self.probe.events(output, |data| self.parts.events.new_event(&kind, source.clone(), data), &mut unfit);
        let events = events.map_err(anyhow::Error::msg)?;

        // A gap is committed with the cursor that has passed it, so that no restart hides it.
        let mut lost = self.readings.lock().status.lost.clone();
        for loss in &coverage.lost {
            lost.add(1, loss.bytes, format!("{}: {}", loss.file, loss.reason), self.parts.env.now());
        }
        for reason in unfit {
            lost.add(1, 0, reason, self.parts.env.now());
        }
        let state = state.filter(|state| *state != job.state);
        let mut rows = Vec::from_iter(state.as_ref().map(|state| self.row(STATE_ROW, to_json(state))));
        rows.extend((lost != stored.lost).then(|| self.row(LOST_ROW, to_json(&lost))));
        let Given { signals, left_out } = self.give(events, rows, shown).await?;
        self.stored = Some(Stored { state: state.unwrap_or(job.state), lost: lost.clone() });
        for (count, reason) in left_out {
            lost.add(count as u64, 0, reason, self.parts.env.now());
        }
        self.show(&coverage, lost);
        self.keep(&signals);
        Ok(signals)
    }

    fn row(&self, row: &str, json: Vec<u8>) -> Row {
        Row { gauge: self.gauge.clone(), part: self.probe.part.clone(), row: row.into(), json: Some(json) }
    }

    /// A `call` runs no code of its author's, so it needs no sandbox, and is not held to the limit of a junction's output.
    async fn perform(&mut self, job: &Job) -> Result<Success, String> {
        let call = job.needs.first().filter(|call| catalogue::operation(call).is_some_and(Operation::takes_a_grant));
        let Some((call, sampling)) = call.zip(self.probe.sampling) else {
            let parts = self.parts;
            let memory_bytes = parts.settings.get().limits.junction_bytes();
            let ended =
                attempt(parts.modules.load(job.module, &[]), memory_bytes, job, self, std::future::pending()).await;
            return ended.result.map_err(|failure| failure.error);
        };
        let mut args = job.args["args"].clone();
        if let (Sampling::Lines, Some(cursor)) = (sampling, job.state.get("cursor")) {
            args["cursor"] = cursor.clone();
        }
        let prepared = self.prepare(call, args).map_err(|fault| fault.to_string())?;
        let answer = tokio::time::timeout(job.timeout.duration(), prepared.perform).await;
        let mut answer = answer.map_err(|_| overran(job.timeout).error)?.map_err(|fault| fault.to_string())?.value;
        Ok(match sampling {
            Sampling::Whole => Success { output: answer, state: None },
            Sampling::Series => Success { output: answer["series"].take(), state: None },
            Sampling::Lines => {
                Success { output: line_items(&mut answer), state: Some(json!({"cursor": answer["cursor"].take()})) }
            }
        })
    }

    /// Commits a sample with the probe's new state, unless the gauge has been replaced meanwhile.
    async fn give(&self, (events, nature): (Vec<Event>, Nature), rows: Vec<Row>, shown: usize) -> Result<Given> {
        let (deployed, gauge, id) = (self.deployed.clone(), self.gauge.clone(), self.probe.id.clone());
        let give = move |engine: &mut Engine, events: Vec<Event>| {
            let mut probes = deployed.gauge.iter().flat_map(|it| &it.probes);
            let probe = probes.find(|it| it.id == id).context("the gauge lacks the probe")?;
            let mut keyless = Vec::new();
            let signals = probe.signals((events, nature), &mut keyless).map_err(anyhow::Error::msg)?;
            let last = signals[signals.len().saturating_sub(shown)..].to_vec();
            if engine.running.get(&gauge).is_some_and(|(running, _)| running.version() == deployed.version()) {
                engine.host.rows.extend(rows);
                engine.graph.sample((&gauge, &id), signals, &mut engine.host);
            }
            Ok(Given { signals: last, left_out: keyless.into_iter().map(|reason| (1, reason)).collect() })
        };
        let is_plain =
            self.probe.schema.is_none() && self.probe.packager.is_none() && !events.iter().any(names_a_schema);
        if is_plain || events.is_empty() {
            return self.parts.graph.act(move |engine| give(engine, events)).await?;
        }
        let unread = events.into_iter().filter_map(|event| self.package(event)).collect();
        let read = self
            .parts
            .schemas
            .read(unread, move |engine, passed| give(engine, passed.into_iter().map(|it| it.event).collect()));
        let (mut given, verdicts) = read.await?;
        if verdicts.dead > 0 {
            given.left_out.push((verdicts.dead, "an event is a dead letter: `wvm events --dead` says why".into()));
        }
        Ok(given)
    }

    fn show(&self, coverage: &Coverage, lost: Lost) {
        let status = &mut self.readings.lock().status;
        // A log whose every line is lost would otherwise fill the daemon's own.
        let is_news = lost.count > status.lost.count && lost.reason != status.lost.reason;
        if let Some(reason) = lost.reason.as_ref().filter(|_| is_news) {
            warn!(gauge = %self.gauge, probe = %self.probe.id, "lost: {}", printable(reason));
        }
        status.lost = lost;
        status.lag_bytes = coverage.lag_bytes;
        status.behind_since =
            (coverage.lag_bytes > 0).then(|| status.behind_since.unwrap_or_else(|| self.parts.env.now()));
        status.unknown_values = coverage.unknown_values;
        status.skipped_files = coverage.skipped.len();
        let shown = coverage.skipped.iter().take(SKIPPED_SHOWN);
        status.skipped = shown.map(|it| format!("{}: {}", it.file, it.error)).collect();
    }

    fn package(&self, mut event: Event) -> Option<Unread> {
        event.attributes.extend(self.probe.schema.as_deref().map(|uri| ("dataschema".into(), uri.into())));
        let line = event.data["line"].as_str().unwrap_or_default().to_owned();
        let read_state = match self.probe.packager.as_ref().map_or(Ok(true), |it| it.package(&line, &mut event)) {
            Ok(is_match) => is_match.then_some(ReadState::New)?,
            Err(why) => ReadState::Malformed(why),
        };
        Some(Unread { event, probe: Some((self.gauge.clone(), self.probe.id.clone())), read_state })
    }

    fn keep(&self, signals: &[Signal]) {
        let samples = &mut self.readings.lock().samples;
        samples
            .extend(signals[signals.len().saturating_sub(limits::SAMPLES_KEPT)..].iter().map(|it| to_json(&it.event)));
        while samples.len() > limits::SAMPLES_KEPT
            || samples.iter().map(Vec::len).sum::<usize>() > limits::SAMPLE_BYTES_KEPT
        {
            samples.pop_front();
        }
    }

    fn job(&self, state: Value) -> Result<Job, String> {
        let (now, expires, action) = (self.parts.env.now(), self.deployed.expires(), &self.probe.action);
        if now > expires {
            return Err(format!("the gauge was signed until {expires}: apply it again"));
        }
        let settings = self.parts.settings.get();
        let host = if action.reads("host") { settings.machine.facts() } else { Value::Null };
        let (needs, me) = (action.needs(&Value::Null)?, &settings.signer.identity);
        let module =
            *self.deployed.deployment.modules.get(&action.junction.module).ok_or("the gauge lacks the module")?;
        let args = action.arguments(&Scope::at(now).with("host", &host), &needs)?;
        let context = Job::context(self.gauge, self.probe.id.as_str(), 1, me, false);
        Ok(Job {
            needs,
            ..Job::new((module, action.junction.name.clone()), (args, state), context, self.probe.timeout)
        })
    }

    fn call_source(&self) -> CallSource {
        let signer = self.deployed.signer.clone();
        CallSource { runs: self.parts.runs.clone(), signer, source: self.source(), chain: 0, worklet: None }
    }

    fn source(&self) -> String {
        format!("/gauges/{}/probes/{}", self.gauge, self.probe.id)
    }
}

/// The data of an event for each line in an answer of `files.follow`.
fn line_items(answer: &mut Value) -> Value {
    let mut take = |key: &str| if let Value::Array(items) = answer[key].take() { items } else { Vec::new() };
    let mut files = take("files").into_iter();
    let item = |line: Value| {
        let file = files.next().map(|file| ("file", file));
        Value::from_iter([("line", line)].into_iter().chain(file))
    };
    take("lines").into_iter().map(item).collect()
}

impl Surroundings for Sampler<'_> {
    const HAS_ROUTE: bool = false;

    fn now(&self) -> Time {
        self.parts.env.now()
    }

    fn prepare(&mut self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        // A junction may make several calls, and none can be told how much of the time is its own.
        let patience = self.probe.action.is_call().then(|| self.probe.timeout.duration().mul_f64(PATIENCE));
        let prepared = self.call_source().prepare(call, args, patience)?;
        if prepared.effect == Effect::Change && !catalogue::operation(call).is_some_and(|it| it.is_open_to_probes) {
            return Err(may_only_read(call));
        }
        let coverage = self.coverage.clone();
        let note = move |answer: &Answer| coverage.lock().merge(&answer.coverage);
        Ok(Prepared { perform: prepared.perform.inspect_ok(note).boxed(), ..prepared })
    }

    /// The one change that gets this far is a launch, which its rule commits.
    async fn mark(&mut self, _: &Capability) -> Result<(), Fault> {
        Ok(())
    }

    async fn emit(&mut self, kind: &str, data: Value) -> Result<(), Fault> {
        if self.probe.emits.iter().all(|declared| declared != kind) {
            return Err(Fault::Denied(format!("`{kind}` is not among the probe's `emits`: add it there")));
        }
        self.call_source().emit(kind, data).await
    }
}

fn may_only_read(call: &Capability) -> Fault {
    let fix = if catalogue::effect(call).is_none() {
        ": if it only looks, say so in the host's file, as with `effect = \"read\"`"
    } else {
        ""
    };
    Fault::Denied(format!("`{call}` is a change, and a probe may only read{fix}"))
}
