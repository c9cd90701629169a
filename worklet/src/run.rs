//! A verified run: its charter, its trail so far, and where it goes next.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;
use wvm_jacket::Scope;
use wvm_types::{Attributes, Capability, Digest, Identity, Name, Outcome, Path, RunId, Signed, Span, Time};

use crate::{
    Ancestor, Bounds, Cause, Charter, ControlStep, Entry, FleetLock, Mandate, PROGRAM_STEP, Plan, Record, Status, Step,
    World,
    route::{Resident, ResidentCall, Route, Stop},
    topics::{self, TopicRecord},
    wire::{self, Envelope, TrailDelta},
    witness::Witness,
};

const RESIDENT: &str = "(resident)";

/// Only a [`Verifier`](crate::Verifier) makes one.
#[derive(Clone)]
pub struct Run {
    pub id: RunId,
    pub plan: Arc<Plan>,
    pub charter: Charter,
    /// The operator whose authority it has.
    pub signer: Arc<Identity>,
    pub origin: Name,
    pub launched: Time,
    pub expires: Time,
    pub(crate) last_moment: Time,
    /// A child has its parent's.
    pub cause: Option<Cause>,
    /// The first run, and so on down to its parent.
    pub ancestors: Vec<Ancestor>,
    /// Where in the charter a child's manifest is bundled.
    pub(crate) bundle: String,
    pub params: Value,
    pub state: Value,
    /// The records are shared, since each clone of a wave has them all.
    pub trail: Vec<Arc<Record>>,
    pub(crate) event: Value,
    /// The value of `run` in expressions.
    pub(crate) variable: Arc<Value>,
    /// The hosts that have signed so far: the origin, then one for each entry.
    pub(crate) hops: Vec<Name>,
    /// The host that signed last, clones aside. It alone may pass the run on.
    pub(crate) last_hop: Name,
    /// The host of the last visit that the run made itself. Control steps and clones do not move it.
    pub(crate) here: Name,
    /// The digest of the launch and every entry, and what that was before the entries of the present wave.
    pub(crate) head: Digest,
    pub(crate) fork_point: Digest,
    /// What the head was before each entry.
    pub(crate) heads: Arc<Vec<Digest>>,
    /// The digest of the state that was last signed.
    pub(crate) signed_state: Digest,
    pub(crate) route: Route,
    /// The resident that this copy is, if it has stayed behind at the stop that is due.
    pub(crate) stays: Option<RunId>,
    /// The hosts of each step that binds early.
    pub(crate) bound: BTreeMap<String, Vec<Name>>,
    /// Those of its launch. [`Run::witnesses`] says whether they still count.
    pub(crate) witnesses: Arc<[Witness]>,
    /// The plan that asked for the witnesses, which for a child may be an ancestor's.
    pub(crate) witnesses_plan: Arc<Plan>,
    pub(crate) takeover_after: Span,
    /// Its clones, its commits and its updates share it, until an entry is added.
    pub(crate) envelope: Arc<Envelope>,
}

/// An envelope, with the digest that its trail had at each length.
#[derive(Clone)]
pub struct ChainedEnvelope {
    envelope: Arc<Envelope>,
    heads: Arc<Vec<Digest>>,
    head: Digest,
}

impl ChainedEnvelope {
    pub fn whole(&self) -> &Envelope {
        &self.envelope
    }

    /// The digest of the launch and the first `count` entries.
    pub fn head_after(&self, count: usize) -> Digest {
        self.heads.get(count).copied().unwrap_or(self.head)
    }
}

impl Run {
    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    pub(crate) fn envelope_mut(&mut self) -> &mut Envelope {
        Arc::make_mut(&mut self.envelope)
    }

    /// Its envelope as it is now, without a copy.
    pub fn chained_envelope(&self) -> ChainedEnvelope {
        ChainedEnvelope { envelope: self.envelope.clone(), heads: self.heads.clone(), head: self.head }
    }

