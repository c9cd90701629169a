//! Of the hosts of a gauge that are sent one alert, the first to claim it keeps it, and the others pass it on.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::future::try_join_all;
use wvm_fleet::clock;
use wvm_gauges::{Gauge, Source, ingest::ALERT};
use wvm_types::{Digest, Event, Name, Span, to_json};

use crate::{daemon::Node, journal::once};

pub const CLAIMS_PATH: &str = "/peer/v1/claims";
/// A host that is cut off from the arbiter acts on an alert itself, rather than not at all.
const PATIENCE: Duration = Duration::from_secs(1);
const REMEMBER: Span = Span::days(30);

fn row(episode: &Digest) -> String {
    format!("alert/{episode}")
}

/// Those that name `alerts`, or a part of another that does.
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

impl Node {
    /// For each event, the gauges that leave it to another host, with that host.
    pub(super) async fn owners(&self, events: &[Event]) -> Result<Vec<Vec<(Name, Name)>>> {
        let (mut owners, me) = (vec![Vec::new(); events.len()], self.settings().credentials.signer.identity.clone());
        let alerts: Vec<(usize, &Event)> = events.iter().enumerate().filter(|(_, event)| event.kind == ALERT).collect();
        if alerts.is_empty() {
            return Ok(owners);
        }
        let mut gauges: Vec<_> = self.gauges.deployed.read().values().filter_map(|it| it.gauge.clone()).collect();
        gauges.retain(|gauge| gauge.on.matches(&me));
        let gauges = readers_of_alerts(gauges);
        for (gauge, theirs) in
            gauges.iter().zip(try_join_all(gauges.iter().map(|gauge| self.claim(gauge, &alerts))).await?)
        {
            let is_up = |host: &Name| *host != self.name && self.members.get(host).is_some_and(|member| member.alive);
            alerts
                .iter()
                .zip(theirs)
                .filter(|(_, owner)| is_up(owner))
                .for_each(|((index, _), owner)| owners[*index].push((gauge.name.clone(), owner)));
        }
        Ok(owners)
    }

    /// The owner of each alert, or none if the gauge has no other host.
    async fn claim(&self, gauge: &Gauge, alerts: &[(usize, &Event)]) -> Result<Vec<Name>> {
        let hosts = self.members.matching(&gauge.on);
        let arbiter = gauge.elect(hosts.iter().filter(|host| host.alive).map(|host| &host.identity.name));
        let Some(arbiter) = arbiter.filter(|_| hosts.len() > 1) else { return Ok(Vec::new()) };
        let episode = |(_, it): &(usize, &Event)| {
            Digest::of(&to_json(&(&gauge.name, &it.data["fingerprint"], &it.data["startsAt"])))
        };
        let episodes: Vec<Digest> = alerts.iter().map(episode).collect();
        let known = self
            .journal
            .look(|db| episodes.iter().map(|it| once::answer(db, &row(it))).collect::<Result<Option<Vec<_>>>>())?;
        if let Some(known) = known {
            return known.iter().map(|owner| Ok(serde_json::from_slice(owner)?)).collect();
        }
        let mut owners = vec![self.name.clone(); episodes.len()];
        if *arbiter != self.name {
            let answer = tokio::time::timeout(
                PATIENCE,
                self.ask(arbiter, CLAIMS_PATH, Some(to_json(&episodes).into()), PATIENCE),
            )
            .await;
            let said = answer.ok().and_then(|answer| serde_json::from_slice::<Vec<Name>>(&answer.ok()?).ok());
            owners = said.filter(|said| said.len() == episodes.len()).unwrap_or(owners);
        }
        self.settle_claims(episodes.into_iter().zip(owners).collect()).await
    }

    /// Gives each episode's owner, which is the one named unless it has one already.
    pub async fn settle_claims(&self, claims: Vec<(Digest, Name)>) -> Result<Vec<Name>> {
        let keep_until = clock::now() + REMEMBER;
        let write = self.journal.write(move |db| {
            let settle = |(episode, owner): (Digest, Name)| {
                once::settle(db, &row(&episode), &to_json(&owner), keep_until)?
                    .map_or(Ok(owner), |first| Ok(serde_json::from_slice(&first)?))
            };
            claims.into_iter().map(settle).collect()
        });
        write.await
    }
}
