//! What really happened, which no host knows, and the checkers that hold it against the promises.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use wvm_types::{Digest, Identity, Incarnation, RunId, Selector, Time, to_json};
use wvm_worklet::{Report, Run, custody::Phase};

use crate::{cast::number, gauge, junction::Attempt, takeovers::Takeovers};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Check {
    OneCustodian,
    NothingLost,
    NoRepeat,
    UndoInOrder,
    WithinSlots,
    WithinCharter,
    EndsOrExplains,
    HonestReport,
    NoEventLost,
    NoRecoveryLost,
    WithinBudget,
    MembersAgree,
    MapsAgree,
    Fenced,
    OneVerdict,
    Panic,
}

pub type Breach = (Check, String);

#[derive(Default)]
pub struct Counts(pub BTreeMap<String, u64>);

impl Counts {
    pub fn note(&mut self, what: &str) {
        *self.0.entry(what.into()).or_default() += 1;
    }

    pub fn note_if(&mut self, happened: bool, what: &str) {
        happened.then(|| self.note(what));
    }

    pub fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, count)| *self.0.entry(what).or_default() += count);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Unknown,
    Failed,
    Succeeded,
}

/// A change that was begun on a host.
#[derive(Debug)]
pub struct Change {
    pub run: RunId,
    pub epoch: i64,
    is_witnessed: bool,
    /// The step and its pass.
    pub visit: (String, String),
    pub resident: Option<RunId>,
    round: u32,
    pub host: usize,
    is_whole: bool,
    pub is_undo: bool,
    began: Time,
    ended: Option<Time>,
    end: End,
}

impl Change {
    pub fn of(host: usize, attempt: &Attempt, began: Time) -> Self {
        let run = &attempt.run;
        let key = run.visit_key().unwrap_or_default();
        let mut parts = key.split('/').skip(2).map(str::to_owned);
        Self {
            run: run.id,
            epoch: run.epoch(),
            is_witnessed: run.has_had_witnesses(),
            visit: parts.next().zip(parts.next()).unwrap_or_default(),
            resident: run.resident(),
            round: attempt.round,
            host,
            is_whole: run.is_whole(),
            is_undo: attempt.is_undo,
            began,
            ended: None,
            end: End::Unknown,
        }
    }

    fn undoes(&self, other: &Self) -> bool {
        self.is_undo && !other.is_undo && (self.run, &self.visit, self.host) == (other.run, &other.visit, other.host)
    }
}

#[derive(Default)]
pub struct Ledger {
    /// The first promise that was broken.
    pub breach: Option<Breach>,
    pub counts: Counts,
    /// That of every run of this seed.
    pub manifest: Value,
    /// A digest of all that has been committed and when, by which two tellings of a seed are compared.
    pub story: Option<Digest>,
    /// The runs that have been acknowledged or committed, each with its origin.
    pub launched: BTreeMap<RunId, usize>,
    pub dry: BTreeSet<RunId>,
    /// The custodies that are on each host's disk, by the host and their key.
    pub held: BTreeMap<(usize, String), Run>,
    /// The cancellations that have been acknowledged.
    pub cancelled: BTreeSet<RunId>,
    /// The hosts that will never come back, and the incarnations of those that have been rebuilt or restored.
    pub lost: BTreeSet<usize>,
    pub incarnations: BTreeMap<usize, Incarnation>,
    pub is_calm: bool,
    pub takeovers: Takeovers,
    pub has_gauge: bool,
    /// The hosts whose probe finds trouble.
    pub unhealthy: BTreeSet<usize>,
    /// The ids of the events that have been acknowledged, each with its host.
    pub pings: BTreeMap<String, usize>,
    /// The runs that a rule has launched on each host, and those of other hosts' rules that have worked on each.
    dispatched: BTreeMap<usize, BTreeSet<RunId>>,
    let_in: BTreeMap<usize, BTreeSet<RunId>>,
    /// What operators have done that gives a run more leeway.
    pub asked: BTreeSet<Digest>,
    pub approved: BTreeSet<(RunId, String)>,
    pub resolved: BTreeSet<RunId>,
    pub forced: BTreeSet<RunId>,
    pub ordered: BTreeSet<(RunId, usize)>,
    pub restored: BTreeSet<RunId>,
    pub copies: BTreeSet<RunId>,
    /// The digest of each trail that has been committed, by run, epoch and length.
    heads: BTreeMap<(RunId, i64, usize), Digest>,
    /// Who is at work on each run, clone and resident.
    custodians: BTreeMap<String, (usize, String)>,
    changes: Vec<Change>,
    /// The junctions under each host's lock, by host and task, with the slots that each believes in.
    inside: BTreeMap<(usize, u64), u64>,
    /// From the first junction of each run until its last.
    spans: BTreeMap<(RunId, Option<usize>), (Time, Time)>,
}

