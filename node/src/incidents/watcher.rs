//! Opens and closes the incidents that no commit tells of: hosts that are down, runs in doubt and gauges that have lapsed.
//!
//! It compares how things stand with the incidents that are open, so it also makes up for what a host that died left unsaid.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep, timeout};
use tracing::error;
use wvm_incidents::{
    Block, Change, EntryKind, Heading, IncidentId, Note, Reason, Record, RunNote, RunState, Subject, Trouble,
};
use wvm_store::IncidentFilter;
use wvm_types::{Name, RunId, Span, Time};

use super::{Incidents, recorder::PART_LIFETIME};
use crate::deployments::Deployed;

/// The members and the runs in doubt that a daemon starts with are those of its last life, until it has looked again.
const SETTLE: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_secs(5);
const LOOK_SOON: Duration = Duration::from_millis(500);
/// How long the host that is elected to close an incident has, before the others do.
const ELECTED_HAS: Duration = Duration::from_secs(60);
/// How many open incidents are looked through, the latest first.
const LOOKED_AT: usize = 10_000;

/// Since when each run that this host answers for has been in doubt.
type Doubts = BTreeMap<RunId, Instant>;

fn stopped_gauge_id(deployed: &Deployed) -> IncidentId {
    IncidentId::of(&(&deployed.deployment.name, deployed.deployment.issued))
}

/// The note that a gauge has stopped, for this reason. Every host gives it the same id.
pub fn gauge_stopped(deployed: &Deployed, why: &str, now: Time) -> Note {
    let name = &deployed.deployment.name;
    let summary = format!("Gauge {name} has stopped, and repairs nothing");
    let heading = Heading::new(Subject::Gauge(name.clone()), summary, Vec::new(), now);
    let command = Some(format!("wvm apply {name}"));
    let block = Block { reason: Reason::Stopped, text: why.into(), command, until: None };
    Note::opening(
        stopped_gauge_id(deployed),
        heading,
        [Change::entry(EntryKind::Stopped, why), Change::Block(Some(block))],
    )
}

impl Incidents {
    pub(super) async fn keep_watching(self: Arc<Self>) {
        let mut members = self.members.table().changes();
        let mut doubts = Doubts::new();
        sleep(SETTLE).await;
        loop {
            let began = Instant::now();
            members.mark_unchanged();
            if let Err(why) = Box::pin(self.look(&mut doubts)).await {
                error!("cannot look for incidents: {why:#}");
            }
            // Looking takes at most a tenth of the time, however many incidents are open.
            sleep(9 * began.elapsed().min(LOOK_SOON)).await;
            let is_doubt_young = doubts.values().any(|since| since.elapsed() < 2 * LOOK_EVERY);
            let _ = timeout(if is_doubt_young { LOOK_SOON } else { LOOK_EVERY }, members.changed()).await;
        }
    }

    async fn look(&self, doubts: &mut Doubts) -> Result<()> {
        let filter = IncidentFilter { is_open: true, ..IncidentFilter::default() };
        let open = self.journal.scan(move |journal| journal.incidents(&filter, None, LOOKED_AT)).await?;
        let in_doubt = self.runs.census()?.in_doubt;
        *doubts = in_doubt.into_iter().map(|id| (id, doubts.get(&id).copied().unwrap_or_else(Instant::now))).collect();

        let mut notes = self.hosts_down(&open);
        notes.extend(self.lapsed_gauges()?);
        notes.extend(self.follow_runs(&open, doubts)?);
        let now = self.env.now();
        for record in &open {
            notes.extend(Box::pin(self.runs_out_of_sight(record)).await?);
            notes.extend(self.end_of(record, &open).filter(|_| self.members.is_elected(1, &record.id(), None)));
            notes.extend(self.end_of_forgotten(record));
            let renew_at = |written: Time| written + Span::of(PART_LIFETIME.duration() / 2);
            if record.part(&self.author).is_some_and(|part| now > renew_at(part.written())) {
                notes.push(Note::new(record.id(), now, []));
            }
        }
        self.inbox.deliver(notes).await
    }

    fn hosts_down(&self, open: &[Record]) -> Vec<Note> {
        let now = self.env.now();
        let mut notes = Vec::new();
        for host in self.members.table().all().into_iter().filter(|it| !it.alive).map(|it| it.identity.name.clone()) {
            let subject = Subject::Host(host.clone());
            let is_known = open.iter().any(|record| *record.subject() == subject && !record.has_recovered());
            if !is_known && self.members.is_elected(1, &host, Some(&host)) {
                let text = format!("{} and the hosts that it asked get no answer from {host}", self.name);
                let changes =
                    [Change::Trouble(Trouble::Lasting { lapses: None }), Change::entry(EntryKind::Down, &text)];
                let heading = Heading::new(subject.clone(), format!("Host {host} is down"), vec![host], now);
                notes.push(Note::opening(IncidentId::of(&(subject, now)), heading, changes));
            }
        }
        notes
    }

    fn lapsed_gauges(&self) -> Result<Vec<Note>> {
        let now = self.env.now();
        let is_lapsed = |it: &&Arc<Deployed>| it.gauge.is_some() && now > it.expires();
        let lapsed = Vec::from_iter(self.deployments.by_name().values().filter(is_lapsed).cloned());
        let mut notes = Vec::new();
        for deployed in lapsed {
            let id = stopped_gauge_id(&deployed);
            if self.members.is_elected(1, &id, None) && self.journal.read(|journal| journal.incident(id))?.is_none() {
                notes.push(gauge_stopped(&deployed, &format!("its signature ran out at {}", deployed.expires()), now));
            }
        }
        Ok(notes)
    }

