//! The queue of work for the one task that owns the graph.

use anyhow::{Context as _, Result, ensure};
use tokio::sync::{mpsc, oneshot};
use wvm_gauges::{Audience, Signal};
use wvm_types::{Event, Name, Time};

use super::Engine;
use crate::replication::HostRecord;

const QUEUE: usize = 256;

/// It is told how the commit went.
pub type Reply = Box<dyn FnOnce(Result<(), String>) + Send>;
pub type Work = Box<dyn FnOnce(&mut Engine) -> Reply + Send>;

#[derive(Clone)]
pub struct GraphQueue(mpsc::Sender<Work>);

impl GraphQueue {
    /// Gives the queue, and its other end for [`Engine::serve`].
    pub fn new() -> (Self, mpsc::Receiver<Work>) {
        let (sender, receiver) = mpsc::channel(QUEUE);
        (Self(sender), receiver)
    }

    /// Has the engine do something, and returns once all that came of it is on disk.
    pub async fn act<T: Send + 'static>(&self, work: impl FnOnce(&mut Engine) -> T + Send + 'static) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let work: Work = Box::new(move |engine| {
            let value = work(engine);
            Box::new(move |outcome| drop(reply.send(outcome.map(|()| value))))
        });
        ensure!(self.0.send(work).await.is_ok(), "the gauges have stopped");
        answer.await.context("the gauges have stopped")?.map_err(anyhow::Error::msg)
    }

    /// Has the graph see an event that is not kept. It waits for room in the queue, and for nothing else.
    pub async fn observe(&self, signal: Signal) -> Result<()> {
        let work: Work = Box::new(|engine| {
            engine.graph.take(signal, Audience::AllBut(&[]), &mut engine.host);
            Box::new(drop)
        });
        self.0.send(work).await.ok().context("the gauges have stopped")
    }

    /// Gives lifecycle events to gauges, and returns once all that came of them is on disk.
    pub async fn announce(&self, events: Vec<(Name, Event)>) -> Result<()> {
        self.act(move |engine| {
            for (gauge, event) in events {
                engine.graph.announce(&gauge, event, &mut engine.host);
            }
        })
        .await
    }

    /// Tells rules of other hosts' records, if the queue has room. A rule reads them anyway before it next judges the key.
    pub fn note_records(&self, records: Vec<HostRecord>) {
        let _ = self.0.try_send(Box::new(move |engine| {
            engine.refresh_keys(&records);
            Box::new(drop)
        }));
    }

    /// Commits the samples that windows have taken, as before the daemon stops.
    pub async fn save_windows(&self) -> Result<()> {
        self.act(|engine| engine.save_windows_at = Some(Time::default())).await
    }

    /// Has gauges and subscribers read what their names now find.
    pub async fn follow_names(&self) -> Result<()> {
        self.act(Engine::follow_names).await
    }

    /// Starts and stops gauges until those that match this host are running.
    pub async fn reconcile(&self) -> Result<()> {
        self.act(Engine::reconcile).await
    }
}
