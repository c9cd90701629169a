//! What a run means for incidents. Its custodian says so in the commit that changes that, so no other host need be alive.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use serde_json::json;
use wvm_gauges::{Launch, Occasion};
use wvm_incidents::{
    Block, Change, EntryKind, Heading, Mark, Note, Reason, Remains, RunNote, RunState, Subject, Trouble, lifecycle,
};
use wvm_types::{Event, Name, Outcome, RunId, Time, limits, text::join};
use wvm_worklet::{ControlStep, Record, Report, Run, Situation, Status, custody::AFTER_A_FAILURE};

use super::RunManager;
use crate::incidents::Item;

/// How long a run is in doubt before that needs a person. A daemon that restarts is back sooner.
const DOUBT_GRACE: Duration = Duration::from_secs(5);
/// How much longer than its `takeover_after` a run with witnesses is given.
const TAKEOVER_GRACE: Duration = Duration::from_secs(30);

/// The points in a run's life that incidents tell of.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Milestone {
    #[default]
    UnderWay,
    /// With the length of its trail, since one approval may follow another.
    AwaitsApproval(usize),
    Frozen,
    /// It is a notice, and an attempt to post it has failed.
    Undelivered,
    Ended,
}

/// The occasion of the notice that a run posts, if it is a rule's `notify`.
fn notice_for(run: &Run) -> Option<Occasion> {
    Launch::notice_for(&run.bounds()?.action)
}

fn was_denied(run: &Run) -> bool {
    run.visits().any(|it| it.control == Some(ControlStep::Approval) && it.outcome == Outcome::Denied)
}

fn remains(report: &Report, run: &Run) -> Remains {
    match &report.remains_changed[..] {
        // A child's changes are its parent's to account for.
        _ if run.parent().is_some() => Remains::Nothing,
        [] => Remains::Nothing,
        all if all.iter().all(|it| it.has_no_undo()) => Remains::WithoutUndo,
        _ => Remains::Unintended,
    }
}

/// What a run waits for, or how it ended and what it left.
fn describe(report: &Report) -> String {
    let step = report.step.as_ref().map(|step| format!("step `{step}` waits for ")).unwrap_or_default();
    let waiting = report.waiting_for.as_ref().map(|awaited| format!("{step}{awaited}"));
    let left = report.remains_changed.iter().map(|it| format!("`{}` on {} may remain", it.step, it.host));
    join(waiting.into_iter().chain(report.error.clone()).chain(left), "; ")
}

impl RunManager {
    pub(super) fn milestone(&self, run: &Run, situation: &Situation) -> Milestone {
        match &situation.waiting_for {
            _ if !run.is_whole() || run.is_dry() => Milestone::UnderWay,
            _ if run.verdict().is_some() => Milestone::Ended,
            None => Milestone::UnderWay,
            Some(_) if run.awaited_approval().is_some() => Milestone::AwaitsApproval(run.trail.len()),
            Some(awaited) if self.deployments.freeze().is_some_and(|it| awaited.ends_with(&it)) => Milestone::Frozen,
            Some(awaited) if notice_for(run).is_some() && awaited.contains(AFTER_A_FAILURE) => Milestone::Undelivered,
            Some(_) => Milestone::UnderWay,
        }
    }

    /// What goes into the inbox when a run comes from one milestone to another.
    pub(super) fn note_milestone(&self, run: &Run, situation: &Situation, before: Milestone) -> Vec<Item> {
        let milestone = self.milestone(run, situation);
        if milestone == before {
            return Vec::new();
        }
        if let Some(occasion) = notice_for(run) {
            return self.note_notice(run, situation, occasion, milestone).into_iter().map(Item::from).collect();
        }
        let has_met_a_person =
            run.visits().any(|it| matches!(it.control, Some(ControlStep::Approval | ControlStep::Resolution)));
        // Most runs succeed with no rule and no person, and must not pay for a note.
        let is_plain = run.event().is_null() && !has_met_a_person;
        let has_plainly_succeeded = is_plain && run.verdict() == Some(Status::Succeeded) && !run.has_had_witnesses();
        let note = (!has_plainly_succeeded).then(|| self.note_run(run, situation, false));
        let note = note.filter(|note| note.heading.is_some() || !is_plain);
        note.map(Item::from).into_iter().chain(self.ending_event(run, situation)).collect()
    }

    /// The note of a run as this host knows it. With how long it has been in doubt, there is one only if that is too long.
    pub(crate) fn note_as_known(&self, id: RunId, in_doubt_for: Option<Duration>) -> Result<Option<Note>> {
        let Some(found) = self.known(id)? else { return Ok(None) };
        let (run, mut situation) = (&found.run, found.update().situation);
        let Some(lasted) = in_doubt_for else { return Ok(Some(self.note_run(run, &situation, false))) };

        let grace = match run.due_step().and_then(|id| run.plan.steps.iter().find(|step| step.id == id)) {
            _ if run.is_witnessed() => run.takeover_after().duration() + TAKEOVER_GRACE,
            Some(step) if step.reboots => limits::REBOOT.duration(),
            _ => DOUBT_GRACE,
        };
        if lasted < grace || run.is_dry() || run.verdict().is_some() {
            return Ok(None);
        }
        if !situation.in_doubt {
            situation.waiting_for =
                Some(format!("{}, which had it last and is gone or has lost it", situation.custodian));
        }
        Ok(Some(self.note_run(run, &situation, true)))
    }

