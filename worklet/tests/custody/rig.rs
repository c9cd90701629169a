//! Two made-up hosts, `a` and `b`, and one custody whose last commit is kept, so that a test can crash it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use wvm_fleet::{Authority, Enrolment, new_key};
use wvm_types::{
    Capability, ClockStep, Digest, Effect, Identity, Incarnation, Name, Outcome, Query, Selector, Signer, Span, Time,
};
use wvm_worklet::{
    CallResult, Calls, Candidate, Charter, Mandate, Plan, Run, Site, Verifier, Which, World,
    custody::{Attempt, Custody, Failure, Input, Next, Phase, Success},
    topics::{self, RecordChange, TopicRecord},
    wire::Parcel,
};

/// 2030-03-17 18:00:00 UTC.
pub const START: Time = Time::from_millis(1_900_000_800_000);

fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub struct Hosts {
    pub now: Time,
    started: Time,
    here: Name,
    signers: BTreeMap<Name, Signer>,
    verifier: Verifier,
    pub records: Vec<TopicRecord>,
    /// When the one event arrived, if it has.
    pub event: Option<Time>,
    /// That of every host.
    pub incarnation: Incarnation,
}

impl World for Hosts {
    fn now(&self) -> Time {
        self.now
    }

    fn signer(&self) -> &Signer {
        &self.signers[&self.here]
    }

    fn facts(&self) -> Value {
        json!({})
    }

    fn members(&self, selector: &Selector) -> Vec<Candidate> {
        let matching = self.signers.values().filter(|signer| selector.matches(&signer.identity));
        matching
            .map(|signer| Candidate {
                dials_out: false,
                identity: signer.identity.clone(),
                is_available: true,
                is_up: true,
                interest: [].into(),
                incarnation: Some(self.incarnation),
            })
            .collect()
    }

    fn locate(&self, _: &Query) -> Result<Vec<Name>, String> {
        Err("there are no names".into())
    }
}

impl Site for Hosts {
    fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    fn started(&self) -> Time {
        self.started
    }

    fn is_linked(&self, _: &Name) -> bool {
        false
    }

    fn topic_records(&self, topic: &str, prefix: &str) -> Vec<(String, Vec<u8>)> {
        let found = self.records.iter().filter(|it| it.topic == topic && it.key.starts_with(prefix));
        found.map(|it| (it.key.clone(), it.body.clone())).collect()
    }

    fn topic_records_after(&self, topic: &str, prefix: &str, position: i64) -> Vec<(i64, String, Vec<u8>)> {
        let later = (1..).zip(&self.records).skip(position as usize);
        let found = later.filter(|(_, it)| it.topic == topic && it.key.starts_with(prefix));
        found.map(|(position, it)| (position, it.key.clone(), it.body.clone())).collect()
    }

    fn event(&self, _: &str, since: Time, _: Which) -> Option<(i64, Value)> {
        self.event.filter(|arrived| *arrived >= since).map(|_| (1, json!({})))
    }

    fn may_read(&self, _: &Identity, _: &str) -> Result<(), String> {
        Ok(())
    }

    fn opening(&self, _: &[Capability]) -> Option<Time> {
        Some(self.now)
    }
}

pub struct Rig {
    pub hosts: Hosts,
    pub custody: Custody,
    committed: (Run, Phase),
    /// The call of the latest attempt.
    running: Option<Capability>,
    /// The clones or children of the latest fork.
    pub forked: Vec<Run>,
}

/// A step on a host that makes the change `exec.run:ID`, with more keys.
pub fn step(id: &str, on: &str, more: Value) -> Value {
    let mut step = json!({"id": id, "on": on, "call": format!("exec.run:{id}")});
    step.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    step
}

impl Rig {
    /// Launches a worklet of these steps on `a`. It expires after a day.
    pub fn launch(steps: &[Value]) -> Self {
        Self::launch_manifest(json!({"name": "w", "expires": "1d", "step": steps}))
    }

    pub fn launch_manifest(manifest: Value) -> Self {
        let born = START - Span::days(2);
        let authority = Authority::new(born).unwrap();
        let enrol = |who: Enrolment| authority.enrol(&who, new_key(), born).unwrap().signer;
        let hosts = Hosts {
            now: START,
            started: START,
            here: name("a"),
            signers: ["a", "b"].map(|host| (name(host), enrol(Enrolment::host(name(host), BTreeMap::new())))).into(),
            verifier: Verifier::new(authority.trust().clone()),
            records: Vec::new(),
            event: None,
            incarnation: Incarnation(1),
        };
        let plan = Plan::new(serde_json::from_value(manifest).unwrap()).unwrap();
        let charter = Charter {
            modules: plan.modules().into_iter().map(|key| (key, Digest::of(b"module"))).collect(),
            manifest: plan.manifest,
            params: Default::default(),
            issued: START,
            mandate: Mandate::Once { id: Digest::of(b"run").into(), origin: name("a"), dry_run: false },
            rerun: None,
        };
        let signed = enrol(Enrolment::operator(name("operator"), [])).sign(&charter);
        let custody = Custody::take(hosts.verifier.launch(signed, None, &hosts).unwrap(), &hosts);
        let committed = (custody.run().clone(), custody.phase().clone());
        Self { committed, hosts, custody, running: None, forked: Vec::new() }
    }

