//! Compiled code, by digest. Past the budget, the least recently used that nobody holds is dropped.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use wvm_types::Digest;

use crate::Module;

type Entry = Arc<OnceCell<Result<Arc<Module>, String>>>;

pub(crate) struct Cache(Mutex<Kept>);

struct Kept {
    entries: LruCache<Digest, Entry>,
    budget_bytes: usize,
}

impl Cache {
    pub fn new(budget_bytes: usize) -> Self {
        Self(Mutex::new(Kept { entries: LruCache::unbounded(), budget_bytes }))
    }

    pub fn set_budget(&self, bytes: usize) {
        let mut kept = self.0.lock();
        kept.budget_bytes = bytes;
        kept.trim();
    }

    pub fn contains(&self, digest: &Digest) -> bool {
        self.0.lock().entries.peek(digest).is_some_and(|entry| matches!(entry.get(), Some(Ok(_))))
    }

    /// Those who ask meanwhile share one result. A failure is not kept, since its cause may pass.
    pub async fn get_or(
        &self,
        digest: Digest,
        compile: impl Future<Output = Result<Module, String>>,
    ) -> Result<Arc<Module>, String> {
        let entry = self.0.lock().entries.get_or_insert(digest, Entry::default).clone();
        if let Some(Ok(module)) = entry.get() {
            return Ok(module.clone());
        }
        let result = entry.get_or_init(async || compile.await.map(Arc::new)).await.clone();
        self.0.lock().trim();
        result
    }
}

impl Kept {
    fn trim(&mut self) {
        self.entries.retain(|_, entry| entry.get().map_or(Arc::strong_count(entry) > 1, Result::is_ok));
        let compiled =
            self.entries.iter().rev().filter_map(|(digest, entry)| Some((*digest, entry.get()?.as_ref().ok()?)));
        let mut total: usize = compiled.clone().map(|(_, module)| module.size_bytes).sum();
        let mut dropped = Vec::new();
        for (digest, module) in compiled {
            if total > self.budget_bytes && Arc::strong_count(module) == 1 {
                total -= module.size_bytes;
                dropped.push(digest);
            }
        }
        for digest in dropped {
            self.entries.pop(&digest);
        }
    }
}
