//! A simulated host: what it has on disk, what it has in memory, and what custody sees of it.

use std::collections::BTreeMap;

use rand::{Rng, RngExt as _};
use serde_json::{Value, json};
use wvm_types::{Capability, Event, Identity, Name, Query, Selector, Signer, Time};
use wvm_worklet::{
    Candidate, Refusal, Run, Site, Situation, Verifier, Which, World,
    custody::{Custody, Slots},
    topics::{self, RecordChange},
};

use crate::{
    cast::{START, name, number},
    driver::Task,
    faults::Weather,
    sim::Sim,
};

/// A copy of a run as it was committed.
#[derive(Clone)]
pub struct Stay {
    pub run: Run,
    /// As JSON, which is what a restart must make do with.
    pub phase: Vec<u8>,
    pub situation: Situation,
}

/// The journal. Whatever is done to it within one happening is one commit.
#[derive(Default)]
pub struct Disk {
    pub stays: BTreeMap<String, Stay>,
    /// Deliveries and visits, each with its refusal if it had one.
    pub once: BTreeMap<String, Option<Refusal>>,
    pub topics: BTreeMap<(String, String), Vec<u8>>,
    pub leases: Slots,
    pub events: Vec<Event>,
    /// The latest that is known of each run.
    pub news: BTreeMap<wvm_types::RunId, (Run, Situation)>,
}

impl Disk {
    pub fn read<'a>(&'a self, topic: &'a str, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a Vec<u8>)> {
        let onward = self.topics.range((topic.to_owned(), prefix.to_owned())..);
        onward
            .take_while(move |((its, key), _)| its == topic && key.starts_with(prefix))
            .map(|((_, key), body)| (key, body))
    }

    pub fn perform(&mut self, change: &RecordChange) {
        match change {
            RecordChange::Put(it) => drop(self.topics.insert((it.topic.clone(), it.key.clone()), it.body.clone())),
            RecordChange::Remove(topic, prefix) => {
                self.topics.retain(|(its, key), _| its != topic || !key.starts_with(prefix))
            }
        }
    }

    pub fn record(&mut self, run: &Run, situation: &Situation) {
        if self.news.get(&run.id).is_none_or(|(known, its)| known.rank(its) < run.rank(situation)) {
            self.news.insert(run.id, (run.clone(), situation.clone()));
        }
    }

    pub fn epoch(&self, run: &Run) -> i64 {
        let topic = topics::run(run.id);
        self.read(&topic, topics::EPOCHS).filter_map(|(_, json)| serde_json::from_slice(json).ok()).max().unwrap_or(0)
    }
}

impl Stay {
    pub fn of(custody: &Custody) -> Self {
        Self {
            run: custody.run().clone(),
            phase: wvm_types::to_json(custody.phase()),
            situation: custody.situation().clone(),
        }
    }
}

#[derive(Default)]
pub struct Host {
    pub disk: Disk,
    pub is_up: bool,
    /// In milliseconds.
    pub skew: i64,
    pub started: Time,
    pub is_frozen: bool,
    /// Whether its table of members has the others' roles wrong.
    pub is_misled: bool,
    pub tasks: BTreeMap<String, Task>,
    pub step_lock: Slots,
}

impl Host {
    pub fn new(weather: &Weather, dice: &mut impl Rng) -> Self {
        let (skew, is_misled) = (dice.random_range(-weather.skew..=weather.skew), dice.random_bool(weather.misled));
        Self { is_up: true, skew, is_misled, ..Self::default() }
    }
}

pub struct View<'a> {
    pub sim: &'a Sim<'a>,
    pub index: usize,
}

impl View<'_> {
    fn host(&self) -> &Host {
        &self.sim.hosts[self.index]
    }
}

impl World for View<'_> {
    fn now(&self) -> Time {
        Time::from_millis(self.sim.now.as_millis() + self.host().skew)
    }

    fn signer(&self) -> &Signer {
        &self.sim.cast.hosts[self.index]
    }

    fn facts(&self) -> Value {
        let (load, me) =
            ((self.sim.now.since(START).as_millis() / 2000 + 3 * self.index as i64) % 10, &self.signer().identity);
        json!({"load1": load as f64, "name": me.name, "labels": me.labels})
    }

    fn members(&self, selector: &Selector) -> Vec<Candidate> {
        let (Sim { cast, hosts, cuts, .. }, count) = (self.sim, self.sim.hosts.len());
        let candidate = |index: usize| Candidate {
            identity: match self.host().is_misled && index != self.index {
                true => cast.disguises[index].clone(),
                false => cast.hosts[index].identity.clone(),
            },
            alive: hosts[index].is_up
                && !cuts.contains(&(self.index, index))
                && hosts[index].disk.read(topics::DRAIN, "").next().is_none(),
            interest: Vec::from_iter((index == 2).then(|| name("w"))).into(),
        };
        let places = match selector {
            Selector::Host(host) => number(host).map_or(0..0, |index| index..count.min(index + 1)),
            _ => 0..count,
        };
        let mut found = Vec::from_iter(places.map(candidate).filter(|it| selector.matches(&it.identity)));
        found.sort_by(|a, b| a.identity.name.cmp(&b.identity.name));
        found
    }

    fn locate(&self, _: &Query) -> Result<Vec<Name>, String> {
        Ok(vec![self.sim.name(self.sim.primary).clone()])
    }
}

impl Site for View<'_> {
    fn verifier(&self) -> &Verifier {
        &self.sim.cast.verifier
    }

    fn started(&self) -> Time {
        self.host().started
    }

    fn is_linked(&self, host: &Name) -> bool {
        number(host).is_some() && self.sim.now.as_millis() % 2 == 0
    }

    fn topic_records(&self, topic: &str, prefix: &str) -> Vec<(String, Vec<u8>)> {
        self.host().disk.read(topic, prefix).map(|(key, body)| (key.clone(), body.clone())).collect()
    }

    fn event(&self, kind: &str, since: Time, which: Which) -> Option<(i64, Value)> {
        let mut events = (1..).zip(&self.host().disk.events).filter(|(_, it)| it.kind == kind && it.time >= since);
        let found = match which {
            Which::Latest => events.last(),
            Which::FirstAfter(last) => events.find(|(position, _)| *position > last),
        };
        found.map(|(position, event)| (position, event.to_value()))
    }

    fn may_read(&self, _: &Identity, _: &str) -> Result<(), String> {
        Ok(())
    }

    fn freeze(&self, _: &[Capability]) -> Option<String> {
        self.host().is_frozen.then(|| "the freeze".into())
    }

    fn opening(&self, _: &[Capability]) -> Option<Time> {
        Some(self.now())
    }
}
