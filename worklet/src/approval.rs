//! A step that waits for people: who may decide, what they sign, and when that is enough.

use std::{collections::BTreeSet, num::NonZeroU32, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_types::{
    Digest, Document, Identity, Kind, Name, Object, Outcome, Power, Problems, RunId, Signed, Span, Time, is_default,
    limits,
    text::{clip, join},
};

use crate::{ControlStep, Params, Record, Run, Verifier};

/// How much of each answer so far a run shows while it waits for more.
const ANSWER_SHOWN: usize = 300;

/// A `[step.approval]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { role = \"oncall\" }")]
pub struct Approval {
    pub role: Name,
    #[serde(skip_serializing_if = "is_default")]
    quorum: Option<NonZeroU32>,
    /// Whether the operator who signed the run is barred from approving it.
    #[serde(default, skip_serializing_if = "is_default")]
    second_person: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub within: Option<Span>,
    #[serde(skip_serializing_if = "is_default")]
    message: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: Params,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Decision {
    pub run: RunId,
    /// The digest of the trail that the operator saw, so that this counts for no other run, step or pass.
    pub point: Digest,
    pub approve: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: Object,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    pub at: Time,
}

impl Document for Decision {
    const PURPOSE: &str = "decision";
    const SIGNED_BY: Kind = Kind::Operator;
    const TAKES: Power = Power::Approve;
}

pub(crate) enum Tally {
    /// With the signatures that prove it, and the control step's output.
    Approved(Vec<Signed>, Value),
    Denied(Signed, String),
    /// With what is still needed.
    Open(String),
}

impl Approval {
    /// Notes the mistakes of the table that stands at `path`.
    pub(crate) fn check(&self, path: &str, problems: &mut Problems) {
        self.input.check_declarations(&format!("{path}/input"), problems);
        if self.quorum() > limits::QUORUM {
            problems.add(format!("{path}/quorum"), format!("a quorum is at most {}", limits::QUORUM));
        }
        if self.input.has_within() {
            let why = "`within` bounds only the worklet's parameters: use `one_of` or `pattern`";
            problems.add(format!("{path}/input"), why);
        }
    }

    /// Refuses an operator who may not decide this at all.
    pub fn check_role(&self, operator: &Identity) -> Result<(), String> {
        match operator.roles.contains(&self.role) {
            true => Ok(()),
            false => Err(format!("deciding this takes the role `{}`, which {operator} lacks", self.role)),
        }
    }

    pub fn quorum(&self) -> usize {
        self.quorum.map_or(1, |quorum| quorum.get() as usize)
    }
}

impl Run {
    /// The approval that the run stands before, if any.
    pub fn awaited_approval(&self) -> Option<&Approval> {
        let stop = self.route.stop().filter(|stop| stop.control == Some(ControlStep::Approval))?;
        self.plan.steps[stop.step].approval.as_ref()
    }

    /// Where the run stands, for a [`Decision`] or a resolution. Entries that anyone can cause do not move it.
    pub fn point(&self) -> Digest {
        let is_inert = |it: &&Record| {
            it.control == Some(ControlStep::Reroute) && (it.outcome != Outcome::Ok || it.output.is_null())
        };
        self.head_after(self.trail.len() - self.records().rev().take_while(is_inert).count())
    }
}

impl Verifier {
    /// Opens a decision, if it is one that counts where the run stands now. Its input is then typed and complete.
    pub fn decision(&self, run: &Run, signed: &Signed) -> Result<(Decision, Arc<Identity>), String> {
        limits::check_size("the decision", signed.size(), limits::DECISION_BYTES)?;
        let (mut decision, signer) = self.trust.open::<Decision>(signed).map_err(|why| why.to_string())?;
        let approval = run
            .awaited_approval()
            .filter(|_| decision.point == run.point())
            .ok_or("the run is not waiting for this decision")?;
        // The date is the operator's own word, so it must also be one at which the run could have been waiting.
        signer.valid_at(decision.at.max(run.launched)).map_err(|why| why.to_string())?;
        approval.check_role(&signer)?;
        if decision.approve && approval.second_person && signer.name == run.signer.name {
            return Err(format!("{signer} signed this run, and it asks for a second person"));
        }
        if decision.approve {
            decision.input =
                approval.input.bind(&decision.input, &[]).map_err(|why| why.replace("parameter", "input"))?;
        }
        Ok((decision, signer))
    }

    /// What these decisions come to. Each operator counts once, and approvals count together only if their input is the same.
    pub(crate) fn tally(&self, run: &Run, approval: &Approval, decisions: &[Signed]) -> Tally {
        let mut seen = BTreeSet::new();
        let valid = decisions.iter().filter_map(|signed| Some((self.decision(run, signed).ok()?, signed)));
        let valid: Vec<_> = valid.filter(|((_, signer), _)| seen.insert(signer.name.clone())).collect();
        if let Some(((decision, signer), signed)) = valid.iter().find(|((decision, _), _)| !decision.approve) {
            let reason = decision.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            return Tally::Denied((*signed).clone(), format!("{} denied it{reason}", signer.name));
        }
        let alike = |input: &Object| {
            valid.iter().filter(|((it, _), _)| it.input == *input).take(approval.quorum()).collect::<Vec<_>>()
        };
        let most = valid.iter().map(|((it, _), _)| alike(&it.input)).max_by_key(Vec::len).unwrap_or_default();
        let names: Vec<&Name> = most.iter().map(|((_, signer), _)| &signer.name).collect();
        if let Some(((decision, _), _)) = most.first().filter(|_| most.len() == approval.quorum()) {
            let output = json!({"approved_by": names, "input": decision.input});
            return Tally::Approved(most.iter().map(|(_, signed)| (*signed).clone()).collect(), output);
        }
        let asked: Vec<&String> = approval.input.names().collect();
        let so_far = valid.iter().map(|((decision, signer), _)| {
            let answers = decision.input.iter().map(|(name, value)| format!("{name} = {value}"));
            match asked.is_empty() {
                true => signer.name.to_string(),
                false => format!("{} answered {}", signer.name, clip(&join(answers, " and "), ANSWER_SHOWN)),
            }
        });
        let parts = [
            Some(if asked.is_empty() { "approval".into() } else { format!("an answer ({})", join(&asked, ", ")) }),
            Some(format!(
                " by {} with the role `{}`",
                if approval.quorum() == 1 { "someone".into() } else { approval.quorum().to_string() },
                approval.role
            )),
            approval.second_person.then(|| format!(", other than {}", run.signer.name)),
            (!valid.is_empty()).then(|| format!(" (so far {})", join(so_far, ", "))),
            approval.message.as_ref().map(|message| format!(": {message}")),
        ];
        Tally::Open(parts.into_iter().flatten().collect())
    }
}
