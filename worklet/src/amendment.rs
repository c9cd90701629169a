//! An outsider's signed edits, the check on the entry that records them, and what an outsider may see of a run.

use std::sync::Arc;

use serde_json::{Value, json};
use wvm_adapters::daemon::runs::Glimpse;
use wvm_types::{Identity, Kind, Name, Outcome, Signed, limits};

use crate::{
    Amendment, ControlStep, Edit, Editor, Entry, HostAmendment, Reason, Record, Refusal, Run, Verifier, Visit, flow,
};

/// What the entry of an edit is called in the trail.
pub(crate) const STEP: &str = "(rerouted)";

/// An amendment whose signature holds.
pub struct Proposal {
    pub amendment: Amendment,
    signer: Arc<Identity>,
    worklet: Option<Name>,
}

impl Proposal {
    pub fn editor(&self) -> Editor<'_> {
        match &self.worklet {
            _ if self.signer.is(Kind::Operator) => Editor::Operator(&self.signer),
            Some(worklet) => Editor::Worklet(worklet, &self.signer),
            None => Editor::App(&self.signer),
        }
    }

    /// The output of its entry.
    pub(crate) fn output(&self, signed: &Signed) -> Value {
        json!({"by": self.editor().to_string(), "amendment": signed.digest()})
    }
}

impl Run {
    /// Nothing if it has ended, or is no business of this editor's.
    pub fn glimpse(&self, editor: Editor<'_>) -> Option<Glimpse> {
        let shown = self.plan.reroute.read.iter().filter_map(|key| Some((key.clone(), self.state.get(key)?.clone())));
        (self.verdict().is_none() && self.plan.reroute.admits(editor)).then(|| Glimpse {
            id: self.id,
            name: self.plan.name.clone(),
            step: self.due_step().map(str::to_owned),
            state: shown.collect(),
        })
    }

    /// The entry that made or refused an amendment.
    pub fn record_of(&self, amendment: &Signed) -> Option<&Record> {
        let digest = json!(amendment.digest());
        self.records().rfind(|it| it.control == Some(ControlStep::Reroute) && it.output["amendment"] == digest)
    }

    /// Why no edit will be made any more, if that is so.
    pub fn closed_to_edits(&self) -> Option<String> {
        let undoing = || self.is_undoing().then(|| "the run is undoing its changes".into());
        self.verdict().map(|verdict| format!("the run has ended as {verdict}")).or_else(undoing)
    }

    /// The edits that take the run to hosts with an interest: by clones after the step that is due, or else at its end.
    pub(crate) fn edits_for(&self, interested: &[Name]) -> Vec<Edit> {
        let spare = self.plan.reroute.interest.as_ref();
        let Some(step) = self.plan.steps[self.plan.main..].iter().find(|step| Some(&step.id) == spare) else {
            return Vec::new();
        };
        let (at_once, before) =
            if step.visit == Visit::All { (limits::LIST_ITEMS, None) } else { (1, Some(flow::END.to_owned())) };
        let edit = |hosts: &[Name]| Edit {
            insert: spare.cloned(),
            before: before.clone(),
            on: hosts.to_vec().into(),
            ..Edit::default()
        };
        interested.chunks(at_once).map(edit).collect()
    }
}

impl Verifier {
    pub fn proposal(&self, signed: &Signed) -> Result<Proposal, Refusal> {
        limits::check_size("the amendment", signed.size(), limits::DECISION_BYTES)
            .map_err(|why| Reason::TooLarge.because(why))?;
        let (amendment, signer, worklet) = if self.trust.identify(&signed.certificate)?.is(Kind::Operator) {
            self.trust.open::<Amendment>(signed).map(|(amendment, signer)| (amendment, signer, None))?
        } else {
            self.trust.open::<HostAmendment>(signed).map(|(it, signer)| (it.amendment, signer, it.worklet))?
        };
        // Even a refusal is recorded with its edits, and the trail must stay readable.
        (amendment.edits.iter().flat_map(|edit| edit.set.values()))
            .try_for_each(|value| limits::check_json("a value of `set`", value, limits::DECISION_BYTES))
            .map_err(|why| Reason::TooLarge.because(why))?;
        Ok(Proposal { amendment, signer, worklet })
    }

    /// Whether the charter allows it.
    pub(crate) fn check_proposal(run: &Run, proposal: &Proposal) -> Result<(), String> {
        // The date is the signer's own word, so it must also be one at which the run could have been in flight.
        proposal.signer.valid_at(proposal.amendment.at.max(run.launched)).map_err(|why| why.to_string())?;
        run.plan.check_edits(proposal.editor(), &proposal.amendment.edits, run.route.edits.made)
    }

    pub(crate) fn check_rerouting(&self, run: &Run, entry: &Entry) -> Result<(), String> {
        let (record, known) = (&entry.record, &run.route.edits);
        let Some(signed) = entry.signatures.first() else {
            let hosts: Vec<Name> = record.edits.iter().flat_map(|edit| edit.on.to_vec()).collect();
            let is_new =
                |(index, host): (usize, &Name)| !known.interested.contains(host) && !hosts[..index].contains(host);
            let holds =
                !hosts.is_empty() && hosts.iter().enumerate().all(is_new) && record.edits == run.edits_for(&hosts);
            return (holds && record.outcome == Outcome::Ok && record.output.is_null())
                .then_some(())
                .ok_or("nobody signed the edit".into());
        };
        let proposal = self.proposal(signed).map_err(|why| why.message)?;
        if proposal.amendment.run != run.id
            || known.has_seen(signed)
            || record.output != proposal.output(signed)
            || record.edits != proposal.amendment.edits
        {
            return Err("the edit is not the one that was signed for this run".into());
        }
        match record.outcome {
            Outcome::Ok => Self::check_proposal(run, &proposal),
            Outcome::Denied if known.refused < limits::EDITS_REFUSED => Ok(()),
            _ => Err("too many edits were refused".into()),
        }
    }
}
