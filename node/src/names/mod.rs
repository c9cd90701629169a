//! The name tree. Every host has all the bindings and grows the whole tree for itself, so a lookup asks nobody.

mod bindings;
mod exports;
mod growth;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};
use tracing::error;
use wvm_fleet::{Bound, Found, Sort, Tree};
use wvm_types::{Level, Name, Path, Query, Time, Trust};
use wvm_worklet::topics;

use crate::{Basics, CurrentSettings, Deployments, Env, Journal, Members, gauges::GraphQueue, replication::Replicator};

pub(crate) use bindings::save_binding;
pub(crate) use growth::attributes;

pub struct Names {
    env: Arc<Env>,
    /// This host.
    name: Name,
    trust: Arc<Trust>,
    settings: CurrentSettings,
    journal: Arc<Journal>,
    replicator: Arc<Replicator>,
    graph: GraphQueue,
    members: Arc<Members>,
    deployments: Arc<Deployments>,
    /// By their keys, whether this host's grants allow them or not.
    bindings_by_key: RwLock<BTreeMap<String, Arc<Bound>>>,
    installing: tokio::sync::Mutex<()>,
    tree: watch::Sender<Arc<Tree>>,
    /// Held while the tree is grown.
    effective: Mutex<Effective>,
    exports: Notify,
    /// Notified when the earliest end of a lease changes, so that the rebuilding task resets its timer.
    leased: Notify,
}

#[derive(Default)]
struct Effective {
    /// The binding that counts for each alias.
    aliases: HashMap<Path, Arc<Bound>>,
    /// When the first lease ends.
    lapses: Option<Time>,
}

impl Names {
    pub(crate) const COLLECTION: &str = "bindings";

    /// Reads the stored bindings back. The tree is empty until [`Names::start`].
    pub(crate) fn open(basics: &Basics, members: Arc<Members>, deployments: Arc<Deployments>) -> Result<Arc<Self>> {
        let mut bindings_by_key = BTreeMap::new();
        for signed in basics.journal.read(|journal| journal.bindings())? {
            match Bound::open(signed, &basics.trust) {
                Ok(bound) => drop(bindings_by_key.insert(bound.key(), Arc::new(bound))),
                Err(why) => error!("a binding in the journal cannot be used: {why}"),
            }
        }
        Ok(Arc::new(Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            trust: basics.trust.clone(),
            settings: basics.settings.clone(),
            journal: basics.journal.clone(),
            replicator: basics.replicator.clone(),
            graph: basics.graph.clone(),
            bindings_by_key: RwLock::new(bindings_by_key),
            installing: Default::default(),
            tree: watch::Sender::default(),
            effective: Mutex::default(),
            exports: Notify::new(),
            leased: Notify::new(),
            members,
            deployments,
        }))
    }

    /// Grows the tree, and from now on keeps it and this host's exports current.
    pub(crate) fn start(self: &Arc<Self>) {
        self.refresh();
        self.env.spawn_service("the name tree", self.clone().rebuild_on_change());
        self.env.spawn_service("renewing exports", self.clone().renew_exports());
    }

    pub fn tree(&self) -> Arc<Tree> {
        self.tree.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Tree>> {
        self.tree.subscribe()
    }

    /// Has this host's exports brought in line with its file and its residents.
    pub(crate) fn review_exports(&self) {
        self.exports.notify_one();
    }

    /// What a query finds that is still there. One name that is no wildcard also gives all that is directly beneath it.
    pub fn list(&self, query: &Query) -> Result<Vec<Found>, String> {
        let tree = self.tree();
        let mut found = tree.find(query)?;
        if query.stem().0.len() == query.0.len() {
            found.retain(|it| it.entry.kind != Sort::Directory);
            found.extend(
                tree.find(&Query([&query.0[..], &[Level::One(None, Vec::new())]].concat())).unwrap_or_default(),
            );
        }
        found.retain(|it| !it.is_gone());
        Ok(found)
    }

    /// Grows the tree again as members come and go and leases end, and tells whoever follows a name.
    async fn rebuild_on_change(self: Arc<Self>) {
        let (mut members, mut tree, mut drained) = (self.members.table().changes(), self.changes(), Vec::new());
        tree.mark_changed();
        loop {
            let lapses = self.effective.lock().lapses;
            let is_stale = tokio::select! {
                biased;
                _ = tree.changed() => false,
                _ = members.changed() => true,
                () = self.env.sleep_until(lapses.unwrap_or_default()), if lapses.is_some() => true,
                () = self.leased.notified() => continue,
            };
            if is_stale {
                // In a large fleet that is changing, this takes no more than a fifth of the time.
                let start = self.env.steady();
                self.refresh();
                tokio::time::sleep(4 * self.env.steady().since(start).duration()).await;
            }
            let now: Vec<_> = self
                .members
                .table()
                .all()
                .into_iter()
                .filter(|it| it.flags.draining)
                .map(|it| it.identity.name.clone())
                .collect();
            if std::mem::replace(&mut drained, now) != drained || !is_stale {
                let told = [self.graph.follow_names().await, self.journal.touch(topics::NAMES).await];
                let touched = if self.members.is_draining() { self.journal.touch(topics::DRAIN).await } else { Ok(()) };
                told.into_iter().chain([touched]).filter_map(Result::err).for_each(|why| error!("{why:#}"));
            }
        }
    }
}
