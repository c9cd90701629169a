//! What a junction can do to a host, and the grants that allow it.
//!
//! An adapter is one file that implements [`Adapter`], one field of [`AdaptersSpec`] and one line of the catalogue.

pub mod catalogue;

mod app;
mod certificate;
mod command;
mod exec;
mod exposition;
mod family;
mod files;
mod follow;
mod grants;
mod host;
mod http;
mod lines;
mod process;
mod scalar;
mod secrets;
mod service;
mod store;
mod tcp;
mod topics;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use futures_util::{FutureExt as _, future::BoxFuture};
use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use wvm_types::{Capability, Effect, Fault, Identity, Name, Problems, Revocations, text::hint};

pub use family::end_leftovers;
pub use grants::{Grant, check_needs};
pub use secrets::{SecretSource, Secrets};
pub use store::Store;

pub trait Adapter: Send + Sync {
    /// Checks a call's resource and arguments. Nothing is done until [`Prepared::perform`] is awaited.
    fn prepare(&self, call: &Capability, args: Value) -> Result<Prepared, Fault>;

    /// The names that a capability's resource may start with.
    fn resources(&self) -> Vec<&Name>;
}

pub struct Prepared {
    pub effect: Effect,
    /// What a dry run answers in place of a change.
    pub rehearsal: Value,
    /// Whether dropping `perform` cuts the call short. If not, it goes on unseen.
    pub stoppable: bool,
    pub perform: BoxFuture<'static, Result<Answer, Fault>>,
}

pub struct Answer {
    pub value: Value,
    /// False if the other side may have acted, or may yet, without saying so.
    pub settled: bool,
}

impl From<Value> for Answer {
    fn from(value: Value) -> Self {
        Self { value, settled: true }
    }
}

impl Prepared {
    pub fn new<A: Into<Answer>>(
        effect: Effect,
        rehearsal: Value,
        perform: impl Future<Output = Result<A, Fault>> + Send + 'static,
    ) -> Self {
        Self { effect, rehearsal, stoppable: true, perform: perform.map(|result| result.map(A::into)).boxed() }
    }

    /// For work that waits on the kernel.
    fn blocking(
        effect: Effect,
        rehearsal: Value,
        work: impl FnOnce() -> Result<Value, Fault> + Send + 'static,
    ) -> Self {
        Self {
            stoppable: false,
            ..Self::new(effect, rehearsal, async { tokio::task::spawn_blocking(work).await.map_err(failed)? })
        }
    }
}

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
    events: topics::Topics,
    app: app::Apps,
    store: store::Stores,
    #[serde(skip)]
    secrets: Arc<Secrets>,
}

/// A host's adapters, behind its grants.
pub struct Adapters {
    me: Arc<Identity>,
    host: host::Host,
    configured: AdaptersSpec,
    grants: Vec<Grant>,
    revocations: Arc<Revocations>,
}

impl AdaptersSpec {
    /// Notes each mistake, and makes paths relative to `base`, the folder of the host's file.
    pub fn check(&mut self, (base, secrets): (&Path, Secrets), problems: &mut Problems) {
        self.files.check(base);
        self.exec.check((base, &secrets), problems);
        self.service.check((base, &secrets), problems);
        self.process.check(base, problems);
        self.http.check((base, &secrets), problems);
        self.tcp.check(base, problems);
        self.app.check((base, &secrets), problems);
        self.store.check(problems);
        self.secrets = secrets.into();
    }

    /// What the grants allow that is not configured, which is probably a slip.
    pub fn idle_grants(&self, grants: &[Grant]) -> Vec<String> {
        let idle = grants.iter().flat_map(|grant| &grant.allow).filter_map(|pattern| {
            let [adapter, _, resource] = pattern.named_parts();
            let (known, resource) = (self.get(adapter?)?.resources(), resource?);
            let unknown = known.iter().all(|name| name.as_str() != resource);
            unknown.then(|| format!("the grant of `{pattern}` names nothing on this host: {}", hint(resource, known)))
        });
        idle.collect()
    }

    fn get(&self, name: &str) -> Option<&dyn Adapter> {
        Some(match name {
            "files" => &self.files,
            "exec" => &self.exec,
            "service" => &self.service,
            "process" => &self.process,
            "http" => &self.http,
            "tcp" => &self.tcp,
            "events" => &self.events,
            "app" => &self.app,
            "store" => &self.store,
            _ => return None,
        })
    }

