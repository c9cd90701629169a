//! An operator's order to move, restore or copy a resident, and the checks on one that comes to a host.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{ADMIN_ROLE, Digest, Document, Identity, Kind, Name, RunId, Signed, Time, is_default, limits, to_json};

use crate::{
    Reason::{Malformed, Replayed, TooLarge, Unauthorized},
    Refusal, Run, Verifier, World,
    custody::{Arrival, Placement, Work},
    topics::{self, TopicRecord},
    verifier::{check_dates, check_host},
    wire::Snapshot,
};

/// The role that may invite, and may place anyone's residents.

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlacementOrder {
    /// With a `checkpoint` and a `host`, the resident that the run left, of which this makes a copy.
    pub resident: RunId,
    pub verb: Arrival,
    pub at: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    pub host: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpoint: Option<Digest>,
}

impl Document for PlacementOrder {
    const PURPOSE: &str = "summons to a resident";
    const SIGNED_BY: Kind = Kind::Operator;
}

/// A resident that has been verified.
pub struct VerifiedResident {
    pub run: Run,
    pub work: Work,
    pub topic_records: Vec<TopicRecord>,
}

impl VerifiedResident {
    /// The same for two that have the same state, timers, tuples and waiting messages, wherever they are.
    pub fn digest(&self) -> Digest {
        let kept = self.topic_records.iter().filter(|it| it.is_saved() && !it.key.starts_with(topics::RECEIPTS));
        let work = to_json(&(self.state(), self.work.essence()));
        Digest::of_parts(&Vec::from_iter(kept.flat_map(|it| [it.key.as_bytes(), &it.body]).chain([&work[..]])))
    }

    pub fn state(&self) -> &Value {
        self.work.state().unwrap_or(&self.run.state)
    }

    /// The resident that its run left, which it is or is a copy of.
    pub fn lineage(&self) -> Option<RunId> {
        self.run.due_resident()
    }
}

impl Run {
    /// Whether an operator may put its residents anywhere, and give them any state.
    pub(crate) fn obeys(&self, operator: &Identity) -> bool {
        operator.name == self.signer.name || operator.roles.contains(ADMIN_ROLE)
    }
}

impl Verifier {
    pub fn open_snapshot(&self, snapshot: Snapshot) -> Result<VerifiedResident, Refusal> {
        let Snapshot { envelope, branch, id, work, topic_records } = snapshot;
        let run = branch.into_iter().fold(self.open_envelope(envelope)?, Run::into_clone).into_resident(id);
        let stop = run.route.stop().filter(|stop| stop.is_action() && run.plan.steps[stop.step].jacket.drop_off);
        stop.filter(|_| !run.is_dry()).ok_or_else(|| Unauthorized.because("its run leaves no resident here"))?;
        let work: Work = serde_json::from_slice(&work).map_err(|why| Malformed.because(why))?;
        work.state()
            .iter()
            .try_for_each(|state| limits::check_json("the state", state, limits::STATE_BYTES))
            .map_err(|why| TooLarge.because(why))?;
        self.check_epoch_of_resident(&run, id, &work.placement)?;
        let travels = |key: &str| topics::is_witnessed(key) && (key != topics::END || run.is_witnessed());
        let topic_record = |(key, until, body): (String, i64, wvm_types::Blob)| match travels(&key) {
            true => Ok(TopicRecord {
                topic: topics::resident(id),
                key,
                body: body.to_vec(),
                keep_until: Time::from_millis(until).min(run.last_moment()),
            }),
            false => Err(Malformed.because("it has a letter that does not travel")),
        };
        Ok(VerifiedResident {
            topic_records: topic_records.into_iter().map(topic_record).collect::<Result<_, _>>()?,
            run,
            work,
        })
    }

    /// A placement order that this run obeys.
    pub(crate) fn warrant(&self, run: &Run, signed: &Signed) -> Result<PlacementOrder, Refusal> {
        let (placement_order, operator) = self.trust.open::<PlacementOrder>(signed)?;
        operator.valid_at(placement_order.at)?;
        let why = || {
            format!("that takes {}, who signed its run, or an operator with the role `{ADMIN_ROLE}`", run.signer.name)
        };
        run.obeys(&operator).then_some(placement_order).ok_or_else(|| Unauthorized.because(why()))
    }

