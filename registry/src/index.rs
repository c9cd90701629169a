//! What is on disk, in the order of its use, and what may not be dropped.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use lru::LruCache;
use parking_lot::Mutex;
use wvm_types::Digest;

use crate::Medium;

/// A module on disk.
pub struct Stocked {
    pub digest: Digest,
    pub bytes: u64,
    pub is_used: bool,
    /// Whether an operator has said that it is to stay.
    pub is_kept: bool,
}

pub(crate) struct Index {
    medium: Medium,
    sizes: LruCache<Digest, u64>,
    pins: HashMap<Digest, usize>,
    pub kept: HashSet<Digest>,
    total_bytes: u64,
    budget_bytes: u64,
}

impl Index {
    pub fn new(medium: Medium) -> Self {
        let (sizes, pins) = (LruCache::unbounded(), HashMap::new());
        Self { medium, sizes, pins, kept: HashSet::new(), total_bytes: 0, budget_bytes: u64::MAX }
    }

    pub fn set_budget(&mut self, bytes: u64) {
        self.budget_bytes = bytes;
        self.trim();
    }

    pub fn touch(&mut self, digest: &Digest) -> bool {
        self.sizes.promote(digest)
    }

    pub fn stock(&self) -> Vec<Stocked> {
        let stocked = |(digest, bytes): (&Digest, &u64)| Stocked {
            digest: *digest,
            bytes: *bytes,
            is_used: self.pins.contains_key(digest),
            is_kept: self.kept.contains(digest),
        };
        self.sizes.iter().map(stocked).collect()
    }

    pub fn add(&mut self, digest: Digest, bytes: u64) {
        self.total_bytes += bytes;
        self.total_bytes -= self.sizes.put(digest, bytes).unwrap_or(0);
        self.trim();
    }

    pub fn remove(&mut self, digest: &Digest) {
        self.total_bytes -= self.sizes.pop(digest).unwrap_or(0);
        self.medium.remove(digest);
    }

    /// The latest always stays: it was stored for a launch that is about to pin it.
    fn trim(&mut self) {
        while self.total_bytes > self.budget_bytes {
            let mut older = self.sizes.iter().rev().take(self.sizes.len().saturating_sub(1)).map(|(digest, _)| *digest);
            let Some(unused) = older.find(|digest| !self.pins.contains_key(digest) && !self.kept.contains(digest))
            else {
                return;
            };
            self.remove(&unused);
        }
    }
}

pub struct Pin {
    index: Arc<Mutex<Index>>,
    digest: Digest,
}

impl Pin {
    pub(crate) fn new(index: Arc<Mutex<Index>>, digest: Digest) -> Self {
        *index.lock().pins.entry(digest).or_default() += 1;
        Self { index, digest }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut index = self.index.lock();
        let count = index.pins.entry(self.digest).or_insert(1);
        *count -= 1;
        if *count == 0 {
            index.pins.remove(&self.digest);
            index.trim();
        }
    }
}
