//! The `store` adapter, and keeping a mirror in step with its owner. Of two writes to a key, the later stands on both.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use tracing::{info, warn};
use wvm_adapters::daemon::{Transaction, store::Store};
use wvm_protocol::{
    peer::{self, MirroredChange, Swap},
    routes,
};
use wvm_store::{DELETIONS_KEPT, MirrorProgress, TupleChange, TupleStore, TupleWrite, Write};
use wvm_types::{Effect, Identity, Name, Span, limits};

use crate::{Basics, CurrentSettings, Env, Journal, Peers, TRANSFER};

const RECONCILE_EVERY: Duration = Duration::from_millis(500);
/// How old the note of the last reconciliation may be when nothing has changed.
const NOTE_EVERY: Span = Span::minutes(60);

fn to_wire(changes: Vec<TupleChange>) -> Vec<MirroredChange> {
    let convert =
        |TupleChange { key, position, stamp, writer, tuple }| MirroredChange { key, position, stamp, writer, tuple };
    changes.into_iter().map(convert).collect()
}

fn merge(changes: Vec<MirroredChange>) -> TupleWrite {
    let convert =
        |MirroredChange { key, position, stamp, writer, tuple }| TupleChange { key, position, stamp, writer, tuple };
    TupleWrite::Merge(changes.into_iter().map(convert).collect())
}

pub struct TupleStores {
    env: Arc<Env>,
    /// This host.
    name: Name,
    journal: Arc<Journal>,
    peers: Arc<Peers>,
    settings: CurrentSettings,
}

impl TupleStores {
    pub(crate) fn new(basics: &Basics) -> Arc<Self> {
        Arc::new(Self {
            env: basics.env.clone(),
            name: basics.name.clone(),
            journal: basics.journal.clone(),
            peers: basics.peers.clone(),
            settings: basics.settings.clone(),
        })
    }

    fn tuple_store(&self, name: &Name) -> TupleStore {
        let settings = self.settings.get();
        let is_mirrored =
            settings.machine.stores().get(name).is_some_and(|it| it.owner.is_some() || it.mirrors.is_some());
        TupleStore { name: name.clone(), host: self.name.clone(), is_mirrored }
    }

    async fn write_tuples(&self, name: &Name, writes: Vec<TupleWrite>) -> Result<()> {
        let store = self.tuple_store(name);
        self.journal
            .commit(writes.into_iter().map(|write| Write::Tuples(store.clone(), write)).collect())
            .await
            .map(drop)
    }

    async fn changes_after(&self, store: &Name, position: i64) -> Result<Vec<MirroredChange>> {
        let store = store.clone();
        self.journal.scan(move |journal| journal.tuple_changes(&store, position)).await.map(to_wire)
    }

    /// Performs a junction's request on a store.
    pub async fn perform(&self, name: &Name, effect: Effect, request: Transaction) -> Result<()> {
        let store = self.tuple_store(name);
        let now = self.env.now();
        match effect {
            Effect::Read => self.journal.scan(move |journal| journal.read_tuples(&store, now, request)).await,
            Effect::Change => self.write_tuples(name, vec![TupleWrite::Request(request)]).await,
        }
    }

    /// The owner's side of a swap. It gives the changes that the mirror has yet to take, or why it refuses.
    pub async fn swap(&self, mirror: &Identity, swap: Swap) -> Result<Result<Vec<MirroredChange>, String>> {
        let Swap { store, taken, changes } = swap;
        let mirrors = self.settings.get().machine.stores().get(&store).and_then(|it| it.mirrors.clone());
        if !mirrors.is_some_and(|mirrors| mirrors.matches(mirror)) {
            return Ok(Err(format!(
                "{} is not among the `mirrors` of [adapters.store.{store}] on {}",
                mirror.name, self.name
            )));
        }
        let latest = (self.env.now() + limits::CLOCK_SKEW).as_millis();
        let is_sound = |change: &MirroredChange| {
            change.writer == mirror.name
                && change.stamp <= latest
                && change.key.len() <= limits::KEY_BYTES
                && change.tuple.iter().all(|it| limits::check_json("", &it.value, limits::TUPLE_BYTES).is_ok())
        };
        if !changes.iter().all(is_sound) {
            return Ok(Err(format!(
                "a change is malformed, or the clock of {} is over {} ahead",
                mirror.name,
                limits::CLOCK_SKEW
            )));
        }
        if !changes.is_empty() {
            self.write_tuples(&store, vec![merge(changes)]).await?;
        }
        self.changes_after(&store, taken).await.map(Ok)
    }

    /// The mirror's side of a swap. It says whether there may be more to swap.
    pub async fn reconcile(&self, store: &Name, owner: &Name) -> Result<bool> {
        ensure!(*owner != self.name, "it is its own `owner`");
        let now = self.env.now();
        let (before, reconciled) = self.journal.read(|journal| journal.mirror_progress(store, owner))?;
        if reconciled.is_some_and(|time| now > time + DELETIONS_KEPT) {
            self.peers.ask(owner, routes::PING, TRANSFER).await.map_err(anyhow::Error::msg)?;
            let start_afresh = TupleWrite::StartAfresh { owner: owner.clone(), given: before.given };
            return self.write_tuples(store, vec![start_afresh]).await.map(|()| true);
        }
        let mut changes = self.changes_after(store, before.given).await?;
        let given = changes.last().map_or(before.given, |change| change.position);
        changes.retain(|change| change.writer == self.name);
        let swap = Swap { store: store.clone(), taken: before.taken, changes };
        let theirs =
            self.peers.ask(owner, peer::SWAP_TUPLES.json(&swap), TRANSFER).await.map_err(anyhow::Error::msg)?;
        let progress = MirrorProgress { taken: theirs.last().map_or(before.taken, |change| change.position), given };
        if progress != before || reconciled.is_none_or(|time| now > time + NOTE_EVERY) {
            let note = TupleWrite::SetProgress { owner: owner.clone(), progress };
            self.write_tuples(store, vec![merge(theirs), note]).await?;
        }
        Ok(progress != before)
    }

    /// Keeps each mirror on this host in step with its owner.
    pub(crate) async fn reconcile_mirrors(self: Arc<Self>) {
        let mut settings = self.settings.changes();
        let mut cut_off = BTreeSet::new();
        loop {
            let owner_of = |(store, settings): (&Name, &Store)| Some((store.clone(), settings.owner.clone()?));
            let mirrors: Vec<(Name, Name)> =
                settings.borrow_and_update().machine.stores().iter().filter_map(owner_of).collect();
            if mirrors.is_empty() {
                let _ = settings.changed().await;
                continue;
            }
            let results = join_all(mirrors.iter().map(|(store, owner)| self.reconcile(store, owner))).await;
            for ((store, owner), result) in mirrors.iter().zip(&results) {
                match result {
                    Err(why) if cut_off.insert(store.clone()) => {
                        warn!(%store, %owner, "the mirror works alone for now: {why:#}");
                    }
                    Ok(_) if cut_off.remove(store) => info!(%store, %owner, "the mirror is in touch again"),
                    _ => {}
                }
            }
            if !results.iter().any(|result| matches!(result, Ok(true))) {
                tokio::time::sleep(RECONCILE_EVERY).await;
            }
        }
    }
}
