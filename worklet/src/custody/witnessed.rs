//! What a custodian does differently for a run with witnesses.
//!
//! It has a majority commit each effect first. After a takeover, a stop that was marked goes to its host again, which says
//! how it ended. If that host cannot be reached, the stop is `lost`.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Name, Outcome, RunId, Signed, Span, to_json};

use super::{Custody, Ending, Next, Phase, Work};
use crate::{
    ControlStep, Record, Site,
    route::{ResidentCall, Stop},
    topics::{self, RecordChange, TopicRecord},
    witness::{Position, TAKEOVER_STEP},
};

/// For how many times its `takeover_after` a run waits for a resident to start again, only to wake or to dismiss it.
const RESTART_WAIT: u32 = 4;

/// What a majority of the witnesses must have accepted before a turn goes on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Confirm {
    /// The trail, once it is committed here.
    Trail,
    /// The same, with a mark for the stop, which is about to launch children or to leave a resident.
    Offspring,
    /// The resident as this turn leaves it, before that is committed here.
    Resident,
}

/// How far the latest marked stop on this host got, for a later epoch that comes back to it.
#[derive(Serialize, Deserialize)]
struct Account {
    stop: String,
    progress: Progress,
}

#[derive(Serialize, Deserialize)]
enum Progress {
    /// It has launched these children, or left its resident.
    Forked(Vec<RunId>),
    /// Its step repeats, and this is its work as the latest round left it.
    Repeating(Box<Work>),
    Ended {
        record: Box<Record>,
        state: Option<Value>,
    },
}

impl Custody {
    fn position(&self) -> Position {
        match self.phase.placement().filter(|_| self.run.resident().is_some()) {
            Some(placement) => placement.position(),
            None => self.run.position(),
        }
    }

    /// The run or the resident that a later epoch would take from this custody, and the epoch that this is of.
    pub fn subject(&self) -> (RunId, i64) {
        (self.run.resident().unwrap_or(self.run.id), self.position().epoch)
    }

    /// A majority of the witnesses has accepted the custody as it stands.
    pub fn note_confirmed(&mut self) {
        self.confirmed = Some(self.position());
    }

    /// A witness has refused this copy, which is to be released. The witnesses take the run over, or have done so.
    pub fn abandon(&mut self) {
        self.situation.in_doubt = true;
        self.situation.waiting_for = Some("its witnesses to take it over".into());
    }

    pub(super) fn needs_confirming(&self, next: &Next) -> Option<Confirm> {
        if !self.run.is_witnessed() {
            return None;
        }
        let is_unconfirmed = self.confirmed < Some(self.position());
        if self.run.resident().is_some() {
            return is_unconfirmed.then_some(Confirm::Resident);
        }
        let stop = self.run.route.stop()?;
        match next {
            Next::Fork(_) if stop.is_action() => Some(Confirm::Offspring),
            // The trail is committed with the claim or with the program's answer, and is confirmed after that.
            Next::Claim(_) | Next::AskProgram | Next::Release => None,
            // These send children back to undo, or wake or dismiss a resident.
            Next::Fork(_) | Next::Post(_) => (stop.control.is_none() && is_unconfirmed).then_some(Confirm::Trail),
            _ if stop.control == Some(ControlStep::Verdict) => is_unconfirmed.then_some(Confirm::Trail),
            _ => self.has_unconfirmed_entry().then_some(Confirm::Trail),
        }
    }

    /// Whether this host has launched the run, begun its epoch or recorded an approval, with no majority's word since.
    /// The driver asks before the first turn, and has the trail confirmed if so.
    pub fn has_unconfirmed_entry(&self) -> bool {
        let (run, me) = (&self.run, &self.situation.custodian);
        if !run.is_witnessed() || !run.is_whole() || run.verdict().is_some() {
            return false;
        }
        let own = run.hops().take_while(|hop| *hop == me).count();
        let first = self.confirmed.map_or(0, |confirmed| confirmed.length).max(run.trail.len().saturating_sub(own));
        let is_effect = |record: &Record| {
            use ControlStep::{Approval, Resolution, Revocation, Takeover};
            matches!(record.control, Some(Approval | Resolution | Revocation | Takeover))
        };
        self.confirmed.is_none() && own > run.trail.len() || run.records().skip(first).any(is_effect)
    }

    /// Signs the verdict once a majority has the trail, from which it follows.
    pub(super) fn pronounce(&mut self, stop: &Stop, site: &dyn Site) -> Next {
        if self.confirmed < Some(self.position()) {
            return Next::Sleep(site.now());
        }
        let record = Record { control: stop.control, ..Record::new(self.run.name_of(stop), Outcome::Ok, site.now()) };
        self.run.append(record, (None, Vec::new()), site);
        self.depart(site)
    }

    /// Has a resident's witnesses accept it again before its next commit.
    pub(super) fn revise(&self, work: &mut Work) {
        work.placement.revision += usize::from(self.run.resident().is_some() && self.run.is_witnessed());
    }

