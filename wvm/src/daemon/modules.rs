//! Gets modules from other hosts or a registry, and tells the hosts ahead of a run to get them too.

use std::{collections::HashSet, num::NonZeroUsize, sync::Arc};

use bytes::Bytes;
use http::StatusCode;
use lru::LruCache;
use parking_lot::Mutex;
use rand::seq::SliceRandom as _;
use tracing::{debug, info, warn};
use wvm_fleet::clock;
use wvm_protocol::{ModuleQuery, complaint, peer, routes};
use wvm_registry::{Error, oci};
use wvm_sandbox::Module;
use wvm_types::{Digest, Name, Span, Time, text::join};
use wvm_worklet::Run;

use super::{
    Node,
    peers::{QUESTION, TRANSFER},
};
use crate::builtin::{STD, STD_DIGEST};

const HOSTS_AHEAD: usize = 8;
/// How many hosts are asked for a module before giving up for now.
const SOURCES: usize = 32;
const HINT_AGAIN: Span = Span::minutes(1);

/// Which hosts were lately told of which modules.
pub struct PrefetchHints(Mutex<LruCache<(Name, Digest), Time>>);

impl Default for PrefetchHints {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(const { NonZeroUsize::new(4096).expect("not zero") })))
    }
}

impl PrefetchHints {
    fn is_news(&self, host: &Name, module: Digest, now: Time) -> bool {
        let mut told = self.0.lock();
        let is_news = told.get(&(host.clone(), module)).is_none_or(|then| now >= *then + HINT_AGAIN);
        if is_news {
            told.put((host.clone(), module), now);
        }
        is_news
    }
}

impl Node {
    /// A module that this host has, whole.
    pub async fn held_module(&self, digest: Digest) -> Option<Bytes> {
        if digest == *STD_DIGEST { Some(STD.clone()) } else { self.registry.read(digest).await }
    }

    /// Whether a module is here and was found whole, so that a run can rely on it without reading it again.
    pub fn is_ready(&self, digest: &Digest) -> bool {
        *digest == *STD_DIGEST || self.sandbox.is_compiled(digest) && self.registry.has(digest)
    }

    /// The module's bytes, asking `likely` hosts first if they are not here.
    pub async fn module_bytes(&self, digest: Digest, likely: &[Name]) -> Result<Bytes, Error> {
        if digest == *STD_DIGEST {
            Ok(STD.clone())
        } else {
            self.registry.get(digest, Box::pin(self.download(digest, likely))).await
        }
    }

    pub async fn module(&self, digest: Digest, likely: &[Name]) -> Result<Arc<Module>, String> {
        self.sandbox
            .load(digest, async {
                Box::pin(self.module_bytes(digest, likely)).await.map_err(|error| error.to_string())
            })
            .await
    }

    async fn download(&self, digest: Digest, likely: &[Name]) -> Result<Bytes, Error> {
        let mut others = self.live_others();
        others.shuffle(&mut rand::rng());
        let mut asked = HashSet::from([&self.name]);
        let sources: Vec<&Name> =
            likely.iter().chain(&others).filter(|host| asked.insert(host)).take(SOURCES).collect();
        let request = routes::MODULE.at(digest).query(&ModuleQuery { fetch: false });
        let mut answers = Vec::new();
        let mut may_return = false;
        for host in sources {
            let why = match self.request(host, request.clone(), TRANSFER).await {
                Ok(reply) if reply.status.is_success() => match wvm_registry::check(digest, &reply.body) {
                    Ok(()) => {
                        info!(module = %digest.short(), from = %host, "fetched a module");
                        return Ok(reply.body);
                    }
                    Err(wrong) => {
                        warn!(from = %host, "refused a module: {wrong}");
                        wrong.to_string()
                    }
                },
                Ok(reply) => {
                    may_return |= reply.status != StatusCode::NOT_FOUND;
                    complaint(&reply)
                }
                Err(error) => {
                    may_return = true;
                    error.to_string()
                }
            };
            answers.push(format!("{host}: {why}"));
        }
        for registry in &self.settings().registries {
            match Box::pin(oci::blob(registry, digest)).await {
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
    pub fn hint_prefetch(self: &Arc<Self>, run: &Run) {
        let now = clock::steady();
        for host in run.hosts_ahead(&self.world(), HOSTS_AHEAD) {
            let modules = run.charter.modules.values();
            if modules.filter(|module| self.prefetch_hints.is_news(&host, **module, now)).count() == 0 {
                continue;
            }
            let node = self.clone();
            let request = peer::PREFETCH.json(&run.envelope().charter);
            let modules: Vec<Digest> = run.charter.modules.values().copied().collect();
            self.tasks.spawn("a hint to fetch modules", async move {
                if host == node.name {
                    node.prefetch(&modules, &[]).await;
                } else if let Err(why) = node.ask(&host, request, QUESTION).await {
                    debug!(%host, "could not ask for a prefetch: {why}");
                }
            });
        }
    }

    /// Fetches and compiles modules that a verified document names. A failure shows when they are needed.
    pub async fn prefetch(&self, modules: &[Digest], likely: &[Name]) {
        for digest in modules {
            if let Err(why) = self.module(*digest, likely).await {
                debug!("prefetch: {why}");
            }
        }
    }
}
