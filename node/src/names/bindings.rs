//! Signs, verifies and keeps the bindings. They are one collection of the replicated map.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use futures_util::future::BoxFuture;
use serde_json::value::{RawValue, to_raw_value};
use tracing::warn;
use wvm_fleet::{Author, Binding, Bound, HostBinding, Meaning};
use wvm_gauges::Alias;
use wvm_protocol::{
    Spread,
    peer::{self, Replica, Version, Versions},
};
use wvm_store::Write;
use wvm_types::{Capability, Name, Path, Signed, Span, Time, limits};
use wvm_worklet::Reason;

use super::Names;
use crate::{
    QUESTION,
    replication::{Collection, DOCUMENTS_AT_ONCE},
    runs::NotTaken,
};

pub fn save_binding(bound: &Bound) -> Write {
    Write::SaveBinding { key: bound.key(), signed: bound.signed.clone() }
}

fn no_room() -> String {
    format!("the fleet takes {} bindings, and {} from one signer", limits::BINDINGS, limits::BINDINGS_SIGNED)
}

impl Names {
    /// This signer's, which are next to each other.
    pub(super) fn signed_by(&self, signer: &Name) -> Vec<Arc<Bound>> {
        self.bindings_by_key
            .read()
            .range(format!("{signer} ")..format!("{signer}!"))
            .map(|(_, it)| it.clone())
            .collect()
    }

    /// Refuses a new name to a gauge of this host, which has `pending` others on their way, if there is no room.
    pub(crate) fn check_room(&self, pending: usize, name: &Path) -> Result<(), String> {
        let count = self.bindings_by_key.read().len() + pending;
        let is_full = count >= limits::BINDINGS
            || count >= limits::BINDINGS_SIGNED
                && self.signed_by(&self.name).len() + pending >= limits::BINDINGS_SIGNED;
        if is_full && !self.effective.lock().aliases.contains_key(name) { Err(no_room()) } else { Ok(()) }
    }

    fn keep(&self, bindings: &[Arc<Bound>]) {
        let mut bindings_by_key = self.bindings_by_key.write();
        for bound in bindings {
            let known = bindings_by_key.entry(bound.key()).or_insert(bound.clone());
            *known = if known.binding.at < bound.binding.at { bound.clone() } else { known.clone() };
        }
    }

    /// It is dated after the one that it replaces, whatever the clocks say.
    pub(super) fn sign_binding(
        &self,
        (name, author): (Path, Author),
        meaning: Option<Meaning>,
        (lasts, after): (Option<Span>, Option<Time>),
    ) -> Arc<Bound> {
        let (signer, mut binding) =
            (&self.settings.get().signer, Binding { name, at: self.env.now(), until: None, author, meaning });
        let own =
            self.bindings_by_key.read().get(&binding.author.key(&self.name, &binding.name)).map(|it| it.binding.at);
        binding.at = own.max(after).map_or(binding.at, |after| binding.at.max(after + Span::millis(1)));
        binding.until = lasts.map(|lasts| binding.at + lasts);
        Arc::new(Bound { signed: signer.sign(&HostBinding(binding.clone())), binding, signer: signer.identity.clone() })
    }

    /// Signs a gauge's alias, unless the name is bound so already and has half of its lease left.
    pub(crate) fn sign_alias(&self, gauge: Name, Alias { name, to, lasts }: Alias) -> Option<Arc<Bound>> {
        let (effective, meaning) = (self.effective.lock().aliases.get(&name).cloned(), Some(Meaning::Alias(to)));
        let is_fresh = |until: Option<Time>| {
            until.zip(lasts).map_or(until.is_none() && lasts.is_none(), |(until, lasts)| {
                2 * until.since(self.env.now()).as_millis() > lasts.as_millis()
            })
        };
        let is_so = effective.as_ref().is_some_and(|it| it.binding.meaning == meaning && is_fresh(it.binding.until));
        (!is_so).then(|| {
            self.sign_binding((name, Author::Gauge(gauge)), meaning, (lasts, effective.map(|it| it.binding.at)))
        })
    }

    /// Puts this host's own bindings, which are committed, in its tree and on their way.
    pub(crate) fn publish(self: &Arc<Self>, bindings: Vec<Arc<Bound>>) {
        if !bindings.is_empty() {
            self.keep(&bindings);
            self.refresh();
            let names = self.clone();
            self.env.spawn("spreading bindings", async move { names.push(&bindings).await });
        }
    }

    async fn push(&self, bindings: &[Arc<Bound>]) -> BTreeMap<Name, String> {
        let mut pending = BTreeMap::new();
        for some in bindings.chunks(DOCUMENTS_AT_ONCE) {
            let signed = some.iter().map(|bound| bound.signed.clone()).collect();
            for (host, denial) in self.replicator.push(peer::PUSH_BINDINGS.json(&signed), QUESTION).await {
                pending.extend(
                    denial
                        .unwrap_or_else(|why| Some(format!("it will hear of this when it can: {why}")))
                        .map(|why| (host, why)),
                );
            }
        }
        pending
    }

