//! Freezes and revocations. They spread as gauges do, and this is what each host then does about them.

use std::sync::Arc;

use anyhow::Result;
use wvm_gauges::Directive;
use wvm_protocol::IssuedDirective;
use wvm_store::Write;
use wvm_types::{Kind, Name};
use wvm_worklet::topics::MAINTENANCE;

use super::{Deployed, Deployments};
use crate::{Reconfiguration, incidents::gauge_stopped, retry_forever};

impl Deployments {
    /// The directives that are in force, the earliest first.
    pub fn directives(&self) -> Vec<IssuedDirective> {
        let deployed = self.deployed.read();
        let all = deployed.values().filter_map(|it| {
            let directive = it.deployment.directive.clone().filter(|it| !matches!(it, Directive::Thaw { .. }))?;
            Some(IssuedDirective { directive, by: it.signer.name.clone(), at: it.deployment.issued })
        });
        let mut all: Vec<IssuedDirective> = all.collect();
        all.sort_by_key(|it| it.at);
        all
    }

    /// The freeze that this host is under, in words.
    pub fn freeze(&self) -> Option<String> {
        self.freeze.read().clone()
    }

    pub(crate) fn has_revoked_host(&self, host: &Name) -> bool {
        self.get(&Directive::Revoke { kind: Kind::Host, name: host.clone() }.name()).is_some()
    }

    /// Applies the stored freezes and revocations. It gives the documents whose signers are now revoked.
    pub(super) fn apply_directives(&self) -> Vec<Arc<Deployed>> {
        let mut freeze = None;
        for IssuedDirective { directive, by, at } in self.directives() {
            match directive {
                Directive::Revoke { kind, name } => self.trust.revocations.add(kind, name, at),
                Directive::Freeze { host, reason } if host.as_ref().is_none_or(|host| *host == self.name) => {
                    let (whose, why) =
                        (host.map_or("the fleet".into(), |it| it.to_string()), reason.map(|it| format!(": {it}")));
                    freeze = Some(format!("{by}'s freeze of {whose}{}", why.unwrap_or_default()));
                }
                _ => {}
            }
        }
        *self.freeze.write() = freeze;
        self.members.drop_revoked();
        self.transport.drop_revoked();
        let void = self
            .deployed
            .write()
            .extract_if(.., |_, it| it.check_not_revoked(&self.trust).is_err())
            .map(|(_, deployed)| deployed)
            .collect();
        self.list_switches();
        self.list_schemas();
        void
    }

    /// `is_first_hand` says that the operator gave the directive to this host, which then opens any incidents that it causes.
    pub(super) async fn enforce(&self, directive: &Directive, is_first_hand: bool) -> Result<()> {
        let void = self.apply_directives();
        let is_revocation = matches!(directive, Directive::Revoke { .. });
        if is_revocation {
            self.revoked.send_replace(());
        }
        // Runs are not kept by who signed or launched them, so after a revocation each must look for itself.
        let wake = || if is_revocation { Write::WakeAll } else { Write::Touch(MAINTENANCE.into()) };
        // The directive is in force and is not taken a second time, so nothing else would wake the runs that it frees.
        let removals = || void.iter().map(|it| Write::RemoveGauge(it.deployment.name.clone()));
        let stopped = |it: &Arc<Deployed>| {
            gauge_stopped(it, &format!("{}, who applied it, has been revoked", it.signer.name), self.env.now())
        };
        // The gauge is forgotten with this commit, so no host could notice its end later.
        let notes = || self.inbox.write(void.iter().filter(|it| is_first_hand && it.gauge.is_some()).map(stopped));
        retry_forever(|| self.journal.commit(removals().chain([wake()]).chain(notes()).collect())).await;
        let reconciled = if is_revocation { self.graph.reconcile().await } else { Ok(()) };
        if void.iter().any(|it| it.deployment.policy.is_some()) {
            self.reconfigurer.ask(Reconfiguration::Policies).await.map_err(anyhow::Error::msg)?;
        }
        reconciled
    }
}
