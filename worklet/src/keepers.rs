//! A lock with several keepers. Its slots are numbered, and a run needs a majority of the keepers for the same slot.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use wvm_types::{Document, Kind, Name, RunId, Signed};

use crate::{Run, Verifier, witness::majority};

/// A keeper has committed that a slot is a run's, until the run's report comes or its last moment has passed.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub run: RunId,
    pub lock: Name,
    pub slot: u32,
}

impl Document for Grant {
    const PURPOSE: &str = "grant of a lock's slot";
    const SIGNED_BY: Kind = Kind::Host;
}

impl Verifier {
    /// The slot that a majority of the run's keepers have granted it.
    pub fn granted_slot(&self, run: &Run, grants: &[Signed]) -> Result<u32, String> {
        let lock = run.plan.lock.as_ref().ok_or("the run has no lock")?;
        let mut keepers = BTreeSet::new();
        let mut slots = BTreeSet::new();
        for signed in grants.iter().take(lock.keepers.len()) {
            let (grant, keeper) = self.trust.open::<Grant>(signed).map_err(|why| why.to_string())?;
            if grant.run == run.id && grant.lock == lock.name && lock.keepers.contains(&keeper.name) {
                keepers.insert(keeper.name.clone());
                slots.insert(grant.slot);
            }
        }
        let has_majority = slots.len() == 1 && keepers.len() >= majority(lock.keepers.len());
        let slot = slots.first().filter(|slot| has_majority && **slot < lock.lock().slots);
        slot.copied().ok_or_else(|| format!("no majority of its keepers granted one slot of the lock `{}`", lock.name))
    }
}
