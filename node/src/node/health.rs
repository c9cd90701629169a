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
const RUNS_LISTED: usize = 20;

impl Node {
    /// Why it cannot take work, if it cannot.
    pub fn unready(&self) -> Option<String> {
        let me = self.settings().signer.identity.clone();
        let standing = me.valid_at(self.basics.env.now()).and(self.basics.trust.revocations.check(&me));
        let stopping = self.runs.is_stopping().then(|| "it is stopping".into());
        (self.basics.env.task_failure()).or(stopping).or(standing.err().map(|why| why.to_string())).or(self
            .basics
            .journal
            .fault()
            .map(|why| format!("its journal cannot be written: {why}")))
    }

    /// How many losses the journal has had lately.
    pub fn count_journal_losses(&self) -> Result<u32> {
        self.basics.journal.read(|journal| journal.count_losses(self.basics.env.now() - LOSS_SHOWN))
    }

    /// Verifies the runs in custody, of which a parked one may not be read for days, and gives the latest losses.
    async fn journal_losses(&self) -> Result<(u32, Vec<JournalLoss>)> {
        self.basics.journal.scan(|journal| journal.check_custodies()).await?;
        // If this fails, `unready` says so.
        drop(self.basics.journal.commit(Vec::new()).await);
        let losses =
            self.basics.journal.read(|journal| journal.losses(self.basics.env.now() - LOSS_SHOWN, LOSSES_LISTED))?;
        let losses = losses.into_iter().map(|loss| JournalLoss { at: loss.at, run: loss.run, reason: loss.reason });
        Ok((self.count_journal_losses()?, losses.collect()))
    }

    pub async fn health(&self) -> Health {
        let (settings, now) = (self.settings(), self.basics.env.now());
        let losses = self.journal_losses().await;
        let in_doubt = self.runs.census().map(|census| census.in_doubt);
        let failed_read = losses.as_ref().err().or(in_doubt.as_ref().err());
        let unready = self.unready().or(failed_read.map(|why| format!("{why:#}")));
        let in_doubt = in_doubt.unwrap_or_default();
        let (journal_loss_count, journal_losses) = losses.unwrap_or_default();
        let tried = self.basics.peers.sample(TRIED);
        let reach = async |host: &wvm_types::Name| {
            Some((host.clone(), self.basics.peers.connect_live(host).await.err()?.to_string()))
        };
        let cannot_reach = join_all(tried.iter().map(reach)).await.into_iter().flatten().collect();
        let mut health = Health {
            host: self.basics.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            now,
            unready,
            enrols: settings.authority.is_some(),
            refused_reload: None,
            idle_grants: Vec::new(),
            free_bytes: None,
            dropped_datagrams: Vec::new(),
            cannot_reach,
            one_way_callers: self.members.one_way_callers(),
            policies: self.deployments.policy_statuses(),
            journal_loss_count,
            journal_losses,
            copy: self.members.copies().latest(),
            in_doubt_count: in_doubt.len(),
            runs_in_doubt: in_doubt.into_iter().take(RUNS_LISTED).collect(),
        };
        self.basics.telemetry.complete_health(&mut health);
        health
    }
}
