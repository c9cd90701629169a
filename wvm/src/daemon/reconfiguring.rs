//! Makes new settings while the daemon runs: at a reload, when the policies change, and when the host is given new labels.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use tracing::{error, info};
use wvm_fleet::{Credentials, clock};
use wvm_node::{Reconfiguration, Reconfigurations};
use wvm_types::Kind;

use super::{
    Daemon,
    settings::{Fixed, Settings, TAKES_A_RESTART},
};
use crate::{
    config::{HostFile, HostSources},
    policy,
};

const TRY_AGAIN: Duration = Duration::from_secs(15);

impl Daemon {
    /// The settings of this text and these credentials, with the policies that they allow. Any change of those is audited.
    pub async fn with_policies(&self, sources: Arc<HostSources>, credentials: Credentials) -> Result<Settings> {
        let deployments = self.node.deployments();
        let (signed, before) = (deployments.policy_signatures(), deployments.latest_policies()?);
        let judged = policy::judge(&sources, &credentials.signer.identity, &signed, &before)?;
        let settings = Settings::new(judged.file, sources, credentials, Some(&self.settings()))?;
        deployments.record_policies(judged.statuses, judged.latest).await?;
        Ok(settings)
    }

    pub async fn reload(&self, path: &Path) -> Result<()> {
        let _one_at_a_time = self.reconfiguring.lock().await;
        let sources = Arc::new(HostSources::read(path)?);
        let (file, old) = (sources.load(&[])?, self.settings());
        ensure!(file.name.as_ref() == Some(self.node.name()) && Fixed::of(&file) == old.fixed, TAKES_A_RESTART);
        let credentials = Settings::certify(&file, Some(&old))?;
        self.put_in_force(self.with_policies(sources, credentials).await?).await
    }

    pub async fn keep_reconfiguring(self: Arc<Self>, mut requests: Reconfigurations) {
        let mut has_failed = false;
        loop {
            let (change, answer) = tokio::select! {
                Some((change, answer)) = requests.recv() => (change, Some(answer)),
                () = tokio::time::sleep(TRY_AGAIN), if has_failed => (Reconfiguration::Policies, None),
                else => return,
            };
            let is_of_policies = matches!(change, Reconfiguration::Policies);
            let result = Box::pin(self.reconfigure(change)).await.map_err(|why| format!("{why:#}"));
            if let Err(why) = &result {
                error!("the earlier settings stay, since new ones cannot be made: {why}");
            }
            // A policy that is withdrawn and still in force must not go unnoticed.
            if is_of_policies && (has_failed || result.is_err()) {
                self.telemetry.note_reload(result.as_ref().err().map(String::as_str));
                has_failed = result.is_err();
            }
            if let Some(answer) = answer {
                // Whoever asked may have gone.
                let _ = answer.send(result);
            }
        }
    }

    async fn reconfigure(&self, change: Reconfiguration) -> Result<()> {
        let _one_at_a_time = self.reconfiguring.lock().await;
        let old = self.settings();
        let credentials = match change {
            Reconfiguration::Policies => old.credentials.clone(),
            Reconfiguration::Certificate(certificate) => take_certificate(&old, &certificate)?,
        };
        self.put_in_force(self.with_policies(old.sources.clone(), credentials).await?).await
    }
}

/// Keeps a later certificate of this host. Any member can send one, but only the fleet's authority can make it.
fn take_certificate(settings: &Settings, certificate: &[u8]) -> Result<Credentials> {
    let credentials = settings.credentials.renewed(certificate)?;
    let (old, new) = (&settings.credentials.signer.identity, &credentials.signer.identity);
    ensure!(new.is(Kind::Host) && new.name == old.name, "the certificate is that of {new}");
    ensure!(
        new.not_before >= old.not_before,
        "this host has a later certificate: check the clock of the host that enrols"
    );
    new.valid_at(clock::now())?;
    let file = settings.sources.load(&[])?;
    file.supersede_labels()?;
    credentials.save(&file.identity_dir())?;
    info!("took a certificate with the labels [{}]", HostFile::describe_labels(&new.labels));
    Ok(credentials)
}
