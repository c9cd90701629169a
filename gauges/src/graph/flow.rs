//! Takes one event through the graph, and gathers what of it must cross to each other host.

use std::{collections::VecDeque, sync::Arc};

use wvm_types::Name;

use super::{
    Audience, Crossing, Entry, Graph, Target,
    node::{Kind, Node, Owner},
};
use crate::{Host, Signal};

/// A node, a port of it, and an event for that.
type Work = VecDeque<(usize, usize, Signal)>;

impl Node {
    /// Whether an event is for it. One that its owner may not read is refused.
    fn admits(&self, signal: &Signal, audience: Audience<'_>, host: &dyn Host) -> Result<bool, String> {
        let is_for_it = match (&self.owner, audience) {
            (Some(Owner::Gauge(gauge)), Audience::AllBut(others)) => !others.contains(&gauge.name),
            (Some(Owner::Gauge(gauge)), Audience::Only(only)) => *only == gauge.name,
            (Some(Owner::Subscriber), Audience::Only(_)) => false,
            _ => true,
        };
        if !is_for_it && signal.kind() == crate::ingest::ALERT {
            return Ok(false);
        }
        let verdicts = self.readers.iter().map(|reader| host.may_read(reader, signal.kind()));
        verdicts.reduce(Result::or).unwrap_or(Ok(())).map(|()| true)
    }
}

impl Graph {
    pub(super) fn flow(&mut self, node: usize, signal: Signal, audience: Audience<'_>, host: &mut dyn Host) {
        self.work(Work::from([(node, 0, signal)]), audience, host);
    }

    /// Passes on what a node has made by itself.
    pub(super) fn pass_on(&mut self, node: usize, signals: Vec<Signal>, host: &mut dyn Host) {
        for signal in signals {
            let mut work = Work::new();
            self.spread(node, &signal, &mut work);
            self.work(work, Audience::AllBut(&[]), host);
        }
    }

    fn spread(&mut self, node: usize, signal: &Signal, work: &mut Work) {
        let wiring = &self.wiring[node];
        let typed = if wiring.by_type.is_empty() { None } else { wiring.by_type.get(signal.kind()) };
        work.extend(
            wiring.any.iter().chain(typed.into_iter().flatten()).map(|(to, port)| (*to, *port, signal.clone())),
        );
        self.nodes[node].counts.given += 1;
    }

    fn work(&mut self, mut work: Work, audience: Audience<'_>, host: &mut dyn Host) {
        let (mut out, mut crossings) = (Vec::new(), Vec::<(Name, Crossing)>::new());
        while let Some((index, port, signal)) = work.pop_front() {
            let node = &mut self.nodes[index];
            let observed = node.admits(&signal, audience, host).and_then(|is_for_it| {
                is_for_it
                    .then(|| node.counts.take(host.now()))
                    .map_or(Ok(()), |()| node.observe(&self.me, (port, signal), &mut out, host))
            });
            observed.unwrap_or_else(|why| node.set_aside(why, host.now()));
            for signal in out.drain(..) {
                self.spread(index, &signal, &mut work);
                let Kind::Outlet(Some(to), target) = &self.nodes[index].kind else { continue };
                let (signal, is_here) = (abroad(signal), *to == self.me);
                let is_same =
                    |(host, it): &&mut (Name, Crossing)| host == to && Arc::ptr_eq(&it.signal.event, &signal.event);
                match (target, crossings.iter_mut().find(is_same)) {
                    (Target::Inlet { gauge, part, .. }, _) if is_here => {
                        work.extend(
                            self.entries
                                .get(&Entry::Inlet(gauge.clone(), part.clone()))
                                .map(|inlet| (*inlet, 0, signal)),
                        );
                    }
                    (Target::Tap(id), _) if is_here => host.show(id, &signal.event),
                    (_, Some((_, crossing))) => crossing.targets.push(target.clone()),
                    (_, None) => crossings.push((to.clone(), Crossing { signal, targets: vec![target.clone()] })),
                }
            }
        }
        crossings.into_iter().for_each(|(to, crossing)| host.send(&to, crossing));
    }
}

/// On the hub, the same key on two hosts is two things. An alert or a lifecycle event is one wherever it came.
fn abroad(signal: Signal) -> Signal {
    match &signal.key {
        Some(key) if **key != *signal.host() && signal.kind() != crate::ingest::ALERT && !signal.is_lifecycle() => {
            Signal { key: Some(format!("{}/{key}", signal.host()).into()), ..signal }
        }
        _ => signal,
    }
}
