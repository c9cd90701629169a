//! The host as the graph sees it. What the graph asks for is kept here, and then shares one commit.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::{Arc, OnceLock},
};

use anyhow::{Result, bail};
use serde_json::Value;
use tracing::{info, warn};
use wvm_fleet::Sort;
use wvm_gauges::{
    Alias, Case, Crossing, Decision, Host, KeyId, KeyRecord, KeyRecords, Launch, Occasion, Progress, Row, RunState,
    Switch,
};
use wvm_incidents::{IncidentId, Note};
use wvm_store::{DeadLetterRow, Reader, StateRow, Write, event_identity};
use wvm_types::{Capability, Event, Identity, Name, Path, Query, RunId, Span, Time, text::printable};
use wvm_worklet::{Cause, Site as _};

use super::{EngineParts, decisions::Recorded, hub_copies, outbox::Shipment, shared_keys::ChangedKeys};
use crate::{
    Bug, Reading,
    names::save_binding,
    replication::Unpublished,
    runs::{HeldRun, View},
};

pub struct Pending {
    pub parts: Arc<EngineParts>,
    /// One time stands for a whole piece of work, so a launch bears the very time that its budget counts.
    pub clock: Reading,
    /// The events that rules have raised, and have yet to see.
    pub raised: VecDeque<Event>,
    pub rows: Vec<Row>,
    /// How far each host's outbox has been taken.
    pub marks: BTreeMap<Name, i64>,
    pub shipment: Shipment,
    pub dead: Vec<DeadLetterRow>,
    /// The events that are dead letters no more, if they were.
    pub revived: Vec<String>,
    /// What incidents have been told of rules' decisions, which is handed on to the next commit; and what they are yet to be.
    pub(super) recorded: Recorded,
    pub(super) notes: Vec<Note>,
    events: Vec<Event>,
    identities: HashSet<String>,
    dispatches: Vec<Dispatch>,
    changed_keys: ChangedKeys,
    /// What rules have announced, by gauge. It is logged once it is committed.
    announcements: Vec<(Name, String)>,
    /// Why a read of the journal failed. The graph then went on without its answer, so nothing is committed.
    read_error: OnceLock<String>,
    /// The latest for each gauge and name.
    aliases: BTreeMap<(Name, Path), Alias>,
}

/// A run that a rule has launched, with what the log is to say of it once it exists.
struct Dispatch {
    held: HeldRun,
    gauge: Name,
    rule: Name,
    key: String,
}

impl Pending {
    pub fn new(parts: Arc<EngineParts>) -> Self {
        Self {
            clock: parts.env.clock().read(),
            parts,
            raised: VecDeque::new(),
            rows: Vec::new(),
            marks: BTreeMap::new(),
            shipment: Shipment::default(),
            dead: Vec::new(),
            revived: Vec::new(),
            recorded: Recorded::default(),
            notes: Vec::new(),
            events: Vec::new(),
            identities: HashSet::new(),
            dispatches: Vec::new(),
            changed_keys: ChangedKeys::default(),
            announcements: Vec::new(),
            read_error: OnceLock::new(),
            aliases: BTreeMap::new(),
        }
    }

    /// Reads the journal for a caller that cannot fail. If the read does, so does the next commit.
    pub fn read<T: Default>(&self, read: impl FnOnce(Reader<'_>) -> Result<T>) -> T {
        self.noting_failure(self.parts.journal.read(read))
    }

    pub(super) fn noting_failure<T: Default>(&self, read: Result<T>) -> T {
        read.unwrap_or_else(|why| {
            self.read_error.get_or_init(|| format!("{why:#}"));
            T::default()
        })
    }

    fn world(&self) -> View<'_> {
        self.parts.runs.world_at(self.clock)
    }

    /// Keeps an event, and says whether it is new.
    pub fn store(&mut self, event: &Event) -> Result<bool> {
        let identity = event_identity(event);
        let is_new =
            !self.parts.journal.read(|journal| journal.has_event(&identity))? && self.identities.insert(identity);
        self.events.extend(is_new.then(|| event.clone()));
        Ok(is_new)
    }

