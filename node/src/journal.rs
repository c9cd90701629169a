//! The host's journal: the store, with the time of each commit and the waking of whoever waits for one.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use anyhow::Result;
use lru::LruCache;
use parking_lot::Mutex;
use tracing::error;
use wvm_store::{Batch, Changes, Conflict, Reader, Room, Store, Write};
use wvm_worklet::{custody::Wait, topics::TopicRecord};

use crate::{Env, notifier::Notifier};

/// How long to wait before trying again after the journal has failed.
pub const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(1);

const TOPICS_REMEMBERED: NonZeroUsize = NonZeroUsize::new(1024).expect("not zero");

pub struct Journal {
    env: Arc<Env>,
    store: Store,
    notifier: Arc<Notifier>,
    /// Whether each of these topics had any record, with the generation from before that was read.
    has_records: Mutex<LruCache<String, (bool, u64)>>,
}

impl Journal {
    /// `on_commit` is told what each commit changed, so that no writer has to tell another part by hand.
    pub(crate) fn new(
        env: Arc<Env>,
        store: Store,
        on_commit: impl Fn(&Changes) + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let notifier = Arc::<Notifier>::default();
        let waiters = notifier.clone();
        store.on_commit(move |changes| {
            waiters.on_commit(changes);
            on_commit(changes);
        })?;
        Ok(Arc::new(Self { env, store, notifier, has_records: Mutex::new(LruCache::sparse(TOPICS_REMEMBERED)) }))
    }

    /// A lookup by key, which is quick enough for any task.
    pub fn read<T>(&self, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        self.store.read(read)
    }

    /// A lookup among the records of one topic, which gives the default if the topic has none. A run asks at each turn
    /// whether it has been cancelled, edited or resolved, and nearly always has no record at all, so that is remembered.
    /// The answer allows for every commit up to the present generation, and may lack one that has yet to be announced.
    pub fn read_topic<T: Default>(&self, topic: &str, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        let known = self.has_records.lock().get(topic).copied();
        let has_records = match known {
            Some((has_records, generation)) if has_records || !self.notifier.may_have_changed(topic, generation) => {
                has_records
            }
            _ => {
                let generation = self.generation();
                let has_records = self.read(|journal| journal.has_records(topic))?;
                self.has_records.lock().put(topic.to_owned(), (has_records, generation));
                has_records
            }
        };
        if has_records { self.read(read) } else { Ok(T::default()) }
    }

    /// A read that may take a while.
    pub async fn scan<T: Send + 'static>(
        &self,
        read: impl FnOnce(Reader<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.store.scan(read).await
    }

    fn batch(&self, writes: Vec<Write>) -> Batch {
        let clock = self.env.clock().read();
        Batch::new(clock.now, clock.steps, writes)
    }

    pub async fn commit(&self, writes: Vec<Write>) -> Result<Changes> {
        self.store.commit(self.batch(writes)).await
    }

    pub async fn try_commit(&self, writes: Vec<Write>) -> Result<Result<Changes, Conflict>> {
        self.store.try_commit(self.batch(writes)).await
    }

    /// Commits writes that hold nothing up, and so may wait to share another commit's sync.
    pub async fn commit_unhurried(&self, writes: Vec<Write>) -> Result<Changes> {
        self.store.commit(self.batch(writes).unhurried()).await
    }

    /// Commits writes that must fail rather than take the last of a full disk's reserve.
    pub async fn commit_sparing_reserve(&self, writes: Vec<Write>) -> Result<Changes> {
        self.store.commit(self.batch(writes).sparing_reserve()).await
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

    /// A waiter reads this before it reads the records, and then waits for a later generation.
    pub fn generation(&self) -> u64 {
        self.notifier.generation()
    }

    /// Ends when the topic may have changed since `generation`.
    pub async fn changed(&self, topic: &str, generation: u64) {
        self.notifier.changed(topic, generation).await;
    }

    /// Ends when the wait may be over. `generation` is from before the wait was decided on.
    pub async fn wait(&self, wait: &Wait, generation: u64) {
        self.notifier.wait(&self.env, wait, generation).await;
    }

    /// Why the journal cannot be written, if it cannot.
    pub fn fault(&self) -> Option<String> {
        self.store.fault()
    }

    pub fn room(&self) -> Room {
        self.store.room()
    }

    /// Has rows set aside as soon as a read finds them damaged, even if nothing else is being committed.
    pub async fn set_damage_aside(self: Arc<Self>) {
        loop {
            self.store.met_damage().await;
            retry_forever(|| self.commit(Vec::new())).await;
            tokio::time::sleep(PAUSE_AFTER_FAULT).await;
        }
    }

    /// Finishes the commits that are queued, and leaves the whole journal in its one file.
    pub async fn close(&self) -> Result<()> {
        self.store.close().await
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
