//! Events cross to another host in signed parcels, one at a time, and stay in the journal until it has committed them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::warn;
use wvm_fleet::clock;
use wvm_gauges::Crossing;
use wvm_types::{Document, Identity, Kind, Name, Time, limits, to_json};

use crate::{
    daemon::{Node, peers::TRANSFER},
    journal::outbox::{self, Amount},
    protocol::LinkStatus,
};

pub const PARCELS_PATH: &str = "/peer/v1/parcels";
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

#[derive(Default)]
pub struct Outbox(Mutex<BTreeMap<Name, (LinkStatus, bool)>>);

impl Outbox {
    pub fn sizes(&self) -> BTreeMap<Name, u64> {
        self.0.lock().iter().map(|(host, (link, _))| (host.clone(), link.bytes)).collect()
    }

    pub fn status(&self) -> BTreeMap<Name, LinkStatus> {
        self.0.lock().iter().map(|(host, (link, _))| (host.clone(), link.clone())).collect()
    }
}

pub enum Movement {
    Added,
    Sent,
    Dropped,
    /// To another host, since this one is down.
    Readdressed,
}

/// What one commit does to the outbox.
#[derive(Default)]
pub struct Shipment {
    rows: BTreeMap<Name, Vec<Vec<String>>>,
    bytes: BTreeMap<Name, usize>,
    /// Rows, each with what is to stay in it.
    pub withdrawn: Vec<(Name, i64, Vec<Crossing>)>,
}

impl Shipment {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.withdrawn.is_empty()
    }

    pub fn add(&mut self, to: &Name, crossing: &Crossing) {
        let (json, bytes) =
            (String::from_utf8_lossy(&to_json(crossing)).into_owned(), self.bytes.entry(to.clone()).or_default());
        let rows = self.rows.entry(to.clone()).or_default();
        match rows.last_mut().filter(|_| *bytes + json.len() <= ROW_BYTES) {
            Some(row) => (*bytes += json.len(), row.push(json)),
            None => (*bytes = json.len(), rows.push(vec![json])),
        };
    }

    /// Past the limit, the host with the most waiting loses its oldest.
    pub fn store(
        self,
        db: &Connection,
        mut sizes: BTreeMap<Name, u64>,
        now: Time,
    ) -> Result<Vec<(Name, Movement, Amount)>> {
        let mut movements = Vec::new();
        for (host, position, rest) in self.withdrawn {
            let amount = outbox::reduce(db, position, (rest.len() as u64, &serde_json::to_string(&rest)?))?;
            sizes.entry(host.clone()).and_modify(|size| *size = size.saturating_sub(amount.1));
            movements.push((host, Movement::Readdressed, amount));
        }
        for (host, row) in self.rows.iter().flat_map(|(host, rows)| rows.iter().map(move |row| (host, row))) {
            let (count, json) = (row.len() as u64, format!("[{}]", row.join(",")));
            outbox::add(db, (host, count, &json), now)?;
            *sizes.entry(host.clone()).or_default() += json.len() as u64;
            movements.push((host.clone(), Movement::Added, (count, json.len() as u64)));
        }
        while sizes.values().sum::<u64>() > limits::OUTBOX_BYTES as u64
            && let Some((host, size)) = sizes.iter_mut().max_by_key(|(_, size)| **size)
        {
            let first = outbox::oldest(db, host, 0)?.first().map(|(position, _)| *position);
            let amount = outbox::remove(db, host, first.unwrap_or_default())?;
            *size = first.map_or(0, |_| size.saturating_sub(amount.1));
            movements.push((host.clone(), Movement::Dropped, amount));
        }
        Ok(movements)
    }
}

impl Node {
    pub fn restore_outbox(self: &Arc<Self>) -> Result<()> {
        let backlogs = self.journal.look(outbox::backlogs)?;
        self.note_movements(backlogs.into_iter().map(|(host, amount)| (host, Movement::Added, amount)).collect());
        Ok(())
    }

