//! The name tree. Every host has all the bindings and grows the whole tree for itself, so a lookup asks nobody.

mod bindings;
mod exports;
mod growth;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Instant,
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};
use tracing::error;
use wvm_fleet::{Bound, Found, Sort, Tree};
use wvm_types::{Level, Path, Query, Time};
use wvm_worklet::topics;

use super::Node;

pub use bindings::save_binding;
pub use growth::attributes;

#[derive(Default)]
pub struct Names {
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
    pub fn tree(&self) -> Arc<Tree> {
        self.tree.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Tree>> {
        self.tree.subscribe()
    }

    /// Has this host's exports brought in line with its file and its residents.
    pub fn review_exports(&self) {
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
}

impl Node {
    /// Grows the tree again as members come and go and leases end, and tells whoever follows a name.
    pub(super) async fn rebuild_names_on_change(self: Arc<Self>) {
        let (mut members, mut tree, mut drained) = (self.members.changes(), self.names.changes(), Vec::new());
        tree.mark_changed();
        loop {
            let lapses = self.names.effective.lock().lapses;
            let is_stale = tokio::select! {
                _ = tree.changed() => false,
                _ = members.changed() => true,
                () = self.env.sleep_until(lapses.unwrap_or_default()), if lapses.is_some() => true,
                () = self.names.leased.notified() => continue,
            };
            if is_stale {
                // In a large fleet that is changing, this takes no more than a fifth of the time.
                let start = Instant::now();
                self.refresh_names();
                tokio::time::sleep(4 * start.elapsed()).await;
            }
            let now: Vec<_> = self
                .members
                .all()
                .into_iter()
                .filter(|it| it.flags.draining)
                .map(|it| it.identity.name.clone())
                .collect();
            if std::mem::replace(&mut drained, now) != drained || !is_stale {
                let told = [self.gauges.follow_names().await, self.journal.touch(topics::NAMES).await];
                let touched = if self.is_draining() { self.journal.touch(topics::DRAIN).await } else { Ok(()) };
                told.into_iter().chain([touched]).filter_map(Result::err).for_each(|why| error!("{why:#}"));
            }
        }
    }
}