    pub(crate) fn records(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.trail.iter().map(Arc::as_ref)
    }

    /// The digest of its launch and its first `count` entries.
    pub fn head_after(&self, count: usize) -> Digest {
        self.heads.get(count).copied().unwrap_or(self.head)
    }

    /// What is new to `host` since it last held the run, if that is worth leaving the rest out for.
    pub fn delta_for(&self, host: &Name) -> Option<TrailDelta> {
        let known = self.hops.iter().rposition(|hop| hop == host)?;
        let trail = self.envelope.trail.get(known..).filter(|new| known >= wire::PAGE && !new.is_empty())?.to_vec();
        self.is_whole().then(|| TrailDelta { after: self.head_after(known), trail, state: self.envelope.state.clone() })
    }

    pub fn verdict(&self) -> Option<Status> {
        self.route.verdict()
    }

    /// When it ended, if it has. A resident's entry may come after later ones.
    pub fn ended(&self) -> Option<Time> {
        let last = self.verdict().and(self.trail.last())?;
        if last.resident.is_none() { Some(last.ended) } else { self.trail.iter().map(|record| record.ended).max() }
    }

    /// Orders the lives of a run that has been resolved or taken over. It is zero until then.
    pub fn epoch(&self) -> i64 {
        self.route.epoch
    }

    pub fn is_dry(&self) -> bool {
        matches!(self.charter.mandate, Mandate::Once { dry_run: true, .. })
    }

    pub fn is_undoing(&self) -> bool {
        self.route.is_winding_up()
    }

    /// The event that a rule dispatched it for, or dispatched the run that it repeats for. It is `null` if there is none.
    pub fn event(&self) -> &Value {
        &self.event
    }

    /// The bounds of the template that it was launched from, if it was.
    pub fn bounds(&self) -> Option<&Bounds> {
        if let Mandate::Template(bounds) = &self.charter.mandate { Some(bounds) } else { None }
    }

    /// The hosts that have held it, the latest first and the origin last.
    pub fn hops(&self) -> impl Iterator<Item = &Name> {
        self.hops.iter().rev()
    }

    /// The host that may pass it on, or that its clones go back to.
    pub fn last_hop(&self) -> &Name {
        &self.last_hop
    }

    /// The host that this copy is for, if it is a clone.
    pub fn branch(&self) -> Option<&Name> {
        self.route.branch.as_ref()
    }

    pub fn into_clone(mut self, host: Name) -> Self {
        self.route.branch = Some(host);
        self
    }

    /// The clone that is for this host, if the present wave has one, and else the run itself.
    pub(crate) fn seen_by(self, host: &Name) -> Self {
        if self.clones_out().contains(host) { self.into_clone(host.clone()) } else { self }
    }

    pub fn into_resident(self, id: RunId) -> Self {
        Self { stays: Some(id), ..self }
    }

    /// The resident that this copy is, if it is one.
    pub fn resident(&self) -> Option<RunId> {
        self.stays
    }

    /// The resident that the stop which is due would leave, or goes back to.
    pub(crate) fn due_resident(&self) -> Option<RunId> {
        match self.route.called() {
            Some(resident) => Some(self.id_of(resident)),
            None => Some(self.offspring_id(&self.route.stop()?, RESIDENT)),
        }
    }

    fn id_of(&self, it: &Resident) -> RunId {
        self.id_beneath((it.epoch, it.step, it.pass), it.home.as_str(), RESIDENT)
    }

    /// The step of this copy, if it is a resident.
    pub fn resident_step(&self) -> Option<&Step> {
        Some(&self.plan.steps[self.stays.and(self.route.stop())?.step])
    }

    pub fn export(&self) -> Option<&(Path, Attributes)> {
        self.resident_step()?.jacket.export.as_ref()
    }

    /// The id of what a stop leaves or launches. No host can choose it, so none can make two of one.
    pub(crate) fn offspring_id(&self, stop: &Stop, which: &str) -> RunId {
        self.id_beneath(
            (self.route.id_epoch, stop.step, self.route.pass(stop)),
            stop.host.as_ref().map_or("", Name::as_str),
            which,
        )
    }

