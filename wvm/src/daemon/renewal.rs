//! Keeps this host's certificate in date, with no restart.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use tracing::{info, warn};
use wvm_fleet::RENEW_WITHIN;
use wvm_node::QUESTION;
use wvm_protocol::routes;
use wvm_types::Blob;

use super::{Daemon, settings::Settings};
use crate::config::identity_dir;

const LOOK_EVERY: Duration = Duration::from_secs(3600);

impl Daemon {
    pub async fn keep_certified(self: Arc<Self>) {
        let mut pause = Duration::from_millis(250);
        loop {
            let until = self.settings().credentials.signer.identity.not_after;
            pause = match self.node.env().now() + RENEW_WITHIN > until {
                true if let Err(why) = Box::pin(self.renew()).await => {
                    if pause > QUESTION {
                        warn!("this host's certificate ends at {until}, and cannot be renewed now: {why:#}");
                    }
                    LOOK_EVERY.min(2 * pause)
                }
                _ => LOOK_EVERY,
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn certificate(&self, settings: &Settings) -> Result<Blob> {
        if let Some(authority) = &settings.node.authority {
            return Ok(authority
                .renew(&settings.credentials.signer.identity, self.node.env().now())?
                .certificate
                .clone());
        }
        let mut answer = Err("no host that is up has `authority` in its file".to_owned());
        for host in self.node.members().table().all().iter().filter(|it| it.alive && it.flags.enrols) {
            if answer.is_err() {
                answer = self.node.peers().ask(&host.identity.name, routes::RENEW, QUESTION).await;
            }
        }
        Ok(answer.map_err(anyhow::Error::msg)?.certificate)
    }

    async fn renew(&self) -> Result<()> {
        let certificate = self.certificate(&self.settings()).await?;
        let _one_at_a_time = self.reconfiguring.lock().await;
        let settings = self.settings();
        let credentials = settings.credentials.renewed(&certificate).context("it was given a wrong certificate")?;
        credentials.save(&identity_dir(&settings.fixed.state_dir))?;
        info!("renewed this host's certificate until {}", credentials.signer.identity.not_after);
        self.put_in_force(settings.with_credentials(credentials)?).await
    }
}
