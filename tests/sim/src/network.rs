//! Requests between hosts. One may be lost, late or repeated, and so may its answer.

use std::rc::Rc;

use rand::RngExt as _;
use wvm_types::Name;
use wvm_worklet::{
    Situation,
    custody::Input,
    topics::{self, TopicRecord},
    wire::Snapshot,
};

use crate::{
    cast::number,
    driver::Task,
    host::Stay,
    sim::{Address, Bug, Happening, Sim},
};

/// How long a sender waits for an answer, in milliseconds.
const PATIENCE: i64 = 8000;

pub enum Body {
    Envelope(Vec<u8>),
    Resident(Vec<u8>),
    /// A clone's entry, or else a report.
    Ending {
        envelope: Vec<u8>,
        report: Option<Situation>,
    },
}

pub struct Request {
    pub from: Address,
    pub to: usize,
    pub body: Body,
}

impl Sim<'_> {
    fn reaches(&self, from: usize, to: usize) -> bool {
        self.hosts[to].is_up && !self.cuts.contains(&(from, to))
    }

    /// How long a message takes, unless it is lost.
    fn passage(&mut self, from: usize, to: usize) -> Option<i64> {
        let is_lost = from != to && (self.cuts.contains(&(from, to)) || self.chance(self.weather.loss));
        let most = if self.chance(self.weather.delay) { 4 * PATIENCE } else { 20 };
        self.ledger.counts.note_if(is_lost, "messages lost");
        (!is_lost).then(|| self.dice.random_range(1..most))
    }

    pub fn connect(&mut self, from: usize, to: &Name) -> Input {
        // A link that was up a moment ago may still seem to be.
        let seems_up = self.chance(0.1);
        match number(to).filter(|to| seems_up || self.reaches(from, *to) && self.reaches(*to, from)) {
            Some(_) => Input::Connected,
            None => Input::NotSent("there is no connection".into()),
        }
    }

    /// Sends a topic record once.
    pub fn tell(&mut self, from: usize, to: usize, topic_record: TopicRecord) {
        if let Some(delay) = self.passage(from, to).filter(|_| self.hosts[to].is_up) {
            self.after(delay, Happening::TopicRecord(to, topic_record));
        }
    }

    /// A resident as it was last committed.
    pub fn pack(&self, host: usize, Stay { run, phase, .. }: &Stay) -> Option<Snapshot> {
        let (id, phase) = (run.resident()?, serde_json::from_slice::<wvm_worklet::custody::Phase>(phase).ok()?);
        let (disk, topic) = (&self.hosts[host].disk, topics::resident(id));
        let topic_records = topics::MOVING_PREFIXES.iter().flat_map(|prefix| disk.read(&topic, prefix));
        let topic_records = topic_records.map(|(key, body)| (key.clone(), i64::MAX, body[..].into())).collect();
        let work = wvm_types::to_json(phase.work()?).into();
        Some(Snapshot { envelope: run.envelope().clone(), branch: run.branch().cloned(), id, work, topic_records })
    }

    pub fn send(&mut self, task: Task, to: &Name) {
        let Address { host, key, .. } = &task.at;
        let body = match self.pack(*host, &self.hosts[*host].disk.stays[key]) {
            Some(snapshot) => Body::Resident(snapshot.encode()),
            None => Body::Envelope(task.custody.run().envelope().encode()),
        };
        self.lie(*host, task.custody.run());
        self.request(task, to, body);
    }

    pub fn report(&mut self, task: Task, to: &Name) {
        let (run, situation) = (task.custody.run(), task.custody.situation());
        let body = Body::Ending {
            envelope: run.envelope().encode(),
            report: run.branch().is_none().then(|| situation.clone()),
        };
        match self.connect(task.at.host, to) {
            Input::Connected => self.request(task, to, body),
            refusal => self.resume(task, refusal),
        }
    }

    fn request(&mut self, task: Task, to: &Name, body: Body) {
        let Some(to) = number(to).filter(|_| !self.chance(self.weather.loss)) else {
            return self.resume(task, Input::NotSent("it is busy".into()));
        };
        let request = Rc::new(Request { from: self.shelve(task), to, body });
        for _ in 0..1 + usize::from(self.chance(self.weather.echo)) {
            if let Some(delay) = self.passage(request.from.host, to) {
                self.after(delay, Happening::Arrival(request.clone()));
            }
        }
        let silence = if self.has(Bug::SilenceMeansNo) { Input::NotSent } else { Input::Unanswered };
        self.after(PATIENCE, Happening::Turn(request.from.clone(), silence("it did not answer".into())));
        self.crashes(request.from.host);
    }

    pub fn arrive(&mut self, request: &Request) {
        if !self.hosts[request.to].is_up || self.crashes(request.to) {
            return;
        }
        let answer = self.take(request);
        if !self.crashes(request.to)
            && let Some((answer, delay)) = answer.zip(self.passage(request.to, request.from.host))
        {
            self.after(delay, Happening::Turn(request.from.clone(), answer));
        }
    }
}