    fn id_beneath(&self, (epoch, step, pass): (i64, usize, u32), host: &str, which: &str) -> RunId {
        Digest::of(format!("{}/{epoch}/{step}/{pass}/{host}/{which}", self.id).as_bytes()).into()
    }

    /// The residents that it is yet to go back to, with those that the stop which is due may have left.
    pub fn residents_to_collect(&self) -> Vec<RunId> {
        let may_leave_one = |stop: &Stop| {
            let is_lost = stop.host.as_ref().is_some_and(|host| self.route.silent.contains(host));
            stop.is_action() && self.plan.steps[stop.step].jacket.drop_off && !is_lost
        };
        let due = self.markable_stops().filter(may_leave_one).map(|stop| self.offspring_id(&stop, RESIDENT));
        self.route.residents.iter().map(|it| self.id_of(it)).chain(due).collect()
    }

    /// The changes that an earlier epoch may have begun at a stop that is due, if it had marked the stop.
    pub(crate) fn marks_at(&self, stop: &Stop) -> Option<&[Capability]> {
        self.route.marks.get(stop.host.as_ref()?).map(Vec::as_slice)
    }

    /// The record with which a witnessed run that has just begun an epoch gives up children of its earlier epochs.
    pub fn disowning(&self) -> Option<TopicRecord> {
        let last =
            self.records().rfind(|it| matches!(it.control, Some(ControlStep::Takeover | ControlStep::Resolution)));
        let hosts = (last?.control == Some(ControlStep::Takeover)).then_some(&self.route.silent);
        (!self.witnesses.is_empty()).then(|| TopicRecord {
            topic: topics::run(self.id),
            key: format!("{}{}", topics::DISOWNED, self.epoch()),
            body: wvm_types::to_json(&(self.epoch(), hosts)),
            keep_until: self.last_moment,
        })
    }

    /// How many rules in a row have led to it, and so to the events that it raises.
    pub fn chain_length(&self) -> u64 {
        self.cause.as_ref().map_or(0, |cause| cause.event.chain().saturating_add(1))
    }

    pub fn parent(&self) -> Option<RunId> {
        self.ancestors.last().map(|parent| parent.id)
    }

    /// The run that the charter itself launched: this one, unless it is a child.
    pub fn root(&self) -> Ancestor {
        let own = || Ancestor {
            id: self.id,
            origin: self.origin.clone(),
            launched: self.launched,
            epoch: self.epoch(),
            is_witnessed: self.is_witnessed(),
            permit: None,
            program: None,
        };
        self.ancestors.first().cloned().unwrap_or_else(own)
    }

    /// The topic and key of each topic record that would cancel it.
    pub fn cancellations(&self) -> impl Iterator<Item = (String, String)> {
        self.ancestors.iter().map(|it| it.id).chain([self.id]).map(|id| (topics::run(id), topics::CANCEL.into()))
    }

    /// Whether this is the run itself, and not a clone or a resident.
    pub fn is_whole(&self) -> bool {
        self.branch().is_none() && self.stays.is_none()
    }

    /// The hosts of the present wave whose entries are not back.
    pub fn clones_out(&self) -> &[Name] {
        self.route.clones_out()
    }

    /// Tells the present wave from every other, of any run.
    pub fn fork_point(&self) -> Digest {
        self.fork_point
    }

    /// The topic record that the end of a clone or a child makes, and the host where a run waits for that.
    pub fn result_for_parent(&self) -> Option<(&Name, TopicRecord)> {
        let topic_record =
            |run, key, body| TopicRecord { topic: topics::run(run), key, body, keep_until: self.last_moment };
        if self.head != self.fork_point {
            let (host, entry) = self.trail.last()?.host.as_ref().zip(self.envelope.trail.last())?;
            let key = format!("{}{host}", topics::joins(self.fork_point));
            return Some((&self.last_hop, topic_record(self.id, key, wvm_types::to_json(entry))));
        }
        let (parent, key) =
            (self.verdict().and(self.parent())?, format!("{}{:020}", topics::child(self.id), self.epoch()));
        Some((&self.origin, topic_record(parent, key, self.envelope.encode())))
    }