    fn keep_account(&mut self, stop: &Stop, progress: Progress) {
        let body = to_json(&Account { stop: self.run.stop_key(stop), progress });
        let (topic, keep_until) = (topics::run(self.run.id), self.run.last_moment());
        self.record_changes.push(RecordChange::Put(TopicRecord {
            topic,
            key: topics::ACCOUNT.into(),
            body,
            keep_until,
        }));
    }

    pub(super) fn account_for_fork(&mut self, stop: &Stop, work: &Work) {
        if self.run.is_witnessed() && stop.is_action() {
            self.keep_account(stop, Progress::Forked(work.children.clone()));
        }
    }

    pub(super) fn account_for_round(&mut self, stop: &Stop, work: &Work) {
        if self.run.is_witnessed() && self.run.resident().is_none() && work.calls.changed() {
            self.keep_account(stop, Progress::Repeating(work.clone().into()));
        }
    }

    pub(super) fn account_for_end(&mut self, stop: &Stop, record: &Record, state: &Option<Value>) {
        let is_marked = record.calls.changed() || !record.children.is_empty();
        if self.run.is_witnessed() && is_marked && stop.resident_call.is_none() {
            self.keep_account(stop, Progress::Ended { record: record.clone().into(), state: state.clone() });
        }
    }

    /// Goes on from what an earlier epoch did at this stop, if that was marked. It gives the next thing to do if the stop
    /// had ended. An attempt that had not is left in `work` as one that was cut short.
    pub(super) fn inherit(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Result<Option<Next>, Ending> {
        let marks = self.run.marks_at(stop).filter(|_| !work.is_begun() && self.run.resident().is_none());
        let Some(marks) = marks.map(<[_]>::to_vec) else { return Ok(None) };
        let kept = site.first_topic_record(&topics::run(self.run.id), topics::ACCOUNT);
        let account = kept.and_then(|(_, json)| serde_json::from_slice::<Account>(&json).ok());
        match account.filter(|it| it.stop == self.run.stop_key(stop)).map(|it| it.progress) {
            Some(Progress::Ended { record, state }) => {
                // An entry is dated within the certificate that signs it, which may have been renewed since.
                let ended = record.ended.max(site.signer().identity.not_before).min(site.now());
                self.sign_record(stop, Record { ended, ..*record }, (state, Vec::new()), site);
                return Ok(Some(self.depart(site)));
            }
            Some(Progress::Forked(children)) => {
                work.forked = true;
                work.children = children;
            }
            // The rounds that have ended are not made again. The next may have begun.
            Some(Progress::Repeating(earlier)) => *work = Work { marks, ..*earlier },
            None if marks.is_empty() => {
                let why = "the run was taken over as this step began, and this host does not know what it had launched";
                return Err(Ending::failure(Outcome::Interrupted, why));
            }
            None => work.marks = marks,
        }
        Ok(None)
    }

    /// Follows the resident that the stop is for, if its witnesses have started it again elsewhere.
    pub(super) fn follow_restart(&mut self, site: &dyn Site) -> Option<Next> {
        let known = self.run.route.called().filter(|_| self.run.is_witnessed())?.restarted_in;
        let id = self.run.due_resident()?;
        let (_, json) = site.topic_records(&topics::resident(id), topics::RESTARTS).pop()?;
        let promises: Vec<Signed> = serde_json::from_slice(&json).ok()?;
        let restart = site.verifier().restart(&self.run, id, &promises).ok().filter(|it| it.epoch > known)?;
        let record = Record {
            host: Some(restart.host.clone()),
            control: Some(ControlStep::Restart),
            output: restart.output(),
            notes: vec![format!("the resident of step `{}` was started again here", self.run.due_step()?)],
            ..Record::new(TAKEOVER_STEP, Outcome::Ok, site.now())
        };
        self.run.append(record, (None, promises), site);
        Some(self.depart(site))
    }

    /// How long a host may stay out of reach before the stop is `lost`, if it can be.
    pub(super) fn lost_after(&self, stop: &Stop, host: &Name) -> Option<Span> {
        let (run, step) = (&self.run, &self.run.plan.steps[stop.step]);
        match stop.resident_call {
            _ if !run.is_witnessed() => None,
            Some(ResidentCall::Await) if step.range().is_some() => None,
            Some(_) if step.range().is_some() => {
                Some(Span::of(step.takeover_after.unwrap_or(run.takeover_after).duration() * RESTART_WAIT))
            }
            _ if run.route.silent.contains(host) => {
                let was_due = run.trail.last().is_some_and(|last| last.control == Some(ControlStep::Takeover));
                Some(step.reach.filter(|_| stop.is_action() && !was_due).unwrap_or(Span::ZERO))
            }
            _ if stop.undoes.is_some() || stop.resident_call.is_some() || run.marks_at(stop).is_some() => {
                Some(run.takeover_after())
            }
            _ => None,
        }
    }
}

impl Phase {
    /// Whether the custodian knows that it has the run. One that may have handed it over does not.
    pub fn is_sure_of_custody(&self) -> bool {
        match self {
            Self::Sending(travel) => !travel.maybe_sent,
            Self::Working(work) => !work.placement.is_in_doubt(),
            Self::Asking { .. } | Self::Joining { .. } | Self::Reporting { .. } => true,
            Self::Released => false,
        }
    }
}
