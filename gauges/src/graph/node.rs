//! One node of the graph: what it is, whose it is, and what it makes of an event.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use wvm_types::{Identity, Name, Time};

use super::Target;
use crate::{
    Binder, Gauge, Host, Signal,
    operators::{Custom, Moment, Operator},
    rule::{Judge, Memory},
    signal::Maker,
    stage::Stage,
    store::Rows,
};

pub(super) struct Node {
    /// The same for the same thing on the same inputs.
    pub id: String,
    pub label: String,
    pub kind: Kind,
    /// Nothing if it can be shared.
    pub owner: Option<Owner>,
    /// If its events come from outside the gauges that use it, their signers, of whom one must be allowed to read each.
    pub readers: Vec<Arc<Identity>>,
    /// The name of its state, if that is stored.
    pub part: Option<String>,
    pub is_at_hub: bool,
    pub inputs: Vec<usize>,
    pub users: BTreeSet<String>,
    pub counts: Counts,
}

pub(super) enum Kind {
    /// A source or a merge, which passes events on as they are. That of a probe has its latest samples.
    Pipe(Vec<Signal>),
    Stage(Arc<Stage>),
    Operator(Box<dyn Operator>, Maker),
    /// With the place of its stream in its gauge.
    Custom(Box<Custom>, Maker, usize),
    Rule(Box<Memory>, usize),
    Binder(Arc<Binder>),
    /// With no host, there is none that could be the hub.
    Outlet(Option<Name>, Target),
}

#[derive(Clone)]
pub(super) enum Owner {
    Gauge(Arc<Gauge>),
    Subscriber,
}

/// The edges that leave a node, each with a node and a port of that.
#[derive(Default)]
pub(super) struct Wiring {
    pub any: Vec<(usize, usize)>,
    /// Those that only one type of event can matter to, so that other types cost them nothing.
    pub by_type: HashMap<String, Vec<(usize, usize)>>,
}

#[derive(Default)]
pub(super) struct Counts {
    pub taken: u64,
    pub given: u64,
    pub set_aside: u64,
    pub error: Option<String>,
    /// How many were set aside in a row, and `taken` when the last of them was.
    streak: u64,
    streak_end: u64,
    /// The count of dropped keys and events when it was last looked at.
    known_dropped: u64,
    pub last_loss: Option<Time>,
    /// The present second, and the events taken in each of the latest.
    second: i64,
    recent: [u32; Counts::SECONDS as usize + 1],
}

impl Counts {
    const SECONDS: i64 = 10;

    fn slot(second: i64) -> usize {
        second.rem_euclid(Self::SECONDS + 1) as usize
    }

    pub fn take(&mut self, now: Time) {
        let second = now.as_millis() / 1000;
        (self.second.max(second - Self::SECONDS - 1) + 1..=second).for_each(|it| self.recent[Self::slot(it)] = 0);
        let count = &mut self.recent[Self::slot(second)];
        (self.second, self.taken, *count) = (second, self.taken + 1, count.saturating_add(1));
    }

    /// Over the last ten whole seconds.
    pub fn rate(&self, now: Time) -> f64 {
        let second = now.as_millis() / 1000;
        let seconds = (second - Self::SECONDS..second).filter(|it| *it <= self.second);
        seconds.map(|it| f64::from(self.recent[Self::slot(it)])).fold(0.0, |sum, count| sum + count)
            / Self::SECONDS as f64
    }

    pub fn set_aside(&mut self, why: String, count: usize, now: Time) {
        let count = count as u64;
        self.set_aside += count;
        self.error = Some(why);
        self.streak = if self.streak_end + count >= self.taken { self.streak + count } else { count };
        self.streak_end = self.taken;
        self.last_loss = Some(now);
    }

    /// Notes how many the node has dropped in all. Any new ones went no later than its last event.
    pub fn note_dropped(&mut self, dropped: u64) {
        if std::mem::replace(&mut self.known_dropped, dropped) < dropped {
            self.last_loss = Some(Time::from_millis(self.second * 1000));
        }
    }

    /// Whether every event has been set aside, or every one of many of the latest.
    pub fn sets_aside_all(&self) -> bool {
        const MANY: u64 = 100;
        self.streak > 0 && self.streak_end == self.taken && self.streak >= self.taken.min(MANY)
    }
}

impl Kind {
    pub fn each_store(&mut self, visit: &mut dyn FnMut(&mut dyn Rows)) {
        match self {
            Self::Operator(operator, _) => operator.each_store(visit),
            Self::Custom(custom, ..) => custom.each_store(visit),
            Self::Rule(memory, _) => {
                visit(&mut memory.keys);
                visit(&mut memory.whole);
            }
            Self::Pipe(_) | Self::Stage(_) | Self::Binder(_) | Self::Outlet(..) => {}
        }
    }
}

impl Node {
    pub fn judge<'a>(&'a mut self, me: &'a Name, host: &'a mut dyn Host) -> Option<Judge<'a>> {
        let (Kind::Rule(memory, index), Some(Owner::Gauge(gauge))) = (&mut self.kind, &self.owner) else {
            return None;
        };
        Some(Judge { rule: &gauge.rules[*index], gauge: &gauge.name, me, memory, host })
    }

    pub fn set_aside(&mut self, why: String, now: Time) {
        if let Kind::Rule(memory, _) = &mut self.kind {
            memory.notes.problem = Some(why.clone());
        }
        self.counts.set_aside(why, 1, now);
    }

    pub fn due(&self) -> Option<Time> {
        match &self.kind {
            Kind::Operator(operator, _) => operator.due(),
            Kind::Rule(memory, _) => memory.keys.due(),
            _ => None,
        }
    }

    pub fn is_due(&self, now: Time) -> bool {
        self.due().is_some_and(|due| due <= now)
    }

    /// Whether its changes need no commit of their own. Those of a hub are copied to other hosts from the journal.
    pub fn may_lag(&self) -> bool {
        !self.is_at_hub && matches!(&self.kind, Kind::Operator(operator, _) if operator.may_lag())
    }

    pub fn wake(&mut self, me: &Name, out: &mut Vec<Signal>, host: &mut dyn Host) {
        if let Kind::Operator(operator, maker) = &mut self.kind {
            operator.wake(&mut Moment { now: host.now(), maker, out });
        }
        self.judge(me, host).iter_mut().for_each(Judge::wake);
    }

    pub fn observe(
        &mut self,
        me: &Name,
        (port, signal): (usize, Signal),
        out: &mut Vec<Signal>,
        host: &mut dyn Host,
    ) -> Result<(), String> {
        let now = host.now();
        while self.is_due(now) {
            self.wake(me, out, host);
        }
        match &mut self.kind {
            Kind::Pipe(_) | Kind::Outlet(Some(_), _) => out.push(signal),
            Kind::Outlet(None, _) => return Err("no host matches the gauge's `hub`".into()),
            Kind::Stage(stage) => out.extend(stage.apply(signal, now)?),
            Kind::Operator(operator, maker) => operator.observe(port, &signal, &mut Moment { now, maker, out })?,
            Kind::Custom(custom, maker, _) => custom.observe(port, &signal, &mut Moment { now, maker, out })?,
            Kind::Binder(binder) if let Some(Owner::Gauge(gauge)) = &self.owner => {
                host.bind(&gauge.name, binder.alias(&signal, now)?)?
            }
            Kind::Binder(_) | Kind::Rule(..) => {
                self.judge(me, host).map_or(Ok(()), |mut judge| judge.observe(&signal))?
            }
        }
        Ok(())
    }
}
