//! Keeps this host's leases in line with its file and its residents, and ends the aliases of gauges that have gone.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use tracing::error;
use wvm_fleet::{Author, Binding, Meaning};
use wvm_store::Reader;
use wvm_types::{Path, Span};
use wvm_worklet::{Run, custody::Moved, topics};

use super::{Names, save_binding};
use crate::PAUSE_AFTER_FAULT;

const REVIEW_EVERY: Duration = Duration::from_secs(600);
/// A lease with less than this left is renewed.
const RENEW_WITHIN: Span = Span::minutes(30);

type Wanted = ((Path, Author), Option<Meaning>);

/// What becomes of the export of one that is no longer here. If it has moved, its name leads on at once.
fn successor(journal: Reader<'_>, Binding { name, author, meaning, .. }: Binding) -> Result<Wanted> {
    let (Author::Resident { id, moves, operator }, Some(Meaning::Export { attributes, .. })) =
        (author.clone(), meaning)
    else {
        return Ok(((name, author), None));
    };
    let moved = journal.first_record(&topics::resident(id), &topics::moved(moves))?;
    Ok(match moved.map(|(_, json)| serde_json::from_slice(&json)).transpose()? {
        Some(Moved { host, moves }) => {
            ((name, Author::Resident { id, moves, operator }), Some(Meaning::Export { host, attributes }))
        }
        None => ((name, author), None),
    })
}

impl Names {
    /// A resident starts afresh after each long wait, and has its lease already then.
    pub(crate) fn see_to_export(&self, run: &Run, moves: u32) {
        let (Some(id), Some((name, _))) = (run.resident(), run.export()) else { return };
        let author = Author::Resident { id, moves, operator: run.signer.certificate.clone() };
        if self.bindings_by_key.read().get(&author.key(&self.name, name)).is_none_or(|it| it.binding.author != author) {
            self.review_exports();
        }
    }

    pub(super) async fn renew_exports(self: Arc<Self>) {
        loop {
            let result = self.review().await.inspect_err(|why| error!("{why:#}"));
            drop(
                tokio::time::timeout(
                    if result.is_ok() { REVIEW_EVERY } else { PAUSE_AFTER_FAULT },
                    self.exports.notified(),
                )
                .await,
            );
        }
    }

    async fn review(self: &Arc<Self>) -> Result<()> {
        self.forget_spent().await?;
        let (now, export) =
            (self.env.now(), |attributes| Some(Meaning::Export { host: self.name.clone(), attributes }));
        let services = self.settings.get().exports.clone().into_iter().filter(|_| !self.members.is_draining());
        let mut wanted: Vec<Wanted> =
            services.map(|(name, attributes)| ((name, Author::Host), export(attributes))).collect();
        for (id, moves, profile) in self.journal.scan(|journal| journal.exporters()).await? {
            wanted.extend(profile.export.map(|(name, attributes, operator)| {
                ((name, Author::Resident { id, moves, operator }), export(attributes))
            }));
        }
        let is_own = |it: &Binding| matches!(&it.meaning, Some(Meaning::Export { host, .. }) if *host == self.name);
        let own = self.signed_by(&self.name).into_iter().filter(|it| is_own(&it.binding));
        let mut own: BTreeMap<String, Binding> = own.map(|it| (it.key(), it.binding.clone())).collect();
        wanted.retain(|((name, author), meaning)| {
            own.remove(&author.key(&self.name, name))
                .is_none_or(|it| (&it.author, &it.meaning) != (author, meaning) || it.until < Some(now + RENEW_WITHIN))
        });
        wanted.extend(
            self.journal
                .scan(move |journal| own.into_values().map(|gone| successor(journal, gone)).collect::<Result<Vec<_>>>())
                .await?,
        );
        let mut signed: Vec<_> = wanted
            .into_iter()
            .map(|(whose, meaning)| self.sign_binding(whose, meaning, (Some(Binding::LEASE), None)))
            .collect();
        let gauges = self.deployments.gauges();
        for Binding { name, author, meaning, .. } in self.signed_by(&self.name).iter().map(|it| &it.binding) {
            let is_orphaned =
                matches!(author, Author::Gauge(its) if gauges.iter().all(|(gauge, _)| gauge.name != *its));
            signed.extend(
                (is_orphaned && meaning.is_some())
                    .then(|| self.sign_binding((name.clone(), author.clone()), None, (None, None))),
            );
        }
        if !signed.is_empty() {
            self.journal.commit(signed.iter().map(|bound| save_binding(bound)).collect()).await?;
            self.publish(signed);
        }
        Ok(())
    }
}