    /// The note opens an incident only if the run needs a person.
    fn note_run(&self, run: &Run, situation: &Situation, is_in_doubt: bool) -> Note {
        let report = run.report(situation);
        let milestone = self.milestone(run, situation);
        let remains = remains(&report, run);
        // A child has its parent's event, and an incident of its own for what only it waits for.
        let shared = run.event()[lifecycle::INCIDENT].as_str().filter(|_| run.parent().is_none());
        let shared = shared.and_then(|id| id.parse().ok());
        let (state, kind) = match (run.verdict(), milestone) {
            _ if is_in_doubt => (RunState::InDoubt, Some(EntryKind::InDoubt)),
            (Some(Status::Succeeded), _) => (RunState::Succeeded(remains), Some(EntryKind::Succeeded)),
            // The failure of a child is its parent's to deal with.
            (Some(status), _) if status == Status::Cancelled || was_denied(run) || run.parent().is_some() => {
                (RunState::Stopped(remains), Some(EntryKind::Failed))
            }
            // Whoever launched a run by hand sees it fail, and need only hear of what it has left.
            (Some(_), _) if run.bounds().is_none() && shared.is_none() => {
                (RunState::Stopped(remains), Some(EntryKind::Failed))
            }
            (Some(_), _) => (RunState::Failed(remains), Some(EntryKind::Failed)),
            (None, Milestone::AwaitsApproval(_)) => (RunState::AwaitsApproval, Some(EntryKind::Approval)),
            (None, Milestone::Frozen) => (RunState::Running, Some(EntryKind::Held)),
            (None, _) => (RunState::Running, None),
        };
        let hosts = Vec::from_iter(hosts_of(run, &report, is_in_doubt));
        let text = describe(&report);
        let status = if is_in_doubt { Status::InDoubt } else { report.status };
        let verb = if status.is_final() { "ended as" } else { "is" };
        let colon = if text.is_empty() { "" } else { ": " };
        let sentence = format!("run {} of {} {verb} {status}{colon}{text}", run.id, report.name);
        let note = RunNote {
            rank: run.rank(situation).0,
            launched: run.launched,
            worklet: report.name.clone(),
            hosts: hosts.clone(),
            will_retry: false,
            state,
            text,
        };
        let rerun = run.rerun().filter(|_| run.verdict().is_some()).map(|rerun| {
            Change::entry_of_run(EntryKind::Rerun, &format!("{} ran {} again", report.signer, rerun.of), run.id)
        });
        let entry = kind.map(|kind| Change::entry_of_run(kind, &sentence, run.id));
        let changes = rerun.into_iter().chain(entry).chain([Change::Run(run.id, note)]);

        let needs_person = match state {
            RunState::Running => false,
            RunState::AwaitsApproval | RunState::InDoubt | RunState::OutOfSight | RunState::Failed(_) => true,
            RunState::Succeeded(remains) | RunState::Stopped(remains) => remains != Remains::Nothing,
        };
        let subject = Subject::Run(run.id);
        let id = shared.unwrap_or_else(|| subject.sole_incident());
        if shared.is_none() && !needs_person {
            return Note::new(id, self.env.now(), changes);
        }
        let place = if hosts.is_empty() { String::new() } else { format!(" on {}", join(&hosts, ", ")) };
        let by = report.cause.as_ref().map_or(report.signer.to_string(), |it| format!("rule {}/{}", it.gauge, it.rule));
        let summary = format!("Run {} of {}{place}, which {by} launched", run.id, report.name);
        Note::opening(id, Heading::new(subject, summary, hosts, self.env.now()), changes)
    }