    /// Refuses a host that is not where the resident was left, nor within its range, nor named by one of its warrants.
    pub(crate) fn check_placement(&self, run: &Run, placement: &Placement, host: &Identity) -> Result<(), Refusal> {
        let Some(stop) = run.route.stop() else { return Err(Unauthorized.because("the run has ended")) };
        let (step, is_copy) = (&run.plan.steps[stop.step], run.resident() != run.due_resident());
        if step.undo.is_some() {
            return Err(
                Unauthorized.because(format!("step `{}` has an `undo`, which ties its resident to its host", step.id))
            );
        }
        let is_birth = |it: &PlacementOrder| it.checkpoint.is_some() && Some(it.resident) == run.due_resident();
        let birth = placement.birth.as_ref().filter(|it| Some(it.digest().into()) == run.resident());
        let birth = birth.and_then(|it| self.warrant(run, it).ok()).filter(is_birth);
        if is_copy && birth.is_none() {
            return Err(Unauthorized.because("no operator has made this copy"));
        }
        let warrants = placement.warrants.iter().take(2).filter_map(|it| self.warrant(run, it).ok());
        let mut named =
            warrants.filter(|it| Some(it.resident) == run.resident() && it.checkpoint.is_none()).chain(birth);
        match step.range() {
            _ if named.any(|it| it.host.as_ref() == Some(&host.name)) => Ok(()),
            _ if !is_copy && check_host(run, &stop, host).is_ok() => Ok(()),
            Some(range) if range.matches(host) => Ok(()),
            Some(range) => {
                Err(Unauthorized
                    .because(format!("step `{}` stays within `{range}`, and {} is not", step.id, host.name)))
            }
            None => Err(Unauthorized.because(format!(
                "step `{}` is tied to its host: give it `within`, the hosts that it may move to",
                step.id
            ))),
        }
    }

    /// Verifies a resident that `sender` asks this host to take now.
    pub fn admit_resident(
        &self,
        snapshot: Snapshot,
        sender: &Identity,
        world: &dyn World,
    ) -> Result<VerifiedResident, Refusal> {
        let (mut it, me) = (self.open_snapshot(snapshot)?, &world.signer().identity);
        // An operator can fetch it from a host whose labels have changed.
        let latest = it.work.placement.warrants.last().and_then(|signed| self.warrant(&it.run, signed).ok());
        let is_fetched = latest.is_some_and(|placement_order| {
            Some(placement_order.resident) == it.run.resident()
                && placement_order.host.as_ref() == Some(&me.name)
                && world.now() < placement_order.at + limits::CLOCK_SKEW
        });
        [&**me]
            .into_iter()
            .chain((!is_fetched).then_some(sender))
            .try_for_each(|host| self.check_placement(&it.run, &it.work.placement, host))?;
        check_dates(&it.run, world.now())?;
        let placement = &it.work.placement;
        if placement.leaving.as_ref().is_none_or(|leaving| leaving.to != me.name) || placement.moves >= limits::MOVES {
            return Err(Replayed.because("it has not set out for this host"));
        }
        it.work.placement.moves += 1;
        it.work.settle(Arrival::Moved, Some(&sender.name), world.now());
        Ok(it)
    }

    /// Makes a new resident on this host of a checkpoint. Its id follows from the placement order, so that makes only one.
    pub fn admit_copy(
        &self,
        signed: &Signed,
        checkpoint: &[u8],
        world: &dyn World,
    ) -> Result<VerifiedResident, Refusal> {
        let snapshot = Snapshot::decode(checkpoint)?;
        let (mut it, me) =
            (self.open_snapshot(Snapshot { id: signed.digest().into(), ..snapshot })?, &world.signer().identity);
        let placement_order = self.warrant(&it.run, signed)?;
        if placement_order.checkpoint != Some(Digest::of(checkpoint)) || placement_order.host.as_ref() != Some(&me.name)
        {
            return Err(Unauthorized.because("the summons is for another checkpoint or another host"));
        }
        it.work.placement = Placement { birth: Some(signed.clone()), ..Placement::default() };
        self.check_placement(&it.run, &it.work.placement, me)?;
        check_dates(&it.run, world.now())?;
        // No run will come to wake it.
        it.topic_records.retain(TopicRecord::is_saved);
        it.topic_records.push(TopicRecord {
            topic: topics::resident(signed.digest().into()),
            key: topics::WOKEN.into(),
            body: Vec::new(),
            keep_until: it.run.last_moment(),
        });
        it.work.settle(placement_order.verb, None, world.now());
        Ok(it)
    }
}
