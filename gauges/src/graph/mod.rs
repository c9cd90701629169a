//! The one graph of a host: the sources, operators and rules of all its gauges, and the ways to other hosts.

mod build;
mod flow;
mod hub;
mod node;
mod view;

use std::{collections::HashMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{ClockStep, Event, Identity, Name, RunId, Time, text::hint};

use self::node::{Kind, Node, Owner, Wiring};
use crate::{Gauge, Host, Nature, Signal, Source, operators::Moment};

pub use view::NodeStatus;

/// A gauge, and where in the fleet its parts are as this host sees it.
#[derive(Clone)]
pub struct Placed {
    pub gauge: Arc<Gauge>,
    pub signer: Arc<Identity>,
    pub issued: Time,
    pub runs_here: bool,
    pub hub: Option<Name>,
    /// On the hub, all the hosts that it runs on.
    pub hosts: Vec<Name>,
}

/// An operator's subscription, whose events go to the host that they talk to.
#[derive(Clone)]
pub struct Tap {
    pub id: String,
    pub via: Name,
    pub reader: Arc<Identity>,
    pub from: Vec<Source>,
    pub when: Option<wvm_jacket::Expression>,
}

impl Tap {
    fn user(&self) -> String {
        format!("{} via {} ({:.4})", self.reader, self.via, self.id)
    }
}

/// An event for another host, once however many there want it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Crossing {
    pub signal: Signal,
    pub targets: Vec<Target>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Target {
    /// A part on the hub, of the gauge as it was `issued` or later.
    Inlet {
        gauge: Name,
        part: String,
        issued: Time,
    },
    /// The gauge's rules on the host that had the alert first.
    Alert {
        gauge: Name,
    },
    Tap(String),
    /// The gauge's hub, from a host that has stood in for it.
    Handover {
        gauge: Name,
    },
}

/// The gauges that an alert is for.
#[derive(Clone, Copy)]
pub enum Audience<'a> {
    AllBut(&'a [Name]),
    Only(&'a Name),
}

/// One row of a part's state. Without `json` it is removed.
pub struct Row {
    pub gauge: Name,
    pub part: String,
    pub row: String,
    pub json: Option<Vec<u8>>,
}

/// An attempt that a custom operator needs, whose result goes to [`Graph::finish`].
pub struct Task {
    pub ticket: u64,
    pub gauge: Arc<Gauge>,
    pub stream: usize,
    pub events: Vec<Value>,
    pub state: Value,
}

/// Where events come into the graph.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Entry {
    Source(Source),
    Inlet(Name, String),
    Called(Name, Name),
    /// The lifecycle events for one gauge.
    Lifecycle(Name),
}

pub struct Graph {
    me: Name,
    /// Each after all that it has events from.
    nodes: Vec<Node>,
    wiring: Vec<Wiring>,
    entries: HashMap<Entry, usize>,
    /// The node that has the events of each probe and stream.
    outputs: HashMap<Source, usize>,
    gauges: HashMap<Name, Placed>,
    /// The parts that cannot be wired, with their gauges.
    pub problems: Vec<(Name, String)>,
    /// The events that came for a part which is no more.
    pub strays: u64,
    tickets: u64,
    /// The rows that are to be committed before any that the nodes have changed since.
    unwritten: Vec<Row>,
}

impl Graph {
    pub fn new(me: Name) -> Self {
        let (nodes, wiring, entries, outputs, gauges, problems) = Default::default();
        Self { me, nodes, wiring, entries, outputs, gauges, problems, strays: 0, tickets: 0, unwritten: Vec::new() }
    }

    /// Takes an alert or an event from outside any gauge.
    pub fn take(&mut self, signal: Signal, audience: Audience<'_>, host: &mut dyn Host) {
        let source = match signal.nature {
            Nature::Alert => Source::Alerts,
            _ if signal.kind().starts_with(wvm_jacket::MESSAGE) => Source::Messages,
            _ => Source::Events,
        };
        if let Some(&node) = self.entries.get(&Entry::Source(source)) {
            self.flow(node, signal, audience, host);
        }
    }

    /// Takes a lifecycle event for one gauge, and sends it on to that gauge's hub.
    pub fn announce(&mut self, gauge: &Name, event: Event, host: &mut dyn Host) {
        if let Some(&node) = self.entries.get(&Entry::Lifecycle(gauge.clone())) {
            self.flow(node, Signal::of_lifecycle(event), Audience::AllBut(&[]), host);
        }
    }

    /// Takes what one attempt of a probe gave.
    pub fn sample(&mut self, (gauge, probe): (&Name, &Name), signals: Vec<Signal>, host: &mut dyn Host) {
        let Some(&node) = self.entries.get(&Entry::Source(Source::Part(Some(gauge.clone()), probe.clone()))) else {
            return;
        };
        self.nodes[node].kind = Kind::Pipe(signals.iter().filter(|it| it.nature == Nature::Sample).cloned().collect());
        signals.into_iter().for_each(|signal| self.flow(node, signal, Audience::AllBut(&[]), host));
    }

    /// Takes an event from another host, or back from this host's outbox. If this is not its hub, it goes on to that.
    pub fn receive(&mut self, Crossing { signal, targets }: Crossing, host: &mut dyn Host) {
        for target in targets {
            match &target {
                Target::Tap(id) => host.show(id, &signal.event),
                Target::Handover { gauge } => self.take_up(gauge, host),
                Target::Alert { gauge } => self.take(signal.clone(), Audience::Only(gauge), host),
                Target::Inlet { gauge, part, .. } => {
                    let hub =
                        self.gauges.get(gauge).and_then(|placed| placed.hub.as_ref()).filter(|hub| **hub != self.me);
                    match (self.entries.get(&Entry::Inlet(gauge.clone(), part.clone())), hub) {
                        (Some(&node), _) => self.flow(node, signal.clone(), Audience::Only(gauge), host),
                        (None, Some(hub)) => {
                            host.send(hub, Crossing { signal: signal.clone(), targets: vec![target.clone()] })
                        }
                        (None, None) => self.strays += 1,
                    }
                }
            }
        }
    }

    /// Fires a rule whose source is `junctions`.
    pub fn call(
        &mut self,
        (gauge, rule): (&Name, &Name),
        signal: &Signal,
        host: &mut dyn Host,
    ) -> Result<Option<RunId>, String> {
        let called = self.entries.get(&Entry::Called(gauge.clone(), rule.clone())).copied();
        let node = called.map(|node| &mut self.nodes[node]).ok_or_else(|| {
            let known = self.entries.keys().filter_map(|it| {
                if let Entry::Called(gauge, rule) = it { Some(format!("{gauge}/{rule}")) } else { None }
            });
            format!(
                "{} has no such rule with from = \"junctions\": {}",
                self.me,
                hint(&format!("{gauge}/{rule}"), known)
            )
        })?;
        node.counts.taken += 1;
        node.judge(&self.me, host).map_or(Ok(None), |mut judge| judge.call(signal))
    }

    /// Has a rule take in what another host has done about one of its keys.
    pub fn refresh(&mut self, (gauge, part): (&Name, &str), key: &str, host: &mut dyn Host) {
        let is_its = |node: &&mut Node| {
            node.part.as_deref() == Some(part)
                && matches!(&node.owner, Some(Owner::Gauge(owner)) if owner.name == *gauge)
        };
        if let Some(mut judge) = self.nodes.iter_mut().find(is_its).and_then(|node| node.judge(&self.me, host)) {
            judge.refresh(key);
        }
    }

    /// Keeps windows, cooldowns and budgets as long as they were, after the wall clock has been set.
    pub fn follow_clock(&mut self, step: ClockStep) {
        for node in &mut self.nodes {
            node.kind.each_store(&mut |store| store.follow_clock(step));
        }
    }

    /// When [`Graph::wake`] has something to do.
    pub fn due(&self) -> Option<Time> {
        self.nodes.iter().filter_map(Node::due).min()
    }

    pub fn wake(&mut self, host: &mut dyn Host) {
        let now = host.now();
        for index in 0..self.nodes.len() {
            while self.nodes[index].is_due(now) {
                let mut out = Vec::new();
                self.nodes[index].wake(&self.me, &mut out, host);
                self.pass_on(index, out, host);
            }
        }
    }

    /// The attempts that are to start now.
    pub fn tasks(&mut self) -> Vec<Task> {
        let begin = |node: &mut Node| {
            let (Kind::Custom(custom, _, stream), Some(Owner::Gauge(gauge))) = (&mut node.kind, &node.owner) else {
                return None;
            };
            let (events, state) = custom.begin(self.tickets + 1)?;
            self.tickets += 1;
            Some(Task { ticket: self.tickets, gauge: gauge.clone(), stream: *stream, events, state })
        };
        self.nodes.iter_mut().filter_map(begin).collect()
    }

    /// Takes the output of a task, and its state if it gave one.
    pub fn finish(&mut self, ticket: u64, result: Result<(Value, Option<Value>), String>, host: &mut dyn Host) {
        let is_its = |node: &Node| matches!(&node.kind, Kind::Custom(custom, ..) if custom.awaits(ticket));
        let Some(index) = self.nodes.iter().position(is_its) else { return };
        let (node, mut out) = (&mut self.nodes[index], Vec::new());
        if let Kind::Custom(custom, maker, _) = &mut node.kind
            && let Err((why, count)) = custom.end(result, &mut Moment { now: host.now(), maker, out: &mut out })
        {
            node.counts.set_aside(why, count, host.now());
        }
        self.pass_on(index, out, host);
    }

    /// The rows to write or to remove since the last call, in the commit of all that was asked of the host.
    pub fn changes(&mut self) -> Vec<Row> {
        self.changes_of(|_| true)
    }

    /// The same without the rows of windows. If nothing else is to be committed, those may wait for a later commit.
    pub fn pressing_changes(&mut self) -> Vec<Row> {
        self.changes_of(|node| !node.may_lag())
    }

    fn changes_of(&mut self, is_wanted: impl Fn(&Node) -> bool) -> Vec<Row> {
        let (mut rows, mut changes) = (std::mem::take(&mut self.unwritten), Vec::new());
        for node in self.nodes.iter_mut().filter(|node| is_wanted(node)) {
            node.kind.each_store(&mut |store| store.changes(&mut changes));
            if let (Some(Owner::Gauge(gauge)), Some(part)) = (&node.owner, &node.part) {
                rows.extend(changes.drain(..).map(|(row, json)| Row {
                    gauge: gauge.name.clone(),
                    part: part.clone(),
                    row,
                    json,
                }));
            }
            changes.clear();
        }
        rows
    }

    /// Whether [`Graph::changes`] may have anything to give.
    pub fn has_changes(&mut self) -> bool {
        let mut has_changes = !self.unwritten.is_empty();
        for node in &mut self.nodes {
            node.kind.each_store(&mut |store| has_changes |= store.has_changes());
        }
        has_changes
    }

    /// Forgets all that was not committed. The next [`Graph::rebuild`] recalls the rest.
    pub fn reset(&mut self) {
        *self = Self { tickets: self.tickets, ..Self::new(self.me.clone()) };
    }
}
