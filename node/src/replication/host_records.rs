//! Records that hosts sign and keep for each other, so that they outlive their author. It is one collection of the
//! replicated map.
//!
//! Each incarnation writes only its own record under a key, so no two writes conflict, and a reader merges them all. A
//! record's version is the time until which it is kept.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::{Notify, Semaphore};
use tracing::warn;
use wvm_protocol::peer::{self, Replica, Version, Versions};
use wvm_store::Write;
use wvm_types::{
    Document, Identity, Incarnation, Kind, Name, Signed, Span, Time, Trust, limits, text::printable, to_json,
};
use wvm_worklet::topics::{RecordChange, TopicRecord};

use super::{Collection, DOCUMENTS_AT_ONCE, Replicator};
use crate::{
    Basics, CurrentSettings, Env, Journal, Peers, QUESTION,
    gauges::GraphQueue,
    incidents::{Inbox, Item, RECORD_PREFIX},
};

/// The topic under which the records are kept, and the name of their collection.
const TOPIC: &str = "host-records";
/// Records that change within this time of each other share one push, which then does not compete with the run that a
/// rule has just launched.
const PUSH_DELAY: Duration = Duration::from_millis(30);
const PUSHES_AT_ONCE: usize = 16;
/// How long a host that has been away waits for the others' records, and how many hosts it asks.
const CATCH_UP: Duration = Duration::from_millis(1500);
const ASKED: usize = 2;
/// The oldest records past the limit are dropped after this many new ones.
const TRIM_EVERY: usize = 1000;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostRecord {
    pub key: String,
    pub incarnation: Incarnation,
    until: Time,
    pub body: Box<RawValue>,
}

impl Document for HostRecord {
    const PURPOSE: &str = "host's record";
    const SIGNED_BY: Kind = Kind::Host;
}

impl HostRecord {
    fn stored_as(&self, author: &Name) -> String {
        format!("{} {author} {}", self.key, self.incarnation)
    }
}

/// A record of this host's that is signed, and is yet to be committed and pushed.
pub struct Unpublished {
    stored_as: String,
    signed: Signed,
    until: Time,
}

impl Unpublished {
    pub fn write(&self) -> Write {
        let record = TopicRecord {
            topic: TOPIC.into(),
            key: self.stored_as.clone(),
            body: to_json(&self.signed),
            keep_until: self.until,
        };
        Write::ChangeRecords(RecordChange::Put(record))
    }
}

/// The keys that have a record, so that looking for any other costs no read.
#[derive(Default)]
struct Index {
    keys: HashSet<String>,
    added: usize,
}

pub struct HostRecords {
    env: Arc<Env>,
    /// This host.
    name: Name,
    incarnation: Incarnation,
    trust: Arc<Trust>,
    settings: CurrentSettings,
    journal: Arc<Journal>,
    peers: Arc<Peers>,
    replicator: Arc<Replicator>,
    graph: GraphQueue,
    inbox: Inbox,
    index: Mutex<Index>,
    unpushed: Mutex<BTreeMap<String, Signed>>,
    has_unpushed: Notify,
    /// Held while other hosts' records are compared with those that are stored, and committed.
    taking: tokio::sync::Mutex<()>,
}

fn key_of(stored_as: &str) -> String {
    stored_as.split(' ').next().unwrap_or_default().to_owned()
}

