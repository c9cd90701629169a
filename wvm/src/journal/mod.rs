//! The host's one SQLite file. A single writer commits whatever is queued with one sync.

pub mod audit;
pub mod backup;
pub mod bindings;
pub mod custody;
pub mod dead_letters;
pub mod events;
pub mod gauges;
pub mod leases;
pub mod members;
pub mod once;
pub mod outbox;
pub mod pages;
pub mod parked;
pub mod runs;
pub mod topics;
pub mod tuples;

mod opening;
mod reserve;

use std::{
    path::Path,
    sync::{Arc, OnceLock, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow};
use parking_lot::Mutex;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use wvm_types::limits;

/// How long an unhurried write may wait to share another's sync.
const PATIENCE: Duration = Duration::from_millis(25);

/// Told whether the commit succeeded.
type Done = Box<dyn FnOnce(Result<(), &str>)>;

/// Makes a change, and says whether that succeeded: if not, it alone is rolled back.
type Apply = Box<dyn FnOnce(Result<&Connection, &str>) -> (bool, Done) + Send>;

struct Write {
    apply: Apply,
    urgent: bool,
    _place: OwnedSemaphorePermit,
}

pub struct Journal {
    queue: mpsc::SyncSender<Write>,
    places: Arc<Semaphore>,
    lookups: Mutex<Connection>,
    scans: Arc<Mutex<Connection>>,
    ailments: Arc<Ailments>,
}

impl Journal {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let writer = opening::writer(path)?;
            let (lookups, scans) = (Mutex::new(opening::reader(path)?), Arc::new(Mutex::new(opening::reader(path)?)));
            let (queue, writes) = mpsc::sync_channel(limits::JOURNAL_QUEUE);
            audit::interrupt(&writer)?;
            reserve::replenish(&writer, path, true)?;
            let ailments = Arc::<Ailments>::default();
            let (told, path) = (ailments.clone(), path.to_owned());
            std::thread::Builder::new()
                .name("journal".into())
                .spawn(move || write_all(writer, &path, &writes, &told))?;
            anyhow::Ok(Self {
                queue,
                places: Arc::new(Semaphore::new(limits::JOURNAL_QUEUE)),
                lookups,
                scans,
                ailments,
            })
        };
        open().with_context(|| format!("cannot open the journal {}", path.display()))
    }

    /// Applies `change` whole or not at all, and returns once that is on disk.
    pub async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.enqueue(true, change).await
    }

    /// The same, for a change that holds nothing up. It keeps its place in the order.
    pub async fn write_unhurried(&self, change: impl FnOnce(&Connection) -> Result<()> + Send + 'static) -> Result<()> {
        self.enqueue(false, change).await
    }

    async fn enqueue<T: Send + 'static>(
        &self,
        urgent: bool,
        change: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let ((reply, result), ailments) = (oneshot::channel(), self.ailments.clone());
        let apply = Box::new(move |db: Result<&Connection, &str>| {
            let result = db.map_err(|why| anyhow!("{why}")).and_then(change).inspect_err(|why| ailments.note(why));
            let applied = result.is_ok();
            let done = |commit: Result<(), &str>| {
                let committed = result.and_then(|value| commit.map(|()| value).map_err(|why| anyhow!("{why}")));
                drop(reply.send(committed));
            };
            (applied, Box::new(done) as Done)
        });
        let place = self.places.clone().acquire_owned().await?;
        // With a place in hand this does not block. If the writer has gone, dropping the write says so.
        let _ = self.queue.send(Write { apply, urgent, _place: place });
        result.await.context("the journal has stopped")?.context("cannot write to the journal")
    }

    pub fn fault(&self) -> Option<String> {
        self.ailments.damage.get().cloned().or_else(|| self.ailments.last_commit.lock().clone())
    }

    /// A lookup by key, which is quick enough for any thread.
    pub fn look<T>(&self, read: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        read(&self.lookups.lock()).inspect_err(|why| self.ailments.note(why)).context("cannot read the journal")
    }

    /// A read that may take a while.
    pub async fn scan<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let db = self.scans.clone();
        tokio::task::spawn_blocking(move || read(&db.lock()))
            .await?
            .inspect_err(|why| self.ailments.note(why))
            .context("cannot read the journal")
    }
}

