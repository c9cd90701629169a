//! A witness's signed promise of an epoch, and the check that a majority has given one.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use wvm_types::{Capability, Digest, Document, Incarnation, Kind, Name, RunId, Signed};

use super::{Witness, majority};
use crate::{Rank, Reason::Unauthorized, Refusal, Run, Verifier};

/// The changes that may have begun, by the key of their stop. A stop that launches children or leaves a resident is
/// marked with none.
pub type Marks = BTreeMap<String, Vec<Capability>>;

/// How far a run or a resident has come. The greater is the later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Position {
    pub epoch: i64,
    /// How often a resident has moved.
    pub moves: u32,
    /// The length of a run's trail, or a resident's revision.
    pub length: usize,
}

/// The witness will accept nothing of an earlier epoch, and this is all that it has accepted.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Promise {
    /// The run or the resident.
    pub subject: RunId,
    pub epoch: i64,
    /// The only host that may begin the epoch.
    pub taker: Name,
    pub incarnation: Incarnation,
    pub accepted: Position,
    /// The digest of the trail that it has accepted.
    pub head: Digest,
    pub marks: Marks,
}

impl Document for Promise {
    const PURPOSE: &str = "witness's promise";
    const SIGNED_BY: Kind = Kind::Host;
}

/// The promises of a majority, all for one epoch and one taker.
pub(super) struct Quorum {
    pub epoch: i64,
    pub taker: Name,
    pub promises: Vec<Promise>,
}

impl Verifier {
    /// Opens the promise of one of a run's witnesses, and says whose it is.
    pub fn promise(&self, run: &Run, signed: &Signed) -> Result<(Promise, Name), Refusal> {
        let (promise, signer) = self.trust.open::<Promise>(signed)?;
        let witness = Witness { host: signer.name.clone(), incarnation: promise.incarnation };
        if !run.witnesses().contains(&witness) || !run.witnesses_plan.admits_as_witness(&signer) {
            return Err(
                Unauthorized.because(format!("{} promised an epoch, and is no witness of the run", signer.name))
            );
        }
        Ok((promise, witness.host))
    }

    pub(super) fn quorum(&self, run: &Run, subject: RunId, signed: &[Signed]) -> Result<Quorum, Refusal> {
        let mut witnesses = BTreeSet::new();
        let mut promises = Vec::new();
        for signed in signed.iter().take(run.witnesses().len()) {
            let (promise, witness) = self.promise(run, signed)?;
            witnesses.insert(witness);
            promises.push(promise);
        }

        let needed = majority(run.witnesses().len());
        let Some(Promise { epoch, taker, .. }) = promises.first().filter(|_| witnesses.len() >= needed).cloned() else {
            return Err(Unauthorized
                .because(format!("a takeover needs the promises of {needed} witnesses, and has {}", witnesses.len())));
        };
        if epoch >= Rank::EPOCHS
            || promises.iter().any(|it| (it.subject, it.epoch, &it.taker) != (subject, epoch, &taker))
        {
            return Err(Unauthorized.because("the witnesses' promises are not all for this takeover"));
        }
        Ok(Quorum { epoch, taker, promises })
    }
}
