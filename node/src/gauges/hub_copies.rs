//! A hub copies its streams and counts to the hosts that would take its place, so that one of them can go on from there.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use tokio::{sync::watch, time::Instant};
use tracing::{debug, warn};
use wvm_gauges::Row;
use wvm_protocol::peer::{self, HubCopy};
use wvm_store::{Reader, Write};
use wvm_types::{Digest, Identity, Name, Span, Time, limits};
use wvm_worklet::topics::{RecordChange, TopicRecord};

use super::{EngineParts, GraphQueue};
use crate::{Basics, Deployments, Env, Journal, QUESTION};

const TOPIC: &str = "hub-copies";
const STANDBYS: usize = 2;
/// The pause between two copies. It is a second longer for each MiB.
const COPY_EVERY: Duration = Duration::from_secs(2);
/// A copy that has not changed is sent again this often, and one that is three times as old is not used.
const SEND_AGAIN: Duration = Duration::from_secs(30);
const FRESH: Span = Span::seconds(90);

/// The parts to copy, for each gauge whose hub this host is.
pub(super) type PartsToCopy = BTreeMap<Name, Vec<String>>;

/// What was last sent of one gauge.
struct Sent {
    /// Of the rows, and of the hosts that took them.
    digest: Digest,
    at: Instant,
}

/// The rows of the latest copy that this host has been sent, if that is fresh.
pub(super) fn read(journal: Reader<'_>, gauge: &Name, now: Time) -> Result<Vec<Row>> {
    let Some((_, _, json)) = journal.live_records(TOPIC, &format!("{gauge}/"), now)?.pop() else {
        return Ok(Vec::new());
    };
    let rows = serde_json::from_slice::<HubCopy>(&json)?.rows.into_iter();
    Ok(rows.map(|(part, row, json)| Row { gauge: gauge.clone(), part, row, json: Some(json.get().into()) }).collect())
}

impl EngineParts {
    pub(super) async fn keep_copying_hubs(self: Arc<Self>, mut wanted: watch::Receiver<PartsToCopy>) {
        let mut copying = PartsToCopy::new();
        let mut sent = BTreeMap::<Name, Sent>::new();
        let mut too_large = Vec::new();
        loop {
            let former = std::mem::replace(&mut copying, wanted.borrow_and_update().clone());
            let given_up = former.iter().filter(|(gauge, _)| !copying.contains_key(*gauge));
            let mut bytes = 0;
            for (gauge, parts) in copying.iter().chain(given_up) {
                let is_last = !copying.contains_key(gauge);
                match self.copy_hub(gauge, parts, is_last, &mut sent).await {
                    Ok(size) => bytes += size,
                    Err(_) if too_large.contains(gauge) => bytes += limits::HUB_COPY_BYTES,
                    Err(why) => {
                        warn!(%gauge, "its next hub would start afresh: {why:#}");
                        too_large.push(gauge.clone());
                    }
                }
            }
            sent.retain(|gauge, _| copying.contains_key(gauge));
            too_large.retain(|gauge| copying.contains_key(gauge));
            tokio::select! {
                biased;
                _ = wanted.changed() => {}
                () = tokio::time::sleep(COPY_EVERY + Duration::from_secs((bytes / limits::MIB) as u64)), if !copying.is_empty() => {}
            }
        }
    }

    /// The hosts that would be elected if this one were lost.
    fn standbys(&self, name: &Name) -> Vec<Name> {
        let Some(gauge) = self.deployments.get(name).and_then(|it| it.gauge.clone()) else { return Vec::new() };
        let candidates = gauge.hub.iter().flat_map(|hub| self.members.matching(hub));
        let able = candidates.filter(|it| it.alive && it.flags.incarnation.is_some() && it.identity.name != self.name);
        let able = Vec::from_iter(able);
        let able = wvm_fleet::prefer_listening(able.iter().collect());
        let mut hosts = Vec::from_iter(able.iter().map(|it| it.identity.name.clone()));
        hosts.sort_by_cached_key(|host| std::cmp::Reverse(gauge.claim_of(host)));
        hosts.truncate(STANDBYS);
        hosts
    }

    /// Sends a copy unless the standbys have it, and gives its size.
    async fn copy_hub(
        &self,
        gauge: &Name,
        parts: &[String],
        is_last: bool,
        sent: &mut BTreeMap<Name, Sent>,
    ) -> Result<usize> {
        let standbys = self.standbys(gauge);
        if standbys.is_empty() {
            return Ok(0);
        }
        let (name, parts) = (gauge.clone(), parts.to_vec());
        let reading = self.journal.scan(move |journal| {
            let mut rows = Vec::new();
            for part in parts {
                for (row, json) in journal.gauge_state(&name, &part)? {
                    rows.push((part.clone(), row, serde_json::from_slice(&json)?));
                }
            }
            Ok(rows)
        });
        let request = peer::HUB_COPY.json(&HubCopy { gauge: gauge.clone(), is_last, rows: reading.await? });
        let size = request.body.len();
        ensure!(
            size <= limits::HUB_COPY_BYTES,
            "its state is over the limit of {} for a copy",
            limits::size(limits::HUB_COPY_BYTES)
        );

        let digest = Digest::of_parts(&[&request.body, &wvm_types::to_json(&standbys)]);
        if sent.get(gauge).is_none_or(|sent| sent.digest != digest || sent.at.elapsed() >= SEND_AGAIN) {
            let limit = QUESTION + Duration::from_secs((size / limits::MIB) as u64);
            let answers = join_all(standbys.iter().map(|host| self.peers.ask(host, request.clone(), limit))).await;
            match answers.into_iter().find_map(Result::err) {
                None => drop(sent.insert(gauge.clone(), Sent { digest, at: Instant::now() })),
                Some(why) => debug!(%gauge, "a copy of the hub was not taken: {why}"),
            }
        }
        Ok(size)
    }
}

/// The side of a host that is sent copies.
pub struct HubCopies {
    env: Arc<Env>,
    journal: Arc<Journal>,
    graph: GraphQueue,
    deployments: Arc<Deployments>,
}

impl HubCopies {
    pub(crate) fn new(basics: &Basics, deployments: Arc<Deployments>) -> Self {
        Self { env: basics.env.clone(), journal: basics.journal.clone(), graph: basics.graph.clone(), deployments }
    }

    /// Answers [`peer::HUB_COPY`]. It says whether the sender may be that gauge's hub.
    pub async fn keep(&self, copy: HubCopy, sender: &Identity) -> Result<bool> {
        let gauge = self.deployments.get(&copy.gauge).and_then(|it| it.gauge.clone());
        if !gauge.is_some_and(|gauge| gauge.hub.as_ref().is_some_and(|hub| hub.matches(sender))) {
            return Ok(false);
        }
        let key = format!("{}/", copy.gauge);
        let record = TopicRecord {
            topic: TOPIC.into(),
            key,
            body: wvm_types::to_json(&copy),
            keep_until: self.env.now() + FRESH,
        };
        self.journal.commit(vec![Write::ChangeRecords(RecordChange::Put(record))]).await?;
        // This host may have become the hub before the copy came.
        if copy.is_last {
            self.graph.act(move |engine| engine.graph.take_up(&copy.gauge, &engine.host)).await?;
        }
        Ok(true)
    }
}
