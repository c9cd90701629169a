//! Gives the lifecycle events of incidents to the gauges whose hub this host is.
//!
//! Every host has every incident, so a new hub needs nothing from the old one. It gives the recent events and those still in
//! force once more, and rules skip those that the incident's marks say they have acted on.

use std::{collections::BTreeMap, num::NonZero, sync::Arc};

use anyhow::Result;
use lru::LruCache;
use tokio::sync::watch;
use wvm_gauges::Gauge;
use wvm_incidents::{
    Block, Change, EntryKind, Heading, Incident, IncidentId, Kind, Note, Reason, Record, Subject, Trouble,
    lifecycle::{self, Events},
};
use wvm_store::IncidentFilter;
use wvm_types::{Event, Name, Span, Time, limits};

use super::{Hubbed, Incidents};

/// An event that is no longer in force is given only if it is younger than this.
const RECENT: Span = Span::minutes(60);
const REMEMBERED: NonZero<usize> = NonZero::new(20_000).expect("it is not zero");

pub(super) struct Announcer {
    incidents: Arc<Incidents>,
    hubbed: watch::Receiver<Hubbed>,
    members: watch::Receiver<()>,
    /// The gauges that this host had caught up for, and how often the daemon had been paused by then.
    caught_up: (Hubbed, u64),
    audiences: BTreeMap<Name, Audience>,
    /// The incidents of hosts that another host has seen go down, and this one has not.
    unconfirmed: Vec<IncidentId>,
}

/// What one gauge has been given since this host became its hub.
struct Audience {
    gauge: Arc<Gauge>,
    applied: Time,
    given: LruCache<IncidentId, Given>,
    /// For each group of incidents and type of event, when its window began and how many have come in it.
    rates: BTreeMap<(String, String), (Time, usize)>,
}

#[derive(Default)]
struct Given {
    /// The ids of the events that have been dealt with, each with how many notices of its state's start had got through.
    events: Vec<(String, usize)>,
    /// The states whose first event a storm stands for. Their last event is left out too.
    folded: Vec<String>,
    /// The event that said that a person is needed, until that has been settled.
    need: Option<String>,
}

/// What one round of announcing comes to.
#[derive(Default)]
struct Round {
    now: Time,
    events: Vec<(Name, Event)>,
    /// For each group that has a storm, how many events were left out, and whether any asked for a person.
    storms: BTreeMap<String, (usize, bool)>,
}

impl Announcer {
    pub fn new(incidents: Arc<Incidents>) -> Self {
        Self {
            hubbed: incidents.hubbed.subscribe(),
            members: incidents.members.table().changes(),
            caught_up: Default::default(),
            audiences: BTreeMap::new(),
            unconfirmed: Vec::new(),
            incidents,
        }
    }

    /// For when events may not have reached the graph.
    pub fn start_afresh(&mut self) {
        self.audiences.clear();
    }

    /// Ends when there may be something to announce although no incident has changed.
    pub async fn changed(&mut self) {
        tokio::select! {
            biased;
            _ = self.hubbed.changed() => {}
            _ = self.members.changed(), if !self.unconfirmed.is_empty() => {}
        }
    }

    /// Fetches the marks that another hub has made while this host was away, was paused or was not the hub.
    pub async fn catch_up(&mut self) {
        let Incidents { members, host_records, .. } = &*self.incidents;
        let wanted = (self.hubbed.borrow_and_update().clone(), members.stalls.count());
        if !wanted.0.is_empty() && wanted != self.caught_up {
            members.await_the_fleet().await;
            Box::pin(host_records.catch_up()).await;
        }
        self.caught_up = wanted;
    }

    pub async fn announce(&mut self, mut records: Vec<Record>) -> Result<()> {
        let incidents = self.incidents.clone();
        let hubbed = self.caught_up.0.clone();
        self.audiences.retain(|name, audience| hubbed.get(name) == Some(&audience.applied));
        self.members.mark_unchanged();
        for id in std::mem::take(&mut self.unconfirmed) {
            records.extend(incidents.journal.read(|journal| journal.incident(id))?);
        }
        if hubbed.is_empty() {
            return Ok(());
        }
        if self.audiences.len() < hubbed.len() {
            records = Box::pin(self.add_audiences(hubbed)).await?;
        }

        let now = incidents.env.now();
        let mut round = Round { now, ..Round::default() };
        records.sort_by_key(|record| record.heading().opened);
        for record in &records {
            if self.is_unconfirmed(record) {
                self.unconfirmed.extend((!record.has_recovered()).then_some(record.id()));
            } else if record.subject().kind() != Kind::Notice {
                let incident = record.incident(now);
                for audience in self.audiences.values_mut() {
                    audience.give(record, Events { incident: &incident, me: &incidents.name }, &mut round);
                }
            }
        }
        let storms = round.storms.into_iter().map(|(group, storm)| incidents.note_storm(group, storm));
        let storms = incidents.inbox.write(storms.collect::<Result<Vec<Note>>>()?);
        if !round.events.is_empty() {
            incidents.graph.announce(round.events).await?;
        }
        if let Some(write) = storms {
            incidents.journal.commit_sparing_reserve(vec![write]).await?;
        }
        Ok(())
    }

    /// Gives the incidents that a new hub must go over.
    async fn add_audiences(&mut self, hubbed: Hubbed) -> Result<Vec<Record>> {
        for (name, applied) in hubbed {
            if let Some(gauge) = self.incidents.deployments.compiled(&name) {
                let new = || Audience { gauge, applied, given: LruCache::sparse(REMEMBERED), rates: BTreeMap::new() };
                self.audiences.entry(name).or_insert_with(new);
            }
        }
        let recent = IncidentFilter { since: Some(self.incidents.env.now() - RECENT), ..IncidentFilter::default() };
        self.incidents.journal.scan(move |journal| journal.incidents(&recent, None, REMEMBERED.get())).await
    }

