//! The fleet of a rehearsal: made-up hosts, scripted adapters and events, and a clock that jumps.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context as _, Result};
use futures_util::FutureExt as _;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use wvm_adapters::{Interruption, Prepared, catalogue};
use wvm_fleet::{Authority, Enrolment, clock, new_key};
use wvm_node::attempt::{Surroundings, attempt, overran};
use wvm_sandbox::Sandbox;
use wvm_types::{Capability, Effect, Event, Fault, Identity, Name, Outcome, Query, Selector, Signer, Span, Time};
use wvm_worklet::{
    Candidate, Site, Verifier, Which, World,
    custody::{Attempt, Failure, Job, Watchdog},
    topics::{self, RecordChange, TopicRecord},
    tuples::Load,
};

use super::{
    Worklet,
    script::{Script, mismatch},
};
use crate::config::Limits;

pub struct TestEnv<'a> {
    pub script: &'a Script,
    pub here: Name,
    pub now: Time,
    start: Time,
    authority: Authority,
    verifier: Verifier,
    hosts: BTreeMap<Name, Signer>,
    topic_records: BTreeMap<(Name, String), BTreeMap<String, Vec<u8>>>,
    /// In the order of their times. Those of the script are here before their time.
    events: Vec<Event>,
    emitted: Vec<Value>,
    uses: Vec<u32>,
    surprises: Vec<String>,
    under_way: Option<UnderWay>,
}

/// What ends an attempt that sleeps.
struct UnderWay {
    watchdog: Watchdog,
    began: Time,
    timeout: Span,
    halt: oneshot::Sender<Failure>,
}

impl<'a> TestEnv<'a> {
    pub fn new(script: &'a Script) -> Result<Self> {
        let start = script.start.unwrap_or_else(clock::now);
        let up = script.hosts.keys().find(|host| !script.down.contains(host));
        let authority = Authority::new(start)?;
        let mut env = Self {
            script,
            here: script.origin.as_ref().or(up).context("every host is down")?.clone(),
            now: start,
            start,
            verifier: Verifier::new(authority.trust().clone()),
            authority,
            hosts: BTreeMap::new(),
            topic_records: BTreeMap::new(),
            events: Vec::new(),
            emitted: Vec::new(),
            uses: vec![0; script.answer.len()],
            surprises: Vec::new(),
            under_way: None,
        };
        for (name, labels) in &script.hosts {
            env.hosts.insert(name.clone(), env.enrol(&Enrolment::host(name.clone(), labels.clone()))?);
            for cue in script.event.iter().filter(|cue| cue.host.as_ref().is_none_or(|host| host == name)) {
                env.raise(&cue.kind, cue.data.clone(), name.clone(), start + cue.after);
            }
        }
        Ok(env)
    }

    pub fn enrol(&self, who: &Enrolment) -> Result<Signer> {
        Ok(self.authority.enrol(who, new_key(), self.start)?.signer)
    }

    pub fn is_up(&self, host: &Name) -> bool {
        self.hosts.contains_key(host) && !self.script.down.contains(host)
    }

    /// Says whether the topic record is new.
    pub fn post(&mut self, host: &Name, TopicRecord { topic, key, body, .. }: TopicRecord) -> bool {
        let topic_records = self.topic_records.entry((host.clone(), topic)).or_default();
        !topic_records.contains_key(&key) && topic_records.insert(key, body).is_none()
    }

    pub fn perform(&mut self, change: RecordChange) {
        match change {
            RecordChange::Put(TopicRecord { topic, key, body, .. }) => {
                drop(self.topic_records.entry((self.here.clone(), topic)).or_default().insert(key, body))
            }
            RecordChange::Remove(topic, prefix) => self
                .topic_records
                .entry((self.here.clone(), topic))
                .or_default()
                .retain(|key, _| !key.starts_with(&prefix)),
        }
    }

    fn raise(&mut self, kind: &str, data: Value, host: Name, time: Time) {
        let event = Event::new(kind, "/test".into(), self.events.len().to_string(), time, host, data);
        self.events.insert(self.events.partition_point(|earlier| earlier.time <= time), event);
    }

    /// When the next event arises.
    pub fn next_event(&self) -> Option<Time> {
        self.events.iter().map(|event| event.time).find(|time| *time > self.now)
    }

    pub async fn run(&mut self, (job, watchdog): (Job, Watchdog), worklet: &Worklet, sandbox: &Sandbox) -> Attempt {
        let (halt, halted) = oneshot::channel();
        self.under_way = Some(UnderWay { watchdog, began: self.now, timeout: job.timeout, halt });
        let halt = halted.map(|why| why.unwrap_or_else(|why| Failure::new(Outcome::Failed, why)));
        let bytes = async { worklet.uploads.get(&job.module).cloned().ok_or("the module is missing".into()) };
        let memory = Limits::default().junction_memory.as_u64() as usize;
        attempt((sandbox, memory), sandbox.load(job.module, bytes), &job, self, halt).await
    }

    /// The events that junctions emitted, and what went against the script.
    pub fn finish(mut self) -> (Vec<Value>, Vec<String>) {
        let answers = self.script.answer.iter().zip(&self.uses).enumerate();
        let unused = answers.filter(|(_, (it, uses))| **uses < it.times.unwrap_or(1));
        self.surprises.extend(
            unused.map(|(index, (it, uses))| format!("answer {} (`{}`) was used {uses} times", index + 1, it.call)),
        );
        (self.emitted, self.surprises)
    }
}

