//! The replicated map: the documents that every host must come to have, whoever was down when they were made.
//!
//! The map has four collections: hosts' records, deployments, broadcasts and bindings. Each verifies and stores its own documents, and
//! this module gets them around. The host that takes a new document pushes it to all. Every host also compares its map
//! with one member after another, and pulls what it lacks. A host that missed a push is nudged to do that at once.

mod host_records;
mod released;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use futures_util::{StreamExt as _, future::BoxFuture, stream};
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::Notify;
use tracing::debug;
use wvm_fleet::Membership;
use wvm_protocol::{
    Answer, Request, complaint,
    peer::{self, Holdings, Replica, Versions},
};
use wvm_types::{Digest, Name, limits, to_json};

use crate::{Basics, Bug, Deployments, Env, Names, Peers, QUESTION, TRANSFER, runs::RunManager};

pub use host_records::{HostRecord, HostRecords, Unpublished};

const COMPARE_SOON: Duration = Duration::from_millis(300);
const COMPARE_SETTLED: Duration = Duration::from_secs(20);
const NUDGE_EVERY: Duration = Duration::from_secs(3);
const NUDGES_AT_ONCE: usize = 16;
/// How many documents go in one request or answer.
pub(crate) const DOCUMENTS_AT_ONCE: usize = 2000;

pub(crate) trait Collection: Send + Sync {
    /// Its name in requests.
    fn name(&self) -> &'static str;

    /// The version of each document that is still worth passing on, by its key.
    fn versions(&self) -> Result<Versions>;

    fn document(&self, key: &str) -> Result<Option<Box<RawValue>>>;

    /// Verifies and stores documents from another host. One that is refused is logged, and does not keep the others out.
    fn take(self: Arc<Self>, replicas: Vec<Replica>, from: Name) -> BoxFuture<'static, Result<()>>;
}

fn summary(versions: &Versions) -> Digest {
    Digest::of(&to_json(versions))
}

/// The documents that a host with these versions lacks, as many as fit in a page and at least one.
fn missing(collection: &dyn Collection, theirs: &Versions) -> Result<Vec<Replica>> {
    let mut replicas = Vec::new();
    let mut bytes = 0;
    for (key, version) in collection.versions()? {
        if theirs.get(&key).is_some_and(|known| *known >= version) {
            continue;
        }
        let Some(document) = collection.document(&key)? else { continue };
        bytes += document.get().len();
        if replicas.len() == DOCUMENTS_AT_ONCE || bytes > limits::PAGE_BYTES && !replicas.is_empty() {
            break;
        }
        replicas.push(Replica { version, document });
    }
    Ok(replicas)
}

/// Sends documents to other hosts, and fetches them from there.
pub(crate) struct Replicator {
    peers: Arc<Peers>,
    /// The hosts that missed a push, and have not been seen to catch up.
    behind: Mutex<BTreeSet<Name>>,
    fell_behind: Notify,
}

impl Replicator {
    pub fn new(peers: Arc<Peers>) -> Arc<Self> {
        Arc::new(Self { peers, behind: Mutex::default(), fell_behind: Notify::new() })
    }

    /// Sends a document that is in this host's map to every other member, and gives their answers.
    pub async fn push<A: Answer>(&self, request: Request<A>, limit: Duration) -> BTreeMap<Name, Result<A, String>> {
        let answers = self.peers.ask_all(request, limit).await;
        for (host, _) in answers.iter().filter(|(_, answer)| answer.is_err()) {
            self.note_behind(host);
        }
        answers
    }

    fn note_behind(&self, host: &Name) {
        self.behind.lock().insert(host.clone());
        self.fell_behind.notify_one();
    }

    /// The summary of each of a host's collections. A host of release 0.1 has none.
    async fn summaries_of(&self, host: &Name) -> Result<Option<BTreeMap<String, Digest>>> {
        match self.peers.request(host, peer::SUMMARIES, QUESTION).await? {
            reply if reply.status.is_success() => Ok(Some(serde_json::from_slice(&reply.body)?)),
            reply if reply.status == StatusCode::NOT_FOUND => Ok(None),
            reply => bail!(complaint(&reply)),
        }
    }

    /// Takes what another host has of these collections and this one lacks. Says whether that host has the map too.
    pub async fn pull(&self, collections: &[Arc<dyn Collection>], host: &Name) -> Result<bool> {
        let summaries = self.summaries_of(host).await?;
        for collection in collections {
            let theirs = summaries.as_ref().map(|summaries| summaries.get(collection.name()).copied());
            let mut asked_with = None;
            // A page that changes nothing has only documents that this host refuses, and would come again.
            while let versions = collection.versions()?
                && let mine = summary(&versions)
                && asked_with.replace(mine) != Some(mine)
            {
                let replicas = match theirs {
                    Some(theirs) if theirs.is_none_or(|theirs| theirs == mine) => break,
                    Some(_) => {
                        let holdings = Holdings { collection: collection.name().into(), versions };
                        self.peers.ask(host, peer::MISSING.json(&holdings), TRANSFER).await
                    }
                    None => released::ask_for_missing(&self.peers, host, collection.name(), versions).await,
                };
                collection.clone().take(replicas.map_err(|why| anyhow!(why))?, host.clone()).await?;
            }
        }
        Ok(summaries.is_some())
    }
}

