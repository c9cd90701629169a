//! Events cross to another host in signed parcels, one at a time, and stay in the journal until it has committed them.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::warn;
use wvm_fleet::Membership;
use wvm_gauges::Crossing;
use wvm_protocol::{LinkStatus, peer};
use wvm_store::{Movement, OutboxChange, Write};
use wvm_types::{Document, Identity, Kind, Name, Trust, limits, to_json};

use super::GraphQueue;
use crate::{Basics, Bug, CurrentSettings, Env, Journal, Peers, TRANSFER};

/// Signed, a parcel of this size is within the 1 MB that a broker takes by default.
pub const PARCEL_BYTES: usize = 512 * limits::KIB;
const ROW_BYTES: usize = 128 * limits::KIB;
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(3)];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parcel {
    pub to: Name,
    /// Lists of crossings, each with its position in the sender's outbox.
    pub rows: Vec<(i64, Box<RawValue>)>,
    /// In an answer through the broker, how far the sender has taken the receiver's.
    pub taken: Option<i64>,
}

impl Document for Parcel {
    const PURPOSE: &str = "parcel of events";
    const SIGNED_BY: Kind = Kind::Host;
}

/// A way for parcels other than straight to their host.
pub trait Broker: Send + Sync {
    /// Sends a signed parcel, and waits for a receipt that covers the position `first`. Gives how far that receipt goes.
    fn deliver<'a>(&'a self, host: &'a Name, parcel: Bytes, first: i64) -> BoxFuture<'a, Result<i64, String>>;
}

pub struct Outbox {
    env: Arc<Env>,
    /// This host.
    name: Name,
    trust: Arc<Trust>,
    settings: CurrentSettings,
    journal: Arc<Journal>,
    members: Arc<Membership>,
    peers: Arc<Peers>,
    graph: GraphQueue,
    links: Arc<Links>,
    broker: OnceLock<Arc<dyn Broker>>,
}

/// What waits in the journal for each other host, and how sending it goes. The journal tells it of each commit.
#[derive(Default)]
pub(crate) struct Links(Mutex<BTreeMap<Name, Link>>);

#[derive(Default)]
struct Link {
    status: LinkStatus,
    /// Whether a task is sending its events.
    is_sending: bool,
}

impl Links {
    /// Counts what a commit did to the outbox.
    pub fn count(&self, changes: &[OutboxChange]) {
        for change in changes {
            let mut links = self.0.lock();
            let status = &mut links.entry(change.host.clone()).or_default().status;
            status.waiting = change.apply(status.waiting, change.events);
            status.bytes = change.apply(status.bytes, change.bytes);
            match change.movement {
                Movement::Sent => status.sent += change.events,
                Movement::Dropped => {
                    if status.dropped == 0 {
                        warn!(to = %change.host, "the outbox is full, and drops events");
                    }
                    status.dropped += change.events;
                }
                Movement::Added | Movement::Readdressed => {}
            }
        }
    }
}

/// What one commit does to the outbox.
#[derive(Default)]
pub(crate) struct Shipment {
    rows: BTreeMap<Name, Vec<Vec<String>>>,
    bytes: BTreeMap<Name, usize>,
    /// Rows, each with what is to stay in it.
    pub withdrawn: Vec<(Name, i64, Vec<Crossing>)>,
}

impl Shipment {
    pub fn add(&mut self, to: &Name, crossing: &Crossing) {
        let json = String::from_utf8_lossy(&to_json(crossing)).into_owned();
        let bytes = self.bytes.entry(to.clone()).or_default();
        let rows = self.rows.entry(to.clone()).or_default();
        if let Some(row) = rows.last_mut().filter(|_| *bytes + json.len() <= ROW_BYTES) {
            *bytes += json.len();
            row.push(json);
        } else {
            *bytes = json.len();
            rows.push(vec![json]);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.withdrawn.is_empty()
    }

    pub fn into_writes(self, outbox: &Outbox) -> Vec<Write> {
        let mut writes = Vec::new();
        for (_, position, rest) in self.withdrawn {
            let json = String::from_utf8_lossy(&to_json(&rest)).into_owned();
            writes.push(Write::ReduceOutbox { position, count: rest.len() as u64, json });
        }
        for (host, rows) in self.rows {
            for row in rows {
                let json = format!("[{}]", row.join(","));
                writes.push(Write::AddToOutbox { host: host.clone(), count: row.len() as u64, json });
            }
        }
        if !writes.is_empty() {
            writes.push(Write::TrimOutbox(outbox.sizes()));
        }
        writes
    }
}

impl Outbox {
    pub(crate) fn open(basics: &Basics, links: Arc<Links>) -> Result<Arc<Self>> {
        links.count(&basics.journal.read(|journal| journal.outbox_backlogs())?);
        Ok(Arc::new(Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            trust: basics.trust.clone(),
            settings: basics.settings.clone(),
            journal: basics.journal.clone(),
            members: basics.members.clone(),
            peers: basics.peers.clone(),
            graph: basics.graph.clone(),
            broker: OnceLock::new(),
            links,
        }))
    }

