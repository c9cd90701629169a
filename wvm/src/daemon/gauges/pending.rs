//! The host as the graph sees it. What the graph asks for is kept here, and then shares one commit.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    sync::Arc,
};

use anyhow::Result;
use serde_json::Value;
use tracing::{error, info, warn};
use wvm_fleet::{Sort, clock};
use wvm_gauges::{Alias, Crossing, Host, Launch, Row};
use wvm_types::{Capability, Event, Identity, Name, Path, Query, RunId, Time, text::printable};
use wvm_worklet::{Cause, Site as _, topics};

use super::outbox::Shipment;
use crate::{
    daemon::{Node, runs::HeldRun},
    journal::{bindings, dead_letters, events, gauges, outbox, runs, topics::touch},
    protocol::{DeadLetter, new_id},
};

pub struct Pending {
    pub node: Arc<Node>,
    /// One time stands for a whole piece of work, so a launch bears the very time that its budget counts.
    pub now: Time,
    /// The events that rules have raised, and have yet to see.
    pub raised: VecDeque<Event>,
    pub rows: Vec<Row>,
    /// How far each host's outbox has been taken.
    pub marks: BTreeMap<Name, i64>,
    pub shipment: Shipment,
    pub dead: Vec<DeadLetter>,
    /// The events that are dead letters no more, if they were.
    pub revived: Vec<String>,
    events: Vec<Event>,
    identities: HashSet<String>,
    runs: Vec<HeldRun>,
    /// The latest for each gauge and name.
    aliases: BTreeMap<(Name, Path), Alias>,
}

impl Pending {
    pub fn new(node: Arc<Node>) -> Self {
        let (raised, rows, marks, shipment, dead, revived, events, identities, runs, aliases) = Default::default();
        Self {
            node,
            now: clock::now(),
            raised,
            rows,
            marks,
            shipment,
            dead,
            revived,
            events,
            identities,
            runs,
            aliases,
        }
    }

    /// Keeps an event, and says whether it is new.
    pub fn store(&mut self, event: &Event) -> Result<bool> {
        let identity = events::identity(event);
        let is_new = !self.node.journal.look(|db| events::has(db, &identity))? && self.identities.insert(identity);
        self.events.extend(is_new.then(|| event.clone()));
        Ok(is_new)
    }

    /// The operator who answers for what a gauge does now.
    fn signer_of(&self, gauge: &Name) -> Result<Arc<Identity>, String> {
        let deployed = self.node.gauges.get(gauge).filter(|it| self.now <= it.expires());
        Ok(deployed.ok_or("the gauge's signature has run out: apply it again")?.signer.clone())
    }

    pub async fn commit(self) -> Result<()> {
        let Self { node, events, rows, marks, shipment, dead, revived, runs, aliases, .. } = self;
        let bindings: Vec<_> =
            aliases.into_iter().filter_map(|((gauge, _), alias)| node.sign_alias(gauge, alias)).collect();
        let stored = bindings.clone();
        if events.is_empty()
            && rows.is_empty()
            && marks.is_empty()
            && shipment.is_empty()
            && dead.is_empty()
            && revived.is_empty()
            && runs.is_empty()
            && bindings.is_empty()
        {
            return Ok(());
        }
        let commits: Vec<_> = runs.iter().map(HeldRun::first_commit).collect();
        let topics: HashSet<String> = events.iter().map(|event| topics::event(&event.kind)).collect();
        node.metrics.count_events(events.len(), dead.len());
        let (touched, now, backlogs) = (topics.clone(), clock::now(), node.gauges.outbox.sizes());
        let write = node.journal.write(move |db| {
            events::add(db, &events, now)?;
            touched.iter().try_for_each(|topic| touch(db, topic, now))?;
            gauges::save_state(db, &rows)?;
            dead_letters::save(db, &dead)?;
            dead_letters::remove(db, &revived)?;
            stored.iter().try_for_each(|bound| bindings::save(db, bound))?;
            marks.iter().try_for_each(|(host, position)| outbox::set_mark(db, host, *position))?;
            Ok((
                commits.iter().map(|commit| commit.apply(db)).collect::<Result<Vec<bool>>>()?,
                shipment.store(db, backlogs, now)?,
            ))
        });
        let (taken, movements) = write.await?;
        topics.iter().for_each(|topic| node.ring(topic));
        runs.into_iter().zip(taken).filter(|(_, taken)| *taken).for_each(|(run, _)| run.start());
        node.note_movements(movements);
        node.publish(bindings);
        Ok(())
    }
}

