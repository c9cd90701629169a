//! Gets a module from another host in pieces. So a download that is cut off goes on from where it was, with any host, and
//! on a slow link it never has so much on its way that other requests time out behind it.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;
use wvm_protocol::{ModuleQuery, complaint, routes};
use wvm_registry::Error;
use wvm_types::{Digest, Name, limits};

use crate::{Peers, TRANSFER};

const FIRST_PIECE: usize = 64 * limits::KIB;
const SMALLEST_PIECE: usize = 8 * limits::KIB;
/// Each piece is sized to take about this long, and is at most this many times the one before.
const PIECE_TIME: Duration = Duration::from_secs(1);
const GROWTH: f64 = 8.0;
/// How many downloads that were cut off are kept, in memory.
const KEPT: NonZeroUsize = NonZeroUsize::new(4).expect("not zero");

pub(crate) struct Downloads {
    peers: Arc<Peers>,
    unfinished: Mutex<LruCache<Digest, Vec<u8>>>,
}

/// What has come of one module. It is put back if its download fails or is dropped.
struct Partial<'a> {
    downloads: &'a Downloads,
    digest: Digest,
    bytes: Vec<u8>,
}

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        if !self.bytes.is_empty() {
            self.downloads.unfinished.lock().put(self.digest, std::mem::take(&mut self.bytes));
        }
    }
}

/// Refuses a module that is larger than this host takes.
pub(crate) fn check_size(bytes: usize, largest: usize) -> Result<(), Error> {
    if bytes > largest {
        let limit = limits::size(largest);
        return Err(Error::Final(format!("it is over the limit of {limit} (`limits.module_size` in the host's file)")));
    }
    Ok(())
}

impl Downloads {
    pub fn new(peers: Arc<Peers>) -> Self {
        Self { peers, unfinished: Mutex::new(LruCache::sparse(KEPT)) }
    }

    /// How much of a module had come when its download was cut off.
    pub fn bytes_kept(&self, digest: &Digest) -> usize {
        self.unfinished.lock().peek(digest).map_or(0, Vec::len)
    }

    /// A module from one host, checked against its digest.
    pub async fn get(&self, digest: Digest, host: &Name, largest: usize) -> Result<Bytes, Error> {
        let bytes = self.unfinished.lock().pop(&digest).unwrap_or_default();
        let is_resumed = !bytes.is_empty();
        let mut partial = Partial { downloads: self, digest, bytes };
        self.complete(&mut partial, host, largest).await?;
        let module = Bytes::from(std::mem::take(&mut partial.bytes));
        check_size(module.len(), largest)?;
        match wvm_registry::check(digest, &module) {
            Ok(()) => Ok(module),
            // The wrong bytes may have been another host's.
            Err(wrong) if is_resumed => Err(Error::Passing(wrong.to_string())),
            Err(wrong) => {
                warn!(from = %host, "refused a module: {wrong}");
                Err(wrong)
            }
        }
    }

    async fn complete(&self, partial: &mut Partial<'_>, host: &Name, largest: usize) -> Result<(), Error> {
        let mut query = ModuleQuery { length: Some(FIRST_PIECE), ..ModuleQuery::default() };
        while partial.bytes.len() <= largest {
            query.from = query.length.map(|_| partial.bytes.len());
            let start = Instant::now();
            let reply = self.peers.request(host, routes::MODULE.at(partial.digest).query(&query), TRANSFER).await;
            let reply = reply.map_err(|error| Error::Passing(error.to_string()))?;
            match (reply.status, query.length) {
                (StatusCode::OK, Some(length)) => {
                    partial.bytes.extend_from_slice(&reply.body);
                    if reply.body.len() != length {
                        break;
                    }
                    let factor = GROWTH.min(PIECE_TIME.div_duration_f64(start.elapsed()));
                    query.length = Some(SMALLEST_PIECE.max((length as f64 * factor) as usize));
                }
                (StatusCode::OK, None) => {
                    partial.bytes = reply.body.into();
                    break;
                }
                // A host of release 0.1 gives only the whole.
                (StatusCode::BAD_REQUEST, Some(_)) => query.length = None,
                (StatusCode::NOT_FOUND, _) => return Err(Error::Final(complaint(&reply))),
                _ => return Err(Error::Passing(complaint(&reply))),
            }
        }
        Ok(())
    }
}