    /// A host that is cut off takes all others for down. No rule may act on that unless the hub has seen it too.
    fn is_unconfirmed(&self, record: &Record) -> bool {
        let Subject::Host(host) = record.subject() else { return false };
        let is_down = self.incidents.members.table().get(host).is_some_and(|member| !member.alive);
        let was_given = self.audiences.values().any(|audience| audience.given.contains(&record.id()));
        let is_confirmed = is_down || was_given || !record.marks().is_empty();
        !is_confirmed
    }
}

impl Audience {
    /// Adds the events of an incident that the gauge has not been given.
    fn give(&mut self, record: &Record, events: Events<'_>, round: &mut Round) {
        let (incident, now) = (events.incident, round.now);
        let mut given = self.given.pop(&incident.id).unwrap_or_default();
        let marks = record.marks();
        let marked_need = || marks.iter().rev().find_map(|mark| events.settled(&mark.event, now));
        let settled = match incident.needs_person {
            true => None,
            false => given.need.take().and_then(|need| events.settled(&need, now)).or_else(marked_need),
        };
        let is_recent = |event: &Event| event.time >= self.applied.max(now - RECENT);

        let mut due = vec![events.opened()];
        due.extend((incident.kind == Kind::Host).then(|| events.host_down()));
        due.retain(|event| incident.closed.is_none() || is_recent(event));
        due.extend(events.of_waiting_runs().chain(events.needs_person()).chain(settled));
        let ends = host_came_up(incident).map(|time| events.host_up(time)).into_iter().chain(events.closed());
        due.extend(ends.filter(|event| is_recent(event) || !marks.is_empty()));

        for event in due {
            // The end of a state is given again if a notice of its start gets through only afterwards.
            let ends = lifecycle::attribute(&event, lifecycle::ENDS);
            let starts_sent = marks.iter().filter(|mark| ends.is_some_and(|state| mark.has_begun(state))).count();
            let occasion = (event.id.clone(), starts_sent);
            if !given.events.contains(&occasion) {
                given.events.push(occasion);
                if !self.leaves_out(&event, record, &mut given, round) {
                    round.events.push((self.gauge.name.clone(), event));
                }
            }
        }
        given.events.drain(..given.events.len().saturating_sub(8 * limits::INCIDENT_RUNS));
        self.given.put(incident.id, given);
    }

    /// Says whether the gauge is not to get an event, since an earlier event or a storm stands for it.
    fn leaves_out(&mut self, event: &Event, record: &Record, given: &mut Given, round: &mut Round) -> bool {
        if let Some(state) = lifecycle::attribute(event, lifecycle::ENDS) {
            return given.folded.extract_if(.., |folded| folded == state).count() > 0;
        }
        // A rule may have to act for each host that is down, and for each run that waits.
        let Some(state) = lifecycle::attribute(event, lifecycle::BEGINS).filter(|_| event.kind != lifecycle::HOST_DOWN)
        else {
            return false;
        };
        let is_need = event.kind == lifecycle::NEEDS_PERSON;
        if is_need && given.need.replace(event.id.clone()).is_some() {
            return true;
        }
        let is_new = record.marks().iter().all(|mark| mark.event != event.id);
        if !is_new || record.subject().kind() == Kind::Storm || !self.is_in_a_storm(record, &event.kind, round.now) {
            return false;
        }
        let (count, needs_person) = round.storms.entry(record.subject().group()).or_default();
        *count += 1;
        *needs_person |= is_need;
        given.folded.push(state.into());
        true
    }

    /// Counts an event that the gauge would act on, and says whether its group has had too many of those.
    fn is_in_a_storm(&mut self, record: &Record, kind: &str, now: Time) -> bool {
        let is_wanted = self.gauge.wants(kind) || kind == lifecycle::OPENED && self.gauge.wants(lifecycle::CLOSED);
        if !is_wanted {
            return false;
        }
        self.rates.retain(|_, (began, _)| now < *began + limits::STORM_WINDOW);
        let (_, count) = self.rates.entry((record.subject().group(), kind.into())).or_insert((now, 0));
        *count += 1;
        *count > limits::STORM_NOTICES
    }
}

fn host_came_up(incident: &Incident) -> Option<Time> {
    incident.timeline.iter().find(|entry| entry.kind == EntryKind::Up).map(|entry| entry.at)
}

impl Incidents {
    fn note_storm(&self, group: String, (count, needs_person): (usize, bool)) -> Result<Note> {
        let now = self.env.now();
        let summary = format!("A storm of incidents of {group}");
        let entry = format!("{count} more of their events were not announced one by one");
        let subject = Subject::Storm { group };
        let mut changes = vec![
            Change::Trouble(Trouble::Passing { until: now + limits::STORM_WINDOW }),
            Change::entry(EntryKind::Held, &entry),
        ];
        changes.extend(needs_person.then(|| {
            Change::Block(Some(Block {
                reason: Reason::Storm,
                text: format!("over {} need a person, and the rest get no notices of their own", limits::STORM_NOTICES),
                command: Some("wvm incidents --needs-person".into()),
                until: None,
            }))
        }));
        // Two hubs that meet the same storm at once mostly agree on its id.
        let open = self.journal.read(|journal| journal.open_incidents_of(&subject))?.pop();
        let id = open.map_or_else(|| IncidentId::of(&(&subject, now.as_millis() / 60_000)), |record| record.id());
        Ok(Note::opening(id, Heading::new(subject, summary, Vec::new(), now), changes))
    }
}
