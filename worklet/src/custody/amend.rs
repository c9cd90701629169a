//! The custodian signs edits into the trail, or their refusal: outsiders' amendments, and hosts' interest.

use serde_json::Value;
use wvm_types::{Name, Object, Outcome, Selector, Signed, limits};

use super::{Custody, Input, Phase};
use crate::{ControlStep, Edit, Record, Site, Verifier, amendment::STEP, reroute::Alteration, topics};

impl Custody {
    /// Sees to the edits that have come, if this is a moment for that. Says whether the run must set out afresh.
    pub(super) fn amend_on(&mut self, input: &mut Input, site: &dyn Site) -> bool {
        let is_begun = match (&self.phase, &*input) {
            (Phase::Working(_), Input::Ended(_)) => true,
            (Phase::Working(work), Input::Wake | Input::Locked(false)) => work.is_begun(),
            (Phase::Asking { .. }, Input::Wake) => false,
            (Phase::Sending(_), Input::Wake) if !self.in_doubt => false,
            _ => return false,
        };
        let claim = self.claim();
        let (is_diverted, set) = self.amend(is_begun, site);
        // A junction gives the whole state back, as it was when it started.
        let given = if let Input::Ended(attempt) = input {
            attempt.result.as_mut().ok().and_then(|it| it.state.as_mut())
        } else {
            None
        };
        let kept = if let Phase::Working(work) = &mut self.phase { work.round.state.as_mut() } else { None };
        given.into_iter().chain(kept).filter_map(Value::as_object_mut).for_each(|state| state.extend(set.clone()));
        if is_diverted && claim.is_some() {
            self.given_back = claim;
        }
        is_diverted
    }

    /// Gives whether the step that was due is no longer, and the keys of the state that were set.
    pub(super) fn amend(&mut self, is_begun: bool, site: &dyn Site) -> (bool, Object) {
        let (mut is_diverted, mut set) = (false, Object::new());
        if !self.run.is_whole() || self.halt(site.now()).is_some() {
            return (is_diverted, set);
        }
        for (_, topic_record) in site.topic_records(&topics::run(self.run.id), topics::AMENDMENTS) {
            let signed =
                serde_json::from_slice::<Signed>(&topic_record).ok().filter(|it| !self.run.route.edits.has_seen(it));
            let proposal = signed.and_then(|signed| Some((site.verifier().proposal(&signed).ok()?, signed)));
            let Some((proposal, signed)) = proposal.filter(|_| self.run.route.is_editable()) else { continue };
            let (run, edits) = (&self.run, &proposal.amendment.edits);
            let mut state = run.state.clone();
            let values: Object = edits.iter().flat_map(|edit| edit.set.clone()).collect();
            if let Some(state) = state.as_object_mut() {
                state.extend(values.clone());
            }
            let checked = Verifier::check_proposal(run, &proposal)
                .and_then(|()| self.check_course(edits, is_begun, site))
                .and_then(|()| limits::check_json("the state", &state, limits::STATE_BYTES));
            let record = Record { output: proposal.output(&signed), ..rerouted(edits.clone(), site) };
            let (record, state) = match checked {
                Ok(()) => {
                    is_diverted |= run.route.is_diverted_by(&run.plan, edits);
                    let state = (!values.is_empty()).then_some(state);
                    set.extend(values);
                    (record, state)
                }
                Err(_) if run.route.edits.refused >= limits::EDITS_REFUSED => continue,
                Err(why) => (Record { outcome: Outcome::Denied, error: Some(why), ..record }, None),
            };
            self.run.append(record, (state, vec![signed]), site);
            self.dirty = true;
        }
        self.heed_interest(site);
        (is_diverted, set)
    }

    /// Refuses edits that could come to nothing: they are for steps that lie behind, or for hosts that would refuse.
    pub(super) fn check_course(&self, edits: &[Edit], is_begun: bool, site: &dyn Site) -> Result<(), String> {
        let (plan, route) = (&self.run.plan, &self.run.route);
        for edit in edits {
            if let Some(place) = Alteration::of(edit, plan)?.place {
                let is_due = route.unbegun(plan) == Some(place);
                if if is_due { is_begun } else { !route.lies_ahead(plan, place) } {
                    return Err(format!("it is too late to edit step `{}`", plan.steps[place].id));
                }
            }
            for host in edit.on.iter() {
                match (site.members(&Selector::Host(host.clone())).pop(), &plan.reroute.hosts) {
                    (None, _) => return Err(format!("the fleet has no host called {host}")),
                    (Some(member), Some(hosts)) if !hosts.matches(&member.identity) => {
                        return Err(format!("{host} is not within `{hosts}`, the `hosts` of the charter's [reroute]"));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn heed_interest(&mut self, site: &dyn Site) {
        let (plan, route) = (&self.run.plan, &self.run.route);
        let Some(hosts) = plan.reroute.interest.as_ref().and(plan.reroute.hosts.as_ref()) else { return };
        let members = site.members(hosts).into_iter().filter(|it| it.is_available && it.interest.contains(&plan.name));
        let new = members.map(|it| it.identity.name.clone()).filter(|host| !route.edits.interested.contains(host));
        let edits = self.run.edits_for(&new.take(limits::LIST_ITEMS).collect::<Vec<Name>>());
        if !edits.is_empty() && route.is_editable() {
            let notes = vec!["these hosts have an interest in the worklet".to_owned()];
            self.run.append(Record { notes, ..rerouted(edits, site) }, (None, Vec::new()), site);
            self.dirty = true;
        }
    }
}

fn rerouted(edits: Vec<Edit>, site: &dyn Site) -> Record {
    let (host, control) = (Some(site.signer().identity.name.clone()), Some(ControlStep::Reroute));
    Record { host, control, edits, ..Record::new(STEP, Outcome::Ok, site.now()) }
}
