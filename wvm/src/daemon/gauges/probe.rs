//! Runs one probe on its schedule. It is a junction like any other, which may only read.

use std::{collections::VecDeque, sync::Arc};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::MissedTickBehavior,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};
use wvm_adapters::Prepared;
use wvm_fleet::clock;
use wvm_gauges::{Gauge, Nature, Probe, Row, Signal};
use wvm_jacket::Scope;
use wvm_schemas::names_a_schema;
use wvm_types::{Capability, Effect, Event, Fault, Name, Time, limits, text::printable, to_json};
use wvm_worklet::custody::{Job, Success};

use super::{Deployed, Engine};
use crate::{
    attempt::{Surroundings, attempt},
    daemon::{
        Node,
        schemas::{Standing, Unread},
    },
    journal::gauges,
    protocol::ProbeStatus,
};

/// A file that gives this many lines at once may have more, and is read again without waiting.
const BACKLOG: usize = limits::FILE_READ_BYTES / limits::LINE_BYTES / 2;
const ASKS: usize = 16;

type Ask = oneshot::Sender<Result<Vec<Signal>, String>>;

/// A probe's state and its latest samples, which are not worth a write each.
#[derive(Default)]
struct Readings {
    status: ProbeStatus,
    samples: VecDeque<Vec<u8>>,
}

/// A probe that is running.
pub struct Sampling {
    readings: Arc<Mutex<Readings>>,
    on_until: watch::Sender<Time>,
    asks: mpsc::Sender<Ask>,
    _task: AbortOnDropHandle<()>,
}

impl Sampling {
    pub fn start_all(node: &Arc<Node>, deployed: &Arc<Deployed>) -> Vec<Self> {
        let (warming, modules) = (node.clone(), deployed.modules.clone());
        tokio::spawn(async move { warming.prefetch(&modules, &[]).await });
        let start = |(gauge, index): (&Arc<Gauge>, usize)| {
            let (readings, (on_until, switch), (asks, asked)) =
                (Arc::<Mutex<Readings>>::default(), watch::channel(Time::default()), mpsc::channel(ASKS));
            let (node, deployed, gauge, shared) = (node.clone(), deployed.clone(), gauge.clone(), readings.clone());
            let task = tokio::spawn(async move {
                let (probe, gauge) = (&gauge.probes[index], &gauge.name);
                Sampler { node: &node, deployed: &deployed, gauge, probe, readings: &shared, state: None }
                    .run(switch, asked)
                    .await;
            });
            Self { readings, on_until, asks, _task: AbortOnDropHandle::new(task) }
        };
        deployed
            .gauge
            .iter()
            .flat_map(|gauge| (0..gauge.probes.len()).map(move |index| (gauge, index)))
            .map(start)
            .collect()
    }

    pub fn keep_on(&self, until: Time) {
        self.on_until.send_if_modified(|known| std::mem::replace(known, until) != until);
    }

    pub fn status(&self, gauge: &Name, probe: &Probe) -> ProbeStatus {
        let types = [format!("{gauge}.{}", probe.id)].into_iter().chain(probe.emits.clone()).collect();
        ProbeStatus { active: clock::now() < *self.on_until.borrow(), types, ..self.readings.lock().status.clone() }
    }

    pub fn samples(&self) -> Vec<Event> {
        self.readings.lock().samples.iter().filter_map(|json| serde_json::from_slice(json).ok()).collect()
    }

    /// Takes a sample now, whether the probe is on or not.
    pub fn ask(&self) -> impl Future<Output = Result<Vec<Signal>>> + use<> {
        let (reply, answer) = oneshot::channel();
        let asked = self.asks.try_send(reply).ok();
        async move {
            asked.and(answer.await.ok()).context("the probe is busy, or was replaced")?.map_err(anyhow::Error::msg)
        }
    }
}

