//! How busy hosts are, for a step that prefers the least loaded.

use std::time::Duration;

use futures_util::future::join_all;
use wvm_protocol::peer;
use wvm_types::Name;

use super::RunManager;

/// A host that takes longer than this to say is the last choice.
const PATIENCE: Duration = Duration::from_millis(500);

impl RunManager {
    /// The load average lags, so the junctions that are running count too. It is for each processor.
    pub fn load(&self) -> f64 {
        let facts = self.settings.get().machine.facts();
        let busy = facts["load1"].as_f64().unwrap_or_default() + self.junction_slots.taken() as f64;
        (100.0 * busy / facts["cpus"].as_f64().unwrap_or_default().max(1.0)).round() / 100.0
    }

    pub(super) async fn survey(&self, hosts: Vec<Name>) -> Vec<(Name, f64)> {
        let ask = async |host: Name| {
            if host == self.name {
                return Some((host, self.load()));
            }
            let answer = tokio::time::timeout(PATIENCE, self.peers.ask(&host, peer::LOAD, PATIENCE)).await;
            Some((host, answer.ok()?.ok()?))
        };
        join_all(hosts.into_iter().map(ask)).await.into_iter().flatten().collect()
    }
}