    /// The worklet of a run that has been launched since the last commit.
    pub(super) fn worklet_of(&self, run: RunId) -> Option<&Name> {
        self.dispatches.iter().rev().map(|it| it.held.run()).find(|it| it.id == run).map(|it| &it.plan.name)
    }

    /// The silence that holds a key back and lasts the longest.
    pub(super) fn silence(&self, gauge: &Name, rule: &Name, key: &str) -> Option<Switch> {
        let applies = |it: &&Switch| {
            it.until.is_some_and(|until| self.clock.now < until)
                && it.is_for((gauge, rule), &self.parts.name)
                && it.key.as_ref().is_none_or(|it| it == key)
        };
        self.parts.deployments.switches().iter().filter(applies).max_by_key(|it| it.until).cloned()
    }

    /// The operator who answers for what a gauge does now.
    fn signer_of(&self, gauge: &Name) -> Result<Arc<Identity>, String> {
        let deployed = self.parts.deployments.get(gauge).filter(|it| self.clock.now <= it.expires());
        Ok(deployed.ok_or("the gauge's signature has run out: apply it again")?.signer.clone())
    }

    /// Whether it has anything to commit.
    pub fn has_writes(&self) -> bool {
        let are_empty = [
            self.events.is_empty(),
            self.rows.is_empty(),
            self.marks.is_empty(),
            self.shipment.is_empty(),
            self.dead.is_empty(),
            self.revived.is_empty(),
            self.dispatches.is_empty(),
            self.aliases.is_empty(),
            self.changed_keys.is_empty(),
            self.notes.is_empty(),
        ];
        are_empty.contains(&false)
    }

    pub async fn commit(self) -> Result<()> {
        let Self { parts, events, rows, marks, shipment, dead, revived, dispatches, announcements, aliases, .. } = self;
        if let Some(why) = self.read_error.get() {
            bail!("{why}");
        }
        let bindings: Vec<_> =
            aliases.into_iter().filter_map(|((gauge, _), alias)| parts.names.sign_alias(gauge, alias)).collect();
        let records = if parts.env.has(Bug::UnsavedRuleState) { Vec::new() } else { self.changed_keys.sign(&parts)? };
        let (event_count, dead_count) = (events.len(), dead.len());
        let rows = rows.into_iter().filter(|_| !parts.env.has(Bug::UnsavedRuleState));
        let rows: Vec<_> = rows.map(|Row { gauge, part, row, json }| StateRow { gauge, part, row, json }).collect();

        let mut writes = Vec::new();
        writes.extend((!events.is_empty()).then_some(Write::AddEvents(events)));
        writes.extend((!rows.is_empty()).then_some(Write::SaveGaugeState(rows)));
        writes.extend((!dead.is_empty()).then_some(Write::SaveDeadLetters(dead)));
        writes.extend((!revived.is_empty()).then_some(Write::RemoveDeadLetters(revived)));
        writes.extend(bindings.iter().map(|bound| save_binding(bound)));
        writes.extend(records.iter().map(Unpublished::write));
        writes.extend(marks.into_iter().map(|(host, position)| Write::SetInboxPosition { host, position }));
        writes.extend(dispatches.iter().map(|dispatch| Write::Optional(dispatch.held.first_writes())));
        writes.extend(parts.inbox.write(self.notes));
        writes.extend(shipment.into_writes(&parts.outbox));
        if writes.is_empty() {
            return Ok(());
        }
        // A launch has been let in already, and may be the one that cleans a full disk.
        let changes = match dispatches.is_empty() {
            true => parts.journal.commit_sparing_reserve(writes).await?,
            false => parts.journal.commit(writes).await?,
        };

        parts.telemetry.note_events(event_count, dead_count);
        for (gauge, announcement) in announcements {
            warn!(%gauge, "{announcement}");
        }
        for (Dispatch { held, gauge, rule, key }, is_new) in dispatches.into_iter().zip(changes.optional) {
            if is_new {
                info!(%gauge, %rule, run = %held.run().id, "dispatched {} for {key}", held.run().plan.name);
                held.start();
            }
        }
        parts.outbox.start_senders();
        parts.names.publish(bindings);
        parts.host_records.publish(records);
        Ok(())
    }
}

impl Host for Pending {
    fn now(&self) -> Time {
        self.clock.now
    }

