//! The modules on this host: getting them from other hosts or a registry, compiling them, and keeping them.

use std::{collections::HashSet, num::NonZeroUsize, sync::Arc};

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use lru::LruCache;
use parking_lot::Mutex;
use tracing::{debug, info, warn};
use wvm_protocol::{Chore, Holder, Module as Listed, Tended, peer};
use wvm_registry::{Error, Pin, Registry};
use wvm_sandbox::ModuleSource;
use wvm_types::{Digest, Name, Span, Time, text::join};
use wvm_worklet::Run;

use crate::{
    Basics, CurrentSettings, Env, Guest, Guests, Peers, QUESTION, Transport,
    builtin::{STD, STD_DIGEST},
    downloads::{Downloads, check_size},
    runs::NotTaken,
};

/// How many hosts are asked for a module before giving up for now.
const SOURCES: usize = 32;
const HINT_AGAIN: Span = Span::minutes(1);
const HINTS_KEPT: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");
/// How many hosts fetch a bundle before they need it, so that it outlives the host that it was added on.
const KEEPERS: usize = 2;

pub struct Modules {
    env: Arc<Env>,
    /// This host.
    name: Name,
    peers: Arc<Peers>,
    transport: Arc<dyn Transport>,
    downloads: Downloads,
    registry: Registry,
    guests: Arc<dyn Guests>,
    settings: CurrentSettings,
    /// When each host was last told to fetch each module.
    hints: Mutex<LruCache<(Name, Digest), Time>>,
    _std: Pin,
}

/// Reads modules from this host, or else from others. The `likely` ones are asked first.
struct Fetcher<'a> {
    modules: &'a Modules,
    likely: &'a [Name],
}

impl ModuleSource for Fetcher<'_> {
    fn read(&self, digest: Digest) -> BoxFuture<'_, Result<Bytes, String>> {
        Box::pin(async move { self.modules.fetch(digest, self.likely).await.map_err(|error| error.to_string()) })
    }
}

