//! What operators deploy to the whole fleet: gauges, their switches, listings of schemas, policies and directives.

mod deployed;
mod directives;
mod install;
mod policies;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::watch;
use tracing::error;
use wvm_fleet::Membership;
use wvm_gauges::{Gauge, Switch};
use wvm_protocol::{PolicyStatus, Published};
use wvm_types::{Identity, Name, Signed, Trust, limits};
use wvm_worklet::{Reason, Refusal, Run, Verifier};

use crate::{
    Basics, Env, Journal, Modules, Reconfigurer, Transport, gauges::GraphQueue, incidents::Inbox,
    replication::Replicator, schemas::BundleCache,
};

pub(crate) use deployed::Deployed;
pub use policies::LatestPolicy;

pub struct Deployments {
    env: Arc<Env>,
    /// This host.
    name: Name,
    trust: Arc<Trust>,
    verifier: Arc<Verifier>,
    journal: Arc<Journal>,
    members: Arc<Membership>,
    transport: Arc<dyn Transport>,
    replicator: Arc<Replicator>,
    graph: GraphQueue,
    inbox: Inbox,
    reconfigurer: Arc<Reconfigurer>,
    modules: Arc<Modules>,
    bundles: Arc<BundleCache>,
    /// Every deployment of the fleet, whether it is for this host or not, and the gauges that were removed.
    deployed: RwLock<BTreeMap<Name, Arc<Deployed>>>,
    /// The switches among those, in the order of their issue.
    switches: RwLock<Vec<Switch>>,
    freeze: RwLock<Option<String>>,
    /// What this host has made of each policy that concerns it.
    policy_statuses: RwLock<Vec<PolicyStatus>>,
    /// Told of each revocation.
    revoked: watch::Sender<()>,
    installing: tokio::sync::Mutex<()>,
}

impl Deployments {
    pub(crate) const COLLECTION: &str = "deployments";

    /// Reads the stored deployments back, and applies the directives among them.
    pub(crate) fn open(basics: &Basics, modules: Arc<Modules>, bundles: Arc<BundleCache>) -> Result<Arc<Self>> {
        let deployments = Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            trust: basics.trust.clone(),
            verifier: basics.verifier.clone(),
            journal: basics.journal.clone(),
            members: basics.members.clone(),
            transport: basics.transport.clone(),
            replicator: basics.replicator.clone(),
            graph: basics.graph.clone(),
            inbox: basics.inbox.clone(),
            deployed: RwLock::default(),
            switches: RwLock::default(),
            freeze: RwLock::default(),
            policy_statuses: RwLock::default(),
            reconfigurer: basics.reconfigurer.clone(),
            revoked: watch::Sender::default(),
            installing: Default::default(),
            modules,
            bundles,
        };
        for signed in basics.journal.read(|journal| journal.gauges())? {
            match Deployed::open(&deployments, signed) {
                Ok(it) => drop(deployments.deployed.write().insert(it.deployment.name.clone(), Arc::new(it))),
                Err(why) => error!("a gauge in the journal cannot be used, and is left there: {why}"),
            }
        }
        if !deployments.by_name().is_empty() {
            deployments.apply_directives();
        }
        Ok(Arc::new(deployments))
    }

    pub(crate) fn by_name(&self) -> RwLockReadGuard<'_, BTreeMap<Name, Arc<Deployed>>> {
        self.deployed.read()
    }

    /// In the order of their issue.
    pub(crate) fn switches(&self) -> RwLockReadGuard<'_, Vec<Switch>> {
        self.switches.read()
    }

    /// Is told each time that a member is revoked.
    pub fn revocations(&self) -> watch::Receiver<()> {
        self.revoked.subscribe()
    }

    pub(crate) fn get(&self, name: &Name) -> Option<Arc<Deployed>> {
        self.deployed.read().get(name).cloned()
    }

    pub fn compiled(&self, name: &Name) -> Option<Arc<Gauge>> {
        self.get(name)?.gauge.clone()
    }

    /// A gauge's file, as JSON.
    pub fn spec(&self, name: &Name) -> Option<serde_json::Value> {
        self.get(name)?.deployment.gauge.clone()
    }

    /// The documents that a folder could have made or could replace.
    pub fn applied(&self) -> Vec<Signed> {
        let is_applied = |it: &&Arc<Deployed>| it.gauge.is_some() || it.deployment.schema.is_some() || it.is_new_kind();
        self.deployed.read().values().filter(is_applied).map(|it| it.signed.clone()).collect()
    }

    pub fn signer_of(&self, name: &Name) -> Option<Arc<Identity>> {
        self.get(name).map(|it| it.signer.clone())
    }

    pub fn schemas(&self) -> Vec<Published> {
        let published = |it: &Arc<Deployed>| {
            Some(Published {
                listing: it.deployment.schema.clone()?,
                signer: it.signer.name.clone(),
                added: it.deployment.issued,
            })
        };
        self.deployed.read().values().filter_map(published).collect()
    }

    /// Refuses a run launched from a template after its gauge was replaced or removed.
    pub fn check_template(&self, run: &Run) -> Result<(), Refusal> {
        let Some(bounds) = run.bounds().filter(|_| !run.is_undoing()) else { return Ok(()) };
        let replaced = self.get(&bounds.gauge).map(|it| it.deployment.issued);
        match replaced
            .filter(|issued| *issued > run.charter.issued && run.root().launched > *issued + limits::CLOCK_SKEW)
        {
            Some(issued) => {
                Err(Reason::Unauthorized.because(format!("gauge {} was replaced or removed at {issued}", bounds.gauge)))
            }
            None => Ok(()),
        }
    }

    /// The gauges that a lifecycle event of this type could matter to.
    pub(crate) fn gauges_that_want(&self, kind: &str) -> Vec<Name> {
        let deployed = self.deployed.read();
        let gauges = deployed.values().filter_map(|it| it.gauge.as_ref());
        gauges.filter(|gauge| gauge.wants(kind)).map(|gauge| gauge.name.clone()).collect()
    }

    /// The gauges, each with the operator who applied it.
    pub(crate) fn gauges(&self) -> Vec<(Arc<Gauge>, Arc<Identity>)> {
        self.deployed.read().values().filter_map(|it| Some((it.gauge.clone()?, it.signer.clone()))).collect()
    }
}
