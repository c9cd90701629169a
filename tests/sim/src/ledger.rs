//! What really happened, which no host knows, and the checkers that hold it against the promises.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use wvm_types::{Digest, Identity, RunId, Selector, Time};
use wvm_worklet::{
    Run, Status,
    custody::{Custody, Job, Phase},
};

use crate::{
    cast::number,
    junction::Running,
    sim::{Address, Sim},
};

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
pub struct Deed {
    run: RunId,
    epoch: i64,
    /// The step and its pass.
    visit: (String, String),
    resident: Option<RunId>,
    round: u32,
    host: usize,
    is_whole: bool,
    pub is_undo: bool,
    began: Time,
    ended: Option<Time>,
    end: End,
}

impl Deed {
    pub fn of(host: usize, custody: &Custody, job: &Job, began: Time) -> Self {
        let (run, key) = (custody.run(), custody.run().visit_key().unwrap_or_default());
        let mut parts = key.split('/').skip(2).map(str::to_owned);
        Self {
            run: run.id,
            epoch: run.epoch(),
            visit: parts.next().zip(parts.next()).unwrap_or_default(),
            resident: run.resident(),
            round: custody.phase().rounds().0,
            host,
            is_whole: run.is_whole(),
            is_undo: job.junction == "undo",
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
    /// Each with its origin, and whether it is dry.
    pub launched: BTreeMap<RunId, (usize, bool)>,
    /// What operators have done that gives a run more leeway.
    pub asked: BTreeSet<Digest>,
    pub approved: BTreeSet<(RunId, String)>,
    pub resolved: BTreeSet<RunId>,
    pub ordered: BTreeSet<(RunId, usize)>,
    pub restored: BTreeSet<RunId>,
    pub copies: BTreeSet<RunId>,
    /// The digest of each trail that has been committed, by run, epoch and length.
    pub heads: BTreeMap<(RunId, i64, usize), Digest>,
    /// Who is at work on each run, clone and resident.
    custodians: BTreeMap<String, (usize, String)>,
    deeds: Vec<Deed>,
    /// The junctions under each host's lock, with the slots that each believes in.
    inside: BTreeMap<(usize, RunId), u64>,
    /// From the first junction of each run until its last.
    spans: BTreeMap<RunId, (Time, Time)>,
}

fn copy_of(run: &Run) -> String {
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
        self.breach.get_or_insert((check, why));
    }

    /// A step as it was written, so that no checker rests on how the product reads it.
    fn step(&self, id: &str) -> &Value {
        let lists = ["/step", "/spare", "/bundled/child/step"]
            .map(|path| self.manifest.pointer(path).and_then(Value::as_array));
        lists.into_iter().flatten().flatten().find(|step| step["id"] == id).unwrap_or(&Value::Null)
    }

    /// Never two custodians in an epoch, and so never two trails.
    pub fn hold(&mut self, at: &Address, custody: &Custody) {
        let (run, me) = (custody.run(), (at.host, at.key.clone()));
        let known = (1..=run.trail.len()).rev().filter(|_| run.is_whole()).find_map(|length| {
            Some((length, self.heads.insert((run.id, run.epoch(), length), run.head_after(length))?))
        });
        if known.is_some_and(|(length, head)| head != run.head_after(length)) {
            self.breach(Check::OneCustodian, format!("{} has two trails", copy_of(run)));
        }
        let is_leaving = custody.phase().work().is_some_and(|work| work.passage().is_some());
        if is_leaving || matches!(custody.phase(), Phase::Sending(_) | Phase::Reporting { .. } | Phase::Released) {
            return self.let_go(at, run);
        }
        if let Some((other, _)) = self.custodians.insert(copy_of(run), me.clone()).filter(|other| *other != me) {
            self.breach(Check::OneCustodian, format!("h{} and h{other} both have {}", at.host, copy_of(run)));
        }
    }

    pub fn let_go(&mut self, at: &Address, run: &Run) {
        if self.custodians.get(&copy_of(run)).is_some_and(|(host, key)| (*host, key) == (at.host, &at.key)) {
            self.custodians.remove(&copy_of(run));
        }
    }

    /// No authority beyond the charter.
    pub fn check_authority(&mut self, host: &Identity, run: &Run, job: &Job, now: Time) {
        let (id, is_undo) = (run.due_step().unwrap_or_default(), job.junction == "undo");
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
        let is_dry = self.launched[&run.root().id].1;
        let wrongs = [
            (
                !(is_among(&step["on"]) && is_among(&step["within"]) || is_ordered || is_rerouted),
                "on a host that it is not for",
            ),
            (serde_json::json!(job.needs) != *needs, "with other rights"),
            (step["approval"].is_object() && !is_dry && !self.approved.contains(&(run.id, id.into())), "unapproved"),
            (step["if"] == "params.never", "against its guard"),
            (job.dry_run != is_dry, "in earnest"),
            (now >= if is_undo { run.last_moment() } else { run.expires }, "too late"),
        ];
        if let Some((_, how)) = wrongs.iter().find(|(is_wrong, _)| *is_wrong) {
            self.breach(Check::WithinCharter, format!("{} ran {id} of {} {how}", host.name, run.id));
        }
    }

    /// No lock over its slots. Gives the junction's place under its step's lock.
    pub fn start_junction(&mut self, place: (usize, RunId), run: &Run, now: Time) -> Option<(usize, RunId)> {
        if run.is_whole() && !run.is_dry() && run.parent().is_none() {
            self.spans.entry(run.id).or_insert((now, now)).1 = now;
        }
        let lock = &self.step(run.due_step()?)["jacket"]["lock"];
        let (host, most) = (place.0, (!lock.is_null() && !run.is_dry()).then(|| slots(lock))?);
        self.inside.insert(place, most);
        let inside = Vec::from_iter(self.inside.iter().filter(|((its, _), _)| *its == host).map(|(_, most)| *most));
        if inside.iter().any(|most| inside.len() as u64 > *most) {
            self.breach(Check::WithinSlots, format!("{} junctions hold the lock of h{host}", inside.len()));
        }
        Some(place)
    }

    pub fn stop_junction(&mut self, running: &Running) {
        running.lock.iter().for_each(|place| _ = self.inside.remove(place));
    }

    pub fn crash(&mut self, host: usize, now: Time) {
        self.inside.retain(|(its, _), _| *its != host);
        self.deeds.iter_mut().filter(|deed| deed.host == host).for_each(|deed| _ = deed.ended.get_or_insert(now));
    }

    /// No unsafe change repeated, and undo in reverse order. Gives the deed's place.
    pub fn change(&mut self, deed: Deed) -> usize {
        self.counts.note(if deed.is_undo { "undos" } else { "changes" });
        let step = self.step(&deed.visit.0);
        let is_one = step["visit"].is_null() && !step["on"].is_array() && !step["on"].is_object();
        let is_restored = deed.resident.is_some_and(|it| self.restored.contains(&it));
        let earlier = || self.deeds.iter().filter(|it| it.run == deed.run);
        // A visit that is reassigned begins again at its first round.
        let has_rounds = ["repeat", "every", "cron"].iter().any(|key| !step["jacket"][key].is_null());
        let starts_over = has_rounds && step["on_failure"] == "reassign";
        let repeats = |it: &&Deed| {
            (it.epoch, &it.visit, it.resident, it.round) == (deed.epoch, &deed.visit, deed.resident, deed.round)
                && (it.host == deed.host || is_one || deed.resident.is_some())
                && it.end != End::Failed
                && !(starts_over && it.host != deed.host && it.end == End::Succeeded)
        };
        let repeated =
            earlier().find(repeats).filter(|_| !deed.is_undo && step["jacket"]["idempotent"] != true && !is_restored);
        // What this undoes began after another change had ended, and that has been undone already.
        let began = earlier().filter(|it| deed.undoes(it) && it.resident.is_none()).map(|it| it.began).min();
        // A resident works beside its run, and counts as of when the run comes back for it.
        let is_older = |it: &Deed| {
            it.resident.is_none()
                && it.ended.zip(began).is_some_and(|(ended, began)| ended < began)
                && (it.is_whole || it.visit != deed.visit)
        };
        let overtaken =
            earlier().filter(|undo| undo.is_undo).find(|undo| earlier().any(|it| undo.undoes(it) && is_older(it)));
        let undone = earlier().find(|it| it.is_undo && deed.is_whole && !deed.is_undo);
        let disorder = overtaken.or(undone).filter(|_| !self.resolved.contains(&deed.run));
        let found = [(Check::NoRepeat, repeated), (Check::UndoInOrder, disorder)];
        let found = found.iter().find_map(|(check, it)| Some((*check, format!("{deed:?} came after {:?}", (*it)?))));
        self.breach = self.breach.take().or(found);
        self.deeds.push(deed);
        self.deeds.len() - 1
    }

    pub fn settle(&mut self, deed: usize, end: End, now: Time) {
        (self.deeds[deed].end, self.deeds[deed].ended) = (end, Some(now));
    }

    /// A run that did not succeed has undone each change, or else says that it remains.
    fn check_report(&mut self, run: &Run, report: &wvm_worklet::Report) {
        let deeds = || {
            self.deeds.iter().filter(|it| it.run == run.id && it.resident.is_none_or(|it| !self.copies.contains(&it)))
        };
        let is_told = |deed: &Deed| {
            let mut remains = report.remains_changed.iter().filter(|it| it.step == deed.visit.0);
            remains.any(|it| number(&it.host) == Some(deed.host) || deed.resident.is_some())
        };
        let is_undone = |deed: &Deed| deeds().any(|it| it.undoes(deed) && it.began >= deed.began);
        if let Some(hidden) = deeds().find(|it| !it.is_undo && !is_told(it) && !is_undone(it)) {
            self.breach(Check::HonestReport, format!("the run is {} and says nothing of {hidden:?}", report.status));
        }
    }
}

impl Sim<'_> {
    /// Once the faults are long over: no run is lost, and each has ended or says what it waits for.
    pub fn audit(&mut self) {
        let (ledger, hosts) = (&mut self.ledger, &self.hosts);
        let stays = Vec::from_iter(hosts.iter().flat_map(|host| host.disk.stays.values()));
        for stay in &stays {
            if stay.run.last_moment() < self.now + wvm_types::Span::days(1) || stay.situation.waiting_for.is_none() {
                let why = format!(
                    "{} is still on {}, waiting for {:?}",
                    copy_of(&stay.run),
                    stay.situation.custodian,
                    stay.situation.waiting_for
                );
                ledger.breach(Check::EndsOrExplains, why);
            }
        }
        let reports = hosts.iter().enumerate().flat_map(|(index, host)| {
            host.disk.news.values().filter(move |(run, _)| number(&run.origin) == Some(index))
        });
        let mut unended = BTreeSet::from_iter(ledger.launched.keys().copied());
        for (run, situation) in reports.filter(|(run, _)| run.verdict().is_some()) {
            let report = run.report(situation);
            ledger.counts.note_if(unended.remove(&run.id), &format!("ended as {}", report.status));
            if report.status != Status::Succeeded && !ledger.resolved.contains(&run.id) {
                ledger.check_report(run, &report);
            }
        }
        for id in unended {
            match stays.iter().any(|stay| stay.run.id == id && stay.run.is_whole()) {
                true => ledger.counts.note("runs that never expire and still wait"),
                false => {
                    ledger.breach(Check::NothingLost, format!("no host has run {id}, and its origin has no report"))
                }
            }
        }
        let spans =
            Vec::from_iter(ledger.spans.iter().filter(|(id, _)| !ledger.resolved.contains(id)).map(|(_, span)| *span));
        let most =
            spans.iter().map(|(began, _)| spans.iter().filter(|(from, to)| from <= began && began <= to).count()).max();
        if ledger.manifest["lock"].is_object() && most.unwrap_or(0) as u64 > slots(&ledger.manifest["lock"]) {
            ledger.breach(Check::WithinSlots, format!("{most:?} runs held the fleet's lock at once"));
        }
    }
}