/// Why the journal cannot be written, if it cannot.
#[derive(Default)]
struct Ailments {
    last_commit: Mutex<Option<String>>,
    /// Once there is any, nothing more is written.
    damage: OnceLock<String>,
}

impl Ailments {
    fn note(&self, why: &anyhow::Error) {
        if opening::is_damage(why) {
            self.damage.get_or_init(|| format!("{}: {why:#}", opening::DAMAGED));
        }
    }
}

fn write_all(mut db: Connection, path: &Path, writes: &mpsc::Receiver<Write>, ailments: &Ailments) {
    while let Ok(first) = writes.recv() {
        let (mut batch, until) = (vec![first], Instant::now() + PATIENCE);
        while batch.last().is_some_and(|write| !write.urgent)
            && let Ok(next) = writes.recv_timeout(until.saturating_duration_since(Instant::now()))
        {
            batch.push(next);
        }
        batch.extend(writes.try_iter());
        let (mut batch, mut waiting) = (batch.into_iter(), Vec::new());
        let outcome = match ailments.damage.get() {
            Some(damage) => Err(damage.clone()),
            None => commit(&mut db, &mut batch, &mut waiting).map_err(|error| error.to_string()),
        };
        *ailments.last_commit.lock() = outcome.clone().err();
        let outcome = outcome.as_ref().map(drop).map_err(String::as_str);
        waiting.extend(batch.map(|write| (write.apply)(outcome.map(|()| &db)).1));
        waiting.into_iter().for_each(|done| done(outcome));
        if ailments.damage.get().is_none() {
            reserve::replenish(&db, path, false).unwrap_or_else(|why| ailments.note(&why));
        }
    }
}

/// On an error, the writes that it did not reach are left in `batch`.
fn commit(
    db: &mut Connection,
    batch: &mut impl Iterator<Item = Write>,
    waiting: &mut Vec<Done>,
) -> rusqlite::Result<()> {
    let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let run = |sql: &str| transaction.prepare_cached(sql)?.execute([]);
    for write in batch {
        let begun = run("SAVEPOINT one");
        let (applied, done) = (write.apply)(begun.as_ref().map(|_| &*transaction).map_err(|_| "cannot begin"));
        waiting.push(done);
        begun?;
        if !applied {
            // If SQLite has given up the whole transaction, this fails too, and so does the batch.
            run("ROLLBACK TO one")?;
        }
        run("RELEASE one")?;
    }
    transaction.commit()
}

/// Parses a column that holds the text of one of our types.
fn parse<T: std::str::FromStr<Err = String>>(text: &str) -> Result<T> {
    text.parse().map_err(anyhow::Error::msg)
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;
    use wvm_types::Time;

    use super::*;

    #[tokio::test]
    async fn a_write_that_fails_leaves_nothing_and_spoils_no_other() {
        let dir = tempfile::tempdir().unwrap();
        let journal = Journal::open(&dir.path().join("journal")).unwrap();
        let write = |key: &'static str| {
            journal.write(move |db| {
                once::settle(db, key, b"", Time::default())?;
                ensure!(key != "bad");
                Ok(())
            })
        };
        let (a, bad, b) = tokio::join!(write("a"), write("bad"), write("b"));
        assert!(a.is_ok() && bad.is_err() && b.is_ok());
        let found = ["a", "bad", "b"].map(|key| journal.look(|db| once::answer(db, key)).unwrap().is_some());
        assert_eq!(found, [true, false, true]);
    }

    #[test]
    fn a_journal_from_a_later_release_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 99").unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(format!("{:#}", Journal::open(&path).err().unwrap()).contains("upgrade wvm"));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
