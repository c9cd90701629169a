//! The fleet, its clock, and the queue of what is to happen.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    rc::Rc,
};

use rand::{RngExt as _, SeedableRng as _, rngs::Xoshiro256PlusPlus};
use wvm_types::{Name, Span, Time};
use wvm_worklet::{custody::Input, topics::TopicRecord};

use crate::{
    cast::{Cast, START},
    faults::Weather,
    host::{Host, View},
    ledger::{Check, Ledger},
    network::Request,
};

/// How long faults and operators are at work.
pub const STORM: Span = Span::seconds(60);
/// By then all that can expire has, and its grace has run out.
const END: Span = Span::minutes(30);
/// For each host.
const MOST_HAPPENINGS: usize = 20_000;

/// A mistake that a daemon could make in driving custody.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Bug {
    /// Takes a request that was not answered for one that was not sent
    SilenceMeansNo,
    /// Acknowledges a worklet before committing it
    AcknowledgeFirst,
    /// Begins a change without committing its mark
    UnsavedMark,
    /// Goes on before an undo has taken effect
    HastyUndo,
    /// Keeps the leases of locks in memory alone
    UnsavedLease,
    /// Runs the junctions of a dry run in earnest
    WetRun,
    /// Does not wake a parked run at its time
    NoAlarm,
    /// Leaves the calls of an attempt that failed out of its record
    ForgottenCalls,
}

/// A task at one of its turns. What is addressed to an earlier turn, or to an earlier life of the host, is dropped.
#[derive(Clone, Debug)]
pub struct Address {
    pub host: usize,
    pub key: String,
    pub ticket: u64,
}

pub enum Happening {
    Turn(Address, Input),
    Arrival(Rc<Request>),
    TopicRecord(usize, TopicRecord),
    /// Whatever else is to happen later.
    Call(Box<dyn FnOnce(&mut Sim<'_>)>),
}

pub struct Sim<'a> {
    pub cast: &'a Cast,
    pub dice: Xoshiro256PlusPlus,
    /// The true time. Each host has its own.
    pub now: Time,
    pub hosts: Vec<Host>,
    pub weather: Weather,
    /// From the first host to the second.
    pub cuts: BTreeSet<(usize, usize)>,
    /// The host that `/services/db` leads to.
    pub primary: usize,
    pub ledger: Ledger,
    bug: Option<Bug>,
    traces: bool,
    queue: BTreeMap<(Time, u64), Happening>,
    tickets: u64,
}

impl<'a> Sim<'a> {
    pub fn new(cast: &'a Cast, seed: u64, bug: Option<Bug>, traces: bool) -> Self {
        let mut dice = Xoshiro256PlusPlus::seed_from_u64(seed);
        let weather = Weather::choose(&mut dice);
        let hosts = cast.hosts.iter().map(|_| Host::new(&weather, &mut dice)).collect();
        let (cuts, ledger, queue) = Default::default();
        Self { cast, dice, now: START, hosts, weather, cuts, primary: 1, ledger, bug, traces, queue, tickets: 0 }
    }

    pub fn run(&mut self) {
        self.plan_faults();
        self.plan_operators();
        for _ in 0..MOST_HAPPENINGS * self.hosts.len() {
            let next =
                self.queue.pop_first().filter(|((time, _), _)| *time < START + END && self.ledger.breach.is_none());
            let Some(((time, _), happening)) = next else { return self.audit() };
            self.now = time;
            match happening {
                Happening::Turn(address, input) => self.turn(&address, input),
                Happening::Arrival(request) => self.arrive(&request),
                Happening::TopicRecord(host, topic_record) if self.hosts[host].is_up => self.post(host, topic_record),
                // Whoever tells all hosts goes on trying.
                Happening::TopicRecord(..) => self.after(3000, happening),
                Happening::Call(call) => call(self),
            }
        }
        self.ledger.breach(Check::EndsOrExplains, "it goes round and round".into());
    }

    pub fn ticket(&mut self) -> u64 {
        self.tickets += 1;
        self.tickets
    }

    pub fn after(&mut self, millis: i64, happening: Happening) {
        let place = (Time::from_millis(self.now.as_millis().saturating_add(millis.max(0))), self.ticket());
        self.queue.insert(place, happening);
    }

    /// Calls this at some time within a span from now.
    pub fn within(&mut self, span: Span, call: impl FnOnce(&mut Sim<'_>) + 'static) {
        let millis = self.dice.random_range(0..=span.as_millis());
        self.after(millis, Happening::Call(Box::new(call)));
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.dice.random_bool(share)
    }

    pub fn any_host(&mut self) -> usize {
        self.dice.random_range(0..self.hosts.len())
    }

    pub fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }

    pub fn name(&self, host: usize) -> &'a Name {
        &self.cast.hosts[host].identity.name
    }

    pub fn view(&self, host: usize) -> View<'_> {
        View { sim: self, index: host }
    }

    pub fn trace(&self, host: usize, what: fmt::Arguments<'_>) {
        if self.traces {
            println!("{:>8} h{host} {what}", self.now.since(START).as_millis());
        }
    }
}
