//! Stores a long trail in pages, each written once, so that a commit does not grow with the route behind it.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use rusqlite::{OptionalExtension as _, params};
use wvm_types::{Blob, Digest, RunId};
use wvm_worklet::{
    Run,
    wire::{Envelope, PAGE, Parcel, TrailDelta},
};

use crate::{Reader, batch::Transaction};

/// An envelope, and the head of its trail at the end of each full page.
pub struct PagedEnvelope {
    envelope: Envelope,
    heads: Vec<Digest>,
}

impl PagedEnvelope {
    pub(crate) fn of(run: &Run) -> Arc<Self> {
        let heads = (1..=run.envelope().trail.len() / PAGE).map(|page| run.head_after(page * PAGE));
        Arc::new(Self { envelope: run.envelope().clone(), heads: heads.collect() })
    }

    pub fn whole(&self) -> &Envelope {
        &self.envelope
    }

    /// The first page has the charter. Each later one follows the head of the page before it.
    fn page(&self, index: usize, state: Blob) -> Vec<u8> {
        let Envelope { charter, launch, trail, .. } = &self.envelope;
        let trail = trail.iter().skip(index * PAGE).take(PAGE).cloned().collect();
        match index.checked_sub(1) {
            Some(before) => TrailDelta { after: self.heads[before], trail, state }.encode(),
            None => Envelope { charter: charter.clone(), launch: launch.clone(), trail, state }.encode(),
        }
    }
}

impl Reader<'_> {
    /// Puts an envelope together from its last page and the full pages before that.
    pub(super) fn envelope(self, run: &str, last_page: &[u8]) -> Result<Envelope> {
        let mut parcel = Parcel::decode(last_page)?;
        let mut deltas = Vec::new();
        let mut envelope = loop {
            match parcel {
                Parcel::Whole(envelope) => break envelope,
                Parcel::TrailDelta(delta) => {
                    let mut select =
                        self.db.prepare_cached("SELECT page FROM intact_pages WHERE run = ? AND head = ?")?;
                    let page = select.query_row([run, &delta.after.to_string()], |row| row.get::<_, Vec<u8>>(0));
                    parcel = Parcel::decode(&page.optional()?.context("a page of the trail is missing")?)?;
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
}

impl Transaction<'_> {
    /// Writes the full pages that are not there yet, and gives the last page, for the caller's own row.
    pub(super) fn save_pages(&self, run: RunId, paged: &PagedEnvelope) -> Result<Vec<u8>> {
        let run = run.to_string();
        for (index, head) in paged.heads.iter().enumerate().rev() {
            let head = head.to_string();
            if self.db.prepare_cached("SELECT 1 FROM pages WHERE run = ? AND head = ?")?.exists([&run, &head])? {
                break;
            }
            let sql = "INSERT OR IGNORE INTO pages VALUES (?1, ?2, ?3, checksum(?1, ?2, ?3))";
            self.execute(sql, params![run, head, paged.page(index, Blob::default())])?;
        }
        Ok(paged.page(paged.heads.len(), paged.envelope.state.clone()))
    }
}