impl HostRecords {
    pub(crate) fn open(basics: &Basics) -> Result<Arc<Self>> {
        let records = Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            incarnation: basics.journal.read(|journal| journal.incarnation())?,
            trust: basics.trust.clone(),
            settings: basics.settings.clone(),
            journal: basics.journal.clone(),
            peers: basics.peers.clone(),
            replicator: basics.replicator.clone(),
            graph: basics.graph.clone(),
            inbox: basics.inbox.clone(),
            index: Mutex::default(),
            unpushed: Mutex::default(),
            has_unpushed: Notify::new(),
            taking: Default::default(),
        };
        records.index.lock().keys = records.versions()?.keys().map(|stored_as| key_of(stored_as)).collect();
        Ok(Arc::new(records))
    }

    /// Whether a record is this incarnation's own.
    pub fn is_own(&self, record: &HostRecord, author: &Identity) -> bool {
        author.name == self.name && record.incarnation == self.incarnation
    }

    /// Every host's record under a key, each with its author.
    pub fn read(&self, key: &str) -> Result<Vec<(HostRecord, Arc<Identity>)>> {
        if !self.index.lock().keys.contains(key) {
            return Ok(Vec::new());
        }
        let stored = self.journal.read(|journal| journal.live_records(TOPIC, &format!("{key} "), self.env.now()))?;
        stored.iter().map(|(_, _, json)| Ok(self.trust.open(&serde_json::from_slice(json)?)?)).collect()
    }

    fn stored_until(&self, stored_as: &str) -> Result<Option<Time>> {
        let stored = self.journal.read(|journal| journal.live_records(TOPIC, stored_as, Time::default()))?;
        Ok(stored.first().map(|(_, until, _)| Time::from_millis(*until)))
    }

    /// Signs this host's next record under a key, which has no space in it. Commit it, and then [`HostRecords::publish`] it.
    pub fn sign(&self, key: String, body: &impl Serialize, lifetime: Span) -> Result<Unpublished> {
        let mut record = HostRecord {
            key,
            incarnation: self.incarnation,
            until: self.env.now() + lifetime,
            body: to_raw_value(body)?,
        };
        let stored_as = record.stored_as(&self.name);
        if let Some(earlier) = self.stored_until(&stored_as)? {
            record.until = record.until.max(earlier + Span::millis(1));
        }
        Ok(Unpublished { signed: self.settings.get().signer.sign(&record), until: record.until, stored_as })
    }

    /// Passes on records that have been committed.
    pub fn publish(&self, records: Vec<Unpublished>) {
        for Unpublished { stored_as, signed, .. } in records {
            self.note_stored(&stored_as);
            self.unpushed.lock().insert(stored_as, signed);
            self.has_unpushed.notify_one();
        }
    }

    fn note_stored(&self, stored_as: &str) {
        let mut index = self.index.lock();
        index.added += 1;
        index.keys.insert(key_of(stored_as));
    }

    pub(crate) async fn keep_pushing(self: Arc<Self>) {
        let pushes = Arc::new(Semaphore::new(PUSHES_AT_ONCE));
        loop {
            self.has_unpushed.notified().await;
            tokio::time::sleep(PUSH_DELAY).await;
            let records = Vec::from_iter(std::mem::take(&mut *self.unpushed.lock()).into_values());
            for some in records.chunks(DOCUMENTS_AT_ONCE.min(limits::PAGE_BYTES / limits::HOST_RECORD_BYTES)) {
                // A host that hangs must not keep the next records from the others.
                let place = pushes.clone().acquire_owned().await;
                let (replicator, request) = (self.replicator.clone(), peer::PUSH_HOST_RECORDS.json(&some.to_vec()));
                self.env.spawn("pushing records", async move {
                    replicator.push(request, QUESTION).await;
                    drop(place);
                });
            }
            if let Err(why) = self.trim().await {
                warn!("cannot drop the oldest of the hosts' records: {why:#}");
            }
        }
    }

    async fn trim(&self) -> Result<()> {
        if self.index.lock().added < TRIM_EVERY {
            return Ok(());
        }
        let before = {
            let mut index = self.index.lock();
            index.added = 0;
            index.keys.clone()
        };
        self.journal
            .commit(vec![Write::KeepLatestRecords { topic: TOPIC.into(), count: limits::HOST_RECORDS }])
            .await?;
        let kept: HashSet<String> = self.versions()?.keys().map(|stored_as| key_of(stored_as)).collect();
        self.index.lock().keys.retain(|key| kept.contains(key) || !before.contains(key));
        Ok(())
    }

    /// Verifies and keeps the records that are later than those which this host has.
    pub async fn receive(&self, records: Vec<Signed>, from: &Name) -> Result<()> {
        let taking = self.taking.lock().await;
        let mut fresh = BTreeMap::<String, (HostRecord, Unpublished)>::new();
        for signed in records {
            let opened = limits::check_size("it", signed.size(), limits::HOST_RECORD_BYTES)
                .and_then(|()| self.trust.open::<HostRecord>(&signed).map_err(|why| why.to_string()));
            let (record, author) = match opened {
                Ok(opened) => opened,
                Err(why) => {
                    warn!(%from, "refused a host's record: {}", printable(&why));
                    continue;
                }
            };
            let stored_as = record.stored_as(&author.name);
            let known = self.stored_until(&stored_as)?.max(fresh.get(&stored_as).map(|(known, _)| known.until));
            if Some(record.until) > known && !record.key.contains(' ') {
                let until = record.until;
                fresh.insert(stored_as.clone(), (record, Unpublished { stored_as, signed, until }));
            }
        }
        if fresh.is_empty() {
            return Ok(());
        }
        let part_of_incident = |(stored_as, (record, _)): (&String, &(HostRecord, Unpublished))| {
            let incident = record.key.strip_prefix(RECORD_PREFIX)?.parse().ok()?;
            let author = stored_as.split_once(' ')?.1.to_owned();
            Some(Item::Part { incident, author, part: record.body.clone() })
        };
        let parts = self.inbox.write(fresh.iter().filter_map(part_of_incident));
        self.journal.commit(fresh.values().map(|(_, stored)| stored.write()).chain(parts).collect()).await?;
        for stored_as in fresh.keys() {
            self.note_stored(stored_as);
        }
        drop(taking);
        self.graph.note_records(fresh.into_values().map(|(record, _)| record).collect());
        self.trim().await
    }

    /// Takes what a few other hosts have, or gives up soon. A host that has been away does this before its rules act.
    pub(crate) async fn catch_up(self: &Arc<Self>) {
        let collection: [Arc<dyn Collection>; 1] = [self.clone()];
        let hosts = self.peers.sample(ASKED);
        let pulls = join_all(hosts.iter().map(|host| self.replicator.pull(&collection, host)));
        // The comparisons of the whole map make up for whatever fails here.
        let _ = tokio::time::timeout(CATCH_UP, pulls).await;
    }
}

impl Collection for HostRecords {
    fn name(&self) -> &'static str {
        TOPIC
    }

    fn versions(&self) -> Result<Versions> {
        let listed = self.journal.read(|journal| journal.record_times(TOPIC, self.env.now(), limits::HOST_RECORDS))?;
        Ok(listed.into_iter().map(|(key, until)| (key, Version(until, None))).collect())
    }

    fn document(&self, key: &str) -> Result<Option<Box<RawValue>>> {
        let record = self.journal.read(|journal| journal.first_record(TOPIC, key))?;
        Ok(record.map(|(_, json)| serde_json::from_slice(&json)).transpose()?)
    }

    fn take(self: Arc<Self>, replicas: Vec<Replica>, from: Name) -> BoxFuture<'static, Result<()>> {
        let records = replicas.iter().filter_map(|replica| serde_json::from_str(replica.document.get()).ok()).collect();
        // A caller that gives up must not leave records committed and missing from the index.
        let taken = self.env.clone().run_apart("taking records", async move { self.receive(records, &from).await });
        Box::pin(async move { taken.await? })
    }
}
