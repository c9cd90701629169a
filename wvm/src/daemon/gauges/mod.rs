//! Gauges on this host: keeping and spreading them, running their probes, and driving their graph.

mod arrivals;
mod broker;
mod deployed;
mod directives;
mod engine;
mod outbox;
mod owners;
mod pending;
mod probe;
mod raising;
mod sampler;
mod spread;
mod status;
mod subscribers;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use anyhow::{Context as _, Result, ensure};
use parking_lot::RwLock;
use tokio::sync::{mpsc, oneshot};
use wvm_gauges::{Audience, Gauge, Signal, Switch};
use wvm_protocol::Published;
use wvm_types::{Identity, Name, limits};
use wvm_worklet::{Reason, Refusal, Run};

use self::{broker::Broker, deployed::Deployed, engine::Work, outbox::Outbox, subscribers::Subscribers};

pub use engine::{Engine, Inbox};
pub use outbox::PARCEL_BYTES;

const QUEUE: usize = 256;
/// The one part of a bundle that has state.
pub const TABLE: &str = "table";

pub struct Gauges {
    /// Every gauge, switch, schema and directive of the fleet, whether it is for this host or not, and the gauges that were removed.
    deployed: RwLock<BTreeMap<Name, Arc<Deployed>>>,
    /// The switches among those, in the order of their issue.
    switches: RwLock<Vec<Switch>>,
    freeze: RwLock<Option<String>>,
    installing: tokio::sync::Mutex<()>,
    engine: mpsc::Sender<Work>,
    pub outbox: Arc<Outbox>,
    broker: OnceLock<Arc<Broker>>,
    pub subscribers: Subscribers,
}

impl Gauges {
    pub fn new() -> (Self, Inbox) {
        let (engine, inbox) = mpsc::channel(QUEUE);
        let gauges = Self {
            deployed: Default::default(),
            switches: Default::default(),
            freeze: Default::default(),
            installing: Default::default(),
            outbox: Default::default(),
            broker: Default::default(),
            subscribers: Default::default(),
            engine,
        };
        (gauges, Inbox(inbox))
    }

    fn get(&self, name: &Name) -> Option<Arc<Deployed>> {
        self.deployed.read().get(name).cloned()
    }

    pub fn compiled(&self, name: &Name) -> Option<Arc<Gauge>> {
        self.get(name)?.gauge.clone()
    }

    /// A gauge's file, as JSON.
    pub fn spec(&self, name: &Name) -> Option<serde_json::Value> {
        self.get(name)?.deployment.gauge.clone()
    }

    pub fn signer_of(&self, name: &Name) -> Option<Arc<Identity>> {
        self.get(name).map(|it| it.signer.clone())
    }

    pub fn schemas(&self) -> Vec<Published> {
        let published = |it: &Arc<Deployed>| {
            Some(Published {
                listing: it.deployment.schema.clone()?,
                signer: it.signer.name.clone(),
                added: it.deployment.issued,
            })
        };
        self.deployed.read().values().filter_map(published).collect()
    }

    /// Refuses a run launched from a template after its gauge was replaced or removed.
    pub fn check_template(&self, run: &Run) -> Result<(), Refusal> {
        let Some(bounds) = run.bounds().filter(|_| !run.is_undoing()) else { return Ok(()) };
        let replaced = self.get(&bounds.gauge).map(|it| it.deployment.issued);
        match replaced
            .filter(|issued| *issued > run.charter.issued && run.root().launched > *issued + limits::CLOCK_SKEW)
        {
            Some(issued) => {
                Err(Reason::Unauthorized.because(format!("gauge {} was replaced or removed at {issued}", bounds.gauge)))
            }
            None => Ok(()),
        }
    }

    /// Has the engine do something, and returns once all that came of it is on disk.
    pub async fn act<T: Send + 'static>(&self, work: impl FnOnce(&mut Engine) -> T + Send + 'static) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let work: Work = Box::new(move |engine| {
            let value = work(engine);
            Box::new(move |outcome| drop(reply.send(outcome.map(|()| value))))
        });
        ensure!(self.engine.send(work).await.is_ok(), "the gauges have stopped");
        answer.await.context("the gauges have stopped")?.map_err(anyhow::Error::msg)
    }

    /// Has the graph see an event that is not kept. It waits for room in the queue, and for nothing else.
    pub async fn observe(&self, signal: Signal) -> Result<()> {
        let work: Work = Box::new(|engine| {
            engine.graph.take(signal, Audience::AllBut(&[]), &mut engine.host);
            Box::new(drop)
        });
        self.engine.send(work).await.ok().context("the gauges have stopped")
    }

    /// Has gauges and subscribers read what their names now find.
    pub async fn follow_names(&self) -> Result<()> {
        self.act(Engine::follow_names).await
    }

    /// Each with the operator who applied it.
    pub fn all(&self) -> Vec<(Arc<Gauge>, Arc<Identity>)> {
        self.deployed.read().values().filter_map(|it| Some((it.gauge.clone()?, it.signer.clone()))).collect()
    }

    /// Starts and stops gauges until those that match this host are running.
    pub async fn reconcile(&self) -> Result<()> {
        self.act(Engine::reconcile).await
    }
}
