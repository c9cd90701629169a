//! The `store` adapter, and keeping a mirror in step with its owner. Of two writes to a key, the later stands on both.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, ensure};
use futures_util::future::join_all;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use wvm_adapters::daemon::Transaction;
use wvm_fleet::clock;
use wvm_jacket::TUPLE;
use wvm_types::{Effect, Identity, Name, Span, limits, to_json};
use wvm_worklet::topics;

use super::{Node, peers::TRANSFER};
use crate::journal::{
    self,
    tuples::{Change, REMEMBER, Store},
};

pub const MIRRORS_PATH: &str = "/peer/v1/mirrors";
const RECONCILE_EVERY: Duration = Duration::from_millis(500);
/// How old the note of the last reconciliation may be when nothing has changed.
const NOTE_EVERY: Span = Span::minutes(60);

/// A mirror's own changes, and how far it has taken its owner's.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Swap {
    store: Name,
    taken: i64,
    changes: Vec<Change>,
}

impl Node {
    fn on_store<T, F: FnOnce(&mut Store<'_>) -> Result<T>>(
        &self,
        name: &Name,
        work: F,
    ) -> impl FnOnce(&Connection) -> Result<T> + use<T, F> {
        let is_mirrored =
            self.settings().adapters.stores().get(name).is_some_and(|it| it.owner.is_some() || it.mirrors.is_some());
        let (name, me) = (name.clone(), self.name.clone());
        move |db| work(&mut Store { db, name: &name, me: &me, now: clock::now(), is_mirrored })
    }

    /// Commits a change to a store, and wakes whoever waits for its tuples.
    async fn change_store<T: Send + 'static>(
        &self,
        name: &Name,
        work: impl FnOnce(&mut Store<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let topic = topics::event(&format!("{TUPLE}{name}"));
        let (touched, work) = (topic.clone(), self.on_store(name, work));
        let changed = self
            .journal
            .write(move |db| journal::topics::touch(db, &touched, clock::now()).and_then(|()| work(db)))
            .await;
        changed.inspect(|_| self.ring(&topic))
    }

    pub(super) async fn use_store(&self, name: &Name, effect: Effect, transaction: Transaction) -> Result<()> {
        let perform = move |store: &mut Store<'_>| transaction(store, clock::now()).map_err(anyhow::Error::msg);
        match effect {
            Effect::Read => self.journal.scan(self.on_store(name, perform)).await,
            Effect::Change => self.change_store(name, perform).await,
        }
    }

    /// The owner's side. Gives its changes that the mirror has yet to take.
    pub async fn swap(
        &self,
        mirror: &Identity,
        Swap { store, taken, changes }: Swap,
    ) -> Result<Result<Vec<Change>, String>> {
        if !self
            .settings()
            .adapters
            .stores()
            .get(&store)
            .and_then(|it| it.mirrors.as_ref())
            .is_some_and(|it| it.matches(mirror))
        {
            return Ok(Err(format!(
                "{} is not among the `mirrors` of [adapters.store.{store}] on {}",
                mirror.name, self.name
            )));
        }
        let latest = (clock::now() + limits::CLOCK_SKEW).as_millis();
        let is_sound = |it: &Change| {
            it.writer == mirror.name
                && it.key.len() <= limits::KEY_BYTES
                && it.tuple.iter().all(|it| limits::check_json("", &it.value, limits::TUPLE_BYTES).is_ok())
        };
        if !changes.iter().all(|it| is_sound(it) && it.stamp <= latest) {
            return Ok(Err(format!(
                "a change is malformed, or the clock of {} is over {} ahead",
                mirror.name,
                limits::CLOCK_SKEW
            )));
        }
        if !changes.is_empty() {
            self.change_store(&store, |store| store.merge(changes)).await?;
        }
        self.journal.scan(self.on_store(&store, move |store| store.changes(taken))).await.map(Ok)
    }

    /// Says whether there may be more to swap.
    async fn reconcile(&self, store: &Name, owner: &Name) -> Result<bool> {
        ensure!(*owner != self.name, "it is its own `owner`");
        let ((taken, given, reconciled), now) =
            (self.journal.look(self.on_store(store, |store| store.progress(owner)))?, clock::now());
        if reconciled.is_some_and(|time| now > time + REMEMBER) {
            self.ask(owner, "/v1/ping", None, TRANSFER).await.map_err(anyhow::Error::msg)?;
            let owner = owner.clone();
            return self.change_store(store, move |store| store.start_afresh(&owner, given)).await.map(|()| true);
        }
        let mut changes = self.journal.scan(self.on_store(store, move |store| store.changes(given))).await?;
        let reached = changes.last().map_or(given, |it| it.position);
        changes.retain(|it| it.writer == self.name);
        let swap = to_json(&Swap { store: store.clone(), taken, changes });
        let answer = self.ask(owner, MIRRORS_PATH, Some(swap.into()), TRANSFER).await.map_err(anyhow::Error::msg)?;
        let theirs: Vec<Change> = serde_json::from_slice(&answer).context("its answer cannot be read")?;
        let progress = (theirs.last().map_or(taken, |it| it.position), reached);
        if progress != (taken, given) || reconciled.is_none_or(|time| now > time + NOTE_EVERY) {
            let owner = owner.clone();
            self.change_store(store, move |store| {
                store.merge(theirs).and_then(|()| store.set_progress(&owner, progress))
            })
            .await?;
        }
        Ok(progress != (taken, given))
    }

    pub(super) async fn reconcile_mirrors(self: Arc<Self>) {
        let mut troubles = HashMap::<Name, bool>::new();
        loop {
            let (generation, settings) = (self.notifier.generation(), self.settings());
            let mirrors: Vec<_> =
                settings.adapters.stores().iter().filter_map(|(store, it)| Some((store, it.owner.as_ref()?))).collect();
            if mirrors.is_empty() {
                self.notified(topics::MAINTENANCE, generation).await;
                continue;
            }
            let results = join_all(mirrors.iter().map(|(store, owner)| self.reconcile(store, owner))).await;
            for ((store, owner), result) in mirrors.iter().zip(&results) {
                match (result, troubles.insert((*store).clone(), result.is_err()).unwrap_or_default()) {
                    (Err(why), false) => warn!(%store, %owner, "the mirror works alone for now: {why:#}"),
                    (Ok(_), true) => info!(%store, %owner, "the mirror is in touch again"),
                    _ => {}
                }
            }
            if !results.iter().any(|result| matches!(result, Ok(true))) {
                tokio::time::sleep(RECONCILE_EVERY).await;
            }
        }
    }
}