impl Host for Pending {
    fn now(&self) -> Time {
        self.now
    }

    fn recall(&self, gauge: &Name, part: &str) -> Vec<(String, Vec<u8>)> {
        let rows = self.node.journal.look(|db| gauges::load_state(db, gauge, part));
        rows.inspect_err(|why| error!(%gauge, part, "its state cannot be read: {why:#}")).unwrap_or_default()
    }

    fn is_in_flight(&self, run: RunId) -> bool {
        self.runs.iter().any(|held| held.run().id == run)
            || self.node.journal.look(|db| runs::is_in_flight(db, run, self.now)).unwrap_or(true)
    }

    fn is_silenced(&self, gauge: &Name, rule: &Name, key: &str) -> bool {
        self.node.gauges.switches.read().iter().any(|it| {
            it.until.is_some_and(|until| self.now < until)
                && it.is_for((gauge, rule), &self.node.name)
                && it.key.as_ref().is_none_or(|it| it == key)
        })
    }

    fn may_read(&self, reader: &Identity, kind: &str) -> Result<(), String> {
        self.node.world_at(self.now).may_read(reader, kind)
    }

    fn launch(&mut self, gauge: &Name, launch: &Launch, cause: Cause) -> Result<RunId, String> {
        let template =
            self.node.gauges.get(gauge).and_then(|it| it.deployment.templates.get(&launch.template()).cloned());
        let key = printable(&cause.key);
        let run = self.node.verifier.launch(
            template.ok_or("the gauge lacks the template")?,
            Some(cause),
            &self.node.world_at(self.now),
        );
        let held = HeldRun::take(&self.node, run.map_err(|refusal| refusal.message)?)?;
        let run = held.run().id;
        info!(%gauge, rule = %launch.rule, %run, "dispatched {} for {key}", held.run().plan.name);
        self.runs.push(held);
        Ok(run)
    }

    fn raise(&mut self, gauge: &Name, event: Event) -> Result<(), String> {
        let event = Event { id: new_id(), ..event };
        event.check()?;
        if event.kind.starts_with("wvm.") {
            warn!(%gauge, "{}: {}", event.kind, printable(&event.data.to_string()));
        } else {
            let signer = self.signer_of(gauge)?;
            self.node.settings().adapters.guard(&signer, "publish", &event.kind).map_err(|why| why.to_string())?;
        }
        self.raised.push_back(event);
        Ok(())
    }

    fn find(&self, query: &Query) -> Vec<(Name, Name)> {
        let found = self.node.names.tree().find(query).unwrap_or_default().into_iter();
        let here = found.filter(|it| it.entry.kind == Sort::Stream && it.entry.host.as_ref() == Some(&self.node.name));
        here.filter_map(|it| Some((it.entry.attributes.get("gauge")?.parse().ok()?, it.own_name().0.last()?.clone())))
            .collect()
    }

    fn bind(&mut self, gauge: &Name, alias: Alias) -> Result<(), String> {
        let signer = self.signer_of(gauge)?;
        self.node.world_at(self.now).permits(&signer, &Capability::on_name(("names", "bind"), &alias.name))?;
        self.node.names.check_room(&self.node.name, self.aliases.len(), &alias.name)?;
        self.aliases.insert((gauge.clone(), alias.name.clone()), alias);
        Ok(())
    }

    fn send(&mut self, to: &Name, crossing: Crossing) {
        self.shipment.add(to, &crossing);
    }

    fn show(&mut self, tap: &str, event: &Value) {
        self.node.gauges.subscribers.give(tap, event);
    }
}
