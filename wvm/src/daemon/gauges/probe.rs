//! Runs one probe on its schedule. It is a junction like any other, which may only read.

use std::{collections::VecDeque, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::MissedTickBehavior;
use tracing::{info, warn};
use wvm_adapters::Prepared;
use wvm_fleet::clock;
use wvm_gauges::{Nature, Origin, Probe};
use wvm_jacket::Scope;
use wvm_types::{
    Capability, Effect, Event, Fault, limits,
    text::{clip, printable},
    to_json,
};
use wvm_worklet::custody::{Job, Success};

use super::{Deployed, deployed::probe_part, engine::Batch};
use crate::{
    attempt::{Surroundings, attempt},
    daemon::Node,
    journal::gauges::{self, StateRow},
    protocol::ProbeStatus,
};

/// A probe's state and its latest samples, which are not worth a write each.
#[derive(Default)]
pub struct Readings {
    pub status: ProbeStatus,
    samples: VecDeque<Vec<u8>>,
}

impl Readings {
    pub fn samples(&self) -> impl Iterator<Item = Event> {
        self.samples.iter().filter_map(|json| serde_json::from_slice(json).ok())
    }

    fn add(&mut self, events: &[Event]) {
        self.samples.extend(events[events.len().saturating_sub(limits::SAMPLES_KEPT)..].iter().map(to_json));
        while self.samples.len() > limits::SAMPLES_KEPT
            || self.samples.iter().map(Vec::len).sum::<usize>() > limits::SAMPLE_BYTES_KEPT
        {
            self.samples.pop_front();
        }
    }
}

struct Sampler<'a> {
    node: &'a Node,
    deployed: &'a Deployed,
    probe: &'a Probe,
}

pub async fn run(node: Arc<Node>, deployed: Arc<Deployed>, index: usize, readings: Arc<Mutex<Readings>>) {
    let Some(probe) = deployed.gauge.as_ref().and_then(|gauge| gauge.probes.get(index)) else { return };
    let mut sampler = Sampler { node: &node, deployed: &deployed, probe };
    let (mut ticks, mut state) = (tokio::time::interval(probe.every.duration()), None);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let unknown = sampler.sample(&mut state, &readings).await.err().map(|why| format!("{why:#}"));
        let status = &mut readings.lock().status;
        match (&status.unknown, &unknown) {
            (None, Some(why)) => {
                warn!(gauge = %deployed.deployment.name, probe = %probe.id, "unknown: {}", printable(why))
            }
            (Some(_), None) => info!(gauge = %deployed.deployment.name, probe = %probe.id, "sampling again"),
            _ => {}
        }
        status.sampled = unknown.is_none().then(clock::now).or(status.sampled);
        status.unknown = unknown;
    }
}

impl Sampler<'_> {
    /// `state` is nothing until it has been read from the journal.
    async fn sample(&mut self, state: &mut Option<Value>, readings: &Mutex<Readings>) -> Result<()> {
        let (node, gauge, part) = (self.node, self.deployed.deployment.name.clone(), probe_part(&self.probe.id));
        let before = match state.take() {
            Some(state) => state,
            None => (node.journal.look(|db| gauges::load_state(db, &gauge, &part))?.pop())
                .map_or(Ok(json!({})), |(_, json)| serde_json::from_slice(&json))?,
        };
        let job = self.job(before).map_err(anyhow::Error::msg)?;
        let ended = attempt(node.sandbox(), node.module(job.module, &[]), &job, self, std::future::pending()).await;
        let Success { output, state: after } = ended.result.map_err(|failure| anyhow::Error::msg(failure.error))?;
        let (nature, values) = match output {
            Value::Array(values) => (Nature::Occurrence, values),
            Value::Null => (Nature::Occurrence, Vec::new()),
            value => (Nature::Sample, vec![value]),
        };
        anyhow::ensure!(
            values.len() <= limits::LINES,
            "it gave more than the limit of {} events at once",
            limits::LINES
        );
        let events = values.into_iter().map(|data| self.event(data)).collect::<Result<Vec<_>>>()?;
        readings.lock().add(&events);
        let after = after.filter(|after| *after != job.state);
        let row = after.as_ref().map(|after| StateRow {
            gauge: gauge.clone(),
            part,
            row: String::new(),
            json: Some(to_json(after)),
        });
        let events = events.into_iter().map(|event| (event, Origin::Probe(self.probe.id.clone()), nature)).collect();
        node.gauges.submit(Batch { gauge: Some(gauge), events, state: row }).await?;
        *state = Some(after.unwrap_or(job.state));
        Ok(())
    }

    fn job(&self, state: Value) -> Result<Job, String> {
        let (now, expires, action) = (clock::now(), self.deployed.expires(), &self.probe.action);
        if now > expires {
            return Err(format!("the gauge was signed until {expires}: apply it again"));
        }
        let settings = self.node.settings();
        let host = if action.reads("host") { settings.adapters.host_variable() } else { Value::Null };
        let (needs, me) = (action.needs(&Value::Null)?, &settings.credentials.signer.identity);
        Ok(Job {
            module: *self
                .deployed
                .deployment
                .modules
                .get(action.junction.module)
                .ok_or("the gauge lacks the module")?,
            junction: action.junction.name.clone(),
            args: action.arguments(&Scope::at(now).with("host", &host), &needs)?,
            context: Job::context(&self.deployed.deployment.name, self.probe.id.as_str(), 1, me, false),
            state,
            needs,
            dry_run: false,
            undo_needs: Vec::new(),
            timeout: self.probe.timeout,
        })
    }

    fn source(&self) -> String {
        format!("/gauges/{}/probes/{}", self.deployed.deployment.name, self.probe.id)
    }

    fn event(&self, data: Value) -> Result<Event> {
        let mut event =
            self.node.new_event(&format!("{}.{}", self.deployed.deployment.name, self.probe.id), self.source(), data);
        if event.check().is_err() {
            // A check of a long page must not be blind for the sake of its body.
            for field in event.data.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()) {
                *field =
                    field.as_str().map(|text| clip(text, limits::LINE_BYTES).into()).unwrap_or_else(|| field.take());
            }
            event.check().map_err(anyhow::Error::msg)?;
        }
        Ok(event)
    }
}

impl Surroundings for Sampler<'_> {
    const HAS_ROUTE: bool = false;

    fn prepare(&mut self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        self.node.settings().adapters.prepare(&self.deployed.signer, call, args).and_then(|prepared| {
            match prepared.effect {
                Effect::Read => Ok(prepared),
                Effect::Change => Err(may_only_read(call)),
            }
        })
    }

    async fn mark(&mut self, change: &Capability) -> Result<(), Fault> {
        Err(may_only_read(change))
    }

    async fn emit(&mut self, kind: &str, data: Value) -> Result<(), Fault> {
        self.node.emit(kind, self.source(), data).await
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
