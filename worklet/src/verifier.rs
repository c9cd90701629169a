//! Checks charters, launches and trails against the fleet's CA. It needs no other host.

use std::{collections::HashSet, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;
use wvm_types::{Digest, Identity, Name, Outcome, Signed, Time, Trust, limits, text::join};

use crate::{
    Charter, ControlStep, Editor, Entry, Launch, Plan,
    Reason::{Abridged, Clock, Expired, Forged, Malformed, TooLarge, Unauthorized, Version},
    Refusal, Residence, Run, Visit, World,
    custody::Moved,
    route::{ResidentCall, Stop},
    target::Target,
    wire::{self, Envelope, Parcel, TrailDelta},
};

const DEPARTED_BYTES: usize = 16 * limits::MIB;

pub struct Verifier {
    pub(crate) trust: Arc<Trust>,
    plans: Mutex<LruCache<Digest, Arc<Plan>>>,
    /// Long runs that have left this host, by their heads, and the size of their envelopes.
    departed: Mutex<(LruCache<Digest, Run>, usize)>,
}

impl Verifier {
    pub fn new(trust: Arc<Trust>) -> Self {
        let plans = Mutex::new(LruCache::new(const { NonZeroUsize::new(64).expect("not zero") }));
        Self { trust, plans, departed: Mutex::new((LruCache::unbounded(), 0)) }
    }

    /// Keeps a run that has been handed over, so that only what is new need be verified if it comes back.
    pub fn remember(&self, run: Run) {
        if run.envelope.trail.len() < wire::PAGE || !run.is_whole() || run.verdict().is_some() {
            return;
        }
        let (runs, bytes) = &mut *self.departed.lock();
        *bytes += run.envelope.size();
        *bytes -= runs.put(run.head, run).map_or(0, |same| same.envelope.size());
        while *bytes > DEPARTED_BYTES
            && let Some((_, oldest)) = runs.pop_lru()
        {
            *bytes -= oldest.envelope.size();
        }
    }

    /// A charter, its signer and its plan.
    pub fn charter(&self, signed: &Signed) -> Result<(Charter, Arc<Identity>, Arc<Plan>), Refusal> {
        limits::check_size("the charter", signed.size(), limits::CHARTER_BYTES).map_err(|why| TooLarge.because(why))?;
        let (charter, signer) = self.trust.open::<Charter>(signed)?;
        let digest = Digest::of(charter.manifest.get().as_bytes());
        let known = self.plans.lock().get(&digest).cloned();
        let plan = match known {
            Some(plan) => plan,
            None => {
                let manifest = serde_json::from_str(charter.manifest.get())
                    .map_err(|why| Version.because(format!("the manifest may need a newer wvm on this host: {why}")))?;
                let plan = Arc::new(Plan::new(manifest).map_err(|problems| Malformed.because(problems))?);
                self.plans.lock().put(digest, plan.clone());
                plan
            }
        };
        if let Some(module) = plan.modules().iter().find(|module| !charter.modules.contains_key(*module)) {
            return Err(Malformed.because(format!("the charter has no digest for the module `{module}`")));
        }
        Ok((charter, signer, plan))
    }

    /// Verifies all that an envelope says of its past.
    pub fn open(&self, bytes: &[u8]) -> Result<Run, Refusal> {
        self.open_envelope(Envelope::decode(bytes)?)
    }

    pub fn open_envelope(&self, mut envelope: Envelope) -> Result<Run, Refusal> {
        let trail = std::mem::take(&mut envelope.trail);
        let (launch, origin) = self.trust.open::<Launch>(&envelope.launch)?;
        let mut run = self.begin(envelope, &launch, &origin)?;
        follow(&mut run, &launch.next)?;
        self.replay(run, trail)
    }

    fn open_delta(&self, TrailDelta { after, trail, state }: TrailDelta) -> Result<Run, Refusal> {
        let mut run = {
            let (runs, bytes) = &mut *self.departed.lock();
            let run = runs.pop(&after).ok_or_else(|| Abridged.because("send the whole envelope"))?;
            *bytes -= run.envelope.size();
            run
        };
        run.envelope_mut().state = state;
        self.replay(run, trail)
    }

    fn replay(&self, mut run: Run, trail: Vec<Signed>) -> Result<Run, Refusal> {
        let most = 4 * limits::VISITS;
        if run.envelope.trail.len() + trail.len() > most {
            return Err(TooLarge.because(format!("the trail is over the limit of {} visits", limits::VISITS)));
        }
        let size = run.envelope.size() + trail.iter().map(Signed::size).sum::<usize>();
        limits::check_size("the envelope", size, limits::ENVELOPE_BYTES).map_err(|why| TooLarge.because(why))?;
        trail.into_iter().try_for_each(|signed| self.extend(&mut run, signed))?;
        if Digest::of(&run.envelope.state) != run.signed_state {
            return Err(Forged.because("the state is not the one that was last signed: it was altered"));
        }
        run.state = serde_json::from_slice(&run.envelope.state).map_err(|why| Malformed.because(why))?;
        limits::check_json("the state", &run.state, limits::STATE_BYTES).map_err(|why| TooLarge.because(why))?;
        Ok(run)
    }

    /// Adds an entry to a run's trail, if it follows from that trail.
    pub(crate) fn extend(&self, run: &mut Run, signed: Signed) -> Result<(), Refusal> {
        let (entry, signer) = self.trust.open::<Entry>(&signed)?;
        signer.valid_at(entry.record.ended)?;
        let is_clones = run.is_clones(&entry.record);
        if entry.previous != if is_clones { run.fork_point } else { run.head } {
            return Err(
                Forged.because(format!("entry {} of the trail does not follow the one before", run.trail.len() + 1))
            );
        }
        if is_clones && (entry.state != run.signed_state || !entry.next.is_empty()) {
            return Err(Unauthorized.because(format!("the clone on {} changed the state or the route", signer.name)));
        }
        check_entry(self, run, &entry, &signer)?;
        run.advance(&entry.record, &signer.name);
        follow(run, &entry.next)?;
        run.chain(entry, signed, is_clones);
        Ok(())
    }

    /// Verifies an envelope that `sender` asks this host to take now.
    pub fn admit(&self, parcel: Parcel, sender: &Name, world: &dyn World) -> Result<Run, Refusal> {
        let run = match parcel {
            Parcel::Whole(envelope) => self.open_envelope(envelope)?,
            Parcel::TrailDelta(delta) => self.open_delta(delta)?,
        };
        let run = run.seen_by(&world.signer().identity.name);
        if run.last_hop() != sender {
            return Err(Unauthorized.because(format!("{sender} sent it, but only {} may pass it on", run.last_hop())));
        }
        let stop = run.route.stop().ok_or_else(|| Unauthorized.because("the run has ended"))?;
        check_host(&run, &stop, &world.signer().identity)?;
        check_dates(&run, world.now())?;
        Ok(run)
    }
}

/// Takes the hosts that the last hop chose, if the step's `on` and `visit` allow them.
fn follow(run: &mut Run, next: &[Name]) -> Result<(), Refusal> {
    // Choosing nobody is always allowed: it fails the step.
    let allowed = next.is_empty()
        || run.route.choosing().is_some_and(|step| match (run.plan.steps[step].visit, run.settled_hosts(step)) {
            (Visit::One, settled) => matches!(next, [one] if !run.route.tried().contains(one) && settled.is_none_or(|settled| settled.contains(one))),
            (_, Some(settled)) => *settled == *next,
            (_, None) => next.iter().collect::<HashSet<_>>().len() == next.len(),
        });
    if !allowed {
        let why = format!("{} routed it to [{}], which the charter does not allow", run.last_hop(), join(next, ", "));
        return Err(Unauthorized.because(why));
    }
    run.route.choose(&run.plan, next);
    Ok(())
}

fn check_entry(verifier: &Verifier, run: &Run, entry: &Entry, signer: &Identity) -> Result<(), Refusal> {
    let record = &entry.record;
    let refuse = |why: String| Unauthorized.because(format!("{} edited the route: {why}", signer.name));
    match (record.control, run.route.stop()) {
        (Some(ControlStep::Resolution), _) => return verifier.check_resolution(run, entry, &signer.name),
        (Some(ControlStep::Takeover), _) => return verifier.check_takeover(run, entry, &signer.name),
        (Some(ControlStep::Restart), _) => return verifier.check_restart(run, entry, &signer.name),
        (Some(ControlStep::Revocation), _) => return run.check_revocation(entry, &signer.name),
        (Some(ControlStep::Reroute), Some(stop)) if run.route.is_editable() && record.halt.is_none() => {
            if signer.name != *run.last_hop() {
                check_host(run, &stop, signer)?;
            }
            return verifier.check_rerouting(run, entry).map_err(refuse);
        }
        _ if record.edits.is_empty() => {}
        (None, Some(stop)) if stop.is_action() && run.clones_out().is_empty() && record.outcome == Outcome::Ok => {
            run.plan.check_edits(Editor::Junction, &record.edits, run.route.edits.made).map_err(refuse)?;
        }
        _ => return Err(refuse("only a junction that succeeds may, and not in a clone".into())),
    }
    let due = |stop: &Stop| {
        run.name_of(stop) == record.step
            && (&stop.host, stop.undoes.is_some(), stop.control) == (&record.host, record.undo, record.control)
    };
    let stop = match run.clones_out() {
        [] => run.route.stop(),
        _ => record.host.as_ref().and_then(|host| run.route.stop_of_clone(host)),
    };
    let Some(stop) = stop.filter(due) else {
        return Err(Unauthorized.because(format!("{} signed for step `{}` out of turn", signer.name, record.step)));
    };
    if record.outcome == Outcome::Lost && run.witnesses.is_empty() {
        return Err(
            Unauthorized.because(format!("{} gave a host up as lost, and the run has no witnesses", signer.name))
        );
    }
    if record.calls.withheld() && !run.is_dry() {
        return Err(Unauthorized.because(format!("{} left a change out, and this is no dry run", signer.name)));
    }
    let is_later =
        |moved: Moved| run.route.called().is_some_and(|it| moved.moves == it.moves + 1 && moved.moves <= limits::MOVES);
    let has_moved = run.plan.steps[stop.step].undo.is_none() && Moved::of(record).is_some_and(is_later);
    let residence = match stop.resident_call {
        Some(_) if has_moved => Some(Residence::Moved),
        Some(ResidentCall::Wake) => Some(Residence::Woken),
        Some(_) => Some(Residence::Ended),
        None => Some(Residence::Left).filter(|_| run.plan.steps[stop.step].jacket.drop_off && stop.undoes.is_none()),
    };
    if record.resident.is_some() && (record.resident != residence || stop.host.as_ref() != Some(&signer.name)) {
        return Err(Unauthorized.because(format!("{} spoke for a resident out of turn", signer.name)));
    }
    if signer.name == *run.last_hop() && stop.control.is_some() && stop.host.is_none() {
        return verifier.check_control_step(run, &stop, entry).map_err(|why| Unauthorized.because(why));
    }
    // The sender may say that a step did not happen, and nothing more.
    let did_not_happen = record.outcome.is_failure()
        || record.outcome == Outcome::Skipped
            && (record.halt.is_some() || run.route.withheld || run.route.shortfall(&run.plan) == Some(0));
    if signer.name == *run.last_hop() && did_not_happen && record.attempts == 0 && !record.changed() {
        return Ok(());
    }
    check_host(run, &stop, signer)
}

pub(crate) fn check_host(run: &Run, stop: &Stop, host: &Identity) -> Result<(), Refusal> {
    let step = &run.plan.steps[stop.step];
    let (mut index, edits) = (stop.step, &run.route.edits);
    while let Target::Step(earlier) = run.plan.steps[index].target
        && !edits.has_sent(index, &host.name)
    {
        index = earlier;
    }
    let is_given = edits.has_sent(index, &host.name);
    // A host undoes its own change even if its labels have changed since. One that only witnesses speak of must be in range.
    let is_hearsay = stop.undoes.is_some_and(|place| run.hops[place + 1] != host.name);
    let ranges = [&step.within, &step.undo_within, &run.plan.steps[index].within];
    let why = match &run.plan.steps[index].target {
        _ if stop.host.as_ref() != Some(&host.name) => format!("step `{}` is not for {}", run.name_of(stop), host.name),
        _ if !stop.is_action() && !is_hearsay => return Ok(()),
        _ if is_given && !run.plan.reroute.reaches(host) => format!(
            "an edit sent step `{}` to {}, which is not among the `hosts` of the charter's [reroute]",
            step.id, host.name
        ),
        _ if let Some(within) = ranges.into_iter().flatten().find(|it| !it.matches(host)) => {
            format!("step `{}` stays within `{within}`, and {} is not certified as that", step.id, host.name)
        }
        target if !is_given && let Some(selector) = target.selector(&run.params).filter(|it| !it.matches(host)) => {
            format!("step `{}` is for `{selector}`, and {} is not certified as that", step.id, host.name)
        }
        _ => return Ok(()),
    };
    Err(Unauthorized.because(why))
}

pub(crate) fn check_dates(run: &Run, now: Time) -> Result<(), Refusal> {
    check_clock(run.origin.as_str(), run.launched, "this host", now)?;
    check_clock(
        run.last_hop().as_str(),
        run.trail.last().map_or(run.launched, |record| record.ended),
        "this host",
        now,
    )?;
    if now >= run.deadline() {
        return Err(Expired.because(format!("the run expired at {}, and it is {now} on this host", run.deadline())));
    }
    Ok(())
}

pub(crate) fn check_clock(there: &str, then: Time, here: impl std::fmt::Display, now: Time) -> Result<(), Refusal> {
    if then > now + limits::CLOCK_SKEW {
        let limit = limits::CLOCK_SKEW;
        return Err(Clock.because(format!(
            "the clock of {there} said {then} and that of {here} says {now}: bring them within {limit} of each other"
        )));
    }
    Ok(())
}
