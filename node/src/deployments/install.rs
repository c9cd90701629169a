//! Takes deployments from operators and from other hosts. They are one collection of the replicated map.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::future::BoxFuture;
use serde_json::value::{RawValue, to_raw_value};
use tracing::{error, info, warn};
use wvm_gauges::Inventory;
use wvm_protocol::{
    Applied,
    peer::{self, Replica, Versions},
};
use wvm_store::Write;
use wvm_types::{Name, Signed, Span, Time, limits, text::printable, to_json};
use wvm_worklet::topics::{RecordChange, TopicRecord};
use wvm_worklet::{Reason, Refusal};

use super::{Deployed, Deployments};
use crate::{Reconfiguration, replication::Collection, runs::NotTaken, schemas::TABLE};

/// How long `wvm apply` waits for each host.
const PUSH: Duration = Duration::from_secs(10);

/// The topic that says when each part of a gauge was last taken out of it.
const DROPPED: &str = "dropped-parts";
const KEEP_DROPPED: Span = Span::days(400);

fn dropped_key(gauge: &Name, part: &str) -> String {
    format!("{gauge} {part} ")
}

impl Deployments {
    /// When a part was last taken out of its gauge, if it has been. All that it had done until then is forgotten.
    pub(crate) fn dropped_at(&self, gauge: &Name, part: &str) -> Result<Option<Time>> {
        let record = self.journal.read(|journal| journal.first_record(DROPPED, &dropped_key(gauge, part)))?;
        Ok(record.map(|(_, json)| serde_json::from_slice(&json)).transpose()?)
    }

    pub(super) fn list_schemas(&self) {
        self.bundles.list(self.schemas().into_iter().map(|it| it.listing).collect());
    }

    pub(super) fn list_switches(&self) {
        let mut all: Vec<_> = self
            .deployed
            .read()
            .values()
            .filter_map(|it| Some((it.version(), it.deployment.switch.clone()?)))
            .collect();
        all.sort_by_key(|(version, _)| *version);
        *self.switches.write() = all.into_iter().map(|(_, switch)| switch).collect();
    }

    /// Takes a gauge or a switch from an operator, and passes it to every host.
    pub async fn apply(self: Arc<Self>, signed: Signed) -> Result<Applied, NotTaken> {
        let deployed = Arc::new(Deployed::open(&self, signed)?);
        let name = deployed.deployment.name.clone();
        self.modules.require(deployed.modules.clone()).await?;
        if let Some(later) = self.install(deployed.clone(), true).await? {
            let why = format!("another word on this was issued at {later}, later than this by the operator's clock");
            return Err(Reason::Clock.because(why).into());
        }
        let answers = self.replicator.push(peer::PUSH_GAUGE.json(&deployed.signed), PUSH).await;
        let is_released = |host: &Name| self.members.get(host).is_some_and(|it| it.flags.incarnation.is_none());
        let mut pending: BTreeMap<Name, String> =
            answers.into_iter().filter_map(|(host, answer)| Some((host, answer.err()?))).collect();
        pending.retain(|host, _| !(deployed.is_new_kind() && is_released(host)));
        let matching = deployed.gauge.iter().flat_map(|gauge| self.members.matching(&gauge.on));
        let hosts =
            matching.map(|member| member.identity.name.clone()).filter(|host| !pending.contains_key(host)).collect();
        Ok(Applied { name, hosts, pending })
    }

    /// Takes a gauge from another host, with its modules. A bundle waits until it is needed, but on its keepers.
    pub async fn learn(self: Arc<Self>, signed: Signed, from: Name) -> Result<(), NotTaken> {
        let deployed = Deployed::open(&self, signed)?;
        let is_eager =
            deployed.deployment.schema.as_ref().is_none_or(|it| self.modules.keepers(it.digest).contains(&self.name));
        for digest in deployed.modules.iter().filter(|_| is_eager) {
            self.modules
                .fetch(*digest, std::slice::from_ref(&from))
                .await
                .map_err(|why| NotTaken::Busy(why.to_string()))?;
        }
        self.install(Arc::new(deployed), false).await.map(drop)
    }

