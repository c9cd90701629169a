//! Events that name a schema: they wait their turn, are validated and processed, and go to the rules or to the dead letters.

mod bundles;
mod drops;
mod framing;
mod listeners;
mod reader;
mod replay;

use std::sync::Arc;

use anyhow::{Context as _, Result};
use tokio::sync::{Mutex, Semaphore};
use wvm_store::DeadLetterRow;
use wvm_types::{Event, Name, limits, to_json};

use self::{bundles::BundleCache, drops::DropCounts, reader::Reader};
pub use self::{listeners::Listener, reader::Verdicts};
use super::{Node, gauges::Engine};

pub struct Schemas {
    pub bundles: BundleCache,
    pub dropped_datagrams: DropCounts,
    /// It is fair, so events are read in the order that they came.
    turn: Mutex<()>,
    room: Arc<Semaphore>,
}

impl Default for Schemas {
    fn default() -> Self {
        Self {
            bundles: BundleCache::default(),
            dropped_datagrams: DropCounts::default(),
            turn: Mutex::new(()),
            room: Arc::new(Semaphore::new(limits::UNREAD_BYTES)),
        }
    }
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

impl Node {
    /// Reads events, and has `take` give the engine those that pass. They share a commit with the dead letters and the tables.
    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        unread: Vec<Unread>,
        take: impl FnOnce(&mut Engine, Vec<Unread>) -> Result<T> + Send + 'static,
    ) -> Result<(T, Verdicts)> {
        let size = |it: &Unread| {
            limits::KIB / 4 + it.event.data.as_str().map_or_else(|| to_json(&it.event.data).len(), str::len)
        };
        let bytes = unread.iter().map(size).sum::<usize>().min(limits::UNREAD_BYTES);
        let place = self.schemas.room.clone().try_acquire_many_owned(bytes as u32).ok().with_context(|| {
            format!("{} of events are waiting for their schemas: try again", limits::size(limits::UNREAD_BYTES))
        })?;
        let node = self.clone();
        // In a task, since the next reader must find the tables as this one left them, even if its caller has gone.
        let reading = self.env.spawn("reading events by their schemas", async move {
            let (_turn, _place) = (node.schemas.turn.lock().await, place);
            let mut reader = Reader::new(node.clone());
            for one in unread {
                Box::pin(reader.read(one)).await?;
                tokio::task::consume_budget().await;
            }
            node.gauges.act(move |engine| reader.settle(engine, take)).await?
        });
        reading.await?
    }
}
