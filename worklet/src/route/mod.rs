//! Where a run stands. It is never carried: every host derives it by replaying the signed trail.

mod advance;
mod edits;
mod program;
mod residents;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use serde_json::{Value, json};
use wvm_types::{Capability, Name, Outcome};

use self::{edits::Edits, residents::Then};
use crate::{ControlStep, Halt, Plan, Rerun, Rule, Status, flow};

pub use edits::{Insertion, Itinerary};
pub(crate) use program::Request;
pub(crate) use residents::{Resident, ResidentCall};

/// The next thing to do.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stop {
    pub step: usize,
    /// Nothing if no host matched, or for a control step that the run's last hop sees to.
    pub host: Option<Name>,
    /// The place in the trail of the visit that this undoes.
    pub undoes: Option<usize>,
    /// What it is for, if not for its step's action.
    pub control: Option<ControlStep>,
    /// What it is to do with the resident that its step left there.
    pub resident_call: Option<ResidentCall>,
}

impl Stop {
    /// Whether it is for what its step does, and not for anything before or after that.
    pub fn is_action(&self) -> bool {
        self.undoes.is_none() && self.control.is_none() && self.resident_call.is_none()
    }
}

/// A visit that changed its host.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub place: usize,
    pub step: usize,
    pub pass: u32,
    pub input: Value,
    pub host: Name,
    /// Whether there was one is unknown, so it is reported. It is undone only if it has `marks`.
    pub is_unaccounted: bool,
    /// What the witnesses knew it to have begun, if it is unaccounted for.
    pub marks: Vec<Capability>,
    /// The outcome of its undo, once that has ended.
    pub undo: Option<Outcome>,
    /// The place of that undo in the trail.
    pub undone_at: Option<usize>,
    /// The place of the latest entry that says what its children have left changed.
    pub account: usize,
}

#[derive(Clone, Debug)]
enum Cursor {
    Locking {
        /// There is none if the run asks several keepers from where it is.
        keeper: Option<Name>,
    },
    /// Before or after a step's visits.
    ControlStep {
        step: usize,
        control: ControlStep,
    },
    Visiting(Visiting),
    /// Going back to a resident.
    Calling {
        resident: usize,
        resident_call: ResidentCall,
        then: Then,
    },
    Undoing {
        change: usize,
    },
    Finished,
}

/// One step, part of the way through its hosts.
#[derive(Clone, Debug, Default)]
struct Visiting {
    step: usize,
    /// Those that it has not set out for.
    hosts: VecDeque<Name>,
    is_begun: bool,
    total: usize,
    successes: usize,
    failures: usize,
    wave: Option<Wave>,
    /// The place of the entry that failed the step, and what is to be done once its wave is back.
    failed: Option<(usize, Rule)>,
    /// The hosts that it was reassigned from.
    tried: Vec<Name>,
}

