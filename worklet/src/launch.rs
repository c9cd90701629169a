//! How a run begins: under an operator's charter, from a rule's template, or as a child of another.

use std::sync::Arc;

use serde_json::Value;
use wvm_jacket::Expression;
use wvm_types::{Digest, Identity, Kind, Name, Object, Outcome, RunId, Selector, Signed, Time, limits, text::clip};

use crate::{
    Cause, Charter, Child, ControlStep, Descent, Entry, Halt, Launch, Mandate, Plan,
    Reason::{Expired, Forged, Malformed, TooLarge, Unauthorized},
    Record, Refusal, Rerun, Run, Status, Step, Verifier, World,
    route::Route,
    verifier::{check_clock, check_dates, check_host},
    wire::Envelope,
    witness::Witness,
};

fn first_state(rerun: Option<&Rerun>) -> &[u8] {
    rerun.map_or("{}", |rerun| rerun.state.get()).as_bytes()
}

fn run_variable(id: RunId, plan: &Plan) -> Arc<Value> {
    serde_json::json!({"id": id, "name": plan.name}).into()
}

fn choose_witnesses(plan: &Plan, params: &Object, world: &dyn World) -> Result<Vec<Witness>, Refusal> {
    let Some(wanted) = &plan.witnesses else { return Ok(Vec::new()) };
    wanted.choose(plan, &params.clone().into(), world).map_err(|why| Unauthorized.because(why))
}

/// A run that another descends from.
#[derive(Clone)]
pub struct Ancestor {
    pub id: RunId,
    pub origin: Name,
    pub launched: Time,
    pub epoch: i64,
    pub(crate) is_witnessed: bool,
    /// The `permit` of its step, and the parameters that that reads.
    pub(crate) permit: Option<(Expression, Value)>,
    /// The run as it was when it launched its child, if it is a program, so that its route can be replayed.
    pub(crate) program: Option<Arc<Run>>,
}

/// What the charter allows a launch.
struct Terms {
    id: RunId,
    plan: Arc<Plan>,
    given: Object,
    expires: Time,
    last_moment: Time,
    cause: Option<Cause>,
    ancestors: Vec<Ancestor>,
    bundle: String,
    /// The parent, if the run is a child that shares its parent's witnesses.
    witnesses_of: Option<Box<Run>>,
}

impl Verifier {
    /// Starts a run on this host.
    pub fn launch(&self, charter: Signed, cause: Option<Cause>, world: &dyn World) -> Result<Run, Refusal> {
        let (terms, _, plan) = self.charter(&charter)?;
        let mut params = terms.params;
        params.extend(cause.iter().flat_map(|cause| cause.params.clone()));
        // Its origin chooses a dry run's witnesses too, so that it fails as a real run would if there are too few.
        let mut witnesses = choose_witnesses(&plan, &params, world)?;
        if matches!(terms.mandate, Mandate::Once { dry_run: true, .. }) {
            witnesses.clear();
        }
        self.start(charter, (cause, None), (&plan, &params), witnesses, world)
    }

    /// Whether a launch of this charter would have to choose witnesses.
    pub fn wants_witnesses(&self, charter: &Signed) -> Result<bool, Refusal> {
        Ok(self.charter(charter)?.2.has_witnesses())
    }

    /// Starts a child of the step that is due on this host.
    pub(crate) fn launch_child(
        &self,
        parent: &Run,
        child: &Child,
        params: Object,
        world: &dyn World,
    ) -> Result<Run, Refusal> {
        limits::check_size("its parent's envelope", parent.envelope.size(), limits::TRAIL_BYTES / 2)
            .map_err(|why| TooLarge.because(why))?;
        let bound = child.plan.bind(&params).map_err(|why| Unauthorized.because(why))?;
        let descent = Descent { envelope: parent.envelope.encode().into(), child: child.id.clone(), params };
        let witnesses = match child.plan.has_witnesses() && !parent.is_dry() {
            true => choose_witnesses(&child.plan, &bound, world)?,
            false => parent.witnesses().to_vec(),
        };
        self.start(parent.envelope.charter.clone(), (None, Some(descent)), (&child.plan, &bound), witnesses, world)
    }