    /// A notice goes into the timeline of the incident that it tells of. Its failure is an incident that is never announced.
    fn note_notice(&self, run: &Run, situation: &Situation, occasion: Occasion, milestone: Milestone) -> Vec<Note> {
        let (Some(bounds), Some(cause)) = (run.bounds(), &run.cause) else { return Vec::new() };
        let (now, rule) = (self.env.now(), format!("{}/{}", bounds.gauge, bounds.rule));
        let is_sent = run.verdict() == Some(Status::Succeeded);
        let is_of_lifecycle = lifecycle::is_lifecycle(&cause.event.kind, &cause.event.source);
        let notice = match occasion {
            _ if is_of_lifecycle => format!("the notice of {} by rule {rule}", cause.event.kind),
            occasion => format!("the notice that rule {rule} has {}", occasion.word()),
        };
        let awaited = situation.waiting_for.as_deref().unwrap_or_default();
        let text = match milestone {
            Milestone::UnderWay | Milestone::AwaitsApproval(_) => return Vec::new(),
            Milestone::Frozen => format!("{notice} waits for {awaited}"),
            Milestone::Undelivered => {
                let why = awaited.split_once(AFTER_A_FAILURE).map_or(awaited, |(_, why)| why);
                format!("{notice} has not got through, and is being tried again: {why}")
            }
            Milestone::Ended if is_sent => format!("{notice} was sent"),
            Milestone::Ended => format!("{notice} was given up: {}", join(run.report(situation).error, "")),
        };

        let kind = if is_sent { EntryKind::Notified } else { EntryKind::Undelivered };
        let mut changes = vec![Change::entry_of_run(kind, &text, run.id)];
        if is_sent && is_of_lifecycle {
            let is_recovery = occasion == Occasion::Recovered;
            let begins = lifecycle::attribute(&cause.event, lifecycle::BEGINS).map(str::to_owned);
            changes.push(Change::Mark(Mark { rule, event: cause.event.id.clone(), begins, is_recovery, notice: None }));
        }
        let mut notes = Vec::from_iter(lifecycle::incident_of(&cause.event).map(|id| Note::new(id, now, changes)));

        let subject = Subject::Notices { gauge: bounds.gauge.clone(), rule: bounds.rule.clone() };
        if !is_sent {
            let command = Some(format!("wvm status {}", run.id));
            let block = Block { reason: Reason::Undelivered, text, command, until: None };
            notes.push(notices_blocked(subject, block, &self.name, now));
        } else if !matches!(self.journal.read(|journal| journal.open_incidents_of(&subject)).as_deref(), Ok([])) {
            notes.push(Note::ending(subject.sole_incident(), now, EntryKind::Recovered, "a notice has got through"));
        }
        notes
    }

    /// The run that a lifecycle event has caused raises none, or a rule could go on answering its own runs.
    fn ending_event(&self, run: &Run, situation: &Situation) -> Option<Item> {
        let ended = run.ended()?;
        let is_an_echo = run.cause.as_ref().is_some_and(|it| lifecycle::is_lifecycle(&it.event.kind, &it.event.source));
        if is_an_echo || self.deployments.gauges_that_want(lifecycle::RUN_ENDED).is_empty() {
            return None;
        }
        let report = run.report(situation);
        let hosts = hosts_of(run, &report, false);
        let cause = report.cause.as_ref();
        let detail = describe(&report);
        let data = json!({
            "run": run.id, "worklet": report.name, "status": report.status, "error": report.error, "parent": report.parent,
            "hosts": hosts, "host": hosts.first(), "remains_changed": report.remains_changed.len(),
            "gauge": cause.map(|it| &it.gauge), "rule": cause.map(|it| &it.rule), "key": cause.map(|it| &it.key),
            "incident": cause.and_then(|it| lifecycle::incident_of(&it.event)),
            "text": format!("Run {} of {} ended as {}. {detail}", run.id, report.name, report.status).trim_end_matches(['.', ' ']),
            "command": format!("wvm status {}", run.id),
        });
        let id = format!("{}/{}/ended", run.id, run.epoch());
        let mut event = Event::new(lifecycle::RUN_ENDED, lifecycle::SOURCE.into(), id, ended, self.name.clone(), data);
        event.attributes.insert("subject".into(), json!(run.id));
        Some(Item::Ending(event.in_chain(run.chain_length()).into()))
    }
}

/// The hosts that a person would have to look at, or else those that the run has changed or stands at.
fn hosts_of(run: &Run, report: &Report, is_in_doubt: bool) -> BTreeSet<Name> {
    let mut hosts = BTreeSet::from_iter(report.remains_changed.iter().map(|it| it.host.clone()));
    hosts.extend(report.custodian.clone().filter(|_| is_in_doubt));
    if hosts.is_empty() {
        let matters = |it: &&Record| it.calls.changed() || it.error.is_some();
        hosts.extend(run.visits().filter(matters).filter_map(|it| it.host.clone()).chain(run.due_host()));
    }
    hosts.into_iter().take(limits::INCIDENT_HOSTS).collect()
}

/// The note that a rule's notices do not get through.
pub(crate) fn notices_blocked(subject: Subject, block: Block, host: &Name, now: Time) -> Note {
    let summary =
        format!("The notices of rule {}/{} do not get through", join(subject.gauge(), ""), join(subject.rule(), ""));
    let changes = [
        Change::Trouble(Trouble::Passing { until: now }),
        Change::entry(EntryKind::Blocked, &block.text),
        Change::Block(Some(block)),
    ];
    Note::opening(subject.sole_incident(), Heading::new(subject, summary, vec![host.clone()], now), changes)
}