    /// Says which runs are in doubt or no longer are, and which have ended on a host that did not say so.
    fn follow_runs(&self, open: &[Record], doubts: &Doubts) -> Result<Vec<Note>> {
        let mut notes = Vec::new();
        let mut doubted = Vec::new();
        for record in open {
            for (run, RunNote { state, rank, .. }) in record.unended_runs() {
                let known = self.journal.read(|journal| journal.run_rank(run))?;
                let has_gone_on = known.is_some_and(|it| {
                    it.is_final() || it.0 > rank && state != RunState::Running || state == RunState::OutOfSight
                });
                let is_found = state == RunState::InDoubt && record.is_doubted_by(run, &self.author);
                if doubts.contains_key(&run) {
                    doubted.extend((state == RunState::InDoubt).then_some(run));
                } else if has_gone_on || is_found {
                    notes.extend(self.runs.note_as_known(run, None)?);
                }
            }
        }
        for (run, since) in doubts.iter().filter(|(run, _)| !doubted.contains(run)) {
            // A doubt that has been acknowledged may have closed its incident, and must not open it again.
            if let Some(note) = self.runs.note_as_known(*run, Some(since.elapsed()))? {
                let known = self.journal.read(|journal| journal.incident(note.incident))?;
                let is_noted = |it: Record| {
                    it.unended_runs().iter().any(|(id, note)| id == run && note.state == RunState::InDoubt)
                };
                notes.extend((!known.is_some_and(is_noted)).then_some(note));
            }
        }
        Ok(notes)
    }

    /// A host that dies while it repairs itself may take the only record of its run with it, so that no host has it in doubt.
    async fn runs_out_of_sight(&self, record: &Record) -> Result<Vec<Note>> {
        let is_down = |host: &&Name| self.members.table().get(host).is_none_or(|member| !member.alive);
        let mut notes = Vec::new();
        for (run, note) in record.unended_runs() {
            if matches!(note.state, RunState::InDoubt | RunState::OutOfSight) {
                continue;
            }
            if let Some(host) = record.last_seen_on(run).filter(is_down)
                && self.members.is_elected(1, &run, None)
                && Box::pin(self.runs.find(run)).await?.is_none()
            {
                let text = format!("{host} is down, and no other host knows how far the run had come");
                let entry =
                    Change::entry_of_run(EntryKind::InDoubt, &format!("run {run} is out of sight: {text}"), run);
                let note = RunNote { state: RunState::OutOfSight, text, ..note };
                notes.push(Note::new(record.id(), self.env.now(), [entry, Change::Run(run, note)]));
            }
        }
        Ok(notes)
    }

    /// The note that ends the trouble of an ephemeral host that has been forgotten.
    fn end_of_forgotten(&self, record: &Record) -> Option<Note> {
        let (Subject::Host(host) | Subject::Probe { host, .. } | Subject::Rule { host: Some(host), .. }) =
            record.subject()
        else {
            return None;
        };
        let since = self.members.ephemerals.forgotten_for(host).filter(|_| !record.has_recovered())?;
        // The host that is elected may have joined too late to know of it.
        let is_ours = since > ELECTED_HAS || self.members.is_elected(1, &record.id(), None);
        let text = format!("{host} was ephemeral, and has been forgotten");
        is_ours.then(|| Note::ending(record.id(), self.env.now(), EntryKind::Closed, &text))
    }

    /// The note that ends an incident's trouble, if its cause has gone and nothing else would say so.
    fn end_of(&self, record: &Record, open: &[Record]) -> Option<Note> {
        let now = self.env.now();
        let end = |kind, text: &str| (!record.has_recovered()).then(|| Note::ending(record.id(), now, kind, text));
        // A host that has only just started may not have heard of a member or a gauge yet.
        let is_revoked =
            |host: &Name| self.deployments.has_revoked_host(host) && self.members.table().get(host).is_none();
        let deployed = record.subject().gauge().and_then(|gauge| self.deployments.get(gauge));
        let is_dropped = |has_part: &dyn Fn(&wvm_gauges::Gauge) -> bool| {
            deployed.as_ref().is_some_and(|it| {
                it.deployment.issued > record.heading().opened && !it.gauge.as_deref().is_some_and(has_part)
            })
        };
        match record.subject() {
            Subject::Host(host) if self.members.table().get(host).is_some_and(|member| member.alive) => {
                end(EntryKind::Up, &format!("{host} answers again"))
            }
            Subject::Host(host) | Subject::Probe { host, .. } | Subject::Rule { host: Some(host), .. }
                if is_revoked(host) =>
            {
                end(EntryKind::Closed, &format!("{host} has been revoked"))
            }
            Subject::Rule { rule, .. } | Subject::Notices { rule, .. }
                if is_dropped(&|gauge| gauge.rules.iter().any(|it| it.id == *rule)) =>
            {
                end(EntryKind::Closed, "its rule has been removed")
            }
            Subject::Probe { probe, .. } if is_dropped(&|gauge| gauge.probes.iter().any(|it| it.id == *probe)) => {
                end(EntryKind::Closed, "its probe has been removed")
            }
            Subject::Gauge(_) if deployed.as_ref().is_some_and(|it| stopped_gauge_id(it) != record.id()) => {
                end(EntryKind::Recovered, "the gauge has been applied again or removed")
            }
            Subject::Storm { group } if record.incident(now).needs_person => {
                let needs_person = |it: &Record| it.subject().group() == *group && it.incident(now).needs_person;
                end(EntryKind::Recovered, "none of them needs a person any more")
                    .filter(|_| !open.iter().any(needs_person))
            }
            _ => None,
        }
    }
}
