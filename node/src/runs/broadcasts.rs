//! What every host must hear of about runs, since any host may have them next. It is one collection of the replicated map.
//!
//! A host first acts on a broadcast, which verifies it, and then lists it to be passed on. A broadcast's version is the
//! time until which hosts pass it on. That is rounded up, so that hosts which were pushed it together agree.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::warn;
use wvm_protocol::{
    Empty, Request,
    peer::{self, Replica, Version, Versions},
    witness,
};
use wvm_store::Write;
use wvm_types::{Blob, Name, Signed, Span, Time, limits, text::printable, to_json};
use wvm_worklet::topics::{RecordChange, TopicRecord};

use super::{NotTaken, RunManager};
use crate::{QUESTION, replication::Collection};

/// The topic under which the broadcasts are listed, and the name of their collection.
const TOPIC: &str = "broadcasts";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Broadcast {
    Cancellation(Signed),
    /// The update of a run that has been resolved or taken over, as [`frame`](super::frame) gives it.
    Epoch(Blob),
    /// The proof that a resident has been started again, as [`witness::RESTARTED`] has it.
    Restart(Blob),
    Amendment(Signed),
    /// A host asks to be told whenever a run of this worklet ends.
    Awaited {
        worklet: Name,
        by: Name,
    },
}

impl Broadcast {
    /// How long it is passed on, and to what that time is rounded up.
    fn lifetime(&self) -> (Span, Span) {
        match self {
            Self::Awaited { .. } => (Span::minutes(60), Span::minutes(5)),
            _ => (Span::days(7), Span::days(1)),
        }
    }

    fn version_at(&self, now: Time) -> Time {
        let (lifetime, unit) = self.lifetime();
        let units = (now + lifetime).as_millis() / unit.as_millis() + 1;
        Time::from_millis(units * unit.as_millis())
    }

    /// The write that lists it under `key`, to be passed on until then.
    pub(super) fn listing(&self, key: String, until: Time) -> Write {
        let record = TopicRecord { topic: TOPIC.into(), key, body: to_json(self), keep_until: until };
        Write::ChangeRecords(RecordChange::Put(record))
    }

    /// The same, for a broadcast that is new.
    pub(super) fn first_listing(&self, key: String, now: Time) -> Write {
        self.listing(key, self.version_at(now))
    }

    fn request(&self) -> Request<Empty> {
        match self {
            Self::Cancellation(signed) => peer::CANCEL.json(signed),
            Self::Epoch(update) => peer::NEW_EPOCH.bytes(update.to_vec()),
            Self::Restart(proof) => witness::RESTARTED.bytes(proof.to_vec()),
            Self::Amendment(signed) => peer::AMEND.json(signed),
            Self::Awaited { worklet, .. } => peer::AWAIT_ENDINGS.json(worklet),
        }
    }
}

impl RunManager {
    /// Takes a broadcast from an operator, or from the host that pushes it.
    pub async fn take_broadcast(self: &Arc<Self>, broadcast: &Broadcast) -> Result<(), NotTaken> {
        self.act_on(broadcast, broadcast.version_at(self.env.now())).await
    }

    async fn act_on(self: &Arc<Self>, broadcast: &Broadcast, until: Time) -> Result<(), NotTaken> {
        let (key, mut writes) = match broadcast {
            Broadcast::Cancellation(signed) => self.admit_cancellation(signed)?,
            Broadcast::Epoch(update) => Box::pin(self.admit_epoch(&update.to_vec().into())).await?,
            Broadcast::Restart(proof) => Box::pin(self.admit_restart_notice(proof)).await?,
            Broadcast::Amendment(signed) => self.admit_amendment(signed)?,
            Broadcast::Awaited { worklet, by } => super::endings::admit_asking(worklet, by, until),
        };
        writes.push(broadcast.listing(key, until));
        self.journal.commit(writes).await?;
        Ok(())
    }

    /// Pushes a broadcast that this host has listed, and gives the hosts that will hear of it later.
    pub(super) async fn push(&self, broadcast: &Broadcast) -> Vec<Name> {
        let answers = self.replicator.push(broadcast.request(), QUESTION).await;
        answers.into_iter().filter(|(_, answer)| answer.is_err()).map(|(host, _)| host).collect()
    }

    fn listed(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let record = self.journal.read(|journal| journal.first_record(TOPIC, key))?;
        Ok(record.filter(|(found, _)| found == key).map(|(_, body)| body))
    }

    /// The request that pushes a listed broadcast. There is none for another host's asking, which only that host can push.
    pub(crate) fn broadcast_request(&self, key: &str) -> Result<Option<Request<Empty>>> {
        Ok(match self.listed(key)?.map(|json| serde_json::from_slice(&json)).transpose()? {
            Some(Broadcast::Awaited { by, .. }) if by != self.name => None,
            broadcast => broadcast.as_ref().map(Broadcast::request),
        })
    }
}

impl Collection for RunManager {
    fn name(&self) -> &'static str {
        TOPIC
    }

    fn versions(&self) -> Result<Versions> {
        let listed = self.journal.read(|journal| journal.record_times(TOPIC, self.env.now(), limits::BROADCASTS))?;
        Ok(listed.into_iter().map(|(key, until)| (key, Version(until, None))).collect())
    }

    fn document(&self, key: &str) -> Result<Option<Box<RawValue>>> {
        Ok(self.listed(key)?.map(|json| serde_json::from_slice(&json)).transpose()?)
    }

    fn take(self: Arc<Self>, replicas: Vec<Replica>, from: Name) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            for Replica { version: Version(until, _), document } in replicas {
                // A later release may have more kinds.
                let Ok(broadcast) = serde_json::from_str::<Broadcast>(document.get()) else { continue };
                let latest = broadcast.version_at(self.env.now() + limits::CLOCK_SKEW);
                match self.act_on(&broadcast, until.min(latest)).await {
                    Err(NotTaken::Refused(why)) => warn!(%from, "refused a broadcast: {}", printable(&why.message)),
                    taken => taken?,
                }
            }
            Ok(())
        })
    }
}
