//! Gauges on this host: keeping and spreading them, running their probes, and feeding their rules.

mod deployed;
mod engine;
mod probe;
mod spread;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use wvm_fleet::clock;
use wvm_gauges::{Nature, Origin};
use wvm_types::{Event, Name, limits};
use wvm_worklet::{Reason, Refusal, Run};

use self::{
    deployed::Deployed,
    engine::{Batch, Message},
};
use super::Node;
use crate::{journal::events, protocol::GaugeStatus};

pub use engine::Inbox;
pub use spread::{GAUGES_PATH, SYNC_PATH, Versions};

const QUEUE: usize = 256;

pub struct Gauges {
    /// Every gauge of the fleet, whether it runs here or not, and those that were removed.
    deployed: RwLock<BTreeMap<Name, Arc<Deployed>>>,
    installing: tokio::sync::Mutex<()>,
    engine: mpsc::Sender<Message>,
}

impl Gauges {
    pub fn new() -> (Self, Inbox) {
        let (engine, inbox) = mpsc::channel(QUEUE);
        (Self { deployed: RwLock::default(), installing: Default::default(), engine }, Inbox(inbox))
    }

    /// Refuses a run launched from a template after its gauge was replaced or removed.
    pub fn check_template(&self, run: &Run) -> Result<(), Refusal> {
        let Some(bounds) = run.bounds().filter(|_| !run.is_undoing()) else { return Ok(()) };
        let replaced = self.deployed.read().get(&bounds.gauge).map(|it| it.deployment.issued);
        match replaced
            .filter(|issued| *issued > run.charter.issued && run.root().launched > *issued + limits::CLOCK_SKEW)
        {
            Some(issued) => {
                Err(Reason::Unauthorized.because(format!("gauge {} was replaced or removed at {issued}", bounds.gauge)))
            }
            None => Ok(()),
        }
    }

    async fn ask<T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        ensure!(self.engine.send(message(reply)).await.is_ok(), "the gauges have stopped");
        answer.await.context("the gauges have stopped")
    }

    /// Starts and stops gauges until those that match this host are running.
    pub async fn reconcile(&self) -> Result<()> {
        self.ask(Message::Reconcile).await
    }

    /// Returns once the events, what rules made of them and the runs that they launched are on disk.
    async fn submit(&self, batch: Batch) -> Result<()> {
        self.ask(|reply| Message::Events(batch, reply)).await?.map_err(anyhow::Error::msg)
    }

    /// Takes events from outside any gauge.
    pub async fn ingest(&self, events: Vec<Event>) -> Result<()> {
        let sort = |event: Event| match event.kind == wvm_gauges::ingest::ALERT {
            true => (event, Origin::Alerts, Nature::Alert),
            false => (event, Origin::Events, Nature::Occurrence),
        };
        self.submit(Batch { gauge: None, events: events.into_iter().map(sort).collect(), state: None }).await
    }

    /// Every gauge that this host knows of, with its state here if it runs here.
    pub async fn status(&self) -> Result<Vec<GaugeStatus>> {
        let mut running = self.ask(Message::Status).await?;
        let deployed = self.deployed.read();
        let status = |it: &Arc<Deployed>| {
            let (gauge, signer) = (it.gauge.as_ref()?, it.signer.name.clone());
            let (hosts, applied) = (running.remove(&gauge.name).into_iter().collect(), it.deployment.issued);
            Some(GaugeStatus {
                name: gauge.name.clone(),
                on: gauge.on.clone(),
                signer,
                applied,
                expires: it.expires(),
                hosts,
            })
        };
        Ok(deployed.values().filter_map(status).collect())
    }
}

impl Node {
    fn new_event(&self, kind: &str, source: String, data: Value) -> Event {
        Event::new(kind, source, format!("{:032x}", rand::random::<u128>()), clock::now(), self.name.clone(), data)
    }

    /// The event that an operator or a junction asks for, if it may be raised.
    pub fn event_for(&self, kind: &str, source: String, data: Value) -> Result<Event, String> {
        let event = self.new_event(kind, source, data);
        event.check_foreign().map(|()| event)
    }

    pub async fn emit(&self, kind: &str, source: String, data: Value) -> Result<(), wvm_types::Fault> {
        let event = self.event_for(kind, source, data).map_err(wvm_types::Fault::Failed)?;
        self.gauges.ingest(vec![event]).await.map_err(|why| wvm_types::Fault::Failed(format!("{why:#}")))
    }

    /// This host's latest events and samples, in no order.
    pub async fn latest_events(&self, kind: Option<String>, count: usize) -> Result<Vec<Event>> {
        let mut samples = self.gauges.ask(|reply| Message::Samples(kind.clone(), reply)).await?;
        samples
            .extend(self.journal.scan(move |db| events::latest(db, kind.as_deref(), count)).await?.into_iter().rev());
        Ok(samples)
    }
}
