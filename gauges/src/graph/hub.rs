//! A host that becomes a gauge's hub goes on from a recent copy of the last hub's streams and counts.
//!
//! Sequences and heartbeats start afresh. A copy may have half a match whose other half was lost with the hub, and they
//! would then find an absence that is none.

use serde_json::Value;
use wvm_types::{Name, Time};

use super::{
    Crossing, Entry, Graph, Placed, Target,
    build::restore,
    node::{Kind, Node, Owner},
};
use crate::{Host, Nature, Signal};

impl Node {
    fn is_at_hub_of(&self, gauge: &Name) -> bool {
        self.is_at_hub && matches!(&self.owner, Some(Owner::Gauge(owner)) if owner.name == *gauge)
    }
}

impl Graph {
    /// Tells the new hub of each gauge whose events this host has been taking. Gives the gauges that it now takes over.
    pub(super) fn hand_over(&self, gauges: &[Placed], host: &mut dyn Host) -> Vec<Name> {
        let mut gained = Vec::new();
        for Placed { gauge, hub, .. } in gauges {
            let (name, before) = (&gauge.name, self.gauges.get(&gauge.name).and_then(|it| it.hub.as_ref()));
            let has_taken = |(entry, node): (&Entry, &usize)| {
                matches!(entry, Entry::Inlet(it, _) if it == name) && self.nodes[*node].counts.taken > 0
            };
            match (before, hub) {
                (Some(before), Some(hub)) if before != hub && *hub == self.me => gained.push(name.clone()),
                (Some(before), Some(hub)) if before != hub && self.entries.iter().any(has_taken) => {
                    let signal =
                        Signal { event: Value::Null.into(), nature: Nature::Occurrence, key: None, matched: None };
                    host.send(hub, Crossing { signal, targets: vec![Target::Handover { gauge: name.clone() }] });
                }
                _ => {}
            }
        }
        gained
    }

    /// The parts of a gauge whose rows its next hub needs, if this host has been taking its events as its hub.
    pub fn parts_to_copy(&self, gauge: &Name) -> Vec<String> {
        let has_taken = self.nodes.iter().any(|node| node.is_at_hub_of(gauge) && node.counts.taken > 0);
        if has_taken { self.copied_parts(gauge) } else { Vec::new() }
    }

    fn copied_parts(&self, gauge: &Name) -> Vec<String> {
        let is_copied = |node: &&Node| {
            node.is_at_hub_of(gauge) && matches!(&node.kind, Kind::Operator(operator, _) if operator.is_copied())
        };
        self.nodes.iter().filter(is_copied).filter_map(|node| node.part.clone()).collect()
    }

    /// Replaces what this host had of a gauge as its hub with the latest copy from another, or else with nothing.
    pub fn take_up(&mut self, gauge: &Name, host: &dyn Host) {
        self.start_afresh(gauge, host.now());
        self.unwritten = self.changes();
        let parts = self.copied_parts(gauge);
        let copy = Vec::from_iter(host.hub_copy(gauge).into_iter().filter(|row| parts.contains(&row.part)));
        for node in self.nodes.iter_mut().filter(|node| node.is_at_hub_of(gauge)) {
            let its = copy.iter().filter(|row| Some(&row.part) == node.part.as_ref());
            let rows = Vec::from_iter(its.filter_map(|row| Some((row.row.clone(), row.json.clone()?))));
            if let Some(why) = restore(&mut node.kind, &rows) {
                self.problems.push((gauge.clone(), why));
            }
            if let (Kind::Operator(operator, _), [_, ..]) = (&mut node.kind, &rows[..]) {
                operator.resume(host.now());
            }
        }
        self.unwritten.extend(copy);
    }

    fn start_afresh(&mut self, gauge: &Name, now: Time) {
        let hosts = self.gauges.get(gauge).map_or(&[][..], |placed| &placed.hosts);
        for node in self.nodes.iter_mut().filter(|node| node.is_at_hub_of(gauge)) {
            match &mut node.kind {
                Kind::Operator(operator, _) => {
                    operator.each_store(&mut |store| store.clear());
                    operator.expect(hosts, now);
                }
                Kind::Rule(memory, _) => memory.forget_samples(),
                _ => {}
            }
        }
    }
}