impl Modules {
    /// Nothing is dropped from the registry until [`Modules::keep_within_budget`].
    pub(crate) async fn open(basics: &Basics, registry: Registry, guests: Arc<dyn Guests>) -> Arc<Self> {
        // Runs and gauges name `std` by its digest, and must still find it after an upgrade has brought another.
        if !registry.has(&STD_DIGEST) {
            registry.write(*STD_DIGEST, STD.clone()).await.unwrap_or_else(|why| warn!("{why}"));
        }
        Arc::new(Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            peers: basics.peers.clone(),
            transport: basics.transport.clone(),
            downloads: Downloads::new(basics.peers.clone()),
            settings: basics.settings.clone(),
            hints: Mutex::new(LruCache::sparse(HINTS_KEPT)),
            _std: registry.pin(*STD_DIGEST),
            registry,
            guests,
        })
    }

    /// Bounds the bytes of modules on disk. All that is needed must have been pinned.
    pub(crate) fn keep_within_budget(&self) {
        self.registry.set_budget(self.settings.get().limits.module_cache.as_u64());
    }

    /// Refuses a request from an operator until the modules that it names have been uploaded.
    pub(crate) async fn require(&self, modules: Vec<Digest>) -> Result<(), NotTaken> {
        let mut missing = Vec::new();
        for digest in modules {
            if !self.is_ready(&digest) && self.held(digest).await.is_none() {
                missing.push(digest);
            }
        }
        if missing.is_empty() { Ok(()) } else { Err(NotTaken::Missing(missing)) }
    }

    /// The hosts that are to have a bundle whether they need it or not.
    pub fn keepers(&self, bundle: Digest) -> Vec<Name> {
        let mut hosts = self.peers.live_others();
        hosts.push(self.name.clone());
        hosts.sort_by_cached_key(|host| Digest::of_parts(&[bundle.as_bytes(), host.as_str().as_bytes()]));
        hosts.truncate(KEEPERS);
        hosts
    }

    /// Keeps a module on disk until the pin is dropped.
    pub fn pin(&self, digest: Digest) -> Pin {
        self.registry.pin(digest)
    }

    /// Stores a module that an operator has uploaded.
    pub async fn store(&self, digest: Digest, bytes: Bytes) -> Result<(), Error> {
        self.registry.write(digest, bytes).await
    }

    /// The bytes of a module, if this host has it whole.
    pub async fn held(&self, digest: Digest) -> Option<Bytes> {
        if digest == *STD_DIGEST { Some(STD.clone()) } else { self.registry.read(digest).await }
    }

    /// Whether a module is on this host's disk.
    pub fn has(&self, digest: &Digest) -> bool {
        *digest == *STD_DIGEST || self.registry.has(digest)
    }

    /// Whether a module is here and was found whole, so that a run can rely on it without reading it again.
    pub fn is_ready(&self, digest: &Digest) -> bool {
        *digest == *STD_DIGEST || self.guests.is_compiled(digest) && self.registry.has(digest)
    }

    /// The bytes of a module. If they are not here, the `likely` hosts are asked first.
    pub async fn fetch(&self, digest: Digest, likely: &[Name]) -> Result<Bytes, Error> {
        if digest == *STD_DIGEST {
            Ok(STD.clone())
        } else {
            self.registry.get(digest, Box::pin(self.download(digest, likely))).await
        }
    }

    /// How much of a module had come when its download was cut off.
    pub(crate) fn bytes_kept(&self, digest: &Digest) -> usize {
        self.downloads.bytes_kept(digest)
    }

    /// A module, fetched and compiled.
    pub async fn load(&self, digest: Digest, likely: &[Name]) -> Result<Box<dyn Guest>, String> {
        self.guests.clone().load(digest, &Fetcher { modules: self, likely }).await
    }

    /// The largest module that this host takes.
    pub fn largest(&self) -> usize {
        self.settings.get().limits.module_bytes()
    }

    async fn download(&self, digest: Digest, likely: &[Name]) -> Result<Bytes, Error> {
        let others = self.peers.sample(SOURCES);
        let mut asked = HashSet::from([&self.name]);
        let sources: Vec<&Name> =
            likely.iter().chain(&others).filter(|host| asked.insert(host)).take(SOURCES).collect();
        let mut answers = Vec::new();
        let mut may_return = false;
        for host in sources {
            match self.downloads.get(digest, host, self.largest()).await {
                Ok(bytes) => {
                    info!(module = %digest.short(), from = %host, "fetched a module");
                    return Ok(bytes);
                }
                Err(why) => {
                    may_return |= matches!(why, Error::Passing(_));
                    answers.push(format!("{host}: {why}"));
                }
            }
        }
        let registries = self.settings.get().registries.clone();
        for registry in &registries {
            let downloaded = self.transport.download(registry, digest).await;
            match downloaded.and_then(|bytes| check_size(bytes.len(), self.largest()).map(|()| bytes)) {
                Ok(bytes) => {
                    info!(module = %digest.short(), from = %registry, "fetched a module");
                    return Ok(bytes);
                }
                Err(why) => {
                    may_return |= matches!(why, Error::Passing(_));
                    answers.insert(0, why.to_string());
                }
            }
        }
        let why =
            format!("module {} cannot be had from any host ({})", digest.short(), join(answers.iter().take(4), "; "));
        Err(if may_return { Error::Passing(why) } else { Error::Final(why) })
    }

    /// Tells the hosts that a run will probably visit to fetch and compile its modules meanwhile.
    pub fn hint_prefetch(self: &Arc<Self>, run: &Run, hosts: impl IntoIterator<Item = Name>) {
        let digests = || run.charter.modules.values().copied();
        for host in hosts {
            if digests().filter(|digest| self.note_hint(&host, *digest)).count() == 0 {
                continue;
            }
            let modules = self.clone();
            let request = peer::PREFETCH.json(&run.envelope().charter);
            let digests: Vec<Digest> = digests().collect();
            self.env.spawn("a hint to fetch modules", async move {
                if host == modules.name {
                    modules.prefetch(&digests, &[]).await;
                } else if let Err(why) = modules.peers.ask(&host, request, QUESTION).await {
                    debug!(%host, "could not ask for a prefetch: {why}");
                }
            });
        }
    }

    /// Says whether a host is due to be told of a module, and if so notes that it has been.
    fn note_hint(&self, host: &Name, module: Digest) -> bool {
        let now = self.env.steady();
        let mut hints = self.hints.lock();
        let is_due = hints.get(&(host.clone(), module)).is_none_or(|then| now >= *then + HINT_AGAIN);
        if is_due {
            hints.put((host.clone(), module), now);
        }
        is_due
    }

    /// Fetches and compiles modules that a verified document names. A failure shows when they are needed.
    pub async fn prefetch(&self, digests: &[Digest], likely: &[Name]) {
        for digest in digests {
            if let Err(why) = self.load(*digest, likely).await {
                debug!("prefetch: {why}");
            }
        }
    }

    /// All that is on disk. `bundle` gives the name of a digest's schema and whether it is compiled, if it is a bundle.
    pub async fn list(&self, bundle: impl Fn(&Digest) -> Option<(String, bool)>) -> Vec<Listed> {
        let mut listed = Vec::new();
        for stocked in self.registry.stock() {
            let digest = stocked.digest;
            let (schema, compiled) = bundle(&digest).unzip();
            let bytes = if schema.is_none() { self.registry.peek(digest).await } else { None };
            let junctions = bytes.and_then(|bytes| wvm_sandbox::junctions(&bytes).ok()).unwrap_or_default();
            let compiled = compiled.unwrap_or_else(|| self.guests.is_compiled(&digest));
            let holder = Holder { host: self.name.clone(), pinned: stocked.is_kept, in_use: stocked.is_used, compiled };
            listed.push(Listed { digest, bytes: stocked.bytes, schema, junctions, holders: vec![holder] });
        }
        listed
    }

    /// Pins, unpins or prunes modules for an operator.
    pub async fn tend(&self, chore: Chore) -> Tended {
        let sizes = match chore {
            Chore::Prune => Ok(self.registry.prune()),
            Chore::Unpin(digest) => self.registry.keep(digest, false).map(Vec::from_iter),
            Chore::Pin(digest) => {
                let _meanwhile = self.registry.pin(digest);
                self.fetch(digest, &[]).await.and_then(|_| self.registry.keep(digest, true)).map(Vec::from_iter)
            }
        };
        let error = sizes.as_ref().err().map(ToString::to_string);
        let sizes = sizes.unwrap_or_default();
        Tended { host: self.name.clone(), modules: sizes.len(), bytes: sizes.iter().sum(), error }
    }
}
