//! Of the hosts of a gauge that are sent one alert, the first to claim it keeps it, and the others pass it on.
//!
//! An alert stays with that host while it is up, even when it starts again. Its "resolved" may have a later start than
//! the episode that it ends, and must reach the host that has that episode.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result};
use wvm_fleet::Membership;
use wvm_gauges::Gauge;
use wvm_protocol::peer::{self, Claim, Claims};
use wvm_store::Write;
use wvm_types::{Digest, Event, Name, Span, to_json};

use crate::{Basics, Env, Journal, Peers};

/// A host that is cut off from the arbiter acts on an alert itself, rather than not at all.
const PATIENCE: Duration = Duration::from_secs(1);
const REMEMBER: Span = Span::days(30);

fn row(episode: &Digest) -> String {
    format!("alert/{episode}")
}

/// The row with the latest owner of any episode of an alert.
fn latest_row(alert: &Digest) -> String {
    format!("alert-owner/{alert}")
}

pub struct AlertClaims {
    env: Arc<Env>,
    /// This host.
    name: Name,
    journal: Arc<Journal>,
    members: Arc<Membership>,
    peers: Arc<Peers>,
    /// Held while owners are chosen, since a choice rests on the one before it.
    arbitrating: tokio::sync::Mutex<()>,
}

impl AlertClaims {
    pub(super) fn new(basics: &Basics) -> Self {
        Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            journal: basics.journal.clone(),
            members: basics.members.clone(),
            peers: basics.peers.clone(),
            arbitrating: Default::default(),
        }
    }

    /// The owner of each alert, or none if the gauge has no other host.
    pub async fn claim(&self, gauge: &Gauge, alerts: &[&Event]) -> Result<Vec<Name>> {
        let hosts = self.members.matching(&gauge.on);
        let able = wvm_fleet::prefer_listening(hosts.iter().filter(|host| host.alive).collect());
        let arbiter = gauge.elect(able.into_iter().map(|host| &host.identity.name));
        let Some(arbiter) = arbiter.filter(|_| hosts.len() > 1) else { return Ok(Vec::new()) };
        let claim = |it: &&Event| Claim {
            alert: Digest::of(&to_json(&(&gauge.name, &it.data["fingerprint"]))),
            episode: Digest::of(&to_json(&(&gauge.name, &it.data["fingerprint"], &it.data["startsAt"]))),
        };
        let claims = Claims { gauge: gauge.name.clone(), claims: alerts.iter().map(claim).collect() };
        let episodes: Vec<Digest> = claims.claims.iter().map(|claim| claim.episode).collect();
        if let Some(owners) = self.owners_of(&episodes)? {
            return Ok(owners);
        }
        if *arbiter == self.name {
            return self.arbitrate(Some(gauge), claims.claims, self.name.clone()).await;
        }
        let ask = async {
            match self.peers.ask(arbiter, peer::CLAIM_ALERTS.json(&claims), PATIENCE).await {
                Err(_) => self.peers.ask(arbiter, peer::CLAIM_EPISODES.json(&episodes), PATIENCE).await,
                answer => answer,
            }
        };
        let answer = tokio::time::timeout(PATIENCE, ask).await;
        let said = answer.ok().and_then(Result::ok);
        let owners =
            said.filter(|said| said.len() == episodes.len()).unwrap_or(vec![self.name.clone(); episodes.len()]);
        self.settle_claims(episodes.into_iter().zip(owners).collect()).await
    }

    /// Gives each episode's owner. One that has none goes to its alert's latest owner, or else to the `claimant`.
    pub async fn arbitrate(&self, gauge: Option<&Gauge>, claims: Vec<Claim>, claimant: Name) -> Result<Vec<Name>> {
        let hosts = gauge.iter().flat_map(|gauge| self.members.matching(&gauge.on)).filter(|host| host.alive);
        let able: HashSet<Name> = hosts.map(|host| host.identity.name.clone()).collect();
        let keep_until = self.env.now() + REMEMBER;
        let _one_at_a_time = self.arbitrating.lock().await;
        let mut heirs = HashMap::new();
        let mut writes = Vec::new();
        for Claim { alert, episode } in &claims {
            if !heirs.contains_key(alert) {
                let latest = self.owner_at(&latest_row(alert))?;
                heirs.insert(*alert, latest.filter(|host| able.contains(host)).unwrap_or(claimant.clone()));
            }
            let claim = |key| Write::Claim { key, answer: to_json(&heirs[alert]), keep_until };
            let latest = latest_row(alert);
            writes.push(Write::Optional(vec![claim(row(episode)), Write::Unclaim(latest.clone()), claim(latest)]));
        }
        self.journal.commit(writes).await?;
        let episodes: Vec<Digest> = claims.iter().map(|claim| claim.episode).collect();
        self.owners_of(&episodes)?.context("a claim was not kept")
    }

    /// Gives each episode's owner, which is the one named unless it has one already.
    pub async fn settle_claims(&self, claims: Vec<(Digest, Name)>) -> Result<Vec<Name>> {
        let keep_until = self.env.now() + REMEMBER;
        let claim = |(episode, owner): &(Digest, Name)| {
            Write::Optional(vec![Write::Claim { key: row(episode), answer: to_json(owner), keep_until }])
        };
        self.journal.commit(claims.iter().map(claim).collect()).await?;
        let episodes: Vec<Digest> = claims.iter().map(|(episode, _)| *episode).collect();
        self.owners_of(&episodes)?.context("a claim was not kept")
    }

    /// The owner of each episode, if they all have one.
    fn owners_of(&self, episodes: &[Digest]) -> Result<Option<Vec<Name>>> {
        episodes.iter().map(|episode| self.owner_at(&row(episode))).collect()
    }

    fn owner_at(&self, key: &str) -> Result<Option<Name>> {
        let owner = self.journal.read(|journal| journal.claimed(key))?;
        Ok(owner.map(|json| serde_json::from_slice(&json)).transpose()?)
    }
}
