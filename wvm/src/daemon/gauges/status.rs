//! What this host can tell an operator of its gauges, its graph and its events.

use std::sync::Arc;

use anyhow::Result;
use wvm_fleet::clock;
use wvm_types::{Event, Identity, Name};

use super::{Deployed, engine::Engine};
use crate::{
    daemon::Node,
    journal::events,
    protocol::{GaugeOnHost, GaugeStatus, HostGraph, Sample, Sampled},
};

impl Engine {
    fn status(&mut self) -> Vec<GaugeStatus> {
        let (node, now) = (self.host.node.clone(), clock::now());
        let (mut rules, nodes) = (self.graph.rules(now), self.graph.status(now));
        let status = |it: &Arc<Deployed>| {
            let gauge = it.gauge.as_ref()?;
            let (name, running) = (&gauge.name, self.running.get(&gauge.name));
            let is_hub = self.placed.iter().any(|it| it.gauge.name == *name && it.hub.as_ref() == Some(&node.name));
            let probes = running
                .iter()
                .flat_map(|(it, samplings)| it.gauge.iter().flat_map(|gauge| &gauge.probes).zip(samplings));
            let losing = nodes
                .iter()
                .filter(|it| it.dropped + it.set_aside > 0 && !it.operator.starts_with("rule ") || it.dropped > 0);
            let losses = losing.filter_map(|it| {
                let user = it
                    .users
                    .iter()
                    .find(|user| user.split_once('/').is_some_and(|(gauge, _)| gauge == name.as_str()))?;
                let why = it.error.as_deref().unwrap_or("there was no room, or the hub moved");
                Some(format!("{user} has lost events or keys ({}), the last because {why}", it.dropped + it.set_aside))
            });
            let here = GaugeOnHost {
                host: node.name.clone(),
                hub: is_hub,
                probes: probes.map(|(probe, sampling)| (probe.id.clone(), sampling.status(name, probe))).collect(),
                rules: rules.remove(name).unwrap_or_default(),
                problems: self
                    .graph
                    .problems
                    .iter()
                    .filter(|(gauge, _)| gauge == name)
                    .map(|(_, why)| why.clone())
                    .chain(losses)
                    .collect(),
            };
            let silences = node
                .gauges
                .switches
                .read()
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
        node.gauges.deployed.read().values().filter_map(status).collect()
    }
}

impl Node {
    /// Every gauge that this host knows of, with its state here if it runs here.
    pub async fn gauge_status(&self) -> Result<Vec<GaugeStatus>> {
        self.gauges.act(Engine::status).await
    }

    pub async fn graph(&self) -> Result<HostGraph> {
        let (nodes, strays) =
            self.gauges.act(|engine| (engine.graph.status(clock::now()), engine.graph.strays)).await?;
        Ok(HostGraph { host: self.name.clone(), nodes, links: self.gauges.outbox.status(), strays })
    }

    /// Those of this host's latest events and samples that `reader` may see, in no order.
    pub async fn latest_events(&self, reader: &Identity, kind: Option<String>, count: usize) -> Result<Vec<Event>> {
        let samples =
            |engine: &mut Engine| engine.running.values().flat_map(|(_, it)| it).flat_map(|it| it.samples()).collect();
        let mut found: Vec<Event> = self.gauges.act(samples).await?;
        found.retain(|event| kind.as_ref().is_none_or(|kind| *kind == event.kind));
        found.extend(self.journal.scan(move |db| events::latest(db, kind.as_deref(), count)).await?.into_iter().rev());
        let settings = self.settings();
        found.retain(|event| settings.adapters.guard(reader, "subscribe", &event.kind).is_ok());
        Ok(found)
    }

    /// Nothing if the probe does not run here.
    pub async fn sample(&self, reader: &Identity, Sample { gauge, probe, host }: Sample) -> Result<Option<Sampled>> {
        let allowed = self.settings().adapters.guard(reader, "subscribe", &format!("{gauge}.{probe}"));
        let (is_wanted, is_allowed) = (host.is_none_or(|host: Name| host == self.name), allowed.is_ok());
        let ask = move |engine: &mut Engine| {
            let (deployed, samplings) = engine.running.get(&gauge).filter(|_| is_wanted)?;
            let index = deployed.gauge.as_ref()?.probes.iter().position(|it| it.id == probe)?;
            Some(is_allowed.then(|| samplings[index].ask()))
        };
        let Some(asked) = self.gauges.act(ask).await? else { return Ok(None) };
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