    fn recall(&self, gauge: &Name, part: &str) -> Vec<(String, Vec<u8>)> {
        self.read(|journal| journal.gauge_state(gauge, part))
    }

    fn run_state(&self, run: RunId) -> RunState {
        match self.dispatches.iter().any(|dispatch| dispatch.held.run().id == run) {
            true => RunState::InFlight,
            false => self
                .noting_failure(self.parts.runs.state_of(run, self.clock.now).map(Some))
                .unwrap_or(RunState::InFlight),
        }
    }

    fn key_records(&self, key: KeyId<'_>) -> Option<KeyRecords> {
        self.noting_failure(self.changed_keys.read(&self.parts, key).map(Some))
    }

    fn share_key(&mut self, key: KeyId<'_>, record: KeyRecord, rest: Span) {
        self.changed_keys.write(&self.parts, key, record, rest);
    }

    fn hub_copy(&self, gauge: &Name) -> Vec<Row> {
        self.read(|journal| hub_copies::read(journal, gauge, self.clock.now))
    }

    fn is_silenced(&self, gauge: &Name, rule: &Name, key: &str) -> bool {
        self.silence(gauge, rule, key).is_some()
    }

    fn incident(&mut self, case: Case<'_>, occasion: Occasion) -> Option<IncidentId> {
        self.incident_of(case, occasion)
    }

    fn decide(&mut self, case: Case<'_>, decision: Decision) {
        self.record_decision(case, decision);
    }

    fn progress(&self, case: Case<'_>, is_recovery: bool) -> Progress {
        self.progress_of(case, is_recovery)
    }

    fn find_host(&self, text: &str, is_address: bool) -> Option<Name> {
        self.parts.members.find(text, is_address)
    }

    fn may_read(&self, reader: &Identity, kind: &str) -> Result<(), String> {
        self.world().may_read(reader, kind)
    }

    fn launch(&mut self, gauge: &Name, launch: &Launch, cause: Cause) -> Result<RunId, String> {
        let template =
            self.parts.deployments.get(gauge).and_then(|it| it.deployment.templates.get(&launch.template()).cloned());
        let key = printable(&cause.key);
        let run = self.parts.runs.verifier().launch(
            template.ok_or("the gauge lacks the template")?,
            Some(cause),
            &self.world(),
        );
        let held = HeldRun::take(&self.parts.runs, run.map_err(|refusal| refusal.message)?)?;
        let run = held.run().id;
        self.dispatches.push(Dispatch { held, gauge: gauge.clone(), rule: launch.rule.clone(), key });
        Ok(run)
    }

    fn raise(&mut self, gauge: &Name, event: Event) -> Result<(), String> {
        let event = Event { id: self.parts.env.new_id(), ..event };
        event.check()?;
        if event.kind.starts_with("wvm.") {
            let announcement = format!("{}: {}", event.kind, printable(&event.data.to_string()));
            self.announcements.push((gauge.clone(), announcement));
        } else {
            let signer = self.signer_of(gauge)?;
            self.parts.settings.get().machine.guard(&signer, "publish", &event.kind).map_err(|why| why.to_string())?;
        }
        self.raised.push_back(event);
        Ok(())
    }

    fn find(&self, query: &Query) -> Vec<(Name, Name)> {
        let found = self.parts.names.tree().find(query).unwrap_or_default().into_iter();
        let here = found.filter(|it| it.entry.kind == Sort::Stream && it.entry.host.as_ref() == Some(&self.parts.name));
        here.filter_map(|it| Some((it.entry.attributes.get("gauge")?.parse().ok()?, it.own_name().0.last()?.clone())))
            .collect()
    }

    fn bind(&mut self, gauge: &Name, alias: Alias) -> Result<(), String> {
        let signer = self.signer_of(gauge)?;
        self.world().permits(&signer, &Capability::on_name(("names", "bind"), &alias.name))?;
        self.parts.names.check_room(self.aliases.len(), &alias.name)?;
        self.aliases.insert((gauge.clone(), alias.name.clone()), alias);
        Ok(())
    }

    fn send(&mut self, to: &Name, crossing: Crossing) {
        self.shipment.add(to, &crossing);
    }

    fn show(&mut self, tap: &str, event: &Value) {
        self.parts.subscribers.give(tap, event);
    }
}
