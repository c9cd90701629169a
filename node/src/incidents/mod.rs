//! The fleet's incidents on this host. `wvm_incidents` says what one is.
//!
//! Whichever part of the node learns something puts a note in the inbox, in the commit of what it learnt. The recorder folds
//! the notes into this host's parts, which are replicated as hosts' records, and the announcer gives rules the events.

mod announcer;
mod inbox;
mod recorder;
mod watcher;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use tokio::sync::watch;
use wvm_incidents::{Change, EntryKind, Incident, IncidentId, Note};
use wvm_protocol::{IncidentCursor, IncidentQuery, IncidentSummary, routes};
use wvm_store::{IncidentFilter, IncidentTally};
use wvm_types::{Name, Time, limits, to_json};

use crate::{
    Basics, Deployments, Env, Journal, Members, Peers, QUESTION, gauges::GraphQueue, replication::HostRecords,
    runs::RunManager,
};

pub(crate) use inbox::{Inbox, Item, RECORD_PREFIX};
pub(crate) use watcher::gauge_stopped;

/// The gauges that read `lifecycle` and whose hub this host is, each with when it was applied.
pub(crate) type Hubbed = BTreeMap<Name, Time>;

/// The other parts that incidents use, besides the [`Basics`].
pub(crate) struct IncidentParts {
    pub members: Arc<Members>,
    pub deployments: Arc<Deployments>,
    pub runs: Arc<RunManager>,
    pub host_records: Arc<HostRecords>,
}

pub struct Incidents {
    env: Arc<Env>,
    /// This host, and this incarnation of it as the author of its parts.
    name: Name,
    author: String,
    journal: Arc<Journal>,
    peers: Arc<Peers>,
    graph: GraphQueue,
    inbox: Inbox,
    members: Arc<Members>,
    deployments: Arc<Deployments>,
    runs: Arc<RunManager>,
    host_records: Arc<HostRecords>,
    hubbed: watch::Sender<Hubbed>,
}

impl Incidents {
    pub(crate) fn new(basics: &Basics, parts: IncidentParts) -> Arc<Self> {
        let IncidentParts { members, deployments, runs, host_records } = parts;
        Arc::new(Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            author: format!("{} {}", basics.name, members.incarnation()),
            journal: basics.journal.clone(),
            peers: basics.peers.clone(),
            graph: basics.graph.clone(),
            inbox: basics.inbox.clone(),
            hubbed: watch::Sender::default(),
            members,
            deployments,
            runs,
            host_records,
        })
    }

    pub(crate) fn start(self: &Arc<Self>) {
        self.env.spawn_service("recording incidents", self.clone().keep_recording());
        self.env.spawn_service("watching for incidents", self.clone().keep_watching());
    }

    pub(crate) fn set_hubbed(&self, gauges: Hubbed) {
        self.hubbed.send_if_modified(|known| std::mem::replace(known, gauges) != *known);
    }

    pub fn get(&self, id: IncidentId) -> Result<Option<Incident>> {
        Ok(self.journal.read(|journal| journal.incident(id))?.map(|record| record.incident(self.env.now())))
    }

    pub async fn summary_of_open(&self) -> Result<IncidentSummary> {
        self.summary(IncidentFilter { is_open: true, ..IncidentFilter::default() }).await
    }

    async fn summary(&self, filter: IncidentFilter) -> Result<IncidentSummary> {
        let IncidentTally { count, open, needing_person, hosts, repairs_ms } =
            self.journal.scan(move |journal| journal.tally_incidents(&filter)).await?;
        Ok(IncidentSummary {
            count,
            open,
            needing_person,
            hosts,
            repaired_alone: repairs_ms.len(),
            median_ms_to_repair: repairs_ms.get(repairs_ms.len() / 2).copied(),
            longest_ms_to_repair: repairs_ms.last().copied(),
        })
    }

    /// A page of the fleet's incidents. This host has them all, but for what a host that does not answer has yet to pass on.
    pub async fn page(&self, query: IncidentQuery) -> Result<wvm_protocol::Incidents> {
        let count = query.count();
        let before = query.before.map(|IncidentCursor(time, id)| (time, id));
        let IncidentQuery { open, needs_person, since, host, local, .. } = query;
        let filter = IncidentFilter { is_open: open, needs_person, since, host };
        let members = self.members.table().all();
        let unreachable = match local {
            true => members.iter().filter(|member| !member.alive).map(|member| member.identity.name.clone()).collect(),
            false => self.peers.gather(routes::PING, QUESTION).await.unreachable,
        };
        let summary = self.summary(filter.clone()).await?;
        let records = self.journal.scan(move |journal| journal.incidents(&filter, before, count + 1)).await?;

        let mut incidents = Vec::new();
        let mut bytes = 0;
        for record in records.iter().take(count) {
            let incident = record.incident(self.env.now());
            bytes += to_json(&incident).len();
            incidents.push(incident);
            if bytes > limits::PAGE_BYTES {
                break;
            }
        }
        let next = incidents.last().filter(|_| records.len() > incidents.len());
        let released = members.iter().filter(|member| member.flags.incarnation.is_none());
        Ok(wvm_protocol::Incidents {
            next: next.map(|last| IncidentCursor(last.opened, last.id)),
            unrecorded: released.map(|member| member.identity.name.clone()).collect(),
            incidents,
            unreachable,
            summary,
        })
    }

    /// Records that a person has taken on all that an incident needs now, and gives the incident as it then is.
    pub async fn acknowledge(&self, id: IncidentId, by: &Name, note: Option<String>) -> Result<Option<Incident>> {
        let Some(incident) = self.get(id)? else { return Ok(None) };
        if incident.closed.is_some() {
            return Ok(Some(incident));
        }
        let text = format!("{by} acknowledged it{}", note.map(|note| format!(": {note}")).unwrap_or_default());
        let needs = incident.needs.into_iter().map(|need| need.id).collect();
        let changes = [Change::Acknowledged(needs), Change::entry(EntryKind::Acknowledged, &text)];
        self.inbox.deliver(vec![Note::new(id, self.env.now(), changes)]).await?;
        self.get(id)
    }
}