    /// The lock that this run took, or may have, if `host` keeps it.
    pub fn lock_kept_by(&self, host: &Name) -> Option<&FleetLock> {
        let lock = self.plan.lock.as_ref().filter(|lock| lock.keepers.contains(host) && !self.is_dry())?;
        // A sole keeper that the run never reached has nothing to free, unless another epoch did reach it.
        let may_have_asked = lock.sole_keeper().is_none() || self.hops.get(1) == Some(host) || self.epoch() > 0;
        may_have_asked.then_some(lock)
    }

    /// The entry that gave it its lock, if it has the lock now.
    pub fn lock_entry(&self) -> Option<&Record> {
        let entry = self.records().find(|it| it.control == Some(ControlStep::Lock) && it.outcome == Outcome::Ok);
        entry.filter(|_| self.verdict().is_none() && !self.is_dry())
    }

    /// Whether it is for its last hop to ask several keepers for the lock now.
    pub fn asks_keepers(&self) -> bool {
        self.route.stop().is_some_and(|stop| stop.control == Some(ControlStep::Lock) && stop.host.is_none())
            && !self.is_dry()
    }

    /// When its keepers take the lock back, if no report has freed it.
    pub fn lease_lapses(&self) -> Time {
        self.last_moment + wvm_types::limits::CLOCK_SKEW
    }

    /// The entries that a report shows.
    pub fn visits(&self) -> impl Iterator<Item = &Record> {
        self.records().filter(|record| {
            use ControlStep::{Approval, Reroute, Resolution, Restart, Takeover};
            matches!(record.control, None | Some(Approval | Resolution | Reroute | Takeover | Restart))
                || record.outcome != Outcome::Ok
                || record.control == Some(ControlStep::Program) && !record.logs.is_empty()
        })
    }

    /// The host of the stop that is due, if that has one.
    pub fn due_host(&self) -> Option<Name> {
        self.route.stop()?.host
    }

    pub fn due_step(&self) -> Option<&str> {
        self.route.stop().map(|stop| self.name_of(&stop))
    }

    /// The place in the plan of the step that is due, unless what is due belongs to the run as a whole.
    pub fn due_place(&self) -> Option<usize> {
        use ControlStep::{Lock, Program, Verdict};
        self.route.stop().filter(|stop| !matches!(stop.control, Some(Lock | Program | Verdict))).map(|stop| stop.step)
    }

    /// What a stop is called in the trail.
    pub(crate) fn name_of(&self, stop: &Stop) -> &str {
        match stop.control {
            Some(ControlStep::Lock) => "(lock)",
            Some(ControlStep::Verdict) => "(verdict)",
            Some(ControlStep::Program) => PROGRAM_STEP,
            _ => &self.plan.steps[stop.step].id,
        }
    }

    /// After this moment no host takes it, even to undo.
    pub fn last_moment(&self) -> Time {
        self.last_moment
    }

    /// When the current stop must have ended.
    pub(crate) fn deadline(&self) -> Time {
        if self.is_undoing() { self.last_moment() } else { self.expires }
    }

    /// What a host stores this copy under. `leg` is how long the trail was when it came.
    pub fn custody_key(&self, leg: u32) -> String {
        let (branch, resident) = (self.branch().map_or("", Name::as_str), self.stays.map(|id| id.to_string()));
        // A copy that has been given up may still be here when the one that took its place comes.
        let epoch = Some(self.epoch()).filter(|it| *it > 0).map(|it| format!("@{it}"));
        format!("{}/{leg}{}/{branch}/{}", self.id, epoch.unwrap_or_default(), resident.unwrap_or_default())
    }

