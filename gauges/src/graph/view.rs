//! What the graph can tell of itself and of how things stand.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Name, Time};

use super::{
    Graph, Tap,
    node::{Kind, Owner},
};
use crate::{
    Host, Signal, Source, Summary,
    operators::{Moment, Operator},
};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NodeStatus {
    pub id: String,
    pub operator: String,
    pub inputs: Vec<String>,
    /// The parts and subscribers that it is there for. With more than one, it is shared.
    pub users: BTreeSet<String>,
    pub taken: u64,
    pub given: u64,
    /// Events taken each second, over the last ten.
    pub rate: f64,
    /// The keys and events that it holds.
    pub held: usize,
    /// Those dropped for want of room.
    pub dropped: u64,
    /// The events that were malformed, late or not granted, and the reason for the last.
    pub set_aside: u64,
    pub error: Option<String>,
    /// Whether it has set aside every event, or each of the last hundred.
    #[serde(default)]
    pub sets_aside_all: bool,
    /// When it last dropped or set aside anything.
    pub last_loss: Option<Time>,
}

impl Graph {
    pub fn status(&mut self, now: Time) -> Vec<NodeStatus> {
        let ids: Vec<String> = self.nodes.iter().map(|node| node.id.clone()).collect();
        let status = |node: &mut super::Node| {
            let (mut held, mut dropped) =
                (0, if let Kind::Rule(memory, _) = &node.kind { memory.notes.dropped } else { 0 });
            node.kind.each_store(&mut |store| (held, dropped) = (held + store.size().0, dropped + store.size().1));
            node.counts.note_dropped(dropped);
            NodeStatus {
                sets_aside_all: node.counts.sets_aside_all(),
                last_loss: node.counts.last_loss,
                id: node.id.clone(),
                operator: node.label.clone(),
                inputs: node.inputs.iter().map(|input| ids[*input].clone()).collect(),
                users: node.users.clone(),
                taken: node.counts.taken,
                given: node.counts.given,
                rate: node.counts.rate(now),
                set_aside: node.counts.set_aside,
                error: node.counts.error.clone(),
                held,
                dropped,
            }
        };
        self.nodes.iter_mut().map(status).collect()
    }

    /// The rules that run here, by gauge.
    pub fn rules(&self, now: Time) -> BTreeMap<Name, BTreeMap<Name, Summary>> {
        let mut rules = BTreeMap::<Name, BTreeMap<Name, Summary>>::new();
        for node in &self.nodes {
            if let (Kind::Rule(memory, index), Some(Owner::Gauge(gauge))) = (&node.kind, &node.owner) {
                let rule = &gauge.rules[*index];
                rules.entry(gauge.name.clone()).or_default().insert(rule.id.clone(), memory.summary(rule, now));
            }
        }
        rules
    }

    /// Each gauge and probe that a rule has turned on, and until when.
    pub fn focus(&self) -> BTreeMap<(Name, Name), Time> {
        let mut focus = BTreeMap::<_, Time>::new();
        for node in &self.nodes {
            if let (Kind::Rule(memory, _), Some(Owner::Gauge(gauge))) = (&node.kind, &node.owner) {
                for (probe, until) in memory.whole.get("").iter().flat_map(|whole| &whole.focus) {
                    let latest = focus.entry((gauge.name.clone(), probe.clone())).or_default();
                    *latest = (*latest).max(*until);
                }
            }
        }
        focus
    }

    /// Why an event was last set aside on its way to a subscriber.
    pub fn error_of(&self, tap: &Tap) -> Option<String> {
        let user = tap.user();
        self.nodes.iter().filter(|node| node.users.contains(&user)).find_map(|node| node.counts.error.clone())
    }

    /// How each key of a subscriber's sources stands now.
    pub fn current(&self, tap: &Tap, host: &dyn Host) -> Vec<Arc<Value>> {
        let sources: Vec<Source> = tap.from.iter().flat_map(|source| source.here(host)).collect();
        let (now, nodes) = (host.now(), sources.iter().filter_map(|source| self.outputs.get(source)));
        let is_wanted = |signal: &Signal| {
            host.may_read(&tap.reader, signal.kind()).is_ok()
                && tap.when.as_ref().is_none_or(|when| when.holds(&signal.scope(now)) == Ok(true))
        };
        nodes.flat_map(|node| self.state_of(*node, now)).filter(is_wanted).map(|signal| signal.event).collect()
    }

    fn state_of(&self, node: usize, now: Time) -> Vec<Signal> {
        let is_wired = |input: &&usize| {
            let wiring = &self.wiring[**input];
            wiring.any.iter().chain(wiring.by_type.values().flatten()).any(|(to, _)| *to == node)
        };
        let (upstream, mut out) =
            (self.nodes[node].inputs.iter().filter(is_wired).flat_map(|input| self.state_of(*input, now)), Vec::new());
        match &self.nodes[node].kind {
            Kind::Pipe(latest) => out.extend(latest.iter().cloned().chain(upstream)),
            Kind::Stage(stage) => out.extend(upstream.filter_map(|signal| stage.apply(signal, now).ok()?)),
            Kind::Operator(operator, maker) => operator.current(&mut Moment { now, maker, out: &mut out }),
            Kind::Custom(custom, maker, _) => custom.current(&mut Moment { now, maker, out: &mut out }),
            Kind::Rule(..) | Kind::Binder(_) | Kind::Outlet(..) => {}
        }
        out
    }
}
