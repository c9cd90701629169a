//! How the parts of a host commit. None has to wake another afterwards: `Store::open` is given all who must be told.

use std::time::Duration;

use anyhow::Result;
use tracing::error;
use wvm_fleet::clock;
use wvm_store::{Batch, Changes, Conflict, Write};
use wvm_worklet::topics::TopicRecord;

use super::Node;

/// How long to wait before trying again after the journal has failed.
pub const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(1);

impl Node {
    pub async fn commit(&self, writes: Vec<Write>) -> Result<Changes> {
        self.store.commit(Batch::new(clock::now(), writes)).await
    }

    pub async fn try_commit(&self, writes: Vec<Write>) -> Result<Result<Changes, Conflict>> {
        self.store.try_commit(Batch::new(clock::now(), writes)).await
    }

    /// Commits writes that hold nothing up, and so may wait to share another commit's sync.
    pub async fn commit_unhurried(&self, writes: Vec<Write>) -> Result<Changes> {
        self.store.commit(Batch::new(clock::now(), writes).unhurried()).await
    }

    /// Commits a record. If its topic has one of that key already, that record stands and its body is returned.
    pub async fn post(&self, record: TopicRecord) -> Result<Option<Vec<u8>>> {
        match self.try_commit(vec![Write::AddRecord(record)]).await? {
            Ok(_) => Ok(None),
            Err(Conflict::Record { body, .. }) => Ok(Some(body)),
            Err(other) => Err(other.into()),
        }
    }

    /// Wakes whoever waits on a topic.
    pub async fn touch(&self, topic: &str) -> Result<()> {
        self.commit(vec![Write::Touch(topic.into())]).await.map(drop)
    }
}

/// For work that cannot be given up, such as the commit of a run: it waits for a full disk to be freed.
pub async fn retry_forever<T, F: Future<Output = Result<T>>>(mut attempt: impl FnMut() -> F) -> T {
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(why) => error!("{why:#}"),
        }
        tokio::time::sleep(PAUSE_AFTER_FAULT).await;
    }
}
