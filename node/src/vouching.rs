//! Whether each host that dials out is up. Nobody probes such a host: it is up while one of its relays has a link to it.
//!
//! Hearsay never changes that by itself. It only makes this host ask the relays, so a host that has been cut off cannot
//! spread its own mistake.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tracing::info;
use wvm_fleet::{Member, Membership};
use wvm_protocol::{Answer as _, peer};
use wvm_types::Name;

use crate::{Basics, CurrentSettings, Env, Peers, QUESTION, Transport};

/// How long a host has to find another relay, before it is taken to be down.
const GRACE: Duration = Duration::from_secs(15);
const LOOK_EVERY: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Pending {
    /// The hosts of which another member believes otherwise than this one.
    disputed: BTreeSet<Name>,
    /// Those that this host relays for, and has news of.
    to_announce: BTreeSet<Name>,
}

pub(crate) struct Vouching {
    env: Arc<Env>,
    settings: CurrentSettings,
    table: Arc<Membership>,
    transport: Arc<dyn Transport>,
    peers: Arc<Peers>,
    pending: Mutex<Pending>,
    heard: Notify,
}

impl Vouching {
    pub fn new(basics: &Basics) -> Arc<Self> {
        Arc::new(Self {
            env: basics.env.clone(),
            settings: basics.settings.clone(),
            table: basics.members.clone(),
            transport: basics.transport.clone(),
            peers: basics.peers.clone(),
            pending: Mutex::default(),
            heard: Notify::new(),
        })
    }

    fn is_relay_of(&self, member: &Member) -> bool {
        member.relays().contains(&self.settings.get().address.as_str())
    }

    fn update(&self, member: Member) {
        let host = member.identity.name.clone();
        if self.table.get(&host).is_none_or(|known| known.alive != member.alive) {
            info!(%host, "member is {}", if member.alive { "up" } else { "down" });
        }
        if self.is_relay_of(&member) {
            self.pending.lock().to_announce.insert(host);
        }
        self.table.update(member);
    }

    /// Takes records from another host, or from such a host itself.
    pub fn hear(&self, members: Vec<Member>) {
        for member in members {
            let Some(known) = self.table.get(&member.identity.name) else {
                if member.alive || member.identity.ephemeral.is_none() {
                    self.update(member);
                }
                continue;
            };
            let is_later = member.is_later_than(&known);
            // A host signs a new record when it has found a relay, so that record shows that it is back.
            let alive = known.alive || is_later && member.alive && !member.relays().is_empty();
            if alive != member.alive && !known.is_later_than(&member) {
                self.pending.lock().disputed.insert(member.identity.name.clone());
            }
            if is_later {
                self.update(member.believed(alive));
            }
        }
        self.heard.notify_one();
    }

    pub async fn keep_judging(self: Arc<Self>) {
        let mut missing_since = BTreeMap::new();
        loop {
            let members = self.table.all();
            let is_needed = members.iter().any(Member::dials_out);
            missing_since = self.judge(&members, missing_since).await;
            self.announce();
            match is_needed {
                true => drop(tokio::time::timeout(LOOK_EVERY, self.heard.notified()).await),
                false => self.heard.notified().await,
            }
        }
    }

    /// Asks the relays of each host that is in doubt. It gives the hosts that no relay has, each with since when.
    async fn judge(&self, members: &[Member], missing_since: BTreeMap<Name, Instant>) -> BTreeMap<Name, Instant> {
        let disputed = std::mem::take(&mut self.pending.lock().disputed);
        let linked_here = BTreeSet::from_iter(self.transport.relayed_hosts());
        let up = BTreeSet::from_iter(members.iter().filter(|it| it.alive).map(|it| it.address.as_str()));
        let is_in_doubt = |member: &&Member| match self.is_relay_of(member) {
            _ if disputed.contains(&member.identity.name) => true,
            true => member.alive != linked_here.contains(&member.identity.name),
            false => member.alive && !member.relays().iter().any(|relay| up.contains(relay)),
        };
        let in_doubt = Vec::from_iter(members.iter().filter(|it| it.dials_out()).filter(is_in_doubt));
        let relays = BTreeSet::from_iter(in_doubt.iter().flat_map(|member| member.relays()));
        let answers = join_all(relays.iter().map(|relay| self.hosts_linked_to(relay))).await;
        let linked = BTreeMap::from_iter(relays.into_iter().zip(answers));

        let mut missing = BTreeMap::new();
        for member in in_doubt {
            let host = &member.identity.name;
            let is_vouched_for = member.relays().iter().any(|relay| linked[relay].contains(host));
            let since = missing_since.get(host).copied().unwrap_or_else(Instant::now);
            // Whoever disputes it has given it its time already.
            let has_time = member.alive && since.elapsed() < GRACE && !disputed.contains(host);
            if has_time && !is_vouched_for {
                missing.insert(host.clone(), since);
            } else if member.alive != is_vouched_for
                && self.table.get(host).is_some_and(|it| it.record == member.record)
            {
                self.update(member.clone().believed(is_vouched_for));
            }
        }
        missing
    }

    /// A relay that does not answer vouches for nobody.
    async fn hosts_linked_to(&self, relay: &str) -> Vec<Name> {
        if relay == self.settings.get().address {
            return self.transport.relayed_hosts();
        }
        let Ok(connection) = self.transport.connect_to(relay).await else { return Vec::new() };
        let reply = connection.send(peer::RELAYED, QUESTION).await.ok();
        reply.and_then(|reply| Vec::decode(reply.body).ok()).unwrap_or_default()
    }

    /// Tells the members that listen, without waiting. One that misses it finds out when it next swaps its table.
    fn announce(&self) {
        let hosts = std::mem::take(&mut self.pending.lock().to_announce);
        let records =
            Vec::from_iter(hosts.iter().filter_map(|host| self.table.get(host)).map(|it| (it.record, it.alive)));
        if records.is_empty() {
            return;
        }
        let peers = self.peers.clone();
        self.env.spawn("news of relayed hosts", async move {
            let is_told = |member: &Member| member.alive && !member.dials_out();
            peers.gather_from(is_told, peer::RELAYED_NEWS.json(&records), QUESTION).await
        });
    }
}
