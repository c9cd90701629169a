//! Forgets each ephemeral host once it has been down for its time. Every host counts that time for itself.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tracing::{error, info};
use wvm_fleet::Membership;
use wvm_store::Write;
use wvm_types::Name;

use crate::{Basics, Journal};

/// How long the name of a host that has been forgotten is kept, for closing its incidents.
const NAME_KEPT: Duration = Duration::from_secs(3600);

pub(crate) struct Ephemerals {
    table: Arc<Membership>,
    journal: Arc<Journal>,
    forgotten: Mutex<BTreeMap<Name, Instant>>,
}

impl Ephemerals {
    pub fn new(basics: &Basics) -> Arc<Self> {
        Arc::new(Self { table: basics.members.clone(), journal: basics.journal.clone(), forgotten: Mutex::default() })
    }

    /// How long ago a host was forgotten, if that was lately and it has not come back.
    pub fn forgotten_for(&self, host: &Name) -> Option<Duration> {
        self.forgotten.lock().get(host).filter(|_| self.table.get(host).is_none()).map(Instant::elapsed)
    }

    pub async fn keep_forgetting(self: Arc<Self>) {
        let mut changes = self.table.changes();
        let mut due = BTreeMap::<Name, Instant>::new();
        loop {
            let down = self.table.all().into_iter().filter(|member| !member.alive);
            let down = down.filter_map(|member| Some((member.identity.name.clone(), member.identity.ephemeral?)));
            let time_for = |(name, span): (Name, wvm_types::Span)| {
                let time = due.get(&name).copied().unwrap_or_else(|| Instant::now() + span.duration());
                (name, time)
            };
            due = down.map(time_for).collect();
            for (host, _) in due.extract_if(.., |_, time| *time <= Instant::now()).collect::<Vec<_>>() {
                self.forget(host).await;
            }
            match due.values().min() {
                Some(next) => drop(timeout(*next - Instant::now(), changes.changed()).await),
                None => drop(changes.changed().await),
            }
        }
    }

    async fn forget(&self, host: Name) {
        info!(%host, "forgot an ephemeral member, which has been down for its time");
        self.forgotten.lock().retain(|_, since| since.elapsed() < NAME_KEPT);
        self.forgotten.lock().insert(host.clone(), Instant::now());
        self.table.forget(&host);
        if let Err(why) = self.journal.commit(vec![Write::ForgetMember(host)]).await {
            error!("{why:#}");
        }
    }
}
