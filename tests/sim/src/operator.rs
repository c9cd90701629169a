//! What people and gauges do meanwhile: launch, decide, cancel, resolve, reroute, move, restore, drain and freeze.

use rand::{RngExt as _, seq::IndexedRandom as _};
use serde_json::{Value, json};
use wvm_jacket::{MESSAGE, TUPLE};
use wvm_types::{Digest, Event, Object, RunId, Selector, Span, to_json};
use wvm_worklet::{
    Amendment, Bounds, Cause, Charter, Decision, Mandate, PlacementOrder, Resolution, Run, World as _,
    custody::{Arrival, Custody, Input, Order, Verb, receipt},
    topics::{self, RecordChange},
};

use crate::{
    cast::{START, name},
    driver::topic_record,
    sim::{Happening, STORM, Sim},
    workload,
};

impl Sim<'_> {
    pub fn plan_operators(&mut self) {
        let (manifest, features) = workload::compose(&mut self.dice, self.hosts.len());
        features.iter().for_each(|feature| self.ledger.counts.note(feature));
        self.trace(0, format_args!("{manifest}"));
        self.ledger.manifest = manifest;
        for _ in 0..self.dice.random_range(1..=3) {
            self.within(Span::seconds(3), |sim| sim.launch());
        }
        for _ in 0..self.dice.random_range(0..40) {
            let span = if self.chance(0.5) { Span::seconds(10) } else { STORM };
            self.within(span, |sim| _ = sim.meddle());
        }
    }

    fn launch(&mut self) {
        let (host, target, dry_run) = (self.any_host(), self.any_host(), self.chance(0.05));
        let (id, now, origin) =
            (Digest::of(&self.ticket().to_le_bytes()).into(), self.view(host).now(), self.name(host));
        let params = Object::from_iter([("host".into(), json!(self.name(target)))]);
        let (mandate, params, cause) = if dry_run || self.chance(0.8) {
            (Mandate::Once { id, origin: origin.clone(), dry_run }, params, None)
        } else {
            let (rate, gauge, rule) = ("9/1h".parse().expect("it is a rate"), name("g"), name("r"));
            let (launchers, open, until) = (Selector::Host(origin.clone()), vec!["host".into()], START + Span::days(1));
            let bounds =
                Bounds { gauge, rule, action: String::new(), launchers, open, budget: rate, breaker: rate, until };
            let event = Event::new("t", "/".into(), id.to_string(), now, origin.clone(), Value::Null);
            (
                Mandate::Template(bounds),
                Object::new(),
                Some(Cause { key: "k".into(), event, events: Vec::new(), params }),
            )
        };
        let plan = workload::plan(&self.ledger.manifest).expect("it was composed to be valid");
        let modules = plan.modules().into_iter().map(|key| (key, Digest::of(b""))).collect();
        let charter =
            self.cast.operators[0].sign(&Charter { manifest: plan.manifest, modules, params, issued: now, mandate });
        if let Ok(run) = self.cast.verifier.launch(charter, cause, &self.view(host))
            && !self.crashes(host)
        {
            self.ledger.launched.insert(run.id, (host, dry_run));
            self.ledger.counts.note("runs");
            self.adopt(host, run);
        }
    }

    fn adopt(&mut self, host: usize, run: Run) {
        let task = self.task(host, Custody::take(run, &self.view(host)));
        self.commit(&task, task.custody.claim());
        self.start(task, Input::Wake);
    }

    /// Has each operator decide, sooner or later, if the run waits for that.
    pub fn ask_people(&mut self, host: usize, run: &Run) {
        let Some(approval) = run.awaited_approval().filter(|_| self.ledger.asked.insert(run.point())) else { return };
        let input = Object::from_iter(approval.input.names().map(|name| (name.to_string(), json!(1))));
        for operator in &self.cast.operators {
            let (approve, delay, at) = (self.chance(0.9), self.dice.random_range(0..20_000), self.view(host).now());
            let decision =
                Decision { run: run.id, point: run.point(), approve, input: input.clone(), reason: None, at };
            let (signed, key) =
                (operator.sign(&decision), format!("{}{}", topics::decisions(run.point()), operator.identity.name));
            if self.chance(0.8) && self.cast.verifier.decision(run, &signed).is_ok() {
                self.ledger.approved.extend(approve.then(|| (run.id, run.due_step().unwrap_or_default().to_owned())));
                self.after(
                    delay,
                    Happening::TopicRecord(host, topic_record(topics::run(run.id), key, to_json(&signed))),
                );
            }
        }
    }

    pub fn raise(&mut self, host: usize, kind: &str, data: Value) {
        let event = Event::new(
            kind,
            "/".into(),
            self.ticket().to_string(),
            self.view(host).now(),
            self.name(host).clone(),
            data,
        );
        self.hosts[host].disk.events.push(event);
        self.ring(host, &topics::event(kind));
    }

    /// Does one thing to the fleet, or to a copy of a run that some host holds.
    fn meddle(&mut self) -> Option<()> {
        let other = self.any_host();
        let up = self.hosts.iter().enumerate().filter(|(_, host)| host.is_up);
        let stays = Vec::from_iter(
            up.flat_map(|(index, host)| host.disk.stays.iter().map(move |(key, it)| (index, key, &it.run))),
        );
        let residents = Vec::from_iter(stays.iter().filter(|(.., run)| run.resident().is_some()).copied());
        let among = if residents.is_empty() || self.dice.random_bool(0.4) { stays } else { residents };
        let (host, key, run) =
            among.choose(&mut self.dice).map(|(host, key, run)| (*host, key.to_string(), (*run).clone()))?;
        match (self.dice.random_range(0..40), run.resident()) {
            (0, _) => self.tell_all(&topic_record(topics::run(run.id), topics::CANCEL.into(), Vec::new())),
            (1 | 2, _) => self.resolve(other, run.id)?,
            (3..=5, _) => self.reroute(&run, other),
            (6 | 7, _) => {
                self.primary = other;
                (0..self.hosts.len()).for_each(|host| self.ring(host, topics::NAMES));
            }
            (8, _) => {
                self.post(host, topic_record(topics::DRAIN.into(), topics::DRAIN.into(), Vec::new()));
                self.ring(host, topics::NAMES);
            }
            (9, _) => {
                self.hosts[host].is_frozen = true;
                self.within(Span::seconds(20), move |sim| {
                    sim.hosts[host].is_frozen = false;
                    sim.ring(host, topics::MAINTENANCE);
                });
            }
            (10..=29, Some(id)) => self.order((host, &key), id, other)?,
            (roll, _) => {
                self.raise(host, ["go", "go", "stop", &format!("{TUPLE}jobs")][roll % 4], json!({"ok": roll % 3 > 0}))
            }
        }
        Some(())
    }

    /// Takes the run over from the latest that the hosts which answer know of it.
    fn resolve(&mut self, host: usize, id: RunId) -> Option<()> {
        let answering = Vec::from_iter((0..self.hosts.len()).filter(|it| self.dice.random_bool(0.8) || *it == host));
        let disks = answering.iter().map(|it| &self.hosts[*it]).filter(|it| it.is_up).map(|it| &it.disk);
        let known = disks.flat_map(|disk| {
            let held = disk.stays.values().filter(|it| it.run.id == id && it.run.is_whole());
            held.map(|it| (&it.run, &it.situation)).chain(disk.news.get(&id).map(|(run, situation)| (run, situation)))
        });
        let run = known.max_by_key(|(run, situation)| run.rank(situation))?.0.clone();
        let (at, retry) = (self.view(host).now(), self.chance(0.6));
        let resolution = Resolution { run: id, point: run.point(), host: self.name(host).clone(), retry, at };
        let run = self.cast.verifier.resolve(run, self.cast.operators[0].sign(&resolution), &self.view(host)).ok()?;
        if !self.hosts[host].is_up || self.hosts[host].disk.epoch(&run) >= run.epoch() {
            return None;
        }
        self.trace(host, format_args!("resolves {id} from {}", run.trail.len()));
        self.ledger.counts.note("resolutions");
        self.ledger.resolved.insert(id);
        self.supersede(host, &run, run.epoch());
        self.tell_all(&topic_record(
            topics::run(id),
            format!("{}{}", topics::EPOCHS, run.epoch()),
            to_json(&run.epoch()),
        ));
        for other in 0..self.hosts.len() {
            let stays =
                self.hosts[other].disk.stays.values().filter(|it| it.run.id == id && it.run.epoch() < run.epoch());
            for resident in Vec::from_iter(stays.filter_map(|it| it.run.resident()).filter(|it| !run.will_collect(*it)))
            {
                self.tell(host, other, Order { resident, verb: Verb::Cancel, at }.topic_record(self.name(host), at));
            }
        }
        self.adopt(host, run);
        Some(())
    }

    fn reroute(&mut self, run: &Run, host: usize) {
        let (on, at) = (self.name(host), self.now);
        let edits = [
            json!({"insert": "spare", "on": on}),
            json!({"insert": "spare", "before": "s1"}),
            json!({"remove": "s1"}),
            json!({"replace": "s1", "with": "spare"}),
            json!({"redirect": "s1", "on": on}),
            json!({"set": {"note": 1}}),
        ];
        let edits = Vec::from_iter(edits.choose(&mut self.dice).and_then(|it| serde_json::from_value(it.clone()).ok()));
        let signed = self.cast.operators[1].sign(&Amendment { run: run.id, edits, at });
        let key = format!("{}{:020}/{}", topics::AMENDMENTS, at.as_millis(), signed.digest());
        self.tell_all(&topic_record(topics::run(run.id), key, to_json(&signed)));
    }

    /// A message, an order or a placement order for a resident.
    fn order(&mut self, (host, key): (usize, &str), resident: RunId, other: usize) -> Option<()> {
        let (topic, at, operator) = (topics::resident(resident), self.view(host).now(), &self.cast.operators[0]);
        let has = |key: &str| self.hosts[host].disk.read(&topic, key).next().is_some();
        if [topics::LEAVING, topics::PLACEMENT_ORDER, topics::END].into_iter().any(has) {
            return None;
        }
        let saved = self.pack(host, &self.hosts[host].disk.stays[key])?.encode();
        let placement_order = |verb, host: Option<usize>, saved: Option<&[u8]>| {
            let host = host.map(|host| self.name(host).clone());
            operator.sign(&PlacementOrder { resident, verb, at, host, checkpoint: saved.map(Digest::of) })
        };
        let [moved, copied, restored] = [
            placement_order(Arrival::Moved, Some(other), None),
            placement_order(Arrival::Copied, Some(other), Some(&saved)),
            placement_order(Arrival::Restored, None, Some(&saved)),
        ];
        match self.dice.random_range(0..16) {
            0..=3 => {
                self.ledger.ordered.insert((resident, other));
                self.post(host, topic_record(topic, topics::PLACEMENT_ORDER.into(), to_json(&moved)));
            }
            4 if self.hosts[other].is_up => {
                let copy = self.cast.verifier.admit_copy(&copied, &saved, &self.view(other)).ok()?;
                self.ledger.ordered.insert((copy.run.resident()?, other));
                self.ledger.copies.extend(copy.run.resident());
                self.house(other, copy)?.ok()?;
            }
            5 => {
                self.ledger.restored.insert(resident);
                self.hosts[host].disk.perform(&RecordChange::Put(topic_record(
                    topic.clone(),
                    topics::CHECKPOINT.into(),
                    saved,
                )));
                self.post(host, topic_record(topic, topics::PLACEMENT_ORDER.into(), to_json(&restored)));
            }
            roll @ 6..=9 => {
                let verb = [Verb::Pause, Verb::Resume, Verb::Wake, Verb::Cancel][roll - 6];
                self.post(host, Order { resident, verb, at }.topic_record(&operator.identity.name, at));
            }
            _ => {
                let id = self.ticket().to_string();
                let key = format!("{}{id:0>20}/{}", topics::MESSAGES, receipt(&operator.identity.name, &id));
                let event = Event::new(MESSAGE, "/".into(), id, at, self.name(host).clone(), Value::Null);
                self.post(host, topic_record(topic, key, to_json(&event)));
            }
        }
        Some(())
    }
}