    fn commit(&mut self) {
        self.committed = (self.custody.run().clone(), self.custody.phase().clone());
        for change in self.custody.record_changes() {
            match change {
                RecordChange::Put(record) => self.hosts.records.push(record.clone()),
                RecordChange::Remove(..) => panic!("no test expects this"),
            }
        }
    }

    /// Gives custody an input, and drives it until it needs something from outside. That is given in words.
    pub fn give(&mut self, mut input: Input) -> String {
        loop {
            let turn = self.custody.handle(input, &self.hosts);
            if turn.commit {
                self.commit();
            }
            let after = |time: Time| time.since(self.hosts.now);
            input = match turn.next {
                Next::Claim(_) => {
                    self.commit();
                    Input::Claimed(true)
                }
                Next::Sleep(until) if until <= self.hosts.now => Input::Wake,
                Next::Sleep(until) => return format!("sleep {}", after(until)),
                Next::Wait(wait) => return format!("wait {}", after(wait.until)),
                Next::Run(job) => return format!("run {}", self.running.insert(job.0.needs[0].clone())),
                Next::Connect(host) => return format!("connect {host}"),
                Next::Send(host) => return format!("send {host}"),
                Next::Report(host) => return format!("report {host}"),
                Next::Fork(runs) => {
                    self.commit();
                    self.forked = runs;
                    return "fork".into();
                }
                Next::Release => return "release".into(),
                _ => panic!("no test expects this"),
            };
        }
    }

    pub fn wake(&mut self) -> String {
        self.give(Input::Wake)
    }

    pub fn wake_after(&mut self, span: &str) -> String {
        self.hosts.now = self.hosts.now + span.parse::<Span>().unwrap();
        self.wake()
    }

    /// The running attempt begins a change.
    pub fn mark(&mut self, change: &str) {
        assert!(self.custody.mark(&change.parse().unwrap()), "a new mark must be committed");
        self.commit();
    }

    /// The running attempt ends. If it succeeds, it has made its change.
    pub fn end(&mut self, outcome: Outcome) -> String {
        let mut calls = Calls::default();
        if outcome == Outcome::Ok {
            calls.record(self.running.take().unwrap(), Some(Effect::Change), CallResult::Done);
        }
        let result = match outcome {
            Outcome::Ok => Ok(Success { output: Value::Null, state: None }),
            outcome => Err(Failure::new(outcome, "it went wrong")),
        };
        self.give(Input::Ended(Attempt {
            result,
            calls,
            logs: Vec::new(),
            edits: Vec::new(),
            tuples: Default::default(),
            move_to: None,
            unsettled: false,
        }))
    }

    /// The daemon dies, and resumes from the last commit.
    pub fn crash(&mut self) -> String {
        let (run, phase) = self.committed.clone();
        self.hosts.started = self.hosts.now;
        self.custody = Custody::recover(run, phase, None, &self.hosts).with_set_back(self.custody.set_back());
        self.wake()
    }

    /// The run is delivered to a host, whose custody this is from then on.
    pub fn deliver_to(&mut self, host: &str) -> String {
        let parcel = Parcel::decode(&self.custody.run().envelope().encode()).unwrap();
        let sender = std::mem::replace(&mut self.hosts.here, name(host));
        self.custody = Custody::take(self.hosts.verifier.admit(parcel, &sender, &self.hosts).unwrap(), &self.hosts);
        self.commit();
        self.wake()
    }

    pub fn cancel(&mut self) {
        let run = self.custody.run();
        self.hosts.records.push(TopicRecord {
            topic: topics::run(run.id),
            key: topics::CANCEL.into(),
            body: Vec::new(),
            keep_until: run.last_moment(),
        });
    }

    pub fn set_clock_by(&mut self, seconds: i64) -> String {
        let step = ClockStep::from_millis(seconds * 1000);
        step.shift([&mut self.hosts.now, &mut self.hosts.started]);
        if seconds < 0 {
            step.shift(&mut self.hosts.event);
        }
        self.custody.follow_clock(step);
        self.wake()
    }

    /// The status of the run, and each entry of its trail as `STEP OUTCOME`.
    pub fn story(&self) -> String {
        let report = self.custody.run().report(self.custody.situation());
        let entries: Vec<String> =
            self.custody.run().trail.iter().map(|entry| format!("{} {}", entry.step, entry.outcome)).collect();
        format!("{}: {}", report.status, entries.join(", "))
    }
}
