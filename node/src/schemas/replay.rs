//! This host's dead letters: showing them, and feeding them in again.

use std::sync::Arc;

use anyhow::Result;
use wvm_gauges::{Nature, Signal};
use wvm_protocol::{DeadLetter, Replayed};
use wvm_schemas::Reason;
use wvm_store::DeadLetterRow;
use wvm_types::{Identity, limits};

use super::{Schemas, Unread};
use crate::gauges::Engine;

/// As many as surely fit in a page.
const AT_ONCE: usize = limits::PAGE_BYTES / limits::EVENT_BYTES / 2;

impl Schemas {
    async fn letters_for(
        &self,
        (operator, operation): (&Identity, &str),
        positions: &[i64],
    ) -> Result<Vec<DeadLetterRow>> {
        let (positions, settings) = (positions.to_vec(), self.settings.get());
        let mut letters = self.journal.scan(move |journal| journal.dead_letters(&positions)).await?;
        letters.retain(|it| settings.machine.guard(operator, operation, &it.event.kind).is_ok());
        Ok(letters)
    }

    /// The latest that `reader` may see, up to `count` and the size of a page.
    pub async fn dead_letters(&self, reader: &Identity, kind: Option<String>, count: usize) -> Result<Vec<DeadLetter>> {
        let positions = self.journal.scan(move |journal| journal.dead_letter_positions(kind.as_deref())).await?;
        let (mut letters, mut bytes) = (Vec::new(), 0);
        for some in positions.rchunks(AT_ONCE) {
            let more = self.letters_for((reader, "subscribe"), some).await?;
            bytes += wvm_types::to_json(&more).len();
            let shown = |DeadLetterRow { event, rejection, at, probe }| DeadLetter { event, rejection, at, probe };
            letters.splice(..0, more.into_iter().map(shown));
            if letters.len() >= count || bytes >= limits::PAGE_BYTES / 2 {
                break;
            }
        }
        Ok(letters.split_off(letters.len().saturating_sub(count)))
    }

    pub async fn replay(self: Arc<Self>, operator: Arc<Identity>, kind: Option<String>) -> Result<Replayed> {
        let positions = self.journal.scan(move |journal| journal.dead_letter_positions(kind.as_deref())).await?;
        let mut replayed = Replayed { host: self.name.clone(), taken: 0, dropped: 0, still_dead: 0 };
        self.bundles.forget_failures();
        for some in positions.chunks(AT_ONCE) {
            let mut letters = self.letters_for((&operator, "publish"), some).await?;
            replayed.still_dead += letters.extract_if(.., |it| it.rejection.reason == Reason::Malformed).count();
            let (taken, verdicts) = self.read(letters.into_iter().map(Unread::from).collect(), take).await?;
            replayed.taken += taken;
            replayed.dropped += verdicts.dropped;
            replayed.still_dead += verdicts.dead;
        }
        Ok(replayed)
    }
}

/// A probe's event is no sample any more, since it does not say how things stand now.
fn take(engine: &mut Engine, passed: Vec<Unread>) -> Result<usize> {
    let count = passed.len();
    for Unread { event, probe, .. } in passed {
        match probe {
            Some((gauge, probe)) => {
                engine.graph.sample((&gauge, &probe), vec![Signal::new(event, Nature::Occurrence)], &mut engine.host);
            }
            None => drop(engine.take(event, &[])?),
        }
    }
    Ok(count)
}
