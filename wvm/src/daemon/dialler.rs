//! Keeps the relay links of a host that dials out, and serves the tunnels that come through them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::{debug, info, warn};
use wvm_api::Server;
use wvm_fleet::{Member, answer_relay};
use wvm_types::{Digest, Name, limits};

use super::{
    Daemon,
    listener::{Arrival, serve_member},
};

/// The pause between tries. It doubles for a spare link, so that one which cannot be had costs next to nothing.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const CHECK_RELAY_EVERY: Duration = Duration::from_secs(5);
/// How long it may have no relay before it says so in the log.
const WARN_AFTER: Duration = Duration::from_secs(15);

#[derive(Default)]
struct Tries {
    under_way: BTreeSet<Name>,
    /// When each member's link last ended or was refused.
    failed: BTreeMap<Name, Instant>,
    latest_failure: Option<String>,
}

struct Dialler {
    daemon: Arc<Daemon>,
    server: Arc<Server>,
    tries: Mutex<Tries>,
    /// The addresses of the relays that have taken a link. It is also sent unchanged when one of them has news.
    linked: watch::Sender<Vec<String>>,
}

pub async fn keep_linked(daemon: Arc<Daemon>) {
    let server = Arc::new(Server::new(daemon.node.clone()));
    let dialler = Dialler { daemon, server, tries: Mutex::default(), linked: watch::Sender::default() };
    let links = join_all((0..limits::RELAYS).map(|_| Box::pin(dialler.keep_one_link())));
    tokio::join!(links, dialler.keep_announcing(), dialler.keep_warning());
}

impl Dialler {
    /// A host of release 0.1 is no relay.
    fn can_relay(&self, member: &Member) -> bool {
        let is_wanted = self.daemon.settings().relays.as_ref().is_none_or(|relays| relays.matches(&member.identity));
        is_wanted && !member.dials_out() && member.flags.incarnation.is_some()
    }

    /// Each host has its own order of the members, which spreads the hosts over them.
    fn choose(&self) -> Option<Member> {
        let (node, mut tries) = (&self.daemon.node, self.tries.lock());
        let table = node.members().table();
        tries.failed.retain(|host, _| table.get(host).is_some());
        // Without a link, this host cannot know who is up.
        let is_cut_off = self.linked.borrow().is_empty();
        let mut members = table.all();
        members.retain(|it| {
            self.can_relay(it) && (it.alive || is_cut_off) && !tries.under_way.contains(&it.identity.name)
        });
        let rank = |it: &Member| {
            let names = [node.name(), &it.identity.name].map(|name| name.as_str().as_bytes());
            (tries.failed.get(&it.identity.name).copied(), !it.alive, Digest::of_parts(&names))
        };
        let relay = members.into_iter().min_by_key(rank)?;
        tries.under_way.insert(relay.identity.name.clone());
        Some(relay)
    }

    async fn keep_one_link(&self) {
        let mut members = self.daemon.node.members().table().changes();
        let mut pause = SHORTEST_PAUSE;
        loop {
            members.mark_unchanged();
            let Some(relay) = self.choose() else {
                let _ = timeout(CHECK_RELAY_EVERY, members.changed()).await;
                continue;
            };
            let (name, why) = (&relay.identity.name, self.hold(&relay).await);
            let was_linked =
                self.linked.send_if_modified(|linked| linked.extract_if(.., |it| *it == relay.address).count() > 0);
            if was_linked {
                info!(relay = %name, "lost a relay: {why}");
                pause = SHORTEST_PAUSE;
            } else {
                debug!(relay = %name, "cannot link to a relay: {why}");
            }
            self.note_failure(name, &why);
            sleep(SHORTEST_PAUSE).await;
            let _ = timeout(pause - SHORTEST_PAUSE, self.linked.subscribe().wait_for(Vec::is_empty)).await.map(drop);
            pause = if self.linked.borrow().is_empty() { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
        }
    }

    fn note_failure(&self, relay: &Name, why: &str) {
        let mut tries = self.tries.lock();
        tries.under_way.remove(relay);
        tries.failed.insert(relay.clone(), Instant::now());
        tries.latest_failure = Some(format!("{relay}: {why}"));
    }

    /// Has a link to one relay for as long as that lasts, and says why it has ended.
    async fn hold(&self, relay: &Member) -> String {
        let wire = match self.daemon.links.dial_relay(relay).await {
            Ok(wire) => wire,
            Err(why) => return why,
        };
        let on_members_changed = || {
            self.linked.send_modify(|linked| {
                if !linked.contains(&relay.address) {
                    info!(relay = %relay.identity.name, "linked to a relay");
                    linked.push(relay.address.clone());
                }
            });
        };
        let (daemon, server) = (self.daemon.clone(), self.server.clone());
        // It is only for the log: the relay does not say where a caller is.
        let address = relay.address.parse().unwrap_or(SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)));
        let serve = move |wire| serve_member(daemon.clone(), server.clone(), Arrival { wire, address, place: None });
        let unfit = async {
            let is_fit = |now: Member| self.can_relay(&now) && now.address == relay.address;
            while self.daemon.node.members().table().get(&relay.identity.name).is_some_and(is_fit) {
                sleep(CHECK_RELAY_EVERY).await;
            }
        };
        tokio::select! {
            ended = answer_relay(wire, on_members_changed, serve) => match ended {
                Ok(()) => "it closed the link, and its log says why".into(),
                Err(why) => format!("{why:#}"),
            },
            () = unfit => "it has moved, been revoked, or is no longer among this host's `relays`".into(),
        }
    }

    async fn keep_announcing(&self) {
        let mut linked = self.linked.subscribe();
        while linked.changed().await.is_ok() {
            let relays = linked.borrow_and_update().clone();
            // It fails only when the daemon is stopping.
            let _ = self.daemon.node.members().announce_relays(relays).await;
        }
    }

    async fn keep_warning(&self) {
        let mut linked = self.linked.subscribe();
        while linked.wait_for(Vec::is_empty).await.is_ok() {
            if timeout(WARN_AFTER, linked.wait_for(|relays| !relays.is_empty())).await.is_err() {
                let none = "it knows no member that listens, runs this version and fits its `relays`";
                let why = self.tries.lock().latest_failure.clone().unwrap_or(none.into());
                warn!("no host can reach this one, since it has no relay ({why})");
                let _ = linked.wait_for(|relays| !relays.is_empty()).await.map(drop);
            }
        }
    }
}
