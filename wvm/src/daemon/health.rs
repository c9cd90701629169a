//! How this host is, for `wvm doctor` and for `/readyz`.

use futures_util::future::join_all;
use rand::seq::IndexedRandom as _;
use wvm_fleet::clock;

use super::Node;
use crate::protocol::Health;

/// How many other hosts each one tries to reach.
const TRIED: usize = 16;

impl Node {
    /// Why it cannot take work, if it cannot.
    pub fn unready(&self) -> Option<String> {
        let me = self.settings().credentials.signer.identity.clone();
        let standing = me.valid_at(clock::now()).and(self.trust.revocations.check(&me));
        let stopping = self.stopping.is_cancelled().then(|| "it is stopping".into());
        stopping
            .or(standing.err().map(|why| why.to_string()))
            .or(self.journal.fault().map(|why| format!("its journal cannot be written: {why}")))
    }

    pub async fn health(&self) -> Health {
        let (settings, now) = (self.settings(), clock::now());
        let tried: Vec<_> = self.live_others().sample(&mut rand::rng(), TRIED).cloned().collect();
        let reach = async |host: &wvm_types::Name| Some((host.clone(), self.live_link(host).await.err()?.to_string()));
        let cannot_reach = join_all(tried.iter().map(reach)).await.into_iter().flatten().collect();
        let disk = rustix::fs::statvfs(&settings.fixed.state_dir).ok();
        Health {
            host: self.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            now,
            unready: self.unready(),
            enrols: settings.authority.is_some(),
            refused_reload: self.refused_reload.read().clone(),
            idle_grants: settings.idle_grants.clone(),
            free_bytes: disk.map(|it| it.f_bavail * it.f_frsize),
            cannot_reach,
            dropped_datagrams: self.schemas.dropped_datagrams.read(),
        }
    }
}