    /// Counts what a commit did, and sees that each host with events waiting has a task that sends them.
    pub(super) fn note_movements(self: &Arc<Self>, movements: Vec<(Name, Movement, Amount)>) {
        let mut links = self.gauges.outbox.0.lock();
        for (host, movement, (count, bytes)) in movements {
            let (link, is_sending) = links.entry(host.clone()).or_default();
            // Two tasks note their commits, in either order, so these may be below zero for a moment.
            let sign = if let Movement::Added = movement { 1 } else { -1 };
            link.waiting = link.waiting.wrapping_add_signed(sign * count as i64);
            link.bytes = link.bytes.wrapping_add_signed(sign * bytes as i64);
            match movement {
                Movement::Added if !std::mem::replace(is_sending, true) => {
                    drop(tokio::spawn(self.clone().keep_sending(host)))
                }
                Movement::Sent => link.sent += count,
                Movement::Dropped if link.dropped == 0 => {
                    (link.dropped, ()) = (count, warn!(to = %host, "the outbox is full, and drops events"))
                }
                Movement::Dropped => link.dropped += count,
                Movement::Added | Movement::Readdressed => {}
            }
        }
    }

    async fn keep_sending(self: Arc<Self>, host: Name) {
        let mut pause = PAUSES[0];
        loop {
            let error = self.send_parcel(&host).await.err().map(|why| format!("{why:#}"));
            let has_failed = error.is_some();
            if let Some((link, is_sending)) = self.gauges.outbox.0.lock().get_mut(&host) {
                link.stuck_since = has_failed.then(|| link.stuck_since.unwrap_or_else(clock::now));
                link.error = error;
                *is_sending = link.waiting != 0;
                if !*is_sending {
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
        let rows = self.journal.look(|db| outbox::oldest(db, host, PARCEL_BYTES))?;
        let (first, last) = rows
            .first()
            .zip(rows.last())
            .map(|(a, b)| (a.0, b.0))
            .ok_or_else(|| anyhow::anyhow!("nothing is waiting"))?;
        let rows = rows
            .into_iter()
            .map(|(position, json)| Ok((position, RawValue::from_string(json)?)))
            .collect::<Result<_>>()?;
        let signed = to_json(&self.settings().credentials.signer.sign(&Parcel { to: host.clone(), rows, taken: None }));
        let taken = self.deliver_parcel(host, signed.into(), first).await?;
        anyhow::ensure!(taken >= first, "it has yet to hear of a gauge that these events are for");
        let to = host.clone();
        let amount = self.journal.write(move |db| outbox::remove(db, &to, taken.min(last))).await?;
        self.note_movements(vec![(host.clone(), Movement::Sent, amount)]);
        Ok(())
    }

    /// Sends a parcel through the broker if both hosts have one, and directly if not or if that fails. The receiver takes
    /// each event once, whichever way it comes. Gives how far the receiver has taken this host's outbox.
    async fn deliver_parcel(&self, host: &Name, parcel: Bytes, first: i64) -> Result<i64> {
        let broker = self.gauges.broker.get().filter(|_| self.members.get(host).is_some_and(|it| it.flags.brokered));
        let mut broker_error = None;
        if let Some(broker) = broker {
            let delivered = broker.deliver(host, parcel.clone(), first).await;
            broker_error = delivered.as_ref().err().cloned();
            if let Some((link, _)) = self.gauges.outbox.0.lock().get_mut(host) {
                link.broker_error.clone_from(&broker_error);
            }
            if let Ok(taken) = delivered {
                return Ok(taken);
            }
        }
        match (self.ask(host, PARCELS_PATH, Some(parcel), TRANSFER).await, broker_error) {
            (Ok(answer), _) => Ok(serde_json::from_slice(&answer)?),
            (Err(why), Some(broker_error)) => anyhow::bail!("{broker_error}; and directly, {why}"),
            (Err(why), None) => anyhow::bail!(why),
        }
    }

    /// Verifies a parcel for this host.
    pub fn open_parcel(&self, json: &[u8]) -> Result<(Parcel, Arc<Identity>)> {
        let (parcel, sender) = self.trust.open::<Parcel>(&serde_json::from_slice(json)?)?;
        sender.valid_at(clock::now())?;
        anyhow::ensure!(parcel.to == self.name, "the parcel is for {}", parcel.to);
        Ok((parcel, sender))
    }

    /// Returns once its events, and what came of them, are committed. Gives how far the sender's outbox has been taken.
    pub async fn take_parcel(&self, parcel: Parcel, sender: Arc<Identity>) -> Result<i64> {
        self.gauges.act(move |engine| engine.unpack(&sender, parcel.rows)).await?
    }
}
