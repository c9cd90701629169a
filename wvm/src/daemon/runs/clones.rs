//! Sends a run's clones out, and gathers the entries that they bring back.

use std::{pin::pin, sync::Arc};

use anyhow::Result;
use rusqlite::Connection;
use tracing::error;
use wvm_fleet::clock;
use wvm_types::{Name, Time, to_json};
use wvm_worklet::{
    Reason, Run,
    custody::{Custody, Input},
};

use super::{Held, NotTaken, held::REMEMBER};
use crate::{daemon::Node, journal::once};

pub const JOINS_PATH: &str = "/peer/v1/joins";

/// Where the entry of one host in the run's present wave is kept.
fn key(run: &Run, host: &Name) -> String {
    format!("join/{}/{host}", run.fork_point())
}

impl Held {
    /// The clones and the fact that they were made share one commit, so a crash neither loses nor repeats them.
    pub(super) async fn fork(&self, runs: Vec<Run>) {
        let world = self.node.certified_world().await;
        // The run has been acknowledged, so its clones are taken even past the limit.
        let hold = |run: Run| {
            let (leg, room) = (run.trail.len() as u32, self.node.board.room(run.envelope().size()));
            Self::new(&self.node, Custody::take(run, &world), leg, room)
        };
        let clones: Vec<Self> = runs.into_iter().map(hold).collect();
        let commits: Arc<Vec<_>> =
            Arc::new(clones.iter().map(Self::first_commit).chain([self.to_commit(None)]).collect());
        let write = || {
            let commits = commits.clone();
            self.node
                .journal
                .write(move |db: &Connection| commits.iter().map(|it| it.apply(db)).collect::<Result<Vec<bool>>>())
        };
        for (clone, claimed) in clones.into_iter().zip(self.insist(write).await) {
            clone.start_with(if claimed { Input::Wake } else { Input::Claimed(false) });
        }
    }

    /// Waits until at least one more entry is back, or until `wake`.
    pub(super) async fn gather(&mut self, wake: Option<Time>) {
        let seat = self.node.board.seat(self.run().id);
        loop {
            let mut mail = pin!(seat.mail.notified());
            mail.as_mut().enable();
            match self.adopt_all() {
                Ok(true) => return,
                Ok(false) => {}
                Err(why) => error!(run = %self.run().id, "{why:#}"),
            }
            tokio::select! {
                () = mail => {}
                () = clock::sleep_until(wake.unwrap_or_default()), if wake.is_some() => return,
            }
        }
    }

    fn adopt_all(&mut self) -> Result<bool> {
        let keys: Vec<String> = self.run().clones_out().iter().map(|host| key(self.run(), host)).collect();
        let mut adopted = false;
        for key in keys {
            if let Some(entry) = self.node.journal.look(|db| once::answer(db, &key))? {
                self.custody.adopt(serde_json::from_slice(&entry)?, &self.node.verifier)?;
                adopted = true;
            }
        }
        Ok(adopted)
    }
}

impl Node {
    /// Keeps the entry at the end of a clone's envelope, for the run that waits for it here.
    pub async fn take_back(&self, envelope: &[u8]) -> Result<(), NotTaken> {
        let clone = self.verifier.open(envelope)?;
        let (host, entry) = (clone.last_clone().filter(|_| *clone.witness() == self.name))
            .ok_or_else(|| Reason::Unauthorized.because("this is not a clone that left this host"))?;
        let (key, entry, keep_until) =
            (key(&clone, host), to_json(entry), clone.last_moment().max(clock::now()) + REMEMBER);
        self.journal.write(move |db| once::settle(db, &key, &entry, keep_until)).await?;
        self.board.seat(clone.id).mail.notify_waiters();
        Ok(())
    }
}
