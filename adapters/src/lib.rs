//! What a junction can do to a host, and the grants that allow it.
//!
//! Each operation has one [`Operation`], which stands in its adapter's file beside the function that performs it. The
//! [`catalogue`] lists the adapters. Dispatch, grants, dry runs, maintenance windows, `wvm check` and the generated
//! schemas all read those descriptors.

pub mod catalogue;
pub mod daemon;

mod app;
mod capture;
mod certificate;
mod cgroup;
mod command;
mod exec;
mod family;
mod files;
mod grants;
mod host;
mod http;
mod operation;
mod process;
mod response;
mod scalar;
mod secrets;
mod service;
mod tcp;
mod work;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt as _;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use wvm_types::{Capability, Digest, Effect, Fault, Identity, Name, Problems, Revocations, text::hint};

use self::{
    daemon::{Daemon, events::Topics, store::Stores},
    operation::Call,
};

pub use daemon::store::Store;
pub use family::end_leftovers;
pub use files::OpenLogs;
pub use grants::{Grant, Grantee, check_needs};
pub use operation::{Adapter, Operation, Resource, Sampling};
pub use secrets::{SecretSource, Secrets};
pub use work::{Answer, Coverage, Interruption, Loss, Prepared, Skipped};

/// The `[adapters]` table of a host's file.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AdaptersSpec {
    files: files::Files,
    exec: exec::Exec,
    service: service::Services,
    process: process::Processes,
    http: http::Http,
    tcp: tcp::Tcp,
    events: Topics,
    app: app::Apps,
    store: Stores,
    #[serde(skip)]
    secrets: Arc<Secrets>,
}

/// What the adapters need of their host besides its file. All of it outlasts a reload.
#[derive(Clone)]
pub struct HostState {
    pub identity: Arc<Identity>,
    pub revocations: Arc<Revocations>,
    /// The folder in which running commands are noted, for [`end_leftovers`].
    pub command_notes: PathBuf,
    /// A secret that authenticates the cursors of `files.follow`, which junctions hold.
    pub cursor_key: Digest,
    pub open_logs: Arc<OpenLogs>,
}

/// A host's adapters, behind its grants.
pub struct Adapters {
    spec: AdaptersSpec,
    grants: Vec<Grant>,
    state: HostState,
    host: host::Host,
}

/// Who makes a call.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub signer: &'a Identity,
    pub daemon: &'a dyn Daemon,
    /// How soon a probe needs its answer. A service that takes longer has then not answered, which is a sample.
    pub patience: Option<Duration>,
}

impl Caller<'_> {
    /// Whether this is the `call` of a probe, whose answer goes through no junction. Only such a call sets `patience`.
    fn is_a_probe(&self) -> bool {
        self.patience.is_some()
    }
}

impl AdaptersSpec {
    /// Notes each mistake, and makes paths relative to `base`, the folder of the host's file.
    pub fn check(&mut self, base: &Path, secrets: Secrets, problems: &mut Problems) {
        self.files.check(base);
        self.exec.check(base, &secrets, problems);
        self.service.check(base, &secrets, problems);
        self.process.check(base, problems);
        self.http.check(base, &secrets, problems);
        self.tcp.check(base, &secrets, problems);
        self.app.check(base, &secrets, problems);
        self.store.check(problems);
        self.secrets = secrets.into();
    }

    /// What the grants allow that is not configured, which is probably a slip.
    pub fn idle_grants(&self, grants: &[Grant]) -> Vec<String> {
        let idle = grants.iter().flat_map(|grant| &grant.allow).filter_map(|pattern| {
            let [adapter, _, resource] = pattern.named_parts();
            let known = (catalogue::adapter(adapter?)?.table?.names)(self);
            let resource = resource?;
            let is_unknown = known.iter().all(|name| name.as_str() != resource);
            is_unknown
                .then(|| format!("the grant of `{pattern}` names nothing on this host: {}", hint(resource, known)))
        });
        idle.collect()
    }

    pub fn build(self, grants: Vec<Grant>, state: HostState) -> Adapters {
        let host = host::Host::new(state.identity.clone(), self.files.roots.clone());
        Adapters { spec: self, grants, state, host }
    }
}

