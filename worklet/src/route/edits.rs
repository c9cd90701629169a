//! What edits have made of the steps ahead.

use std::collections::{HashMap, HashSet};

use wvm_types::{Name, Outcome, Signed};

use super::{Cursor, Route, Then};
use crate::{ControlStep, Edit, Plan, Record, Run, reroute::Alteration};

/// A spare step, with the hosts that its edit named.
#[derive(Clone, Debug)]
struct Detour {
    before: Option<usize>,
    /// The step that was due and not begun when it was inserted, which it must follow.
    after: Option<usize>,
    spare: usize,
    hosts: Vec<Name>,
}

/// A spare step that an edit has put on the route. Both fields are places in the plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Insertion {
    pub spare: usize,
    pub before: usize,
}

/// How a run's route differs from its manifest's, for showing it to a person.
#[derive(Default)]
pub struct Itinerary {
    /// In the order in which they are run.
    pub inserted: Vec<Insertion>,
    pub removed: HashSet<usize>,
    /// The steps that go to hosts which an edit has named.
    pub hosts: HashMap<usize, Vec<Name>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Edits {
    detours: Vec<Detour>,
    /// Those that the run has set out on, each with the place that it came before.
    taken: Vec<Insertion>,
    pub removed: HashSet<usize>,
    replacements: HashMap<usize, Detour>,
    /// Those of each step's present pass, and those that count from its next.
    hosts: HashMap<usize, Vec<Name>>,
    redirects: HashMap<usize, Vec<Name>>,
    /// Each step with each host that an edit has ever sent it to.
    named: HashSet<(usize, Name)>,

    /// The step that comes after the spare which is under way.
    pub resume: usize,
    pub made: usize,
    pub refused: usize,
    pub interested: HashSet<Name>,
    /// The digests of the amendments that the trail has.
    seen: HashSet<String>,
}

impl Edits {
    pub fn has_seen(&self, amendment: &Signed) -> bool {
        self.seen.contains(&amendment.digest().to_string())
    }

    /// The hosts that an edit gave a step in place of its `on`.
    pub fn hosts_of(&self, step: usize) -> Option<&[Name]> {
        self.hosts.get(&step).map(Vec::as_slice).filter(|hosts| !hosts.is_empty())
    }

    pub fn has_sent(&self, step: usize, host: &Name) -> bool {
        self.named.contains(&(step, host.clone()))
    }

    pub(super) fn apply(&mut self, plan: &Plan, edits: &[Edit], unbegun: Option<usize>) {
        for (edit, Alteration { place, spare, removes }) in
            edits.iter().filter_map(|it| Some((it, Alteration::of(it, plan).ok()?)))
        {
            let mut distinct = HashSet::new();
            let hosts: Vec<Name> = edit.on.iter().filter(|host| distinct.insert(*host)).cloned().collect();
            self.named.extend(spare.or(place).iter().flat_map(|step| hosts.iter().map(|host| (*step, host.clone()))));
            let detour = spare.map(|spare| Detour { before: place, after: unbegun, spare, hosts: hosts.clone() });
            match (place, detour) {
                (Some(step), detour) if removes => {
                    self.removed.insert(step);
                    self.replacements.remove(&step);
                    self.replacements.extend(detour.map(|detour| (step, detour)));
                }
                (_, Some(detour)) => self.detours.push(detour),
                (Some(step), None) => drop(self.redirects.insert(step, hosts)),
                (None, None) => {}
            }
        }
    }

    /// The spare step that must come before `index`, if any. It is then under way.
    pub(super) fn take_detour(&mut self, index: usize) -> Option<usize> {
        let due =
            self.detours.iter().position(|it| it.before.map_or(it.after != Some(index), |before| before == index))?;
        let detour = self.detours.remove(due);
        self.taken.push(Insertion { spare: detour.spare, before: index });
        Some(self.set_out(detour, index))
    }