impl World for TestEnv<'_> {
    fn now(&self) -> Time {
        self.now
    }

    fn signer(&self) -> &Signer {
        &self.hosts[&self.here]
    }

    fn facts(&self) -> Value {
        let mut facts =
            json!({"load1": 0.0, "load5": 0.0, "load15": 0.0, "memory_used_percent": 0.0, "cpus": 1, "roots": {}});
        self.script.facts.iter().for_each(|(name, value)| facts[name] = value.clone());
        (facts["name"], facts["labels"]) = (json!(self.here), json!(self.signer().identity.labels));
        facts
    }

    fn locate(&self, query: &Query) -> Result<Vec<Name>, String> {
        let found = self.script.names.iter().find(|(name, _)| name.parse().as_ref() == Ok(query));
        found.map(|(_, hosts)| hosts.to_vec()).ok_or_else(|| {
            format!("the test does not say where {query} leads: add names = {{ \"{query}\" = \"host-1\" }}")
        })
    }

    fn members(&self, selector: &Selector) -> Vec<Candidate> {
        let matching =
            self.hosts.values().map(|host| host.identity.clone()).filter(|identity| selector.matches(identity));
        matching
            .map(|identity| Candidate {
                interest: self
                    .script
                    .interest
                    .get(&identity.name)
                    .map(|names| names.to_vec().into())
                    .unwrap_or_default(),
                alive: !self.script.down.contains(&identity.name),
                identity,
            })
            .collect()
    }
}

impl Site for TestEnv<'_> {
    fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    fn started(&self) -> Time {
        Time::default()
    }

    fn is_linked(&self, _: &Name) -> bool {
        false
    }

    fn topic_records(&self, topic: &str, prefix: &str) -> Vec<(String, Vec<u8>)> {
        let topic_records = self.topic_records.get(&(self.here.clone(), topic.to_owned())).into_iter().flatten();
        topic_records
            .filter(|(key, _)| key.starts_with(prefix))
            .map(|(key, body)| (key.clone(), body.clone()))
            .collect()
    }

    fn event(&self, kind: &str, since: Time, which: Which) -> Option<(i64, Value)> {
        let mut events = (1..).zip(&self.events).filter(|(_, event)| {
            event.kind == kind && event.host == self.here && (since..=self.now).contains(&event.time)
        });
        let found = match which {
            Which::Latest => events.last(),
            Which::FirstAfter(last) => events.find(|(position, _)| *position > last),
        };
        found.map(|(position, event)| (position, event.to_value()))
    }

    fn may_read(&self, _: &Identity, _: &str) -> Result<(), String> {
        Ok(())
    }

    fn opening(&self, _: &[Capability]) -> Option<Time> {
        Some(self.now)
    }
}

impl Surroundings for TestEnv<'_> {
    fn prepare(&mut self, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        let found = self.script.answer.iter().zip(&mut self.uses).find(|(answer, uses)| {
            catalogue::allows(answer.call.as_pattern(), call)
                && answer.times.is_none_or(|times| **uses < times)
                && answer.host.as_ref().is_none_or(|host| *host == self.here)
                && answer.with.as_ref().is_none_or(|with| mismatch("", with, &args).is_none())
        });
        let Some((answer, uses)) = found else {
            let why = format!("no [[answer]] fits `{call}` on {} with {args}", self.here);
            self.surprises.extend((!self.surprises.contains(&why)).then(|| why.clone()));
            return Err(Fault::Failed(why));
        };
        *uses += 1;
        if let Some(why) = &answer.denies {
            return Err(Fault::Denied(why.clone()));
        }
        let effect = answer.effect.or(catalogue::effect(call)).unwrap_or(Effect::Change);
        let given = answer.gives.clone().unwrap_or(json!({"ok": true}));
        let result = answer.fails.clone().map_or(Ok(given.into()), |why| Err(Fault::Failed(why)));
        Ok(Prepared {
            effect,
            dry_run_answer: Value::Null,
            interruption: Interruption::Stops,
            has_own_timeout: false,
            perform: std::future::ready(result).boxed(),
        })
    }

    async fn mark(&mut self, _: &Capability) -> Result<(), Fault> {
        Ok(())
    }

    fn pages(&self) -> Load {
        let (here, topic_records) = (self.here.clone(), self.topic_records.clone());
        Box::new(move |id, key| {
            Ok(topic_records
                .get(&(here.clone(), topics::resident(id)))
                .and_then(|topic_records| topic_records.get(key))
                .cloned())
        })
    }

    async fn emit(&mut self, kind: &str, data: Value) -> Result<(), Fault> {
        self.emitted.push(json!({"type": kind, "data": data}));
        self.raise(kind, data, self.here.clone(), self.now);
        Ok(())
    }

    async fn sleep(&mut self, duration: Duration) {
        let Some(it) = self.under_way.take() else { return };
        let (end, limit) =
            (self.now + Span::millis(duration.as_millis().try_into().unwrap_or(u32::MAX)), it.began + it.timeout);
        while self.now < end {
            self.now =
                self.next_event().into_iter().chain([limit, it.watchdog.wait.until]).fold(end, Time::min).max(self.now);
            if let Some(why) = it.watchdog.check(self).or_else(|| (self.now >= limit).then(|| overran(it.timeout))) {
                drop(it.halt.send(why));
                return std::future::pending().await;
            }
        }
        self.under_way = Some(it);
    }

    fn now(&self) -> Time {
        self.now
    }
}