    /// Running commands are noted in the folder `notes`, for [`end_leftovers`].
    pub fn build(
        mut self,
        me: Arc<Identity>,
        (grants, revocations): (Vec<Grant>, Arc<Revocations>),
        notes: &Path,
    ) -> Adapters {
        (self.exec.notes, self.service.notes) = (notes.to_owned(), notes.to_owned());
        Adapters {
            host: host::Host::new(me.clone(), self.files.roots.clone()),
            me,
            configured: self,
            grants,
            revocations,
        }
    }
}

impl Adapters {
    fn check_grants(&self, signer: &Identity, call: &Capability) -> Result<(), Fault> {
        self.revocations.check(signer).map_err(|why| Fault::Denied(why.to_string()))?;
        grants::check(&self.grants, &self.me.name, signer, call)
    }

    /// Checks a call against this host's grants to `signer`, and then against its adapter.
    pub fn prepare(&self, signer: &Identity, call: &Capability, args: Value) -> Result<Prepared, Fault> {
        catalogue::check(call.as_pattern()).map_err(Fault::Failed)?;
        self.check_grants(signer, call)?;
        let adapter = if call.adapter() == "host" {
            Some(&self.host as &dyn Adapter)
        } else {
            self.configured.get(call.adapter())
        };
        let prepared =
            adapter.ok_or_else(|| failed(format!("`{call}` is for the steps of a worklet")))?.prepare(call, args)?;
        let secrets = self.configured.secrets.clone();
        if secrets.is_empty() {
            return Ok(prepared);
        }
        Ok(Prepared { perform: prepared.perform.map(move |answer| secrets.withhold(answer)).boxed(), ..prepared })
    }

    /// Whether `signer` could make a call with some arguments or other.
    pub fn permits(&self, signer: &Identity, call: &Capability) -> Result<(), Fault> {
        catalogue::check(call.as_pattern()).map_err(Fault::Failed)?;
        self.check_grants(signer, call)?;
        let (name, known) = (call.resource().0, self.configured.get(call.adapter()).map(Adapter::resources));
        match known.filter(|known| known.iter().all(|it| it.as_str() != name)) {
            Some(known) => Err(Fault::Denied(format!("`{call}`: this host has no `{name}`: {}", hint(name, known)))),
            None => Ok(()),
        }
    }

    /// Refuses an operator who may not `publish` or `subscribe` to events of this type.
    pub fn guard(&self, operator: &Identity, operation: &str, kind: &str) -> Result<(), Fault> {
        let implied = [("wvm.tuple/", "store.read:"), ("wvm.message/", "messages.watch:")].into_iter();
        let mut implied =
            implied.filter_map(|(start, right)| format!("{right}{}", kind.strip_prefix(start)?).parse().ok());
        implied.try_for_each(|need| self.permits(operator, &need))?;
        self.configured.events.needs(operation, kind).try_for_each(|need| self.check_grants(operator, &need))
    }

    /// Whether a call that this right covers would be a change on this host.
    pub fn may_change(&self, need: &Capability) -> bool {
        need.effect().or_else(|| {
            if need.adapter() == "app" { self.configured.app.effect(need) } else { self.configured.exec.effect(need) }
        }) != Some(Effect::Read)
    }

    pub fn stores(&self) -> &BTreeMap<Name, Store> {
        &self.configured.store.0
    }

    /// The value of `host` in conditions.
    pub fn host_variable(&self) -> Value {
        self.host.variable()
    }
}

fn failed(why: impl ToString) -> Fault {
    Fault::Failed(why.to_string())
}

/// The configured thing that a call names. `table` is where the host's file would list it.
fn resource<'a, T>(known: &'a BTreeMap<Name, T>, call: &Capability, table: &str) -> Result<&'a T, Fault> {
    let (name, _) = call.resource();
    known.get(name).ok_or_else(|| {
        Fault::Denied(format!(
            "`{call}`: this host has no `{name}` under [adapters.{table}]: {}",
            hint(name, known.keys())
        ))
    })
}

pub fn arguments<T: DeserializeOwned>(call: &Capability, args: Value) -> Result<T, Fault> {
    serde_json::from_value(args).map_err(|why| failed(format!("the arguments of `{call}` are wrong: {why}")))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoArguments {}
