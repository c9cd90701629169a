//! Checks charters, launches and trails against the fleet's CA. It needs no other host.

use std::{collections::HashSet, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;
use serde_json::{Value, json};
use wvm_types::{Digest, Identity, Kind, Name, Outcome, Selector, Signed, Time, Trust, limits, text::join};

use crate::{
    Cause, Charter, Entry, Errand, Launch, Mandate, Plan,
    Reason::{Abridged, Clock, Expired, Forged, Malformed, TooLarge, Unauthorized, Version},
    Refusal, Residence, Run, Visit, World,
    route::{Business, Route, Stop},
    target::Target,
    wire::{self, Envelope, Parcel, Sequel},
};

const FIRST_STATE: &[u8] = b"{}";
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
        if let Some(action) = plan.actions().find(|action| !charter.modules.contains_key(action.junction.module)) {
            return Err(Malformed.because(format!("the charter has no digest for `{}`", action.junction)));
        }
        Ok((charter, signer, plan))
    }

    /// Starts a run on this host.
    pub fn launch(&self, charter: Signed, cause: Option<Cause>, world: &dyn World) -> Result<Run, Refusal> {
        let (terms, _, plan) = self.charter(&charter)?;
        let mut params = terms.params;
        params.extend(cause.iter().flat_map(|cause| cause.params.clone()));
        let named = plan.params.bounded_hosts(&params).flat_map(|(_, host, _)| world.members(&Selector::Host(host)));
        let certificates = named.map(|host| host.identity.certificate.clone()).collect();
        let mut launch = Launch { charter: charter.digest(), at: world.now(), cause, certificates, next: Vec::new() };
        // The first hosts are chosen from the run and are part of its launch, so that is signed afterwards.
        let draft = Envelope { launch: charter.clone(), charter, trail: Vec::new(), state: FIRST_STATE.into() };
        let mut run = self.begin(draft, &launch, &world.signer().identity)?;
        launch.next = run.choose_next(world);
        run.envelope.launch = world.signer().sign(&launch);
        run.id = run.charter.mandate.run_id(&run.envelope.launch);
        (run.head, run.fork_point) = (run.envelope.launch.digest(), run.envelope.launch.digest());
        check_dates(&run, world.now())?;
        Ok(run)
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

    fn open_sequel(&self, Sequel { after, trail, state }: Sequel) -> Result<Run, Refusal> {
        let mut run = {
            let (runs, bytes) = &mut *self.departed.lock();
            let run = runs.pop(&after).ok_or_else(|| Abridged.because("send the whole envelope"))?;
            *bytes -= run.envelope.size();
            run
        };
        run.envelope.state = state;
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
        let mut run = match parcel {
            Parcel::Whole(envelope) => self.open_envelope(envelope)?,
            Parcel::Sequel(sequel) => self.open_sequel(sequel)?,
        };
        let me = &world.signer().identity.name;
        if run.clones_out().contains(me) {
            run = run.into_clone(me.clone());
        }
        if run.witness() != sender {
            return Err(Unauthorized.because(format!("{sender} sent it, but only {} may pass it on", run.witness())));
        }
        let stop = run.route.stop().ok_or_else(|| Unauthorized.because("the run has ended"))?;
        check_host(&run, &stop, &world.signer().identity)?;
        check_dates(&run, world.now())?;
        Ok(run)
    }

    /// The run as it stood at its launch, if that was within the charter.
    fn begin(&self, envelope: Envelope, launch: &Launch, origin: &Identity) -> Result<Run, Refusal> {
        let (charter, signer, plan) = self.charter(&envelope.charter)?;
        if launch.charter != envelope.charter.digest() {
            return Err(Forged.because("the launch belongs to another charter"));
        }
        check_clock(&signer.to_string(), charter.issued, &origin.name, launch.at)?;
        signer.valid_at(launch.at)?;
        origin.valid_at(launch.at)?;
        let mut given = charter.params.clone();
        let start = match (&charter.mandate, &launch.cause) {
            (Mandate::Once { origin: named, .. }, None) if *named == origin.name => charter.issued,
            (Mandate::Template(bounds), Some(cause)) if bounds.launchers.matches(origin) => {
                if launch.at > bounds.until {
                    let why = format!("gauge {} was signed until {}: apply it again", bounds.gauge, bounds.until);
                    return Err(Expired.because(why));
                }
                if let Some(name) = cause.params.keys().find(|name| !bounds.open.contains(name)) {
                    return Err(Unauthorized.because(format!("the template does not let a launcher set `{name}`")));
                }
                given.extend(cause.params.clone());
                launch.at
            }
            _ => return Err(Unauthorized.because(format!("the charter does not let {} launch it", origin.name))),
        };
        let params = plan.bind(&given).map_err(|why| Unauthorized.because(why))?;
        for (param, host, within) in plan.params.bounded_hosts(&params) {
            let mut certified = launch.certificates.iter().filter_map(|der| self.trust.identify(der).ok());
            let why = match certified.find(|it| it.is(Kind::Host) && it.name == host && it.valid_at(launch.at).is_ok())
            {
                Some(identity) if within.matches(&identity) => continue,
                Some(_) => format!("parameter `{param}`: {host} is not within `{within}`"),
                None => format!("parameter `{param}`: the fleet has no host called {host}"),
            };
            return Err(Unauthorized.because(why));
        }
        Ok(Run {
            id: charter.mandate.run_id(&envelope.launch),
            expires: (start + plan.expires).min(signer.not_after),
            signer,
            origin: origin.name.clone(),
            launched: launch.at,
            event: launch.cause.as_ref().map_or(Value::Null, |cause| cause.event.to_value()),
            cause: launch.cause.clone(),
            params: params.into(),
            state: json!({}),
            trail: Vec::new(),
            witnesses: vec![origin.name.clone()],
            witness: origin.name.clone(),
            here: origin.name.clone(),
            head: envelope.launch.digest(),
            fork_point: envelope.launch.digest(),
            heads: Vec::new(),
            signed_state: Digest::of(FIRST_STATE),
            route: Route::new(&plan),
            stays: false,
            plan,
            charter,
            envelope,
        })
    }
}

