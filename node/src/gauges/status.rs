//! What this host can tell an operator of its gauges, its graph and its events.

use std::sync::Arc;

use anyhow::Result;
use wvm_gauges::NodeStatus;
use wvm_protocol::{GaugeOnHost, GaugeStatus, HostGraph, PartLoss, Sample, Sampled};
use wvm_types::{Event, Identity, Name};

use super::{Engine, GraphQueue};
use crate::{Basics, CurrentSettings, Journal, Outbox, deployments::Deployed};

impl Engine {
    fn status(&mut self) -> Vec<GaugeStatus> {
        let (parts, now) = (self.host.parts.clone(), self.host.clock.now);
        let (mut rules, nodes) = (self.graph.rules(now), self.graph.status(now));
        let status = |it: &Arc<Deployed>| {
            let gauge = it.gauge.as_ref()?;
            let (name, running) = (&gauge.name, self.running.get(&gauge.name));
            let is_hub = self.placed.iter().any(|it| it.gauge.name == *name && it.hub.as_ref() == Some(&parts.name));
            let probes = running
                .iter()
                .flat_map(|(it, samplings)| it.gauge.iter().flat_map(|gauge| &gauge.probes).zip(samplings));
            let losses: Vec<PartLoss> = nodes.iter().filter_map(|node| loss(node, name)).collect();
            let problems = self.graph.problems.iter().filter(|(gauge, _)| gauge == name);
            let unwired: Vec<String> = problems.map(|(_, why)| why.clone()).collect();
            // A rule shows the events that it could not judge as its own last error.
            let described = losses.iter().filter(|it| !it.is_a_rule || it.dropped > 0 || it.sets_aside_all).map(|it| {
                let count = it.dropped + it.set_aside;
                format!("{name}/{} has lost events or keys ({count}), the last because {}", it.part, it.reason)
            });
            let here = GaugeOnHost {
                host: parts.name.clone(),
                hub: is_hub,
                probes: probes.map(|(probe, sampling)| (probe.id.clone(), sampling.status(name, probe, now))).collect(),
                rules: rules.remove(name).unwrap_or_default(),
                problems: unwired.iter().cloned().chain(described).collect(),
                unwired,
                losses,
            };
            let silences = parts
                .deployments
                .switches()
                .iter()
                .filter(|it| it.gauge == *name && it.until > Some(now))
                .cloned()
                .collect();
            Some(GaugeStatus {
                name: name.clone(),
                on: gauge.on.clone(),
                signer: it.signer.name.clone(),
                applied: it.deployment.issued,
                expires: it.expires(),
                hosts: Vec::from_iter((running.is_some() || is_hub).then_some(here)),
                silences,
                spec: None,
            })
        };
        parts.deployments.by_name().values().filter_map(status).collect()
    }
}

/// What a node of the graph has lost, if it serves this gauge.
fn loss(node: &NodeStatus, gauge: &Name) -> Option<PartLoss> {
    let part = node.users.iter().find_map(|user| user.strip_prefix(gauge.as_str())?.strip_prefix('/'))?;
    (node.dropped + node.set_aside > 0).then(|| PartLoss {
        part: part.into(),
        is_a_rule: node.operator.starts_with("rule "),
        set_aside: node.set_aside,
        dropped: node.dropped,
        sets_aside_all: node.sets_aside_all,
        last: node.last_loss,
        reason: node.error.clone().unwrap_or("there was no room, or the hub moved".into()),
    })
}

/// Answers questions about the gauges that run here.
pub struct Gauges {
    /// This host.
    name: Name,
    settings: CurrentSettings,
    journal: Arc<Journal>,
    graph: GraphQueue,
    outbox: Arc<Outbox>,
}

impl Gauges {
    pub(crate) fn new(basics: &Basics, outbox: Arc<Outbox>) -> Self {
        Self {
            name: basics.name.clone(),
            settings: basics.settings.clone(),
            journal: basics.journal.clone(),
            graph: basics.graph.clone(),
            outbox,
        }
    }

    /// Every gauge that this host knows of, with its state here if it runs here.
    pub async fn status(&self) -> Result<Vec<GaugeStatus>> {
        self.graph.act(Engine::status).await
    }

    pub async fn graph(&self) -> Result<HostGraph> {
        let (nodes, strays) =
            self.graph.act(|engine| (engine.graph.status(engine.host.clock.now), engine.graph.strays)).await?;
        Ok(HostGraph { host: self.name.clone(), nodes, links: self.outbox.status(), strays })
    }

    /// The latest events and samples of this host that `reader` may see, in no order.
    pub async fn latest_events(&self, reader: &Identity, kind: Option<String>, count: usize) -> Result<Vec<Event>> {
        let samples =
            |engine: &mut Engine| engine.running.values().flat_map(|(_, it)| it).flat_map(|it| it.samples()).collect();
        let mut found: Vec<Event> = self.graph.act(samples).await?;
        found.retain(|event| kind.as_ref().is_none_or(|kind| *kind == event.kind));
        found.extend(
            self.journal.scan(move |journal| journal.latest_events(kind.as_deref(), count)).await?.into_iter().rev(),
        );
        let settings = self.settings.get();
        found.retain(|event| settings.machine.guard(reader, "subscribe", &event.kind).is_ok());
        Ok(found)
    }

    /// Takes a sample now. It gives `None` if the probe does not run here.
    pub async fn sample(&self, reader: &Identity, Sample { gauge, probe, host }: Sample) -> Result<Option<Sampled>> {
        let allowed = self.settings.get().machine.guard(reader, "subscribe", &format!("{gauge}.{probe}"));
        let (is_wanted, is_allowed) = (host.is_none_or(|host: Name| host == self.name), allowed.is_ok());
        let ask = move |engine: &mut Engine| {
            let (deployed, samplings) = engine.running.get(&gauge).filter(|_| is_wanted)?;
            let index = deployed.gauge.as_ref()?.probes.iter().position(|it| it.id == probe)?;
            Some(is_allowed.then(|| samplings[index].ask()))
        };
        let Some(asked) = self.graph.act(ask).await? else { return Ok(None) };
        let (events, unknown) = match futures_util::future::OptionFuture::from(asked).await {
            Some(Ok(signals)) => {
                (signals.iter().filter_map(|it| serde::Deserialize::deserialize(&*it.event).ok()).collect(), None)
            }
            Some(Err(why)) => (Vec::new(), Some(format!("{why:#}"))),
            None => (Vec::new(), allowed.err().map(|why| why.to_string())),
        };
        Ok(Some(Sampled { host: self.name.clone(), events, unknown }))
    }
}
