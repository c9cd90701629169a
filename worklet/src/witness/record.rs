//! What one witness remembers of one subject, and the rules by which it accepts and promises.

use serde::{Deserialize, Serialize};
use wvm_types::{Capability, Incarnation, Name, limits};

use super::{Marks, Position, Promise, Subject, Summary};
use crate::{
    ControlStep, Rank,
    Reason::{Replayed, Superseded},
    Refusal,
};

/// The caller commits the record after each change, and only then answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WitnessRecord {
    /// The witness refuses every epoch below this one.
    promised: i64,
    /// That of the latest position which the witness has heard of.
    pub summary: Summary,
    marks: Marks,
    /// Whether the subject is over, so that nothing is left to watch or to take over.
    pub is_closed: bool,
}

impl WitnessRecord {
    pub fn new(subject: &Subject, sender: &Name) -> Self {
        Self {
            promised: subject.position().epoch,
            summary: subject.summary(sender),
            marks: Marks::new(),
            is_closed: false,
        }
    }

    /// The lowest epoch that the witness would promise. The one between is that of a child which is sent back to undo.
    pub fn next_epoch(&self) -> i64 {
        self.promised + 2
    }

    /// Keeps a subject that has come further, and says whether it has. This is no vote, so its epoch may be any.
    pub fn learn(&mut self, subject: &Subject, sender: &Name) -> Result<bool, Refusal> {
        let (known, offered) = (self.summary.position, subject.position());
        if let Subject::Run(run) = subject
            && offered.epoch == known.epoch
            && offered.length >= known.length
            && run.head_after(known.length) != self.summary.head
        {
            // An operator whose host lost a launch may have launched the same id again. A launch under which this witness
            // has accepted nothing gives way, or each launch could keep the other from a majority for ever.
            if known == Position::default() && self.marks.is_empty() && !self.is_closed {
                self.summary = subject.summary(sender);
                return Ok(true);
            }
            return Err(Replayed.because(format!("{sender} has another trail for the same epoch of the run")));
        }
        if offered <= known || self.is_closed && offered.epoch == known.epoch {
            return Ok(false);
        }
        let due = subject.due_keys();
        self.marks.retain(|key, _| due.contains(key));
        self.summary = subject.summary(sender);
        self.promised = self.promised.max(offered.epoch);
        self.is_closed = false;
        Ok(true)
    }

    /// Votes for an effect of a subject that it has [learnt](WitnessRecord::learn) of. `mark` has the key of the stop.
    pub fn accept(&mut self, subject: &Subject, mark: Option<(String, Vec<Capability>)>) -> Result<(), Refusal> {
        let offered = subject.position();
        if offered.epoch < self.promised {
            let why =
                format!("epoch {} is over, since this witness has promised epoch {}", offered.epoch, self.promised);
            return Err(Superseded.because(why));
        }
        // A clone's trail lacks its siblings' entries, and a host that has passed a run on may ask again after a crash.
        let must_be_latest = match subject {
            Subject::Run(run) if mark.is_some() => run.clones_out().is_empty(),
            Subject::Run(run) => run.route.stop().is_some_and(|stop| stop.control == Some(ControlStep::Verdict)),
            Subject::Resident(_) => false,
        };
        let is_over = self.is_closed && (mark.is_some() || matches!(subject, Subject::Resident(_)));
        if is_over || must_be_latest && offered < self.summary.position {
            return Err(Replayed.because("the run has gone on without this copy"));
        }
        if let Some((key, changes)) = mark {
            add_marks(self.marks.entry(key).or_default(), &changes);
        }
        Ok(())
    }

    /// Promises each epoch once at most, so no two takers can have a majority for the same one.
    pub fn promise(&mut self, epoch: i64, taker: Name, incarnation: Incarnation) -> Option<Promise> {
        if !(self.next_epoch()..Rank::EPOCHS).contains(&epoch) {
            return None;
        }
        self.promised = epoch;
        let Summary { id, position, head, .. } = self.summary;
        Some(Promise { subject: id, epoch, taker, incarnation, accepted: position, head, marks: self.marks.clone() })
    }

    /// Keeps only what it takes to refuse latecomers.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.marks.clear();
        self.summary.clones.clear();
    }
}

pub(crate) fn add_marks(marks: &mut Vec<Capability>, more: &[Capability]) {
    for change in more {
        if !marks.contains(change) && marks.len() < limits::CALLS_RECORDED {
            marks.push(change.clone());
        }
    }
}
