//! What the daemon's driver does with a custody: ask, commit, perform. The host may crash between any two.

use rand::RngExt as _;
use wvm_jacket::ENDED;
use wvm_types::{Digest, RunId, Span, Time, to_json};
use wvm_worklet::{
    Reason, Run, World as _,
    custody::{Custody, Input, LockRequest, Next, Turn, Wait},
    topics::{self, RecordChange, TopicRecord},
};

use crate::{
    cast::number,
    host::Stay,
    junction::Running,
    ledger::Check,
    sim::{Address, Bug, Happening, Sim},
};

/// Rung when a slot of a lock is given back.
pub const LOCKS: &str = "locks";
/// How often a condition on the host is looked at.
const WATCH_EVERY: i64 = 2000;

pub struct Task {
    pub at: Address,
    pub custody: Custody,
    pub running: Option<Running>,
    topics: Vec<String>,
    awaits_lock: bool,
    is_parked: bool,
}

impl Task {
    /// What it holds a step's lock as.
    pub fn holder(&self) -> RunId {
        Digest::of(self.at.key.as_bytes()).into()
    }
}

pub fn topic_record(topic: String, key: String, body: Vec<u8>) -> TopicRecord {
    TopicRecord { topic, key, body, keep_until: Time::default() }
}

impl Sim<'_> {
    pub fn task(&self, host: usize, custody: Custody) -> Task {
        let key = custody.run().custody_key(custody.run().trail.len() as u32);
        let at = Address { host, key, ticket: 0 };
        Task { at, custody, running: None, topics: Vec::new(), awaits_lock: false, is_parked: false }
    }

    /// Does nothing, and gives false, if the visit has been made before.
    pub fn commit(&mut self, Task { at, custody, .. }: &Task, claim: Option<String>) -> bool {
        let disk = &mut self.hosts[at.host].disk;
        custody.given_back().into_iter().for_each(|visit| drop(disk.once.remove(visit)));
        if claim.is_some_and(|visit| disk.once.insert(visit, None).is_some()) {
            return false;
        }
        custody.record_changes().iter().for_each(|change| disk.perform(change));
        disk.stays.insert(at.key.clone(), Stay::of(custody));
        self.ledger.hold(at, custody);
        if let Some(id) = custody.run().resident().filter(|_| !custody.record_changes().is_empty()) {
            self.ring(at.host, &topics::resident(id));
        }
        true
    }

    /// Starts a copy that has been committed.
    pub fn start(&mut self, task: Task, input: Input) {
        if self.hosts[task.at.host].tasks.contains_key(&task.at.key) {
            self.ledger.breach(Check::OneCustodian, format!("two copies are stored under {}", task.at.key));
        }
        self.resume(task, input);
    }

    /// Puts a task back, and gives the address of its next turn.
    pub fn shelve(&mut self, mut task: Task) -> Address {
        task.at.ticket = self.ticket();
        let at = task.at.clone();
        self.hosts[at.host].tasks.insert(at.key.clone(), task);
        at
    }

    pub fn resume(&mut self, task: Task, input: Input) {
        let (at, delay) = (self.shelve(task), self.dice.random_range(0..3));
        self.after(delay, Happening::Turn(at, input));
    }

    pub fn wait(&mut self, task: Task, wait: &Wait) {
        let left = wait.until.since(self.view(task.at.host).now()).as_millis();
        // After a minute it is enough to look now and then.
        let left =
            if wait.watches.is_empty() { left } else { left.min(WATCH_EVERY * if self.is_calm() { 7 } else { 1 }) };
        let is_deaf = task.is_parked && self.has(Bug::NoAlarm);
        let topics = wait.topics.iter().cloned().chain([topics::run(task.custody.run().id)]).collect();
        let at = self.shelve(Task { topics, ..task });
        if !is_deaf {
            self.after(left, Happening::Turn(at, Input::Wake));
        }
    }

    /// Wakes the tasks that wait on a topic, or with an empty one all that wait.
    pub fn ring(&mut self, host: usize, topic: &str) {
        let waiting =
            self.hosts[host].tasks.values().filter(|task| task.topics.iter().any(|it| it == topic || topic.is_empty()));
        for at in Vec::from_iter(waiting.map(|task| task.at.clone())) {
            self.after(1, Happening::Turn(at, Input::Wake));
        }
    }

    pub fn post(&mut self, host: usize, topic_record: TopicRecord) {
        let disk = &mut self.hosts[host].disk;
        if !disk.topics.contains_key(&(topic_record.topic.clone(), topic_record.key.clone())) {
            disk.perform(&RecordChange::Put(topic_record.clone()));
        }
        self.ring(host, &topic_record.topic);
    }

    /// Makes a custody of what is on disk, and verifies it as a restart does.
    pub fn reopen(&mut self, host: usize, Stay { run, phase, situation }: &Stay) -> Custody {
        let opened = self.cast.verifier.open(&run.envelope().encode()).expect("what was committed can be opened");
        let opened = run.branch().cloned().into_iter().fold(opened, Run::into_clone);
        let opened = run.resident().into_iter().fold(opened, Run::into_resident);
        let phase = serde_json::from_slice(phase).expect("what was committed can be read");
        Custody::recover(opened, phase, situation.waiting_for.clone(), &self.view(host))
    }

    pub fn recover(&mut self, host: usize) {
        for (key, stay) in self.hosts[host].disk.stays.clone() {
            let custody = self.reopen(host, &stay);
            let mut task = self.task(host, custody);
            task.at.key = key;
            self.start(task, Input::Wake);
        }
    }

    pub fn turn(&mut self, at: &Address, mut input: Input) {
        let tasks = &mut self.hosts[at.host].tasks;
        let is_current = tasks.get(&at.key).is_some_and(|task| task.at.ticket == at.ticket);
        let Some(mut task) = is_current.then(|| tasks.remove(&at.key)).flatten() else { return };
        task.topics.clear();
        if std::mem::take(&mut task.is_parked) {
            task.custody = self.reopen(at.host, &self.hosts[at.host].disk.stays[&at.key].clone());
        }
        if std::mem::take(&mut task.awaits_lock) {
            input = Input::Locked(false);
        }
        let run = task.custody.run();
        let is_superseded = matches!(&input, Input::Refused(it) if it.reason == Reason::Superseded);
        if run.resident().is_none() && (is_superseded || self.hosts[at.host].disk.epoch(run) > run.epoch()) {
            if is_superseded {
                self.supersede(at.host, run, run.epoch() + 1);
            }
            return self.release(task);
        }
        if task.running.is_some() {
            return self.attend(task);
        }
        self.trace(at.host, format_args!("{} {:?} is told {input:?}", at.key, run.visit_key()));
        let was_in_doubt = task.custody.situation().in_doubt;
        let Turn { commit, next } = task.custody.handle(input, &self.view(at.host));
        self.ledger.counts.note_if(!was_in_doubt && task.custody.situation().in_doubt, "times in doubt");
        if self.crashes(at.host) || commit && self.commit(&task, None) && self.crashes(at.host) {
            return;
        }
        if !task.custody.holds_lock() {
            self.unlock(&task);
        }
        self.perform(task, next);
    }

    fn perform(&mut self, mut task: Task, next: Next) {
        let (host, run) = (task.at.host, task.custody.run());
        let input = match next {
            Next::Sleep(until) => {
                let wait = task.custody.wait(until);
                return self.wait(task, &wait);
            }
            Next::Wait(wait) => {
                self.trace(
                    host,
                    format_args!("  waits for {:?} until {}", task.custody.situation().waiting_for, wait.until),
                );
                self.ask_people(host, run);
                if wait.topics.contains(&topics::event(&format!("{ENDED}w"))) {
                    self.tell_all(&topic_record(
                        topics::awaited(&run.plan.name),
                        self.name(host).to_string(),
                        Vec::new(),
                    ));
                }
                task.is_parked = !task.custody.holds_lock() && self.chance(0.2) && self.commit(&task, None);
                return self.wait(task, &wait);
            }
            Next::Claim(visit) => Input::Claimed(self.commit(&task, Some(visit))),
            Next::Lock(request) => return self.lock(task, request),
            Next::Run(job) => return self.begin(task, *job),
            Next::Fork(runs) => {
                for run in runs {
                    self.ledger.counts.note_if(run.is_whole() && run.epoch() > 1, "resolved children sent to undo");
                    let copy = self.task(host, Custody::take(run, &self.view(host)));
                    let is_new = self.commit(&copy, copy.custody.claim());
                    self.start(copy, if is_new { Input::Wake } else { Input::Claimed(false) });
                }
                (self.commit(&task, None), Input::Wake).1
            }
            Next::Survey(hosts) => Input::Surveyed(hosts.into_iter().map(|it| (it, self.dice.random())).collect()),
            Next::Post(topic_record) => (self.post(host, topic_record), Input::Wake).1,
            Next::Recall(hosts) => {
                let recall =
                    topic_record(topics::run(run.id), topics::recall(run.fork_point(), self.name(host)), Vec::new());
                for other in hosts.iter().filter_map(number) {
                    self.tell(host, other, recall.clone());
                }
                (self.post(host, recall), Input::Wake).1
            }
            Next::Connect(other) => self.connect(host, &other),
            Next::Send(other) => return self.send(task, &other),
            Next::Report(other) => return self.report(task, &other),
            Next::Release => return self.release(task),
        };
        self.resume(task, input);
    }

    fn lock(&mut self, task: Task, LockRequest { lock, lease, mut wait, .. }: LockRequest) {
        let (run, now) = (task.custody.run(), self.view(task.at.host).now());
        let host = &mut self.hosts[task.at.host];
        let slots = if lease.is_some() { &mut host.disk.leases } else { &mut host.step_lock };
        match slots.take(&lock, if lease.is_some() { run.id } else { task.holder() }, lease, now) {
            Ok(()) => self.resume(task, Input::Locked(true)),
            Err(lapses) => {
                wait.topics.push(LOCKS.into());
                wait.until = wait.until.min(lapses.unwrap_or(wait.until));
                self.wait(Task { awaits_lock: true, ..task }, &wait);
            }
        }
    }

    fn unlock(&mut self, task: &Task) {
        if self.hosts[task.at.host].step_lock.0.remove(&task.holder()).is_some() {
            self.ring(task.at.host, LOCKS);
        }
    }

    fn release(&mut self, task: Task) {
        let (Task { at, custody, .. }, run) = (&task, task.custody.run());
        self.trace(at.host, format_args!("{} is released as {:?}", at.key, run.verdict()));
        task.running.iter().for_each(|running| self.ledger.stop_junction(running));
        self.unlock(&task);
        if self.crashes(at.host) {
            return;
        }
        let disk = &mut self.hosts[at.host].disk;
        disk.stays.remove(&at.key);
        if run.is_whole() {
            disk.record(run, custody.situation());
        }
        self.ledger.let_go(at, run);
    }

    pub fn supersede(&mut self, host: usize, run: &Run, epoch: i64) {
        self.post(host, topic_record(topics::run(run.id), format!("{}{epoch}", topics::EPOCHS), to_json(&epoch)));
    }

    /// Posts a topic record on every host, sooner or later.
    pub fn tell_all(&mut self, topic_record: &TopicRecord) {
        for host in 0..self.hosts.len() {
            let delay = if self.chance(self.weather.delay) { Span::seconds(30) } else { Span::millis(20) };
            let delay = self.dice.random_range(0..delay.as_millis());
            self.after(delay, Happening::TopicRecord(host, topic_record.clone()));
        }
    }
}
