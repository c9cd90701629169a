//! Writes each signed document of a run once. A page has the entries that were new at one commit, under the head of the trail
//! after them, and names the head that it follows. The first page has the charter. The row of a custody or of an update has
//! only the state and the head, so no commit grows with the route behind it, and the clones of a run share its pages.

use anyhow::{Context as _, Result};
use rusqlite::{OptionalExtension as _, params};
use wvm_types::{Blob, RunId};
use wvm_worklet::{
    ChainedEnvelope,
    wire::{Envelope, Parcel, TrailDelta},
};

use crate::{Reader, batch::Transaction};

impl Reader<'_> {
    /// Puts an envelope together from what its row has and the pages that this follows. A row of release 0.1 may have it all.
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
    /// How many entries the pages that are here have of this trail. Nothing if they lack even its launch.
    fn paged_entries(&self, run: &str, chained: &ChainedEnvelope) -> Result<Option<usize>> {
        if !self.db.prepare_cached("SELECT 1 FROM pages WHERE run = ?")?.exists([run])? {
            return Ok(None);
        }
        let mut select = self.db.prepare_cached("SELECT 1 FROM pages WHERE run = ? AND head = ?")?;
        for count in (0..=chained.whole().trail.len()).rev() {
            if select.exists([run, &chained.head_after(count).to_string()])? {
                return Ok(Some(count));
            }
        }
        Ok(None)
    }

    /// Writes a page with what is new of the envelope, and gives the rest, for the caller's own row.
    pub(super) fn save_pages(&self, run: RunId, chained: &ChainedEnvelope) -> Result<Vec<u8>> {
        let (run, Envelope { charter, launch, trail, state }) = (run.to_string(), chained.whole());
        let head = chained.head_after(trail.len());
        let page = match self.paged_entries(&run, chained)? {
            Some(count) if count == trail.len() => None,
            Some(count) => {
                let (after, trail) = (chained.head_after(count), trail[count..].to_vec());
                Some(TrailDelta { after, trail, state: Blob::default() }.encode())
            }
            None => {
                let (charter, launch, trail) = (charter.clone(), launch.clone(), trail.clone());
                Some(Envelope { charter, launch, trail, state: Blob::default() }.encode())
            }
        };
        if let Some(page) = page {
            let sql = "INSERT INTO pages VALUES (?1, ?2, ?3, checksum(?1, ?2, ?3))";
            self.execute(sql, params![run, head.to_string(), page])?;
        }
        Ok(TrailDelta { after: head, trail: Vec::new(), state: state.clone() }.encode())
    }
}
