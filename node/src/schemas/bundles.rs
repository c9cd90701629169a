//! The bundles that this host has compiled, and the lookups that have lately failed.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use futures_util::future::join_all;
use lru::LruCache;
use parking_lot::{Mutex, RwLock};
use tracing::info;
use wvm_schemas::{Bundle, Catalogue, Listing};
use wvm_types::{Digest, Span, Time, limits};

use super::Schemas;
use crate::replication::Collection;

const REMEMBER_FAILURE: Span = Span::minutes(1);
const FAILURES: NonZeroUsize = NonZeroUsize::new(1024).expect("not zero");
/// However many unknown names come, other hosts are asked no more often than this.
const ASK_AGAIN: Span = Span::seconds(1);
const ASKED: usize = 3;
const LOOKUP: Duration = Duration::from_secs(2);
const FETCH: Duration = Duration::from_secs(10);

pub struct BundleCache {
    catalogue: RwLock<Arc<Catalogue>>,
    compiled: Mutex<LruCache<Digest, Arc<Bundle>>>,
    /// By what was wanted: when, and why it failed.
    failures: Mutex<LruCache<String, (Time, String)>>,
    asked: Mutex<Time>,
}

impl Default for BundleCache {
    fn default() -> Self {
        let compiled = LruCache::sparse(const { NonZeroUsize::new(limits::BUNDLES_COMPILED).expect("not zero") });
        let (catalogue, asked) = Default::default();
        Self { catalogue, compiled: Mutex::new(compiled), failures: Mutex::new(LruCache::sparse(FAILURES)), asked }
    }
}

impl BundleCache {
    pub fn catalogue(&self) -> Arc<Catalogue> {
        self.catalogue.read().clone()
    }

    pub fn list(&self, listings: Vec<Arc<Listing>>) {
        self.compiled.lock().retain(|digest, _| listings.iter().any(|it| it.digest == *digest));
        *self.catalogue.write() = Arc::new(Catalogue::new(listings));
        self.forget_failures();
    }

    pub fn compiled(&self, digest: &Digest) -> Option<Arc<Bundle>> {
        self.compiled.lock().get(digest).cloned()
    }

    pub(super) fn failure(&self, wanted: &str, now: Time) -> Option<String> {
        let mut failures = self.failures.lock();
        failures.get(wanted).filter(|(then, _)| now < *then + REMEMBER_FAILURE).map(|(_, why)| why.clone())
    }

    pub(super) fn note_failure(&self, wanted: String, why: String, now: Time) {
        self.failures.lock().put(wanted, (now, why));
    }

    pub(super) fn forget_failures(&self) {
        self.failures.lock().clear();
    }
}

impl Schemas {
    /// Asks a few hosts for the listings that this one has missed.
    pub(super) async fn pull_listings(self: &Arc<Self>) {
        let now = self.env.steady();
        if now < *self.bundles.asked.lock() + ASK_AGAIN {
            return;
        }
        let some = self.peers.sample(ASKED);
        let listings: [Arc<dyn Collection>; 1] = [self.deployments.clone()];
        let _ =
            tokio::time::timeout(LOOKUP, join_all(some.iter().map(|host| self.replicator.pull(&listings, host)))).await;
        *self.bundles.asked.lock() = self.env.steady();
    }

    pub(super) async fn compile_bundle(&self, listing: Arc<Listing>) -> Result<(), String> {
        let keepers = self.modules.keepers(listing.digest);
        let fetch = async {
            if let Some(module) = listing.module {
                self.modules.fetch(module, &keepers).await?;
            }
            self.modules.fetch(listing.digest, &keepers).await
        };
        let bytes =
            tokio::time::timeout(FETCH, fetch).await.map_err(|_| format!("no host gave it within {FETCH:?}"))?;
        let bytes = bytes.map_err(|why| why.to_string())?;
        let bundle = tokio::task::spawn_blocking(move || Bundle::unpack(&listing, &bytes))
            .await
            .map_err(|why| why.to_string())??;
        info!(schema = %bundle.listing, "compiled a bundle");
        self.bundles.compiled.lock().put(bundle.listing.digest, Arc::new(bundle));
        Ok(())
    }
}
