//! The events that the engine takes from outboxes: those of other hosts, and its own when their host has died.

use anyhow::Result;
use serde_json::value::RawValue;
use tracing::warn;
use wvm_gauges::{Crossing, Target};
use wvm_types::{Identity, Name, Span, limits};

use super::engine::Engine;

/// How long a sender's events wait for a gauge that has yet to come here, and how soon they may do so again.
const STALL: [Span; 2] = [Span::minutes(1), Span::minutes(60)];

impl Engine {
    /// The hosts that are down, and that events wait for.
    pub(super) fn stranded(&self) -> Vec<Name> {
        let parts = &self.host.parts;
        let waiting = parts.outbox.sizes().into_iter().filter(|(_, bytes)| *bytes > 0).map(|(host, _)| host);
        waiting.filter(|host| parts.members.get(host).is_some_and(|member| !member.alive)).collect()
    }

    /// Takes back what waits for those hosts, unless they are still its hub. That keeps its position, which tells a repeat.
    pub(super) fn readdress(&mut self) {
        self.given_up = self.stranded();
        for host in self.given_up.clone() {
            if self.host.shipment.withdrawn.iter().any(|(it, ..)| *it == host) {
                continue;
            }
            for (position, json) in self.host.read(|journal| journal.oldest_in_outbox(&host, usize::MAX)) {
                let (mut rest, mut is_reduced) =
                    (serde_json::from_str::<Vec<Crossing>>(&json).unwrap_or_default(), false);
                for crossing in &mut rest {
                    let is_hub_of = |gauge: &Name| {
                        self.placed.iter().any(|it| it.gauge.name == *gauge && it.hub.as_ref() == Some(&host))
                    };
                    let goes = |target: &mut Target| !matches!(target, Target::Inlet { gauge, .. } | Target::Handover { gauge } if is_hub_of(gauge));
                    let targets: Vec<Target> = crossing.targets.extract_if(.., goes).collect();
                    is_reduced |= !targets.is_empty();
                    self.graph.receive(Crossing { signal: crossing.signal.clone(), targets }, &mut self.host);
                }
                rest.retain(|crossing| !crossing.targets.is_empty());
                self.host.shipment.withdrawn.extend(is_reduced.then(|| (host.clone(), position, rest)));
            }
        }
    }

    /// Gives how far the sender's outbox has been taken.
    pub(super) fn unpack(&mut self, sender: &Identity, rows: Vec<(i64, Box<RawValue>)>) -> Result<i64> {
        let (parts, from, now) = (self.host.parts.clone(), &sender.name, self.host.parts.env.steady());
        let mut mark = self
            .host
            .marks
            .get(from)
            .copied()
            .map_or_else(|| parts.journal.read(|journal| journal.inbox_position(from)), Ok)?;
        for (position, json) in rows {
            if position <= mark {
                continue;
            }
            let crossings = serde_json::from_str::<Vec<Crossing>>(json.get())
                .inspect_err(|why| warn!(%from, "set events aside: {why}"));
            let mut crossings = crossings.unwrap_or_default();
            // Whether each may be sent. Nothing if that turns on a gauge that has yet to come here.
            let judge = |target: &Target| match target {
                Target::Tap(_) => Some(true),
                Target::Alert { gauge } | Target::Handover { gauge } => {
                    Some(parts.deployments.get(gauge)?.admits(sender))
                }
                Target::Inlet { gauge, issued, .. } => parts
                    .deployments
                    .get(gauge)
                    .filter(|it| it.deployment.issued >= *issued)
                    .map(|it| it.admits(sender)),
            };
            if crossings.iter().flat_map(|it| &it.targets).any(|target| judge(target).is_none()) {
                self.stalls.retain(|_, since| now < *since + STALL[1]);
                if now < *self.stalls.entry(from.clone()).or_insert(now) + STALL[0] {
                    break;
                }
            }
            for mut crossing in crossings.drain(..) {
                let fits = limits::check_json("", &crossing.signal.event, 2 * limits::EVENT_BYTES).is_ok();
                crossing.targets.retain(|target| fits && judge(target) == Some(true));
                self.graph.strays += u64::from(crossing.targets.is_empty());
                self.graph.receive(crossing, &mut self.host);
            }
            mark = position;
            self.host.marks.insert(from.clone(), position);
        }
        Ok(mark)
    }
}