    fn start(
        &self,
        charter: Signed,
        (cause, parent): (Option<Cause>, Option<Descent>),
        (plan, params): (&Plan, &Object),
        witnesses: Vec<Witness>,
        world: &dyn World,
    ) -> Result<Run, Refusal> {
        let named = plan.params.bounded_hosts(params).flat_map(|(_, host, _)| world.members(&Selector::Host(host)));
        let certificates = named.map(|host| host.identity.certificate.clone()).collect();
        let bind = |step: &Step| {
            step.look_up(&params.clone().into(), world)
                .map(|hosts| (step.id.clone(), hosts))
                .map_err(|why| Unauthorized.because(format!("step `{}` binds early: {why}", step.id)))
        };
        let bound = plan.steps.iter().filter(|step| step.binds_early).map(bind).collect::<Result<_, _>>()?;
        let mut launch = Launch {
            charter: charter.digest(),
            at: world.now(),
            cause,
            parent,
            certificates,
            bound,
            witnesses,
            next: Vec::new(),
        };
        // The first hosts are chosen from the run and are part of its launch, so that is signed afterwards.
        let draft = Envelope { launch: charter.clone(), charter, trail: Vec::new(), state: Default::default() };
        let mut run = self.begin(draft, &launch, &world.signer().identity)?;
        run.envelope_mut().state = first_state(run.rerun()).into();
        launch.next = run.choose_next(world);
        run.envelope_mut().launch = self.trust.sign_and_remember(world.signer(), &launch);
        if launch.parent.is_none() {
            run.id = run.charter.mandate.run_id(&run.envelope.launch);
            run.variable = run_variable(run.id, &run.plan);
        }
        run.head = run.envelope.launch.digest();
        run.fork_point = run.head;
        check_dates(&run, world.now())?;
        Ok(run)
    }