    /// Takes an operator's bindings, and passes them to every host.
    pub async fn bind(self: Arc<Self>, signed: Vec<Signed>) -> Result<Spread, NotTaken> {
        let bindings =
            self.open_bindings(signed).collect::<Result<Vec<_>, _>>().map_err(|why| Reason::Malformed.because(why))?;
        if let Some(why) = self.denial(&bindings) {
            return Err(Reason::Unauthorized.because(why).into());
        }
        for Bound { binding, .. } in bindings.iter().map(|it| &**it) {
            let why = match self.effective.lock().aliases.get(&binding.name).map(|it| &it.binding) {
                Some(later) if later.at > binding.at => Reason::Clock.because(format!(
                    "{} was bound at {}, later than this by the operator's clock",
                    binding.name, later.at
                )),
                effective if binding.meaning.is_some() || effective.is_some_and(|it| it.meaning.is_some()) => continue,
                _ => Reason::Malformed.because(format!(
                    "{} is no alias. An export goes with its resident, or from its host's file",
                    binding.name
                )),
            };
            return Err(why.into());
        }
        self.adopt(bindings.clone()).await?;
        Ok(Spread { pending: self.push(&bindings).await })
    }

    /// Takes bindings from another host. Gives why this host will not heed an operator's, if it will not.
    pub async fn learn(&self, signed: Vec<Signed>) -> Result<Option<String>, NotTaken> {
        let bindings: Vec<_> = self
            .open_bindings(signed)
            .filter_map(|it| it.inspect_err(|why| warn!("refused a binding: {why}")).ok())
            .collect();
        let denial = self.denial(&bindings);
        self.adopt(bindings).await.map(|()| denial)
    }

    fn open_bindings(&self, signed: Vec<Signed>) -> impl Iterator<Item = Result<Arc<Bound>, String>> {
        signed.into_iter().map(|signed| match (Bound::open(signed, &self.trust)?, self.env.now()) {
            (it, now) if it.binding.at > now + limits::CLOCK_SKEW => {
                Err(format!("the clock of {} said {} and that of {} says {now}", it.signer, it.binding.at, self.name))
            }
            (it, _) => Ok(Arc::new(it)),
        })
    }

    fn denial(&self, bindings: &[Arc<Bound>]) -> Option<String> {
        let permits = |it: &Arc<Bound>| {
            self.settings.get().machine.permits(&it.signer, &Capability::on_name(("names", "bind"), &it.binding.name))
        };
        bindings
            .iter()
            .filter(|it| it.binding.author == Author::Operator)
            .try_for_each(permits)
            .err()
            .map(|why| why.to_string())
    }

    async fn adopt(&self, mut bindings: Vec<Arc<Bound>>) -> Result<(), NotTaken> {
        if self.bindings_by_key.read().len() + bindings.len() > limits::BINDINGS_SIGNED {
            self.forget_spent().await?;
        }
        let (_one_at_a_time, now) = (self.installing.lock().await, self.env.now());
        let known = |it: &Bound| self.bindings_by_key.read().get(&it.key()).map(|known| known.binding.at);
        bindings.retain(|it| !it.binding.is_spent(now) && known(it).is_none_or(|known| known < it.binding.at));
        let (mut total, mut signed, mut is_full) = (self.bindings_by_key.read().len(), BTreeMap::new(), false);
        bindings.retain(|it| {
            let count = signed.entry(it.signer.name.clone()).or_insert_with(|| self.signed_by(&it.signer.name).len());
            let is_new = known(it).is_none();
            let fits = !is_new || total < limits::BINDINGS && *count < limits::BINDINGS_SIGNED;
            (total, *count, is_full) =
                (total + usize::from(is_new && fits), *count + usize::from(is_new && fits), is_full || !fits);
            fits
        });
        if !bindings.is_empty() {
            bindings.sort_by_key(|it| it.binding.at);
            self.journal.commit(bindings.iter().map(|bound| save_binding(bound)).collect()).await?;
            self.keep(&bindings);
            self.refresh();
        }
        if is_full { Err(Reason::TooLarge.because(no_room()).into()) } else { Ok(()) }
    }

    pub(super) async fn forget_spent(&self) -> Result<()> {
        let (_one_at_a_time, now) = (self.installing.lock().await, self.env.now());
        let spent: Vec<String> =
            self.bindings_by_key.write().extract_if(.., |_, it| it.binding.is_spent(now)).map(|(key, _)| key).collect();
        if spent.is_empty() {
            Ok(())
        } else {
            self.journal.commit(spent.into_iter().map(Write::RemoveBinding).collect()).await.map(drop)
        }
    }
}

impl Collection for Names {
    fn name(&self) -> &'static str {
        Self::COLLECTION
    }

    fn versions(&self) -> Result<Versions> {
        let now = self.env.now();
        let bindings = self.bindings_by_key.read();
        let current = bindings.iter().filter(|(_, it)| !it.binding.is_spent(now));
        Ok(current.map(|(key, it)| (key.clone(), Version(it.binding.at, None))).collect())
    }

    fn document(&self, key: &str) -> Result<Option<Box<RawValue>>> {
        Ok(self.bindings_by_key.read().get(key).map(|it| to_raw_value(&it.signed)).transpose()?)
    }

    fn take(self: Arc<Self>, replicas: Vec<Replica>, _from: Name) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let signed = replicas.iter().map(|replica| serde_json::from_str(replica.document.get()));
            self.learn(signed.collect::<Result<_, _>>()?).await?;
            Ok(())
        })
    }
}