pub fn copy_of(run: &Run) -> String {
    match (run.resident(), run.branch()) {
        (Some(resident), _) => format!("resident {resident}"),
        (_, Some(host)) => format!("the clone of {} for {host} from {}", run.id, run.fork_point().short()),
        _ => format!("run {} in epoch {}", run.id, run.epoch()),
    }
}

fn slots(lock: &Value) -> u64 {
    lock["slots"].as_u64().unwrap_or(1)
}

impl Ledger {
    pub fn breach(&mut self, check: Check, why: String) {
        tracing::info!("BREACH of {check:?}: {why}");
        self.breach.get_or_insert((check, why));
    }

    pub fn note_story(&mut self, what: &impl serde::Serialize) {
        self.story = Some(Digest::of(&to_json(&(self.story, what))));
    }

    /// A step as it was written, so that no checker rests on how the product reads it.
    fn step(&self, id: &str) -> &Value {
        let lists = ["/step", "/spare", "/bundled/child/step"]
            .map(|path| self.manifest.pointer(path).and_then(Value::as_array));
        lists.into_iter().flatten().flatten().find(|step| step["id"] == id).unwrap_or(&Value::Null)
    }

    /// Whether a host has lost all that it had committed.
    pub fn is_destroyed(&self, host: usize) -> bool {
        self.lost.contains(&host) || self.incarnations.contains_key(&host)
    }

    pub fn has_had_a_disaster(&self) -> bool {
        !self.lost.is_empty() || !self.incarnations.is_empty()
    }

    pub fn has_changed(&self, run: RunId) -> bool {
        self.changes.iter().any(|change| change.run == run)
    }

    /// Forgets the custodies of a host whose disk has gone.
    pub fn forget_host(&mut self, host: usize) {
        self.held.retain(|(its, _), _| *its != host);
        self.custodians.retain(|_, (its, _)| *its != host);
    }

    /// Never two custodians in an epoch, and so never two trails.
    pub fn hold(&mut self, me: (usize, String), run: &Run, phase: &Phase) {
        if self.held.insert(me.clone(), run.clone()).is_none() {
            self.note_arrival(me.0, run, phase);
        }
        self.note_witnessed(run);
        let known = (1..=run.trail.len()).rev().filter(|_| run.is_whole()).find_map(|length| {
            Some((length, self.heads.insert((run.id, run.epoch(), length), run.head_after(length))?))
        });
        if known.is_some_and(|(length, head)| head != run.head_after(length)) {
            self.breach(Check::OneCustodian, format!("{} has two trails", copy_of(run)));
        }
        let is_leaving = phase.work().is_some_and(|work| work.passage().is_some());
        if is_leaving || matches!(phase, Phase::Sending(_) | Phase::Reporting { .. } | Phase::Released) {
            return self.let_go(&me);
        }
        let copy = format!("{} {}", copy_of(run), phase.placement().map_or(0, |placement| placement.epoch));
        if let Some((other, _)) = self.custodians.insert(copy, me.clone()).filter(|other| *other != me) {
            self.breach(Check::OneCustodian, format!("h{} and h{other} both have {}", me.0, copy_of(run)));
        }
    }

    fn note_arrival(&mut self, host: usize, run: &Run, phase: &Phase) {
        let has_moved = phase.placement().is_some_and(|placement| placement.moves > 0);
        self.counts.note(if has_moved { "moves" } else { "custodies" });
        self.counts.note_if(phase.placement().is_some_and(|placement| placement.epoch > 0), "residents started again");
        self.counts
            .note_if(run.is_whole() && run.parent().is_some() && run.epoch() > 1, "resolved children sent to undo");
        if run.parent().is_none() && number(&run.origin) == Some(host) {
            self.launched.insert(run.id, host);
            if run.bounds().is_some() {
                let dispatched = self.dispatched.entry(host).or_default();
                self.counts.note_if(dispatched.insert(run.id), "runs that rules launched");
                if dispatched.len() > gauge::BUDGET {
                    self.breach(Check::WithinBudget, format!("the rule on h{host} has launched more than its budget"));
                }
            }
        }
    }

    pub fn release(&mut self, me: &(usize, String)) {
        self.held.remove(me);
        self.let_go(me);
    }

    fn let_go(&mut self, me: &(usize, String)) {
        self.custodians.retain(|_, custodian| custodian != me);
    }

