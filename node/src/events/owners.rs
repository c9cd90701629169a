//! Finds, for each alert that this host is sent, the gauges that leave it to another host.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::try_join_all;
use wvm_gauges::{Gauge, Source, ingest::ALERT};
use wvm_types::{Event, Name};

use super::Events;

/// The gauges that read `alerts`, or that read a part of another gauge which does.
fn readers_of_alerts(mut rest: Vec<Arc<Gauge>>) -> Vec<Arc<Gauge>> {
    let mut readers: Vec<Arc<Gauge>> = Vec::new();
    loop {
        let leads_there = |source: &Source| match source {
            Source::Part(Some(gauge), _) => readers.iter().any(|it| it.name == *gauge),
            _ => *source == Source::Alerts,
        };
        let more: Vec<_> = rest.extract_if(.., |gauge| gauge.sources().any(leads_there)).collect();
        if more.is_empty() {
            return readers;
        }
        readers.extend(more);
    }
}

impl Events {
    /// For each event, the gauges that leave it to another host, with that host.
    pub(super) async fn owners(&self, events: &[Event]) -> Result<Vec<Vec<(Name, Name)>>> {
        let mut owners = vec![Vec::new(); events.len()];
        let (places, alerts): (Vec<usize>, Vec<&Event>) =
            events.iter().enumerate().filter(|(_, event)| event.kind == ALERT).unzip();
        if alerts.is_empty() {
            return Ok(owners);
        }
        let me = self.settings.get().signer.identity.clone();
        let mut gauges: Vec<_> = self.deployments.by_name().values().filter_map(|it| it.gauge.clone()).collect();
        gauges.retain(|gauge| gauge.on.matches(&me));
        let gauges = readers_of_alerts(gauges);
        let claimed = try_join_all(gauges.iter().map(|gauge| self.alert_claims.claim(gauge, &alerts))).await?;
        for (gauge, claimed) in gauges.iter().zip(claimed) {
            for (place, owner) in places.iter().zip(claimed) {
                if owner != self.name && self.members.get(&owner).is_some_and(|member| member.alive) {
                    owners[*place].push((gauge.name.clone(), owner));
                }
            }
        }
        Ok(owners)
    }
}