    /// The same for the one that stands in for `index`, on every pass.
    pub(super) fn take_replacement(&mut self, index: usize, resume: usize) -> Option<usize> {
        Some(self.set_out(self.replacements.get(&index)?.clone(), resume))
    }

    fn set_out(&mut self, Detour { spare, hosts, .. }: Detour, resume: usize) -> usize {
        self.resume = resume;
        self.hosts.insert(spare, hosts);
        spare
    }

    pub(super) fn begin_pass(&mut self, step: usize) {
        self.hosts.extend(self.redirects.remove_entry(&step));
    }
}

impl Run {
    pub fn itinerary(&self) -> Itinerary {
        let (edits, plan) = (&self.route.edits, &self.plan);
        let next = match self.route.stop() {
            Some(stop) if stop.step < plan.main => plan.steps[stop.step].next.otherwise,
            Some(_) => edits.resume,
            None => plan.steps.len(),
        };
        let mut itinerary =
            Itinerary { inserted: edits.taken.clone(), removed: edits.removed.clone(), hosts: edits.hosts.clone() };
        itinerary.hosts.extend(edits.redirects.clone());
        for Detour { before, spare, hosts, .. } in edits.detours.iter().chain(edits.replacements.values()) {
            itinerary.inserted.push(Insertion { spare: *spare, before: before.unwrap_or(next) });
            itinerary.hosts.insert(*spare, hosts.clone());
        }
        itinerary.hosts.retain(|_, hosts| !hosts.is_empty());
        itinerary
    }
}

impl Route {
    /// The step of the manifest that is due, if nothing of it is in the trail but its guard and its approval.
    pub fn unbegun(&self, plan: &Plan) -> Option<usize> {
        match &self.cursor {
            Cursor::ControlStep { step, control: ControlStep::Guard | ControlStep::Approval | ControlStep::Survey } => {
                Some(*step)
            }
            Cursor::Visiting(visiting) if !visiting.is_begun => Some(visiting.step),
            _ => None,
        }
        .filter(|step| *step < plan.main)
    }

    /// Whether an edit can be recorded now.
    pub fn is_editable(&self) -> bool {
        !self.is_winding_up()
            && !matches!(self.cursor, Cursor::Locking { .. } | Cursor::Finished)
            && self.ending.is_none()
            && self.marks.is_empty()
    }

    /// Whether the run may yet come to this place, other than by the stop that is due.
    pub fn lies_ahead(&self, plan: &Plan, place: usize) -> bool {
        match (&self.cursor, self.stop()) {
            _ if plan.steps.iter().any(|step| step.max_passes.is_some()) => true,
            (Cursor::Calling { then: Then::Enter(next), .. }, _) => place >= *next,
            (_, Some(stop)) if stop.step >= plan.main => place >= self.edits.resume,
            (_, stop) => stop.is_some_and(|stop| place > stop.step),
        }
    }

    /// Whether these edits act on the step that is due, which the run then comes to afresh.
    pub fn is_diverted_by(&self, plan: &Plan, edits: &[Edit]) -> bool {
        let due = self.unbegun(plan);
        due.is_some() && edits.iter().any(|edit| Alteration::of(edit, plan).is_ok_and(|it| it.place == due))
    }

    /// Moves past the entry of an outsider's edits, or of hosts' interest.
    pub(super) fn reroute(&mut self, plan: &Plan, record: &Record) {
        let amendment = record.output["amendment"].as_str();
        self.edits.seen.extend(amendment.map(str::to_owned));
        if record.outcome != Outcome::Ok {
            return self.edits.refused += 1;
        }
        match amendment {
            Some(_) => self.edits.made += record.edits.len(),
            None => self.edits.interested.extend(record.edits.iter().flat_map(|edit| edit.on.to_vec())),
        }
        self.edits.apply(plan, &record.edits, self.unbegun(plan));
        if let Some(step) = self.unbegun(plan).filter(|_| self.is_diverted_by(plan, &record.edits)) {
            self.passes[step] -= 1;
            self.cursor = self.enter(plan, step);
        }
    }
}
