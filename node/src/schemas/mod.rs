//! Events that name a schema: they wait their turn, are validated and processed, and go to the rules or to the dead letters.

mod bundles;
mod reader;
mod replay;

use std::sync::Arc;

use anyhow::{Context as _, Result};
use tokio::sync::{Mutex, Semaphore};
use wvm_store::DeadLetterRow;
use wvm_types::{Digest, Event, Name, limits, to_json};

use self::reader::Reader;
use crate::{
    Basics, CurrentSettings, Deployments, Env, Journal, Modules, Peers,
    gauges::{Engine, GraphQueue},
    replication::Replicator,
};

pub(crate) use bundles::BundleCache;
pub use reader::Verdicts;

/// The one part of a bundle that has state.
pub(crate) const TABLE: &str = "table";

pub struct Schemas {
    env: Arc<Env>,
    /// This host.
    name: Name,
    settings: CurrentSettings,
    journal: Arc<Journal>,
    peers: Arc<Peers>,
    replicator: Arc<Replicator>,
    graph: GraphQueue,
    modules: Arc<Modules>,
    deployments: Arc<Deployments>,
    bundles: Arc<BundleCache>,
    /// It is fair, so events are read in the order that they came.
    turn: Mutex<()>,
    room: Arc<Semaphore>,
}

pub struct Unread {
    pub event: Event,
    /// The gauge and the probe that gave it.
    pub probe: Option<(Name, Name)>,
    pub read_state: ReadState,
}

pub enum ReadState {
    New,
    Replayed,
    /// A packager could make nothing of it.
    Malformed(String),
}

impl From<Event> for Unread {
    fn from(event: Event) -> Self {
        Self { event, probe: None, read_state: ReadState::New }
    }
}

impl From<DeadLetterRow> for Unread {
    fn from(DeadLetterRow { event, probe, .. }: DeadLetterRow) -> Self {
        Self { event, probe, read_state: ReadState::Replayed }
    }
}

impl Schemas {
    pub(crate) fn new(
        basics: &Basics,
        modules: Arc<Modules>,
        deployments: Arc<Deployments>,
        bundles: Arc<BundleCache>,
    ) -> Arc<Self> {
        Arc::new(Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            settings: basics.settings.clone(),
            journal: basics.journal.clone(),
            peers: basics.peers.clone(),
            replicator: basics.replicator.clone(),
            graph: basics.graph.clone(),
            turn: Mutex::new(()),
            room: Arc::new(Semaphore::new(limits::UNREAD_BYTES)),
            modules,
            deployments,
            bundles,
        })
    }

    pub fn is_compiled(&self, bundle: &Digest) -> bool {
        self.bundles.compiled(bundle).is_some()
    }

    /// Reads events, and has `take` give the engine those that pass. They share a commit with the dead letters and the tables.
    pub(crate) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        unread: Vec<Unread>,
        take: impl FnOnce(&mut Engine, Vec<Unread>) -> Result<T> + Send + 'static,
    ) -> Result<(T, Verdicts)> {
        let size = |it: &Unread| {
            limits::KIB / 4 + it.event.data.as_str().map_or_else(|| to_json(&it.event.data).len(), str::len)
        };
        let bytes = unread.iter().map(size).sum::<usize>().min(limits::UNREAD_BYTES);
        let place = self.room.clone().try_acquire_many_owned(bytes as u32).ok().with_context(|| {
            format!("{} of events are waiting for their schemas: try again", limits::size(limits::UNREAD_BYTES))
        })?;
        let schemas = self.clone();
        // In a task, since the next reader must find the tables as this one left them, even if its caller has gone.
        let reading = self.env.run_apart("reading events by their schemas", async move {
            let (_turn, _place) = (schemas.turn.lock().await, place);
            let mut reader = Reader::new(schemas.clone());
            for one in unread {
                Box::pin(reader.read(one)).await?;
                tokio::task::consume_budget().await;
            }
            schemas.graph.act(move |engine| reader.settle(engine, take)).await?
        });
        reading.await?
    }
}