impl Adapters {
    /// Checks a call against this host's grants, and then its arguments. Nothing is done until it is performed.
    pub fn prepare(&self, caller: Caller<'_>, capability: &Capability, args: Value) -> Result<Prepared, Fault> {
        let (adapter, operation) = self.admit(caller.signer, capability)?;
        let prepared = operation.prepare(&Call { capability, caller, adapters: self }, args)?;
        let secrets = self.spec.secrets.clone();
        if secrets.is_empty() || adapter.is_daemons_own {
            return Ok(prepared);
        }
        Ok(Prepared { perform: prepared.perform.map(move |answer| secrets.withhold(answer)).boxed(), ..prepared })
    }

    /// Replaces each of this host's secrets in a value by the secret's name.
    pub fn blank_secrets(&self, value: &mut Value) {
        self.spec.secrets.blank_all(value);
    }

    /// Whether `signer` could make a call with some arguments or other.
    pub fn permits(&self, signer: &Identity, capability: &Capability) -> Result<(), Fault> {
        self.admit(signer, capability).map(drop)
    }

    fn admit(&self, signer: &Identity, call: &Capability) -> Result<(&'static Adapter, &'static Operation), Fault> {
        let (adapter, operation) = catalogue::find(call).map_err(Fault::Failed)?;
        let (name, _) = call.resource();
        let lacking = adapter.table.filter(|table| (table.names)(&self.spec).iter().all(|it| it.as_str() != name));
        let undefined = lacking.map(|table| {
            format!("has no `{name}` under [adapters.{}]: {}", table.key, hint(name, (table.names)(&self.spec)))
        });
        self.check_grants(signer, call, undefined.as_deref())?;
        if let Some(undefined) = undefined {
            return Err(Fault::Denied(format!("`{call}`: this host {undefined}")));
        }
        Ok((adapter, operation))
    }

    fn check_grants(&self, signer: &Identity, call: &Capability, undefined: Option<&str>) -> Result<(), Fault> {
        self.state.revocations.check(signer).map_err(|why| Fault::Denied(why.to_string()))?;
        grants::check(&self.grants, &self.state.identity.name, signer, call, undefined)
    }

    /// All that this host grants to an operator, as its grants have it.
    pub fn granted_to(&self, operator: &Identity) -> BTreeSet<String> {
        self.grants.iter().flat_map(|grant| grant.patterns_for(operator)).map(ToString::to_string).collect()
    }

    /// The names in each of its tables that has any.
    pub fn defined(&self) -> BTreeMap<String, Vec<Name>> {
        let tables = catalogue::adapters().iter().filter_map(|adapter| adapter.table);
        let names =
            tables.map(|table| (table.key.into(), Vec::from_iter((table.names)(&self.spec).into_iter().cloned())));
        names.filter(|(_, names)| !names.is_empty()).collect()
    }

    /// Refuses an operator who may not `publish` or `subscribe` to events of this type.
    pub fn guard(&self, operator: &Identity, operation: &str, kind: &str) -> Result<(), Fault> {
        let implied = [("wvm.tuple/", "store.read:"), ("wvm.message/", "messages.watch:")].into_iter();
        let mut implied =
            implied.filter_map(|(start, right)| format!("{right}{}", kind.strip_prefix(start)?).parse().ok());
        implied.try_for_each(|need| self.permits(operator, &need))?;
        self.spec.events.needs(operation, kind).try_for_each(|need| self.check_grants(operator, &need, None))
    }

    /// Whether a call that this right covers would be a change on this host.
    pub fn may_change(&self, need: &Capability) -> bool {
        catalogue::operation(need).is_none_or(|operation| operation.effect_on(&self.spec, need) == Effect::Change)
    }

    pub fn stores(&self) -> &BTreeMap<Name, Store> {
        &self.spec.store.0
    }

    pub fn open_logs(&self) -> &Arc<OpenLogs> {
        &self.state.open_logs
    }

    /// The value of `host` in conditions.
    pub fn host_variable(&self) -> Value {
        self.host.variable()
    }
}

/// The JSON Schema of `host` in conditions.
pub fn host_variable_schema() -> Value {
    operation::answer_schema::<host::Variable>()
}

fn failed(why: impl ToString) -> Fault {
    Fault::Failed(why.to_string())
}