    /// No host works for more runs of other hosts' rules than the breaker allows. An operator's orders do not count.
    pub fn check_breaker(&mut self, host: usize, Attempt { run, is_undo, .. }: &Attempt) {
        let root = run.root();
        // A witness that takes a run over cannot refuse it.
        let is_ordered = run.resident().is_some() || run.epoch() > 0 || root.epoch > 0;
        if run.bounds().is_some() && !is_undo && !is_ordered && number(&root.origin) != Some(host) {
            let let_in = self.let_in.entry(host).or_default();
            let_in.insert(root.id);
            if let_in.len() > gauge::BREAKER {
                self.breach(Check::WithinBudget, format!("h{host} has worked for more runs than the breaker allows"));
            }
        }
    }

    /// No authority beyond the charter.
    pub fn check_authority(&mut self, host: &Identity, attempt: &Attempt, now: Time) {
        let &Attempt { ref run, is_undo, .. } = attempt;
        let id = run.due_step().unwrap_or_default();
        let (step, reroute) = (self.step(id), &self.manifest["reroute"]);
        let is_among = |hosts: &Value| match hosts {
            Value::String(it) if it.contains(['$', '/']) || it == "origin" => true,
            Value::String(it) => it.parse::<Selector>().is_ok_and(|it| it.matches(host)),
            Value::Array(names) => names.iter().any(|it| it == host.name.as_str()),
            _ => true,
        };
        let is_ordered = run.resident().zip(number(&host.name)).is_some_and(|it| self.ordered.contains(&it));
        let is_rerouted = id == "s1" && reroute["steps"].is_array() && is_among(&reroute["hosts"]);
        let needs = if is_undo { &step["undo"]["needs"] } else { &step["needs"] };
        let is_dry = self.dry.contains(&run.root().id);
        let wrongs = [
            (
                !(is_among(&step["on"]) && is_among(&step["within"]) || is_ordered || is_rerouted),
                "on a host that it is not for",
            ),
            (serde_json::json!(attempt.needs) != *needs, "with other rights"),
            (step["approval"].is_object() && !is_dry && !self.approved.contains(&(run.id, id.into())), "unapproved"),
            (step["if"] == "params.never", "against its guard"),
            (attempt.is_dry != is_dry, "in earnest"),
            (now >= if is_undo { run.last_moment() } else { run.expires }, "too late"),
        ];
        if let Some((_, how)) = wrongs.iter().find(|(is_wrong, _)| *is_wrong) {
            self.breach(Check::WithinCharter, format!("{} ran {id} of {} {how}", host.name, run.id));
        }
    }

    /// No fleet-wide lock over its slots. Only changes count, since a junction may start on a host that then refuses the run.
    pub fn note_work_under_lock(&mut self, run: &Run, now: Time) {
        let is_fenced = run.epoch() < self.takeovers.latest_epoch(run.id);
        if run.is_whole() && !run.is_dry() && run.parent().is_none() && !is_fenced {
            // A takeover may lack the entry of a lock under which nothing was marked, and the run then takes the lock anew.
            let taken_at = run.trail.iter().position(|record| record.control == Some(wvm_worklet::ControlStep::Lock));
            self.spans.entry((run.id, taken_at)).or_insert((now, now)).1 = now;
        }
    }

    /// No host's lock over its slots.
    pub fn start_junction(&mut self, host: usize, task: u64, run: &Run) {
        let lock = &self.step(run.due_step().unwrap_or_default())["jacket"]["lock"];
        if lock.is_null() || run.is_dry() {
            return;
        }
        self.inside.insert((host, task), slots(lock));
        let inside = Vec::from_iter(self.inside.iter().filter(|((its, _), _)| *its == host).map(|(_, most)| *most));
        if inside.iter().any(|most| inside.len() as u64 > *most) {
            self.breach(Check::WithinSlots, format!("{} junctions hold the lock of h{host}", inside.len()));
        }
    }

    pub fn stop_junction(&mut self, host: usize, task: u64) {
        self.inside.remove(&(host, task));
    }