    /// The epoch of the copy that is stored under a [`Run::custody_key`].
    pub fn epoch_of_custody(key: &str) -> i64 {
        let epoch = key.split('/').nth(1).and_then(|leg| leg.split_once('@'));
        epoch.and_then(|(_, epoch)| epoch.parse().ok()).unwrap_or(0)
    }

    /// What a host remembers, so that it runs the current stop once: run, epoch, step and pass.
    pub fn visit_key(&self) -> Option<String> {
        let stop = self.route.stop()?;
        let direction = match stop.resident_call {
            _ if stop.undoes.is_some() => "/undo",
            Some(_) if self.is_undoing() => "/dismiss",
            Some(ResidentCall::Wake) => "/wake",
            Some(_) => "/await",
            None => "",
        };
        let moves = self
            .route
            .called()
            .filter(|it| it.moves > 0)
            .map(|it| format!("/{}/{}", it.home, it.moves))
            .unwrap_or_default();
        Some(format!(
            "{}/{}/{}/{}{direction}{moves}",
            self.id,
            self.epoch(),
            self.name_of(&stop),
            self.route.pass(&stop)
        ))
    }

    pub(crate) fn scope<'a>(&'a self, now: Time, host: &'a Value) -> Scope<'a> {
        let scope = Scope::at(now).with("params", &self.params).with("event", &self.event).with("run", &self.variable);
        let input = self.route.input(&self.plan);
        scope.with("input", input).with("state", &self.state).with("steps", &self.route.steps).with("host", host)
    }

    /// Moves past a stop, which `signer` says ended as in `record`. [`Run::chain`] then adds the entry itself.
    pub(crate) fn advance(&mut self, record: &Record, signer: &Name) {
        if !self.is_clones(record) {
            self.last_hop = signer.clone();
            let is_a_step = |stop: Stop| stop.is_action() && stop.step < self.plan.main;
            if record.control.is_none()
                && record.host.as_ref() == Some(signer)
                && self.route.stop().is_some_and(is_a_step)
            {
                self.here = signer.clone();
            }
        }
        self.route.silent.remove(signer);
        if record.control == Some(ControlStep::Program) {
            self.add_step_asked_for(record);
        }
        self.route.advance(&self.plan, self.trail.len(), record);
        self.hops.push(signer.clone());
    }

    /// Whether a record that is due is a clone's.
    pub(crate) fn is_clones(&self, record: &Record) -> bool {
        record.control.is_none() && !self.clones_out().is_empty()
    }

    pub(crate) fn chain(&mut self, entry: Entry, signed: Signed, is_clones: bool) {
        Arc::make_mut(&mut self.heads).push(self.head);
        self.head = Digest::of_parts(&[self.head.as_bytes(), signed.digest().as_bytes()]);
        if !is_clones {
            self.fork_point = self.head;
        }
        self.signed_state = entry.state;
        self.envelope_mut().trail.push(signed);
        self.trail.push(entry.record.into());
    }

    /// Ends the current stop with this host's signature, and chooses where to go next.
    pub(crate) fn append(
        &mut self,
        record: Record,
        (state, signatures): (Option<Value>, Vec<Signed>),
        world: &dyn World,
    ) {
        if let Some(state) = state {
            self.envelope_mut().state = wvm_types::to_json(&state).into();
            self.state = state;
        }
        let is_clones = self.is_clones(&record);
        self.advance(&record, &world.signer().identity.name);
        let (previous, next) = (if is_clones { self.fork_point } else { self.head }, self.choose_next(world));
        let entry = Entry { previous, record, state: Digest::of(&self.envelope.state), next, signatures };
        let signed = world.sign_entry(&entry);
        self.chain(entry, signed, is_clones);
    }

    pub(crate) fn choose_next(&mut self, world: &dyn World) -> Vec<Name> {
        let next = self.route.choosing().and_then(|step| self.choose(step, world).ok()).unwrap_or_default();
        self.route.choose(&self.plan, &next);
        next
    }
}
