//! Freezes and revocations. They spread as gauges do, and this is what each host then does about them.

use anyhow::Result;
use wvm_gauges::Directive;
use wvm_protocol::IssuedDirective;
use wvm_store::Write;
use wvm_types::Name;
use wvm_worklet::topics::MAINTENANCE;

use super::Deployments;
use crate::retry_forever;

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

    /// Applies the stored freezes and revocations. It gives the names of the documents whose signers are now revoked.
    pub(super) fn apply_directives(&self) -> Vec<Name> {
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
            .map(|it| it.0)
            .collect();
        self.list_switches();
        self.list_schemas();
        void
    }

    pub(super) async fn enforce(&self, directive: &Directive) -> Result<()> {
        let void = self.apply_directives();
        let is_revocation = matches!(directive, Directive::Revoke { .. });
        if is_revocation {
            self.revoked.send_replace(());
        }
        // Runs are not kept by who signed or launched them, so after a revocation each must look for itself.
        let wake = || if is_revocation { Write::WakeAll } else { Write::Touch(MAINTENANCE.into()) };
        // The directive is in force and is not taken a second time, so nothing else would wake the runs that it frees.
        retry_forever(|| self.journal.commit(void.iter().cloned().map(Write::RemoveGauge).chain([wake()]).collect()))
            .await;
        if is_revocation { self.graph.reconcile().await } else { Ok(()) }
    }
}