    /// No unsafe change repeated, and undo in reverse order. Gives the change's place.
    pub fn begin_change(&mut self, change: Change) -> usize {
        self.counts.note(if change.is_undo { "undos" } else { "changes" });
        self.check_fence(&change);
        let step = self.step(&change.visit.0);
        let is_one = step["visit"].is_null() && !step["on"].is_array() && !step["on"].is_object();
        let is_restored = change.resident.is_some_and(|it| self.restored.contains(&it));
        let earlier = || self.changes.iter().filter(|it| it.run == change.run);
        // A visit that is reassigned begins again at its first round.
        let has_rounds = ["repeat", "every", "cron"].iter().any(|key| !step["jacket"][key].is_null());
        let starts_over =
            has_rounds && [&step["on_failure"], &step["on_failure"]["lost"]].contains(&&"reassign".into());
        // Only an operator may have a change made again in a later epoch.
        let spans_epochs = change.is_witnessed && !self.resolved.contains(&change.run);
        let repeats = |it: &&Change| {
            (&it.visit, it.resident, it.round) == (&change.visit, change.resident, change.round)
                && (it.epoch == change.epoch || spans_epochs)
                && (it.host == change.host || is_one || change.resident.is_some())
                && it.end != End::Failed
                && !(starts_over && it.host != change.host && it.end == End::Succeeded)
        };
        let repeated =
            earlier().find(repeats).filter(|_| !change.is_undo && step["jacket"]["idempotent"] != true && !is_restored);
        // What this undoes began after another change had ended, and that has been undone already.
        let began = earlier().filter(|it| change.undoes(it) && it.resident.is_none()).map(|it| it.began).min();
        // A resident works beside its run, and counts as of when the run comes back for it.
        let is_older = |it: &Change| {
            it.resident.is_none()
                && it.ended.zip(began).is_some_and(|(ended, began)| ended < began)
                && (it.is_whole || it.visit != change.visit)
        };
        let overtaken =
            earlier().filter(|undo| undo.is_undo).find(|undo| earlier().any(|it| undo.undoes(it) && is_older(it)));
        let undone = earlier().find(|it| it.is_undo && change.is_whole && !change.is_undo);
        // A change that was marked before a takeover may begin at any time, but never beside its own undo or after it.
        let is_late = change.epoch < self.takeovers.latest_epoch(change.run);
        let mut own = earlier().filter(|it| it.resident.is_none() && change.resident.is_none());
        let clash = own.find(|it| it.undoes(&change) || change.undoes(it) && it.ended.is_none());
        let disorder =
            overtaken.or(undone).filter(|_| !is_late).or(clash).filter(|_| !self.resolved.contains(&change.run));
        let found = [(Check::NoRepeat, repeated), (Check::UndoInOrder, disorder)];
        let found = found.iter().find_map(|(check, it)| Some((*check, format!("{change:?} came after {:?}", (*it)?))));
        self.breach = self.breach.take().or(found);
        self.changes.push(change);
        self.changes.len() - 1
    }

    /// Notes how a change has ended, unless that is known.
    pub fn end_change(&mut self, place: usize, end: End, now: Time) {
        if let Some(change) = self.changes.get_mut(place).filter(|change| change.ended.is_none()) {
            change.end = end;
            change.ended = Some(now);
        }
    }

    /// A run that did not succeed has undone each change, or else says that it remains.
    pub fn check_report(&mut self, run: &Run, report: &Report) {
        let changes = || {
            self.changes.iter().filter(|it| it.run == run.id && it.resident.is_none_or(|it| !self.copies.contains(&it)))
        };
        let is_told = |change: &Change| {
            let mut remains = report.remains_changed.iter().filter(|it| it.step == change.visit.0);
            remains.any(|it| number(&it.host) == Some(change.host) || change.resident.is_some())
        };
        let is_undone = |change: &Change| changes().any(|it| it.undoes(change) && it.began >= change.began);
        if let Some(hidden) = changes().find(|it| !it.is_undo && !is_told(it) && !is_undone(it)) {
            self.breach(Check::HonestReport, format!("the run is {} and says nothing of {hidden:?}", report.status));
        }
    }

    /// No more runs at once than the fleet's lock has slots.
    pub fn check_fleet_lock(&mut self) {
        let spans =
            Vec::from_iter(self.spans.iter().filter(|((id, _), _)| !self.resolved.contains(id)).map(|(_, span)| *span));
        let most =
            spans.iter().map(|(began, _)| spans.iter().filter(|(from, to)| from <= began && began <= to).count()).max();
        // A new incarnation of a keeper does not wait for the word of a host that is down or cut off.
        let keepers = self.manifest["lock"]["keeper"].to_string();
        let has_new_keeper = self.incarnations.keys().any(|host| keepers.contains(&format!("\"h{host}\"")));
        let is_excused = has_new_keeper && (!self.is_calm || self.incarnations.len() + self.lost.len() > 1);
        if self.manifest["lock"].is_object() && !is_excused && most.unwrap_or(0) as u64 > slots(&self.manifest["lock"])
        {
            self.breach(Check::WithinSlots, format!("{most:?} runs held the fleet's lock at once"));
        }
    }
}
