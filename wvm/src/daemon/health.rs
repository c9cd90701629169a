//! How this host is, for `wvm doctor` and for `/readyz`.

use anyhow::Result;
use futures_util::future::join_all;
use wvm_protocol::{Health, JournalLoss};
use wvm_types::Span;

use super::Node;

/// How many other hosts each one tries to reach.
const TRIED: usize = 16;
/// How long a loss of the journal stays a finding, and how many are listed one by one.
const LOSS_SHOWN: Span = Span::days(7);
const LOSSES_LISTED: usize = 20;

impl Node {
    /// Why it cannot take work, if it cannot.
    pub fn unready(&self) -> Option<String> {
        let me = self.settings().credentials.signer.identity.clone();
        let standing = me.valid_at(self.env.now()).and(self.trust.revocations.check(&me));
        let stopping = self.runs.is_stopping().then(|| "it is stopping".into());
        (self.env.task_failure())
            .or(stopping)
            .or(standing.err().map(|why| why.to_string()))
            .or(self.journal.fault().map(|why| format!("its journal cannot be written: {why}")))
    }

    /// How many losses the journal has had lately.
    pub fn count_journal_losses(&self) -> Result<u32> {
        self.journal.read(|journal| journal.count_losses(self.env.now() - LOSS_SHOWN))
    }

    /// Verifies the runs in custody, of which a parked one may not be read for days, and gives the latest losses.
    async fn journal_losses(&self) -> Result<(u32, Vec<JournalLoss>)> {
        self.journal.scan(|journal| journal.check_custodies()).await?;
        // If this fails, `unready` says so.
        drop(self.journal.commit(Vec::new()).await);
        let losses = self.journal.read(|journal| journal.losses(self.env.now() - LOSS_SHOWN, LOSSES_LISTED))?;
        let losses = losses.into_iter().map(|loss| JournalLoss { at: loss.at, run: loss.run, reason: loss.reason });
        Ok((self.count_journal_losses()?, losses.collect()))
    }

    pub async fn health(&self) -> Health {
        let (settings, now) = (self.settings(), self.env.now());
        let losses = self.journal_losses().await;
        let unready = self.unready().or(losses.as_ref().err().map(|why| format!("{why:#}")));
        let (journal_loss_count, journal_losses) = losses.unwrap_or_default();
        let tried = self.peers.sample(TRIED);
        let reach =
            async |host: &wvm_types::Name| Some((host.clone(), self.peers.connect_live(host).await.err()?.to_string()));
        let cannot_reach = join_all(tried.iter().map(reach)).await.into_iter().flatten().collect();
        let disk = rustix::fs::statvfs(&settings.fixed.state_dir).ok();
        Health {
            host: self.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            now,
            unready,
            enrols: settings.authority.is_some(),
            refused_reload: self.refused_reload.read().clone(),
            idle_grants: settings.idle_grants.clone(),
            free_bytes: disk.map(|it| it.f_bavail * it.f_frsize),
            cannot_reach,
            dropped_datagrams: self.schemas.dropped_datagrams.read(self.env.now()),
            journal_loss_count,
            journal_losses,
        }
    }
}