    /// The run as it stood at its launch, if that was within the charter.
    pub(crate) fn begin(&self, envelope: Envelope, launch: &Launch, origin: &Identity) -> Result<Run, Refusal> {
        let (charter, signer, plan) = self.charter(&envelope.charter)?;
        if launch.charter != envelope.charter.digest() {
            return Err(Forged.because("the launch belongs to another charter"));
        }
        check_clock(&signer.to_string(), charter.issued, &origin.name, launch.at)?;
        signer.valid_at(launch.at)?;
        origin.valid_at(launch.at)?;
        let Terms { id, plan, given, expires, last_moment, cause, ancestors, bundle, witnesses_of } =
            match &launch.parent {
                Some(descent) => self.terms_of_child(descent, launch, origin)?,
                None => terms((&charter, &signer), plan, (launch, &envelope.launch), origin)?,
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
        let binds_early = |id: &&String| plan.steps.iter().any(|step| step.binds_early && step.id == **id);
        if let Some(id) = launch.bound.keys().find(|id| !binds_early(id)) {
            let why = format!("{} chose the hosts of step `{}`, which does not bind early", origin.name, clip(id, 80));
            return Err(Unauthorized.because(why));
        }
        let is_dry = matches!(charter.mandate, Mandate::Once { dry_run: true, .. });
        let are_due = match (&witnesses_of, plan.witnesses.as_ref().filter(|_| !is_dry)) {
            (Some(parent), _) => launch.witnesses == parent.witnesses(),
            (None, Some(wanted)) => wanted.is_met_by(&launch.witnesses),
            (None, None) => launch.witnesses.is_empty(),
        };
        if !are_due {
            return Err(Unauthorized.because(format!("{} gave it other witnesses than the charter does", origin.name)));
        }

        let rerun = charter.rerun.as_deref();
        let event = match &cause {
            Some(cause) => cause.event.to_value(),
            None => rerun.map(|rerun| rerun.event.clone()).unwrap_or_default(),
        };
        // A child has its parent's charter and event, and begins as any run does.
        let rerun = rerun.filter(|_| launch.parent.is_none());
        let state = first_state(rerun);
        Ok(Run {
            id,
            expires,
            last_moment,
            signer,
            origin: origin.name.clone(),
            launched: launch.at,
            event,
            variable: run_variable(id, &plan),
            cause,
            ancestors,
            bundle,
            params: params.into(),
            state: serde_json::from_slice(state).map_err(|why| Malformed.because(why))?,
            trail: Vec::new(),
            hops: vec![origin.name.clone()],
            last_hop: origin.name.clone(),
            here: rerun.map_or(&origin.name, |rerun| &rerun.here).clone(),
            head: envelope.launch.digest(),
            fork_point: envelope.launch.digest(),
            heads: Arc::default(),
            signed_state: Digest::of(state),
            route: Route::new(&plan, rerun, !launch.witnesses.is_empty()).map_err(|why| Unauthorized.because(why))?,
            stays: None,
            witnesses: launch.witnesses.as_slice().into(),
            witnesses_plan: witnesses_of.as_ref().map_or(&plan, |parent| &parent.witnesses_plan).clone(),
            takeover_after: witnesses_of.map_or(plan.takeover_after, |parent| parent.takeover_after),
            bound: launch.bound.clone(),
            plan,
            charter,
            envelope: envelope.into(),
        })
    }

    /// The parent's trail proves that it had come to this step on this host, through all its guards and approvals.
    fn terms_of_child(&self, descent: &Descent, launch: &Launch, origin: &Identity) -> Result<Terms, Refusal> {
        let parent = self.open(&descent.envelope)?.seen_by(&origin.name);
        let stop =
            parent.route.stop().filter(|stop| stop.is_action() && parent.envelope.charter.digest() == launch.charter);
        let found = stop.as_ref().and_then(|stop| {
            Some((stop, parent.plan.steps[stop.step].children.iter().find(|it| it.id == descent.child)?))
        });
        let (stop, child) = found.ok_or_else(|| Unauthorized.because("its parent has no such child due"))?;
        check_host(&parent, stop, origin)?;
        let is_kept = |(key, value): (String, Result<Value, String>)| {
            value.is_ok_and(|value| descent.params.get(&key) == Some(&value))
        };
        if !descent.params.keys().all(|key| child.takes(key)) || !child.fixed(&parent.params).all(is_kept) {
            return Err(
                Unauthorized.because(format!("{} gave the child other parameters than the charter does", origin.name))
            );
        }
        let permit = parent.plan.steps[stop.step].permit.clone().map(|permit| (permit, parent.params.clone()));
        let ancestor = Ancestor {
            id: parent.id,
            origin: parent.origin.clone(),
            launched: parent.launched,
            epoch: parent.epoch(),
            is_witnessed: parent.is_witnessed(),
            permit,
            program: parent.plan.is_program().then(|| Arc::new(parent.clone())),
        };
        Ok(Terms {
            id: parent.offspring_id(stop, &child.id),
            plan: child.plan.clone(),
            given: descent.params.clone(),
            expires: parent.expires.min(launch.at + child.plan.expires),
            last_moment: parent.last_moment(),
            cause: parent.cause.clone(),
            ancestors: parent.ancestors.iter().cloned().chain([ancestor]).collect(),
            bundle: if parent.bundle.is_empty() {
                child.path.clone()
            } else {
                format!("{}#{}", parent.bundle, child.path)
            },
            witnesses_of: (!child.plan.has_witnesses()).then(|| parent.clone().into()),
        })
    }
}

fn terms(
    (charter, signer): (&Charter, &Identity),
    plan: Arc<Plan>,
    (launch, signed): (&Launch, &Signed),
    origin: &Identity,
) -> Result<Terms, Refusal> {
    let mut given = charter.params.clone();
    let start = match (&charter.mandate, &launch.cause) {
        (Mandate::Once { origin: named, .. }, None) if *named == origin.name => charter.issued,
        (Mandate::Template(bounds), Some(cause)) if bounds.launchers.matches(origin) && charter.rerun.is_none() => {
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
    let expires = (start + plan.expires).min(signer.not_after);
    Ok(Terms {
        id: charter.mandate.run_id(signed),
        last_moment: expires + plan.undo_grace,
        cause: launch.cause.clone(),
        ancestors: Vec::new(),
        bundle: String::new(),
        witnesses_of: None,
        plan,
        given,
        expires,
    })
}

impl Run {
    /// Sends a child that has succeeded back over its changes, in a new epoch.
    pub(crate) fn revoke(mut self, world: &dyn World) -> Self {
        let record = Record {
            host: Some(self.origin.clone()),
            control: Some(ControlStep::Revocation),
            halt: Some(Halt::Cancelled),
            error: Some("its parent is being undone".into()),
            ..Record::new("(parent)", Outcome::Skipped, world.now())
        };
        self.append(record, (None, Vec::new()), world);
        self
    }

    /// The host that launched a child could have failed its step, so its word is enough.
    pub(crate) fn check_revocation(&self, entry: &Entry, host: &Name) -> Result<(), Refusal> {
        let may = self.parent().is_some() && *host == self.origin && self.verdict() == Some(Status::Succeeded);
        (may && entry.state == self.signed_state)
            .then_some(())
            .ok_or_else(|| Unauthorized.because(format!("{host} may not undo this run")))
    }
}
