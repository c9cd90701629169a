//! Stores a long trail in pages, each written once, so that a commit does not grow with the route behind it.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use rusqlite::{Connection, params};
use wvm_types::{Blob, Digest, RunId};
use wvm_worklet::{
    Run,
    wire::{Envelope, PAGE, Parcel, TrailDelta},
};

/// An envelope, and the head of its trail at the end of each full page.
#[derive(Clone)]
pub struct Paged(Arc<(Envelope, Vec<Digest>)>);

impl Paged {
    pub fn of(run: &Run) -> Self {
        let heads = (1..=run.envelope().trail.len() / PAGE).map(|page| run.head_after(page * PAGE));
        Self(Arc::new((run.envelope().clone(), heads.collect())))
    }

    pub fn whole(&self) -> &Envelope {
        &self.0.0
    }

    fn page(&self, index: usize, state: Blob) -> Vec<u8> {
        let (Envelope { charter, launch, trail, .. }, heads) = &*self.0;
        let trail = trail.iter().skip(index * PAGE).take(PAGE).cloned().collect();
        match index.checked_sub(1) {
            Some(before) => TrailDelta { after: heads[before], trail, state }.encode(),
            None => Envelope { charter: charter.clone(), launch: launch.clone(), trail, state }.encode(),
        }
    }

    /// Writes the full pages that are not there, and gives the rest, which [`load`] takes.
    pub fn store(&self, db: &Connection, run: RunId) -> Result<Vec<u8>> {
        let (envelope, heads) = &*self.0;
        for (index, head) in heads.iter().enumerate().rev() {
            let (run, head) = (run.to_string(), head.to_string());
            if db.prepare_cached("SELECT 1 FROM pages WHERE run = ? AND head = ?")?.exists([&run, &head])? {
                break;
            }
            let mut insert = db.prepare_cached("INSERT INTO pages VALUES (?, ?, ?)")?;
            insert.execute(params![run, head, self.page(index, Blob::default())])?;
        }
        Ok(self.page(heads.len(), envelope.state.clone()))
    }
}

pub fn load(db: &Connection, run: &str, rest: &[u8]) -> Result<Envelope> {
    let (mut parcel, mut deltas) = (Parcel::decode(rest)?, Vec::new());
    let mut envelope = loop {
        match parcel {
            Parcel::Whole(envelope) => break envelope,
            Parcel::TrailDelta(delta) => {
                let mut select = db.prepare_cached("SELECT page FROM pages WHERE run = ? AND head = ?")?;
                let page = select.query_row([run, &delta.after.to_string()], |row| row.get::<_, Vec<u8>>(0));
                parcel = Parcel::decode(&page.context("a page of the trail is missing")?)?;
                deltas.push(delta);
            }
        }
    };
    for TrailDelta { trail, state, .. } in deltas.into_iter().rev() {
        envelope.trail.extend(trail);
        envelope.state = state;
    }
    Ok(envelope)
}
