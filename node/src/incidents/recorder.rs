//! The one task that writes incidents. It empties the inbox into them, and then has what changed announced.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use tracing::{error, warn};
use wvm_incidents::{IncidentId, Record};
use wvm_store::Write;
use wvm_types::{Event, Span};

use super::{Incidents, Item, RECORD_PREFIX, announcer::Announcer};
use crate::{PAUSE_AFTER_FAULT, replication::Unpublished};

/// For how long a part is passed on to hosts that lack it. The watcher renews those of incidents that stay open.
pub(super) const PART_LIFETIME: Span = Span::days(7);
const AT_ONCE: usize = 200;
/// Notes wait this long, so that several share one signature and none competes with the run that a rule has just launched.
const GATHER: Duration = Duration::from_millis(20);
/// How many commits in a row may put announcing off while the inbox is not empty.
const ROUNDS: usize = 20;

/// The incidents that one commit changes.
#[derive(Default)]
struct Batch {
    records: BTreeMap<IncidentId, Record>,
    /// Those in which this host's own part has changed.
    own: BTreeSet<IncidentId>,
    endings: Vec<Event>,
}

impl Incidents {
    pub(super) async fn keep_recording(self: Arc<Self>) {
        let mut announcer = Announcer::new(self.clone());
        loop {
            let generation = self.journal.generation();
            let due = match Box::pin(self.record_and_announce(&mut announcer)).await {
                Ok(due) => due,
                Err(why) => {
                    error!("cannot record incidents: {why:#}");
                    announcer.start_afresh();
                    tokio::time::sleep(PAUSE_AFTER_FAULT).await;
                    continue;
                }
            };
            tokio::select! {
                biased;
                () = self.inbox.changed(generation) => {}
                () = announcer.changed() => {}
                () = self.env.sleep_until(due.unwrap_or_default()), if due.is_some() => {}
            }
            tokio::time::sleep(GATHER).await;
        }
    }

    /// Gives the next time at which an incident changes by itself.
    async fn record_and_announce(&self, announcer: &mut Announcer) -> Result<Option<wvm_types::Time>> {
        announcer.catch_up().await;
        // A host's parts of one incident may come apart, and the one that says that a notice was sent may be the last.
        let mut changed = BTreeMap::new();
        for _ in 0..ROUNDS {
            let Some(records) = self.record_some().await? else { break };
            changed.extend(records);
        }
        announcer.announce(changed.into_values().collect()).await?;
        self.journal.read(|journal| journal.next_incident_due())
    }

    /// Gives the incidents that it has changed, or `None` if there was nothing to record.
    async fn record_some(&self) -> Result<Option<BTreeMap<IncidentId, Record>>> {
        let (items, mut writes) = self.inbox.oldest(AT_ONCE)?;
        let due = self.journal.read(|journal| journal.due_incidents(self.env.now(), AT_ONCE))?;
        if writes.is_empty() && due.is_empty() {
            return Ok(None);
        }
        let mut batch = Batch { records: due.into_iter().map(|it| (it.id(), it)).collect(), ..Batch::default() };
        for item in items {
            self.take_item(item, &mut batch)?;
            tokio::task::consume_budget().await;
        }
        let Batch { records, own, endings } = batch;
        self.announce_endings(endings).await?;

        let mut parts = Vec::new();
        for (id, part) in own.iter().filter_map(|id| Some((id, records.get(id)?.part(&self.author)?))) {
            parts.push(self.host_records.sign(format!("{RECORD_PREFIX}{id}"), part, PART_LIFETIME)?);
        }
        writes.extend(parts.iter().map(Unpublished::write));
        writes.extend(records.values().map(|record| Write::SaveIncident(record.clone().into())));
        self.journal.commit_sparing_reserve(writes).await?;
        self.host_records.publish(parts);
        Ok(Some(records))
    }

    fn take_item(&self, item: Item, batch: &mut Batch) -> Result<()> {
        match item {
            Item::Ending(event) => batch.endings.push(*event),
            Item::Note(note) => {
                let id = note.incident;
                if let Some(record) = self.load(id, batch, || Record::begun_by(&note, &self.author))? {
                    record.apply(*note, &self.author, &self.name);
                    batch.own.insert(id);
                }
            }
            Item::Part { incident, author, part } => match serde_json::from_str::<wvm_incidents::Part>(part.get()) {
                Ok(part) => {
                    if let Some(record) =
                        self.load(incident, batch, || Some(Record::new(incident, &author, part.clone())))?
                    {
                        record.take_part(&author, part);
                    }
                }
                Err(why) => warn!(%incident, author, "a part of an incident cannot be read: {why}"),
            },
        }
        Ok(())
    }

    /// The incident as the batch has it, or else as the journal does, or else a new one.
    fn load<'a>(
        &self,
        id: IncidentId,
        batch: &'a mut Batch,
        new: impl FnOnce() -> Option<Record>,
    ) -> Result<Option<&'a mut Record>> {
        Ok(match batch.records.entry(id) {
            Entry::Occupied(known) => Some(known.into_mut()),
            Entry::Vacant(place) => {
                self.journal.read(|journal| journal.incident(id))?.or_else(new).map(|it| place.insert(it))
            }
        })
    }

    /// The events are in the outbox before they leave the inbox, so a crash between the two repeats them and loses none.
    async fn announce_endings(&self, endings: Vec<Event>) -> Result<()> {
        if endings.is_empty() {
            return Ok(());
        }
        let gauges = self.deployments.gauges_that_want(wvm_incidents::lifecycle::RUN_ENDED);
        let events = gauges.iter().flat_map(|gauge| endings.iter().map(|event| (gauge.clone(), event.clone())));
        self.graph.announce(events.collect()).await
    }
}