/// The hosts that a step is visiting at once, each through a clone of the run.
#[derive(Clone, Debug)]
struct Wave {
    /// Those whose entries are not in the trail yet.
    out: Vec<Name>,
    is_canary: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Route {
    cursor: Cursor,
    /// The step that it begins at, which is the first unless it is a rerun.
    start: usize,
    /// The one host of the wave that this copy of the run is for, if it is a clone.
    pub branch: Option<Name>,
    /// The value of `steps` in expressions.
    pub steps: Value,
    /// It starts at zero, and each takeover raises it. A resolution sets it to its time in milliseconds, so of two
    /// resolutions the later wins, whatever each knew.
    pub epoch: i64,
    /// The epoch that the ids of children and residents follow from. A takeover leaves it as it is.
    pub id_epoch: i64,
    pub is_witnessed: bool,
    /// Whether its witnesses have accepted the trail from which the verdict follows.
    is_verdict_confirmed: bool,
    pub takeovers: usize,
    /// The hosts that did not answer a taker, and have signed nothing since.
    pub silent: BTreeSet<Name>,
    /// What an earlier epoch may have begun at the stop that is due, on each of its hosts.
    pub marks: BTreeMap<Name, Vec<Capability>>,
    /// How often the run has come to each step.
    pub passes: Vec<u32>,
    pub visited: HashMap<usize, Vec<Name>>,
    pub changes: Vec<Change>,
    /// Those whose ends are not in the trail yet.
    pub residents: Vec<Resident>,
    pub edits: Edits,
    /// What the latest survey found, by host.
    pub loads: Value,
    /// The place of the entry that ended the way forward, and its halt if it had one.
    pub ending: Option<(usize, Option<Halt>)>,
    /// How many steps had been begun then, and the hosts which the last of them had yet to visit.
    pub abandoned: Option<(usize, Vec<Name>)>,
    /// The hosts that steps left out: their `join` had enough, or they failed and their program went on.
    pub unneeded: Vec<(usize, Vec<Name>)>,
    /// Whether a dry run has left a change unmade.
    pub withheld: bool,
    /// Each time that its route function has been asked, if it is a program.
    pub requests: Vec<Request>,
}

impl Route {
    pub fn new(plan: &Plan, rerun: Option<&Rerun>, is_witnessed: bool) -> Result<Self, String> {
        let mut route = Self {
            start: rerun.map_or(Ok(0), |rerun| plan.rerun_start(&rerun.from))?,
            cursor: Cursor::Finished,
            passes: vec![0; plan.steps.len()],
            epoch: 0,
            id_epoch: 0,
            is_witnessed,
            is_verdict_confirmed: false,
            takeovers: 0,
            silent: BTreeSet::new(),
            marks: BTreeMap::new(),
            branch: None,
            steps: json!({}),
            visited: HashMap::new(),
            changes: Vec::new(),
            residents: Vec::new(),
            edits: Edits::default(),
            loads: Value::Null,
            ending: None,
            abandoned: None,
            unneeded: Vec::new(),
            withheld: false,
            requests: Vec::new(),
        };
        for (place, step) in plan.steps[..route.start].iter().enumerate() {
            if let Some(earlier) = rerun.and_then(|rerun| rerun.earlier.get(&step.id)) {
                route.steps[&step.id] = json!(earlier.result);
                route.visited.insert(place, earlier.visited.clone());
            }
        }
        route.cursor = match &plan.lock {
            Some(lock) => Cursor::Locking { keeper: lock.sole_keeper().cloned() },
            None => route.begin(plan),
        };
        Ok(route)
    }

    fn begin(&mut self, plan: &Plan) -> Cursor {
        self.enter(plan, if plan.is_program() { flow::PROGRAM } else { self.start })
    }

    pub fn stop(&self) -> Option<Stop> {
        let stop = |step: usize, host: Option<&Name>, control| Stop {
            step,
            host: host.cloned(),
            undoes: None,
            control,
            resident_call: None,
        };
        match (&self.cursor, &self.branch) {
            (_, Some(branch)) => self.stop_of_clone(branch),
            (Cursor::Locking { keeper }, _) => Some(stop(0, keeper.as_ref(), Some(ControlStep::Lock))),
            (Cursor::ControlStep { step, control }, _) => Some(stop(*step, None, Some(*control))),
            (Cursor::Visiting(Visiting { step, wave: Some(_), .. }), _) => {
                Some(stop(*step, None, Some(ControlStep::Join)))
            }
            (Cursor::Visiting(Visiting { step, hosts, .. }), _) => Some(stop(*step, hosts.front(), None)),
            (Cursor::Calling { resident, resident_call, .. }, _) => {
                let Resident { step, host, .. } = &self.residents[*resident];
                Some(Stop { resident_call: Some(*resident_call), ..stop(*step, Some(host), None) })
            }
            (Cursor::Undoing { change }, _) => {
                let Change { place, step, host, .. } = &self.changes[*change];
                Some(Stop { undoes: Some(*place), ..stop(*step, Some(host), None) })
            }
            (Cursor::Finished, _) => self.awaits_verdict().then(|| stop(0, None, Some(ControlStep::Verdict))),
        }
    }

    fn awaits_verdict(&self) -> bool {
        self.is_witnessed && !self.is_verdict_confirmed
    }