struct Sampler<'a> {
    node: &'a Arc<Node>,
    deployed: &'a Arc<Deployed>,
    gauge: &'a Name,
    probe: &'a Probe,
    readings: &'a Mutex<Readings>,
    /// Nothing until it has been read from the journal.
    state: Option<Value>,
}

impl Sampler<'_> {
    async fn run(mut self, mut on_until: watch::Receiver<Time>, mut asks: mpsc::Receiver<Ask>) {
        let mut ticks = tokio::time::interval(self.probe.every.duration());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let until = *on_until.borrow_and_update();
            let ask = tokio::select! {
                _ = ticks.tick(), if clock::now() < until => None,
                Some(ask) = asks.recv() => Some(ask),
                _ = on_until.changed() => continue,
            };
            if ask.is_none() && clock::now() >= until {
                continue;
            }
            let result = self.sample().await.map_err(|why| format!("{why:#}"));
            if self.probe.follows_a_file && result.as_ref().is_ok_and(|lines| lines.len() >= BACKLOG) {
                ticks.reset_immediately();
            }
            self.note(result.as_ref().err()).await;
            ask.into_iter().zip([result]).for_each(|(ask, result)| drop(ask.send(result)));
        }
    }

    async fn note(&self, unknown: Option<&String>) {
        let was_unknown = {
            let status = &mut self.readings.lock().status;
            status.sampled = unknown.is_none().then(clock::now).or(status.sampled);
            std::mem::replace(&mut status.unknown, unknown.cloned()).is_some()
        };
        let (gauge, probe) = (self.gauge, &self.probe.id);
        match unknown {
            Some(why) if !was_unknown => {
                warn!(%gauge, %probe, "unknown: {}", printable(why));
                let event = self.node.new_event(
                    "wvm.probe.unknown",
                    self.source(),
                    json!({"gauge": gauge, "probe": probe, "error": why}),
                );
                drop((self.give((Vec::new(), Nature::Sample), None).await, self.node.ingest(vec![event]).await));
            }
            None if was_unknown => info!(%gauge, %probe, "sampling again"),
            _ => {}
        }
    }

    async fn sample(&mut self) -> Result<Vec<Signal>> {
        let (node, gauge, id, part) = (self.node, self.gauge.clone(), &self.probe.id, self.probe.part.clone());
        let before = match self.state.take() {
            Some(state) => state,
            None => {
                // The last sample of a probe that this one replaces may be on its way to the journal.
                node.gauges.act(|_| ()).await?;
                let stored = node.journal.look(|db| gauges::load_state(db, &gauge, &part))?.pop();
                stored.map_or(Ok(json!({})), |(_, json)| serde_json::from_slice(&json))?
            }
        };
        let job = self.job(before).map_err(anyhow::Error::msg)?;
        let ended = attempt(node.sandbox(), node.module(job.module, &[]), &job, self, std::future::pending()).await;
        let Success { output, state: after } = ended.result.map_err(|failure| anyhow::Error::msg(failure.error))?;
        let (kind, source) = (format!("{gauge}.{id}"), self.source());
        let events = self
            .probe
            .events(output, |data| node.new_event(&kind, source.clone(), data))
            .map_err(anyhow::Error::msg)?;
        let after = after.filter(|after| *after != job.state);
        let row = after.as_ref().map(|after| Row {
            gauge: gauge.clone(),
            part,
            row: String::new(),
            json: Some(to_json(after)),
        });
        let signals = self.give(events, row).await?;
        self.keep(&signals);
        self.state = Some(after.unwrap_or(job.state));
        Ok(signals)
    }

    /// Commits a sample with the probe's new state, unless the gauge has been replaced meanwhile.
    async fn give(&self, (events, nature): (Vec<Event>, Nature), row: Option<Row>) -> Result<Vec<Signal>> {
        let (deployed, gauge, id) = (self.deployed.clone(), self.gauge.clone(), self.probe.id.clone());
        let give = move |engine: &mut Engine, events: Vec<Event>| {
            let probe = deployed
                .gauge
                .iter()
                .flat_map(|it| &it.probes)
                .find(|it| it.id == id)
                .context("the gauge lacks the probe")?;
            let signals = probe.signals((events, nature)).map_err(anyhow::Error::msg)?;
            if engine.running.get(&gauge).is_some_and(|(running, _)| running.version() == deployed.version()) {
                engine.host.rows.extend(row);
                engine.graph.sample((&gauge, &id), signals.clone(), &mut engine.host);
            }
            Ok(signals)
        };
        let is_plain =
            self.probe.schema.is_none() && self.probe.packager.is_none() && !events.iter().any(names_a_schema);
        if is_plain || events.is_empty() {
            return self.node.gauges.act(move |engine| give(engine, events)).await?;
        }
        let unread = events.into_iter().filter_map(|event| self.package(event)).collect();
        let read =
            self.node.read(unread, move |engine, passed| give(engine, passed.into_iter().map(|it| it.event).collect()));
        Ok(read.await?.0)
    }

    fn package(&self, mut event: Event) -> Option<Unread> {
        event.attributes.extend(self.probe.schema.as_deref().map(|uri| ("dataschema".into(), uri.into())));
        let line = event.data["line"].as_str().unwrap_or_default().to_owned();
        let standing = match self.probe.packager.as_ref().map_or(Ok(true), |it| it.package(&line, &mut event)) {
            Ok(is_match) => is_match.then_some(Standing::New)?,
            Err(why) => Standing::Malformed(why),
        };
        Some(Unread { event, probe: Some((self.gauge.clone(), self.probe.id.clone())), standing })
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
        let (now, expires, action) = (clock::now(), self.deployed.expires(), &self.probe.action);
        if now > expires {
            return Err(format!("the gauge was signed until {expires}: apply it again"));
        }
        let settings = self.node.settings();
        let host = if action.reads("host") { settings.adapters.host_variable() } else { Value::Null };
        let (needs, me) = (action.needs(&Value::Null)?, &settings.credentials.signer.identity);
        let module =
            *self.deployed.deployment.modules.get(&action.junction.module).ok_or("the gauge lacks the module")?;
        let args = action.arguments(&Scope::at(now).with("host", &host), &needs)?;
        let context = Job::context(self.gauge, self.probe.id.as_str(), 1, me, false);
        Ok(Job {
            needs,
            ..Job::new((module, action.junction.name.clone()), (args, state), context, self.probe.timeout)
        })
    }

    fn source(&self) -> String {
        format!("/gauges/{}/probes/{}", self.gauge, self.probe.id)
    }
}

impl Surroundings for Sampler<'_> {
    const HAS_ROUTE: bool = false;

    fn prepare(&mut self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        if call.adapter() == "rules" {
            return self.node.clone().prepare_launch((&self.deployed.signer, self.source(), 0), call, args);
        }
        let prepared = self.node.prepare(&self.deployed.signer, call, args)?;
        if prepared.effect == Effect::Read { Ok(prepared) } else { Err(may_only_read(call)) }
    }

    /// The one change that gets this far is a launch, which its rule commits.
    async fn mark(&mut self, _: &Capability) -> Result<(), Fault> {
        Ok(())
    }

    async fn emit(&mut self, kind: &str, data: Value) -> Result<(), Fault> {
        if self.probe.emits.iter().all(|declared| declared != kind) {
            return Err(Fault::Denied(format!("`{kind}` is not among the probe's `emits`: add it there")));
        }
        self.node.emit((&self.deployed.signer, self.source(), 0), kind, data).await
    }
}

fn may_only_read(call: &Capability) -> Fault {
    let fix = if call.adapter() == "exec" {
        ": if that command only looks, give it `effect = \"read\"` in the host's file"
    } else {
        ""
    };
    Fault::Denied(format!("`{call}` is a change, and a probe may only read{fix}"))
}