    /// Stores and starts a gauge. If a later one of that name is here, gives when that was issued.
    async fn install(&self, new: Arc<Deployed>, is_first_hand: bool) -> Result<Option<Time>, NotTaken> {
        let _one_at_a_time = self.installing.lock().await;
        let (name, issued, now) = (new.deployment.name.clone(), new.deployment.issued, self.env.now());
        new.check_not_revoked(&self.trust).map_err(Refusal::from)?;
        if issued > now + limits::CLOCK_SKEW {
            return Err(Reason::Clock
                .because(format!("the clock of {} said {issued} and that of {} says {now}", new.signer, self.name))
                .into());
        }
        let sort = |it: &Deployed| {
            (
                it.gauge.is_some(),
                it.deployment.schema.is_some(),
                it.deployment.directive.is_some(),
                it.deployment.policy.is_some(),
                it.deployment.inventory.as_ref().and_then(Inventory::pool),
                it.deployment.switch.as_ref().map(|it| it.until.is_some()),
            )
        };
        let is_alike = |it: &Deployed| sort(it) == sort(&new);
        let goes_with_it = |it: &Deployed| {
            new.gauge.is_none()
                && it.deployment.issued <= issued
                && it.deployment.switch.as_ref().is_some_and(|it| it.gauge == name)
        };
        let (known, others, spent) = {
            let deployed = self.deployed.read();
            let (spent, others): (Vec<_>, Vec<_>) = deployed
                .iter()
                .filter(|(other, _)| **other != name)
                .partition(|(_, it)| it.deployment.is_spent(now) || goes_with_it(it));
            let spent: Vec<Name> = spent.into_iter().map(|(name, _)| name.clone()).collect();
            (
                deployed.get(&name).map(|known| known.version()),
                others.iter().filter(|(_, it)| is_alike(it)).count(),
                spent,
            )
        };
        if let Some(known) = known.filter(|known| *known >= new.version()) {
            return Ok((known > new.version()).then_some(known.0));
        }
        let (what, limit) = match (&new.gauge, &new.deployment.switch) {
            (Some(_), _) => ("gauge", limits::GAUGES),
            (_, Some(_)) => ("switch", limits::SWITCHES),
            _ if new.deployment.schema.is_some() => ("schema", limits::SCHEMAS),
            _ if new.deployment.directive.is_some() => ("decree", limits::DIRECTIVES),
            _ if new.deployment.policy.is_some() => ("policy", limits::POLICY_SIGNATURES),
            _ if new.deployment.inventory.as_ref().and_then(Inventory::pool).is_some() => ("folder", limits::FOLDERS),
            _ => ("removal", usize::MAX),
        };
        if others >= limit {
            return Err(Reason::TooLarge
                .because(format!("the fleet has no room for another {what}: its limit is {limit}"))
                .into());
        }
        let table = || Vec::from_iter(new.deployment.schema.as_ref().map(|_| TABLE.into()));
        let parts = new.gauge.as_ref().map_or_else(table, |gauge| gauge.parts());
        let mut dropped = self.get(&name).and_then(|it| Some(it.gauge.as_ref()?.parts())).unwrap_or_default();
        dropped.retain(|part| !parts.contains(part));
        let mut writes: Vec<Write> = spent.iter().cloned().map(Write::RemoveGauge).collect();
        writes.push(Write::SaveGauge { name: name.clone(), signed: new.signed.clone(), parts });
        writes.extend(dropped.into_iter().map(|part| {
            let (key, issued) = (dropped_key(&name, &part), new.deployment.issued);
            let record =
                TopicRecord { topic: DROPPED.into(), key, body: to_json(&issued), keep_until: issued + KEEP_DROPPED };
            Write::ChangeRecords(RecordChange::Put(record))
        }));
        self.journal.commit(writes).await?;
        let about =
            new.deployment.switch.as_ref().map(|it| &it.gauge).or(new.deployment.schema.as_ref().map(|it| &it.name));
        let about = about.or(new.deployment.policy.as_ref().map(|it| &it.name));
        info!(name = %about.unwrap_or(&name), by = %new.signer.name, "took a {what}");
        self.deployed.write().retain(|name, _| !spent.contains(name));
        self.deployed.write().insert(name.clone(), new.clone());
        if let Some(directive) = &new.deployment.directive {
            warn!(by = %new.signer.name, "decreed: {}", printable(&serde_json::json!(directive).to_string()));
            return Ok(Box::pin(self.enforce(directive, is_first_hand)).await.map(|()| None)?);
        }
        if new.deployment.policy.is_some() {
            self.reconfigurer.ask(Reconfiguration::Policies).await.map_err(NotTaken::Busy)?;
        }
        if new.is_new_kind() {
            return Ok(None);
        }
        if name.as_str().starts_with("wvm.schema.") {
            self.list_schemas();
            return Ok(None);
        }
        self.list_switches();
        Ok(self.graph.reconcile().await.map(|()| None)?)
    }
}

impl Collection for Deployments {
    fn name(&self) -> &'static str {
        Self::COLLECTION
    }

    fn versions(&self) -> Result<Versions> {
        let now = self.env.now();
        let deployed = self.deployed.read();
        let current = deployed.iter().filter(|(_, it)| !it.deployment.is_spent(now));
        Ok(current.map(|(name, it)| (name.to_string(), it.version())).collect())
    }

    fn document(&self, key: &str) -> Result<Option<Box<RawValue>>> {
        let deployed = key.parse().ok().and_then(|name| self.get(&name));
        Ok(deployed.map(|it| to_raw_value(&it.signed)).transpose()?)
    }

    fn take(self: Arc<Self>, replicas: Vec<Replica>, from: Name) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            for replica in replicas {
                if let Err(why) = self.clone().learn(serde_json::from_str(replica.document.get())?, from.clone()).await
                {
                    error!(%from, "cannot take a gauge: {why}");
                }
            }
            Ok(())
        })
    }
}