/// Takes the hosts that the last witness chose, if the step's `on` and `visit` allow them.
fn follow(run: &mut Run, next: &[Name]) -> Result<(), Refusal> {
    // Choosing nobody is always allowed: it fails the step.
    let allowed = next.is_empty()
        || run.route.choosing().is_some_and(|step| match (run.plan.steps[step].visit, run.settled_hosts(step)) {
            (Visit::One, settled) => matches!(next, [one] if !run.route.tried().contains(one) && settled.is_none_or(|settled| settled.contains(one))),
            (_, Some(settled)) => *settled == *next,
            (_, None) => next.iter().collect::<HashSet<_>>().len() == next.len(),
        });
    if !allowed {
        let why = format!("{} routed it to [{}], which the charter does not allow", run.witness(), join(next, ", "));
        return Err(Unauthorized.because(why));
    }
    run.route.choose(&run.plan, next);
    Ok(())
}

fn check_entry(verifier: &Verifier, run: &Run, entry: &Entry, signer: &Identity) -> Result<(), Refusal> {
    let record = &entry.record;
    if record.errand == Some(Errand::Resolution) {
        return verifier.check_resolution(run, entry, &signer.name);
    }
    let due = |stop: &Stop| {
        run.name_of(stop) == record.step
            && (&stop.host, stop.undoes.is_some(), stop.errand) == (&record.host, record.undo, record.errand)
    };
    let stop = match run.clones_out() {
        [] => run.route.stop(),
        _ => record.host.as_ref().and_then(|host| run.route.stop_of_clone(host)),
    };
    let Some(stop) = stop.filter(due) else {
        return Err(Unauthorized.because(format!("{} signed for step `{}` out of turn", signer.name, record.step)));
    };
    if record.calls.withheld() && !run.is_dry() {
        return Err(Unauthorized.because(format!("{} left a change out, and this is no dry run", signer.name)));
    }
    let residence = match stop.business {
        Some(Business::Wake) => Some(Residence::Woken),
        Some(_) => Some(Residence::Ended),
        None => Some(Residence::Left).filter(|_| run.plan.steps[stop.step].jacket.drop_off && stop.undoes.is_none()),
    };
    if record.resident.is_some() && (record.resident != residence || stop.host.as_ref() != Some(&signer.name)) {
        return Err(Unauthorized.because(format!("{} spoke for a resident out of turn", signer.name)));
    }
    if signer.name == *run.witness() && stop.errand.is_some_and(|errand| errand != Errand::Lock) {
        return verifier.check_errand(run, &stop, entry).map_err(|why| Unauthorized.because(why));
    }
    // The sender may say that a step did not happen, and nothing more.
    let did_not_happen = record.outcome.is_failure()
        || record.outcome == Outcome::Skipped
            && (record.halt.is_some() || run.route.withheld || run.route.shortfall(&run.plan) == Some(0));
    if signer.name == *run.witness() && did_not_happen && record.attempts == 0 && !record.calls.changed() {
        return Ok(());
    }
    check_host(run, &stop, signer)
}

fn check_host(run: &Run, stop: &Stop, host: &Identity) -> Result<(), Refusal> {
    let step = &run.plan.steps[stop.step];
    let mut target = &step.target;
    while let Target::Step(earlier) = target {
        target = &run.plan.steps[*earlier].target;
    }
    let why = match target {
        _ if stop.host.as_ref() != Some(&host.name) => format!("step `{}` is not for {}", run.name_of(stop), host.name),
        Target::Labels(selector) if stop.is_action() && !selector.matches(host) => {
            format!("step `{}` is for `{selector}`, and {} is not certified as that", step.id, host.name)
        }
        _ => return Ok(()),
    };
    Err(Unauthorized.because(why))
}

fn check_dates(run: &Run, now: Time) -> Result<(), Refusal> {
    check_clock(run.origin.as_str(), run.launched, "this host", now)?;
    check_clock(
        run.witness().as_str(),
        run.trail.last().map_or(run.launched, |record| record.ended),
        "this host",
        now,
    )?;
    if now >= run.deadline() {
        return Err(Expired.because(format!("the run expired at {}, and it is {now} on this host", run.deadline())));
    }
    Ok(())
}

fn check_clock(there: &str, then: Time, here: impl std::fmt::Display, now: Time) -> Result<(), Refusal> {
    if then > now + limits::CLOCK_SKEW {
        let limit = limits::CLOCK_SKEW;
        return Err(Clock.because(format!(
            "the clock of {there} said {then} and that of {here} says {now}: bring them within {limit} of each other"
        )));
    }
    Ok(())
}
