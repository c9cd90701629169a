//! A hub keeps its state through a restart, unless another has stood in for it. Then it could take up half a
//! match whose other half went there, and find an absence that is none.

use serde_json::Value;
use wvm_types::{Name, Time};

use super::{
    Crossing, Entry, Graph, Placed, Target,
    node::{Kind, Owner},
};
use crate::{Host, Nature, Signal};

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

    pub(super) fn start_afresh(&mut self, gauge: &Name, now: Time) {
        let hosts = self.gauges.get(gauge).map_or(&[][..], |placed| &placed.hosts);
        for node in self
            .nodes
            .iter_mut()
            .filter(|it| it.is_at_hub && matches!(&it.owner, Some(Owner::Gauge(it)) if it.name == *gauge))
        {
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