    /// What the clone for this host has yet to do, if there is one.
    pub fn stop_of_clone(&self, host: &Name) -> Option<Stop> {
        let Cursor::Visiting(Visiting { step, .. }) = &self.cursor else { return None };
        self.clones_out().contains(host).then(|| Stop {
            step: *step,
            host: Some(host.clone()),
            undoes: None,
            control: None,
            resident_call: None,
        })
    }

    pub fn clones_out(&self) -> &[Name] {
        if let Cursor::Visiting(Visiting { wave: Some(wave), .. }) = &self.cursor { &wave.out } else { &[] }
    }

    /// The step whose hosts are to be chosen now, if any.
    pub fn choosing(&self) -> Option<usize> {
        match &self.cursor {
            Cursor::Visiting(Visiting { step, total: 0, .. }) => Some(*step),
            _ => None,
        }
    }

    /// The hosts that the current step has yet to set out for.
    pub fn pending(&self) -> impl Iterator<Item = &Name> {
        let hosts = if let Cursor::Visiting(visiting) = &self.cursor { Some(&visiting.hosts) } else { None };
        hosts.into_iter().flatten()
    }

    /// The hosts that the current step may not be given to again.
    pub fn tried(&self) -> &[Name] {
        if let Cursor::Visiting(visiting) = &self.cursor { &visiting.tried } else { &[] }
    }

    /// The answers to the approval of the stop that is due.
    pub fn input(&self, plan: &Plan) -> &Value {
        match (&self.cursor, self.stop()) {
            (Cursor::Undoing { change }, _) => &self.changes[*change].input,
            (_, Some(stop)) => &self.steps[&plan.steps[stop.step].id]["input"],
            (_, None) => &Value::Null,
        }
    }

    /// Which pass of its step a stop belongs to.
    pub fn pass(&self, stop: &Stop) -> u32 {
        match self.cursor {
            Cursor::Undoing { change } => self.changes[change].pass,
            Cursor::Calling { resident, .. } => self.residents[resident].pass,
            _ => self.passes[stop.step],
        }
    }

    /// Whether the way forward has ended, and all that is left is to end residents and undo changes.
    pub fn is_winding_up(&self) -> bool {
        matches!(self.cursor, Cursor::Undoing { .. } | Cursor::Calling { then: Then::End(_), .. })
    }

    /// How many more visits of the current step must succeed, if its `join` does not wait for all.
    pub fn shortfall(&self, plan: &Plan) -> Option<usize> {
        if let Cursor::Visiting(visiting) = &self.cursor {
            visiting.shortfall(&plan.steps[visiting.step])
        } else {
            None
        }
    }

    /// Whether the current step has had its last wave, and too few visits have succeeded although too few have failed.
    pub fn falls_short(&self, plan: &Plan) -> bool {
        let is_spent = matches!(&self.cursor, Cursor::Visiting(it) if it.hosts.is_empty() && it.failed.is_none());
        is_spent && self.ending.is_none() && !self.withheld && self.shortfall(plan).is_some_and(|lacking| lacking > 0)
    }

    /// The stops that are due on some host: that of each clone that is out, or else the run's own.
    pub fn stops_on_hosts(&self) -> Vec<Stop> {
        match self.clones_out() {
            [] => self.stop().filter(|stop| stop.host.is_some()).into_iter().collect(),
            hosts => hosts.iter().filter_map(|host| self.stop_of_clone(host)).collect(),
        }
    }

    /// How the run ended, once it has.
    pub fn verdict(&self) -> Option<Status> {
        let mut undos = self.changes.iter().filter_map(|change| change.undo);
        let is_in_doubt = |change: &Change| change.is_unaccounted && change.undo.is_none();
        (matches!(self.cursor, Cursor::Finished) && !self.awaits_verdict()).then(|| match self.ending {
            None => Status::Succeeded,
            _ if undos.clone().any(|undo| undo != Outcome::Undone) => Status::UndoFailed,
            Some((_, Some(Halt::Cancelled))) => Status::Cancelled,
            Some((_, Some(Halt::Expired))) => Status::Expired,
            _ if undos.next().is_some() && !self.changes.iter().any(is_in_doubt) => Status::RolledBack,
            _ => Status::Failed,
        })
    }
}