/// The whole map of one host, and the tasks that keep it current.
pub struct ReplicatedMap {
    env: Arc<Env>,
    peers: Arc<Peers>,
    members: Arc<Membership>,
    replicator: Arc<Replicator>,
    deployments: Arc<Deployments>,
    names: Arc<Names>,
    runs: Arc<RunManager>,
    host_records: Arc<HostRecords>,
    /// The broadcasts that each host of release 0.1 has been sent.
    sent_to_released: Mutex<BTreeMap<Name, Versions>>,
}

impl ReplicatedMap {
    pub(crate) fn new(
        basics: &Basics,
        deployments: Arc<Deployments>,
        names: Arc<Names>,
        runs: Arc<RunManager>,
        host_records: Arc<HostRecords>,
    ) -> Self {
        Self {
            env: basics.env.clone(),
            peers: basics.peers.clone(),
            members: basics.members.clone(),
            replicator: basics.replicator.clone(),
            sent_to_released: Mutex::default(),
            deployments,
            names,
            runs,
            host_records,
        }
    }

    pub fn host_records(&self) -> &Arc<HostRecords> {
        &self.host_records
    }

    /// A rule must not start before its keys' records are here. Revocations and freezes come next, and a binding is judged
    /// by its gauge.
    fn collections(&self) -> [Arc<dyn Collection>; 4] {
        [self.host_records.clone(), self.deployments.clone(), self.runs.clone(), self.names.clone()]
    }

    /// A digest of each collection, by its name. Two hosts that have the same documents have the same digests.
    pub fn summaries(&self) -> Result<BTreeMap<String, Digest>> {
        self.collections().iter().map(|it| Ok((it.name().into(), summary(&it.versions()?)))).collect()
    }

    pub fn missing(&self, Holdings { collection, versions }: &Holdings) -> Result<Vec<Replica>> {
        let collection = self.collections().into_iter().find(|it| it.name() == collection);
        collection.map_or(Ok(Vec::new()), |collection| missing(&*collection, versions))
    }

    /// Takes all that another host has and this one lacks.
    pub async fn compare_with(&self, host: &Name) -> Result<()> {
        if self.env.has(Bug::NoComparing) || self.replicator.pull(&self.collections(), host).await? {
            return Ok(());
        }
        self.send_broadcasts(host).await
    }

    pub(crate) fn start(self: &Arc<Self>) {
        self.env.spawn_service("comparing the replicated map", self.clone().keep_comparing());
        self.env.spawn_service("pushing this host's records", self.host_records.clone().keep_pushing());
        self.env.spawn_service("nudging hosts", self.clone().keep_nudging());
    }

    /// Compares with one member after another: often while the fleet is changing, and seldom once it is still.
    async fn keep_comparing(self: Arc<Self>) {
        let mut changes = self.members.changes();
        let mut pause = COMPARE_SOON;
        let mut latest = None;
        loop {
            let host = self.peers.sample(1).pop();
            if let Some(host) = &host {
                if let Err(why) = Box::pin(self.compare_with(host)).await {
                    debug!(%host, "cannot compare the replicated map: {why:#}");
                }
                // Nobody chooses a host that dials out to compare with, so it asks each new relay to.
                if latest.as_ref() != Some(host) && self.peers.is_relayed() {
                    self.replicator.note_behind(host);
                }
            }
            latest = host;
            tokio::time::sleep(COMPARE_SOON).await;
            pause = match tokio::time::timeout(pause - COMPARE_SOON, changes.changed()).await {
                Ok(_) => COMPARE_SOON,
                Err(_) => pause.mul_f32(1.5).min(COMPARE_SETTLED),
            };
        }
    }

    async fn keep_nudging(self: Arc<Self>) {
        let mut changes = self.members.changes();
        loop {
            // A host that is down is nudged once it is back.
            let is_up = |host: &Name| self.members.get(host).is_none_or(|member| member.alive);
            let due: Vec<Name> = self.replicator.behind.lock().extract_if(.., is_up).collect();
            if due.is_empty() {
                tokio::select! {
                    biased;
                    () = self.replicator.fell_behind.notified() => {}
                    _ = changes.changed() => {}
                }
                continue;
            }
            stream::iter(due).for_each_concurrent(NUDGES_AT_ONCE, |host| Box::pin(self.nudge(host))).await;
            tokio::time::sleep(NUDGE_EVERY).await;
        }
    }

    async fn nudge(&self, host: Name) {
        let has_caught_up = match self.peers.request(&host, peer::NUDGE, TRANSFER).await {
            Ok(reply) if reply.status == StatusCode::NOT_FOUND => self.send_broadcasts(&host).await.is_ok(),
            reply => reply.is_ok_and(|reply| reply.status.is_success()),
        };
        if !has_caught_up && self.members.get(&host).is_some() {
            self.replicator.behind.lock().insert(host);
        }
    }
}
