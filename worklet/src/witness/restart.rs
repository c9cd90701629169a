//! A resident whose host is lost starts again on another, and its run follows it there.

use serde_json::json;
use wvm_types::{Capability, Digest, Name, RunId, Signed, limits};

use super::{Position, record::add_marks};
use crate::{
    Entry,
    Reason::Unauthorized,
    Refusal, Run, VerifiedResident, Verifier, World,
    custody::{Arrival, Placement},
    verifier::check_dates,
};

/// Where the promises of a majority put a resident.
pub struct Restart {
    pub resident: RunId,
    pub epoch: i64,
    pub host: Name,
    pub moves: u32,
    /// The latest position that any of those witnesses had accepted.
    adopted: Position,
    marks: Vec<Capability>,
}

impl Restart {
    /// The output of the entry with which a run follows the resident.
    pub(crate) fn output(&self) -> serde_json::Value {
        json!({"id": self.resident, "host": self.host, "moves": self.moves, "epoch": self.epoch})
    }
}

impl Run {
    /// The hosts that this resident could start again on, the best first.
    pub fn restart_hosts(&self, world: &dyn World) -> Vec<Name> {
        let Some((step, range)) = self.resident_step().and_then(|step| Some((step, step.range()?))) else {
            return Vec::new();
        };
        let followed = step.jacket.follow.as_ref().and_then(|name| world.locate(name).ok()).unwrap_or_default();
        let found = step.look_up(&self.params, world).unwrap_or_default();
        let able = world.members(&range).into_iter().filter(|it| it.is_available && it.incarnation.is_some());
        let mut hosts: Vec<Name> = able.map(|it| it.identity.name.clone()).collect();
        hosts.sort_by_cached_key(|host| {
            (!followed.contains(host), !found.contains(host), Digest::of(format!("{}/{host}", self.id).as_bytes()))
        });
        hosts
    }
}

impl Verifier {
    /// `run` is the run that left the resident, at any point of its trail.
    pub fn restart(&self, run: &Run, resident: RunId, promises: &[Signed]) -> Result<Restart, Refusal> {
        let quorum = self.quorum(run, resident, promises)?;
        let adopted = quorum.promises.iter().map(|it| it.accepted).max().unwrap_or_default();
        let mut marks = Vec::new();
        for changes in quorum.promises.iter().filter(|it| it.accepted == adopted).flat_map(|it| it.marks.values()) {
            add_marks(&mut marks, changes);
        }
        // The old copy may have made one more move than its witnesses know of.
        let moves = adopted.moves.saturating_add(2);
        if moves > limits::MOVES {
            return Err(Unauthorized.because(format!("it has made its limit of {} moves", limits::MOVES)));
        }
        Ok(Restart { resident, epoch: quorum.epoch, host: quorum.taker, moves, adopted, marks })
    }

    /// Refuses a resident that claims an epoch which its witnesses have not promised.
    pub(crate) fn check_epoch_of_resident(&self, run: &Run, id: RunId, placement: &Placement) -> Result<(), Refusal> {
        if placement.epoch != 0 && self.restart(run, id, &placement.promises)?.epoch != placement.epoch {
            return Err(Unauthorized.because("the witnesses did not promise the resident's epoch"));
        }
        Ok(())
    }

    /// Starts a resident again on this host, from the latest snapshot that its witnesses had.
    pub fn admit_restart(
        &self,
        mut resident: VerifiedResident,
        promises: Vec<Signed>,
        world: &dyn World,
    ) -> Result<VerifiedResident, Refusal> {
        let VerifiedResident { run, work, .. } = &mut resident;
        let me = &world.signer().identity;
        let restart = self.restart(run, run.resident().unwrap_or(run.id), &promises)?;
        if restart.host != me.name
            || restart.adopted != work.placement.position()
            || restart.epoch <= work.placement.epoch
        {
            return Err(Unauthorized.because("the witnesses' promises are for another host or another snapshot"));
        }
        self.check_placement(run, &work.placement, me)?;
        check_dates(run, world.now())?;

        let mut marks = std::mem::take(&mut work.marks);
        add_marks(&mut marks, &restart.marks);
        work.settle(Arrival::Moved, None, world.now());
        work.marks = marks;
        work.note("it was started again from its last replicated round, since its host was lost".into());
        work.placement.epoch = restart.epoch;
        work.placement.moves = restart.moves;
        work.placement.promises = promises;
        Ok(resident)
    }

    /// Refuses an entry that has a run follow its resident other than as the witnesses have promised.
    pub(crate) fn check_restart(&self, run: &Run, entry: &Entry, signer: &Name) -> Result<(), Refusal> {
        let (called, id) = (run.route.called().zip(run.due_resident()))
            .ok_or_else(|| Unauthorized.because(format!("{signer} spoke for a resident out of turn")))?;
        let restart = self.restart(run, id, &entry.signatures)?;
        let has_the_run = *signer == run.last_hop || *signer == called.host;
        let is_as_promised = entry.record.output == restart.output() && entry.state == run.signed_state;
        if !has_the_run || !is_as_promised || restart.epoch <= called.restarted_in {
            return Err(Unauthorized.because(format!("{signer} did other than the witnesses' promises say")));
        }
        Ok(())
    }
}