    /// From now on parcels go through the broker to the hosts that have it too. The first broker that is given stays.
    pub fn use_broker(&self, broker: Arc<dyn Broker>) {
        self.broker.get_or_init(|| broker);
    }

    pub(crate) fn sizes(&self) -> BTreeMap<Name, u64> {
        self.links.0.lock().iter().map(|(host, link)| (host.clone(), link.status.bytes)).collect()
    }

    pub fn status(&self) -> BTreeMap<Name, LinkStatus> {
        self.links.0.lock().iter().map(|(host, link)| (host.clone(), link.status.clone())).collect()
    }

    /// Sees that each host with events waiting has a task that sends them.
    pub(crate) fn start_senders(self: &Arc<Self>) {
        for (host, link) in self.links.0.lock().iter_mut() {
            if link.status.waiting > 0 && !link.is_sending {
                link.is_sending = true;
                self.env.spawn("sending events", self.clone().keep_sending(host.clone()));
            }
        }
    }

    async fn keep_sending(self: Arc<Self>, host: Name) {
        let mut pause = PAUSES[0];
        loop {
            let error = self.send_parcel(&host).await.err().map(|why| format!("{why:#}"));
            let has_failed = error.is_some();
            if let Some(Link { status, is_sending }) = self.links.0.lock().get_mut(&host) {
                status.stuck_since = has_failed.then(|| status.stuck_since.unwrap_or_else(|| self.env.now()));
                status.error = error;
                *is_sending = status.waiting != 0;
                if !*is_sending {
                    // Nothing is stuck once nothing waits, even if the events left by another way.
                    status.stuck_since = None;
                    return;
                }
            }
            if has_failed {
                tokio::time::sleep(pause).await;
            }
            pause = if has_failed { PAUSES[1].min(2 * pause) } else { PAUSES[0] };
        }
    }

    async fn send_parcel(self: &Arc<Self>, host: &Name) -> Result<()> {
        let rows = self.journal.read(|journal| journal.oldest_in_outbox(host, PARCEL_BYTES))?;
        let (first, last) = rows
            .first()
            .zip(rows.last())
            .map(|(a, b)| (a.0, b.0))
            .ok_or_else(|| anyhow::anyhow!("nothing is waiting"))?;
        let rows = rows
            .into_iter()
            .map(|(position, json)| Ok((position, RawValue::from_string(json)?)))
            .collect::<Result<_>>()?;
        let signed = to_json(&self.settings.get().signer.sign(&Parcel { to: host.clone(), rows, taken: None }));
        let taken = match self.deliver_parcel(host, signed.into(), first).await {
            Err(_) if self.env.has(Bug::DroppedParcel) => last,
            taken => taken?,
        };
        anyhow::ensure!(taken >= first, "it has yet to hear of a gauge that these events are for");
        self.journal
            .commit(vec![Write::RemoveFromOutbox { host: host.clone(), position: taken.min(last) }])
            .await
            .map(drop)
    }

    /// Sends a parcel through the broker if both hosts have one, and directly if not or if that fails. The receiver takes
    /// each event once, whichever way it comes. Gives how far the receiver has taken this host's outbox.
    async fn deliver_parcel(&self, host: &Name, parcel: Bytes, first: i64) -> Result<i64> {
        let broker = self.broker.get().filter(|_| self.members.get(host).is_some_and(|it| it.flags.brokered));
        let mut broker_error = None;
        if let Some(broker) = broker {
            let delivered = broker.deliver(host, parcel.clone(), first).await;
            broker_error = delivered.as_ref().err().cloned();
            if let Some(link) = self.links.0.lock().get_mut(host) {
                link.status.broker_error.clone_from(&broker_error);
            }
            if let Ok(taken) = delivered {
                return Ok(taken);
            }
        }
        match (self.peers.ask(host, peer::PARCEL.bytes(parcel), TRANSFER).await, broker_error) {
            (Ok(taken), _) => Ok(taken),
            (Err(why), Some(broker_error)) => anyhow::bail!("{broker_error}; and directly, {why}"),
            (Err(why), None) => anyhow::bail!(why),
        }
    }

    /// Verifies a parcel for this host.
    pub fn open_parcel(&self, json: &[u8]) -> Result<(Parcel, Arc<Identity>)> {
        let (parcel, sender) = self.trust.open::<Parcel>(&serde_json::from_slice(json)?)?;
        sender.valid_at(self.env.now())?;
        anyhow::ensure!(parcel.to == self.name, "the parcel is for {}", parcel.to);
        Ok((parcel, sender))
    }

    /// Returns once its events, and what came of them, are committed. Gives how far the sender's outbox has been taken.
    pub async fn take_parcel(&self, parcel: Parcel, sender: Arc<Identity>) -> Result<i64> {
        self.graph.act(move |engine| engine.unpack(&sender, parcel.rows)).await?
    }
}
