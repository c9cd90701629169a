//! The members that have been shut out.

use std::collections::HashMap;

use parking_lot::RwLock;

use crate::{Identity, Kind, Name, Time, TrustError, limits};

/// A revocation is of all that was certified for a name until then, so that the name can be enrolled again.
#[derive(Default)]
pub struct Revocations(RwLock<HashMap<(Kind, Name), Time>>);

impl Revocations {
    pub fn add(&self, kind: Kind, name: Name, at: Time) {
        self.0.write().entry((kind, name)).and_modify(|known| *known = at.max(*known)).or_insert(at);
    }

    /// When a name was last revoked.
    pub fn latest(&self, kind: Kind, name: &Name) -> Option<Time> {
        self.0.read().get(&(kind, name.clone())).copied()
    }

    pub fn check(&self, holder: &Identity) -> Result<(), TrustError> {
        match self.latest(holder.kind, &holder.name).filter(|at| holder.not_before + limits::CLOCK_SKEW <= *at) {
            Some(at) => Err(TrustError::Revoked { holder: holder.to_string(), at }),
            None => Ok(()),
        }
    }
}
